"""Reduces an attributed snapshot to the report that pages, metrics and history are made from."""

import math
import shlex

from msgspec import structs

from gpuwatch import __version__
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.gpu import Allocation
from gpuwatch.model.job import Owner
from gpuwatch.model.process import Process, ProcessIdentity
from gpuwatch.model.report import NodeReport, ProcessReport
from gpuwatch.ownership.launchers import global_rank
from gpuwatch.text import program_name, shortened

# NVML samples one process at a time, so a busy one often reads zero. This averages over about that many seconds.
_SMOOTHING_SECONDS = 10
_MAX_COMMAND_LENGTH = 512
_CLOCK_TICK_SECONDS = 0.01  # the kernel counts CPU time no finer than this


class Reporter:
    def __init__(self) -> None:
        self._utilization: dict[tuple[str, ProcessIdentity], float] = {}
        self._cpu_seconds: dict[ProcessIdentity, float] = {}  # at the previous sample
        self._commands: dict[tuple[str, ...], tuple[str, str]] = {}

    def report(self, attributed: AttributedSnapshot) -> NodeReport:
        snapshot, moment = attributed.snapshot, attributed.moment
        earlier, self._utilization = self._utilization, {}
        weight = 1 if moment.after_gap else 1 - math.exp(-moment.elapsed / _SMOOTHING_SECONDS)

        def smoothed(uuid: str, allocation: Allocation) -> Allocation:
            if allocation.sm_utilization is None:
                return allocation
            process = attributed.processes.get(allocation.pid)
            key = uuid, process.identity if process else (allocation.pid, None)
            average = earlier.get(key, allocation.sm_utilization)
            self._utilization[key] = average = average + weight * (allocation.sm_utilization - average)
            return structs.replace(allocation, sm_utilization=round(average, 1))

        gpus = tuple(
            structs.replace(gpu, allocations=gpu.allocations and tuple(smoothed(gpu.uuid, a) for a in gpu.allocations))
            for gpu in snapshot.gpus
        )
        commands = {process.command for process in snapshot.processes if process.command}
        self._commands = {command: self._commands.get(command) or _describe(command) for command in commands}
        cpu_before = self._cpu_seconds
        self._cpu_seconds = {p.identity: p.cpu_seconds for p in snapshot.processes if p.cpu_seconds is not None}

        def cpu_percent(process: Process) -> int | None:
            before = cpu_before.get(process.identity)
            if before is None or process.cpu_seconds is None or not moment.observed:
                return None
            return round(100 * max(process.cpu_seconds - before, 0) / max(moment.observed, _CLOCK_TICK_SECONDS))

        processes = [attributed.processes.get(pid) or Process(pid=pid) for pid in attributed.owners]
        return NodeReport(
            node=attributed.node,
            time=snapshot.time,
            elapsed=moment.observed,
            version=__version__,
            driver_version=snapshot.driver_version,
            cuda_version=snapshot.cuda_version,
            driver_problem=snapshot.driver_problem,
            hidden_by=snapshot.hidden_by,
            host_memory_total=snapshot.host_memory_total,
            host_memory_available=snapshot.host_memory_available,
            gpus=gpus,
            processes=tuple(
                self._process_report(process, attributed.owners[process.pid], cpu_percent(process))
                for process in processes
            ),
            reservations=attributed.reservations,
            only_for=attributed.only_for,
            host_use=attributed.host_use,
            ports=snapshot.ports,
            scheduler_drain=snapshot.schedulers.drain,
            fabric_manager_running=snapshot.fabric_manager_running,
        )

    def _process_report(self, process: Process, owner: Owner, cpu_percent: int | None) -> ProcessReport:
        name, command = self._commands[process.command] if process.command else (f"pid {process.pid}", None)
        return ProcessReport(
            pid=process.pid,
            name=name,
            job=owner.job,
            user=owner.user,
            command=command,
            start_time=process.start_time,
            state=process.state,
            grant=owner.grant,
            system=owner.system,
            rank=global_rank(process),
            local_rank=owner.local_rank,
            cpu_percent=cpu_percent,
            resident_bytes=process.resident_bytes,
        )


def _describe(command: tuple[str, ...]) -> tuple[str, str]:
    # A retitled process has its whole title as one argument, which quotes would only clutter.
    line = command[0] if len(command) == 1 else shlex.join(command)
    return program_name(command), shortened(line, _MAX_COMMAND_LENGTH)
