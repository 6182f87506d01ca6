"""Asks an agent or a hub."""

from typing import Any, TypeVar

import msgspec

from gpuwatch.cli.client import Client, Refused
from gpuwatch.cli.status.view import FreeQuery, Status
from gpuwatch.model.overview import FreeNode, Overview

Answer = TypeVar("Answer")


class Session(msgspec.Struct):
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


def get_as(client: Client, path: str, answer: type[Answer], **query: object) -> Answer:
    try:
        return msgspec.json.decode(client.get(f"/api/v1/{path}", **query), type=answer)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise Refused(f"what answers at {client.url} is not gpuwatch", 200) from None


def ask_daemon(client: Client, user: str | None, wanted: FreeQuery) -> Status:
    overview, session = get_as(client, "overview", Overview, user=user), get_as(client, "session", Session)
    pages = [get_as(client, "alerts", _Alerts, user=user, limit=1000)]
    while pages[-1].next:
        pages.append(get_as(client, "alerts", _Alerts, user=user, limit=1000, cursor=pages[-1].next))
    shown_with_node = {None, *(node.problem for node in overview.nodes)}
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
        free=get_as(client, "free-gpus", _Free, count=wanted.gpus, memory=int(wanted.memory), model=wanted.model).nodes,
    )
