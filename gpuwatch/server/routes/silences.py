"""Silences. An admin may silence anything; a user whom a trusted proxy names, only their own alerts."""

import secrets
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs
from werkzeug.exceptions import Forbidden, NotFound

from gpuwatch.alerts.silences import Matcher, Silence, belongs_to
from gpuwatch.config.alerting import check_names
from gpuwatch.config.values import Duration
from gpuwatch.errors import BadCursor, UserError, user_input
from gpuwatch.model.finding import Alert
from gpuwatch.model.kinds import LIVE_KINDS
from gpuwatch.notify.manager import AlertManager
from gpuwatch.server.routes.alerts import find_alert
from gpuwatch.server.routing import Caller, Clock, PageQuery, Routes

routes = Routes()

_LONGEST = 366 * 86400  # a silence that never ends is forgotten; a route with `to = []` says so in the open
# Every silence is tried on every alert.
_MAX_ACTIVE, _MAX_ACTIVE_FOR_A_USER = 1000, 50

_Name = Annotated[str, Meta(min_length=1, max_length=300)]


class NewSilence(Struct, kw_only=True, forbid_unknown_fields=True):
    """It covers the alerts that fit every one of node, gpu, user, job and kind that is given."""

    duration: Annotated[float | str, Meta(description="Seconds, or text such as 90m, 12h or 7d.")]
    reason: Annotated[str, Meta(max_length=1000, description="Why, for whoever finds it later.")]
    alert_id: Annotated[_Name | None, Meta(description="Take node, gpu, job and kind from this alert.")] = None
    node: Annotated[_Name | None, Meta(description="A node's name; * and ? are wildcards.")] = None
    gpu: Annotated[_Name | int | None, Meta(description="A GPU's index or UUID.")] = None
    user: Annotated[_Name | None, Meta(description="For anyone but an admin, always their own name.")] = None
    job: Annotated[_Name | None, Meta(description="A job's id, array id, group, pod or name.")] = None
    kind: Annotated[_Name | None, Meta(description="A kind of finding, such as stray_context.")] = None
    author: Annotated[_Name | None, Meta(description="Ignored when a trusted proxy names the caller.")] = None


class SilenceView(Silence, frozen=True, kw_only=True):
    active: bool
    alert_count: int  # the firing alerts that it covers
    can_end: bool  # for this caller


class SilenceResult(SilenceView, frozen=True, kw_only=True):
    stored: bool  # false while the disk is full: it is in force, but would not outlast a restart yet


class SilenceQuery(PageQuery, kw_only=True):
    state: Annotated[Literal["active", "all"], Meta(description="`all` adds those that have ended.")] = "active"


class SilencePage(Struct):
    silences: list[SilenceView]
    next: str | None


@routes.get("/api/v1/silences")
def list_silences(alerts: AlertManager, clock: Clock, caller: Caller, query: SilenceQuery) -> SilencePage:
    """The silences in force, newest first."""
    now, firing = clock(), alerts.firing()
    silences = sorted(alerts.silences(), key=lambda silence: (-silence.created_at, silence.id))
    if query.cursor:
        ids = [silence.id for silence in silences]
        if query.cursor not in ids:
            raise BadCursor()
        silences = silences[ids.index(query.cursor) + 1 :]
    wanted = [silence for silence in silences if query.state == "all" or silence.is_active(now)]
    page = [_view(silence, caller, firing, now) for silence in wanted[: query.limit]]
    return SilencePage(page, page[-1].id if len(wanted) > query.limit else None)


@routes.post("/api/v1/silences")
def add_silence(alerts: AlertManager, clock: Clock, caller: Caller, body: NewSilence) -> SilenceResult:
    """Stops messages about the matching alerts for a while. The alerts are still shown."""
    now = clock()
    if not body.reason.strip():
        raise UserError("a silence needs a reason")
    silence = Silence(
        **structs.asdict(_matcher(alerts, caller, body)),
        id=secrets.token_hex(6),
        reason=body.reason.strip(),
        author=caller.user or body.author or "admin",
        created_at=now,
        expires_at=now + _seconds(body.duration),
        own_alerts_only=not caller.is_admin,
    )
    active = [other for other in alerts.silences() if other.is_active(now)]
    if len(active) >= _MAX_ACTIVE:
        raise UserError(f"there are {_MAX_ACTIVE} silences already; end some first")
    if not caller.is_admin and sum(_may_end(caller, other) for other in active) >= _MAX_ACTIVE_FOR_A_USER:
        raise UserError(f"you have {_MAX_ACTIVE_FOR_A_USER} silences already; end some first")
    return _put(alerts, clock, caller, silence)


@routes.delete("/api/v1/silences/<silence_id>")
def end_silence(alerts: AlertManager, clock: Clock, caller: Caller, silence_id: str) -> SilenceResult:
    """Ends a silence now. Its alerts that are still firing are then sent."""
    silence = next((silence for silence in alerts.silences() if silence.id == silence_id), None)
    if silence is None:
        raise NotFound("There is no such silence.")
    if not _may_end(caller, silence):
        raise Forbidden("Only an admin may end a silence that someone else made.")
    if silence.is_active(now := clock()):
        silence = structs.replace(silence, ended_at=now, ended_by=caller.user or "admin")
    return _put(alerts, clock, caller, silence)


def _matcher(alerts: AlertManager, caller: Caller, body: NewSilence) -> Matcher:
    alert = find_alert(alerts, body.alert_id) if body.alert_id else None
    given = {"node": body.node, "gpu": body.gpu, "user": body.user, "job": body.job, "kind": body.kind}
    fields = (_fields_of(alert) if alert else {}) | {k: str(v) for k, v in given.items() if v is not None}
    if not caller.is_admin:
        if not caller.user or body.user not in (None, caller.user) or (alert and not belongs_to(alert, caller.user)):
            raise Forbidden("Only an admin may silence an alert that is about someone else, or about the machine.")
        fields["user"] = caller.user
    if not any(fields.values()):
        raise UserError("say what to silence: an alert, or a node, gpu, user, job or kind; node * is everything")
    with user_input():
        # A hub may hold alerts of kinds that only its newer agents know.
        check_names("kind", filter(None, [body.kind]), {*LIVE_KINDS, *(a.kind for a in alerts.firing())})
    return Matcher(**fields)


def _fields_of(alert: Alert) -> dict[str, str | None]:
    """What identifies the problem, so that the silence still holds if the alert clears and fires again."""
    gpu = alert.mig_uuid or next(iter(alert.gpu_uuids), None)
    return {"node": alert.node, "gpu": gpu, "job": alert.job.id if alert.job else None, "kind": alert.kind}


def _seconds(duration: float | str) -> float:
    with user_input("duration"):
        seconds = Duration.parse(duration) if isinstance(duration, str) else duration
    if not 1 <= seconds <= _LONGEST:
        raise UserError("duration must be from 1s to 366d")
    return float(seconds)


def _may_end(caller: Caller, silence: Silence) -> bool:
    return caller.is_admin or (silence.own_alerts_only and silence.user == caller.user)


def _view(silence: Silence, caller: Caller, firing: list[Alert], now: float) -> SilenceView:
    active = silence.is_active(now)
    return SilenceView(
        **structs.asdict(silence),
        active=active,
        alert_count=sum(map(silence.covers, firing)) if active else 0,
        can_end=active and _may_end(caller, silence),
    )


def _put(alerts: AlertManager, clock: Clock, caller: Caller, silence: Silence) -> SilenceResult:
    stored = alerts.put_silence(silence)
    view = _view(silence, caller, alerts.firing(), clock())
    return SilenceResult(**structs.asdict(view), stored=stored)
