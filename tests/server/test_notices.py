"""What the dashboard and `gpuwatch status` are told of the daemon's own storage."""

import pytest

from tests.support.app import AS_ADMIN, local_app
from tests.support.disks import fill_disk
from tests.support.system import RECORDINGS

DARKNET = RECORDINGS / "placement/darknet.jsonl.gz"


def notices(local):
    return local.client.get("/api/v1/session").json["notices"]


def test_a_full_disk_is_shown_for_as_long_as_it_lasts(small_disk):
    with local_app(small_disk) as local:
        assert notices(local) == []
        ballast = fill_disk(small_disk)
        local.play(DARKNET, 60)
        alerts, history = notices(local)
        assert alerts.startswith("Alerts and silences cannot be stored") and "full" in alerts
        assert history.startswith("History is paused") and "full" in history
        ballast.unlink()
        local.play(DARKNET, 60)
        local.client.post("/api/v1/silences", json={"node": "*", "duration": 60, "reason": "a"}, headers=AS_ADMIN)
        assert notices(local) == []


@pytest.mark.parametrize("name", ["alerts.db", "history.db"])
def test_a_corrupt_database_is_shown_until_its_file_is_moved_away(tmp_path, name):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / name).write_bytes(b"not a database" * 500)
    with local_app(tmp_path) as local:
        (kept,) = (tmp_path / "data").glob(f"{name}.corrupt-*")
        (notice,) = notices(local)
        assert kept.name in notice
        kept.rename(tmp_path / "elsewhere")
        assert notices(local) == []
