"""`stalled_job` across nodes: names the rank on another node that a job's spinning ranks are waiting for.

An agent sees its own GPUs spin, and raises the alert after `health.stall_after`. Only the hub sees the rest of the job.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuwatch.detect.base import ClusterDetector, Stateless
from gpuwatch.detect.ranks import BLOCKED_STATES, HALTED_STATES, IDLE_UTILIZATION, rank_gpus, rank_name, stall_fix
from gpuwatch.model.cluster import ClusterNode, ClusterSnapshot
from gpuwatch.model.evaluation import Condition, Evaluation
from gpuwatch.model.finding import Alert, Finding
from gpuwatch.model.gpu import Gpu
from gpuwatch.model.report import ProcessReport
from gpuwatch.text import counted, listed

# A job is identified by its user too, because two users' jobs can name the same MASTER_ADDR and port.
_JobKey = tuple[str | None, str]


class _Rank(NamedTuple):
    node: str
    process: ProcessReport
    gpu: Gpu

    @property
    def is_halted(self) -> bool:
        return self.process.state in HALTED_STATES

    @property
    def is_idle(self) -> bool:
        """The process's own utilization is smoothed, so a pause between two kernels does not pass for idleness."""
        own = next((a.sm_utilization for a in self.gpu.allocations or () if a.pid == self.process.pid), None)
        return self.gpu.utilization is not None and max(self.gpu.utilization, own or 0) <= IDLE_UTILIZATION

    @property
    def is_numbered(self) -> bool:
        return self.process.rank is not None or self.process.local_rank is not None

    def describe(self) -> str:
        process = self.process
        how = BLOCKED_STATES.get(process.state or "", f"leaves GPU {self.gpu.index} idle")
        return f"{rank_name(process.pid, process.rank, process.local_rank)} on {self.node}, which {how}"


class StalledAcrossNodes(ClusterDetector[Stateless]):
    name = "stalled_job"
    kinds = ("stalled_job",)
    state_type = Stateless

    def observe(self, cluster: ClusterSnapshot) -> Evaluation:
        evaluation, now, after = Evaluation(), cluster.moment.now, self.settings.hub.node_down_after
        silent = {node.name for node in cluster.nodes if not node.is_fresh(now, after)}
        evaluation.unknown |= {(self.name, node) for node in silent}
        stalls: dict[_JobKey, list[Alert]] = defaultdict(list)
        for alert in (alert for node in cluster.nodes for alert in node.firing):
            if alert.kind == "stalled_job" and alert.job:
                stalls[next(iter(alert.users), None), alert.job.run].append(alert)
        if not stalls:
            return evaluation
        ranks: dict[_JobKey, list[_Rank]] = defaultdict(list)
        for node in cluster.nodes:
            if node.name not in silent:
                for key, rank in _ranks_on(node, stalls):
                    ranks[key].append(rank)
        for key, alerts in stalls.items():
            current = [alert for alert in alerts if alert.node not in silent]
            if not current:
                evaluation.unknown |= {(self.name, rank.node) for rank in ranks[key]}
            elif culprits := _culprits(ranks[key], current):
                nodes = dict.fromkeys([culprits[0].node, *sorted(rank.node for rank in ranks[key])])
                evaluation.conditions.append(Condition(_finding(culprits, ranks[key], current), nodes=tuple(nodes)))
        return evaluation


def _ranks_on(node: ClusterNode, wanted: dict[_JobKey, list[Alert]]) -> Iterator[tuple[_JobKey, _Rank]]:
    if node.report is None:
        return
    jobs: dict[_JobKey, dict[int, ProcessReport]] = defaultdict(dict)
    for process in node.report.processes:
        if (key := (process.user, process.job.run)) in wanted:
            jobs[key][process.pid] = process
    for key, processes in jobs.items():
        for pid, gpu in rank_gpus(node.report.gpus, processes).items():
            yield key, _Rank(node.name, processes[pid], gpu)


def _culprits(ranks: Sequence[_Rank], stalls: Sequence[Alert]) -> list[_Rank]:
    """The ranks that hold the job up, the likeliest first. It is empty unless ranks on another node wait for them."""
    numbered_nodes = {rank.node for rank in ranks if rank.is_numbered}
    if len(numbered_nodes) > 1:
        # The job's other processes, such as a model server beside the training, are in no collective.
        ranks = [rank for rank in ranks if rank.is_numbered]
    culprits = [rank for rank in ranks if rank.is_halted]
    if not culprits:
        culprits = [rank for rank in ranks if rank.is_idle]
        if len(culprits) > len(ranks) / 2:
            return []  # most of the job is idle, so idleness does not single out a rank
    stalled_nodes = {alert.node for alert in stalls}
    awaited = [rank for rank in culprits if stalled_nodes - {rank.node}]
    return sorted(awaited, key=lambda rank: (rank.process.rank or 0, rank.node, rank.gpu.index))


def _finding(culprits: Sequence[_Rank], ranks: Sequence[_Rank], stalls: Sequence[Alert]) -> Finding:
    process, gpu = culprits[0].process, culprits[0].gpu
    spinning = counted(len({(alert.node, uuid) for alert in stalls for uuid in alert.gpu_uuids}), "GPU")
    where = listed(sorted({alert.node for alert in stalls}), most=3)
    job = f"Slurm job {process.job.array_id or process.job.id}" if process.job.kind == "slurm" else process.name
    owner = f" ({process.user})" if process.user else ""
    first = min(stalls, key=lambda alert: alert.started_at)
    fix = stall_fix(process.pid, culprits[0].node)
    if process.state == "T":
        fix = f"If nobody stopped it on purpose, resume it with `kill -CONT {process.pid}` on {culprits[0].node}."
    return Finding(
        kind="stalled_job",
        severity="warning",
        confidence="high" if culprits[0].is_halted else "medium",
        gpus=(gpu.index,),
        gpu_uuids=(gpu.uuid,),
        pids=(process.pid,),
        users=(process.user,) if process.user else (),
        job=process.job,
        summary=f"{job}{owner} keeps {spinning} on {where} busy with no real work, "
        f"likely waiting for {listed((rank.describe() for rank in culprits), most=2)}.",
        evidence=(
            f"The job has {counted(len(ranks), 'rank')} on {counted(len({rank.node for rank in ranks}), 'node')}.",
            f"On {first.node}: {first.summary}",
        ),
        fix=fix,
    )
