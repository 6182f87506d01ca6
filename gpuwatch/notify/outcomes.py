"""What an attempt's result changes in the alert store. Only the alert manager calls these, under its lock."""

from msgspec import structs

from gpuwatch.alerts.record import Now, delivery_name
from gpuwatch.alerts.store import AlertStore
from gpuwatch.notify.notifier import Attempt, Notifier
from gpuwatch.notify.receivers.base import SendResult


def record_attempt(
    store: AlertStore, notifier: Notifier, attempt: Attempt, result: SendResult | None, now: Now
) -> None:
    """`result` is None for a preview."""
    name, notification = attempt.receiver.name, attempt.notification
    # The first success after a failure is logged even if it is a mere repeat, to show that the failure is over.
    is_worth_logging = notifier.is_failing or not attempt.receiver.is_idempotent
    if result:
        notifier.note_result(attempt, result, now)
    if attempt.mail and notification.recipient:
        if result is None or result.outcome == "sent":
            store.mailboxes.edit(notification.recipient).record_sent(attempt.mail, attempt.notices)
        elif result.outcome == "unanswered":
            # It may have arrived, so it counts against the limit, yet it is sent again.
            store.mailboxes.edit(notification.recipient).record_sent(structs.replace(attempt.mail, topics=()))
    if result and result.error:
        store.log(attempt.as_message(result))
        keep_error_cleared(store, notifier)  # a reload may have replaced the endpoint during the attempt
        return
    notifier.note_delivered(attempt, now)
    if result:
        store.last_sent_at[name] = notification.time
    if attempt.announcement:
        store.put_announcement(structs.replace(attempt.announcement, done=True))
    in_digest, name = notification.event == "digest", delivery_name(name, notification.recipient)
    for record, alert in zip(attempt.records, notification.alerts, strict=True):
        if not (attempt.receiver.is_idempotent and store.record_repeated(record, name, alert, now)):
            store.record_notified(record, name, alert, now, in_digest=in_digest, previewed=result is None)
            is_worth_logging = True
    if is_worth_logging:
        store.log(attempt.as_message(result))


def keep_error_cleared(store: AlertStore, notifier: Notifier) -> None:
    """A restart takes a receiver's error from its last message, which would bring back one that was cleared."""
    if not notifier.is_failing:
        store.clear_last_error(notifier.receiver.name)
