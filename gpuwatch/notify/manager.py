"""The alert manager: takes in every node's alerts, keeps them and the silences, and sees to it that they are sent."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from functools import partial
from pathlib import Path

from gpuwatch.alerts.mailbox import DAY
from gpuwatch.alerts.messages import Announcement, Message
from gpuwatch.alerts.record import AlertRecord, Now, split_delivery_name
from gpuwatch.alerts.search import Search
from gpuwatch.alerts.silences import Silence, copies_to_update
from gpuwatch.alerts.store import MAX_MESSAGES, AlertStore, Saved
from gpuwatch.caching import RecentResults
from gpuwatch.config.settings import Settings
from gpuwatch.errors import StorageError
from gpuwatch.model.finding import Alert
from gpuwatch.model.maintenance import Maintenance
from gpuwatch.model.notice import Notice, UserRequest
from gpuwatch.model.postmortem import PostMortem
from gpuwatch.notify.listing import AlertPage, FiringList, StateFilter, page_of_alerts
from gpuwatch.notify.notices import failure_notice, owner_to_notify, same_failure_since
from gpuwatch.notify.notifier import Attempt, Notifier
from gpuwatch.notify.outcomes import keep_error_cleared, record_attempt
from gpuwatch.notify.owner_notifier import OwnerNotifier
from gpuwatch.notify.receivers.base import MAY_HAVE_ARRIVED, SendResult
from gpuwatch.notify.receivers.registry import receivers_of
from gpuwatch.notify.saver import Saver
from gpuwatch.notify.views import (
    AlertDetail,
    DeliveryView,
    DestinationHealth,
    ManagerHealth,
    alert_detail,
    delivery_view,
)
from gpuwatch.notify.worker import Worker
from gpuwatch.store.alerts import AlertDatabase

_MAX_STOP_SECONDS = 1.5  # for a send that is under way; one that takes longer counts as unanswered
_MAX_WAIT_FOR_DISK_SECONDS = 1  # a hung disk must not hide alerts
# Each request ranks every firing alert, and 50 open dashboards ask 17 times a second. From here on, they share a list.
_MIN_ALERTS_IN_STORM = 500
_DISK_RETRY_SECONDS = 5
_PRUNE_INTERVAL_SECONDS = 1800


class AlertManager:
    """The only writer of alert state. It is thread-safe, and goes on when the disk or a receiver fails or hangs.

    Memory is the truth, and alerts.db follows it whenever the disk allows. `_lock` guards the store and the notifiers,
    and is never held during I/O. The saver's lock is taken first.
    """

    def __init__(
        self,
        settings: Settings,
        data_dir: Path,
        clock: Callable[[], float] = time.time,
        on_maintenance: Callable[[list[Maintenance]], None] = lambda _: None,
    ) -> None:
        """`on_maintenance` is given the windows that are in force or planned, whenever they may have changed."""
        self._clock, self._on_maintenance = clock, on_maintenance
        self._lock = threading.RLock()
        self._store = AlertStore(settings.notify)
        self._disk = AlertDatabase(data_dir)
        self._saver = Saver(self._disk, self._store, self._lock, self._restore)
        self._firing_lists = RecentResults[FiringList](max_size=1)
        self.is_storm = False  # as of the last search
        self._running = False
        self._pruned_at = -math.inf
        self._notifiers: dict[str, Notifier] = {}
        # Each receiver has its own thread, so that a stuck one delays no other.
        self._senders: dict[str, Worker] = {}
        self._sending: dict[Notifier, Attempt] = {}  # the attempts that are under way
        self._maintenance = Worker("alert maintenance", self._maintain)
        targets = [receiver.route_target for receiver in receivers_of(settings).values()]
        self._store.configure(settings.notify, targets, self._now())
        self._saver.save()  # which loads first, so that the notifiers find their last messages
        self._disk.database.verify()  # after the load, so that a file that is set aside is refilled from memory
        self.reconfigure(settings)

    def start(self) -> None:
        with self._lock:
            self._running = True
            for worker in self._workers():
                worker.start()

    def stop(self) -> None:
        deadline = time.monotonic() + _MAX_STOP_SECONDS
        with self._lock:
            self._running = False
            workers = self._workers()
        for worker in workers:
            worker.stop()
        for worker in filter(Worker.is_alive, workers):
            worker.join(max(0, deadline - time.monotonic()))
        with self._lock:
            while self._sending:
                unanswered = SendResult("unanswered", f"gpuwatch stopped before an answer came, {MAY_HAVE_ARRIVED}")
                record_attempt(self._store, *self._sending.popitem(), unanswered, self._now())
        self._saver.close()

    def reconfigure(self, settings: Settings) -> None:
        receivers = receivers_of(settings)
        with self._lock:
            self._retention, self._email, now = settings.history.retention, settings.email, self._now()
            self._store.configure(settings.notify, [receiver.route_target for receiver in receivers.values()], now)
            types = {name: receiver.type for name, receiver in receivers.items()}
            for name in [name for name, old in self._notifiers.items() if types.get(name) != old.receiver.type]:
                del self._notifiers[name]
                self._senders.pop(name).stop()
            for name, receiver in receivers.items():
                if name in self._notifiers:
                    self._notifiers[name].replace_receiver(receiver)
                    keep_error_cleared(self._store, self._notifiers[name])
                    continue
                notifier_type = OwnerNotifier if receiver.route_target.address_of else Notifier
                notifier = self._notifiers[name] = notifier_type(receiver, self._store, now)
                self._senders[name] = Worker(f"delivery to {name}", partial(self._deliver_next, notifier))
                if self._running:
                    self._senders[name].start()
        self._commit()

    def update(self, agent: str | None, changes: Sequence[Alert], firing: Sequence[Alert] | None = None) -> bool:
        """Takes transitions, in any order and however often. Returns whether all is safely on disk.

        `agent` is the node whose agent raised them, or None for the hub's own. `firing` is the complete list of that
        source: it refreshes text and values, and resolves those of the source's alerts that it leaves out.
        """
        if not changes:
            with self._lock:
                if firing is None or self._store.refresh(agent, firing):
                    return not self._saver.error
        with self._saver.lock:
            with self._lock:
                unknown = [alert.id for alert in (*changes, *(firing or ())) if not self._store.find(alert.id)]
            past = self._saver.stored_records(unknown)
            with self._lock:
                self._store.apply(agent, changes, firing, past, self._now())
            return self._commit()

    def retire(self, node: str) -> None:
        """Resolves the node's alerts without a message."""
        with self._lock:
            self._store.retire(node, self._now())
            self._firing_lists.clear()
        self._commit()

    def announce(self, key: str, title: str, lines: Sequence[str]) -> None:
        """Sends plain text, if a receiver takes announcements, and never a second time with the same key."""
        with self._lock:
            is_wanted = any(notifier.receiver.takes_announcements for notifier in self._notifiers.values())
            if key in self._store.announcements or not is_wanted:
                return
            self._store.put_announcement(Announcement(key=key, time=self._clock(), title=title, lines=tuple(lines)))
        self._commit()

    def awaits_notice(self, user: str, key: str) -> bool:
        """Whether this user gets mail, and has not been offered a notice with this key."""
        with self._lock:
            return self._gets_mail(user) and not self._store.mailboxes.was_offered(user, key)

    def queue_notice(self, user: str, notice: Notice, known_since: float = -math.inf) -> bool:
        """Queues a mail, and never a second one with the same key in a day. Returns False if the user gets none."""
        with self._lock:
            if not self._gets_mail(user):
                return False
            self._store.mailboxes.edit(user).offer(notice, self._clock(), known_since)
        self._commit()
        return True

    def queue_failure_notices(self, postmortems: Sequence[PostMortem]) -> None:
        for postmortem in postmortems:
            if user := owner_to_notify(postmortem, self._clock()):
                self.queue_notice(user, failure_notice(postmortem), same_failure_since(postmortem))

    def take_request(self, request: UserRequest) -> str | None:
        """Returns the receiver that will send its notice: e-mail, or the channel for a user who gets no mail."""
        user, notice = request.user, request.notice
        if request.wants_mail is not None:
            with self._lock:
                self._store.choose_mail(user, request.wants_mail, request.time, self._now())
            self._commit()
        if not notice:
            return None
        if self.queue_notice(user, notice):
            return "email"
        with self._lock:
            channel = next((name for name, each in self._notifiers.items() if each.receiver.takes_announcements), None)
            prefix, since = f"{user}|", self._clock() - DAY
            today = sum(key.startswith(prefix) and each.time > since for key, each in self._store.announcements.items())
        if not channel or today >= self._email.max_per_day:
            return None
        self.announce(prefix + notice.key, f"{user}: {notice.title}", notice.lines)
        return channel

    def put_silence(self, silence: Silence) -> bool:
        """Adds or replaces it. Returns whether it is safely on disk; it is in force either way."""
        with self._lock:
            self._store.put_silence(silence, self._now())
            self._firing_lists.clear()
            self._publish_maintenance()
        return self._commit()

    def follow_maintenance(self, windows: Sequence[Maintenance]) -> None:
        """Stores the hub's windows for this agent's node, so that they hold while the hub is away."""
        for silence in copies_to_update(self.silences(), windows, self._clock()):
            self.put_silence(silence)

    def retry(self, receiver: str) -> DestinationHealth | None:
        """Ends the receiver's back-off. Returns None if there is no receiver of that name."""
        with self._lock:
            if not (notifier := self._notifiers.get(receiver)):
                return None
            notifier.retry_now(self._now())
            keep_error_cleared(self._store, notifier)
            health = notifier.health(self._now())
        self._commit()
        return health

    def silences(self) -> list[Silence]:
        """Those that have ended too, for as long as history is kept."""
        with self._lock:
            return list(self._store.silences.values())

    def firing(self, node: str | None = None) -> list[Alert]:
        with self._lock:
            return [record.alert for record in self._store.firing(node)]

    def stale_nodes(self) -> frozenset[str]:
        """The nodes that are down. Their agents' alerts stay, shown as stale and with no reminders."""
        return self._store.stale

    def search(
        self, search: Search, state: StateFilter = "firing", limit: int = 100, cursor: str | None = None
    ) -> AlertPage:
        """The firing ones by harm, then the resolved ones from the latest back.

        In a storm, what agents have changed shows up to 4 s late. What people change shows at once.
        """
        if state == "resolved":
            firing = FiringList((), self._store.stale)
        elif self.is_storm:
            firing = self._firing_lists.get(None, self._list_firing)
        else:
            firing = self._list_firing()
        unsaved = []
        if state != "firing":
            with self._settled():
                unsaved = self._store.unsaved.records()
        return page_of_alerts(firing, unsaved, self._disk, search, state, limit, cursor)

    def detail(self, alert_id: str) -> AlertDetail | None:
        with self._lock:
            record = self._store.find(alert_id)
        if not (record := record or self._saver.stored_records([alert_id]).get(alert_id)):
            return None
        with self._lock:
            deliveries = [self._delivery_view(record, name) for name in sorted(record.deliveries)]
            return alert_detail(record, self._store.stale, deliveries, has_receivers=bool(self._notifiers))

    def messages(self) -> list[Message]:
        """The latest few hundred attempts and previews, newest first."""
        with self._lock:
            return list(reversed(self._store.messages))

    def health(self) -> ManagerHealth:
        with self._lock:
            return ManagerHealth(
                storage_ok=not self._saver.error,
                storage_error=self._saver.error,
                preview=self._store.settings.preview,
                destinations=[notifier.health(self._now()) for notifier in self._notifiers.values()],
            )

    def storage_error(self) -> str | None:
        """Why memory is ahead of the disk. It is cheaper than `health`, which counts every receiver's queue."""
        return self._saver.error

    def _list_firing(self) -> FiringList:
        with self._settled():
            records, stale = list(map(copy, self._store.firing())), self._store.stale
        self.is_storm = len(records) >= _MIN_ALERTS_IN_STORM
        return FiringList(records, stale)

    @contextmanager
    def _settled(self) -> Iterator[None]:
        """Holds the lock, once no write is under way, so that nobody is shown an id that a crash could take back."""
        has_disk_lock = self._saver.lock.acquire(timeout=_MAX_WAIT_FOR_DISK_SECONDS)
        try:
            with self._lock:
                yield
        finally:
            if has_disk_lock:
                self._saver.lock.release()

    def _restore(self, saved: Saved) -> None:
        with self._lock:
            self._store.restore(saved, self._now())
            self._publish_maintenance()

    def _publish_maintenance(self) -> None:
        now, silences = self._clock(), self._store.silences.values()
        self._on_maintenance([one.as_maintenance(now) for one in silences if one.maintenance and not one.is_over(now)])

    def _now(self) -> Now:
        return Now(self._clock(), time.monotonic())

    def _gets_mail(self, user: str) -> bool:
        is_set_up = isinstance(self._notifiers.get("email"), OwnerNotifier)
        return is_set_up and bool(self._email.address_of(user)) and user not in self._store.mailboxes.opted_out

    def _workers(self) -> list[Worker]:
        return [self._maintenance, *self._senders.values()]

    def _delivery_view(self, record: AlertRecord, name: str) -> DeliveryView:
        now, failure, plan = self._now(), None, None
        receiver, user = split_delivery_name(name)
        if record.deliveries[name].pending and (notifier := self._notifiers.get(receiver)):
            failure, plan = notifier.failure_of(record.alert, user), notifier.plan_of(record, user, now)
        return delivery_view(record, name, failure, plan, self._store.settings.group_wait, now)

    def _deliver_next(self, notifier: Notifier) -> float:
        """Makes one attempt if one is due. Returns the seconds until the next is, unless something changes."""
        with self._lock:
            attempt = notifier.next_attempt(self._now())
        if not isinstance(attempt, Attempt):
            return attempt
        self._saver.save()  # so that nobody is notified of an alert that a crash could still take back
        is_preview = attempt.receiver.settings.notify.preview
        # A stop lists this attempt as unanswered, unless a second copy of it would do no harm.
        if not is_preview and not attempt.receiver.is_idempotent:
            with self._lock:
                self._sending[notifier] = attempt
        result = None if is_preview else attempt.send()
        with self._lock:
            self._sending.pop(notifier, None)
            record_attempt(self._store, notifier, attempt, result, self._now())
        self._saver.save()
        return 0

    def _maintain(self) -> float:
        """Does what only time brings about: silences and inhibitions run out, or the disk has room again."""
        now = self._now()
        if abs(now.wall - self._pruned_at) >= _PRUNE_INTERVAL_SECONDS:
            self._pruned_at, retention_now = now.wall, -math.inf
            with suppress(StorageError):  # the next write reports it
                retention_now = self._disk.prune(now.wall, self._retention, MAX_MESSAGES)
            with self._lock:
                self._store.prune(now, retention_now, self._retention)
        with self._lock:
            wait = self._store.expire(self._now())
            self._publish_maintenance()
        stored = self._saver.save()
        with self._lock:
            for sender in self._senders.values():
                sender.wake()
        return min(wait, _PRUNE_INTERVAL_SECONDS if stored else _DISK_RETRY_SECONDS)

    def _commit(self) -> bool:
        stored = self._saver.save()
        with self._lock:
            for worker in self._workers():
                worker.wake()
        return stored
