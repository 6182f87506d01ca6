"""Silences and inhibition."""

import pytest
from msgspec import structs

from gpuwatch.alerts.inhibition import inhibitor
from gpuwatch.alerts.silences import Matcher, Silence
from gpuwatch.model.finding import Bystander
from gpuwatch.model.job import Job
from tests.support.alerts import make_alert, node_down, resolved

TASK = make_alert(node="rack1-n7", gpu=3, job=Job(kind="slurm", id="907", array_id="900_7", name="sweep"))


def lost_gpu(**fields):
    return make_alert("hardware_fault", **{"job": None, "severity": "critical"} | fields)


@pytest.mark.parametrize(
    ("fields", "matches"),
    [
        ({"node": "rack1-n7"}, True),
        ({"node": "rack1-*"}, True),
        ({"node": "rack1-n"}, False),
        ({"gpu": "3"}, True),
        ({"gpu": "GPU-rack1-n7-3"}, True),
        ({"gpu": "0"}, False),
        ({"user": "user1"}, True),
        ({"user": "user"}, False),
        *(({"job": job}, True) for job in ("907", "900_7", "900", "sweep")),
        ({"job": "90"}, False),
        ({"kind": "stray_context", "node": "rack1-n7"}, True),
        ({"kind": "oom_risk", "node": "rack1-n7"}, False),
    ],
)
def test_a_matcher_needs_every_field_to_fit(fields, matches):
    assert Matcher(**fields).matches(TASK) is matches


@pytest.mark.parametrize("field", ["gpu", "user", "job"])
def test_an_alert_without_a_field_does_not_match_it(field):
    assert not Matcher(**{field: "0"}).matches(node_down("node1"))


def test_a_users_own_silence_hides_nothing_that_concerns_others():
    silence = Silence(id="", reason="", author="", created_at=0, expires_at=1, user="user1", own_alerts_only=True)
    assert silence.covers(make_alert())
    assert not silence.covers(make_alert(users=("user1", "user2")))
    assert not silence.covers(make_alert("hardware_fault"))


def test_a_silenced_alert_is_sent_when_the_silence_runs_out(simulation):
    simulation.silence(600, node="node1")
    simulation.take(make_alert(), make_alert(node="node2", job="42"))
    assert simulation.timeline(3600) == [(10, "firing", 1), (610, "firing", 1)]


def test_an_alert_that_comes_and_goes_under_a_silence_is_never_sent(simulation):
    simulation.silence(600, user="user1")
    simulation.take(alert := make_alert())
    simulation.run_until(200)
    simulation.take(resolved(alert))
    assert simulation.timeline(3600) == []


def test_silencing_a_reported_alert_stops_reminders_but_not_the_all_clear(simulation):
    simulation.take(alert := make_alert())
    simulation.run_until(60)
    simulation.silence(86400, kind="stray_context")
    simulation.run_until(50_000)
    simulation.take(resolved(alert))
    assert simulation.timeline(90_000) == [(10, "firing", 1), (50_120, "resolved", 1)]


@pytest.mark.parametrize("back_after", [-20, 5, 100])
@pytest.mark.parametrize(
    ("differs", "is_resolved"),
    [({}, False), ({"gpu": 5}, True), ({"users": ("user2",)}, True), ({"kind": "memory_leak"}, True)],
)
def test_slack_is_not_told_that_a_silenced_problem_is_over_when_a_restart_brings_it_back(
    simulation, back_after, differs, is_resolved
):
    simulation.take(alert := make_alert(started_at=simulation.start))
    simulation.run_until(60)
    simulation.silence(3000, node="node1")
    again = make_alert(**{"job": "42", "started_at": simulation.start + 500 + back_after} | differs)
    for time, change in sorted([(500, resolved(alert)), (500 + back_after, again)]):
        simulation.run_until(time)
        simulation.take(change)
    events = [event for _, event, _ in simulation.timeline(4000)]
    assert events == ["firing", *["resolved"] * is_resolved, "firing"]


@pytest.mark.parametrize("restarts", [1, 3])
def test_slack_is_told_once_when_the_last_restart_of_a_silenced_problem_ends(simulation, restarts):
    simulation.take(alert := make_alert(started_at=simulation.start))
    simulation.run_until(60)
    simulation.silence(9000, node="node1")
    for number in range(1, restarts + 1):
        simulation.run_until(500 * number)
        simulation.take(resolved(alert))
        simulation.run_until(500 * number + 40)
        simulation.take(alert := make_alert(job=str(number), started_at=simulation.now.wall))
    simulation.run_until(2000)
    simulation.take(resolved(alert))
    assert simulation.timeline(20_000) == [(10, "firing", 1), (2120, "resolved", 1)]


def test_a_resolution_never_follows_the_news_that_a_resubmitted_job_has_the_same_problem(simulation):
    simulation.take(alert := make_alert(started_at=simulation.start))
    simulation.run_until(60)
    simulation.silence(9000, job="41")
    simulation.run_until(500)
    simulation.take(resolved(alert))
    simulation.run_until(540)
    simulation.take(make_alert(job="42", started_at=simulation.now.wall))
    assert simulation.timeline(3000) == [(10, "firing", 1), (550, "firing", 1)]


def test_an_alert_that_slack_already_knows_is_no_recurrence(simulation):
    simulation.take(alert := make_alert(started_at=simulation.start))
    simulation.take(make_alert(job="42", started_at=simulation.start + 1))
    simulation.run_until(60)
    simulation.silence(9000, node="node1")
    simulation.take(resolved(alert))
    assert simulation.timeline(3000) == [(10, "firing", 2), (180, "resolved", 1)]


def test_the_hubs_alert_that_explains_what_was_just_sent_does_not_wait_for_the_group_interval(simulation):
    simulation.take(make_alert("stalled_job"))
    simulation.run_until(40)
    simulation.take(structs.replace(make_alert("stalled_job", "node2"), source="hub", nodes=("node1", "node2")))
    assert simulation.timeline(400) == [(10, "firing", 1), (50, "firing", 1)]


def test_a_silence_that_has_ended_still_covers_what_arrives_late_from_its_time(simulation):
    simulation.silence(600, node="node1")
    simulation.run_until(900)
    during, after = (make_alert(job=str(t), started_at=simulation.start + t) for t in (100, 700))
    simulation.take(during, resolved(during), after, resolved(after))
    assert [(sent.event, sent.ids) for sent in simulation.run_until(3600)] == [("missed", {after.id})]


def test_a_clock_set_back_lifts_no_silence(simulation):
    simulation.silence(600, node="node1")
    simulation.take(make_alert())
    simulation.clock_error = -3600
    assert simulation.timeline(500) == []


@pytest.mark.parametrize(
    ("cause", "symptom", "inhibits"),
    [
        (lost_gpu(), make_alert("stalled_job"), True),
        (lost_gpu(), make_alert("monitor_blind", gpu=None, job=None), False),
        (
            lost_gpu(at_risk=(Bystander(user=None, job=Job(kind="slurm", id="41"), pids=()),)),
            make_alert("stalled_job", gpu=1),
            True,
        ),
        (lost_gpu(), make_alert("stalled_job", gpu=1), False),
        (lost_gpu(gpu=None), make_alert("monitor_blind", gpu=None, job=None), True),
        (make_alert("stalled_job", job=None), make_alert("idle_holder", job=None), False),
        (lost_gpu(severity="warning"), make_alert("stalled_job"), False),
        (lost_gpu(), lost_gpu(), False),
        (make_alert("oom_risk"), make_alert("memory_leak"), True),
        (make_alert("oom_risk"), make_alert("memory_leak", job="42"), False),
        (make_alert("unassigned_gpu"), make_alert(), True),
        (make_alert("unassigned_gpu"), make_alert(severity="critical"), False),
        (node_down("node1"), make_alert(), True),
        (node_down("node1"), lost_gpu(), False),
        (node_down("node1"), node_down("node1"), False),
    ],
)
def test_what_inhibits_what(cause, symptom, inhibits):
    assert (inhibitor(symptom, [cause]) is cause) is inhibits


def test_a_lost_gpu_is_sent_without_its_symptoms_even_if_they_come_first_and_go_last(simulation):
    symptom, fault, elsewhere = make_alert("stalled_job"), lost_gpu(), make_alert("stalled_job", node="node2", job="9")
    simulation.take(symptom)
    simulation.run_until(4)
    simulation.take(fault, elsewhere)
    simulation.run_until(300)
    simulation.take(resolved(fault))
    simulation.run_until(370)
    simulation.take(resolved(symptom))
    sent = simulation.run_until(3600)
    assert [(s.event, s.ids) for s in sent] == [("firing", {fault.id, elsewhere.id}), ("resolved", {fault.id})]


def test_a_symptom_that_outlasts_its_cause_is_sent_after_all(simulation):
    simulation.take(make_alert("stalled_job"), fault := lost_gpu())
    simulation.run_until(300)
    simulation.take(resolved(fault))
    assert simulation.timeline(3600) == [(10, "firing", 1), (310, "resolved", 1), (430, "firing", 1)]


def test_node_down_does_not_swallow_what_the_node_spooled(simulation):
    simulation.take(down := node_down("node1"))
    simulation.run_until(600)
    spooled = make_alert()
    simulation.take(spooled, resolved(spooled), resolved(down))
    assert ("missed", {spooled.id}) in [(sent.event, sent.ids) for sent in simulation.run_until(3600)]
