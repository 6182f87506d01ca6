import _sqlite3
import ctypes
import os
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from gpuwatch.errors import StorageError, UserError
from gpuwatch.store import database as database_module
from gpuwatch.store.database import Database, Migrations
from tests.support.disks import fill_disk
from tests.support.system import ROOT

FIRST = "create table notes (text)"
SECOND = "alter table notes add column author"


def release(*scripts):
    migrations = Migrations("test")
    for number, script in enumerate(scripts):
        migrations(name=f"step{number}")(lambda db, script=script: db.executescript(script))
    return migrations


def write(database, text):
    with database.transaction() as db:
        db.execute("insert into notes (text) values (?)", [text])


def notes(database):
    with database.reading() as db:
        return [text for (text,) in db.execute("select text from notes")]


@pytest.fixture
def path(tmp_path):
    """A first release's file, with one note."""
    path = tmp_path / "odd ?#% name.db"
    with closing(Database(path, release(FIRST))) as database:
        write(database, "kept")
    return path


@pytest.fixture(params=["local", "network"])
def filesystem(request, monkeypatch):
    monkeypatch.setattr(database_module, "is_on_network", lambda _: request.param == "network")
    return request.param


def test_an_upgrade_keeps_a_backup_that_the_old_release_can_open(path):
    with closing(Database(path, release(FIRST, SECOND))) as database:
        write(database, "after the upgrade")
        assert notes(database) == ["kept", "after the upgrade"]
    path.with_name(f"{path.name}.v1.bak").replace(path)
    with closing(Database(path, release(FIRST))) as database:
        assert notes(database) == ["kept"]


def test_a_failed_migration_changes_nothing(path):
    broken = release(FIRST, "delete from notes; select * from missing;")
    with closing(Database(path, broken)) as database, pytest.raises(StorageError):
        notes(database)
    with closing(Database(path, release(FIRST))) as database:
        assert notes(database) == ["kept"]


@pytest.mark.parametrize("crashed", [False, True])
def test_a_newer_releases_file_is_refused_untouched(path, tmp_path, crashed):
    newer = Database(path, release(FIRST, SECOND))
    if not crashed:
        newer.close()
    copy = tmp_path / "copy"
    subprocess.run(["sh", "-c", 'mkdir "$0" && cp "$1"* "$0"', copy, path], check=True)
    newer.close()

    def contents():
        return {file.name: file.read_bytes() for file in copy.iterdir() if not file.name.endswith("-shm")}

    before = contents()
    with pytest.raises(UserError, match=r"newer release.*\.v1\.bak"):
        Database(copy / path.name, release(FIRST))
    assert contents() == before


def test_a_file_that_is_no_database_is_set_aside_each_time(path):
    for damage in (b"first" * 1000, b"second" * 1000):
        path.write_bytes(damage)
        with closing(Database(path, release(FIRST))) as database:
            assert notes(database) == []
            assert [file.read_bytes() for file in database.set_aside] == [damage]
    assert len(list(path.parent.glob("*.corrupt-*"))) == 2


def test_damage_that_shows_only_later_is_set_aside_then(path, filesystem):
    with closing(Database(path, release(FIRST))) as database:
        for _ in range(50):
            write(database, "x" * 3000)
    with path.open("r+b") as file:
        file.seek(-20 * 4096, os.SEEK_END)
        file.write(b"\xff" * 10 * 4096)
    damaged = path.read_bytes()
    with closing(Database(path, release(FIRST))) as database:
        assert database.set_aside == []
        with pytest.raises(StorageError):
            notes(database)
        write(database, "fresh")
        assert notes(database) == ["fresh"]
        assert database.set_aside[0].read_bytes() == damaged


def test_a_mistake_in_a_query_is_not_taken_for_damage(path):
    with closing(Database(path, release(FIRST))) as database:
        with pytest.raises(StorageError), database.reading() as db:
            db.execute("select json('{')")
        assert notes(database) == ["kept"]


def test_the_log_is_used_only_on_a_local_disk(path, filesystem):
    with closing(Database(path, release(FIRST))) as database, database.transaction() as db:
        assert db.journal_mode == {"local": "wal", "network": "truncate"}[filesystem]


@pytest.mark.parametrize(("durable", "synchronous"), [(False, 1), (True, 2)])
def test_durable_syncs_every_commit(path, durable, synchronous):
    with closing(Database(path, release(FIRST), durable=durable)) as database, database.transaction() as db:
        assert db.execute("pragma synchronous").fetchone() == (synchronous,)


def test_every_file_is_private(path):
    with closing(Database(path, release(FIRST, SECOND))) as database:
        write(database, "logged")
        modes = [file.stat().st_mode & 0o777 for file in path.parent.iterdir()]
    assert modes == [0o600] * 4


def test_an_error_rolls_back_and_only_the_writer_sees_what_is_uncommitted(path):
    with closing(Database(path, release(FIRST))) as database, ThreadPoolExecutor() as pool:
        with pytest.raises(KeyError), database.transaction():
            write(database, "lost")
            assert notes(database) == ["kept", "lost"]
            assert pool.submit(notes, database).result(30) == ["kept"]
            raise KeyError
        assert notes(database) == ["kept"]


def test_threads_share_it(path, filesystem):
    with closing(Database(path, release(FIRST))) as database, ThreadPoolExecutor(8) as pool:
        seen = list(pool.map(lambda number: (write(database, number), number in notes(database))[1], range(60)))
        assert all(seen)
        assert len(notes(database)) == 61


def test_a_closed_database_refuses_and_does_not_reopen(path):
    database = Database(path, release(FIRST))
    database.close()
    with pytest.raises(StorageError):
        write(database, "late")
    with pytest.raises(StorageError):
        notes(database)


def test_it_opens_once_a_full_disk_has_room(small_disk):
    ballast = fill_disk(small_disk)
    with closing(Database(small_disk / "test.db", release(FIRST))) as database:
        with pytest.raises(StorageError):
            write(database, "no room")
        ballast.unlink()
        write(database, "room")
        assert (notes(database), database.set_aside) == (["room"], [])


def test_without_room_for_the_backup_nothing_is_migrated(small_disk):
    path = small_disk / "test.db"
    with closing(Database(path, release(FIRST))) as database:
        for _ in range(11):
            write(database, "x" * 100_000)
            with closing(sqlite3.connect(path)) as db:
                db.execute("pragma wal_checkpoint(truncate)")
    Database(path, release(FIRST, SECOND)).close()
    with closing(Database(path, release(FIRST))) as database:
        assert len(notes(database)) == 11
    assert [file.name for file in small_disk.iterdir()] == ["test.db"]


def test_numpy_and_pandas_are_not_loaded_and_can_still_be_imported(tmp_path):
    for name in ("numpy", "pandas"):
        (tmp_path / f"{name}.py").write_text(f"print('{name}')")
    script = "import gpuwatch.store.database; print('stored'); import numpy"
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=environment, text=True)
    assert output.split() == ["stored", "numpy"]


def test_the_page_cache_is_given_back(path):
    memory_used = ctypes.CDLL(_sqlite3.__file__).sqlite3_memory_used
    with closing(Database(path, release(FIRST))) as database:
        write(database, "x" * 1_500_000)
        before = memory_used()
        database.release_cache()
        assert before - memory_used() > 1_000_000
        assert len(notes(database)) == 2
