"""What is firing reaches the hub whatever waits in the spool, and no clock or name costs the spool a record."""

import gzip
import random
from contextlib import nullcontext

import pytest
from msgspec.structs import replace

from benchmarks.synthetic import START
from gpuwatch.alerts.record import Now
from gpuwatch.collect.recordings import read_recording
from gpuwatch.hub.wire import open_batch
from gpuwatch.model.batch import SpoolRecord
from gpuwatch.pipeline.node import Step
from tests.agent.link import fail, linked
from tests.detect.rig import gpu, holding, node
from tests.store import building
from tests.support.alerts import make_alert, resolved, revised, settings_from
from tests.support.disks import fill_disk, hung_databases, hung_files, small_disk  # noqa: F401
from tests.support.system import RECORDINGS, wait_for

DAY = 86400
STORY = list(read_recording(RECORDINGS / "placement/darknet.jsonl.gz")[1])


@pytest.fixture
def link(tmp_path, monkeypatch):
    with linked(tmp_path, monkeypatch, hub_settings=settings_from(tmp_path, webhook__url="http://127.0.0.1:9")) as link:
        yield link


def busy(start, seconds=20):
    return [replace(node(gpu(holding(100, 10))), time=start + offset) for offset in range(0, seconds + 1, 10)]


def change(link, alert):
    """Publishes one change, as a sample would."""
    firing = [other for other in link.step.firing if other.id != alert.id] + [alert] * (alert.state == "firing")
    link.set_time(max(link.agent.now, alert.time))
    link.step = Step(replace(link.step.report, time=link.agent.now), [alert], firing, [])
    link.feed.publish(link.step)
    return alert


def fire(link, kind="stray_context", **fields):
    return change(link, make_alert(kind, "node-01", started_at=link.agent.now + 1, **fields))


def lose_gpu(link):
    return fire(link, "hardware_fault", gpu=7, job=None, severity="critical")


def churn(link, count, after_each=lambda: None):
    """Alerts that last 1 s, which is too brief to be sent."""
    for _ in range(count):
        change(link, resolved(fire(link), after=1))
        after_each()


def record_of(side, alert):
    return side.state.alerts._store.find(alert.id)


def pending(hub):
    records = hub.state.alerts._store.open.values()
    return {record.alert.id: [each.pending for each in record.deliveries.values()] for record in records}


def alerts_on(side):
    return side.client.get("/api/v1/alerts?state=all&limit=500").json["alerts"]


def test_a_lost_gpu_reaches_a_hub_whose_disk_is_full(tmp_path, monkeypatch, small_disk):  # noqa: F811
    settings = settings_from(tmp_path, webhook__url="http://127.0.0.1:9")
    with linked(tmp_path, monkeypatch, small_disk, settings) as link:
        link.play(busy(START))
        link.push()
        ballast = fill_disk(small_disk)
        churn(link, 40, link.push)
        lost = lose_gpu(link)
        link.push()
        assert link.hub.state.alerts.storage_error() and len(link.uplink.spool) > 80
        assert link.hub.state.alerts.firing() == [lost]
        assert pending(link.hub) == {lost.id: ["firing"]}
        ballast.unlink()
        link.push(5)
        assert len(link.uplink.spool) == 0
        assert pending(link.hub) == {lost.id: ["firing"]}
        assert len(alerts_on(link.hub)) == 41


@pytest.mark.parametrize("hung_side", ["agent", "hub"])
def test_a_lost_gpu_gets_through_while_a_disk_hangs_and_nothing_is_lost(link, monkeypatch, hung_side):
    side = getattr(link, hung_side)
    link.play(busy(START))
    # Both sides share this process's thread for small files, and a push to the hub touches none.
    small_files = hung_files(side.state.data_dir, monkeypatch) if side is link.agent else nullcontext()
    with small_files, hung_databases(side.state, monkeypatch):
        link.play(busy(START + 30, 60))
        lost = lose_gpu(link)
        link.push()
        assert link.uplink.push() >= 9  # a backlog that cannot be delivered is no reason to push more often
        assert link.hub.state.alerts.firing() == link.agent.state.alerts.firing() == [lost]
        assert pending(link.hub) == {lost.id: ["firing"]}
        wait_for(lambda: link.push() or "History is paused" in side.client.get("/api/v1/session").text)
        assert 'gpuwatch_storage_ok{database="cards"} 0.0' in side.client.get("/metrics").text

    def has_caught_up():
        link.feed._keep(SpoolRecord())
        link.push()
        states = link.agent.state, link.hub.state
        for state in states:
            state.cards.save()
        return not (len(link.uplink.spool) or any(each.history.problem or each.cards.storage_error for each in states))

    wait_for(has_caught_up)
    assert not link.uplink.spool.dropped
    for each in (link.agent, link.hub):
        with each.state.history.database.reading() as db:
            assert (START, START + 90) in db.execute("select start, stop from received").fetchall()
        with each.state.cards.database.reading() as db:
            assert db.execute("select alert_id from faults").fetchall() == [(lost.id,)]


def test_a_backlog_neither_delays_nor_resolves_nor_misdates_anything(link):
    link.play(busy(START))
    known = fire(link, gpu=1)
    link.push()
    ended = change(link, resolved(known, after=30))  # the hub is away from here on
    lost = lose_gpu(link)
    churn(link, 60)
    lost = change(link, revised(lost, time=link.agent.now, pids=(7,)))
    link.set_time(link.agent.now + 3600)
    expected = {lost.id: ["firing"], ended.id: ["missed"]}
    while len(link.uplink.spool):
        link.push()
        assert link.hub.state.alerts.firing() == [lost]
        assert record_of(link.hub, ended).alert == ended
        assert pending(link.hub) == expected
    ours, theirs = ([(a["id"], a["state"], a["time"]) for a in alerts_on(side)] for side in (link.agent, link.hub))
    assert len(ours) == 62 and theirs == ours
    assert record_of(link.hub, lost).changes == record_of(link.agent, lost).changes


@pytest.mark.parametrize("loss", ["no room", "no disk"])
def test_what_is_firing_gets_through_when_the_spool_has_lost_it(link, loss):
    link.play(busy(START))
    if loss == "no room":
        link.uplink.spool.max_bytes = 4096
    lost = lose_gpu(link)
    churn(link, 30)
    for path in (link.agent.state.data_dir / "spool").iterdir() if loss == "no disk" else ():
        path.unlink()
    link.push()
    assert link.hub.state.alerts.firing() == [lost]


@pytest.mark.parametrize("status", [400, 500])
def test_a_report_that_the_hub_fails_on_holds_back_neither_alerts_nor_history(link, status):
    link.play(busy(START))
    lost = lose_gpu(link)
    link.hub.meddle = lambda body: b"command" in gzip.decompress(body) and fail(status)
    link.push(10)
    assert link.hub.state.alerts.firing() == [lost]
    assert link.hub.state.cluster.get("node-01").report.trimmed and link.uplink.spool.dropped == 0
    assert stored_by(link.hub) == stored_by(link.agent)


def postmortem(time, recording=b""):
    return SpoolRecord(postmortems=(building.postmortem("one", time, "node-01", recording=recording),))


def stored_by(side):
    with side.state.history.database.reading() as db:
        held = db.execute("select sum(held) from usage_3600 where tenant").fetchone()[0]
        return held, db.execute("select count(*) from postmortems").fetchone()[0]


@pytest.mark.parametrize("hub_ahead", [-3 * DAY, -400 * DAY, 400 * DAY])
def test_history_waits_for_a_hub_whose_clock_is_wrong_and_alerts_do_not(link, hub_ahead):
    link.hub_ahead = hub_ahead
    link.play(busy(START, 600))
    link.uplink.send(postmortem(START))
    lost = lose_gpu(link)
    waiting = len(link.uplink.spool) - 1  # all but that alert
    link.push(5)
    assert lost in link.hub.state.alerts.firing()
    assert (len(link.uplink.spool), link.uplink.spool.dropped) == (waiting, 0)
    assert "clock" in "".join(link.agent.state.notices.values())
    assert link.uplink.push() >= 9  # it does not hurry to offer them again
    link.hub_ahead = 0
    link.set_time(link.agent.now)
    link.push(5)
    assert stored_by(link.hub) == (stored_by(link.agent)[0], 1)
    assert (len(link.uplink.spool), link.agent.state.notices) == (0, {})


def test_history_from_a_clock_that_was_ahead_holds_up_no_later_history(link):
    link.hub_ahead = -60 * DAY
    link.play(busy(START + 60 * DAY, 700))
    link.feed.flush()
    misdated, link.hub_ahead = len(link.uplink.spool), 0
    link.start_agent()
    link.play(busy(START, 100))
    link.push(3)
    assert stored_by(link.hub) == (100_000, 0)
    assert (len(link.uplink.spool), link.uplink.spool.dropped) == (misdated, 0)


def test_an_agent_of_release_0_1_0_is_told_to_keep_what_is_dated_ahead(link):
    receipts = []
    link.edit_receipt = lambda receipt: receipts.append(receipt) or receipt
    link.hub_ahead = -3 * DAY
    link.play(busy(START))
    link.push()
    assert [(receipt.stored, receipt.refused) for receipt in receipts] == [(False, ())]


def test_what_a_hub_of_release_0_1_0_refuses_for_its_date_is_kept(link):
    reasons = (
        "malformed slice: it is dated more than 2 days ahead",
        "malformed post-mortem: its id, node, time, revision or size is out of bounds",
    )
    link.play(busy(START + 3 * DAY, 10))
    link.uplink.send(postmortem(START + 3 * DAY))
    ahead = link.uplink.spool.peek(10, 1 << 20)
    link.start_agent()
    link.play(busy(START))
    link.edit_receipt = lambda receipt: type(receipt)(version="0.1.0", stored=True, refused=reasons)
    link.push()
    link.start_agent()
    assert len(ahead) == 2 and link.uplink.spool.peek(10, 1 << 20) == ahead


def test_a_renamed_node_delivers_its_spool_under_its_new_name(link):
    link.play(STORY)
    link.uplink.send(postmortem(link.agent.now))
    link.start_agent("node-02")
    link.push(3)
    assert (len(link.uplink.spool), link.uplink.spool.dropped) == (0, 0)
    assert stored_by(link.hub) == (stored_by(link.agent)[0], 1)
    assert [(a["id"], a["node"]) for a in alerts_on(link.hub)] == [(a["id"], "node-02") for a in alerts_on(link.agent)]


def test_a_burst_of_alerts_drains_whole_through_a_proxy_that_takes_little_more_than_a_report(link):
    link.play(busy(START))
    burst = [make_alert(node="node-01", job=str(number), started_at=START) for number in range(40)]
    link.uplink.send(SpoolRecord(changes=tuple(map(resolved, burst))))
    link.hub.meddle = lambda body: len(gzip.decompress(body)) > 3000 and fail(413)
    link.push(80)
    assert (len(link.uplink.spool), link.uplink.spool.dropped) == (0, 0)
    assert (len(alerts_on(link.hub)), stored_by(link.hub)) == (40, (20_000, 0))


def test_a_postmortem_that_a_proxy_finds_too_large_arrives_without_its_recording(link):
    link.play(busy(START))
    link.uplink.send(postmortem(START, recording=bytes(100_000)))
    link.hub.meddle = lambda body: len(gzip.decompress(body)) > 50_000 and fail(413)
    link.push(10)
    assert stored_by(link.hub) == (20_000, 1)
    assert (len(link.uplink.spool), link.uplink.spool.dropped) == (0, 0)


@pytest.mark.parametrize(("revisions", "has_ended"), [(0, True), (1, True), (1, False), (3, False)])
def test_an_agent_that_restarts_from_an_old_alert_store_is_still_heard(link, revisions, has_ended):
    """As after its disk was full: it counts revisions again from one that the hub has passed."""
    link.play(busy(START))
    stored = alert = fire(link, "hardware_fault", job=None)
    for pid in range(revisions):
        alert = change(link, revised(alert, pids=(pid,), time=alert.time + 10, observed_at=alert.time + 10))
    if has_ended:
        change(link, resolved(alert, after=50))
    link.push()
    store = link.hub.state.alerts._store
    record = record_of(link.hub, stored)
    store.record_notified(record, "webhook", record.alert, Now(START, 0), in_digest=False, previewed=False)

    link.step = replace(link.step, changes=[], firing=[stored])
    link.feed.publish(link.step)
    link.push()
    assert pending(link.hub) == ({} if has_ended else {stored.id: [None]})  # it has not seen the cause again yet

    worse = revised(stored, severity="critical", time=START + 200, observed_at=START + 200)
    link.feed.publish(replace(link.step, firing=[worse]))
    link.push()
    assert link.hub.state.alerts.firing() == [worse]
    assert pending(link.hub) == {stored.id: ["firing"]}


def test_one_passing_error_does_not_trim_the_report(link):
    link.play(busy(START))
    link.push()
    errors = [500]
    link.hub.meddle = lambda body: errors and fail(errors.pop())
    link.push()
    assert link.hub.state.cluster.get("node-01").report.processes and link.agent.state.notices == {}


@pytest.mark.parametrize("status", [None, 408])
def test_a_backlog_that_a_slow_link_cannot_carry_holds_back_nothing(link, status):
    link.play(busy(START))
    link.uplink.send(postmortem(START, recording=random.Random(0).randbytes(200_000)))
    lost = lose_gpu(link)
    link.hub.meddle = lambda body: len(body) > 100_000 and fail(status)
    link.push()
    assert link.hub.state.alerts.firing() == [lost]
    link.push(10)
    assert stored_by(link.hub) == (stored_by(link.agent)[0], 1)


@pytest.mark.parametrize("status", [429, 504])
def test_a_hub_with_no_room_for_a_backlog_still_gets_the_alerts(link, status):
    link.play(busy(START, 600))
    lost = lose_gpu(link)
    link.hub.meddle = lambda body: open_batch(body).spool_records and fail(status)
    link.push(2)
    assert link.hub.state.alerts.firing() == [lost]
    link.hub.meddle = lambda body: None
    link.push(2)
    assert stored_by(link.hub) == stored_by(link.agent)


def test_what_a_later_hub_refuses_for_its_size_is_not_blamed_on_a_clock(link):
    link.edit_receipt = lambda receipt: replace(receipt, version="0.2.0")
    link.play(busy(START))
    (record,) = postmortem(START + 100).postmortems
    huge = replace(record, postmortem=replace(record.postmortem, evidence=("x" * 300_000,)))
    link.uplink.send(SpoolRecord(postmortems=(huge,)))
    link.push()
    assert (len(link.uplink.spool), link.uplink.spool.dropped, link.agent.state.notices) == (0, 1, {})
