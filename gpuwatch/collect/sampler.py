"""Reads the machine into snapshots."""

import functools
import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from gpuwatch.collect.background import BackgroundCall, DaemonThreadPool
from gpuwatch.collect.host import WallClock, read_boot_id, read_host_memory
from gpuwatch.collect.host_use import HostUseReader
from gpuwatch.collect.kmsg import KernelEvents, KernelLog
from gpuwatch.collect.leases import read_leases
from gpuwatch.collect.logs.watcher import LogWatcher
from gpuwatch.collect.nvml import problems
from gpuwatch.collect.nvml.release import ReleaseTimer
from gpuwatch.collect.nvml.supervisor import NvmlReading, Supervisor
from gpuwatch.collect.platform import ProblemContext
from gpuwatch.collect.processes import ProcessTable
from gpuwatch.collect.schedulers import SchedulerWatcher
from gpuwatch.collect.sysfs import NO_SYSFS_FACTS, SysfsReader
from gpuwatch.collect.visibility import RefusalWatcher, grpc_problem, namespace_check
from gpuwatch.collect.xids import XidDeduplicator
from gpuwatch.config.settings import Settings
from gpuwatch.model.host_use import HostReading
from gpuwatch.model.lease import Lease
from gpuwatch.model.process import Process
from gpuwatch.model.schedulers import SchedulerFacts
from gpuwatch.model.snapshot import DriverProblem, Snapshot, Visibility

log = logging.getLogger(__name__)
T = TypeVar("T")

_LEASE_WAIT_SECONDS = 0.5  # the lease folder may be on a file server that hangs
_CLOSE_WAIT_SECONDS = 0.4
_ONE_SHOT_INTERVAL_SECONDS = 0.5
_FAILED_READING = NvmlReading(
    problem=DriverProblem(reason="error", message="NVML could not be read; the agent's log says why.")
)


class SourceHealth(Struct, frozen=True):
    name: str  # nvml, kmsg, sysfs, procfs, schedulers, host_use, leases or logs
    ok: bool
    seconds: float  # how long reading it took in the last sample


class SamplerHealth(Struct, frozen=True, kw_only=True):
    sources: tuple[SourceHealth, ...] = ()
    nvml_restarts: int = 0
    nvml_stuck_children: int = 0  # killed, but still inside the driver
    nvml_cpu_seconds: float = 0  # the NVML children's CPU time, nearly all of it inside NVML's calls


class Sampler:
    """Any thread may call any method.

    With a `data_dir`, a GPU that is broken when the agent restarts keeps its UUID. A GPU that hangs or crashes NVML
    gets its `fault` only when a second process fails on it too. A `one_shot` sampler cannot wait for that, so it
    reports the fault at once; it also waits for a driver that starts slowly. With `follow_logs`, jobs' logs are read
    where `collect.read_logs` allows it.
    """

    def __init__(
        self, settings: Settings, data_dir: Path | None = None, *, one_shot: bool = False, follow_logs: bool = True
    ) -> None:
        self._settings = self._next_settings = settings
        self._lock = threading.Lock()
        self._closing = self._closed = False
        self._boot_id = read_boot_id()
        self._refusals = RefusalWatcher()
        self._visibility = self._refusals.visibility
        self._problem_context = ProblemContext()
        self._release = ReleaseTimer(data_dir / "release.json" if data_dir else None, self._boot_id)
        self._clock = WallClock()
        self._nvml = Supervisor(data_dir / "gpus.json" if data_dir else None, self._boot_id, one_shot)
        self._kernel_log = KernelLog(settings.collect.kernel_log)
        self._sysfs = SysfsReader(not self._visibility.pid_namespace and not self._visibility.hidepid)
        self._xids = XidDeduplicator()
        self._processes = ProcessTable(settings.collect)
        self._schedulers = SchedulerWatcher(settings)
        self._host_use = HostUseReader()
        self._follow_logs = follow_logs
        self._logs = LogWatcher(settings) if follow_logs and settings.collect.read_logs else None
        self._lease_pool = DaemonThreadPool("leases", max_threads=1)
        self._lease_call = BackgroundCall[tuple[Lease, ...]](self._lease_pool)
        self._leases: tuple[Lease, ...] = ()
        self._sources: dict[str, SourceHealth] = {}
        self._last_errors: dict[str, str] = {}
        self._health = SamplerHealth()

    def sample(self) -> Snapshot:
        """Never raises. It takes at most 2.5 times `nvml_deadline` and 4 s, unless NVML is starting or a disk hangs."""
        with self._lock:
            if (seconds_left := self._release.seconds_left) and not self._closing:
                return self._released_snapshot(seconds_left)
            snapshot = Snapshot(time=time.time(), gpus=(), processes=()) if self._closing else self._sample()
            if logs := self._logs:
                snapshot = self._read_source("logs", functools.partial(logs.attach, snapshot), snapshot)
                self._health = replace(self._health, sources=tuple(self._sources.values()))
        if self._closing:
            self.close()
        return snapshot

    def release(self, seconds: float) -> int:
        """Closes the GPUs for that long, or ends a release if it is 0. Returns how many children could not be ended."""
        with self._lock:
            self._release.set(seconds)
            if seconds:
                self._nvml.release()
            return self._nvml.children.stuck_count

    def _released_snapshot(self, seconds_left: float) -> Snapshot:
        """The kernel log is left unread, so its Xids arrive when the release ends."""
        now, clock_step = self._clock.read()
        return Snapshot(
            time=now,
            gpus=self._nvml.release(),
            processes=(),
            clock_step=clock_step,
            boot_id=self._boot_id,
            driver_problem=problems.released(seconds_left),
            hidden_by=self._visibility,
        )

    def _sample(self) -> Snapshot:
        if self._next_settings is not self._settings:
            self._apply(self._next_settings)
        read_nvml = functools.partial(self._nvml.read, self._settings.collect.nvml_deadline)
        nvml = self._read_source("nvml", read_nvml, _FAILED_READING, _is_complete)
        now, clock_step = self._clock.read()
        kernel = self._read_source("kmsg", self._read_kernel_log, KernelEvents([]), lambda _: self._kernel_log.is_open)
        read_sysfs = functools.partial(self._sysfs.read, self._settings.collect.sysfs, nvml.gpus)
        sysfs = self._read_source("sysfs", read_sysfs, NO_SYSFS_FACTS, lambda _: self._sysfs.is_current)
        gpu_pids = {allocation.pid for gpu in nvml.gpus for allocation in gpu.allocations or ()}
        processes: tuple[Process, ...] = self._read_source("procfs", lambda: self._read_processes(gpu_pids, nvml), ())
        schedulers = self._read_source("schedulers", lambda: self._schedulers.facts(processes), SchedulerFacts())
        host_readings: tuple[HostReading, ...] = self._read_source(
            "host_use",
            lambda: self._host_use.read(self._settings.collect, gpu_pids, processes, schedulers.own_cgroup),
            (),
        )
        leases: tuple[Lease, ...] = self._read_source(
            "leases", self._read_leases, (), lambda _: not self._lease_call.is_pending
        )
        self._health = SamplerHealth(
            sources=tuple(self._sources.values()),
            nvml_restarts=self._nvml.restarts,
            nvml_stuck_children=self._nvml.children.stuck_count,
            nvml_cpu_seconds=self._nvml.children.cpu_seconds,
        )
        self._visibility = self._read_visibility(nvml)
        host_memory_total, host_memory_available = read_host_memory()
        return Snapshot(
            time=now,
            gpus=self._xids.attach(sysfs.with_slots(nvml.gpus), nvml.xids, kernel.xids),
            processes=processes,
            clock_step=clock_step,
            boot_id=self._boot_id,
            driver_version=nvml.driver_version,
            cuda_version=nvml.cuda_version,
            driver_problem=self._problem_context.add_to(nvml.problem),
            denied_gpus=nvml.denied,
            host_memory_total=host_memory_total,
            host_memory_available=host_memory_available,
            host_readings=host_readings,
            hidden_by=self._visibility,
            schedulers=schedulers,
            leases=leases,
            ports=sysfs.ports,
            sxids=kernel.sxids,
            oom_kills=kernel.oom_kills,
            fabric_manager_running=sysfs.fabric_manager_running,
        )

    def _read_source(
        self, name: str, read: Callable[[], T], fallback: T, is_ok: Callable[[T], bool] = lambda _: True
    ) -> T:
        """Returns `fallback` if `read` raises, so one source's failure affects only its own part of the snapshot."""
        started = time.monotonic()
        try:
            value = read()
            ok = is_ok(value)
        except Exception as error:
            value, ok = fallback, False
            if self._last_errors.get(name) != repr(error):
                self._last_errors[name] = repr(error)
                log.exception("reading %s failed", name)
        self._sources[name] = SourceHealth(name, ok, time.monotonic() - started)
        return value

    def _read_kernel_log(self) -> KernelEvents:
        events = self._kernel_log.read()
        if self._visibility.pid_namespace:  # the kernel logs the host's pids
            xids = [xid._replace(detail=replace(xid.detail, pid=None)) for xid in events.xids]
            return events._replace(xids=xids, oom_kills=())
        return events

    def _read_processes(self, pids: set[int], nvml: NvmlReading) -> tuple[Process, ...]:
        check_pid = (
            namespace_check(pids, nvml.driver_version, nvml.reader_pid) if self._visibility.pid_namespace else None
        )
        processes = self._processes.read(pids, check_pid)
        self._refusals.observe(process for process in processes if process.pid in pids)
        return processes

    def _read_visibility(self, nvml: NvmlReading) -> Visibility:
        return replace(
            self._refusals.visibility,
            slurm_private_data=self._schedulers.slurm_source.hidden_from,
            grpc=grpc_problem(self._settings.kubernetes.kubelet_dir),
            kernel_log=None if self._kernel_log.is_open else self._settings.collect.kernel_log or None,
            gpm=nvml.gpm_refused,
        )

    def _read_leases(self) -> tuple[Lease, ...]:
        if not self._lease_call.is_pending:
            self._lease_call.start(functools.partial(read_leases, self._settings), _LEASE_WAIT_SECONDS)
        if (leases := self._lease_call.take_result()) is not None:
            self._leases = leases
        return self._leases

    def reconfigure(self, settings: Settings) -> None:
        """Takes effect with the next sample."""
        self._next_settings = settings

    def _apply(self, new: Settings) -> None:
        old, self._settings = self._settings, new
        if new.collect != old.collect:
            self._processes.reconfigure(new.collect)
        if new.collect.kernel_log != old.collect.kernel_log:
            self._kernel_log.close()
            self._kernel_log = KernelLog(new.collect.kernel_log)
        if self._logs and not new.collect.read_logs:
            self._logs.close()
            self._logs = None
            self._sources.pop("logs", None)
        elif self._logs:
            self._logs.reconfigure(new)
        elif self._follow_logs and new.collect.read_logs:
            self._logs = LogWatcher(new)
        if (new.slurm, new.kubernetes, new.containers) != (old.slurm, old.kubernetes, old.containers):
            self._schedulers.close()
            self._schedulers = SchedulerWatcher(new)

    def health(self) -> SamplerHealth:
        """Returns the health as of the last sample, without waiting."""
        return self._health

    def close(self) -> None:
        """Kills the children at once. A sample that is still in flight closes the rest when it ends."""
        self._closing = True
        self._nvml.children.interrupt()
        if self._lock.acquire(timeout=_CLOSE_WAIT_SECONDS):
            try:
                if not self._closed:
                    self._closed = True
                    self._nvml.children.close()
                    self._refusals.close()
                    for part in (self._kernel_log, self._sysfs, self._processes, self._schedulers, self._lease_pool):
                        part.close()
                    if self._logs:
                        self._logs.close()
                        self._logs = None
            finally:
                self._lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _is_complete(reading: NvmlReading) -> bool:
    return reading.problem is None and not any(gpu.fault for gpu in reading.gpus)


def sample_briefly(settings: Settings, seconds: float) -> list[Snapshot]:
    """One snapshot at once, then more until `seconds` have passed. It stops early if there are no GPUs to watch."""
    with Sampler(settings, one_shot=True, follow_logs=False) as sampler:
        snapshots = [sampler.sample()]
        end = time.monotonic() + seconds
        while snapshots[-1].gpus and (left := end - time.monotonic()) > 0:
            time.sleep(left if left < 1.5 * _ONE_SHOT_INTERVAL_SECONDS else _ONE_SHOT_INTERVAL_SECONDS)
            snapshots.append(sampler.sample())
        return snapshots
