"""Replays several nodes' snapshots in order of time, as if their agents pushed each one to a hub."""

import heapq
import itertools
from collections.abc import Iterator, Mapping

from gpuwatch.config.settings import Settings
from gpuwatch.model.cluster import ClusterNode
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.pipeline.cluster import EVALUATION_INTERVAL_SECONDS, ClusterPipeline, ClusterStep
from gpuwatch.pipeline.node import Pipeline, Step


def replay_cluster(recordings: Mapping[str, Iterator[Snapshot]], settings: Settings) -> Iterator[Step | ClusterStep]:
    """`recordings` are by node. A node joins with its first snapshot, and falls silent after its last."""
    cluster, nodes = ClusterPipeline(settings), dict[str, ClusterNode]()
    streams = [_steps(name, snapshots, settings) for name, snapshots in recordings.items()]
    merged = heapq.merge(*streams, key=_time_of)
    now = evaluated_at = float("-inf")
    for time, simultaneous in itertools.groupby(merged, key=_time_of):
        now, has_changes = max(now, time), False  # a recording's clock may step back, and `now` must not
        for step, interval in simultaneous:
            name = step.report.node
            nodes[name] = ClusterNode(
                name=name,
                push_interval=max(interval, settings.agent.push_interval),
                last_push_at=now,
                last_sample_at=now,
                report=step.report,
                firing=step.firing,
            )
            has_changes |= bool(step.changes)
            yield step
        if has_changes or now - evaluated_at >= EVALUATION_INTERVAL_SECONDS:
            evaluated_at = now
            yield cluster.step(list(nodes.values()), now, now)


def _steps(node: str, snapshots: Iterator[Snapshot], settings: Settings) -> Iterator[tuple[Step, float]]:
    """Each step with the recording's sampling interval, so that a sparse recording is not taken for an outage."""
    first = list(itertools.islice(snapshots, 2))
    interval = first[1].time - first[0].time if len(first) == 2 else 0
    for step in map(Pipeline(node, settings).step, itertools.chain(first, snapshots)):
        interval = step.report.elapsed or interval
        yield step, interval


def _time_of(item: tuple[Step, float]) -> float:
    return item[0].report.time
