"""Small files on a disk that hangs."""

import pytest

from gpuwatch.daemon.discovery import own_token, read_token
from gpuwatch.files import remove_file, replace_file
from tests.support.disks import hung_files


def test_each_file_gets_its_latest_change_once_the_disk_answers(tmp_path, monkeypatch):
    replace_file(tmp_path / "removed", b"old")
    with hung_files(tmp_path, monkeypatch):
        for name, content in (("missing/folder", b"x"), ("kept", b"first"), ("kept", b"second"), ("removed", b"new")):
            with pytest.raises(TimeoutError):
                replace_file(tmp_path / name, content)
        with pytest.raises(TimeoutError):
            remove_file(tmp_path / "removed")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()} == {"kept": b"second"}


def test_a_token_that_is_made_while_the_disk_hangs_reaches_its_file(tmp_path, monkeypatch):
    with hung_files(tmp_path, monkeypatch):
        token = own_token(tmp_path / "token")
    assert read_token(tmp_path / "token").reveal() == token.reveal()
