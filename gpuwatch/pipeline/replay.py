"""Replays several nodes' snapshots in order of time, as if their agents pushed each one to a hub."""

import heapq
import itertools
from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import NamedTuple

from gpuwatch.config.settings import Settings
from gpuwatch.model.cluster import ClusterNode
from gpuwatch.model.gpu_sizes import gpu_sizes
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.pipeline.cluster import EVALUATION_INTERVAL_SECONDS, ClusterPipeline, ClusterStep
from gpuwatch.pipeline.node import Pipeline, Step


class _Push(NamedTuple):
    time: float  # when it would reach the hub, whose clock never steps
    step: Step
    interval: float  # the recording's sampling interval, so that a sparse recording is not taken for an outage


def replay_cluster(recordings: Mapping[str, Iterator[Snapshot]], settings: Settings) -> Iterator[Step | ClusterStep]:
    """`recordings` are by node. A node joins with its first snapshot, and falls silent after its last."""
    cluster, nodes = ClusterPipeline(settings), dict[str, ClusterNode]()
    pipelines = {name: Pipeline(name, settings, has_hub=True) for name in recordings}
    streams = [_pushes(pipelines[name], snapshots) for name, snapshots in recordings.items()]
    merged = heapq.merge(*streams, key=attrgetter("time"))
    evaluated_at = float("-inf")
    for now, simultaneous in itertools.groupby(merged, key=attrgetter("time")):
        has_changes = False
        for _, step, interval in simultaneous:
            name = step.report.node
            has_joined = name not in nodes
            nodes[name] = ClusterNode(
                name=name,
                push_interval=max(interval, settings.agent.push_interval),
                last_push_at=now,
                last_sample_at=now,
                report=step.report,
                firing=step.firing,
            )
            if has_joined:
                sizes = gpu_sizes((node.name, node.report.gpus) for node in nodes.values() if node.report)
                for pipeline in pipelines.values():
                    pipeline.cluster_gpu_sizes = sizes
            has_changes |= bool(step.changes)
            yield step
        if has_changes or now - evaluated_at >= EVALUATION_INTERVAL_SECONDS:
            evaluated_at = now
            yield cluster.step(list(nodes.values()), now, now)


def _pushes(pipeline: Pipeline, snapshots: Iterator[Snapshot]) -> Iterator[_Push]:
    """A step of the node's clock is taken out of the times, since the node went on reporting through it."""
    first = list(itertools.islice(snapshots, 2))
    interval = max(0, first[1].time - first[0].time) if len(first) == 2 else 0
    clock_error, previous = 0.0, None
    for snapshot in itertools.chain(first, snapshots):
        step = pipeline.step(snapshot)
        interval = step.report.elapsed or interval
        if previous is not None:
            clock_error += snapshot.clock_step
            if snapshot.time - clock_error < previous:  # the clock went back, and the recording does not say how far
                clock_error = snapshot.time - (previous + interval)
        previous = snapshot.time - clock_error
        yield _Push(previous, step, interval)
