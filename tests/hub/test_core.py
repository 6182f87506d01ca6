import gzip

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuwatch.collect.recordings import read_recording
from gpuwatch.config.daemon import AgentSettings, HubSettings
from gpuwatch.config.history import HistorySettings
from gpuwatch.config.settings import Settings
from gpuwatch.config.values import Duration
from gpuwatch.hub.main import hub_hooks
from gpuwatch.hub.wire import BadBatch, open_batch
from gpuwatch.model.batch import INGEST_PATH, Batch, Sender
from gpuwatch.pipeline.node import Pipeline
from tests.support.app import AS_ADMIN, AS_AGENT, local_app
from tests.support.system import RECORDINGS

SNAPSHOTS = list(read_recording(RECORDINGS / "placement/darknet.jsonl.gz")[1])[:20]


def batch_of(node, now, agent_id="first", stray=False):
    *_, step = map(Pipeline(node, Settings()).step, SNAPSHOTS if stray else SNAPSHOTS[:1])
    sender = Sender(node=node, agent_id=agent_id, version="0", scrape_address=":9480")
    return msgspec.to_builtins(Batch(sender=sender, sent_at=now, report=step.report, firing=tuple(step.firing)))


def packed(batch):
    return gzip.compress(msgspec.msgpack.encode(batch))


def push(hub, node="node-01", ahead=0, **options):
    return hub.client.post(INGEST_PATH, data=packed(batch_of(node, hub.now + ahead, **options)), headers=AS_AGENT)


def wait(hub, seconds):
    for _ in range(seconds):
        hub.now += 1
        hub.hub.evaluate()
        hub.hub.save_if_due()


def firing(hub):
    return sorted((alert["node"], alert["kind"]) for alert in hub.client.get("/api/v1/alerts").json["alerts"])


@pytest.fixture
def hub(tmp_path):
    with local_app(tmp_path, role="hub") as local:
        yield local


def test_the_receipt_lists_the_sizes_of_gpu_on_the_nodes_that_are_up(hub):
    push(hub, "node-02")
    wait(hub, 1)
    (size,) = push(hub).json["gpu_sizes"]
    card = SNAPSHOTS[0].gpus[0]
    assert (size["name"], size["memory_total"], size["node"]) == (card.name, card.memory_total, "node-02")
    wait(hub, 70)
    assert push(hub).json["gpu_sizes"] == []


def test_a_silent_node_goes_down_keeps_its_alerts_as_stale_and_comes_back(hub):
    push(hub, stray=True)
    wait(hub, 29)
    assert firing(hub) == [("node-01", "stray_context")]
    wait(hub, 3)
    assert {a["kind"]: a["stale"] for a in hub.client.get("/api/v1/alerts").json["alerts"]} == {
        "node_down": False,
        "stray_context": True,
    }
    (node,) = hub.client.get("/api/v1/nodes").json["nodes"]
    assert (node["up"], {(gpu["state"], gpu["memory_used"]) for gpu in node["gpus"]}) == (False, {("unknown", None)})

    push(hub, stray=True)
    assert [(a["kind"], a["stale"]) for a in hub.client.get("/api/v1/alerts").json["alerts"]] == [
        ("stray_context", False)
    ]


def test_nodes_that_went_dark_together_go_down_together(hub):
    for number in range(10):
        push(hub, f"rack-{number}")
        wait(hub, 1)
    for _ in range(4):
        push(hub, "elsewhere")
        wait(hub, 10)
    alerts = hub.client.get("/api/v1/alerts").json["alerts"]
    assert (len(alerts), len({alert["started_at"] for alert in alerts})) == (10, 1)


def test_a_node_that_is_only_late_does_not_go_down_with_a_dead_one(hub):
    push(hub, "dead")
    wait(hub, 9)
    push(hub, "late")
    wait(hub, 25)
    push(hub, "late")
    wait(hub, 1)
    assert [alert["node"] for alert in hub.client.get("/api/v1/alerts?state=all").json["alerts"]] == ["dead"]


def test_nodes_that_die_one_after_another_delay_none_beyond_45_seconds(hub):
    for second in range(45):
        push(hub, f"node-{second}")
        wait(hub, 1)
    assert ("node-0", "node_down") in firing(hub)


def test_an_agent_that_pushes_but_no_longer_samples_is_down_until_it_samples(hub):
    def push_no_sample(times):
        for _ in range(times):
            batch = batch_of("node-01", hub.now) | {"report": None}
            assert hub.client.post(INGEST_PATH, data=packed(batch), headers=AS_AGENT).status_code == 200
            wait(hub, 10)

    push(hub)
    push_no_sample(8)
    assert firing(hub) == []
    push_no_sample(4)
    (alert,) = hub.client.get("/api/v1/alerts?state=all").json["alerts"]
    assert (alert["kind"], alert["state"], "no fresh sample" in alert["evidence"][0]) == ("node_down", "firing", True)
    assert not hub.client.get("/api/v1/nodes").json["nodes"][0]["up"]
    push(hub)
    assert firing(hub) == []


def test_alerts_can_still_end_after_the_inventory_is_lost(tmp_path):
    with local_app(tmp_path, role="hub") as hub:
        push(hub, "returns")
        push(hub, "gone", stray=True)
        wait(hub, 40)
    (tmp_path / "data/nodes.json").write_text("{")
    with local_app(tmp_path, role="hub") as hub:
        assert push(hub, "returns").status_code == 200
        assert hub.client.delete("/api/v1/nodes/gone", headers=AS_ADMIN).status_code == 200
        assert firing(hub) == []


def test_a_restarted_hub_gives_every_node_time_and_still_misses_the_one_that_died(tmp_path):
    with local_app(tmp_path, role="hub") as hub:
        push(hub, "dead-before")
        wait(hub, 40)
        push(hub, "alive")
        push(hub, "dead-since")
        wait(hub, 1)
        (known,) = hub.state.alerts.firing()
    with local_app(tmp_path, role="hub") as hub:
        hub.now += 3600
        wait(hub, 25)
        assert hub.state.alerts.firing() == [known]
        push(hub, "alive")
        wait(hub, 10)
        assert firing(hub) == [("dead-before", "node_down"), ("dead-since", "node_down")]
        push(hub, "dead-before")
        assert firing(hub) == [("dead-since", "node_down")]


def test_only_a_silent_node_can_be_retired_and_it_stays_gone(tmp_path):
    with local_app(tmp_path, role="hub") as hub:
        push(hub, stray=True)
        assert "still reporting" in hub.client.delete("/api/v1/nodes/node-01", headers=AS_ADMIN).json["error"]
        wait(hub, 40)
        assert hub.client.delete("/api/v1/nodes/node-01", headers=AS_ADMIN).status_code == 200
        assert hub.client.delete("/api/v1/nodes/node-01", headers=AS_ADMIN).status_code == 404
    with local_app(tmp_path, role="hub") as hub:
        wait(hub, 60)
        assert (firing(hub), hub.client.get("/api/v1/nodes").json["nodes"]) == ([], [])


def test_a_skewed_clock_is_named_until_it_is_put_right(hub):
    push(hub, ahead=-600)
    push(hub, ahead=-601)
    wait(hub, 1)
    push(hub, ahead=-20)
    wait(hub, 1)
    (alert,) = hub.state.alerts.firing()
    assert alert.summary == "The clock of node-01 is 10 min behind the hub's."
    push(hub, ahead=1)
    wait(hub, 1)
    assert firing(hub) == []


def test_batches_that_waited_for_a_paused_hub_are_no_skewed_clock(hub):
    for waited in (0, 90, 74, 57, 38, 14, 0):
        push(hub, ahead=-waited)
        wait(hub, 1)
    assert hub.client.get("/api/v1/alerts?state=all").json["alerts"] == []


def test_a_second_agent_with_the_same_name_is_refused_and_named(hub):
    for _ in range(5):
        push(hub, stray=True)
        wait(hub, 5)
        assert push(hub, agent_id="second").status_code == 409
        wait(hub, 5)
    assert firing(hub) == [("node-01", "duplicate_node"), ("node-01", "stray_context")]
    for _ in range(7):
        push(hub, stray=True)
        wait(hub, 10)
    assert firing(hub) == [("node-01", "stray_context")]


@pytest.mark.parametrize("is_still_there", [True, False])
def test_a_restarted_hub_resolves_a_duplicate_only_once_it_has_stayed_away(tmp_path, is_still_there):
    def push_for(seconds, agents):
        for agent_id in agents * (seconds // 5 // len(agents)):
            push(hub, agent_id=agent_id)
            wait(hub, 5)

    with local_app(tmp_path, role="hub") as hub:
        push_for(30, ["first", "second"])
        (known,) = hub.state.alerts.firing()
    with local_app(tmp_path, role="hub") as hub:
        push_for(80, ["first", "second"] if is_still_there else ["first"])
        assert [alert.id for alert in hub.state.alerts.firing()] == ([known.id] if is_still_there else [])


@pytest.mark.parametrize(
    ("address", "hub_down_seconds", "status"), [("127.0.0.1", 0, 200), ("192.0.2.1", 40, 200), ("192.0.2.1", 0, 409)]
)
def test_a_machine_that_reboots_along_with_the_hub_is_no_duplicate(tmp_path, address, hub_down_seconds, status):
    with local_app(tmp_path, role="hub") as hub:
        hub.now -= hub_down_seconds
        push(hub)
        hub.hub.save()
    with local_app(tmp_path, role="hub") as hub:
        hub.client.environ_base["REMOTE_ADDR"] = address
        assert push(hub, agent_id="after the reboot").status_code == status
        assert push(hub).status_code == (409 if status == 200 else 200)


def test_a_replacement_agent_takes_the_name_with_no_alert(hub):
    push(hub)
    statuses = []
    for _ in range(5):
        wait(hub, 9)
        statuses.append(push(hub, agent_id="second").status_code)
    assert statuses == [409, 200, 200, 200, 200]
    assert hub.client.get("/api/v1/alerts?state=all").json["alerts"] == []


def test_agents_are_listed_for_prometheus_at_the_address_that_the_hub_sees(hub):
    assert hub.client.get("/api/v1/prometheus/targets").json == []
    push(hub)
    assert [group["targets"] for group in hub.client.get("/api/v1/prometheus/targets").json] == [["127.0.0.1:9480"]]


def test_a_pods_ipv6_address_gets_its_brackets(hub):
    advertise = AgentSettings(advertise="fd00:10::7:9480").advertise  # as the chart's $(POD_IP):9480 expands
    sender = Sender(node="node-01", agent_id="a", version="0", scrape_address=advertise)
    hub.hub.ingest(Batch(sender=sender, sent_at=hub.now), "fd00:10::7")
    assert hub.client.get("/api/v1/prometheus/targets").json[0]["targets"] == ["[fd00:10::7]:9480"]


def test_agents_that_prometheus_cannot_reach_are_named(tmp_path):
    with local_app(tmp_path, Settings(history=HistorySettings(prometheus="http://127.0.0.1:9")), "hub") as hub:
        for node, listens, comes_from in (
            ("closed", "127.0.0.1:9480", "192.0.2.1"),
            ("open", ":9480", "192.0.2.2"),
            ("local", "127.0.0.1:9480", "127.0.0.1"),
        ):
            sender = Sender(node=node, agent_id=node, version="0", scrape_address=listens)
            hub.hub.ingest(Batch(sender=sender, sent_at=hub.now), comes_from)
        hub_hooks(hub.state, hub.hub).periodic_jobs[0].run()
        assert "so closed will have no charts" in hub.state.notices["scrapes"]


def test_the_hubs_own_series_do_not_grow_with_the_cluster(hub):
    def series():
        hub.state.metrics.invalidate()
        return [line.rpartition(" ")[0] for line in hub.client.get("/metrics").text.splitlines()]

    push(hub, stray=True)
    of_one = series()
    for number in range(5):
        push(hub, f"more-{number}", stray=True)
    assert series() == of_one


def test_a_newer_agents_fields_and_kinds_are_taken_and_its_version_is_shown(hub):
    batch = batch_of("node-01", hub.now, stray=True) | {"novelty": 1}
    batch["report"] |= {"version": "9.0", "novelty": [1]}
    batch["firing"][0]["kind"] = "novel_kind"
    assert hub.client.post(INGEST_PATH, data=packed(batch), headers=AS_AGENT).status_code == 200
    assert hub.client.get("/api/v1/nodes").json["nodes"][0]["version"] == "9.0"
    assert hub.client.get("/api/v1/alerts").json["alerts"][0]["title"] == "Novel kind"


GOOD = batch_of("node-01", 1_800_000_000, stray=True)


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "cut off"),
        (b"plain text", 400, "not a gzipped"),
        (packed(GOOD)[:-30], 400, "cut off"),
        (gzip.compress(b"\x81\xa1x" + b"\x91" * 100_000), 400, "not a gzipped"),
        (gzip.compress(bytes(20 << 20)), 413, "expands"),
        (packed(GOOD | {"format": 2}), 400, "upgrade the hub"),
        (packed(GOOD | {"sent_at": float("nan")}), 400, "not a time"),
        (packed(GOOD | {"sender": GOOD["sender"] | {"node": "node-02"}}), 400, "only its own node"),
        (packed(GOOD | {"sender": GOOD["sender"] | {"node": "a\nb"}}), 400, "printable"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_bad_batch_is_refused_with_its_cause_and_leaves_no_trace(hub, body, status, cause):
    response = hub.client.post(INGEST_PATH, data=body, headers=AS_AGENT)
    assert (response.status_code, cause in response.json["error"]) == (status, True)
    assert (hub.state.cluster.nodes(), hub.state.alerts.firing()) == ([], [])


@given(st.data())
def test_a_corrupted_batch_is_either_read_or_refused(data):
    content = bytearray(msgspec.msgpack.encode(GOOD))
    for place, byte in data.draw(
        st.lists(st.tuples(st.integers(0, len(content) - 1), st.integers(0, 255)), max_size=4)
    ):
        content[place] = byte
    try:
        assert isinstance(open_batch(gzip.compress(content)), Batch)
    except BadBatch as error:
        assert str(error)


def test_a_full_hub_turns_newcomers_away(tmp_path):
    with local_app(tmp_path, Settings(hub=HubSettings(max_nodes=1)), "hub") as hub:
        assert [push(hub, node).status_code for node in ("one", "two", "one")] == [200, 409, 200]


def test_an_agents_list_resolves_only_its_own_alerts(hub):
    for _ in range(2):
        push(hub, stray=True, ahead=600)
    wait(hub, 1)
    push(hub, ahead=600)
    assert [(alert.kind, alert.source) for alert in hub.state.alerts.firing()] == [("clock_skew", "hub")]


@pytest.mark.parametrize("claim", [{"source": "hub"}, {"nodes": ["node-01", "node-02"]}])
def test_an_agent_cannot_speak_for_the_hub_or_for_another_node(hub, claim):
    batch = GOOD | {"firing": [GOOD["firing"][0] | claim]}
    response = hub.client.post(INGEST_PATH, data=packed(batch), headers=AS_AGENT)
    assert (response.status_code, "only about its own node" in response.json["error"]) == (400, True)


def test_a_reload_reaches_the_hubs_detectors(hub):
    push(hub)
    hub.hub.reconfigure(Settings(hub=HubSettings(node_down_after=Duration(100))))
    wait(hub, 99)
    assert firing(hub) == []
    wait(hub, 3)
    assert firing(hub) == [("node-01", "node_down")]
