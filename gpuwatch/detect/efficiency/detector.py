"""low_utilization: a job has long made little use of its GPUs."""

from collections.abc import Collection, Sequence

from msgspec import Struct, field

from gpuwatch.detect.base import Detector, subject
from gpuwatch.detect.efficiency.devices import JobDevice, devices_by_job
from gpuwatch.detect.efficiency.reasons import MAX_UNUSED_PERCENT, JobUse, explain_low_use, serving_fix
from gpuwatch.detect.efficiency.serving import is_serving
from gpuwatch.detect.efficiency.window import UtilizationWindow
from gpuwatch.detect.placement.conditions import unreadable
from gpuwatch.detect.placement.idle_holder import MAX_IDLE_CPU_FRACTION
from gpuwatch.detect.wording import job_label, sentence, shown_user
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.contexts import MAX_CONTEXT_BYTES
from gpuwatch.model.evaluation import Condition, Evaluation
from gpuwatch.model.finding import Finding
from gpuwatch.model.gpu_sizes import gpu_sizes
from gpuwatch.model.job import Job
from gpuwatch.ownership.devices import name_gpus
from gpuwatch.text import format_duration

KIND = "low_utilization"
# A job that hovers at the threshold must not fire and resolve by turns, so it resolves only this far above it.
_RESOLVE_MARGIN_PERCENT = 5
# The window's latest buckets, 5 to 10 minutes of an hour, show whether the job has just got going or gone idle.
_RECENT_BUCKETS = 2
_MAX_RECENT_THRESHOLDS = 2
_MIN_FRACTION_ON_SAME_GPU = 0.9  # the first minutes on another GPU say nothing of the job's hour
_JUDGEMENTS_PER_WINDOW = 60  # an hour's mean moves slowly, so it is judged once a minute
# A script that runs one program after another leaves its GPUs for a moment in between.
_MAX_ABSENCE_SECONDS = 60
# Other GPUs would make it another alert, so a rank that is restarted has this long to come back.
_MAX_OTHER_GPUS_SECONDS = 300
# These kinds say more exactly why a GPU does no work.
_IDLE_KINDS = ("idle_holder", "idle_allocation", "stalled_job")


class JobHistory(Struct):
    window: UtilizationWindow = field(default_factory=UtilizationWindow)
    absent_for: float = 0
    # The CPU time of its processes on the GPUs, and for how long that has been as good as still.
    cpu_seconds: float | None = None
    cpu_quiet_for: float = 0
    finding: Finding | None = None
    finding_age: float = 0
    judged_pids: tuple[int, ...] = ()  # those that it had when it was last judged
    judged_ago: float = 0


class _State(Struct):
    jobs: dict[str, JobHistory] = {}


class LowUtilization(Detector[_State]):
    name = KIND
    kinds = (KIND,)
    state_type = _State

    def observe(self, attributed: AttributedSnapshot) -> Evaluation:
        evaluation = Evaluation(unknown=unreadable(attributed, self.kinds))
        present = devices_by_job(attributed)
        idle = {
            (alert.job.id, alert.mig_uuid or uuid)
            for alert in attributed.firing
            if alert.kind in _IDLE_KINDS and alert.job
            for uuid in alert.gpu_uuids
        }
        self._forget_ended(attributed, present.keys(), {job_id for job_id, _ in idle})
        for job_id, devices in present.items():
            if idle:
                devices = [each for each in devices if idle.isdisjoint({(job_id, each.uuid), (job_id, each.gpu.uuid)})]
            if not devices:  # the time that another alert has reported is not counted against the job again
                self.state.jobs.pop(job_id, None)
                continue
            history = self.state.jobs.get(job_id) or self.state.jobs.setdefault(job_id, JobHistory())
            history.absent_for = 0
            if any(device.utilization is None for device in devices):
                evaluation.unknown |= {(KIND, device.gpu.uuid) for device in devices}
                continue
            self._follow(history, devices, attributed)
            if history.finding:
                evaluation.conditions.append(Condition(history.finding, clear_after=_MAX_ABSENCE_SECONDS))
        return evaluation

    def _forget_ended(self, attributed: AttributedSnapshot, present: Collection[str], idle: Collection[str]) -> None:
        gpus = attributed.snapshot.gpus
        unread = {gpu.uuid for gpu in gpus if gpu.allocations is None}
        reserved = {held.job.id for held in attributed.reservations}
        for job_id in self.state.jobs.keys() - present:
            history = self.state.jobs[job_id]
            may_be_there = not gpus or any(
                not unread.isdisjoint(bucket.utilization) for bucket in history.window.buckets[-1:]
            )
            if not may_be_there:
                history.absent_for += attributed.moment.elapsed
            # A storm of short processes must leave nothing behind, and so little of a window is no loss.
            has_ended = history.absent_for > _MAX_ABSENCE_SECONDS or history.window.seconds < _MAX_ABSENCE_SECONDS
            if job_id in idle or (has_ended and job_id not in reserved):
                del self.state.jobs[job_id]

    def _follow(self, history: JobHistory, devices: Sequence[JobDevice], attributed: AttributedSnapshot) -> None:
        pids = tuple(sorted({allocation.pid for device in devices for allocation in device.allocations}))
        job = attributed.owners[pids[0]].job
        settings = self.settings.for_job(job).efficiency
        length = float(settings.low_utilization_after)
        seconds = attributed.moment.observed if history.window.buckets else 0
        bucket = history.window.advance(seconds, length)
        for device in devices:
            bucket.add_device(device.uuid, device.utilization or 0, device.memory_used, seconds)
        for use in attributed.host_use:
            if use.job_id == job.id:
                bucket.add_host(use, seconds)
        _follow_cpu(history, pids, attributed)
        history.judged_ago += seconds
        history.finding_age += seconds
        if history.window.seconds < length:
            history.finding = None
        elif pids != history.judged_pids or history.judged_ago >= length / _JUDGEMENTS_PER_WINDOW:
            history.judged_pids, history.judged_ago = pids, 0
            use_of_gpus = _job_use(job, history.window, devices, settings.low_utilization_percent, attributed)
            finding = self._finding(use_of_gpus, attributed) if _is_low(use_of_gpus, history) else None
            if (
                not finding
                or not history.finding
                or finding.key == history.finding.key
                or history.finding_age >= _MAX_OTHER_GPUS_SECONDS
            ):
                history.finding, history.finding_age = finding, 0

    def _finding(self, use: JobUse, attributed: AttributedSnapshot) -> Finding:
        job, devices = use.job, use.devices
        pids = [allocation.pid for device in devices for allocation in device.allocations]
        gpus = {device.gpu.uuid: device.gpu for device in devices}
        about = subject(attributed, gpus.values(), pids)
        explanation = explain_low_use(use)
        serving = all(is_serving(attributed.processes.get(pid), attributed.owners[pid]) for pid in pids)
        held = [each for each in attributed.reservations if each.job.id == job.id]
        on_mig = all(device.instance for device in devices)
        # Sharing a card is the remedy for low utilization. A small process with no reservation keeps nobody out.
        if held:
            keeps_others_out = on_mig or not all(each.shared for each in held)
        else:
            keeps_others_out = (
                use.peak_memory is None or use.peak_memory >= self.settings.for_job(job).placement.idle_min_memory
            )
            keeps_others_out &= not all(device.is_shared for device in devices)
        details = ", ".join(filter(None, [*(shown_user(user, job) for user in about["users"]), job_label(job)]))
        who = (job.name or "a process") + (f" ({details})" if details else "")
        place = name_gpus(gpus.keys(), list(gpus.values()))
        if on_mig:
            place = f"its MIG {'instance' if len(devices) == 1 else 'instances'} of {place}"
        mean = "under 1%" if use.utilization < 1 else f"{use.utilization:.0f}%"
        cause = "it serves requests, so that may only be its traffic" if serving else explanation.clause
        duration = format_duration(use.window.seconds)
        return Finding(
            kind=KIND,
            severity="warning" if keeps_others_out and not serving else "info",
            confidence=explanation.confidence,
            **about,
            mig_uuid=devices[0].uuid if on_mig and len(devices) == 1 else None,
            summary=sentence(f"{who} has averaged {mean} utilization on {place} for {duration}: {cause}"),
            evidence=explanation.evidence,
            fix=serving_fix(use) if serving else explanation.fix,
            reason=explanation.reason,
        )


def _follow_cpu(history: JobHistory, pids: Sequence[int], attributed: AttributedSnapshot) -> None:
    cpu_seconds = sum(process.cpu_seconds or 0 for pid in pids if (process := attributed.processes.get(pid)))
    history.cpu_quiet_for += attributed.moment.observed
    allowance = max(MAX_IDLE_CPU_FRACTION * history.cpu_quiet_for, 1)
    if history.cpu_seconds is None or abs(cpu_seconds - history.cpu_seconds) > allowance:
        history.cpu_seconds, history.cpu_quiet_for = cpu_seconds, 0


def _job_use(
    job: Job, window: UtilizationWindow, devices: Sequence[JobDevice], threshold: float, attributed: AttributedSnapshot
) -> JobUse:
    reserved = {uuid for held in attributed.reservations if held.job.id == job.id for uuid in held.gpu_uuids}

    def is_stray(device: JobDevice) -> bool:
        is_bare = (window.peak_memory([device.uuid]) or 0) <= MAX_CONTEXT_BYTES
        is_unused = device.is_shared or window.utilization([device.uuid]) < MAX_UNUSED_PERCENT
        return is_bare and is_unused and device.gpu.uuid not in reserved

    # A bare context on a GPU that the job was not given is for stray_context to report.
    own = [device for device in devices if not is_stray(device)] or devices
    sizes = (*gpu_sizes([(attributed.node, attributed.snapshot.gpus)]), *attributed.cluster_gpu_sizes)
    empty_gpus = len(reserved - {device.gpu.uuid for device in devices})
    return JobUse(job, window, own, empty_gpus, threshold, sizes)


def _is_low(use: JobUse, history: JobHistory) -> bool:
    """Granted GPUs on which the job has no process do not count, since idle_allocation reports each of them."""
    if history.finding:
        return use.utilization < use.threshold + min(use.threshold, _RESOLVE_MARGIN_PERCENT)
    if use.window.longest_seen(use.uuids) < use.window.seconds * _MIN_FRACTION_ON_SAME_GPU:
        return False
    recent = use.window.utilization(use.uuids, _RECENT_BUCKETS)
    recent_seconds = sum(bucket.seconds for bucket in use.window.buckets[-_RECENT_BUCKETS:])
    has_gone_idle = recent == 0 and history.cpu_quiet_for >= recent_seconds  # so idle_holder is about to fire
    return use.utilization < use.threshold and recent < use.threshold * _MAX_RECENT_THRESHOLDS and not has_gone_idle
