"""Asks an agent or a hub."""

from typing import Any

import msgspec

from gpuwatch.cli.client import Client
from gpuwatch.cli.status.view import FreeFilter, Status
from gpuwatch.model.overview import FreeNode, Overview


class ServerState(msgspec.Struct):
    role: str
    mode: str
    now: float
    not_ready: str | None
    notices: list[str]


class _Alerts(msgspec.Struct):
    alerts: list[dict[str, Any]]
    next: str | None


class _Free(msgspec.Struct):
    nodes: list[FreeNode]


def ask_daemon(client: Client, user: str | None, wanted: FreeFilter) -> Status:
    overview = client.get_as("/api/v1/overview", Overview, user=user)
    session = client.get_as("/api/v1/session", ServerState)
    pages = client.get_pages("/api/v1/alerts", _Alerts, user=user)
    shown_with_node = {None, *(node.problem for node in overview.nodes)}
    free = client.get_as("/api/v1/free-gpus", _Free, count=wanted.gpus, memory=int(wanted.memory), model=wanted.model)
    return Status(
        source=session.role,
        mode=session.mode,
        now=overview.now,
        notices=[
            notice for notice in (session.not_ready, *session.notices) if notice and notice not in shown_with_node
        ],
        alerts=[alert for page in pages for alert in page.alerts],
        totals=overview.totals,
        nodes=overview.nodes,
        free=free.nodes,
    )
