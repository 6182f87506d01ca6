"""Makes a report and a list of alerts fit a push. What is left out comes from the users who have the most."""

from collections import Counter
from collections.abc import Sequence

from msgspec import msgpack, structs

from gpuwatch.model.fair_share import round_robin
from gpuwatch.model.finding import SEVERITY_RANK, Alert
from gpuwatch.model.gpu import Gpu
from gpuwatch.model.job import Reservation
from gpuwatch.model.kinds import traits_of
from gpuwatch.model.report import NodeReport
from gpuwatch.text import shortened

_MAX_SHORT_TEXT_CHARS = 400
_MAX_SHORT_PIDS = 16
_SHORTENED_NOTE = "This alert was shortened on its way to the hub. The node's own page has all of it."
# These say which card it is, and whether it is broken or in use.
_ESSENTIAL_GPU_FIELDS = (
    *("index", "uuid", "name", "fault", "compute_mode", "mig_enabled", "unified_memory"),
    *("memory_total", "memory_used", "memory_free", "utilization", "allocations"),
)


def _size(item: object) -> int:
    return len(msgpack.encode(item))


def trimmed_report(report: NodeReport, max_bytes: int) -> NodeReport:
    """Returns the report itself if it fits. The GPUs always stay, so the smallest report may exceed `max_bytes`."""
    if _size(report) <= max_bytes:
        return report
    memory: Counter[int] = Counter()
    for gpu in report.gpus:
        for allocation in gpu.allocations or ():
            memory[allocation.pid] += allocation.memory_used or 0
    processes = round_robin(sorted(report.processes, key=lambda each: -memory[each.pid]), lambda each: each.user)
    reservations = round_robin(report.reservations, lambda each: each.user)

    def with_first(count: int) -> NodeReport:
        pids, job_ids = {each.pid for each in processes[:count]}, {each.job.id for each in processes[:count]}
        unlisted = _reserved_gpus(reservations) - _reserved_gpus(reservations[:count])
        return structs.replace(
            report,
            gpus=tuple(_with_processes(gpu, pids, gpu.uuid in unlisted) for gpu in report.gpus),
            processes=tuple(process for process in report.processes if process.pid in pids),
            reservations=tuple(reservations[:count]),
            host_use=tuple(use for use in report.host_use if use.job_id in job_ids),
            awaited_jobs=report.awaited_jobs[:count],
            trimmed=True,
        )

    count = max(len(processes), len(reservations))
    while count:
        count = count * 3 // 4
        if _size(smaller := with_first(count)) <= max_bytes:
            return smaller
    bare = with_first(0)
    gpus = (Gpu(**{name: getattr(gpu, name) for name in _ESSENTIAL_GPU_FIELDS}) for gpu in bare.gpus)
    return structs.replace(bare, gpus=tuple(gpus), ports=())


def _reserved_gpus(reservations: Sequence[Reservation]) -> set[str]:
    return {uuid for held in reservations for uuid in held.gpu_uuids}


def _with_processes(gpu: Gpu, pids: set[int], lost_its_reservations: bool) -> Gpu:
    """A card that is taken must never look free, so its largest allocation stays, or else its use becomes unknown."""
    if not gpu.allocations:
        return structs.replace(gpu, allocations=None) if lost_its_reservations else gpu
    largest = max(gpu.allocations, key=lambda allocation: allocation.memory_used or 0)
    kept = tuple(allocation for allocation in gpu.allocations if allocation.pid in pids or allocation is largest)
    return structs.replace(gpu, allocations=kept, xid_details=())


def trimmed_alerts(alerts: Sequence[Alert], max_bytes: int) -> tuple[Alert, ...]:
    """Shortens the largest alerts until all fit. If that is not enough, the least important ones are left out."""
    sizes = {alert.id: _size(alert) for alert in alerts}
    excess, by_id = sum(sizes.values()) - max_bytes, {alert.id: alert for alert in alerts}
    for alert in sorted(alerts, key=lambda alert: -sizes[alert.id]):
        if excess <= 0:
            break
        short = _shortened(alert)
        if (saved := sizes[alert.id] - _size(short)) > 0:
            by_id[alert.id], excess = short, excess - saved
    if excess <= 0:
        return tuple(by_id.values())
    kept: list[Alert] = []
    for alert in _most_important_first(list(by_id.values())):
        max_bytes -= _size(alert)
        if kept and max_bytes < 0:
            break
        kept.append(alert)
    return tuple(kept)


def _most_important_first(alerts: list[Alert]) -> list[Alert]:
    """Orders by severity. Within one severity the machine's faults come first, and then the users take turns."""
    in_turns = round_robin(alerts, lambda alert: (alert.severity, alert.owner))
    return sorted(in_turns, key=lambda alert: (-SEVERITY_RANK[alert.severity], not traits_of(alert.kind).about_machine))


def _shortened(alert: Alert) -> Alert:
    """Keeps what routes, silences and mail depend on: the alert's identity, its job, and one job of each user."""
    at_risk = {each.user: each for each in reversed(alert.at_risk)}.values()
    return structs.replace(
        alert,
        summary=shortened(alert.summary, _MAX_SHORT_TEXT_CHARS),
        evidence=(_SHORTENED_NOTE,),
        pids=alert.pids[:_MAX_SHORT_PIDS],
        at_risk=tuple(structs.replace(each, pids=each.pids[:_MAX_SHORT_PIDS]) for each in at_risk),
    )
