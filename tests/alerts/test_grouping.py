import time
from collections import defaultdict
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuwatch.alerts.grouping import next_digest
from gpuwatch.model.job import Job
from tests.support.alerts import make_alert, node_down, resolved, revised

HOUR = 3600


def test_one_message_ten_seconds_after_firing_and_one_after_resolving(simulation):
    alert = make_alert()
    simulation.take(alert)
    simulation.run_until(200)
    simulation.take(resolved(alert))
    assert simulation.timeline(10 * HOUR) == [(10, "firing", 1), (210, "resolved", 1)]
    assert not simulation.store.open


def test_an_alert_that_resolves_within_the_wait_sends_nothing(simulation):
    alert = make_alert()
    simulation.take(alert)
    simulation.run_until(5)
    simulation.take(resolved(alert, after=5))
    assert simulation.timeline(HOUR) == []


def test_new_pids_are_no_news_but_a_higher_severity_is_and_only_once(simulation):
    alert = make_alert("oom_risk")
    simulation.take(alert)
    for at, fields in enumerate([{"pids": (7,)}, *({"severity": s} for s in ["critical", "warning", "critical"])], 1):
        simulation.run_until(at * 20)
        simulation.take(alert := revised(alert, **fields))
    assert simulation.timeline(HOUR) == [(10, "firing", 1), (50, "firing", 1)]


def test_info_is_not_sent_until_it_becomes_a_warning(simulation):
    alert = make_alert(severity="info")
    simulation.take(alert)
    simulation.run_until(100)
    simulation.take(revised(alert, severity="warning"))
    assert simulation.timeline(HOUR) == [(110, "firing", 1)]


@pytest.mark.parametrize("job", [lambda n: "41", lambda n: Job(kind="kubernetes", id=f"ml/w-{n}", group="ml/run")])
def test_one_finding_across_the_nodes_of_a_job_is_one_message(simulation, job):
    alerts = [make_alert(node=f"node{n}", job=job(n)) for n in range(32)]
    for n, alert in enumerate(alerts):
        simulation.run_until(n / 2)
        simulation.take(alert)
    for n, alert in enumerate(alerts):
        simulation.run_until(100 + n / 2)
        simulation.take(resolved(alert))
    assert simulation.timeline(HOUR) == [(25.5, "firing", 32), (125.5, "resolved", 32)]


def test_a_rack_that_goes_dark_over_a_push_interval_is_one_message(simulation):
    for n in range(40):
        simulation.run_until(n * 0.375)
        simulation.take(node_down(f"rack3-{n}"))
    assert [len(sent.ids) for sent in simulation.run_until(HOUR)] == [40]


@pytest.mark.parametrize("severity", ["warning", "critical"])
def test_unrelated_alerts_that_fire_together_share_a_message(simulation, severity):
    for n in range(50):
        simulation.run_until(n / 5)
        simulation.take(make_alert(node=f"node{n}", job=str(n), severity=severity))
    assert simulation.timeline(HOUR) == [(19.8, "firing", 50)]


def test_a_critical_alert_waits_for_no_warning(simulation):
    simulation.take(make_alert("oom_risk", severity="critical"))
    simulation.run_until(9)
    simulation.take(make_alert(job="other", gpu=1))
    assert simulation.timeline(HOUR) == [(10, "firing", 1), (19, "firing", 1)]


@pytest.mark.parametrize(("severity", "second"), [("warning", 310), ("critical", 70)])
def test_latecomers_to_a_reported_problem_are_gathered(simulation, severity, second):
    for at in (0, 20, 35, 50):
        simulation.run_until(at)
        simulation.take(make_alert(node=f"node{at}", severity=severity))
    assert simulation.timeline(HOUR) == [(10, "firing", 1), (second, "firing", 3)]


@pytest.mark.parametrize(("severity", "most", "longest_delay"), [("warning", 16, 75), ("critical", 45, 26)])
def test_a_storm_that_lasts_is_summed_up_and_loses_nothing(simulation, severity, most, longest_delay):
    fired = {}
    for n in range(300):
        simulation.run_until(2 * n)
        simulation.take(alert := make_alert(node=f"node{n}", job=str(n), severity=severity))
        fired[alert.id] = simulation.t
    sent = simulation.run_until(HOUR)
    assert len(sent) <= most
    assert sorted(alert_id for message in sent for alert_id in message.ids) == sorted(fired)
    assert max(message.at - fired[alert_id] for message in sent for alert_id in message.ids) <= longest_delay


def test_a_problem_that_keeps_coming_and_going_is_summed_up_after_twice(simulation):
    for cycle in range(30):
        simulation.run_until(cycle * 120)
        simulation.take(alert := make_alert(started_at=simulation.now.wall))
        simulation.run_until(cycle * 120 + 70)
        simulation.take(resolved(alert, after=70))
    sent = simulation.run_until(2 * HOUR)
    assert [message.at for message in sent[:4]] == [10, 80, 130, 200]
    assert len(sent) <= 30, "against 60 without damping"
    assert len({alert_id for message in sent for alert_id in message.ids}) == 30


def test_a_group_that_never_stops_growing_is_still_sent(simulation):
    for n in range(20):
        simulation.run_until(n * 5)
        simulation.take(make_alert(node=f"node{n}"))
    assert simulation.sent[0].at == 30


def test_reminders_come_every_four_hours_and_fall_into_step(simulation):
    simulation.take(make_alert())
    simulation.run_until(HOUR)
    simulation.take(make_alert(job="42"))
    reminders = simulation.timeline(9 * HOUR)[2:]
    assert reminders == [(4 * HOUR + 10, "reminder", 2), (8 * HOUR + 10, "reminder", 2)]


def test_what_ended_while_the_daemon_was_away_is_not_said_to_be_still_firing(simulation):
    simulation.take(ended := make_alert(), make_alert(job="42"))
    simulation.run_until(100)
    simulation.restart(after=5 * HOUR - 100)
    simulation.run_until(5 * HOUR + 60)
    simulation.take(resolved(ended))
    assert simulation.timeline(6 * HOUR)[1:] == [(5 * HOUR + 70, "resolved", 1), (5 * HOUR + 120, "reminder", 1)]


STEPS = st.tuples(st.sampled_from(["toggle", "toggle", "silence", "restart"]), st.integers(0, 5), st.integers(0, 90))


@given(steps=st.lists(STEPS, max_size=40))
def test_whatever_happens_each_alert_is_sent_in_order_and_once_and_nothing_stays_pending(new_simulation, steps):
    simulation, firing, unmuted = new_simulation(), {}, set()
    kinds = ["stray_context", "unassigned_gpu", "oom_risk", "memory_leak", "stalled_job", "throttled"]
    for action, which, seconds in [*steps, ("clear", 0, 0)]:
        simulation.run_until(simulation.t + seconds + 0.01)
        if action == "silence":
            simulation.silence(100, kind=kinds[which % 5])
        elif action == "restart":
            simulation.restart(after=0)
        elif action == "toggle" and which not in firing:
            firing[which] = make_alert(kinds[which], started_at=simulation.now.wall)
            simulation.take(firing[which])
        else:
            for alert in map(firing.pop, [which] if action == "toggle" else list(firing)):
                simulation.take(resolved(alert, after=simulation.now.wall - alert.started_at))
                if alert.kind == "throttled" and simulation.now.wall - alert.started_at > 10:
                    unmuted.add(alert.id)
    stories = defaultdict(list)
    for message in simulation.run_until(simulation.t + HOUR):
        for alert_id in message.ids:
            stories[alert_id].append(message.event)
    assert all(story in (["firing", "resolved"], ["missed"]) for story in stories.values())
    assert unmuted <= stories.keys()
    assert not simulation.store.open


def test_a_fault_that_turns_out_to_be_recurring_is_said_to_be_once(simulation):
    simulation.take(alert := make_alert("hardware_fault", job=None))
    simulation.run_until(HOUR)
    simulation.take(revised(alert, recurring=True))
    assert simulation.timeline(48 * HOUR) == [(10, "firing", 1), (4 * HOUR + 10, "reminder", 1)]


def test_reminders_can_be_turned_off(new_simulation):
    simulation = new_simulation("[notify]\nrepeat_interval = 0")
    simulation.take(make_alert())
    assert simulation.timeline(48 * HOUR) == [(10, "firing", 1)]


def test_a_down_node_is_reminded_of_but_its_stale_alerts_are_not(simulation):
    simulation.take(make_alert("hardware_fault", job=None))
    simulation.run_until(60)
    simulation.take(down := node_down("node1"))
    simulation.store.stale = frozenset({"node1"})
    assert [sent.ids for sent in simulation.run_until(5 * HOUR) if sent.event == "reminder"] == [{down.id}]


@pytest.mark.parametrize("step", [HOUR, -HOUR])
def test_a_clock_step_neither_stalls_nor_floods(simulation, step):
    simulation.take(make_alert())
    simulation.run_until(5)
    simulation.clock_error = step
    assert simulation.timeline(5 * HOUR) == [(10, "firing", 1), (4 * HOUR + 10, "reminder", 1)]


def test_alerts_that_arrive_long_after_they_ended_are_sent_once_as_such(simulation):
    alert = make_alert(started_at=simulation.start - 5 * HOUR)
    for _ in range(3):
        simulation.take(alert, resolved(alert))
        simulation.run_until(simulation.t + 100)
    assert simulation.timeline(10 * HOUR) == [(10, "missed", 1)]


def test_idle_findings_go_into_one_digest_a_day(new_simulation):
    simulation = new_simulation(start=datetime(2027, 1, 12, 6).timestamp())
    lasting, passing = make_alert("idle_holder"), make_alert("idle_allocation", job="42")
    simulation.take(lasting, passing)
    simulation.run_until(HOUR)
    simulation.take(resolved(passing, after=HOUR))
    simulation.run_until(3 * HOUR + 60)
    simulation.clock_error = -HOUR
    simulation.run_until(30 * HOUR)
    simulation.take(resolved(lasting))
    assert simulation.timeline(80 * HOUR) == [(3 * HOUR, "digest", 2), (28 * HOUR, "digest", 1)]
    assert not simulation.store.open


def test_the_digest_keeps_its_local_time_when_summer_time_starts(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        saturday = datetime(2027, 3, 27, 9).timestamp()
        wait = next_digest(saturday, "9:00") - saturday
    time.tzset()
    assert wait == 23 * HOUR
