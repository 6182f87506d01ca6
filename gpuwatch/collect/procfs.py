"""Reads the files of one process under /proc. Whatever cannot be read is None."""

import contextlib
import functools
import os
import re
from pathlib import Path
from typing import NamedTuple

from gpuwatch.collect.redaction import redact_command, redact_text, redact_variable
from gpuwatch.ownership.cgroups import read_cgroup
from gpuwatch.text import shortened

PROC = "/proc"
TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
MEMORY_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")

# Any user can make these files huge, and what is kept goes into every snapshot.
_MAX_COMMAND_READ_BYTES = 16 * 1024
_MAX_COMMAND_CHARS = 4096
_MAX_ARGUMENTS = 256
_MAX_VALUE_CHARS = 4096
_MAX_VARIABLES = 128
_MAX_ALL_VALUES_CHARS = 8192  # two lists of 56 MIG instances take under 5,000
_MAX_LIBRARIES = 64
_MAX_ENVIRONMENT_READ_BYTES = 2 << 20
_MAX_MAPS_READ_BYTES = 16 << 20
_CHUNK_BYTES = 1 << 16
_PAGE_BYTES = 4096  # a file of one record, such as stat, comes whole in the first read

_LIBRARY = re.compile(
    rb"/(?:lib(?:cuda|cudart|cublas|cudnn|nvrtc|nvrtc-builtins|nccl|nvinfer|torch_cuda|mxnet|tensorflow_framework"
    rb"|tensorflow_cc|onnxruntime_providers_cuda|EGL_nvidia|GLX_nvidia|jax_common)|xla_cuda_plugin|xla_extension)"
    rb"(?:-[0-9a-f]+)?\.so[\w.]*(?= \(deleted\)$|$)",
    re.MULTILINE,
)
_GPU_DEVICE = re.compile(rb"/dev/(?:nvidia|dxg)")
# Under cgroup v1 each controller has a path of its own. Slurm and the container runtimes always use the first two.
_CONTROLLERS = ("freezer", "devices", "", "name=systemd")


class Stat(NamedTuple):
    name: bytes
    state: str
    ppid: int
    cpu_seconds: float
    start_ticks: int
    layout: list[bytes]  # where its code, stack and arguments lie, which changes when it execs
    resident_bytes: int


def read_file(path: str, max_bytes: int = _PAGE_BYTES) -> bytes | None:
    """Uses a bare descriptor, which takes a third of the time that `open` does."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return None
    try:
        if max_bytes <= _PAGE_BYTES:
            return os.read(descriptor, max_bytes)
        chunks, size = [], 0
        while size < max_bytes and (chunk := os.read(descriptor, min(max_bytes - size, _CHUNK_BYTES))):
            chunks.append(chunk)
            size += len(chunk)
        return b"".join(chunks)
    except OSError:
        return None
    finally:
        os.close(descriptor)


def read_text(path: str | Path, max_bytes: int = _PAGE_BYTES) -> str:
    """Empty if the file cannot be read."""
    return _text(read_file(str(path), max_bytes) or b"")


def _text(data: bytes) -> str:
    return data.decode(errors="replace")


def read_stat(pid: int) -> Stat | None:
    head, _, tail = (read_file(f"{PROC}/{pid}/stat") or b"").rpartition(b") ")  # the name may hold anything
    fields = tail.split()
    try:
        cpu_seconds = (int(fields[11]) + int(fields[12])) / TICKS_PER_SECOND
        layout = fields[23:26] + fields[45:49]
        name, resident = head.partition(b"(")[2], int(fields[21]) * MEMORY_PAGE_BYTES
        return Stat(name, _text(fields[0]), int(fields[1]), cpu_seconds, int(fields[19]), layout, resident)
    except (IndexError, ValueError):
        return None


def status_field(pid: int | str, name: bytes) -> bytes | None:
    """The first value on that line of the status file, which a long list of groups can push far down."""
    rest = (read_file(f"{PROC}/{pid}/status", _CHUNK_BYTES) or b"").partition(b"\n" + name + b":")[2]
    return next(iter(rest.split(None, 1)), None)


def read_uid(pid: int) -> int | None:
    """Reads the real uid from `status`, since root owns the /proc folder of a process that is not dumpable."""
    uid = status_field(pid, b"Uid")
    return int(uid) if uid and uid.isdigit() else None


def read_raw_command(pid: int) -> bytes | None:
    return read_file(f"{PROC}/{pid}/cmdline", _MAX_COMMAND_READ_BYTES)


def parse_command(raw: bytes, hide_arguments: bool) -> tuple[str, ...]:
    arguments = _text(raw.rstrip(b"\0 ")).split("\0")[:_MAX_ARGUMENTS]  # a process that retitles itself pads the rest
    if hide_arguments:  # a title has its arguments in the first one
        return (shortened(redact_text(arguments[0].partition(" ")[0]), _MAX_COMMAND_CHARS),)
    # The command is shortened after redaction, since half a secret may no longer look like one.
    return tuple(shortened("\0".join(redact_command(arguments)), _MAX_COMMAND_CHARS).split("\0"))


def read_environment(pid: int, allowed: re.Pattern[bytes]) -> dict[str, str] | None:
    raw = read_file(f"{PROC}/{pid}/environ", _MAX_ENVIRONMENT_READ_BYTES)
    return None if raw is None or len(raw) == _MAX_ENVIRONMENT_READ_BYTES else parse_environment(raw, allowed)


def parse_environment(raw: bytes, allowed: re.Pattern[bytes]) -> dict[str, str] | None:
    """Returns None if a new process title has overwritten part of the environment, since the rest is incomplete."""
    entries = [entry.partition(b"=") for entry in raw.removesuffix(b"\0").split(b"\0")] if raw else []
    if not all(equals for _, equals, _ in entries):
        return None
    kept: dict[str, str] = {}
    for name, _, value in entries:
        if allowed.match(name) and len(kept) < _MAX_VARIABLES:
            redacted = redact_variable(_text(name), _text(value[:_MAX_COMMAND_READ_BYTES]))
            # Of two variables with one name, getenv returns the first.
            kept.setdefault(shortened(_text(name), 200), shortened(redacted, _MAX_VALUE_CHARS))
    room = _MAX_ALL_VALUES_CHARS
    if sum(map(len, kept.values())) > room:
        # The shortest go first and leave their share to the rest, so a long search path does not cut a list of GPUs.
        for done, key in enumerate(sorted(kept, key=lambda key: len(kept[key]))):
            kept[key] = shortened(kept[key], room // (len(kept) - done))
            room -= len(kept[key])
    return kept


def read_cgroup_paths(pid: int) -> dict[str, str]:
    """The process's path under each controller. Under cgroup v2 the controller's name is empty."""
    return _paths_by_controller(read_text(f"{PROC}/{pid}/cgroup", _MAX_COMMAND_READ_BYTES))


def _paths_by_controller(listing: str) -> dict[str, str]:
    lines = re.findall(r"^\d+:([^:\n]*):(.*)", listing, re.MULTILINE)
    return {name: path for controllers, path in lines for name in controllers.split(",")}


def read_cgroup_path(pid: int) -> str | None:
    return parse_cgroups(read_file(f"{PROC}/{pid}/cgroup", _MAX_COMMAND_READ_BYTES) or b"")


@functools.lru_cache(maxsize=64)
def parse_cgroups(raw: bytes) -> str | None:
    """The path that names a job or container, or else the first one that is not the root."""
    paths = _paths_by_controller(_text(raw))
    ranked = list(dict.fromkeys([*(paths[name] for name in _CONTROLLERS if name in paths), *paths.values()]))
    if len(ranked) > 1:
        ranked.sort(key=lambda path: (read_cgroup(path) is None, path == "/"))
    return ranked[0] if ranked else None


def read_libraries(pid: int) -> tuple[str, ...] | None:
    if not (maps := read_file(f"{PROC}/{pid}/maps", _MAX_MAPS_READ_BYTES)):
        return None
    paths = set()
    for match in _LIBRARY.finditer(maps):
        line = maps[maps.rfind(b"\n", 0, match.start()) + 1 : match.end()]
        paths.add(line[line.index(b"/") :])
    return tuple(shortened(_text(path), 512) for path in sorted(paths)[:_MAX_LIBRARIES])


def open_files(pid: int) -> list[Path]:
    """Where the process's descriptors lead. One that is closed meanwhile is left out."""
    targets = []
    with contextlib.suppress(OSError):
        for link in Path(f"{PROC}/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                targets.append(link.readlink())
    return targets


def holds_gpu_device(pid: int) -> bool:
    return any(_GPU_DEVICE.match(bytes(target)) for target in open_files(pid))


def maps_gpu_device(pid: int) -> bool | None:
    """Every process with a context has one of the driver's device files mapped."""
    maps = read_file(f"{PROC}/{pid}/maps", _MAX_MAPS_READ_BYTES)
    return bool(_GPU_DEVICE.search(maps)) if maps else None
