"""Silences. An admin may silence anything; a user whom a trusted proxy names, only their own alerts."""

import threading
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs
from werkzeug.exceptions import Forbidden, NotFound

from gpuwatch.alerts.coverage import AlertIndex
from gpuwatch.alerts.search import harm
from gpuwatch.alerts.silences import Matcher, Silence
from gpuwatch.cards.registry import CardRegistry
from gpuwatch.config.values import Duration
from gpuwatch.errors import BadCursor, UserError, user_input
from gpuwatch.model.finding import Alert
from gpuwatch.notify.manager import AlertManager
from gpuwatch.server.cluster import Cluster
from gpuwatch.server.routes.alerts import find_alert
from gpuwatch.server.routing import Caller, Clock, PageQuery, Routes
from gpuwatch.server.silence_labels import SilenceLabels
from gpuwatch.server.silence_scope import SilenceScope, SilenceText, draft_silence, matcher_fields, scope_warnings
from gpuwatch.store.history import History

routes = Routes()

# A silence without an end would be forgotten. To drop alerts for good, the config has routes with `to = []`.
MAX_DURATION_SECONDS = 366 * 86400
_MAX_ACTIVE_SILENCES = 1000  # each new alert is checked against all of them
_MAX_ACTIVE_SILENCES_PER_USER = 50  # so that one user cannot take them all
_MAX_PREVIEWED_ALERTS = 5
# Held from looking for an identical silence until the new one is added, since a double click sends two at once.
_adding = threading.Lock()


class NewSilence(SilenceScope, kw_only=True):
    """It covers the alerts that fit every one of node, gpu, user, job and kind that is given."""

    duration: Annotated[float | str, Meta(description="Seconds, or text such as 90m, 12h or 7d.")]
    reason: Annotated[str, Meta(max_length=1000, description="Why, for whoever finds it later.")]
    author: Annotated[SilenceText | None, Meta(description="Ignored when a trusted proxy names the caller.")] = None


class SilencePreview(Matcher, frozen=True, kw_only=True):
    gpu_label: str | None  # as in a silence
    job_label: str | None
    alert_count: int  # the firing alerts that it would cover
    alerts: list[Alert]  # the most harmful few of them
    warnings: list[str]


class SilenceView(Silence, frozen=True, kw_only=True):
    gpu_label: str | None  # `gpu` and `job` as people know them: an index for a UUID, and a name for an id
    job_label: str | None
    active: bool
    alert_count: int  # the firing alerts that it covers
    can_end: bool  # for this caller


class SilenceResult(SilenceView, frozen=True, kw_only=True):
    stored: bool  # false while the disk is full: it is in force, but would not outlast a restart yet
    warnings: list[str]  # such as a node that is not known


class SilenceQuery(PageQuery, kw_only=True):
    state: Annotated[Literal["active", "all"], Meta(description="`all` adds those that have ended.")] = "active"
    id: Annotated[SilenceText | None, Meta(description="Only the silence with this id.")] = None


class EndQuery(Struct, kw_only=True):
    author: Annotated[SilenceText | None, Meta(description="Who ends it. Ignored when a trusted proxy names them.")] = (
        None
    )


class SilencePage(Struct):
    silences: list[SilenceView]
    next: str | None


@routes.get("/api/v1/silences")
def list_silences(
    alerts: AlertManager, cards: CardRegistry, history: History, clock: Clock, caller: Caller, query: SilenceQuery
) -> SilencePage:
    """The silences in force, newest first."""
    now, firing, labels = clock(), AlertIndex(alerts.firing()), SilenceLabels(alerts, cards, history)
    silences = sorted(alerts.silences(), key=lambda silence: (-silence.created_at, silence.id))
    if query.id:
        silences = [silence for silence in silences if silence.id == query.id]
    if query.cursor:
        ids = [silence.id for silence in silences]
        if query.cursor not in ids:
            raise BadCursor()
        silences = silences[ids.index(query.cursor) + 1 :]
    wanted = [
        silence for silence in silences if silence.is_active(now) or (query.state == "all" and silence.is_over(now))
    ]
    page = [_view(silence, caller, firing, labels, now) for silence in wanted[: query.limit]]
    return SilencePage(page, page[-1].id if len(wanted) > query.limit else None)


@routes.get("/api/v1/silences/preview")
def preview_silence(
    alerts: AlertManager, cards: CardRegistry, history: History, cluster: Cluster, caller: Caller, query: SilenceScope
) -> SilencePreview:
    """What a silence with these fields would cover now. Nothing is changed."""
    firing, labels = alerts.firing(), SilenceLabels(alerts, cards, history)
    draft = _draft(alerts, caller, query)
    covered = sorted(filter(draft.covers, firing), key=harm)
    return SilencePreview(
        **matcher_fields(draft),
        gpu_label=labels.gpu(draft),
        job_label=labels.job(draft),
        alert_count=len(covered),
        alerts=covered[:_MAX_PREVIEWED_ALERTS],
        warnings=scope_warnings(query, cluster, firing),
    )


@routes.post("/api/v1/silences")
def add_silence(
    alerts: AlertManager,
    cards: CardRegistry,
    history: History,
    cluster: Cluster,
    clock: Clock,
    caller: Caller,
    body: NewSilence,
) -> SilenceResult:
    """Stops messages about the matching alerts for a while. Saving the same silence again renews it."""
    if not body.reason.strip():
        raise UserError("a silence needs a reason")
    draft, seconds = _draft(alerts, caller, body), duration_seconds(body.duration)
    with _adding:
        now, author = clock(), caller.user or body.author or "admin"
        silence = structs.replace(
            draft, reason=body.reason.strip(), author=author, created_at=now, expires_at=now + seconds
        )
        active = [other for other in alerts.silences() if other.is_active(now)]
        if earlier := next((other for other in active if _renews(silence, other)), None):
            silence = structs.replace(earlier, expires_at=silence.expires_at)
        else:
            _check_silence_limits(caller, active)
        stored = alerts.put_silence(silence)
    firing = alerts.firing()
    view = _view(silence, caller, AlertIndex(firing), SilenceLabels(alerts, cards, history), now)
    return SilenceResult(**structs.asdict(view), stored=stored, warnings=scope_warnings(body, cluster, firing))


@routes.delete("/api/v1/silences/<silence_id>")
def end_silence(
    alerts: AlertManager,
    cards: CardRegistry,
    history: History,
    clock: Clock,
    caller: Caller,
    silence_id: str,
    query: EndQuery,
) -> SilenceResult:
    """Ends a silence now. Its alerts that are still firing are then sent."""
    silence = _find_changeable(alerts, caller, silence_id)
    if not silence.is_over(now := clock()):
        silence = structs.replace(silence, ended_at=now, ended_by=caller.user or query.author or "admin")
    stored = alerts.put_silence(silence)
    view = _view(silence, caller, AlertIndex(alerts.firing()), SilenceLabels(alerts, cards, history), now)
    return SilenceResult(**structs.asdict(view), stored=stored, warnings=[])


@routes.post("/api/v1/silences/<silence_id>/restore")
def restore_silence(
    alerts: AlertManager, cards: CardRegistry, history: History, clock: Clock, caller: Caller, silence_id: str
) -> SilenceResult:
    """Undoes the early end of a silence. It then lasts until it would have expired."""
    with _adding:
        ended, now = _find_changeable(alerts, caller, silence_id), clock()
        if not caller.is_admin and ended.ended_by not in (None, caller.user):
            raise Forbidden("Only an admin may restore a silence that someone else ended.")
        silence = structs.replace(ended, ended_at=None, ended_by=None)
        if silence.is_over(now):
            raise UserError("that silence would have expired by now; make a new one")
        _check_silence_limits(
            caller, [other for other in alerts.silences() if other.is_active(now) and other.id != silence.id]
        )
        stored = alerts.put_silence(silence)
    view = _view(silence, caller, AlertIndex(alerts.firing()), SilenceLabels(alerts, cards, history), now)
    return SilenceResult(**structs.asdict(view), stored=stored, warnings=[])


def _find_changeable(alerts: AlertManager, caller: Caller, silence_id: str) -> Silence:
    silence = next((silence for silence in alerts.silences() if silence.id == silence_id), None)
    if silence is None:
        raise NotFound("There is no such silence.")
    if silence.from_hub:
        raise Forbidden("This is the hub's maintenance. End it there.")
    if not _may_end(caller, silence):
        raise Forbidden("Only an admin may end a silence that someone else made.")
    return silence


def _check_silence_limits(caller: Caller, active: list[Silence]) -> None:
    if len(active) >= _MAX_ACTIVE_SILENCES:
        raise UserError(f"there are {_MAX_ACTIVE_SILENCES} silences already; end some first")
    if not caller.is_admin and sum(_may_end(caller, other) for other in active) >= _MAX_ACTIVE_SILENCES_PER_USER:
        raise UserError(f"you have {_MAX_ACTIVE_SILENCES_PER_USER} silences already; end some first")


def _draft(alerts: AlertManager, caller: Caller, scope: SilenceScope) -> Silence:
    return draft_silence(alerts, caller, scope, find_alert(alerts, scope.alert_id) if scope.alert_id else None)


def _renews(new: Silence, old: Silence) -> bool:
    """Whether `new` repeats `old`. A shorter silence is kept apart, so that it does not cut a longer one short."""
    if new.terms != old.terms or new.expires_at < old.expires_at:
        return False
    renewed = structs.replace(
        new, id=old.id, created_at=old.created_at, expires_at=old.expires_at, **matcher_fields(old)
    )
    return renewed == old


def duration_seconds(duration: float | str) -> float:
    with user_input("duration"):
        seconds = Duration.parse(duration) if isinstance(duration, str) else duration
    if not 1 <= seconds <= MAX_DURATION_SECONDS:
        raise UserError("duration must be from 1s to 366d")
    return float(seconds)


def _may_end(caller: Caller, silence: Silence) -> bool:
    if silence.from_hub:  # the next push would bring it back
        return False
    return caller.is_admin or (silence.own_alerts_only and silence.user == caller.user)


def _view(silence: Silence, caller: Caller, firing: AlertIndex, labels: SilenceLabels, now: float) -> SilenceView:
    active = silence.is_active(now)
    return SilenceView(
        **structs.asdict(silence),
        gpu_label=labels.gpu(silence),
        job_label=labels.job(silence),
        active=active,
        alert_count=len(firing.covered_by(silence)) if active else 0,
        can_end=active and _may_end(caller, silence),
    )
