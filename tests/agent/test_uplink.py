"""The spool and the uplink, against the real hub code with no socket between."""

import errno
import gzip

import msgspec
import pytest

from gpuwatch.agent.hub_client import HubClient
from gpuwatch.agent.spool import Spool
from gpuwatch.collect.recordings import read_recording
from gpuwatch.config.daemon import AgentSettings
from gpuwatch.config.settings import Settings
from gpuwatch.errors import UserError
from gpuwatch.model.batch import SpoolRecord
from gpuwatch.model.notice import UserRequest
from tests.agent.link import fail, linked
from tests.support.disks import hung_files
from tests.support.system import RECORDINGS


def test_the_spool_outlives_a_restart_and_gives_alerts_first(tmp_path):
    spool = Spool(tmp_path, 1 << 20)
    for content, urgent in ((b"old", False), (b"alert", True), (b"new", False)):
        spool.add(content, urgent)
    spool = Spool(tmp_path, 1 << 20)
    spool.add(b"newest", False)
    assert list(spool.peek(10, 1000).values()) == [b"alert", b"old", b"new", b"newest"]
    assert list(spool.peek(10, 1).values()) == [b"alert"]


def test_a_full_spool_drops_its_oldest_history_and_keeps_its_alerts(tmp_path):
    spool = Spool(tmp_path, 3 * 4096)
    spool.add(b"alert", True)
    for number in range(10):
        spool.add(b"%d" % number, False)
    assert list(spool.peek(10, 1000).values()) == [b"alert", b"8", b"9"]
    assert (spool.dropped, len(list(tmp_path.iterdir()))) == (8, 3)


def test_a_spool_that_cannot_write_keeps_spool_records_in_memory(tmp_path):
    (tmp_path / "file").touch()
    spool = Spool(tmp_path / "file/spool", 1 << 20)
    spool.add(b"alert", True)
    assert list(spool.peek(10, 1000).values()) == [b"alert"]


def test_records_that_waited_in_memory_are_written_once_that_works(tmp_path):
    (tmp_path / "spool").touch()
    spool = Spool(tmp_path / "spool", 1 << 20)
    spool.add(b"first", False)
    (tmp_path / "spool").unlink()
    spool.add(b"second", False)
    assert list(Spool(tmp_path / "spool", 1 << 20).peek(10, 1000).values()) == [b"first", b"second"]


def test_on_a_hung_disk_alerts_are_offered_history_keeps_its_order_and_a_restart_loses_none(tmp_path, monkeypatch):
    spool = Spool(tmp_path / "spool", 1 << 20)
    spool.add(b"before", False)
    with hung_files(tmp_path, monkeypatch):
        for content, urgent in ((b"first", False), (b"alert", True), (b"second", False)):
            spool.add(content, urgent)
        ((entry, content),) = spool.peek(10, 1000).items()
        assert content == b"alert"
        spool.remove(entry)
    assert list(Spool(tmp_path / "spool", 1 << 20).peek(10, 1000).values()) == [b"before", b"first", b"second"]


def test_running_out_of_file_descriptors_costs_no_spool_record(tmp_path, monkeypatch):
    def no_descriptor(_):
        raise OSError(errno.EMFILE, "Too many open files")

    spool = Spool(tmp_path, 1 << 20)
    spool.add(b"alert", True)
    with monkeypatch.context() as shortage:
        shortage.setattr("pathlib.Path.read_bytes", no_descriptor)
        assert spool.peek(10, 1000) == {}
    assert list(spool.peek(10, 1000).values()) == [b"alert"]


@pytest.fixture
def link(tmp_path, monkeypatch):
    """An agent that has spooled the whole darknet story, and a hub that has heard none of it."""
    with linked(tmp_path, monkeypatch) as link:
        link.play(read_recording(RECORDINGS / "placement/darknet.jsonl.gz")[1])
        yield link.agent, link.uplink, link.hub


def test_a_proxy_variable_that_is_no_http_proxy_is_one_line(monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("http_proxy", "socks5://user1:s3cret@127.0.0.1:9")
    with pytest.raises(UserError, match=r"does not name an HTTP proxy$"):
        HubClient(Settings(agent=AgentSettings(hub="http://127.0.0.1:9", hub_use_proxy=True)))


def assert_the_hub_has_it_all(agent, uplink, hub):
    assert len(uplink.spool) == 0
    for path, part in (("alerts?state=all", "alerts"), ("usage?by=user", "rows")):
        ours, theirs = (side.client.get(f"/api/v1/{path}").json[part] for side in (agent, hub))
        assert ours and theirs == ours


def test_a_batch_whose_receipt_was_lost_is_sent_again_and_counted_once(link):
    agent, uplink, hub = link
    hub.meddle_after = lambda: fail(None)
    assert [uplink.push() for _ in range(6)] == pytest.approx([1.2, 2.4, 4.8, 9.6, 12, 12])
    assert "cannot push" in agent.state.notices["hub"]
    hub.meddle_after = lambda: None
    uplink.push()
    assert_the_hub_has_it_all(*link)
    assert agent.state.notices == {}


def test_a_damaged_spool_record_blocks_nothing(link):
    _, uplink, _ = link
    uplink.spool.add(b"\xc1 not msgpack", True)
    uplink.spool.add(msgspec.msgpack.encode({"slices": "none"}), False)
    for _ in range(60):
        uplink.push()
    assert_the_hub_has_it_all(*link)
    assert uplink.spool.dropped == 2


@pytest.mark.parametrize("status", [400, 401, 404, 409, 413, 500])
def test_a_hub_that_refuses_everything_costs_no_spool_record(link, status):
    _, uplink, hub = link
    hub.meddle = lambda _: fail(status)
    for _ in range(60):
        uplink.push()
    hub.meddle = lambda _: None
    uplink.push()
    assert_the_hub_has_it_all(*link)


def test_a_spool_record_that_the_hub_fails_on_blocks_nothing(link):
    _, uplink, hub = link
    uplink.spool.add(msgspec.msgpack.encode({"poison": 1}), True)
    hub.meddle = lambda batch: b"poison" in gzip.decompress(batch) and fail(500)
    for _ in range(60):
        uplink.push()
    assert_the_hub_has_it_all(*link)
    assert uplink.spool.dropped == 1


def test_a_hub_that_fails_on_all_history_costs_no_spool_record_and_is_not_blamed_on_a_clock(link):
    agent, uplink, hub = link
    hub.meddle = lambda batch: b"slices" in gzip.decompress(batch) and fail(500)
    for _ in range(200):
        uplink.push()
    assert uplink.spool.dropped == 0
    assert [notice.partition(",")[0] for notice in agent.state.notices.values()] == [
        "The hub fails on some of this node's history"
    ]
    hub.meddle = lambda _: None
    for _ in range(5):
        uplink.push()
    assert_the_hub_has_it_all(*link)
    assert agent.state.notices == {}


def test_a_record_of_another_sort_does_not_show_that_the_hub_can_store_history(link):
    _, uplink, hub = link
    hub.meddle = lambda batch: b"slices" in gzip.decompress(batch) and fail(500)
    for number in range(400):
        if number == 200:
            uplink.send(SpoolRecord(requests=(UserRequest(node="node-01", user="user1", time=1, wants_mail=False),)))
        uplink.push()
    assert hub.state.alerts._store.mailboxes.opted_out == {"user1"}
    assert uplink.spool.dropped == 0


def test_a_hub_that_stores_history_for_a_moment_and_fails_again_costs_at_most_one_record(link):
    _, uplink, hub = link
    allowance = [0]

    def meddle(batch):
        if count := gzip.decompress(batch).count(b"slices"):
            if count > allowance[0]:
                fail(500)
            allowance[0] -= count

    hub.meddle = meddle
    for number in range(400):
        allowance[0] += number == 200
        uplink.push()
    assert allowance == [0] and uplink.spool.dropped <= 1


def test_a_passing_refusal_costs_no_spool_record(link):
    _, uplink, hub = link
    refusals = iter([True, False] * 3)  # a batch, then its first spool record twice, each with the empty batch after it
    hub.meddle = lambda _: next(refusals, False) and fail(400)
    for _ in range(60):
        uplink.push()
    assert_the_hub_has_it_all(*link)
    assert uplink.spool.dropped == 0


def test_the_log_says_so_when_a_hub_that_was_away_refuses_the_token(link, caplog):
    _, uplink, hub = link
    for status in (None, None, 401, 401):
        hub.meddle = lambda _, status=status: fail(status)
        uplink.push()
    assert caplog.text.count("cannot push") == 2


def test_a_proxy_with_a_small_limit_gets_the_spool_records_one_by_one(link):
    _, uplink, hub = link
    hub.meddle = lambda batch: len(msgspec.msgpack.decode(gzip.decompress(batch))["parcels"]) > 1 and fail(413)
    for _ in range(60):
        uplink.push()
    assert_the_hub_has_it_all(*link)


def test_retry_after_is_honoured(link):
    _, uplink, hub = link
    hub.meddle = lambda _: fail(429, retry_after=20)
    assert uplink.push() >= 20


def test_what_the_hub_could_not_store_stays_in_the_spool(link, monkeypatch):
    _, uplink, hub = link
    with monkeypatch.context() as full_disk:
        full_disk.setattr(hub.state.history, "add", lambda rollups, **_: False)
        uplink.push()
    assert hub.client.get("/api/v1/nodes").json["nodes"][0]["up"]
    uplink.push()
    assert_the_hub_has_it_all(*link)
