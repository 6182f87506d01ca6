"""What the desk keeps: across repeats, disorder, restarts and a failing disk."""

import time
from contextlib import contextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from gpuwatch.alerts.search import Search
from gpuwatch.alerts.silences import Silence
from gpuwatch.notify.desk import AlertDesk
from tests.support.alerts import make_alert, node_down, resolved, revised
from tests.support.disks import fill_disk
from tests.support.system import wait_for

DAY = 86400


def silence(seconds=3600, **fields):
    now = time.time()
    return Silence(id="s1", reason="Maintenance", author="admin", created_at=now, expires_at=now + seconds, **fields)


def everything(desk):
    return {alert.id: (alert.state, alert.revision) for alert in desk.search(Search(), "all", limit=5000).alerts}


@contextmanager
def full_disk(desk):
    """SQLite's own limit gives the error that a full disk gives, once the file has to grow."""
    database = desk._records.store.database
    with database.transaction() as db:
        db.execute("pragma max_page_count = 1")
    yield
    with database.transaction() as db:
        db.execute("pragma max_page_count = 1000000")


def bulky_alert(**fields):
    return make_alert(evidence=("x" * 50_000,), **fields)


@settings(max_examples=25)
@given(order=st.lists(st.integers(0, 4), max_size=10).flatmap(lambda extra: st.permutations([*extra, *range(5)])))
def test_changes_in_any_order_and_number_end_the_same(tmp_path_factory, configure, order):
    over, lasting = make_alert(), make_alert(job="42")
    changes = [over, revised(over, pids=(1,)), resolved(revised(over)), lasting, revised(lasting, severity="critical")]
    folder = tmp_path_factory.mktemp("desk")
    for part in (order[:4], order[4:]):
        desk = AlertDesk(configure(), folder)
        assert all(desk.update("node1", [changes[index]]) for index in part)
        found = everything(desk)
        desk.stop()
    assert found == {over.id: ("resolved", 3), lasting.id: ("firing", 2)}


def test_the_complete_list_refreshes_text_without_touching_the_disk(open_desk):
    desk, alert = open_desk(), make_alert()
    desk.update("node1", [alert, node_down("node1")])
    fresh = structs.replace(alert, summary="It now holds 500 MiB.")
    statements = []
    with desk._records.store.database.transaction() as db:
        db.conn.set_trace_callback(statements.append)
    assert desk.update("node1", [], [fresh])
    assert desk.update("node2", [], [])
    assert fresh in desk.firing("node1")
    assert not [statement for statement in statements if "insert" in statement]


def test_the_complete_list_repairs_missed_transitions_but_leaves_node_down(open_desk):
    desk, gone, new, down = open_desk(), make_alert(), make_alert(job="42"), node_down("node1")
    desk.update("node1", [gone, down])
    desk.update("node1", [], [new])
    assert {alert.id for alert in desk.firing()} == {new.id, down.id}
    desk.update("node1", [resolved(gone, after=77)])
    assert [change.time - gone.started_at for change in desk.detail(gone.id).changes] == [0, 77]


def test_an_old_list_neither_ends_an_alert_for_good_nor_revives_one(open_desk):
    desk, alert = open_desk(), make_alert()
    desk.update("node1", [alert], [alert])
    desk.update("node1", [], [])
    desk.update("node1", [], [alert])
    assert desk.firing() == [alert]
    desk.update("node1", [resolved(alert)], [])
    desk.update("node1", [], [alert])
    assert desk.firing() == []


def test_one_node_cannot_change_the_alerts_of_another(open_desk):
    desk, alert = open_desk(), make_alert()
    desk.update("node1", [alert])
    desk.update("node2", [resolved(alert)], [])
    assert desk.firing() == [alert]


def test_a_down_nodes_alerts_stay_as_stale(open_desk):
    desk = open_desk()
    desk.update("node1", [make_alert(), node_down("node1")])
    desk.set_stale(["node1"])
    assert {view.kind: view.stale for view in desk.search(Search()).alerts} == {
        "stray_context": True,
        "node_down": False,
    }
    desk.set_stale([])
    assert not any(view.stale for view in desk.search(Search()).alerts)


def test_retiring_a_node_resolves_its_alerts_without_a_message(open_desk, hook):
    desk, alert = open_desk(webhook__url=hook.url), make_alert()
    desk.update("node1", [alert, node_down("node1")])
    hook.wait_for(1)
    desk.retire("node1")
    assert desk.firing() == []
    desk.update("node2", [make_alert(node="node2", job="42")])
    assert [message.json["event"] for message in hook.wait_for(2)] == ["firing", "firing"]
    desk.update("node1", [], [alert])
    assert desk.firing("node1") == [alert]


def test_a_restart_keeps_ids_and_silences_and_sends_nothing_twice(open_desk, hook):
    told, silenced = make_alert(), make_alert(node="node2", job="42")
    desk = open_desk(webhook__url=hook.url)
    desk.put_silence(silence(node="node2"))
    desk.update("node1", [told])
    desk.update("node2", [silenced])
    wait_for(desk.messages)
    desk.stop()
    desk = open_desk(webhook__url=hook.url)
    assert {view.id: view.silenced for view in desk.search(Search()).alerts} == {told.id: False, silenced.id: True}
    assert [message.alert_ids for message in desk.messages()] == [(told.id,)]
    desk.update("node1", [told, resolved(told)], [])
    assert [message.json["event"] for message in hook.wait_for(2)] == ["firing", "resolved"]


def test_a_restart_keeps_the_wait_and_the_reminders_timer(open_desk, hook):
    desk = open_desk(webhook__url=hook.url, notify__group_wait="1h")
    desk.update("node1", [make_alert()])
    desk.stop()
    desk = open_desk(webhook__url=hook.url, notify__group_wait="1h", clock=lambda: time.time() + 3600)
    wait_for(desk.messages)
    desk.stop()
    open_desk(webhook__url=hook.url, clock=lambda: time.time() + 5 * 3600)
    assert [message.json["event"] for message in hook.wait_for(2)] == ["firing", "reminder"]


def test_a_silence_runs_out_by_itself(open_desk, hook):
    desk = open_desk(webhook__url=hook.url)
    desk.put_silence(short := silence(seconds=1, node="node1"))
    desk.update("node1", [make_alert()])
    assert hook.wait_for(1, timeout=20)[0].json["time"] >= short.expires_at


def test_on_a_full_disk_all_goes_on_from_memory_and_is_written_later(open_desk, hook, tmp_path, configure, monkeypatch):
    monkeypatch.setattr("gpuwatch.notify.desk._DISK_RETRY", 0.1)
    desk, lasting, over = open_desk(webhook__url=hook.url), bulky_alert(), bulky_alert(job="42")
    with full_disk(desk):
        assert not desk.update("node1", [lasting, over, resolved(over)])
        assert not desk.update("node1", [lasting]), "a batch that is sent again is still not on disk"
        assert not desk.put_silence(silence(node="node2"))
        assert "full" in desk.health().storage_error
        assert {message.json["event"] for message in hook.wait_for(2)} == {"firing", "missed"}
        expected = everything(desk)
        assert len(expected) == 2
    wait_for(lambda: desk.health().storage_ok)
    onlooker = AlertDesk(configure(), tmp_path)
    assert (everything(onlooker), len(onlooker.silences())) == (expected, 1)
    onlooker.stop()


def test_a_restart_on_a_full_disk_still_knows_its_alerts_and_silences(open_desk, small_disk):
    desk, old, new = open_desk(folder=small_disk), make_alert(), make_alert(job="42")
    desk.update("node1", [old])
    desk.put_silence(silence(node="node1"))
    desk.stop()
    ballast = fill_disk(small_disk)
    desk = open_desk(folder=small_disk)
    assert not desk.update("node1", [new])
    assert {view.id: view.silenced for view in desk.search(Search()).alerts} == {old.id: True, new.id: True}
    ballast.unlink()
    assert desk.update("node1", [new])


def test_a_file_that_goes_corrupt_is_refilled_from_memory(open_desk, tmp_path):
    desk, first, second = open_desk(), make_alert(), make_alert(job="42")
    desk.update("node1", [first])
    desk.put_silence(silence(node="node2"))
    desk._records.store.database._disconnect()
    (tmp_path / "alerts.db").write_bytes(b"not a database" * 1000)
    wait_for(lambda: desk.update("node1", [second]))
    desk.stop()
    desk = open_desk()
    assert ({alert.id for alert in desk.firing()}, len(desk.silences())) == ({first.id, second.id}, 1)


def test_what_is_older_than_the_retention_is_pruned_unless_it_still_fires(open_desk, hook):
    lasting, over = make_alert(), make_alert(job="42")
    desk = open_desk(webhook__url=hook.url)
    desk.update("node1", [lasting, over, resolved(over)])
    desk.put_silence(silence(node="node2"))
    wait_for(lambda: len(desk.messages()) == 2)
    desk.stop()
    desk = open_desk(clock=lambda: time.time() + 31 * DAY)
    wait_for(lambda: set(everything(desk)) == {lasting.id})
    desk.stop()
    desk = open_desk()
    assert (desk.silences(), desk.messages()) == ([], [])


def test_text_that_is_not_unicode_is_still_stored_and_sent(open_desk, hook):
    desk = open_desk(webhook__url=hook.url)
    assert desk.update("node1", [make_alert(summary="caf\udce9 holds memory")])
    assert "holds memory" in hook.wait_for(1)[0].json["alerts"][0]["summary"]


def test_an_alert_whose_pids_never_settle_keeps_a_bounded_history(open_desk):
    desk, changes = open_desk(), [make_alert()]
    for pid in range(200):
        changes.append(revised(changes[-1], pids=(pid,)))
    desk.update("node1", changes)
    history = desk.detail(changes[0].id).changes
    assert (len(history), history[0].pids, history[-1].pids) == (50, (4200,), (199,))


@pytest.mark.parametrize("state", ["firing", "resolved", "all"])
def test_pages_hold_every_alert_once(open_desk, state):
    desk = open_desk()
    alerts = [make_alert(job=str(n), started_at=time.time() // 1 - n % 3) for n in range(1300)]
    desk.update("node1", [*alerts, *map(resolved, alerts[100:])])
    seen, cursor = [], None
    while (page := desk.search(Search(), state, limit=70 if state == "firing" else 550, cursor=cursor)).alerts:
        seen += [alert.id for alert in page.alerts]
        if not (cursor := page.next):
            break
    wanted = {"firing": alerts[:100], "resolved": alerts[100:], "all": alerts}[state]
    assert sorted(seen) == sorted(alert.id for alert in wanted)
