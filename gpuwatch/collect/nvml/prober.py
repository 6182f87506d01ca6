"""Uses a short-lived child to retry quarantined GPUs, and to check that a new process can still start NVML."""

import math
import time

from gpuwatch.collect.nvml import problems, protocol
from gpuwatch.collect.nvml.child import Child, Children
from gpuwatch.collect.nvml.protocol import ChildMessage
from gpuwatch.collect.nvml.quarantine import Quarantine, next_probe
from gpuwatch.model.snapshot import DriverProblem

_PROBE_WAIT_SECONDS = 1  # a healthy probe ends well within this; later samples collect a slower one's result


class Prober:
    def __init__(self, children: Children, quarantine: Quarantine) -> None:
        self._children = children
        self._quarantine = quarantine
        self._probe: Child | None = None
        self._driver_due = math.inf
        self._driver_changed = False
        self.problem: DriverProblem | None = None  # why a new process fails, though the reader may not

    def suspect_driver(self) -> None:
        if not self._driver_changed:
            self._driver_changed, self._driver_due = True, 0

    def look_for_missing_gpus(self) -> None:
        """NVML counts the GPUs when it starts, so only a new process sees one come back."""
        self._driver_due = min(self._driver_due, next_probe())

    def reset(self) -> None:
        self.problem, self._driver_changed, self._driver_due = None, False, math.inf

    def stop(self) -> None:
        self.reset()
        if probe := self._probe:
            self._probe = None
            self._children.stop(probe)

    def step(self, deadline: float, until: float, count: int, driver_version: str | None) -> bool:
        """Returns whether the reader, which knows of `count` GPUs, must be restarted to see a recovery or change."""
        just_started = self._probe is None and self._start()
        wait_until = min(until, time.monotonic() + _PROBE_WAIT_SECONDS) if just_started else 0
        if (probe := self._probe) is None:
            return False
        outcomes = [
            self._handle(probe, message, count, driver_version) for message in probe.messages(deadline, wait_until)
        ]
        if not probe.busy:
            self._probe = None
            self._children.stop(probe)
        return any(outcomes)

    def _start(self) -> bool:
        due = [index for index in self._quarantine.due() if not self._children.is_stuck_on(index)]
        if self._children.is_stuck_on(None) or not (due or self._driver_due <= time.monotonic()):
            return False
        try:
            self._probe = self._children.spawn()
        except OSError:
            self._postpone()
            return False
        self._probe.request(only=due)
        return True

    def _handle(self, probe: Child, message: ChildMessage, count: int, driver_version: str | None) -> bool:
        match message:
            case (protocol.COUNTED, counted):
                outdated = counted != count or self._driver_changed or self.problem is not None
                self.reset()
                return bool(outdated)
            case (protocol.READ | protocol.DENIED, index, *_):
                self._quarantine.release(index)
                return True
            case (protocol.FAULT, index, fault):
                self._quarantine.failed(index, fault)
            case (protocol.BROKE, how) if isinstance(probe.target, int):
                self._quarantine.failed(probe.target, how)
            case (protocol.BROKE, _):  # a bad GPU can make NVML hang or crash as it starts
                for index in self._quarantine.due():
                    self._quarantine.confirm(index)
                self._postpone()
            case (protocol.FAILED, code, explanation, library):
                self.problem = problems.start_failure(code, explanation, library, driver_version)
                self._postpone()
        return False

    def _postpone(self) -> None:
        self._quarantine.postpone()
        self._driver_due = next_probe()
