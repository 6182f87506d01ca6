"""Keeps the GPUs closed, so that they can be reset.

A reset fails while any process has the GPU's device file open. NVML opens those files itself, and has no call that
closes one: they close when it shuts down. So a GPU is released by ending the child that has it open.
"""

import contextlib
import re
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec

from gpuwatch.collect import procfs
from gpuwatch.files import remove_file, replace_file
from gpuwatch.model.gpu import DRAIN_AND_RESET, RESET_GPU, Gpu

_DEVICE_FILE = re.compile(r"nvidia([0-9]+)")


def awaits_reset(gpu: Gpu) -> bool:
    """Whether the driver asks for a reset, and no job is left that would make one fail anyway."""
    asked = gpu.fault == "reset_required" or gpu.recovery_action in (RESET_GPU, DRAIN_AND_RESET)
    return asked and not gpu.allocations


def has_open(pid: int, gpus: Iterable[Gpu]) -> bool:
    """A GPU whose minor number is unknown may be any of those that the process has open."""
    minors = {int(match[1]) for file in procfs.open_files(pid) if (match := _DEVICE_FILE.fullmatch(file.name))}
    return bool(minors) and any(gpu.minor is None or gpu.minor in minors for gpu in gpus)


class _SavedRelease(msgspec.Struct):
    boot_id: str | None
    ends_at: float  # by the monotonic clock, which all processes of one boot share


class ReleaseTimer:
    """How long the GPUs stay released. With a `file`, that outlives a restart of the agent, though not a reboot."""

    def __init__(self, file: Path | None, boot_id: str | None) -> None:
        self._file, self._boot_id = file, boot_id
        self._ends_at = 0.0
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            saved = msgspec.json.decode(file.read_bytes(), type=_SavedRelease) if file else None
            if saved and boot_id and saved.boot_id == boot_id:
                self._ends_at = saved.ends_at

    @property
    def seconds_left(self) -> float:
        return max(self._ends_at - time.monotonic(), 0)

    def set(self, seconds: float) -> None:
        self._ends_at = time.monotonic() + seconds
        with contextlib.suppress(OSError):  # on a full disk, the release lasts only as long as this process
            if self._file and seconds:
                replace_file(self._file, msgspec.json.encode(_SavedRelease(self._boot_id, self._ends_at)))
            elif self._file:
                remove_file(self._file)  # this needs no room, so a restart never brings back a release that was ended
