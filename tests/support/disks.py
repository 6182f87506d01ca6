"""A disk of 2 MiB, and a way to fill it."""

import os
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import pytest

from gpuwatch.files import replace_file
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
def hung_disk(state, monkeypatch):
    """No other thread's use of this in-process daemon's databases or small files returns until the block ends."""
    pipe = state.data_dir / "hung.new"
    os.mkfifo(pipe)  # opening it for writing waits for a reader
    with ExitStack() as stack:
        stack.enter_context(monkeypatch.context()).setattr("gpuwatch.disk_thread._MAX_WAIT_SECONDS", 0.2)
        for database in (state.alerts._disk.database, state.history.database, state.cards.database):
            stack.enter_context(database._write_lock)
            stack.enter_context(database._read_lock)
        with pytest.raises(TimeoutError, match="the disk has not answered"):
            replace_file(pipe.with_suffix(""), b"")
        stack.callback(pipe.read_bytes)
        yield
