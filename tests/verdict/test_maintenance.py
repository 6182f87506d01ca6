"""Maintenance, through the API."""

import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from gpuwatch.model.maintenance import Maintenance
from tests.detect.rig import gpu, node
from tests.support.app import AS_ADMIN, local_app
from tests.support.system import wait_for

PATH = "/api/v1/maintenance"
WINDOW = {"nodes": "node-[01-02]", "reason": "New <fans>", "duration": "1h"}


def feed(local, name, **fault):
    local.feed([replace(node(gpu(), gpu(index=1, **fault)), time=local.now)], name)


def offered(local):
    return sorted(free["node"] for free in local.client.get("/api/v1/free-gpus").json["nodes"])


def silenced(local):
    return sorted(alert["node"] for alert in local.client.get("/api/v1/alerts").json["alerts"] if alert.get("silenced"))


def test_its_nodes_are_silenced_marked_and_not_offered_until_it_is_ended_even_across_a_restart(tmp_path):
    with local_app(tmp_path) as local:
        feed(local, "node-01")
        feed(local, "node-02", xids=(48,))
        feed(local, "node-03", xids=(48,))
        window = local.client.post(PATH, json=WINDOW, headers=AS_ADMIN).json
        assert (window["state"], window["node_count"], window["stored"]) == ("active", 2, True)
        assert (offered(local), silenced(local)) == (["node-03"], ["node-02"])
        assert local.client.post(PATH, json=WINDOW, headers=AS_ADMIN).json["id"] == window["id"]
        assert local.client.get("/api/v1/nodes/node-02").json["verdict"]["health"] == "drain"
    with local_app(tmp_path) as local:
        feed(local, "node-01")
        assert offered(local) == [] and b"gpuwatch_gpu_free{" in (metrics := local.client.get("/metrics").data)
        assert all(
            line.endswith((b" 0", b" 0.0")) for line in metrics.splitlines() if line.startswith(b"gpuwatch_gpu_free{")
        )
        check = local.client.get("/api/v1/check").json
        assert (check["exit_code"], check["line"]) == (1, "drain: in maintenance: New <fans>")
        assert local.client.get("/api/v1/check?ignore_maintenance=true").json["exit_code"] == 0
        assert local.client.delete(f"{PATH}/{window['id']}", headers=AS_ADMIN).json["state"] == "ended"
        assert (offered(local), silenced(local)) == (["node-01"], [])
        assert local.client.get(PATH).json == {"maintenance": []}
        assert len(local.client.get(f"{PATH}?state=all").json["maintenance"]) == 1


def test_the_verdicts_and_maintenance_are_exported(tmp_path):
    with local_app(tmp_path) as local:
        local.client.post(PATH, json=WINDOW, headers=AS_ADMIN)
        feed(local, "node-01", xids=(48,))
        ones = [
            (sample.name, sample.labels.get("gpu"), sample.labels.get("health") or sample.labels["cause"])
            for family in text_string_to_metric_families(local.client.get("/metrics").text)
            for sample in family.samples
            if sample.value and sample.name.endswith(("_health", "_out_of_service"))
        ]
    assert ones == [
        ("gpuwatch_node_health", None, "drain"),
        ("gpuwatch_gpu_health", "0", "healthy"),
        ("gpuwatch_gpu_health", "1", "drain"),
        ("gpuwatch_node_out_of_service", None, "maintenance"),
    ]


def test_planned_maintenance_is_shown_and_starts_and_ends_by_itself(tmp_path):
    with local_app(tmp_path) as local:
        feed(local, "node-01", xids=(48,))
        local.client.post(PATH, json=WINDOW | {"starts_at": local.now + 0.2, "duration": 1}, headers=AS_ADMIN)
        assert local.client.get("/api/v1/nodes/node-01").json["maintenance"]["state"] == "planned"
        assert (offered(local), silenced(local)) == (["node-01"], [])
        assert local.client.get("/api/v1/silences?state=all").json["silences"] == []
        local.now += 0.5
        wait_for(lambda: (offered(local), silenced(local)) == ([], ["node-01"]))
        local.now += 1
        wait_for(lambda: (offered(local), silenced(local)) == (["node-01"], []))


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"nodes": " , "}, "name at least one"),
        ({"nodes": "gpu[9-1]"}, "low to high"),
        ({"reason": " "}, "needs a reason"),
        ({"duration": "soon"}, "duration"),
        ({"starts_at": 5}, "over already"),
        ({"starts_at": 1e300}, "within 366d"),
    ],
)
def test_a_bad_window_is_refused_with_its_cause(tmp_path, change, error):
    with local_app(tmp_path) as local:
        assert local.client.post(PATH, json=WINDOW).status_code == 401
        answer = local.client.post(PATH, json=WINDOW | change, headers=AS_ADMIN)
        assert answer.status_code == 400 and error in answer.json["error"]
        assert local.client.get(PATH).json == {"maintenance": []}


def test_an_agent_keeps_its_hubs_window_across_a_restart_until_the_hub_drops_it(tmp_path):
    with local_app(tmp_path) as local:
        times = {"starts_at": local.now + 30, "ends_at": local.now + 900}  # the hub's clock is ahead
        window = Maintenance(id="a", nodes="node-*", reason="Fans", author="admin", state="active", **times)
        local.state.alerts.follow_maintenance([window])
    with local_app(tmp_path) as local:
        feed(local, "node-01")
        assert offered(local) == []
        local.state.alerts.follow_maintenance([])
        assert offered(local) == ["node-01"]
