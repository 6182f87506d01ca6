"""`stalled_job` across nodes: names the rank on another node that a job's spinning ranks are waiting for.

An agent sees its own GPUs spin, and raises the alert after `health.stall_after`. Only the hub sees the rest of the job.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct

from gpuwatch.detect.base import ClusterDetector, explicit_subject
from gpuwatch.detect.commands import process_command
from gpuwatch.detect.ranks import (
    BLOCKED_STATES,
    HALTED_STATES,
    IDLE_UTILIZATION,
    JobKey,
    alerts_by_job,
    job_key,
    may_be_spinning,
    rank_gpus,
    stall_fix,
)
from gpuwatch.detect.wording import distributed_job_name, job_size_evidence, rank_name
from gpuwatch.model.cluster import ClusterNode, ClusterSnapshot
from gpuwatch.model.evaluation import Condition, Evaluation
from gpuwatch.model.finding import Alert, Finding
from gpuwatch.model.gpu import Gpu
from gpuwatch.model.report import ProcessReport
from gpuwatch.text import counted, listed

# This matches how long an agent's own stall takes to resolve, and outlasts a short burst of work by the awaited rank.
_CLEAR_AFTER_SECONDS = 60
# A rank that stands out when the stall is first reported is named at once, ahead of the agent's own notification. One
# that stands out only later must do so for this long, because nodes report out of step while a job recovers or exits.
_LATE_CULPRIT_PENDING_SECONDS = 30


class _RankState(NamedTuple):
    node: str
    process: ProcessReport
    gpu: Gpu

    @property
    def is_halted(self) -> bool:
        return self.process.state in HALTED_STATES

    @property
    def is_spinning(self) -> bool:
        return may_be_spinning(self.gpu) and not self.is_halted

    @property
    def is_idle(self) -> bool:
        return self.gpu.utilization is not None and self.gpu.utilization <= IDLE_UTILIZATION

    def describe(self) -> str:
        process = self.process
        how = BLOCKED_STATES.get(process.state or "", f"leaves GPU {self.gpu.index} idle")
        return f"{rank_name(process.pid, process.rank, process.local_rank)} on {self.node}, which {how}"


class _State(Struct):
    # When each agent's stall reached the hub, by the alert's id. None until the first evaluation.
    arrived_at: dict[str, float] | None = None


class StalledAcrossNodes(ClusterDetector[_State]):
    name = "stalled_job"
    kinds = ("stalled_job",)
    state_type = _State

    def observe(self, cluster: ClusterSnapshot) -> Evaluation:
        evaluation, now, after = Evaluation(), cluster.moment.now, self.settings.hub.node_down_after
        silent = {node.name for node in cluster.nodes if not node.is_fresh(now, after)}
        silent |= {node.name for node in cluster.nodes if node.report and node.report.is_released}
        evaluation.unknown |= {(self.name, node) for node in silent}
        stalls = alerts_by_job((alert for node in cluster.nodes for alert in node.firing), self.name)
        new = self._newly_arrived([alert for alerts in stalls.values() for alert in alerts], now)
        if not stalls:
            return evaluation
        ranks: dict[JobKey, list[_RankState]] = defaultdict(list)
        for node in cluster.nodes:
            if node.name not in silent:
                for key, rank in _ranks_on(node, stalls):
                    ranks[key].append(rank)
        undecided = set()
        trimmed = {node.name for node in cluster.nodes if node.report and node.report.trimmed}  # ranks may be missing
        for key, alerts in stalls.items():
            ongoing = _ongoing(alerts, ranks[key])
            if condition := _condition(ranks[key], ongoing, is_new=all(alert.id in new for alert in ongoing)):
                evaluation.conditions.append(condition)
            elif ongoing or any(alert.node in trimmed or (ranks[key] and alert.node in silent) for alert in alerts):
                undecided.add(key)
        # No rank stands out once the awaited one is killed, or while a waiting node has yet to report after a restart
        # of the hub. The job has not recovered then, so its alert must not resolve.
        for key, alerts in alerts_by_job(cluster.firing, self.name).items():
            if key in undecided:
                evaluation.unknown |= {(self.name, uuid) for alert in alerts for uuid in alert.gpu_uuids}
        return evaluation

    def _newly_arrived(self, stalls: Sequence[Alert], now: float) -> set[str]:
        """After an outage, an alert that is minutes old is new here. Those that the hub starts with are not."""
        known, arrival = self.state.arrived_at or {}, -math.inf if self.state.arrived_at is None else now
        self.state.arrived_at = {alert.id: known.get(alert.id, arrival) for alert in stalls}
        return {key for key, time in self.state.arrived_at.items() if now - time < _LATE_CULPRIT_PENDING_SECONDS}


def _ranks_on(node: ClusterNode, wanted: dict[JobKey, list[Alert]]) -> Iterator[tuple[JobKey, _RankState]]:
    if node.report is None:
        return
    jobs: dict[JobKey, dict[int, ProcessReport]] = defaultdict(dict)
    for process in node.report.processes:
        if (key := job_key(process.job, process.user)) in wanted:
            jobs[key][process.pid] = process
    for key, processes in jobs.items():
        for pid, gpu in rank_gpus(node.report.gpus, processes).items():
            yield key, _RankState(node.name, processes[pid], gpu)


def _ongoing(alerts: Sequence[Alert], ranks: Sequence[_RankState]) -> list[Alert]:
    """The agents' alerts whose GPU still spins. Each goes on firing for a minute after the work has resumed."""
    spinning_gpus = {(rank.node, rank.gpu.uuid) for rank in ranks if rank.is_spinning}
    return [alert for alert in alerts if any((alert.node, uuid) in spinning_gpus for uuid in alert.gpu_uuids)]


def _condition(ranks: Sequence[_RankState], stalls: Sequence[Alert], is_new: bool) -> Condition | None:
    spinning = [rank for rank in ranks if rank.is_spinning]
    culprits = _culprits(ranks, {rank.node for rank in spinning}) if stalls else []
    if not culprits:
        return None
    return Condition(
        _finding(culprits, spinning, ranks, min(stalls, key=lambda alert: alert.started_at)),
        pending_for=0 if is_new else _LATE_CULPRIT_PENDING_SECONDS,
        clear_after=_CLEAR_AFTER_SECONDS,
        nodes=tuple(dict.fromkeys([culprits[0].node, *(rank.node for rank in ranks)])),
    )


def _culprits(ranks: Sequence[_RankState], spinning_nodes: set[str]) -> list[_RankState]:
    """The ranks that hold the job up, the likeliest first. It is empty unless ranks on another node wait for them."""
    numbered_nodes = {rank.node for rank in ranks if rank.process.has_rank_number}
    if len(numbered_nodes) > 1:
        # The job's other processes, such as a model server beside the training, are in no collective.
        ranks = [rank for rank in ranks if rank.process.has_rank_number]
    culprits = [rank for rank in ranks if rank.is_halted]
    if not culprits:
        culprits = [rank for rank in ranks if rank.is_idle]
        if len(culprits) > len(ranks) / 2:
            return []  # most of the job is idle, so idleness does not single out a rank
    awaited = [rank for rank in culprits if spinning_nodes - {rank.node}]
    return sorted(awaited, key=lambda rank: (rank.process.rank or 0, rank.node, rank.gpu.index))


def _finding(
    culprits: Sequence[_RankState], spinning: Sequence[_RankState], ranks: Sequence[_RankState], first: Alert
) -> Finding:
    process, gpu = culprits[0].process, culprits[0].gpu
    where = listed(sorted({rank.node for rank in spinning}), limit=3)
    fix = stall_fix(process.pid, culprits[0].node, process.job)
    if process.state == "T":
        resume = process_command("kill -CONT PID", process.pid, process.job, culprits[0].node)
        fix = f"If nobody stopped it on purpose, resume it with {resume}."
    return Finding(
        kind="stalled_job",
        severity="warning",
        confidence="high" if culprits[0].is_halted else "medium",
        **explicit_subject([gpu], [process.pid], process.user, process.job),
        summary=f"{distributed_job_name(process)} keeps {counted(len(spinning), 'GPU')} on {where} busy with no real "
        f"work, likely waiting for {listed((rank.describe() for rank in culprits), limit=2)}.",
        evidence=(job_size_evidence([rank.node for rank in ranks]), f"On {first.node}: {first.summary}"),
        fix=fix,
    )
