"""Follows the ranks of every job, and raises `straggler` for one that stands out for long enough.

The hub runs it for all jobs. An agent without a hub runs it as a cluster of one. It reads a report only once, and
compares a job's ranks only a few times a minute, so most evaluations repeat the last result.
"""

from collections.abc import Mapping, Sequence

from msgspec import Struct, structs

from gpuwatch.detect.base import ClusterDetector
from gpuwatch.detect.cluster.straggler.findings import is_rank_0, straggler_finding
from gpuwatch.detect.cluster.straggler.outliers import Outlier, find_outliers
from gpuwatch.detect.cluster.straggler.readings import MIN_SAMPLES, Rank, ranks_by_job
from gpuwatch.detect.ranks import IDLE_UTILIZATION, JobKey, alerts_by_job
from gpuwatch.model.cluster import ClusterNode, ClusterSnapshot
from gpuwatch.model.evaluation import Condition, Evaluation
from gpuwatch.model.finding import Alert
from gpuwatch.model.report import NodeReport

KIND = "straggler"
# These are fractions of `straggler.after`. The comments give the times for its default of 10 minutes.
_SAMPLE_EVERY_FRACTION = 1 / 75  # 8 s, so that every push counts and an agent's samples in between cost nothing
# 17 s, or every second push, while no rank of the job stands out. Reading is a sixth of a large hub's work.
_SAMPLE_UNSUSPECTED_EVERY_FRACTION = 1 / 35
_COMPARE_EVERY_FRACTION = 1 / 20  # 30 s
_MEDIAN_OVER_FRACTION = 1 / 10  # 1 minute, which covers several steps and the agents' pushing out of phase
_MAX_LAPSE_FRACTION = 1 / 8  # 75 s of looking normal, as during a checkpoint, is passed over
_CLEAR_AFTER_FRACTION = 1 / 8  # 75 s, so that it resolves while an alert about the same cause still inhibits it


class _SuspectRank(Struct):
    seen_at: float
    seconds: float = 0  # for which it has stood out


class _JobRanks(Struct):
    compared_at: float
    after: float = 0
    ranks: dict[str, list[Rank]] = {}  # by node
    suspects: dict[str, _SuspectRank] = {}  # by node and GPU
    condition: Condition | None = None
    has_enough_samples: bool = False


class _LastRead(Struct):
    """The report that was last read from a node."""

    time: float
    due_at: float
    jobs: list[JobKey]


class _State(Struct):
    now: float = 0  # counts only the time that was observed
    jobs: dict[JobKey, _JobRanks] = {}
    read: dict[str, _LastRead] = {}


class Straggler(ClusterDetector[_State]):
    name = KIND
    kinds = (KIND,)
    state_type = _State

    def observe(self, cluster: ClusterSnapshot) -> Evaluation:
        state, evaluation = self.state, Evaluation()
        state.now += cluster.moment.observed
        for node in cluster.nodes:
            last = state.read.get(node.name)
            if node.report and (last is None or (node.report.time != last.time and state.now >= last.due_at)):
                self._read(node.report, last)
        firing = {key: alerts[-1] for key, alerts in alerts_by_job(cluster.firing, KIND).items()}
        due = [
            key for key, job in state.jobs.items() if state.now - job.compared_at >= _COMPARE_EVERY_FRACTION * job.after
        ]
        nodes = {node.name: node for node in cluster.nodes} if due or firing else {}
        for key in due:
            self._compare(key, firing.get(key), nodes, cluster.moment.now)
        evaluation.conditions += [job.condition for job in state.jobs.values() if job.condition]
        for key, alert in firing.items():
            if not self._can_judge(alert, state.jobs.get(key), nodes, cluster):
                evaluation.unknown |= {(KIND, uuid) for uuid in alert.gpu_uuids}
        return evaluation

    def _read(self, report: NodeReport, last: _LastRead | None) -> None:
        state, keys, waits = self.state, [], [_SAMPLE_UNSUSPECTED_EVERY_FRACTION * self.settings.straggler.after]
        for key, ranks in ranks_by_job(report, state.now):
            job = state.jobs.get(key) or state.jobs.setdefault(key, _JobRanks(state.now))
            job.after = float(self.settings.for_job(ranks[0].process.job).straggler.after)
            earlier = {(rank.process.pid, rank.gpu.uuid): rank for rank in job.ranks.get(report.node, ())}
            for rank in ranks:
                if before := earlier.get((rank.process.pid, rank.gpu.uuid)):
                    rank.follow(before, since=state.now - _MEDIAN_OVER_FRACTION * job.after)
            job.ranks[report.node] = ranks
            keys.append(key)
            is_unsuspected = job.has_enough_samples and not job.suspects and not job.condition
            waits.append(job.after * (_SAMPLE_UNSUSPECTED_EVERY_FRACTION if is_unsuspected else _SAMPLE_EVERY_FRACTION))
        for key in set(last.jobs if last else ()).difference(keys) & state.jobs.keys():
            state.jobs[key].ranks.pop(report.node, None)
        state.read[report.node] = _LastRead(report.time, state.now + min(waits), keys)

    def _compare(self, key: JobKey, alert: Alert | None, nodes: Mapping[str, ClusterNode], now: float) -> None:
        state, job, silence = self.state, self.state.jobs[key], self.settings.hub.node_down_after
        job.ranks = {n: ranks for n, ranks in job.ranks.items() if n in nodes and nodes[n].is_fresh(now, silence)}
        if not job.ranks:
            del state.jobs[key]
            return
        ranks = [rank for part in job.ranks.values() for rank in part if len(rank.samples) >= MIN_SAMPLES]
        job.has_enough_samples = len(ranks) == sum(map(len, job.ranks.values()))
        settings = self.settings.for_job(ranks[0].process.job).straggler if len(ranks) > 1 else None
        outliers = find_outliers(ranks, settings) if settings else []
        seconds, job.compared_at = state.now - job.compared_at, state.now
        for name in map(_name, outliers):
            if suspect := job.suspects.get(name):
                suspect.seconds, suspect.seen_at = suspect.seconds + seconds, state.now
            else:
                job.suspects[name] = _SuspectRank(state.now)
        job.suspects = {
            n: one for n, one in job.suspects.items() if state.now - one.seen_at <= _MAX_LAPSE_FRACTION * job.after
        }
        job.condition = _condition(job, _culprits(job, outliers, alert), ranks, alert, nodes)

    def _can_judge(
        self, alert: Alert, job: _JobRanks | None, nodes: Mapping[str, ClusterNode], cluster: ClusterSnapshot
    ) -> bool:
        """Whether the lack of a condition means that the rank has caught up or ended."""
        node, silence = nodes.get(alert.node), self.settings.hub.node_down_after
        needed = nodes.keys() & (alert.nodes if job else [alert.node])  # a job that has ended needs no peers
        if not node or not node.report or not all(nodes[name].is_fresh(cluster.moment.now, silence) for name in needed):
            return False
        if _is_trimmed_away(alert, job, [report for name in needed if (report := nodes[name].report)]):
            return False
        is_unread = any(gpu.uuid in alert.gpu_uuids and gpu.allocations is None for gpu in node.report.gpus)
        return not is_unread and not node.report.blindness and (job is None or job.has_enough_samples)


def _is_trimmed_away(alert: Alert, job: _JobRanks | None, reports: Sequence[NodeReport]) -> bool:
    """Whether the rank or its peers are missing only because a report had to leave processes out."""
    for report in (report for report in reports if report.trimmed):
        if report.node == alert.node:
            # Each GPU's largest allocation stays in a trimmed report, so the end of the rank still shows.
            on_gpus = {allocation.pid for gpu in report.gpus for allocation in gpu.allocations or ()}
            if on_gpus.intersection(alert.pids) - {process.pid for process in report.processes}:
                return True
        elif job and report.node not in job.ranks:
            return True
    return False


def _name(outlier: Outlier) -> str:
    return f"{outlier.rank.node}|{outlier.rank.gpu.uuid}"


def _culprits(job: _JobRanks, outliers: Sequence[Outlier], alert: Alert | None) -> list[Outlier]:
    """A job has one alert at a time, which keeps its GPUs for as long as one of them stands out."""
    if alert:
        return [one for one in outliers if one.rank.node == alert.node and one.rank.gpu.uuid in alert.gpu_uuids]
    seconds = {_name(one): job.suspects[_name(one)].seconds for one in outliers}
    due = [one for one in outliers if seconds[_name(one)] >= job.after]
    if not due:
        return []
    first = min(due, key=_may_be_intended)
    alike = (one for one in outliers if (one.rank.node, one.reason) == (first.rank.node, first.reason))
    return sorted((one for one in alike if seconds[_name(one)] >= job.after / 2), key=lambda one: one.rank.gpu.index)


def _may_be_intended(outlier: Outlier) -> bool:
    return outlier.reason == "idle_rank" and is_rank_0(outlier.rank)


def _condition(
    job: _JobRanks,
    culprits: Sequence[Outlier],
    ranks: Sequence[Rank],
    alert: Alert | None,
    nodes: Mapping[str, ClusterNode],
) -> Condition | None:
    if not culprits:
        return None
    first = culprits[0].rank
    stalled = {
        name
        for name in job.ranks
        for other in nodes[name].firing
        if other.kind == "stalled_job" and other.job and other.job.run == first.process.job.run
    }
    if stalled and culprits[0].reason == "idle_rank" and culprits[0].value <= IDLE_UTILIZATION:
        return None  # the job is not slow but stopped, and stalled_job names this rank
    # A stall inhibits this alert only on its own node. A stall on another node has notified the owner too.
    stall_is_notified = bool(stalled) and first.node not in stalled
    seconds = max(job.after, job.suspects[_name(culprits[0])].seconds)
    is_sent = not stall_is_notified and not all(map(_may_be_intended, culprits))
    finding = straggler_finding(culprits, ranks, seconds, is_sent)
    if alert:
        finding = structs.replace(finding, gpus=alert.gpus, gpu_uuids=alert.gpu_uuids)
    return Condition(
        finding, clear_after=_CLEAR_AFTER_FRACTION * job.after, nodes=(first.node, *job.ranks.keys() - {first.node})
    )
