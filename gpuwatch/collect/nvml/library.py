"""The only module that calls into NVML.

`ask` goes through pynvml's wrappers, and is the way to add a reading. `call` goes through its private entry point,
and is for the process lists and samples: their wrappers ask for a list's size before asking for the list, which doubles
the cost of the slowest calls in every sample. It also serves the few calls that the oldest pynvml we support lacks.
"""

import functools
import struct
from collections.abc import Hashable
from ctypes import Array, byref, c_char, c_uint
from pathlib import Path
from typing import Any

import pynvml

from gpuwatch.collect.nvml import codes

_FAULTS = {codes.GPU_IS_LOST: "lost", codes.GPU_NOT_FOUND: "lost", codes.RESET_REQUIRED: "reset_required"}
_FILE_NAME = "libnvidia-ml.so."

# The package named pynvml, up to 11.5, hides nvidia-ml-py's module and keeps the same code one level down.
binding: Any = getattr(pynvml, "nvml", pynvml)

Buffer = Array[c_char]


class GpuFault(Exception):
    """The GPU cannot be read at all. The argument is a value of `Gpu.fault`."""


class StructLayout(struct.Struct):
    """A record that is unpacked by hand. A test compares it with `c_type` in NVIDIA's header."""

    def __init__(self, c_type: str, fields: str) -> None:
        super().__init__(fields)
        self.c_type = c_type


def attempt(name: str, *arguments: object) -> tuple[int, Any]:
    """NVML's return code, and what pynvml's wrapper returned. One that pynvml lacks is a missing function."""
    if (wrapper := getattr(binding, name, None)) is None:
        return codes.FUNCTION_NOT_FOUND, None
    try:
        return codes.SUCCESS, wrapper(*arguments)
    except pynvml.NVMLError as error:
        return int(error.value), None
    except UnicodeDecodeError:  # the wrappers decode text strictly, and a bad name must not cost the other readings
        return codes.UNKNOWN, None


def ask(name: str, *arguments: object) -> Any:
    """Returns what pynvml's wrapper returns, or None if it fails."""
    return attempt(name, *arguments)[1]


@functools.cache
def function(name: str) -> Any:
    """Returns None if this driver lacks the function."""
    try:
        return binding._nvmlGetFunctionPointer(name)
    except pynvml.NVMLError:
        return None


def call(name: str, *arguments: object) -> int:
    found = function(name)
    code: int = codes.FUNCTION_NOT_FOUND if found is None else found(*arguments)
    return code


def start() -> int:
    return attempt("nvmlInit")[0]


def error_name(code: int) -> str:
    names = (name for name, value in vars(pynvml).items() if name.startswith("NVML_ERROR_") and value == code)
    return next(names, f"NVML error {code}")


def cuda_version() -> str | None:
    # Not the _v2 call, which fails in a container that has NVML but no libcuda.
    version = ask("nvmlSystemGetCudaDriverVersion")
    return None if version is None else f"{version // 1000}.{version % 1000 // 10}"


def loaded_file() -> str | None:
    """The path of the library in this process, which ends in ` (deleted)` once an upgrade has replaced it."""
    try:
        with Path("/proc/self/maps").open(errors="replace") as maps:
            return next((line[line.index("/") :].rstrip("\n") for line in maps if _FILE_NAME in line), None)
    except OSError:
        return None


def library_version() -> str | None:
    """The version comes from the file's name where possible, so it is known even when NVML will not start."""
    suffix = (loaded_file() or "").rpartition(_FILE_NAME)[2]
    if "." in suffix:
        return suffix.split()[0]
    return (ask("nvmlSystemGetNVMLVersion") or "").partition(".")[2] or None  # drops CUDA's major version


def installed_file(loaded: str | None) -> tuple[int, int] | None:
    """Identifies the library that a new process would load in place of `loaded`."""
    try:
        status = (Path(loaded or "").parent / f"{_FILE_NAME}1").stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def still_starts() -> bool:
    """Whether NVML can still be initialized. A second nvmlInit only increments a reference count."""
    return start() == codes.SUCCESS and attempt("nvmlShutdown")[0] == codes.SUCCESS


def check(code: int) -> int:
    if code in _FAULTS:
        raise GpuFault(_FAULTS[code])
    return code


class Handle:
    """A GPU or MIG instance. An unsupported call is not repeated until `forget_unsupported`."""

    def __init__(self, pointer: Any) -> None:
        self.pointer = pointer
        self._unsupported: dict[object, int] = {}

    def forget_unsupported(self) -> None:
        """What is supported changes with the MIG and ECC modes."""
        self._unsupported.clear()

    def attempt(self, name: str, *arguments: Hashable) -> tuple[int, Any]:
        key = name, arguments
        if key in self._unsupported:
            return self._unsupported[key], None
        code, value = attempt(name, self.pointer, *arguments)
        if code in codes.ABSENT:
            self._unsupported[key] = code
        return check(code), value

    def ask(self, name: str, *arguments: Hashable) -> Any:
        """Returns what pynvml's wrapper returns for this handle, or None if there is no such reading."""
        return self.attempt(name, *arguments)[1]

    def call(self, name: str, *arguments: object) -> int:
        if name in self._unsupported:
            return self._unsupported[name]
        code = call(name, self.pointer, *arguments)
        if code in codes.ABSENT:
            self._unsupported[name] = code
        return check(code)

    def number(self, name: str) -> int | None:
        value = c_uint()
        return None if self.call(name, byref(value)) else value.value
