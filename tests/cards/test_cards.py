"""Cards' records, from snapshots through an agent's pipeline and feed, and on to a hub."""

import gzip
import json
import sqlite3
from contextlib import closing

import msgspec
import pytest

from gpuwatch.config.settings import Settings
from gpuwatch.model.batch import INGEST_PATH, Batch, Sender, SpoolRecord
from gpuwatch.model.cards import XidEvent
from gpuwatch.model.gpu import Gpu, XidDetail
from gpuwatch.pipeline.node import Pipeline
from tests.detect.rig import gpu, holding, node
from tests.support.alerts import make_alert, resolved, revised
from tests.support.app import AS_AGENT, local_app

HOUR, DAY = 3600, 86400
SERIAL = "1650923001234"
IDENTITY = {"serial": SERIAL, "part_number": "692-2G520-0200-000", "vbios_version": "96.00.74.00.0D"}


def card(*allocations, **fields):
    return gpu(*allocations, **{"uuid": "GPU-aaaa", "slot": "slot 4", "pci_bus_id": "0:18:0"} | IDENTITY | fields)


class Agent:
    """Pushes each sample to the hub twice, as after a lost receipt."""

    def __init__(self, hub, local, name):
        self.hub, self.local, self.name, self.spool = hub, local, name, []
        self.pipeline, self.feed = Pipeline(name, Settings()), local.new_feed(self.spool.append)

    def play(self, *gpus, samples=1, after=0, **fields):
        self.hub.now += after
        for _ in range(samples):
            self.local.now = self.hub.now = self.hub.now + 10
            step = self.pipeline.step(msgspec.structs.replace(node(*gpus, **fields), time=self.hub.now))
            self.feed.publish(step)
            for _ in range(2):
                push(self.hub, self.name, self.spool, report=step.report, firing=tuple(step.firing))
            self.spool.clear()
        return self


def push(hub, name="node1", records=(), **fields):
    raw = tuple(msgspec.Raw(msgspec.msgpack.encode(record)) for record in records)
    batch = Batch(sender=Sender(node=name, agent_id=name, version="0"), sent_at=hub.now, spool_records=raw, **fields)
    answer = hub.client.post(INGEST_PATH, data=gzip.compress(msgspec.msgpack.encode(batch)), headers=AS_AGENT)
    assert answer.status_code == 200
    return answer.json


def record(local, name=SERIAL):
    (only,) = local.client.get(f"/api/v1/cards/{name}").json["cards"]
    return only


def listing(local, **query):
    return local.client.get("/api/v1/cards", query_string=query).json


def patterns(found):
    return {pattern["title"]: pattern["count"] for pattern in found["patterns"]}


@pytest.fixture
def hub(tmp_path):
    with local_app(tmp_path / "hub", role="hub") as opened:
        yield opened


@pytest.fixture
def agent(tmp_path, hub):
    with local_app(tmp_path / "agent") as local:
        yield Agent(hub, local, "node1")


def test_seven_xid_94s_are_one_pattern_on_the_agent_and_the_hub(hub, agent):
    agent.play(card(), samples=6)
    for day in range(7):
        agent.play(card(xids=(94, 13)), after=DAY / 2, boot_id=str(day)).play(card(), samples=9, after=DAY / 2)
    for local in (hub, agent.local):
        found = record(local)
        assert patterns(found) == {"Xid 94": 7}
        assert [(each["code"], each["count"]) for each in found["xids"]] == [(94, 7)]
        assert [fault["ended_at"] is None for fault in found["faults"]] == [True, False, False]
        assert "keeps reporting Xid 94" in found["verdict"]["reason"]
        assert "7 times in 6 days" in found["verdict"]["reason"]
        assert [(each["name"], each["verdict"]["health"]) for each in listing(local)["nodes"]] == [
            ("node1", "degraded")
        ]


def test_the_record_follows_a_lost_card_to_another_node_and_outlasts_a_restart(tmp_path):
    with local_app(tmp_path / "hub", role="hub") as hub, local_app(tmp_path / "agent") as local:
        first = Agent(hub, local, "node1").play(card(holding(100, 5), lifetime_ecc_uncorrected=3), samples=3)
        said = (XidDetail(code=79, message="GPU has fallen off the bus.\x1b[2J"),)
        first.play(Gpu(index=0, uuid="GPU-aaaa", fault="lost", xids=(79,), xid_details=said), driver_version="570.1")
        left_at = hub.now
        assert record(hub)["verdict"]["next_action"] == "reboot"
        assert record(hub)["counters"] == {"lifetime_ecc_uncorrected": 3}
        first.play(gpu(uuid="GPU-spare"), samples=10, after=HOUR)
        assert record(hub)["verdict"] is None
        Agent(hub, local, "node2").play(card(index=3, slot="slot 9", row_remap_failed=False), samples=3, after=DAY)
        before = record(hub)
    with local_app(tmp_path / "hub", role="hub") as hub:
        found, text = record(hub, "gpu-AAAA"), hub.client.get(f"/api/v1/cards/{SERIAL}?format=text").text
    assert found | {"verdict": None} == before | {"verdict": None}
    assert [(each["node"], each["slot"]) for each in found["locations"]] == [("node1", "slot 4"), ("node2", "slot 9")]
    assert found["locations"][0]["last_seen"] == left_at
    assert found["locations"][1]["last_seen"] - found["locations"][1]["first_seen"] == 20
    (fault,) = found["faults"]
    assert (fault["node"], set(fault["symptoms"])) == ("node1", {"lost", "xid_79"})
    assert [job["user"] for job in fault["jobs"]] == ["user1"]
    assert fault["ended_at"] > fault["started_at"]
    for fact in (*IDENTITY.values(), "slot 9", "driver 570.1", "has fallen off the bus.", "1 job hit", "bug-report"):
        assert fact in text
    assert "user1" not in text
    assert "\x1b" not in text


def test_cards_go_by_uuid_and_the_gpus_of_one_board_share_its_serial(hub, agent):
    unnamed = Gpu(index=3, uuid="unidentified-3", fault="lost")
    agent.play(card(), card(index=1, uuid="GPU-bbbb"), gpu(index=2, uuid="GPU-geforce", xids=(48,)), unnamed)
    assert len(hub.client.get(f"/api/v1/cards/{SERIAL}").json["cards"]) == 2
    assert patterns(record(hub, "GPU-geforce")) == {"Xid 48": 1}
    assert (listing(hub)["total"], listing(hub)["total_with_faults"]) == (3, 1)
    first = listing(hub, all="true", limit=2)
    rest = listing(hub, all="true", limit=2, cursor=first["next"])
    assert [each["uuid"] for each in first["cards"] + rest["cards"]] == ["GPU-geforce", "GPU-aaaa", "GPU-bbbb"]
    assert [each["uuid"] for each in listing(hub, all="true", q="xid 48")["cards"]] == ["GPU-geforce"]
    assert "No card with the serial number" in hub.client.get("/api/v1/cards/123").json["error"]


def test_pushes_that_change_nothing_write_nothing(hub, agent):
    def rows_written():
        hub.state.cards.save()
        with hub.state.cards.database.transaction() as db:
            return db.conn.total_changes

    agent.play(card(holding(100, 5), remapped_rows_uncorrected=400), samples=3)
    before = rows_written()
    for _ in range(20):
        agent.play(card(holding(100, 5), remapped_rows_uncorrected=400))
        assert rows_written() == before > 0
    agent.play(card(holding(100, 5), remapped_rows_uncorrected=401))
    assert rows_written() == before + 1


def test_a_fault_keeps_its_worst_whatever_the_order_and_ends_when_its_agent_stops_listing_it(hub):
    worst = make_alert("hardware_fault", job=None, started_at=hub.now, severity="critical", symptoms=("xid_48",))
    milder = revised(worst, severity="warning", symptoms=("row_remap_pending",), summary="Milder.")
    push(hub, records=[SpoolRecord(changes=(resolved(milder), worst, milder))], firing=())
    (fault,) = record(hub, "GPU-node1-0")["faults"]
    assert (fault["summary"], fault["symptoms"]) == (worst.summary, ["xid_48", "row_remap_pending"])
    assert fault["ended_at"] == hub.now + 120

    from_old_agent = make_alert("throttled", gpu=1, job=None, started_at=hub.now)
    of_the_node = make_alert("fabric_fault", job=None, gpus=(2, 3), gpu_uuids=("GPU-2", "GPU-3"))
    push(hub, firing=(from_old_agent, of_the_node, make_alert("stray_context", gpu=4)))
    assert [patterns(each) for each in listing(hub)["cards"]][1:] == [{"Throttled": 1}]
    assert record(hub, "GPU-node1-1")["faults"][0]["ended_at"] is None
    hub.now += 30
    push(hub, firing=())
    assert record(hub, "GPU-node1-1")["faults"][0]["ended_at"] == hub.now


def test_an_impossible_xid_event_spoils_only_its_spool_record(hub):
    records = [SpoolRecord(xids=(XidEvent(uuid="GPU-a", code=94, time=hub.now, count=1 << 63),))]
    assert "impossible number" in push(hub, records=records)["refused"][0]


def test_faults_and_removed_cards_are_kept_as_long_as_usage(hub, agent):
    retention = Settings().history.usage_retention
    agent.play(card(xids=(48,)), gpu(index=1, uuid="GPU-old"), boot_id="a")
    agent.play(card(), gpu(index=1, uuid="GPU-new"), samples=10, boot_id="b")
    for days, total, with_faults in ((384, 3, 1), (2, 2, 0)):
        agent.play(card(), gpu(index=1, uuid="GPU-new"), after=days * DAY)
        for _ in range(15 * 24):  # retention follows a jump only after two weeks of running
            hub.now += HOUR
            hub.state.cards.maintain(hub.now, retention)
        assert (listing(hub)["total"], listing(hub)["total_with_faults"]) == (total, with_faults)


def test_a_fault_waits_in_memory_while_the_file_cannot_be_written(hub, agent):
    agent.play(card())
    with hub.state.cards.database.transaction() as db:
        db.execute("pragma busy_timeout = 0")
    with closing(sqlite3.connect(hub.state.data_dir / "cards.db")) as other:
        other.execute("begin immediate")
        agent.play(card(xids=(48,))).play(card())
        assert 'gpuwatch_storage_ok{database="cards"} 0' in hub.client.get("/metrics").text
        assert "records cannot be stored" in json.dumps(hub.client.get("/api/v1/session").json)
    assert patterns(record(hub)) == {"Xid 48": 1}
    assert hub.state.cards.storage_error is None


def test_a_corrupt_file_is_set_aside(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/cards.db").write_bytes(b"not a database" * 1000)
    with local_app(tmp_path) as local:
        local.feed([msgspec.structs.replace(node(card()), time=local.now)])
        assert record(local)["uuid"] == "GPU-aaaa"
        assert "cards.db.corrupt" in json.dumps(local.client.get("/api/v1/session").json)
