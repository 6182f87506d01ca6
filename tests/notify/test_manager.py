"""What the alert manager keeps: across repeats, disorder, restarts and a failing disk."""

import time
from contextlib import contextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from gpuwatch.alerts.search import Search
from gpuwatch.alerts.silences import Silence
from gpuwatch.notify.manager import AlertManager
from tests.support.alerts import make_alert, node_down, resolved, revised
from tests.support.disks import fill_disk
from tests.support.system import wait_for

DAY = 86400


def silence(seconds=3600, **fields):
    now = time.time()
    return Silence(id="s1", reason="Maintenance", author="admin", created_at=now, expires_at=now + seconds, **fields)


def everything(manager):
    return {alert.id: (alert.state, alert.revision) for alert in manager.search(Search(), "all", limit=5000).alerts}


@contextmanager
def full_disk(manager):
    """SQLite's own limit gives the error that a full disk gives, once the file has to grow."""
    database = manager._disk.database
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
    folder = tmp_path_factory.mktemp("alerts")
    for part in (order[:4], order[4:]):
        manager = AlertManager(configure(), folder)
        assert all(manager.update("node1", [changes[index]]) for index in part)
        found = everything(manager)
        manager.stop()
    assert found == {over.id: ("resolved", 3), lasting.id: ("firing", 2)}


def test_the_complete_list_refreshes_text_without_touching_the_disk(open_manager):
    manager, alert = open_manager(), make_alert()
    manager.update("node1", [alert])
    manager.update(None, [node_down("node1")])
    fresh = structs.replace(alert, summary="It now holds 500 MiB.")
    statements = []
    with manager._disk.database.transaction() as db:
        db.conn.set_trace_callback(statements.append)
    assert manager.update("node1", [], [fresh])
    assert manager.update("node2", [], [])
    assert fresh in manager.firing("node1")
    assert not [statement for statement in statements if "insert" in statement]


def test_the_complete_list_repairs_missed_transitions_but_leaves_node_down(open_manager):
    manager, gone, new, down = open_manager(), make_alert(), make_alert(job="42"), node_down("node1")
    manager.update("node1", [gone])
    manager.update(None, [down])
    manager.update("node1", [], [new])
    assert {alert.id for alert in manager.firing()} == {new.id, down.id}
    manager.update("node1", [resolved(gone, after=77)])
    assert [change.time - gone.started_at for change in manager.detail(gone.id).changes] == [0, 77]


def test_an_old_list_neither_ends_an_alert_for_good_nor_revives_one(open_manager):
    manager, alert = open_manager(), make_alert()
    manager.update("node1", [alert], [alert])
    manager.update("node1", [], [])
    manager.update("node1", [], [alert])
    assert manager.firing() == [alert]
    manager.update("node1", [resolved(alert)], [])
    manager.update("node1", [], [alert])
    assert manager.firing() == []


def test_one_node_cannot_change_the_alerts_of_another(open_manager):
    manager, alert = open_manager(), make_alert()
    manager.update("node1", [alert])
    manager.update("node2", [resolved(alert)], [])
    assert manager.firing() == [alert]


def test_a_down_nodes_alerts_stay_as_stale(open_manager):
    manager = open_manager()
    manager.update("node1", [make_alert()])
    manager.update(None, [down := node_down("node1")])
    assert {view.kind: view.stale for view in manager.search(Search()).alerts} == {
        "stray_context": True,
        "node_down": False,
    }
    manager.update(None, [resolved(down)])
    assert not any(view.stale for view in manager.search(Search()).alerts)


def test_retiring_a_node_resolves_its_alerts_without_a_message(open_manager, hook):
    manager, alert = open_manager(webhook__url=hook.url), make_alert()
    manager.update("node1", [alert])
    manager.update(None, [node_down("node1")])
    hook.wait_for(1)
    manager.retire("node1")
    assert manager.firing() == []
    manager.update("node2", [make_alert(node="node2", job="42")])
    assert [message.json["event"] for message in hook.wait_for(2)] == ["firing", "firing"]
    manager.update("node1", [], [alert])
    assert manager.firing("node1") == [alert]


def test_a_restart_keeps_ids_and_silences_and_sends_nothing_twice(open_manager, hook):
    sent, silenced = make_alert(), make_alert(node="node2", job="42")
    manager = open_manager(webhook__url=hook.url)
    manager.put_silence(silence(node="node2"))
    manager.update("node1", [sent])
    manager.update("node2", [silenced])
    wait_for(manager.messages)
    manager.stop()
    manager = open_manager(webhook__url=hook.url)
    assert {view.id: view.silenced for view in manager.search(Search()).alerts} == {sent.id: False, silenced.id: True}
    assert [message.alert_ids for message in manager.messages()] == [(sent.id,)]
    manager.update("node1", [sent, resolved(sent)], [])
    assert [message.json["event"] for message in hook.wait_for(2)] == ["firing", "resolved"]


def test_a_restart_keeps_the_wait_and_the_reminders_timer(open_manager, hook):
    manager = open_manager(webhook__url=hook.url, notify__group_wait="1h")
    manager.update("node1", [make_alert()])
    manager.stop()
    manager = open_manager(webhook__url=hook.url, notify__group_wait="1h", clock=lambda: time.time() + 3600)
    wait_for(manager.messages)
    manager.stop()
    open_manager(webhook__url=hook.url, clock=lambda: time.time() + 5 * 3600)
    assert [message.json["event"] for message in hook.wait_for(2)] == ["firing", "reminder"]


def test_a_silence_runs_out_by_itself(open_manager, hook):
    manager = open_manager(webhook__url=hook.url)
    manager.put_silence(short := silence(seconds=1, node="node1"))
    manager.update("node1", [make_alert()])
    assert hook.wait_for(1, timeout=20)[0].json["time"] >= short.expires_at


def test_on_a_full_disk_all_goes_on_from_memory_and_is_written_later(
    open_manager, hook, tmp_path, configure, monkeypatch
):
    monkeypatch.setattr("gpuwatch.notify.manager._DISK_RETRY_SECONDS", 0.1)
    manager, lasting, over = open_manager(webhook__url=hook.url), bulky_alert(), bulky_alert(job="42")
    with full_disk(manager):
        assert not manager.update("node1", [lasting, over, resolved(over)])
        assert not manager.update("node1", [lasting]), "a batch that is sent again is still not on disk"
        assert not manager.put_silence(silence(node="node2"))
        assert "full" in manager.health().storage_error
        assert {message.json["event"] for message in hook.wait_for(2)} == {"firing", "missed"}
        expected = everything(manager)
        assert len(expected) == 2
    wait_for(lambda: manager.health().storage_ok)
    onlooker = AlertManager(configure(), tmp_path)
    assert (everything(onlooker), len(onlooker.silences())) == (expected, 1)
    onlooker.stop()


def test_on_a_hung_disk_alerts_are_still_sent_and_shown_and_are_written_later(
    open_manager, hook, tmp_path, configure, monkeypatch
):
    monkeypatch.setattr("gpuwatch.notify.manager._DISK_RETRY_SECONDS", 0.1)
    manager, first, second = open_manager(webhook__url=hook.url), make_alert(), make_alert(job="42")
    monkeypatch.setattr("gpuwatch.disk_thread._MAX_WAIT_SECONDS", 0.2)
    database = manager._disk.database
    with database._write_lock, database._read_lock:  # no other thread's use of the file returns
        assert not manager.update("node1", [first])
        assert "alerts.db does not answer" in manager.health().storage_error
        assert hook.wait_for(1)[0].json["event"] == "firing"
        assert not manager.update("node1", [resolved(first), second])
        assert not manager.put_silence(silence(node="node1"))
        assert hook.wait_for(2)[1].json["event"] == "resolved"
        expected = everything(manager)
        assert expected == {first.id: ("resolved", 2), second.id: ("firing", 1)}
    wait_for(lambda: manager.health().storage_ok)
    onlooker = AlertManager(configure(), tmp_path)
    assert (everything(onlooker), len(onlooker.silences())) == (expected, 1)
    onlooker.stop()


def test_a_write_that_ends_after_the_deadline_counts_and_is_not_repeated(open_manager, monkeypatch):
    monkeypatch.setattr("gpuwatch.notify.manager._DISK_RETRY_SECONDS", 0.05)
    manager, alert, inserts = open_manager(), make_alert(), []
    monkeypatch.setattr("gpuwatch.disk_thread._MAX_WAIT_SECONDS", 0.05)

    def slow_disk(statement):
        if statement.startswith("insert or replace into cases"):
            inserts.append(statement)
            time.sleep(0.3)

    with manager._disk.database.transaction() as db:
        db.conn.set_trace_callback(slow_disk)
    assert not manager.update("node1", [alert])
    wait_for(lambda: manager.update("node1", [alert]), timeout=10)
    assert len(inserts) == 1


def test_a_restart_on_a_full_disk_still_knows_its_alerts_and_silences(open_manager, small_disk):
    manager, old, new = open_manager(folder=small_disk), make_alert(), make_alert(job="42")
    manager.update("node1", [old])
    manager.put_silence(silence(node="node1"))
    manager.stop()
    ballast = fill_disk(small_disk)
    manager = open_manager(folder=small_disk)
    assert not manager.update("node1", [new])
    assert {view.id: view.silenced for view in manager.search(Search()).alerts} == {old.id: True, new.id: True}
    ballast.unlink()
    assert manager.update("node1", [new])


def test_a_file_that_goes_corrupt_is_refilled_from_memory(open_manager, tmp_path):
    manager, first, second = open_manager(), make_alert(), make_alert(job="42")
    manager.update("node1", [first])
    manager.put_silence(silence(node="node2"))
    with manager._disk.database._write_lock:  # or the maintenance thread could reopen the file in between
        manager._disk.database._disconnect()
        (tmp_path / "alerts.db").write_bytes(b"not a database" * 1000)
    wait_for(lambda: manager.update("node1", [second]))
    manager.stop()
    manager = open_manager()
    assert ({alert.id for alert in manager.firing()}, len(manager.silences())) == ({first.id, second.id}, 1)


def test_what_is_older_than_the_retention_is_pruned_unless_it_still_fires(open_manager, hook):
    lasting, over = make_alert(), make_alert(job="42")
    manager = open_manager(webhook__url=hook.url)
    manager.update("node1", [lasting, over, resolved(over)])
    manager.put_silence(silence(node="node2"))
    wait_for(lambda: len(manager.messages()) == 2)
    manager.stop()
    hours = 0
    manager = open_manager(clock=lambda: time.time() + 31 * DAY + hours * 3600)
    for hours in range(15 * 24):  # noqa: B007  # retention follows a downtime only after two weeks of running
        manager._maintain()
    assert set(everything(manager)) == {lasting.id}
    manager.stop()
    manager = open_manager()
    assert (manager.silences(), manager.messages()) == ([], [])


def test_text_that_is_not_unicode_is_still_stored_and_sent(open_manager, hook):
    manager = open_manager(webhook__url=hook.url)
    assert manager.update("node1", [make_alert(summary="caf\udce9 holds memory")])
    assert "holds memory" in hook.wait_for(1)[0].json["alerts"][0]["summary"]


def test_an_alert_whose_pids_never_settle_keeps_a_bounded_history(open_manager):
    manager, changes = open_manager(), [make_alert()]
    for pid in range(200):
        changes.append(revised(changes[-1], pids=(pid,)))
    manager.update("node1", changes)
    history = manager.detail(changes[0].id).changes
    assert (len(history), history[0].pids, history[-1].pids) == (50, (4200,), (199,))


@pytest.mark.parametrize("state", ["firing", "resolved", "all"])
def test_pages_hold_every_alert_once(open_manager, state):
    manager = open_manager()
    alerts = [make_alert(job=str(n), started_at=time.time() // 1 - n % 3) for n in range(1300)]
    manager.update("node1", [*alerts, *map(resolved, alerts[100:])])
    seen, cursor = [], None
    while (page := manager.search(Search(), state, limit=70 if state == "firing" else 550, cursor=cursor)).alerts:
        seen += [alert.id for alert in page.alerts]
        if not (cursor := page.next):
            break
    wanted = {"firing": alerts[:100], "resolved": alerts[100:], "all": alerts}[state]
    assert sorted(seen) == sorted(alert.id for alert in wanted)
