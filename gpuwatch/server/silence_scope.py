"""Checks what a request asks to silence, and turns it into a silence's matchers."""

import re
import secrets
from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs
from werkzeug.exceptions import Forbidden

from gpuwatch.alerts.silences import Matcher, Silence, belongs_to, gpu_pattern, matcher_for
from gpuwatch.config.alerting import check_names
from gpuwatch.errors import UserError, user_input
from gpuwatch.model.finding import Alert
from gpuwatch.model.kinds import LIVE_KINDS
from gpuwatch.notify.manager import AlertManager
from gpuwatch.patterns import compile_pattern, expand_hostlist, node_matches, split_terms, unmatched_hosts
from gpuwatch.server.cluster import Cluster
from gpuwatch.server.routing import Caller
from gpuwatch.text import listed

_MAX_POD_PATTERNS = 100  # each namespace is paired with each workload, and every alert is matched against the pairs
# An index, a range of indices, a UUID or a wildcard.
_GPU_TERM = re.compile(r"[0-9]+|(GPU|MIG)-.+|.*[*?\[].*", re.IGNORECASE)

SilenceText = Annotated[str, Meta(min_length=1, max_length=300)]


class SilenceScope(Struct, kw_only=True, forbid_unknown_fields=True):
    alert_id: Annotated[
        SilenceText | None, Meta(description="Take node, gpu, kind and job (or user and program) from this alert.")
    ] = None
    alert_scope: Annotated[
        Literal["gpu", "node", "job"],
        Meta(description="With alert_id: `node` leaves out its GPU, and `job` also its node and kind."),
    ] = "gpu"
    node: Annotated[SilenceText | None, Meta(description="Names, wildcards or a Slurm host list.")] = None
    gpu: Annotated[SilenceText | int | None, Meta(description="Indices or UUIDs, such as 0,1 or 4-7.")] = None
    user: Annotated[SilenceText | None, Meta(description="For anyone but an admin, always their own name.")] = None
    job: Annotated[SilenceText | None, Meta(description="Ids, array ids, groups, pods, names or wildcards.")] = None
    namespace: Annotated[
        SilenceText | None, Meta(description="Namespaces. They are stored in job, as NAMESPACE/*.")
    ] = None
    workload: Annotated[
        SilenceText | None, Meta(description="Workloads. They are stored in job, as NAMESPACE/NAME.")
    ] = None
    kind: Annotated[SilenceText | None, Meta(description="Kinds of finding, such as stray_context.")] = None


def draft_silence(alerts: AlertManager, caller: Caller, scope: SilenceScope, alert: Alert | None) -> Silence:
    """The silence that the caller asks for, still without its reason, author and times.

    `alert` is the one that `scope.alert_id` names.
    """
    fields = matcher_fields(matcher_for(alert) if alert else Matcher())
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


def matcher_fields(source: Matcher | SilenceScope) -> dict[str, str | None]:
    values = {field: getattr(source, field) for field in Matcher.__struct_fields__}
    return {field: None if value is None else str(value).strip() for field, value in values.items()}


def _checked_fields(scope: SilenceScope, alerts: AlertManager) -> dict[str, str]:
    """The fields that were given. One that could never match is refused."""
    fields = {field: text for field, text in matcher_fields(scope).items() if text is not None}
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


def scope_warnings(scope: SilenceScope, cluster: Cluster, firing: list[Alert]) -> list[str]:
    return [*_unknown_hardware(scope, cluster, firing), *_spaces_in_lists(scope, firing), *_fields_never_set(scope)]


def _spaces_in_lists(scope: SilenceScope, firing: list[Alert]) -> Iterator[str]:
    """Spaces separate nodes and GPUs, but a user's or a job's name may have one."""
    for field in ("user", "job"):
        for term in split_terms(getattr(scope, field) or ""):
            if " " in term and not any(map(Matcher(**{field: term}).matches, firing)):
                yield f"{term!r} is taken as one {field}. Separate several with commas."


def _fields_never_set(scope: SilenceScope) -> Iterator[str]:
    """What only the hub raises about a machine, such as node_down, concerns a whole node."""
    kinds = [name for name in LIVE_KINDS if scope.kind and compile_pattern(scope.kind).matches(name)]
    given = [field for field in ("gpu", "user", "job", "namespace", "workload") if getattr(scope, field) is not None]
    if kinds and given and all(LIVE_KINDS[name].found_by == "hub" and LIVE_KINDS[name].about_machine for name in kinds):
        yield f"This covers nothing, since an alert of kind {listed(kinds)} has no {given[0]}."


def _unknown_hardware(scope: SilenceScope, cluster: Cluster, firing: list[Alert]) -> list[str]:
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
