"""What every node looks like now. A lone agent is a cluster of one."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from msgspec import Raw, json, structs

from gpuwatch.caching import RecentResults
from gpuwatch.model.finding import Alert
from gpuwatch.model.job import Job
from gpuwatch.model.maintenance import Maintenance
from gpuwatch.model.overview import Overview
from gpuwatch.model.report import NodeReport
from gpuwatch.model.running import JobFilter, RunningJob, jobs_on, stale_jobs
from gpuwatch.model.summary import NodeSummary, summarize, without_readings, worst_severity
from gpuwatch.model.verdict import HEALTHY, node_verdict
from gpuwatch.patterns import node_matches
from gpuwatch.server.routing import Download
from gpuwatch.text import natural_order


@dataclass(frozen=True)
class LiveNode:
    """A node's state. Each report replaces the whole object, so a request gets a consistent view without a lock."""

    name: str
    report: NodeReport | None  # None while the node is not reporting
    firing: Sequence[Alert] = ()
    last_seen: float | None = None
    clock_skew: float | None = None
    last_summary: NodeSummary | None = None  # shown while there is no report
    # Cluster.put fills in these two.
    maintenance: Maintenance | None = None
    jobs_before_blindness: Sequence[RunningJob] = ()  # of a node that reports but can read no GPU

    @property
    def last_jobs(self) -> Sequence[RunningJob]:
        """The jobs that were on its GPUs when they were last read, for as long as they cannot be read."""
        return self.jobs_before_blindness or (() if self.report else self.summary.last_jobs)

    @cached_property
    def summary(self) -> NodeSummary:
        if self.report is None:
            last = self.last_summary or NodeSummary(name=self.name, up=False, last_seen=None)
            return structs.replace(last, maintenance=self.maintenance)
        summary = summarize(self.report, self.firing, self.maintenance)
        return structs.replace(summary, last_seen=self.last_seen, clock_skew_seconds=self.clock_skew)

    @cached_property
    def compact_json(self) -> Raw:
        """The short summary for a large overview. It is cached as JSON, since that response holds every node's."""
        gpus = [
            structs.replace(
                g,
                tenants=(),
                power_watts=None,
                temperature_celsius=None,
                verdict=None if g.verdict is HEALTHY else g.verdict,
            )
            for g in self.summary.gpus
        ]
        return Raw(json.encode(structs.replace(self.summary, gpus=tuple(gpus), last_jobs=())))

    @cached_property
    def user_jobs(self) -> set[tuple[str | None, Job]]:
        """The pairs of user and job that have a process or a reservation on this node, or had when it fell silent."""
        pairs = {(last.user, last.job) for last in self.last_jobs}
        if self.report:
            pairs |= {(process.user, process.job) for process in self.report.processes}
            pairs |= {(reservation.user, reservation.job) for reservation in self.report.reservations}
        return pairs

    def jobs(self, wanted: JobFilter) -> list[RunningJob]:
        if not any(wanted(*pair) for pair in self.user_jobs):
            return []
        current = jobs_on(self.report, wanted) if self.report else ()
        last = (each for each in self.last_jobs if wanted(each.user, each.job))
        return list({(each.user, each.job): each for each in (*current, *last)}.values())

    @cached_property
    def search_text(self) -> str:
        words = {self.name, *self.summary.alert_kinds, *(gpu.name or "" for gpu in self.summary.gpus)}
        for user, job in self.user_jobs:
            words |= {user or "", *job.search_words}
        words |= {process.name for process in self.report.processes} if self.report else set()
        return "\n".join(words).lower()


def silent_node(last: NodeSummary, report: NodeReport | None, firing: Sequence[Alert], up: bool) -> LiveNode:
    """A node whose readings are unknown, with what is still known from its last summary and report."""
    kinds = tuple(sorted({alert.kind for alert in firing}))
    summary = structs.replace(without_readings(last, report), up=up, severity=worst_severity(firing), alert_kinds=kinds)
    return LiveNode(last.name, None, last_summary=structs.replace(summary, verdict=node_verdict(None, firing)))


def _jobs_before_blindness(before: LiveNode, after: LiveNode) -> Sequence[RunningJob]:
    """A stuck or released driver shows no processes, which does not mean that their jobs have ended."""
    if after.report is None:
        return before.jobs_before_blindness
    if not after.report.blindness:
        return ()
    if before.report and not before.report.blindness:
        return tuple(stale_jobs(before.report, before.last_seen))
    return before.last_jobs


class Cluster:
    def __init__(self) -> None:
        self._nodes: dict[str, LiveNode] = {}
        self._order: list[str] | None = []
        self._maintenance: list[Maintenance] = []
        self._lock = threading.Lock()
        # A large cluster's overviews are cached by their filters. Maintenance and a retired node clear the cache, while
        # an agent's report shows only once the entry expires.
        self.overviews = RecentResults[Overview | Download](max_size=16)

    def put(self, node: LiveNode) -> None:
        with self._lock:
            before = self._nodes.get(node.name)
            if before is None:
                self._order = None
            elif jobs := _jobs_before_blindness(before, node):
                node = replace(node, jobs_before_blindness=jobs)
            self._nodes[node.name] = self._with_maintenance(node)

    def set_maintenance(self, windows: Sequence[Maintenance]) -> None:
        """`windows` replaces all the maintenance that is in force or planned."""
        ordered = sorted(windows, key=lambda w: (0, -w.ends_at) if w.state == "active" else (1, w.starts_at))
        with self._lock:
            if ordered != self._maintenance:
                self._maintenance = ordered
                self._nodes = {name: self._with_maintenance(node) for name, node in self._nodes.items()}
                self.overviews.clear()

    def maintenance_of(self, name: str) -> Iterator[Maintenance]:
        """A node's active windows, the last to end first, and then its planned ones, the first to start first."""
        return (window for window in self._maintenance if node_matches(name, window.nodes))

    def _with_maintenance(self, node: LiveNode) -> LiveNode:
        window = next(self.maintenance_of(node.name), None)
        return node if window == node.maintenance else replace(node, maintenance=window)

    def remove(self, name: str) -> None:
        with self._lock:
            self._nodes.pop(name, None)
            self.overviews.clear()
            self._order = None

    def is_retired(self, name: str) -> bool:
        """Call it only with a name from history, since a node that was never seen also counts as retired."""
        return name not in self._nodes

    @property
    def has_readings(self) -> bool:
        with self._lock:
            return any(node.report for node in self._nodes.values())

    def get(self, name: str) -> LiveNode | None:
        return self._nodes.get(name)

    def nodes(self) -> list[LiveNode]:
        with self._lock:
            if self._order is None:
                self._order = sorted(self._nodes, key=natural_order)
            return [self._nodes[name] for name in self._order]
