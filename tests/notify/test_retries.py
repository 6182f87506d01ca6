"""Back-off and the reasons for waiting, against real HTTP answers and on a set clock."""

import time
from itertools import pairwise

import pytest

from gpuwatch.alerts.record import Now
from gpuwatch.alerts.silences import Silence
from gpuwatch.alerts.store import MAX_MESSAGES
from gpuwatch.notify.manager import AlertManager
from gpuwatch.notify.notifier import Attempt
from gpuwatch.notify.receivers import registry
from gpuwatch.notify.receivers.base import Receiver, SendResult
from tests.support.alerts import make_alert, node_down, resolved, revised
from tests.support.receivers import HANG, OK, Reply
from tests.support.system import wait_for

START, HOUR = 1_800_000_000, 3600
NOT_FOUND = Reply(404, "no_service")


class SteppedManager(AlertManager):
    """Its threads are not started: `run_until` takes their steps. `t` is the seconds since START."""

    def __init__(self, settings, folder, t):
        self.t = t
        super().__init__(settings, folder, lambda: START + self.t)

    def _now(self):
        return Now(START + self.t, self.t)

    def run_until(self, end):
        while True:
            wait = min([self._maintain(), *map(self._deliver_next, self._notifiers.values())])
            if wait > 0 and self.t >= end:
                return self.attempts()
            self.t = min(end, self.t + max(wait, 1e-3)) if wait else self.t

    def attempts(self):
        return [(round(message.time - START), message.event, message.status) for message in self.messages()[::-1]]

    def fire(self, *arguments, **fields):
        alert = make_alert(*arguments, started_at=START + self.t, **fields)
        self.update(alert.node, [alert])
        return alert

    def delivery(self, alert):
        return self.detail(alert.id).deliveries[0]


@pytest.fixture
def start(tmp_path, configure, slack):
    """Each call is one run of a daemon on the same data folder."""
    managers = []

    def start(t=0, **flags):
        if managers:
            managers[-1].stop()
        settings = configure(**{"slack__webhook": slack.url, "notify__group_wait": "10s"} | flags)
        managers.append(SteppedManager(settings, tmp_path, t))
        return managers[-1]

    yield start
    managers[-1].stop()


@pytest.mark.parametrize("status", [302, 400, 403, 404, 410])
def test_a_refusal_is_retried_within_two_minutes_and_then_at_most_ten_apart(start, slack, status):
    manager, slack.default = start(), Reply(status)
    alert = manager.fire("oom_risk", severity="critical")
    gaps = [later[0] - earlier[0] for earlier, later in pairwise(manager.run_until(2 * HOUR))]
    assert 30 <= gaps[0] <= 120 and max(gaps) <= 600 and min(gaps[5:]) >= 480
    slack.default = OK
    assert manager.run_until(2 * HOUR + 600)[-1][1:] == ("firing", "sent")
    assert (len(slack.messages), manager.delivery(alert).status) == (1, "delivered")


def test_an_alert_that_fires_late_in_a_refusal_is_retried_as_soon_as_the_first(start, slack):
    manager, slack.default = start(), NOT_FOUND
    manager.fire()
    manager.run_until(HOUR)
    late = manager.fire("oom_risk", job="42", severity="critical")
    assert manager.run_until(HOUR + 11)[-1] == (HOUR + 10, "firing", "refused")
    slack.default = OK
    manager.run_until(HOUR + 50)
    assert late.id in slack.messages[0].text


@pytest.mark.parametrize("refusal", [NOT_FOUND, Reply(400)])
@pytest.mark.parametrize("restart", [False, True])
def test_what_ends_during_a_refusal_is_sent_later(start, slack, refusal, restart):
    manager = start()
    known = manager.fire()
    manager.run_until(100)
    slack.default = refusal
    unknown = manager.fire(job="42")
    manager.announce("week 1", "Usage in week 1", [])
    manager.run_until(200)
    manager.update("node1", [resolved(known), resolved(unknown)])
    manager.run_until(HOUR)
    assert manager.health().destinations[0].queued == 2
    slack.default = OK
    manager = start(HOUR) if restart else manager
    later = [event for _, event, status in manager.run_until(2 * HOUR) if status == "sent"][1:]
    assert sorted(later) == ["announcement", "missed", "resolved"]


@pytest.mark.parametrize(("kind", "event"), [("idle_holder", "digest"), ("stray_context", "reminder")])
def test_a_refused_digest_or_reminder_is_retried_too(start, slack, kind, event):
    manager = start(notify__repeat_interval="20h")
    manager.fire(kind)
    manager.run_until(11)
    slack.script(NOT_FOUND)
    refused, sent = [attempt for attempt in manager.run_until(25 * HOUR) if attempt[1] == event][:2]
    assert (refused[2], sent[2]) == ("refused", "sent") and sent[0] - refused[0] <= 120


def test_a_refusal_is_shown_with_its_own_time_and_retry_ends_the_wait(start, slack):
    manager = start()
    alert = manager.fire()
    manager.run_until(100)
    slack.script(NOT_FOUND)
    manager.update("node1", [resolved(alert)])
    manager.run_until(111)
    delivery, health = manager.delivery(alert), manager.health().destinations[0]
    assert (delivery.status, delivery.reason) == ("refused", "backoff")
    assert (
        (delivery.sent_at, delivery.error_at)
        == (health.last_sent_at, health.last_error_at)
        == (START + 10, START + 110)
    )
    assert START + 140 <= delivery.next_attempt_at == pytest.approx(health.next_attempt_at, abs=0.01)
    manager.retry("slack")
    assert manager.run_until(112)[-1] == (111, "resolved", "sent")
    assert manager.health().destinations[0].next_attempt_at is None


def test_retry_clears_an_error_only_if_nothing_is_left_to_try(start, slack):
    manager, slack.default = start(), NOT_FOUND
    manager.fire()
    manager.run_until(20)
    assert manager.retry("slack").refused
    manager.run_until(25)
    manager.put_silence(Silence(id="s", reason="", author="", created_at=0, expires_at=START + HOUR, node="*"))
    manager.run_until(600)
    assert manager.health().destinations[0].refused
    health = manager.retry("slack")
    assert (health.refused, health.last_error, health.failed) == (False, None, 2)


@pytest.mark.parametrize("cleared_by", ["button", "new URL", None])
def test_only_an_error_that_was_not_cleared_is_shown_after_a_restart(start, slack, hook, configure, cleared_by):
    manager, slack.default = start(webhook__url=hook.url), NOT_FOUND
    alert = manager.fire()
    manager.run_until(20)
    manager.put_silence(Silence(id="s", reason="", author="", created_at=0, expires_at=START + HOUR, node="*"))
    manager.update("node1", [resolved(alert)])
    manager.run_until(600)
    order = [message.id for message in manager.messages()]
    assert manager.messages()[0].destination == "webhook"
    if cleared_by == "button":
        manager.retry("slack")
    elif cleared_by:
        manager.reconfigure(configure(slack__webhook=slack.url + "/new", webhook__url=hook.url))
    restarted = start(600, webhook__url=hook.url)
    assert bool(restarted.health().destinations[0].last_error) == (cleared_by is None)
    assert [message.id for message in restarted.messages()] == order


def test_the_error_of_a_url_that_was_replaced_during_the_attempt_is_not_shown(start, slack, configure, monkeypatch):
    manager, slack.default, send = start(), NOT_FOUND, Attempt.send

    def send_during_reload(attempt):
        manager.put_silence(Silence(id="s", reason="", author="", created_at=0, expires_at=START + HOUR, node="*"))
        manager.reconfigure(configure(slack__webhook=slack.url + "/new"))
        return send(attempt)

    monkeypatch.setattr(Attempt, "send", send_during_reload)
    manager.fire()
    assert manager.run_until(60) == [(10, "firing", "refused")]
    assert [each.health().destinations[0].last_error for each in (manager, start(60))] == [None, None]


def test_a_webhook_is_told_at_once_that_a_silenced_alert_resolved_even_if_its_problem_is_back(start, hook):
    manager = start(webhook__url=hook.url)
    alert = manager.fire()
    manager.run_until(60)
    manager.put_silence(Silence(id="s", reason="", author="", created_at=0, expires_at=START + HOUR, node="*"))
    manager.fire(job="42")
    manager.update("node1", [resolved(alert)])
    assert manager.run_until(600)[2:] == [(70, "resolved", "sent")]
    reasons = {one.destination: one.reason for one in start(600, webhook__url=hook.url).detail(alert.id).deliveries}
    assert reasons == {"slack": "silenced", "webhook": "resolved"}


def test_a_send_that_a_stop_cuts_short_is_listed_and_is_not_repeated_at_once(start, slack, monkeypatch):
    monkeypatch.setattr("gpuwatch.notify.manager._MAX_STOP_SECONDS", 0.05)
    manager = start()
    slack.script(HANG)
    manager.fire()
    manager.t = 10
    manager.start()
    wait_for(lambda: slack.requests)
    manager = start(15)
    assert manager.run_until(16) == [(10, "firing", "unanswered")]
    assert "may have arrived" in manager.messages()[0].error
    manager.fire(job="42")
    _, other, again = manager.run_until(HOUR)
    assert other == (26, "firing", "sent") and 130 <= again[0] <= 165 and len(slack.requests) == 3


@pytest.mark.parametrize("alert_count", [0, 150])
def test_a_restart_holds_back_an_unanswered_announcement_and_all_of_a_large_message(start, slack, alert_count):
    manager = start(notify__timeout="0.1s")
    slack.script(HANG)
    for number in range(alert_count):
        manager.fire(job=str(number))
    if not alert_count:
        manager.announce("week 1", "Usage in week 1", [])
    (unanswered,) = manager.run_until(10.5 if alert_count else 0.5)
    _, sent = start(11).run_until(HOUR)
    assert (unanswered[2], sent[2]) == ("unanswered", "sent") and sent[0] - unanswered[0] >= 120


def test_what_changed_after_an_unanswered_send_is_not_held_by_a_restart(start, slack):
    manager = start(notify__timeout="0.1s")
    slack.script(HANG)
    alert = manager.fire()
    manager.run_until(10.5)
    manager.update("node1", [revised(alert, severity="critical", time=START + 10.5)])
    assert start(11, notify__timeout="10s").run_until(HOUR)[:2] == [
        (10, "firing", "unanswered"),
        (11, "firing", "sent"),
    ]


def test_an_answer_after_the_timeout_is_waited_for(start, slack):
    manager, slack.default = start(notify__timeout="0.5s"), Reply(delay=0.7)
    manager.fire()
    assert (manager.run_until(HOUR), len(slack.requests)) == ([(10, "firing", "sent")], 1)


@pytest.mark.parametrize("reply", [HANG, Reply(None, delay=0.25), Reply(504, delay=0.25)])
def test_a_message_that_may_have_arrived_is_repeated_slowly_and_each_attempt_is_listed(start, slack, reply):
    """With the default timeout, a hundred times this one, the waits are 2 and 4 minutes."""
    manager = start(notify__timeout="0.1s", notify__group_wait="0s")
    slack.script(reply, reply)
    manager.fire()
    assert [status for _, _, status in manager.run_until(HOUR)] == ["unanswered", "unanswered", "sent"]
    first, second = (later.time - earlier.time for earlier, later in pairwise(manager.messages()[::-1]))
    assert first >= 1.2 and second >= 2.4 and len(slack.requests) == 3


class Mailbox(Receiver):
    """A receiver that is not HTTP, where each user has a behaviour of their own."""

    type = "webhook"

    @classmethod
    def from_settings(cls, settings):
        yield cls("mailbox", "local", settings)

    def send(self, notification):
        (outcome,) = {user for alert in notification.alerts for user in alert.users}
        if outcome == "bug":
            raise KeyError("s3cret")
        return SendResult(outcome, None if outcome == "sent" else "No")


@pytest.mark.parametrize(("outcome", "first_retry"), [("rejected", 30), ("unanswered", 120)])
def test_one_notifications_failure_delays_no_other(start, monkeypatch, outcome, first_retry):
    monkeypatch.setattr(registry, "RECEIVER_TYPES", [Mailbox])
    manager = start()
    manager.fire(users=(outcome,))
    manager.run_until(11)
    manager.fire(job="42", users=("sent",))
    first, other, second = manager.run_until(200)[:3]
    assert other == (21, "firing", "sent") and first_retry <= second[0] - first[0] <= 1.3 * first_retry


def test_a_receivers_bug_is_shown_and_backed_off_from(start, monkeypatch):
    monkeypatch.setattr(registry, "RECEIVER_TYPES", [Mailbox])
    manager = start()
    alert = manager.fire(users=("bug",))
    assert len(manager.run_until(16)) == 3
    assert "KeyError" in manager.delivery(alert).detail and "s3cret" not in repr(manager.messages())


def test_a_restart_keeps_the_times_of_the_last_message_and_the_last_error(start, slack):
    manager = start()
    manager.fire()
    manager.run_until(100)
    manager = start(100)
    health = manager.health().destinations[0]
    assert (health.last_sent_at, health.last_error) == (START + 10, None)
    slack.default = Reply(500)
    manager.fire(job="42")
    attempts = manager.run_until(100 + 62 * MAX_MESSAGES)
    assert {status for _, _, status in attempts} == {"failed"}, "the sent message has left the log"
    start(manager.t).run_until(0)  # which prunes
    health = start(manager.t).health().destinations[0]
    assert (health.last_sent_at, health.last_error) == (START + 10, "Slack answered 500 (ok)")
    assert health.last_error_at == START + manager.t


def test_each_decision_has_its_reason_and_each_wait_its_end(start):
    manager = start()

    def waits_and_is_sent(alert, wait, reason):
        delivery = manager.delivery(alert)
        assert (delivery.status, delivery.reason) == ("waiting", wait)
        manager.run_until(delivery.next_attempt_at - START + 0.01)
        sent = manager.delivery(alert)
        assert (sent.reason, sent.sent_at) == (reason, pytest.approx(delivery.next_attempt_at, abs=0.01))

    waits_and_is_sent(alert := manager.fire(), "group_wait", "first_notification")
    waits_and_is_sent(manager.fire(gpu=1), "group_interval", "first_notification")
    manager.update("node1", [alert := revised(alert, severity="critical")])
    waits_and_is_sent(alert, "group_wait", "severity_raised")
    manager.run_until(5 * HOUR)
    assert manager.delivery(alert).reason == "repeat_interval"
    for _ in range(2):
        waits_and_is_sent(flapper := manager.fire(job="7"), "group_wait", "first_notification")
        manager.update("node1", [resolved(flapper)])
        waits_and_is_sent(flapper, "group_wait", "resolved")
    for job in "89":
        waits_and_is_sent(manager.fire(job=job), "group_wait", "first_notification")
    manager.fire(job="10")
    manager.run_until(manager.t + 11)
    waits_and_is_sent(manager.fire(job="11"), "storm", "first_notification")
    waits_and_is_sent(manager.fire(job="7"), "flapping", "first_notification")
    manager.update("node1", [resolved(brief := manager.fire(job="12"), after=3)])
    assert [manager.delivery(a).reason for a in (brief, manager.fire("idle_holder"))] == ["too_brief", "daily_digest"]


def test_an_alert_stays_silenced_until_the_last_of_its_silences_ends(start):
    manager = start()
    alert = manager.fire()
    for name, seconds in (("short", 100), ("long", 200)):
        manager.put_silence(Silence(id=name, reason="", author="", created_at=START, expires_at=START + seconds))
    manager.run_until(50)
    manager = start(50)
    assert (manager.run_until(150), manager.detail(alert.id).silenced_by) == ([], "long")
    assert manager.run_until(300) == [(210, "firing", "sent")]


def test_reminders_resume_at_once_when_a_node_is_back(open_manager, hook):
    manager = open_manager(
        'notify.routes = [{ kinds = ["node_down"], to = [] }]', webhook__url=hook.url, notify__repeat_interval="0.2s"
    )
    manager.update(None, [down := node_down("node1")])
    manager.update("node1", [make_alert("hardware_fault", job=None)])
    hook.wait_for(1)
    time.sleep(0.5)
    assert len(hook.messages) == 1
    manager.update(None, [resolved(down)])
    assert hook.wait_for(2, timeout=20)[1].json["event"] == "reminder"
