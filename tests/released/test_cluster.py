"""A hub goes on reading older agents' batches and its own inventory, and an agent its spool."""

import shutil

import msgspec
import pytest

from gpuwatch.agent.spool import Spool
from gpuwatch.hub.wire import open_spool_record
from gpuwatch.model.batch import INGEST_PATH
from gpuwatch.text import MIB
from tests.released.dump import RELEASES
from tests.support.app import AS_AGENT, local_app

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def test_a_batch(release, tmp_path):
    with local_app(tmp_path, role="hub") as hub:
        receipt = hub.client.post(INGEST_PATH, data=(release / "batch.gz").read_bytes(), headers=AS_AGENT).json
        node = hub.client.get("/api/v1/nodes/node-01").json
        usage = hub.client.get("/api/v1/usage?since=0").json
    assert (receipt["stored"], receipt["refused"]) == (True, [])
    assert [(alert["kind"], alert["wasted_bytes"]) for alert in node["alerts"]] == [("stray_context", 410 * MIB)]
    assert node["gpus"][0]["memory_used"] == 31612 * MIB
    assert [row["name"] for row in usage["rows"]] == ["user2", "user1"]
    assert usage["total"]["held_hours"] * 3600 == pytest.approx(8 * 30, abs=0.1)


def test_the_inventory(release, tmp_path):
    (tmp_path / "data").mkdir(0o700)
    shutil.copy(release / "nodes.json", tmp_path / "data")
    with local_app(tmp_path, role="hub") as hub:
        (node,) = hub.client.get("/api/v1/nodes").json["nodes"]
        (group,) = hub.client.get("/api/v1/prometheus/targets").json
    assert (node["name"], len(node["gpus"]), group["targets"]) == ("node-01", 8, ["127.0.0.1:9480"])


def test_the_spool(release, tmp_path):
    spool = Spool(shutil.copytree(release / "spool", tmp_path / "spool"), MIB)
    spool_records = [open_spool_record(msgspec.Raw(content), "node-01") for content in spool.peek(100, MIB).values()]
    assert [alert.kind for spool_record in spool_records for alert in spool_record.changes] == ["stray_context"]
    assert sum(piece.end - piece.start for spool_record in spool_records for piece in spool_record.rollups) == 30
