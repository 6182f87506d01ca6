"""A disk of 2 MiB, and a way to fill it."""

import os
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import pytest

from gpuwatch import files
from tests.support.system import need_root


@pytest.fixture
def small_disk(tmp_path):
    need_root()
    folder = tmp_path / "disk"
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", folder], check=True)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill_disk(folder):
    """Returns the file that takes the room."""
    ballast = folder / "ballast"
    with suppress(OSError), ballast.open("wb", buffering=0) as file:
        for _ in range(10_000):
            file.write(bytes(4096))
    return ballast


@contextmanager
def hung_files(folder, monkeypatch):
    """No operation on a small file returns until the block ends, which then waits for those that were put off."""
    pipe = folder / "hung.new"
    os.mkfifo(pipe)  # opening it for writing waits for a reader
    with monkeypatch.context() as patch:
        patch.setattr("gpuwatch.disk_thread._MAX_WAIT_SECONDS", 0.2)
        with pytest.raises(TimeoutError, match="the data folder does not answer"):
            files.replace_file(pipe.with_suffix(""), b"")
        try:
            yield
        finally:
            pipe.read_bytes()
    files._thread().submit(pipe.with_suffix("").unlink).result(60)


@contextmanager
def hung_databases(state, monkeypatch):
    """No other thread's use of this in-process daemon's databases returns until the block ends."""
    with monkeypatch.context() as patch, ExitStack() as stack:
        patch.setattr("gpuwatch.disk_thread._MAX_WAIT_SECONDS", 0.2)
        for database in (state.alerts._disk.database, state.history.database, state.cards.database):
            stack.enter_context(database._write_lock)
            stack.enter_context(database._read_lock)
        yield
