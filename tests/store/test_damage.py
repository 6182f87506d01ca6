"""Whatever is damaged in the data folder, a daemon starts, serves, stores again, and says what it set aside.

GPUWATCH_TEST_TRIALS=200 makes the random trials a long run.
"""

import logging
import os
import random
import shutil
import sqlite3
from contextlib import closing

import pytest

from gpuwatch.daemon.discovery import own_token
from gpuwatch.store.folder import set_aside_files
from tests.store.building import HOUR, steady
from tests.support.alerts import make_alert
from tests.support.app import Local, local_app
from tests.support.used_folder import FILLED_AT, fill, responses

DATABASES = ["alerts.db", "history.db", "cards.db"]
TRIALS = int(os.environ.get("GPUWATCH_TEST_TRIALS", 3))


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """`closed` is a folder after a clean stop, and `crashed` one whose commits are still in the logs."""
    folder = tmp_path_factory.mktemp("originals")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Local, "now", FILLED_AT)
        with local_app(folder / "closed", role="hub") as local:
            fill(local)
            shutil.copytree(local.state.data_dir, folder / "crashed/data")
        with local_app(folder / "closed", role="hub") as local:
            local.hub.save()
        yield folder


@pytest.fixture
def data(originals, tmp_path):
    return shutil.copytree(originals / "closed/data", tmp_path / "data")


def replace_once(path, old, new):
    content = path.read_bytes()
    assert old in content and len(old) == len(new)
    path.write_bytes(content.replace(old, new))


def use(folder, caplog):
    """Runs a hub there. Returns its last answers, which come after any damage has been met."""
    with local_app(folder, role="hub") as local:
        state = local.state
        for _ in range(2):
            state.history.maintain()
            state.cards.maintain(local.now, 400 * 86400)
            stored = state.history.add(steady(FILLED_AT + 24 * HOUR, HOUR, every=600))
            stored &= state.alerts.update("node2", [make_alert(node="node2", started_at=FILLED_AT)])
            answers = responses(local)
        state.cards.save()
        assert stored and not state.cards.storage_error
        assert {name: answer.text for name, answer in answers.items() if answer.status_code >= 500} == {}
        notices = " ".join(local.client.get("/api/v1/session").json["notices"])
    assert [record.exc_info for record in caplog.records if record.exc_info] == []
    assert all(name in notices for name in set_aside_files(folder / "data"))
    return answers


@pytest.mark.parametrize("state", ["closed", "crashed"])
def test_nothing_is_set_aside_without_damage(originals, tmp_path, caplog, state):
    data = shutil.copytree(originals / state / "data", tmp_path / "data")
    assert {answer.status_code for answer in use(tmp_path, caplog).values()} == {200}
    assert set_aside_files(data) == []


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("alerts.db", b"CREATE TABLE silences", b"CREATE T\xc1BLE silences"),
        ("alerts.db", b"started_at real", b"started_au real"),
        ("history.db", b"create_history", b"create_histosy"),
        ("history.db", b"historycreate", b"histosycreate"),
        ("history.db", b"gpu integer primary key", b"gpu integer primarx kex"),
        ("cards.db", b'"applied_at"', b'"applied_au"'),
        ("cards.db", b'"applied_at"', b'"\xe1pplied_at"'),
        ("cards.db", b"format 3\0\x10\0\x02", b"format 3\0\x10\0\x06"),
        ("nodes.json", b'"nodes"', b'"nod\xe5s"'),
    ],
    ids=[
        "not-utf-8",
        "column",
        "migration",
        "migration-set",
        "addition",
        "ledger",
        "ledger-not-utf-8",
        "write-version",
        "inventory",
    ],
)
def test_a_damaged_schema_or_header_is_set_aside_unchanged(data, caplog, name, old, new):
    replace_once(data / name, old, new)
    damaged = (data / name).read_bytes()
    use(data.parent, caplog)
    assert [(data / kept).read_bytes() == damaged for kept in set_aside_files(data)] == [True]
    assert any(record.levelno == logging.ERROR and name in record.message for record in caplog.records)


def test_an_index_that_disagrees_with_its_table_costs_no_silence(data, caplog):
    with closing(sqlite3.connect(data / "alerts.db")) as db:
        (page,) = db.execute("select rootpage from sqlite_master where name = 'sqlite_autoindex_silences_1'").fetchone()
    content = bytearray((data / "alerts.db").read_bytes())
    content[content.rindex(b"quiet", 0, page * 4096)] ^= 1
    (data / "alerts.db").write_bytes(content)
    assert len(use(data.parent, caplog)["maintenance"].json["maintenance"]) == 1
    assert len(set_aside_files(data)) == 1
    assert len(use(data.parent, caplog)["maintenance"].json["maintenance"]) == 1


@pytest.mark.parametrize("damage", [b'{"kind";', b'{"kine":', b'{"ki\xeed":'])
def test_a_damaged_job_keeps_its_usage(data, caplog, damage):
    replace_once(data / "history.db", b'{"kind":', damage)
    answers = use(data.parent, caplog)
    assert [(row["job"]["id"], row["held_hours"]) for row in answers["usage"].json["rows"]] == [("1", 1)]
    assert set_aside_files(data) == []


def test_what_an_admin_or_a_newer_release_added_is_no_damage(data, caplog):
    with closing(sqlite3.connect(data / "alerts.db")) as db:
        db.executescript("create index mine on cases (words); create table later (a); analyze; vacuum")
    use(data.parent, caplog)
    assert set_aside_files(data) == []


@pytest.mark.parametrize("place", ["magic", "salt", "middle", "end"])
def test_commits_that_a_damaged_log_has_lost_are_reported_once(originals, tmp_path, caplog, place):
    data = shutil.copytree(originals / "crashed/data", tmp_path / "data")
    content = bytearray((data / "alerts.db-wal").read_bytes())
    content[{"magic": 0, "salt": 17, "middle": len(content) * 3 // 4, "end": -1}[place]] ^= 1
    (data / "alerts.db-wal").write_bytes(content)
    for _ in range(2):
        use(tmp_path, caplog)
    # A bad last transaction is what any crash can leave.
    assert [(data / kept).read_bytes() == content for kept in set_aside_files(data)] == [True] * (place != "end")


@pytest.mark.parametrize("content", [b"abc\xffdef\n", bytes(44)])
def test_a_damaged_token_is_kept_and_replaced(tmp_path, content):
    (tmp_path / "token").write_bytes(content)
    assert own_token(tmp_path / "token").reveal() == (tmp_path / "token").read_text().strip()
    assert [(tmp_path / kept).read_bytes() for kept in set_aside_files(tmp_path)] == [content]


@pytest.mark.parametrize("seed", range(TRIALS))
@pytest.mark.parametrize("name", [*DATABASES, "history.db-wal", "nodes.json"])
def test_three_flipped_bits(originals, tmp_path, caplog, name, seed):
    data = shutil.copytree(originals / ("crashed" if name.endswith("-wal") else "closed") / "data", tmp_path / "data")
    content, choose = bytearray((data / name).read_bytes()), random.Random(f"{name} {seed}")
    # Most of a small database is unused space, where a flip would test nothing.
    used = [offset for offset, byte in enumerate(content) if byte or offset < 100]
    for offset in choose.sample(used, 3):
        content[offset] ^= 1 << choose.randrange(8)
    (data / name).write_bytes(content)
    use(tmp_path, caplog)
