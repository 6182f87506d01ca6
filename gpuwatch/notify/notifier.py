"""Delivers to one destination, on a thread of its own, so that a stuck one delays nothing else."""

import logging
import math
import random
import secrets
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec import structs

from gpuwatch.alerts.case import Now
from gpuwatch.alerts.grouping import RESEND_INTERVAL, Entry, Grouper, Plan, plan_mirror
from gpuwatch.alerts.messages import Announcement, Message
from gpuwatch.notify.destinations import Alertmanager, Destination, Envelope
from gpuwatch.notify.records import Records
from gpuwatch.notify.views import DestinationHealth
from gpuwatch.notify.wording import compose, note
from gpuwatch.text import shortened

if TYPE_CHECKING:
    from gpuwatch.notify.transport import Answer

log = logging.getLogger(__name__)

# Back-off doubles from a second. The cap is the longest that an alert waits once its destination is back.
_MAX_BACKOFF = 60
# A refusal is seldom mended without a reload, but a channel can be brought back from the archive.
_REFUSAL_STANDS = 3600
# The digest goes by the wall clock, which may step, so no wait for it is trusted for longer.
_MAX_WAIT = 60
# However fast a hub's alerts change, planning takes no more than this share of a core.
_PLANNING_SHARE = 0.02
_MAX_LOGGED_TEXT = 4000


class Notifier:
    def __init__(self, destination: Destination, records: Records) -> None:
        self.name = destination.name
        self.thread = threading.Thread(target=self._run, name=f"notify-{self.name}", daemon=True)
        self._destination = destination
        self._records = records
        self._health = DestinationHealth(name=self.name, type=destination.type)
        self._grouper = Grouper(records.now())
        self._woken = threading.Event()
        self._stopping = threading.Event()
        self._failures = 0
        self._not_before = -math.inf
        self._refusals_end = math.inf

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        self._stopping.set()
        self.wake()

    def redirect(self, destination: Destination) -> None:
        """After a reload. What the old address answered says nothing about a new one."""
        if (destination.url, destination.token) != (self._destination.url, self._destination.token):
            self._failures, self._not_before = 0, -math.inf
            self._health.last_error, self._health.refused = None, False
        self._destination = destination
        self.wake()

    def health(self) -> DestinationHealth:
        with self._records.lock:
            queued = sum(bool(d.owed and (d.pace != "digest" or d.owed == "resolved")) for _, d in self._entries())
            return structs.replace(self._health, queued=queued)

    def _run(self) -> None:
        while not self._stopping.is_set():
            self._woken.clear()
            started = time.thread_time()
            try:
                wait = self._deliver_next()
            except Exception:
                log.exception("delivery to %s failed unexpectedly, and will be tried again", self.name)
                self._back_off(None, self._records.now())
                continue
            if wait > 0:
                pause = min((time.thread_time() - started) / _PLANNING_SHARE, 1, wait)
                self._stopping.wait(pause)
                self._woken.wait(None if wait == math.inf else min(wait - pause, _MAX_WAIT))

    def _deliver_next(self) -> float:
        """Sends one message if one is due. Returns how long nothing more will be, unless something changes."""
        with self._records.lock:
            now, destination = self._records.now(), self._destination
            if now.tick < self._not_before:
                return self._not_before - now.tick
            if now.tick >= self._refusals_end:
                self._lift_refusals()
            plan, announcement = self._plan(now), self._waiting_announcement()
            if plan.wait > 0 and not announcement:
                return min(plan.wait, self._refusals_end - now.tick)
            cases = plan.cases[: destination.most_alerts]
            alerts = [case.alert for case in cases]
            told = [case.deliveries[self.name].told for case in cases]
        if announcement and plan.wait > 0:
            self._announce(destination, announcement, now)
        else:
            letter = compose(plan.event, alerts, destination.settings.server.external_url, now.wall)
            self._notify(destination, plan._replace(cases=cases), Envelope(plan.event, letter, alerts, told, now.wall))
        self._records.save()
        return 0

    def _entries(self) -> Iterator[Entry]:
        for case in self._records.book.open.values():
            if delivery := case.deliveries.get(self.name):
                yield case, delivery

    def _plan(self, now: Now) -> Plan:
        book = self._records.book
        entries = (entry for entry in self._entries() if not entry[1].refusal)
        if isinstance(self._destination, Alertmanager):
            return plan_mirror(entries, now)
        return self._grouper.plan(entries, book.stale, book.settings, now)

    def _waiting_announcement(self) -> Announcement | None:
        waiting = (item for item in self._records.announcements.values() if not item.done)
        return next(waiting, None) if self.name == "slack" else None

    def _announce(self, destination: Destination, announcement: Announcement, now: Now) -> None:
        envelope = Envelope("announcement", note(announcement.title, announcement.lines), time=now.wall)
        if message := self._send(destination, envelope):
            self._records.put(message)
            self._records.put(structs.replace(announcement, done=True))

    def _notify(self, destination: Destination, plan: Plan, envelope: Envelope) -> None:
        message = self._send(destination, envelope)
        if not message:
            return
        with self._records.lock:
            book, now = self._records.book, self._records.now()
            is_news = False
            for case, alert, told in zip(plan.cases, envelope.alerts, envelope.told, strict=True):
                if message.error:
                    book.record_refused(case, self.name, alert, message.error, now)
                elif isinstance(destination, Alertmanager) and book.record_resent(case, self.name, alert, told, now):
                    continue
                else:
                    book.record_told(case, self.name, alert, plan.event, message.status == "preview", now)
                is_news = True
            self._grouper.note_sent(envelope.alerts, book.settings, now)
            if is_news:
                self._records.put(message)

    def _send(self, destination: Destination, envelope: Envelope) -> Message | None:
        """What to remember of it, or None if it is to be tried again."""
        self._records.save()  # so that nobody hears of an alert that a crash could still take back
        message = Message(
            id=secrets.token_hex(8),
            time=envelope.time,
            destination=self.name,
            event=envelope.event,
            status="preview",
            text=shortened(envelope.letter.as_text(), _MAX_LOGGED_TEXT),
            alert_count=len(envelope.alerts),
            alert_ids=tuple(alert.id for alert in envelope.alerts[:100]),
        )
        if destination.settings.notify.preview:
            return message
        answer = destination.send(envelope)
        with self._records.lock:
            moved = (destination.url, destination.token) != (self._destination.url, self._destination.token)
            if moved and answer.error:
                return None
            self._take_answer(answer, self._records.now())
        if answer.outcome == "retry":
            return None
        return structs.replace(message, status="refused" if answer.error else "sent", error=answer.error)

    def _take_answer(self, answer: "Answer", now: Now) -> None:
        health = self._health
        if answer.error and answer.error != health.last_error:
            sequel = "trying again" if answer.outcome == "retry" else "the message was not delivered"
            log.warning("%s: %s; %s", self.name, answer.error, sequel)
        was_refused = health.refused
        health.last_error = answer.error
        if answer.error:
            health.failed, health.last_error_at = health.failed + 1, now.wall
        if answer.outcome == "retry":
            self._back_off(answer.retry_after, now)
            return
        self._failures, self._not_before = 0, now.tick + self._destination.least_gap
        health.refused = answer.error is not None
        if answer.error:
            stands = RESEND_INTERVAL if isinstance(self._destination, Alertmanager) else _REFUSAL_STANDS
            self._refusals_end = min(self._refusals_end, now.tick + stands)
            return
        health.sent, health.last_sent_at = health.sent + 1, now.wall
        if was_refused:
            self._lift_refusals()

    def _back_off(self, retry_after: float | None, now: Now) -> None:
        # The jitter keeps a cluster of agents from coming back all at once.
        backoff = min(2 ** min(self._failures, 10), _MAX_BACKOFF) * random.uniform(1, 1.25)
        self._failures += 1
        self._not_before = now.tick + max(backoff, retry_after or 0)

    def _lift_refusals(self) -> None:
        self._refusals_end = math.inf
        for _, delivery in self._entries():
            delivery.refusal = None
