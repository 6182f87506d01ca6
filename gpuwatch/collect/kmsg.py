"""Reads the GPUs' Xids, the NVSwitches' SXids and the OOM killer's victims from the kernel's log.

NVML gives only an Xid's code, and not every Xid. The log adds the process and the driver's message.
"""

import contextlib
import itertools
import os
import re
from typing import NamedTuple

from gpuwatch.knowledge import xids
from gpuwatch.model.exits import OomKill
from gpuwatch.model.gpu import XidDetail
from gpuwatch.model.network import Sxid
from gpuwatch.text import shortened

PciAddress = tuple[int, ...]  # domain, bus, device

_XID_FALLEN_OFF_BUS = 79
_ADDRESS = r"([0-9a-fA-F]{1,8}):([0-9a-fA-F]{2}):([0-9a-fA-F]{2})"
_RECORD = re.compile(
    r"(\d{1,9}),\d+,(\d{1,20}),[^;]*;((?:(?:NVRM|nvidia-nvswitch\d*): |(?:Memory cgroup o|O)ut of memory).*)"
)
_XID = re.compile(
    rf"NVRM: Xid \((?:PCI:)?{_ADDRESS}[^)]*\): (\d{{1,4}})(?:, |$)"
    r"(?:pid=(?:(?P<pid>\d{1,9})|'?<unknown>'?),? ?(?:name=(?P<name>[^,]*),? ?)?)?(?P<message>.*)"
)
_FALLEN = re.compile(rf"NVRM: (?:The NVIDIA )?GPU (?:at )?(?:PCI:)?{_ADDRESS}.*fallen off the bus")
# The driver follows each SXid with lines that start "Severity" and "Data", which hold only its registers.
_SXID = re.compile(r"nvidia-nvswitch\d*: SXid \(PCI:([0-9a-fA-F:.]{7,16})\): (\d{1,6}), (?!Severity |Data \{)(.*)")
# Older kernels write "Kill process".
_OOM_KILL = re.compile(r"(?:(Memory cgroup out)|Out) of memory[^:]*: Kill(?:ed)? process (\d{1,9}) ")
_MAX_MESSAGE_CHARS = 300
_MAX_SXIDS_PER_SAMPLE = 64
_MIN_USER_SPACE_PRIORITY = 8  # the kernel's own records have facility 0, and so a priority of 0 to 7
_SAME_EVENT_WITHIN_MICROSECONDS = 1_000_000  # the driver writes several lines with one GPU and code for some events
_MAX_READS_PER_SAMPLE = 4096  # so that a flooded log cannot delay a sample
_MAX_READS_OF_THE_PAST = 500_000  # each read gives one record, and a buffer of 32 MiB holds about this many
_MAX_RECORD_BYTES = 8192
_MAX_BYTES_AT_ONCE = 64 << 20  # twice that buffer, for when the path names an endless file
_DRIVER_LOADED = "NVRM: loading NVIDIA"


class KernelXid(NamedTuple):
    address: PciAddress
    detail: XidDetail


class KernelEvents(NamedTuple):
    xids: list[KernelXid]
    sxids: tuple[Sxid, ...] = ()
    oom_kills: tuple[OomKill, ...] = ()


class LoggedEvents(NamedTuple):
    uptime: float  # seconds since the boot, when they were logged
    events: KernelEvents


def pci_address(bus_id: str | None) -> PciAddress | None:
    """NVML writes the domain with eight digits and the kernel with four, so addresses are compared as numbers."""
    match = re.match(_ADDRESS, bus_id or "")
    return _address(match) if match else None


def _address(match: re.Match[str]) -> PciAddress:
    return tuple(int(part, 16) for part in match.groups()[:3])


def parse_message(text: str) -> KernelXid | None:
    if match := _XID.match(text):
        detail = XidDetail(
            code=int(match[4]),
            pid=int(match["pid"] or 0) or None,
            process_name=None if match["name"] == "<unknown>" else match["name"] or None,
            message=shortened(match["message"].strip(), _MAX_MESSAGE_CHARS) or None,
        )
        return KernelXid(_address(match), detail)
    if match := _FALLEN.match(text):
        return KernelXid(_address(match), XidDetail(code=_XID_FALLEN_OFF_BUS, message="GPU has fallen off the bus."))
    return None


def parse_sxid(text: str) -> Sxid | None:
    if not (match := _SXID.match(text)):
        return None
    message = shortened(match[3].strip(), _MAX_MESSAGE_CHARS)
    return Sxid(switch=match[1], code=int(match[2]), fatal=message.startswith("Fatal"), message=message)


class KernelLog:
    """Reads what is logged from now on. Most systems let only root open it."""

    def __init__(self, path: str) -> None:
        self._descriptor: int | None = None
        self._last_events: dict[tuple[PciAddress, int], tuple[int, xids.Xid]] = {}
        with contextlib.suppress(OSError, ValueError):
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            os.lseek(self._descriptor, 0, os.SEEK_END)  # opening replays the whole buffer

    @classmethod
    def read_past(cls, path: str) -> list[LoggedEvents]:
        """What the log still holds from since the driver was last loaded, oldest first. Empty if it cannot be read."""
        with contextlib.closing(cls(path)) as log:
            with contextlib.suppress(OSError):
                if log._descriptor is not None:
                    os.lseek(log._descriptor, 0, os.SEEK_SET)
            lines = log._read_lines(_MAX_READS_OF_THE_PAST)
            loads = [position for position, (_, text) in enumerate(lines) if text.startswith(_DRIVER_LOADED)]
            by_second = itertools.groupby(lines[loads[-1] if loads else 0 :], lambda line: line[0] // 1_000_000)
            return [LoggedEvents(second, log._events_in(list(group))) for second, group in by_second]

    @property
    def is_open(self) -> bool:
        return self._descriptor is not None

    def read(self) -> KernelEvents:
        """Returns the events since the last call, with the lines of each joined into one."""
        return self._events_in(self._read_lines(_MAX_READS_PER_SAMPLE))

    def _read_lines(self, max_reads: int) -> list[tuple[int, str]]:
        records = (_RECORD.match(line) for line in self._drain(max_reads).decode(errors="replace").split("\n"))
        return [
            (int(record[2]), record[3]) for record in records if record and int(record[1]) < _MIN_USER_SPACE_PRIORITY
        ]

    def _events_in(self, lines: list[tuple[int, str]]) -> KernelEvents:
        sxids = sorted(filter(None, (parse_sxid(text) for _, text in lines)), key=lambda sxid: not sxid.fatal)
        kills = filter(None, (_OOM_KILL.match(text) for _, text in lines))
        oom_kills = tuple(OomKill(pid=int(kill[2]), by_cgroup=bool(kill[1])) for kill in kills)
        return KernelEvents(self._join_xids(lines), tuple(sxids[:_MAX_SXIDS_PER_SAMPLE]), oom_kills)

    def _join_xids(self, lines: list[tuple[int, str]]) -> list[KernelXid]:
        events: list[KernelXid] = []
        positions: dict[tuple[PciAddress, int], int] = {}
        for stamp, text in lines:
            if not (xid := parse_message(text)):
                continue
            # Lines with one code are two events if they mean different things, such as a reset and then a reboot.
            key, meaning = (xid.address, xid.detail.code), xids.xid(xid.detail.code, xid.detail.message)
            last_stamp, last_meaning = self._last_events.get(key, (0, None))
            if meaning != last_meaning or stamp - last_stamp > _SAME_EVENT_WITHIN_MICROSECONDS:
                self._last_events[key], positions[key] = (stamp, meaning), len(events)
                events.append(xid)
            elif key in positions and xid.detail.pid and not events[positions[key]].detail.pid:
                events[positions[key]] = xid  # often only the last line names the process
        return events

    def _drain(self, max_reads: int) -> bytes:
        data = bytearray()
        for _ in range(max_reads):
            if len(data) >= _MAX_BYTES_AT_ONCE:
                break
            try:
                if self._descriptor is None or not (chunk := os.read(self._descriptor, _MAX_RECORD_BYTES)):
                    break
                data += chunk
            except BrokenPipeError:  # unread records were overwritten, and the next read continues after them
                continue
            except BlockingIOError:
                break
            except OSError:
                self.close()
        return bytes(data)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
