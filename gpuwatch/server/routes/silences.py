"""Silences. An admin may silence anything; a user whom a trusted proxy names, only their own alerts."""

import re
import secrets
import threading
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs
from werkzeug.exceptions import Forbidden, NotFound

from gpuwatch.alerts.coverage import AlertIndex
from gpuwatch.alerts.search import harm
from gpuwatch.alerts.silences import Matcher, Silence, belongs_to, gpu_pattern, matcher_for
from gpuwatch.cards.registry import CardRegistry
from gpuwatch.config.alerting import check_names
from gpuwatch.config.values import Duration
from gpuwatch.errors import BadCursor, UserError, user_input
from gpuwatch.model.finding import Alert
from gpuwatch.model.kinds import LIVE_KINDS
from gpuwatch.notify.manager import AlertManager
from gpuwatch.patterns import compile_pattern, expand_hostlist, node_matches, split_terms, unmatched_hosts
from gpuwatch.server.cluster import Cluster
from gpuwatch.server.routes.alerts import find_alert
from gpuwatch.server.routing import Caller, Clock, PageQuery, Routes
from gpuwatch.server.silence_labels import SilenceLabels
from gpuwatch.store.history import History
from gpuwatch.text import listed

routes = Routes()

# A silence without an end would be forgotten. To drop alerts for good, the config has routes with `to = []`.
MAX_DURATION_SECONDS = 366 * 86400
# Each new alert is checked against every active silence. The second limit keeps one user from using up the first.
_MAX_ACTIVE, _MAX_ACTIVE_FOR_A_USER = 1000, 50
_MAX_PREVIEWED_ALERTS = 5
_MAX_POD_PATTERNS = 100  # each namespace is paired with each workload, and every alert is matched against the pairs
# An index, a range of indices, a UUID or a wildcard.
_GPU_TERM = re.compile(r"[0-9]+|(GPU|MIG)-.+|.*[*?\[].*", re.IGNORECASE)
# Held from looking for an identical silence until the new one is added, since a double click sends two at once.
_adding = threading.Lock()

_Name = Annotated[str, Meta(min_length=1, max_length=300)]


class SilenceScope(Struct, kw_only=True, forbid_unknown_fields=True):
    alert_id: Annotated[
        _Name | None, Meta(description="Take node, gpu, kind and job (or user and program) from this alert.")
    ] = None
    alert_scope: Annotated[
        Literal["gpu", "node", "job"],
        Meta(description="With alert_id: `node` leaves out its GPU, and `job` also its node and kind."),
    ] = "gpu"
    node: Annotated[_Name | None, Meta(description="Names, wildcards or a Slurm host list.")] = None
    gpu: Annotated[_Name | int | None, Meta(description="Indices or UUIDs, such as 0,1 or 4-7.")] = None
    user: Annotated[_Name | None, Meta(description="For anyone but an admin, always their own name.")] = None
    job: Annotated[_Name | None, Meta(description="Ids, array ids, groups, pods, names or wildcards.")] = None
    namespace: Annotated[_Name | None, Meta(description="Namespaces. They are stored in job, as NAMESPACE/*.")] = None
    workload: Annotated[_Name | None, Meta(description="Workloads. They are stored in job, as NAMESPACE/NAME.")] = None
    kind: Annotated[_Name | None, Meta(description="Kinds of finding, such as stray_context.")] = None


class NewSilence(SilenceScope, kw_only=True):
    """It covers the alerts that fit every one of node, gpu, user, job and kind that is given."""

    duration: Annotated[float | str, Meta(description="Seconds, or text such as 90m, 12h or 7d.")]
    reason: Annotated[str, Meta(max_length=1000, description="Why, for whoever finds it later.")]
    author: Annotated[_Name | None, Meta(description="Ignored when a trusted proxy names the caller.")] = None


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
    id: Annotated[_Name | None, Meta(description="Only the silence with this id.")] = None


class EndQuery(Struct, kw_only=True):
    author: Annotated[_Name | None, Meta(description="Who ends it. Ignored when a trusted proxy names them.")] = None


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
        **_fields(draft),
        gpu_label=labels.gpu(draft),
        job_label=labels.job(draft),
        alert_count=len(covered),
        alerts=covered[:_MAX_PREVIEWED_ALERTS],
        warnings=_warnings(query, cluster, firing),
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
            _check_room(caller, active)
        stored = alerts.put_silence(silence)
    firing = alerts.firing()
    view = _view(silence, caller, AlertIndex(firing), SilenceLabels(alerts, cards, history), now)
    return SilenceResult(**structs.asdict(view), stored=stored, warnings=_warnings(body, cluster, firing))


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
    silence = _changeable(alerts, caller, silence_id)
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
        ended, now = _changeable(alerts, caller, silence_id), clock()
        if not caller.is_admin and ended.ended_by not in (None, caller.user):
            raise Forbidden("Only an admin may restore a silence that someone else ended.")
        silence = structs.replace(ended, ended_at=None, ended_by=None)
        if silence.is_over(now):
            raise UserError("that silence would have expired by now; make a new one")
        _check_room(caller, [other for other in alerts.silences() if other.is_active(now) and other.id != silence.id])
        stored = alerts.put_silence(silence)
    view = _view(silence, caller, AlertIndex(alerts.firing()), SilenceLabels(alerts, cards, history), now)
    return SilenceResult(**structs.asdict(view), stored=stored, warnings=[])


def _changeable(alerts: AlertManager, caller: Caller, silence_id: str) -> Silence:
    silence = next((silence for silence in alerts.silences() if silence.id == silence_id), None)
    if silence is None:
        raise NotFound("There is no such silence.")
    if silence.from_hub:
        raise Forbidden("This is the hub's maintenance. End it there.")
    if not _may_end(caller, silence):
        raise Forbidden("Only an admin may end a silence that someone else made.")
    return silence


def _check_room(caller: Caller, active: list[Silence]) -> None:
    if len(active) >= _MAX_ACTIVE:
        raise UserError(f"there are {_MAX_ACTIVE} silences already; end some first")
    if not caller.is_admin and sum(_may_end(caller, other) for other in active) >= _MAX_ACTIVE_FOR_A_USER:
        raise UserError(f"you have {_MAX_ACTIVE_FOR_A_USER} silences already; end some first")


def _draft(alerts: AlertManager, caller: Caller, scope: SilenceScope) -> Silence:
    """The silence that the caller asks for, still without its reason, author and times."""
    alert = find_alert(alerts, scope.alert_id) if scope.alert_id else None
    fields = _fields(matcher_for(alert) if alert else Matcher())
    if alert and scope.alert_scope == "job" and not alert.job:
        raise UserError("that alert is about no job")
    for field in {"gpu": (), "node": ("gpu",), "job": ("gpu", "node", "kind")}[scope.alert_scope]:
        fields[field] = None
    fields |= _checked_fields(scope, alerts)
    if scope.namespace or scope.workload:
        if alert:
            raise UserError("an alert names its own job, so it does not go with a namespace or a workload")
        fields["job"] = _pod_pattern(scope)
    # Only a preview gets here with a caller who is neither named nor an admin. It shows what a token would allow.
    own_alerts_only = not caller.is_admin and caller.user is not None
    if own_alerts_only:
        if scope.user not in (None, caller.user) or (alert and not belongs_to(alert, caller.user)):
            raise Forbidden("Only an admin may silence an alert that is about someone else, or about the machine.")
        fields["user"] = caller.user
    if not any(fields.values()):
        raise UserError("say what to silence: an alert, or a node, gpu, user, job or kind; node * is everything")
    blank = Silence(id=secrets.token_hex(6), reason="", author="", created_at=0, expires_at=0, host_lists=True)
    return structs.replace(blank, **fields, own_alerts_only=own_alerts_only)


def _pod_pattern(scope: SilenceScope) -> str:
    """A pod's job is known as NAMESPACE/POD and as NAMESPACE/WORKLOAD.

    These are not stored as fields of their own, since release 0.1.0 would drop them and silence everything.
    """
    if scope.job and scope.workload:
        raise UserError("give either a job or a workload")
    namespaces, names = split_terms(scope.namespace or "*"), split_terms(scope.workload or scope.job or "*")
    if not (namespaces and names):
        raise UserError(f"{'workload' if namespaces else 'namespace'} names nothing")
    if scope.namespace and any("/" in term for term in (*namespaces, *names)):
        raise UserError("with a namespace, write names without a slash, such as llama")
    if len(namespaces) * len(names) > _MAX_POD_PATTERNS:
        raise UserError("that is too many namespaces and workloads for one silence; use a wildcard")
    return ",".join(name if "/" in name else f"{namespace}/{name}" for namespace in namespaces for name in names)


def _fields(source: Matcher | SilenceScope) -> dict[str, str | None]:
    values = {field: getattr(source, field) for field in Matcher.__struct_fields__}
    return {field: None if value is None else str(value).strip() for field, value in values.items()}


def _checked_fields(scope: SilenceScope, alerts: AlertManager) -> dict[str, str]:
    """The fields that were given. One that could never match is refused."""
    fields = {field: text for field, text in _fields(scope).items() if text is not None}
    if "gpu" in fields:
        fields["gpu"] = gpu_pattern(fields["gpu"])
        if not all(map(_GPU_TERM.fullmatch, split_terms(fields["gpu"]))):
            raise UserError(f"gpu: {scope.gpu!r} is no index or UUID; write it like 0, 0,1, 4-7 or GPU-5f0c2a9d*")
    if empty := [field for field, text in fields.items() if not split_terms(text)]:
        raise UserError(f"{empty[0]} names nothing")
    for field in fields.keys() & {"node", "gpu"}:
        with user_input(field):
            expand_hostlist(fields[field])
    # A hub may hold alerts of kinds that only its newer agents know.
    kinds = {*LIVE_KINDS, *(alert.kind for alert in alerts.firing())}
    with user_input():
        terms = split_terms(fields.get("kind", ""))
        check_names("kind", (term for term in terms if not any(map(compile_pattern(term).matches, kinds))), kinds)
    return fields


def _warnings(scope: SilenceScope, cluster: Cluster, firing: list[Alert]) -> list[str]:
    """An unknown node or GPU is no error, since it may be about to join."""
    nodes = cluster.nodes()
    known = {*(node.name for node in nodes), *(name for alert in firing for name in alert.nodes)}
    if scope.node and (unknown := unmatched_hosts(scope.node, known)):
        return [f"No known node matches {listed(unknown, 5)}."]
    if scope.gpu is None:
        return []
    gpus = [g for node in nodes if node_matches(node.name, scope.node or "*") for g in node.summary.gpus]
    names = {*(str(gpu.index) for gpu in gpus), *(gpu.uuid for gpu in gpus)}
    # A node's summary does not list its MIG instances.
    unknown = [name for name in unmatched_hosts(gpu_pattern(str(scope.gpu)), names) if name[:4].upper() != "MIG-"]
    return [f"No known GPU matches {listed(unknown, 5)}."] if gpus and unknown else []


def _renews(new: Silence, old: Silence) -> bool:
    """Whether `new` repeats `old`. A shorter silence is kept apart, so that it does not cut a longer one short."""
    same = structs.replace(new, id=old.id, created_at=old.created_at, expires_at=old.expires_at) == old
    return same and new.expires_at >= old.expires_at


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
