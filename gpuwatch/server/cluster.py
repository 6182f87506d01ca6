"""What every node looks like now. A lone agent is a cluster of one."""

import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from msgspec import Raw, json, structs

from gpuwatch.model.finding import Alert
from gpuwatch.model.job import Job
from gpuwatch.model.report import NodeReport
from gpuwatch.model.summary import NodeSummary, summarize, without_readings, worst_severity


@dataclass(frozen=True)
class LiveNode:
    """A node's state. Each report replaces the whole object, so a request gets a consistent view without a lock."""

    name: str
    report: NodeReport | None  # None while the node is not reporting
    firing: Sequence[Alert] = ()
    last_seen: float | None = None
    clock_skew: float | None = None
    last_summary: NodeSummary | None = None  # shown while there is no report

    @cached_property
    def summary(self) -> NodeSummary:
        if self.report is None:
            return self.last_summary or NodeSummary(name=self.name, up=False, last_seen=None)
        summary = summarize(self.report, self.firing)
        return structs.replace(summary, last_seen=self.last_seen, clock_skew_seconds=self.clock_skew)

    @cached_property
    def compact_json(self) -> Raw:
        """The short summary for a large overview. It is cached as JSON, since that response holds every node's."""
        gpus = [structs.replace(g, tenants=(), power_watts=None, temperature_celsius=None) for g in self.summary.gpus]
        return Raw(json.encode(structs.replace(self.summary, gpus=tuple(gpus))))

    @cached_property
    def user_jobs(self) -> set[tuple[str | None, Job]]:
        """The pairs of user and job that have a process or a reservation on this node."""
        if self.report is None:
            return set()
        running = {(process.user, process.job) for process in self.report.processes}
        return running | {(reservation.user, reservation.job) for reservation in self.report.reservations}

    @cached_property
    def search_text(self) -> str:
        words = {self.name, *self.summary.alert_kinds, *(gpu.name or "" for gpu in self.summary.gpus)}
        for user, job in self.user_jobs:
            words |= {user or "", *job.search_words}
        words |= {process.name for process in self.report.processes} if self.report else set()
        return "\n".join(words).lower()


def silent_node(last: NodeSummary, firing: Sequence[Alert], up: bool) -> LiveNode:
    """A node whose readings are unknown, with what is still known from its last summary."""
    kinds = tuple(sorted({alert.kind for alert in firing}))
    summary = structs.replace(without_readings(last), up=up, severity=worst_severity(firing), alert_kinds=kinds)
    return LiveNode(last.name, None, last_summary=summary)


def natural_order(name: str) -> str:
    """A sort key that puts node-2 before node-10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(8), name) + " " + name


class Cluster:
    def __init__(self) -> None:
        self._nodes: dict[str, LiveNode] = {}
        self._order: list[str] | None = []
        self._lock = threading.Lock()

    def put(self, node: LiveNode) -> None:
        with self._lock:
            if node.name not in self._nodes:
                self._order = None
            self._nodes[node.name] = node

    def remove(self, name: str) -> None:
        with self._lock:
            self._nodes.pop(name, None)
            self._order = None

    def get(self, name: str) -> LiveNode | None:
        return self._nodes.get(name)

    def nodes(self) -> list[LiveNode]:
        with self._lock:
            if self._order is None:
                self._order = sorted(self._nodes, key=natural_order)
            return [self._nodes[name] for name in self._order]
