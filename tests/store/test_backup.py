"""`gpuwatch backup`, and a hub that is restored from its copy."""

import gzip
import itertools
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from click.testing import CliRunner

from gpuwatch.cli import backup
from gpuwatch.cli.main import main
from gpuwatch.model.batch import INGEST_PATH, Batch, Sender, SpoolRecord
from tests.store.building import HOUR, steady
from tests.support.alerts import make_alert
from tests.support.app import Local, local_app
from tests.support.daemons import Daemon
from tests.support.disks import fill_disk
from tests.support.system import need_root, run_gpuwatch, wait_for
from tests.support.used_folder import FILLED_AT, fill, responses

NOBODY = 65534
BROWSER = {"X-Requested-With": "gpuwatch"}


@pytest.fixture
def data(tmp_path, monkeypatch):
    """The folder of a hub that has stopped."""
    monkeypatch.setattr(Local, "now", FILLED_AT)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with local_app(tmp_path, role="hub") as local:
        fill(local)
    return local.state.data_dir


def back_up(*arguments):
    return CliRunner().invoke(main, ["backup", *map(str, arguments)])


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_hub_is_restored_from_a_backup_made_under_writes(tmp_path):
    start, acknowledged, stop = int(time.time()) - 20 * HOUR, [], threading.Event()

    def write():
        """Round N brings an alert, a silence and 10 s of usage."""
        firing, sender = [], Sender(node="node1", agent_id="one", version="0")
        for number in itertools.takewhile(lambda _: not stop.wait(0.02), range(5000)):
            firing.append(make_alert(job=str(number)))
            (rollup,) = steady(start + 10 * number, 10)
            record = msgspec.Raw(msgspec.msgpack.encode(SpoolRecord(rollups=(rollup,), changes=(firing[-1],))))
            batch = Batch(sender=sender, sent_at=time.time(), spool_records=(record,))
            body = gzip.compress(msgspec.msgpack.encode(batch))
            assert hub.request("POST", INGEST_PATH, hub.ingest_token, body=body).json()["stored"]
            silence = hub.post("/api/v1/silences", {"job": str(number), "duration": "1h", "reason": "Known"})
            acknowledged.append((firing[-1].id, silence["id"]))

    with Daemon("hub", tmp_path / "hub") as hub, ThreadPoolExecutor() as pool:
        login = hub.request("POST", "/api/v1/session", headers=BROWSER, json={"token": hub.token})
        cookie = {"Cookie": login.headers["Set-Cookie"].partition(";")[0]}
        assert hub.request("GET", "/api/v1/session", headers=cookie).json()["logged_in"]
        assert hub.request("DELETE", "/api/v1/session", headers=cookie | BROWSER).status == 200
        writer = pool.submit(write)
        try:
            wait_for(lambda: len(acknowledged) >= 5 or writer.done())
            before, tokens = list(acknowledged), (hub.token, hub.ingest_token)
            result = run_gpuwatch("backup", tmp_path / "copy", "--data-dir", hub.data_dir)
        finally:
            stop.set()
        writer.result()
        assert (result.returncode, result.stderr) == (0, "")
        assert len(acknowledged) > len(before)
        modes = {path.name: path.stat().st_mode & 0o777 for path in (tmp_path / "copy").iterdir()}
        needed = {"alerts.db", "history.db", "cards.db", "token", "ingest-token", "logouts.json"}
        assert (modes.keys() - {"nodes.json"}, set(modes.values())) == (needed, {0o600})
        assert (tmp_path / "copy").stat().st_mode & 0o777 == 0o700

        hub.kill()
        shutil.rmtree(hub.data_dir)
        (tmp_path / "copy").rename(hub.data_dir)
        hub.start()
        alerts = hub.json("/api/v1/alerts", kind="stray_context", limit=1000)["alerts"]
        assert {alert for alert, _ in before} <= {alert["id"] for alert in alerts}
        assert {silence for _, silence in before} <= {each["id"] for each in hub.json("/api/v1/silences")["silences"]}
        assert round(hub.json("/api/v1/usage", since=start)["total"]["held_hours"] * 360) >= len(before)
        session = hub.request("GET", "/api/v1/session", headers=cookie).json()
        assert (session["logged_in"], session["notices"], (hub.token, hub.ingest_token)) == (False, [], tokens)


def test_a_stopped_daemons_folder_is_copied_whole_and_left_unchanged(data, tmp_path):
    (data / "spool").mkdir()
    for name in ("spool/000000000001.alerts", "nodes.json.corrupt-1", "history.db.v1.bak", "token.new"):
        (data / name).write_text("content")
    (tmp_path / "restored").mkdir()
    before = contents(data)
    result = back_up(tmp_path / "restored/data", "--data-dir", data)
    assert result.output.endswith(": alerts.db, cards.db, history.db, spool.\n")
    assert f"({sum(map(len, contents(tmp_path / 'restored').values())) // 1024} KiB)" in result.output
    assert contents(data) == before
    assert (tmp_path / "restored/data/spool/000000000001.alerts").read_text() == "content"
    with local_app(tmp_path, role="hub") as original, local_app(tmp_path / "restored", role="hub") as restored:
        expected, found = responses(original), responses(restored)
    for name in expected.keys() - {"overview"}:  # which has the notice of the corrupt file
        assert found[name].json == expected[name].json


def test_commits_that_a_crash_left_in_the_log_are_in_the_copy(tmp_path, data):
    with local_app(tmp_path, role="hub") as local:
        local.state.alerts.update("node2", [make_alert(node="node2")])
        shutil.copytree(data, tmp_path / "crashed")
    (tmp_path / "restored").mkdir()
    assert back_up(tmp_path / "restored/data", "--data-dir", tmp_path / "crashed").exit_code == 0
    with local_app(tmp_path / "restored", role="hub") as restored:
        assert len(restored.state.alerts.firing("node2")) == 1


@pytest.mark.parametrize(
    ("source", "target", "cause"),
    [
        ("data", "data", "exists already"),
        ("data", "missing/copy", "missing: No such file or directory"),
        ("missing", "copy", "cannot read the data folder"),
        (".", "copy", "has no alerts.db"),
    ],
)
def test_a_wrong_folder_is_named(data, tmp_path, source, target, cause):
    before = sorted(tmp_path.rglob("*"))
    result = back_up(tmp_path / target, "--data-dir", tmp_path / source)
    assert (result.exit_code, cause in result.output) == (2, True)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_corrupt_database_gives_no_backup(data, tmp_path):
    with (data / "history.db").open("r+b") as file:
        file.seek(-4096, os.SEEK_END)
        file.write(b"\xff" * 4096)
    result = back_up(tmp_path / "copy", "--data-dir", data)
    assert (result.exit_code, "history.db" in result.output, "it is corrupt" in result.output) == (2, True, True)
    assert not list(tmp_path.glob("copy*"))


def test_a_full_disk_leaves_nothing_behind_and_can_itself_be_backed_up(data, tmp_path, small_disk):
    shutil.copytree(data, small_disk / "data")
    ballast = fill_disk(small_disk)
    assert back_up(tmp_path / "copy", "--data-dir", small_disk / "data").exit_code == 0
    os.truncate(ballast, ballast.stat().st_size - (data / "alerts.db").stat().st_size - 8192)
    result = back_up(small_disk / "copy", "--data-dir", data)
    assert (result.exit_code, "disk is full. No backup was made" in result.output) == (2, True)
    assert sorted(path.name for path in small_disk.iterdir()) == ["ballast", "data"]


def test_root_keeps_the_owner_and_another_user_is_refused(data, tmp_path, monkeypatch):
    need_root()
    tmp_path.chmod(0o755)
    monkeypatch.chdir(tmp_path)  # the folders above it are closed to other users
    os.chown(data, 1234, 1234)
    assert back_up("copy", "--data-dir", "data").exit_code == 0
    assert {path.stat().st_uid for path in [tmp_path / "copy", *tmp_path.glob("copy/*")]} == {1234}
    os.seteuid(NOBODY)
    try:
        with pytest.raises(backup.UserError, match="cannot read the data folder data: Permission denied"):
            backup.back_up(data.relative_to(tmp_path), tmp_path / "other")
    finally:
        os.seteuid(0)


def test_the_only_data_folder_is_found_and_one_of_several_is_never_guessed(data, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(backup, "SERVICE_FOLDERS", ())
    assert "no data folder is found" in back_up(tmp_path / "copy").output
    shutil.copytree(data, backup.default_data_dir("hub"))
    assert back_up(tmp_path / "copy").exit_code == 0
    shutil.copytree(data, backup.default_data_dir("agent"))
    assert "several data folders" in back_up(tmp_path / "second").output
