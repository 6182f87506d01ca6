"""A node's last few minutes of snapshots, packed to save memory."""

import gzip
import io
import itertools
import zlib
from collections import deque
from collections.abc import Iterator

from msgspec import Struct, msgpack, structs

from gpuwatch.model.process import Process
from gpuwatch.model.recording import encode_lines, header_for
from gpuwatch.model.schedulers import SchedulerFacts
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.text import MIB

_KEPT_SECONDS = 300
_MIN_FRAMES = 30  # at long intervals, enough to show a trend
_MAX_BYTES = 3 * MIB
_PROCESS_BYTES = 1000  # about what a process takes in memory, with its command and variables
# Each line of a recording repeats every process's command and variables, and sampling waits while it is compressed.
# The first limit keeps that wait under a second, and the second lets the recording fit a push.
_MAX_RECORDING_BYTES, _MAX_COMPRESSED_BYTES = 16 * MIB, MIB
_NO_SCHEDULERS = SchedulerFacts()


class _Packed(Struct, array_like=True):
    snapshot: Snapshot  # without its processes and schedulers
    states: list[tuple[str | None, float | None, int | None]]  # each process's state, CPU time and host memory


class _PackedSnapshot(Struct, frozen=True):
    """Commands, environments and schedulers' answers are bulky and seldom change, so frames share them."""

    now: float
    packed: bytes  # compressed, since most of it is the same field names for each GPU
    processes: tuple[Process, ...]
    schedulers: SchedulerFacts
    size: int  # bytes before compression, including the processes that first appear in this frame


_DECODER = msgpack.Decoder(_Packed)


class RingBuffer:
    def __init__(self) -> None:
        self._frames: deque[_PackedSnapshot] = deque()
        self._bytes = 0

    def add(self, now: float, snapshot: Snapshot) -> None:
        processes = tuple(
            structs.replace(process, state=None, cpu_seconds=None, resident_bytes=None)
            for process in snapshot.processes
        )
        schedulers, newcomers = snapshot.schedulers, 0
        if self._frames:
            last = self._frames[-1]
            schedulers = last.schedulers if schedulers == last.schedulers else schedulers
            if processes == last.processes:
                processes = last.processes
            else:
                known = {process.pid: process for process in last.processes}
                processes = tuple(known[p.pid] if known.get(p.pid) == p else p for p in processes)
                newcomers = sum(process is not known.get(process.pid) for process in processes)
        bare = structs.replace(snapshot, processes=(), schedulers=_NO_SCHEDULERS)
        packed = msgpack.encode(_Packed(bare, [(p.state, p.cpu_seconds, p.resident_bytes) for p in snapshot.processes]))
        size = len(packed) + newcomers * _PROCESS_BYTES
        self._frames.append(_PackedSnapshot(now, zlib.compress(packed, level=1), processes, schedulers, size))
        self._bytes += size
        while len(self._frames) > 2 and self._is_over_limit(now):
            self._bytes -= self._frames.popleft().size

    def _is_over_limit(self, now: float) -> bool:
        too_old = now - self._frames[0].now > _KEPT_SECONDS and len(self._frames) > _MIN_FRAMES
        return too_old or self._bytes > _MAX_BYTES

    def readings(self) -> Iterator[tuple[float, Snapshot]]:
        """The snapshots with their steady-clock times, newest first and without processes."""
        return ((frame.now, _unpack(frame).snapshot) for frame in reversed(self._frames))

    def recording(self, node: str) -> bytes:
        """The buffer as a gzipped recording. It has every GPU, since a grant cannot be worked out from one card.

        It starts later if it would be too large, and is empty if not even the last snapshot fits.
        """
        sizes = itertools.accumulate(len(encode_lines([_snapshot_of(frame)])) for frame in reversed(self._frames))
        count = sum(1 for _ in itertools.takewhile(lambda size: size <= _MAX_RECORDING_BYTES, sizes))
        while count:
            out = io.BytesIO()
            with gzip.GzipFile(fileobj=out, mode="wb", compresslevel=6, mtime=0) as file:
                for number, snapshot in enumerate(map(_snapshot_of, list(self._frames)[-count:])):
                    file.write(encode_lines([snapshot] if number else [header_for(node, snapshot), snapshot]))
                    if out.tell() > _MAX_COMPRESSED_BYTES:
                        break
            if out.tell() <= _MAX_COMPRESSED_BYTES:
                return out.getvalue()
            count = number * 9 // 10  # this many fitted, less a margin since the later ones may be larger
        return b""


def _unpack(frame: _PackedSnapshot) -> _Packed:
    return _DECODER.decode(zlib.decompress(frame.packed))


def _snapshot_of(frame: _PackedSnapshot) -> Snapshot:
    packed = _unpack(frame)
    processes = tuple(
        structs.replace(process, state=state, cpu_seconds=cpu_seconds, resident_bytes=resident)
        for process, (state, cpu_seconds, resident) in zip(frame.processes, packed.states, strict=True)
    )
    return structs.replace(packed.snapshot, processes=processes, schedulers=frame.schedulers)
