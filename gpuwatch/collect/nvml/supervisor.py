"""Keeps readings coming whatever NVML does.

One long-lived child, the reader, reads the healthy GPUs. When it hangs or dies, the GPU that it last named is
quarantined and a new reader takes the rest. The prober then tries that GPU from children of its own.
"""

import logging
import time
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from gpuwatch.collect.nvml import problems, protocol
from gpuwatch.collect.nvml.child import Child, Children, Interrupted
from gpuwatch.collect.nvml.inventory import Inventory
from gpuwatch.collect.nvml.prober import Prober
from gpuwatch.collect.nvml.protocol import ChildMessage
from gpuwatch.collect.nvml.quarantine import Quarantine
from gpuwatch.collect.nvml.release import awaits_reset, has_open
from gpuwatch.model.gpu import Gpu
from gpuwatch.model.snapshot import DriverProblem
from gpuwatch.text import named

log = logging.getLogger(__name__)

_MAX_DEADLINES_PER_READ = 2.5  # enough for two hung GPUs to time out, and for the others to be read
_DRIVER_CHECK_INTERVAL_SECONDS = 10
# If reading events hangs or crashes a reader, they are skipped for this long. The kernel log still has the Xids.
_EVENTS_PAUSE_SECONDS = 300
_MAX_RETRY_SECONDS = 15  # between attempts to start NVML, each of which costs a new interpreter


@dataclass
class NvmlReading:
    gpus: tuple[Gpu, ...] = ()
    xids: list[tuple[str, int]] = field(default_factory=list)  # UUID and code
    problem: DriverProblem | None = None
    driver_version: str | None = None
    cuda_version: str | None = None
    reader_pid: int | None = None
    denied: tuple[int, ...] = ()
    gpm_refused: bool = False


class Supervisor:
    """Only `children.interrupt` may be called while another thread is in `read`."""

    def __init__(self, inventory_file: Path | None, boot_id: str | None, one_shot: bool = False) -> None:
        self._one_shot = one_shot
        self.children = Children()
        self._inventory = Inventory(inventory_file, boot_id)
        self._quarantine = Quarantine(second_chance=not one_shot)
        self._prober = Prober(self.children, self._quarantine)
        self._reader: Child | None = None
        self.restarts = 0
        self._next_is_restart = False  # it is not, for the first reader and after one that was closed on purpose
        self._reader_is_outdated = False
        self._versions: tuple[str | None, str | None] = None, None
        self._problem: DriverProblem | None = None  # why there is no reader
        self._retry_at, self._retry_after = 0.0, 1.0
        self._driver_check_due = time.monotonic() + _DRIVER_CHECK_INTERVAL_SECONDS
        self._events_resume_at = 0.0
        self._asked_kernel_module = False
        self._gpm_refused = False
        self._closed_for: list[int] = []  # the GPUs for whose reset the latest reader was stopped
        # What the current read has gathered.
        self._read: dict[int, Gpu] = {}
        self._denied: set[int] = set()
        self._xids: list[tuple[str, int]] = []

    def read(self, deadline: float) -> NvmlReading:
        """`deadline` is how long one GPU may take. This returns within a small multiple of it."""
        until = time.monotonic() + deadline * _MAX_DEADLINES_PER_READ
        self._read, self._denied, self._xids, self._gpm_refused = {}, set(), [], False
        for target in self.children.reap():
            if isinstance(target, int):  # a child that survives SIGKILL confirms the GPU's fault
                self._quarantine.confirm(target)
        try:
            self._read_healthy(deadline, until)
            while self._one_shot and self._reader and not self._reader.started:
                # No later read will show that a slow start has succeeded, so this one waits for the start's deadline.
                until = time.monotonic() + deadline * _MAX_DEADLINES_PER_READ
                self._read_healthy(deadline, until)
            if self._problem is None:
                self._reader_is_outdated |= self._prober.step(deadline, until, self._inventory.count, self._versions[0])
            if self._reader_is_outdated and time.monotonic() < until:
                self._drop_reader()
                self._read_healthy(deadline, until)
        except Interrupted:
            return NvmlReading()
        reading = self._outcome()
        self._close_for_reset([gpu for gpu in reading.gpus if awaits_reset(gpu)])
        return reading

    def release(self) -> tuple[Gpu, ...]:
        """Ends every child, until the next `read`. Returns the GPUs' names, with no readings."""
        self._close_reader()
        self._prober.stop()
        self._quarantine.hasten()  # the GPU may be reset meanwhile
        self._retry_at = 0
        self.children.reap()
        return self._inventory.assemble({}, {}, ())

    def _close_for_reset(self, gpus: list[Gpu]) -> None:
        """The next reader skips a quarantined GPU. If NVML opens it even so, each sample has a reader of its own."""
        if not (gpus and self._reader and not self._reader.busy and has_open(self._reader.pid, gpus)):
            self._closed_for = []
            return
        self._close_reader()
        if (indices := [gpu.index for gpu in gpus]) != self._closed_for:
            self._closed_for = indices
            log.info("NVML is closed between samples, so that %s can be reset", named("GPU", indices))

    def _close_reader(self) -> None:
        if self._reader:
            self._next_is_restart = False
        self._drop_reader()

    def _outcome(self) -> NvmlReading:
        problem = self._problem or self._prober.problem
        if self._reader and not self._reader.started:
            problem = problem or problems.HANG
        gpus: tuple[Gpu, ...] = ()
        if self._problem in (None, problems.HANG, problems.SPAWN_HANG, problems.NO_GPUS):
            gpus = self._inventory.assemble(self._read, self._quarantine.faults(), self._denied)
        if len(gpus) > self._inventory.count:
            self._prober.look_for_missing_gpus()
        if self._denied and not gpus:
            problem = problems.NO_PERMISSION
        reader_pid = self._reader.pid if self._reader else None
        denied = tuple(sorted(self._denied))
        return NvmlReading(gpus, self._xids, problem, *self._versions, reader_pid, denied, self._gpm_refused)

    def _read_healthy(self, deadline: float, until: float) -> None:
        while time.monotonic() < until and (reader := self._reader or self._start_reader()):
            is_unfinished = reader.busy  # from a read that ran out of time
            if not is_unfinished:
                self._request_readings(reader)
            for message in reader.messages(deadline, until):
                self._handle(reader, message)
            if self._reader is reader and not is_unfinished and not self._needs_kernel_module():
                return

    def _needs_kernel_module(self) -> bool:
        """Whether a GPU failed before NVML gave its UUID. The module is asked only once, since that can hang too."""
        return not self._asked_kernel_module and not all(map(self._inventory.has_name, self._quarantine.indices()))

    def _request_readings(self, reader: Child) -> None:
        now = time.monotonic()
        check_driver = now >= self._driver_check_due and not self._quarantine.indices()  # a probe checks it too
        if check_driver:
            self._driver_check_due = now + _DRIVER_CHECK_INTERVAL_SECONDS
        describe = self._needs_kernel_module()
        self._asked_kernel_module |= describe
        reader.request(
            skip=[*self._quarantine.indices(), *self._read],
            events=now >= self._events_resume_at and not self.children.is_stuck_on(protocol.EVENTS),
            describe=describe,
            check_driver=check_driver,
        )

    def _start_reader(self) -> Child | None:
        if self.children.is_stuck_on(None):  # a child is stuck in the driver itself, and so would the next one be
            self._problem = problems.HANG
        elif time.monotonic() >= self._retry_at:
            try:
                self._reader = self.children.spawn()
            except TimeoutError:
                self._problem = problems.SPAWN_HANG  # a back-off would forget which GPUs have failed
                return None
            except OSError as error:
                self._back_off(DriverProblem(reason="error", message=f"No process could start to read NVML: {error}."))
                return None
            self.restarts += self._next_is_restart
            self._next_is_restart = True
            self._reader_is_outdated = False
            self._read.clear()  # the new reader may number the GPUs differently
        return self._reader

    def _handle(self, reader: Child, message: ChildMessage) -> None:
        match message:
            case (protocol.STARTED, driver_version, cuda_version):
                self._versions = driver_version, cuda_version
            case (protocol.COUNTED, count):
                self._counted(count)
            case (protocol.XIDS, xids):
                self._xids += xids
            case (protocol.READ, index, fields):
                self._read[index] = msgspec.convert(fields, Gpu)
                self._inventory.record(self._read[index])
                self._gpm_refused |= protocol.GPM_REFUSED in fields
            case (protocol.DENIED, index):
                self._denied.add(index)
            case (protocol.FAULT, index, fault):
                self._quarantine.failed(index, fault)
            case (protocol.DESCRIBED, gpus):
                self._inventory.record_from_kernel_module(gpus)
            case (protocol.DRIVER_CHANGED,):
                self._prober.suspect_driver()
            case (protocol.DONE, _):
                self._retry_after = 1
            case (protocol.FAILED, code, explanation, library):
                self._back_off(problems.start_failure(code, explanation, library, self._versions[0]))
            case (protocol.BROKE, how):
                self._reader_broke(reader, how)

    def _counted(self, count: int) -> None:
        if count != self._inventory.count:  # an index may now mean another GPU
            self._quarantine.clear()
        self._inventory.count = count
        self._problem = None
        if not count:
            self._back_off(problems.NO_GPUS)

    def _reader_broke(self, reader: Child, how: str) -> None:
        if isinstance(reader.target, int):
            self._quarantine.failed(reader.target, how)
        elif reader.target == protocol.EVENTS:
            self._events_resume_at = time.monotonic() + _EVENTS_PAUSE_SECONDS
        elif reader.target is None and (how == "hang" or not reader.has_answered):
            # A reader that has answered and then dies with no target was killed while idle, and is simply replaced.
            self._back_off(problems.HANG if how == "hang" else problems.CRASH)
        self._drop_reader()

    def _back_off(self, problem: DriverProblem) -> None:
        """Stops the reader, and waits longer each time before starting another."""
        self._drop_reader()
        self._prober.reset()
        self._problem = problem
        self._retry_at = time.monotonic() + self._retry_after
        self._retry_after = min(2 * self._retry_after, _MAX_RETRY_SECONDS)
        if problem is not problems.HANG:
            self._quarantine.clear()
            return
        for index in list(self._quarantine.indices()):  # the GPU that hung first is the likely cause
            self._quarantine.confirm(index)

    def _drop_reader(self) -> None:
        if reader := self._reader:
            self._reader = None
            self.children.stop(reader)
