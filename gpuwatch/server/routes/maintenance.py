"""Maintenance windows. Each is stored as a silence of its nodes, which also keeps their GPUs from being offered."""

import secrets
import threading
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs
from werkzeug.exceptions import Conflict, NotFound

from gpuwatch.alerts.silences import Silence
from gpuwatch.errors import UserError, user_input
from gpuwatch.model.maintenance import Maintenance
from gpuwatch.notify.manager import AlertManager
from gpuwatch.patterns import expand_hostlist, node_matches, unmatched_hosts
from gpuwatch.server.cluster import Cluster
from gpuwatch.server.routes.silences import MAX_DURATION_SECONDS, EndQuery, duration_seconds
from gpuwatch.server.routing import Caller, Clock, Routes
from gpuwatch.server.status import DaemonStatus
from gpuwatch.text import listed

routes = Routes()

_MAX_OPEN_WINDOWS = 200  # each push to a hub is matched against all of them
# Held from looking for an identical window until the new one is added, since a script may send it twice at once.
_adding = threading.Lock()

_ShortText = Annotated[str, Meta(max_length=300)]


class NewMaintenance(Struct, kw_only=True, forbid_unknown_fields=True):
    nodes: Annotated[str, Meta(max_length=2000, description="Names, wildcards or a Slurm host list.")]
    reason: Annotated[str, Meta(max_length=300, description="Why. Everyone who looks for a GPU there sees it.")]
    duration: Annotated[float | str, Meta(description="Seconds from its start, or text such as 4h or 7d.")]
    starts_at: Annotated[float | None, Meta(description="Unix seconds. Unset: now.")] = None
    author: Annotated[_ShortText | None, Meta(description="Ignored when a trusted proxy names the caller.")] = None


class MaintenanceResult(Maintenance, frozen=True, kw_only=True):
    node_count: int  # the known nodes that it covers
    stored: bool  # false while the disk is full: it holds, but would not outlast a restart yet
    warnings: list[str]


class MaintenanceQuery(Struct, kw_only=True):
    state: Annotated[Literal["open", "all"], Meta(description="`all` adds those that have ended.")] = "open"


class MaintenanceList(Struct):
    maintenance: list[Maintenance]


@routes.get("/api/v1/maintenance")
def list_maintenance(alerts: AlertManager, clock: Clock, query: MaintenanceQuery) -> MaintenanceList:
    """The maintenance that is in force or planned, by its start."""
    windows = (silence.as_maintenance(clock()) for silence in alerts.silences() if silence.maintenance)
    wanted = (window for window in windows if query.state == "all" or window.state != "ended")
    return MaintenanceList(sorted(wanted, key=lambda window: (window.starts_at, window.id)))


@routes.post("/api/v1/maintenance", access="admin")
def add_maintenance(
    alerts: AlertManager, cluster: Cluster, clock: Clock, status: DaemonStatus, caller: Caller, body: NewMaintenance
) -> MaintenanceResult:
    """Silences nodes and stops offering their GPUs, now or later. Saving the same one again moves its end."""
    _refuse_if_hub_managed(status)
    now, nodes, reason = clock(), body.nodes.strip(), body.reason.strip()
    with user_input("nodes"):
        if not expand_hostlist(nodes):
            raise ValueError("name at least one")
    if not reason:
        raise UserError("maintenance needs a reason")
    start = now if body.starts_at is None else body.starts_at
    end = start + duration_seconds(body.duration)
    if end <= now:
        raise UserError("that maintenance would be over already")
    if start > now + MAX_DURATION_SECONDS:
        raise UserError("maintenance must start within 366d")
    silence = Silence(
        id=secrets.token_hex(6),
        node=nodes,
        reason=reason,
        author=caller.user or body.author or "admin",
        created_at=now,
        starts_at=start if start > now else None,
        expires_at=end,
        host_lists=True,
        maintenance=True,
    )
    with _adding:
        others = [one for one in alerts.silences() if one.maintenance and not one.is_over(now)]
        if same := next((one for one in others if _repeats(silence, one, now)), None):
            silence = structs.replace(same, expires_at=end)
        elif len(others) >= _MAX_OPEN_WINDOWS:
            raise UserError(f"there are {_MAX_OPEN_WINDOWS} maintenance windows already; join some into a host list")
        stored = alerts.put_silence(silence)
    unknown = unmatched_hosts(nodes, [node.name for node in cluster.nodes()])
    return _result(silence, cluster, now, stored, [f"No known node matches {listed(unknown, 5)}."] if unknown else [])


@routes.delete("/api/v1/maintenance/<maintenance_id>", access="admin")
def end_maintenance(
    alerts: AlertManager,
    cluster: Cluster,
    clock: Clock,
    status: DaemonStatus,
    caller: Caller,
    maintenance_id: str,
    query: EndQuery,
) -> MaintenanceResult:
    """Ends or cancels maintenance. Its nodes' alerts that are still firing are then sent."""
    silence = next((one for one in alerts.silences() if one.maintenance and one.id == maintenance_id), None)
    if silence is None:
        raise NotFound("There is no such maintenance.")
    if silence.from_hub:
        _refuse_if_hub_managed(status)
    if not silence.is_over(now := clock()):
        silence = structs.replace(silence, ended_at=now, ended_by=caller.user or query.author or "admin")
    return _result(silence, cluster, now, alerts.put_silence(silence), [])


def _refuse_if_hub_managed(status: DaemonStatus) -> None:
    if status.hub:
        raise Conflict(f"This agent takes its maintenance from its hub. Pass --url {status.hub}")


def _repeats(new: Silence, old: Silence, now: float) -> bool:
    starts_alike = new.starts_at == old.starts_at or (new.is_active(now) and old.is_active(now))
    return starts_alike and (new.node, new.reason) == (old.node, old.reason)


def _result(silence: Silence, cluster: Cluster, now: float, stored: bool, warnings: list[str]) -> MaintenanceResult:
    window = silence.as_maintenance(now)
    count = sum(node_matches(node.name, window.nodes) for node in cluster.nodes())
    return MaintenanceResult(**structs.asdict(window), node_count=count, stored=stored, warnings=warnings)
