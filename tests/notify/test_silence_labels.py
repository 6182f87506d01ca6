"""Silences show their GPUs and jobs as people know them."""

import pytest

from gpuwatch.model.job import Job
from tests.support.alerts import make_alert, resolved
from tests.support.app import AS_ADMIN, local_app
from tests.support.system import RECORDINGS

MIG = "MIG-5f0c2a9d-1111-2222-3333-444444444444"


@pytest.fixture
def local(tmp_path):
    with local_app(tmp_path) as local:
        yield local


def add(local, **fields):
    return local.client.post("/api/v1/silences", json={"duration": "2h", "reason": "Known"} | fields, headers=AS_ADMIN)


def labels(local, silence):
    (found,) = local.client.get(f"/api/v1/silences?state=all&id={silence.json['id']}").json["silences"]
    return found["gpu_label"], found["job_label"]


def test_a_card_and_a_job_keep_their_names_after_they_are_gone(local):
    local.play(RECORDINGS / "placement/darknet.jsonl.gz", seconds=100)
    (alert,) = local.state.alerts.firing()
    here, anywhere = add(local, alert_id=alert.id), add(local, gpu=alert.gpu_uuids[0], job=alert.job.id)
    local.state.alerts.retire(alert.node)
    local.state.cluster.remove(alert.node)
    assert not local.state.alerts.firing() and "darknet" not in alert.job.id
    assert labels(local, here) == ("0", "darknet")
    assert labels(local, anywhere) == ("0 of node-01", "darknet")


def test_a_mig_instance_is_placed_by_its_alert_also_once_that_has_resolved(local):
    job = Job(kind="slurm", id="41", array_id="38_3", name="train")
    alert = make_alert(gpu=2, job=job, started_at=local.now - 60, mig_uuid=MIG)
    local.state.alerts.update(alert.node, [alert])
    silence = add(local, alert_id=alert.id)
    assert labels(local, silence) == ("2 (MIG instance 5f0c2a9d)", "38_3 (train)")
    local.now += 100
    local.state.alerts.update(alert.node, [resolved(alert)])
    assert labels(local, silence)[0] == "2 (MIG instance 5f0c2a9d)"


def test_what_is_not_known_is_shown_as_it_was_typed(local):
    silence = add(local, gpu="4-7,GPU-5f0c2a9d-1111-2222-3333-444444444444", job="research/vllm-*")
    assert labels(local, silence) == ("4-7,GPU-5f0c2a9d", "research/vllm-*")


@pytest.mark.parametrize(("query", "name"), [("?author=alice", "alice"), ("", "admin")])
def test_whoever_ends_a_silence_or_maintenance_is_named(local, query, name):
    body = {"nodes": "a", "duration": "1h", "reason": "Firmware"}
    window = local.client.post("/api/v1/maintenance", json=body, headers=AS_ADMIN).json
    for path in (f"maintenance/{window['id']}", f"silences/{add(local, node='b').json['id']}"):
        local.client.delete(f"/api/v1/{path}{query}", headers=AS_ADMIN)
    assert [one["ended_by"] for one in local.client.get("/api/v1/silences?state=all").json["silences"]] == [name] * 2
