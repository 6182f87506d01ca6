"""Compiles NVIDIA's nvml.h, and compares it with what the agent, pynvml and the stand-in take NVML to be.

The tests find what to compare by themselves, given three conventions in collect/nvml. A struct that is packed by hand
names its `c_type`. A constant has the header's name, less `NVML_`. A number of our own is named as a limit or a time.
"""

import ctypes
import importlib
import importlib.metadata
import inspect
import pkgutil
import re
import struct
import subprocess

import pynvml
import pytest

import gpuwatch.collect.nvml
from gpuwatch.collect.nvml import codes
from gpuwatch.model import gpu
from tests.nvml_stub.build import HERE
from tests.support import c_types
from tests.support.c_types import Compiled, is_record, parameters, pointee, scalars, size_of, type_of

PACKAGE = gpuwatch.collect.nvml
MODULES = [importlib.import_module(f"{PACKAGE.__name__}.{one.name}") for one in pkgutil.iter_modules(PACKAGE.__path__)]
SOURCE = "\n".join(map(inspect.getsource, MODULES))
OUR_OWN_NUMBER = re.compile(r"^(MAX|MIN)_|_(SECONDS?|FACTOR|DESCRIPTOR|BYTES|TRIED)$|^(WANTED_EVENTS|UNKNOWN_XID)$")
# The names that nvml.h has for constants that the model or the stand-in calls otherwise.
EVENT_NAMES = {
    "_XID_EVENT": "nvmlEventTypeXidCriticalError",
    "_UNAVAILABLE_EVENT": "nvmlEventTypeGpuUnavailableError",
    "_RECOVERY_ACTION_EVENT": "nvmlEventTypeGpuRecoveryAction",
}
MODEL_NAMES = {
    "POWER_CAP": "nvmlClocksEventReasonSwPowerCap",
    "HARDWARE_SLOWDOWN": "nvmlClocksThrottleReasonHwSlowdown",
    "SOFTWARE_THERMAL": "nvmlClocksEventReasonSwThermalSlowdown",
    "HARDWARE_THERMAL": "nvmlClocksThrottleReasonHwThermalSlowdown",
    "POWER_BRAKE": "nvmlClocksThrottleReasonHwPowerBrakeSlowdown",
    "NO_RECOVERY": "NVML_GPU_RECOVERY_ACTION_NONE",
    "RESET_GPU": "NVML_GPU_RECOVERY_ACTION_GPU_RESET",
    "REBOOT_NODE": "NVML_GPU_RECOVERY_ACTION_NODE_REBOOT",
    "DRAIN_P2P": "NVML_GPU_RECOVERY_ACTION_DRAIN_P2P",
    "DRAIN_AND_RESET": "NVML_GPU_RECOVERY_ACTION_DRAIN_AND_RESET",
    "RECOVER_IMEX_DOMAIN": "NVML_GPU_RECOVERY_ACTION_RECOVER_IMEX_DOMAIN",
    "FABRIC_NOT_STARTED": "NVML_GPU_FABRIC_STATE_NOT_STARTED",
    "FABRIC_IN_PROGRESS": "NVML_GPU_FABRIC_STATE_IN_PROGRESS",
    "FABRIC_COMPLETED": "NVML_GPU_FABRIC_STATE_COMPLETED",
}
STAND_IN_NAMES = {
    "OK": "SUCCESS",
    "INVALID": "INVALID_ARGUMENT",
    "UNSUPPORTED": "NOT_SUPPORTED",
    "FORBIDDEN": "NO_PERMISSION",
    "TOO_SMALL": "INSUFFICIENT_SIZE",
    "NO_DRIVER": "DRIVER_NOT_LOADED",
    "WRONG_VERSION": "ARGUMENT_VERSION_MISMATCH",
    "LOST": "GPU_IS_LOST",
    "RESET": "RESET_REQUIRED",
}
NOT_NVML_IN_STAND_IN = re.compile(r"^(MAX_|INIT_HANGS|V3_RECORD)")


class Header:
    def __init__(self, folder):
        [path] = (file.locate() for file in importlib.metadata.files("nvidia-nvml-dev") if file.name == "nvml.h")
        flags = ["-DNVML_NO_UNVERSIONED_FUNC_DEFS"]  # so that the older version of each call is declared too

        def preprocessed(flag):
            return subprocess.run(["cc", "-E", flag, *flags, path], capture_output=True, text=True, check=True).stdout

        functions = set(re.findall(r"\b(nvml\w+)\s*\(", preprocessed("-P")))
        # A macro that is text, a range of bits such as 31:0, or another name for a type is no number.
        macros = re.findall(r'^#define ((?:NVML_|nvml)\w+) [^":\n]+(?<!_t)$', preprocessed("-dM"), re.MULTILINE)
        lines = [f'#include "{path}"']
        lines += [f"__typeof__({name}) *pointer_{name};" for name in functions]
        lines += [f"unsigned long long value_{name} = {name};" for name in macros]
        (folder / "header.c").write_text("\n".join(lines))
        compiled = Compiled(folder / "header.c", folder / "header.so", *flags)
        library = ctypes.CDLL(compiled.path)
        self.types = {name: type_of(entry) for name, entry in compiled.named.items() if name.startswith("nvml")}
        self.functions = {name: pointee(type_of(compiled.named[f"pointer_{name}"])) for name in functions}
        values = {name: ctypes.c_ulonglong.in_dll(library, f"value_{name}").value for name in macros}
        self._constants = {_plain(name): value for name, value in (compiled.enums | values).items()}

    def constant(self, name):
        """None if the header has no such name."""
        return self._constants.get(_plain(name), self._constants.get(_plain(f"ERROR_{name}")))


def _plain(name):
    """nvml.h has both NVML_FI_DEV_MEMORY_TEMP and nvmlEventTypeXidCriticalError."""
    return name.replace("_", "").lower().removeprefix("nvml")


@pytest.fixture(scope="module")
def header(tmp_path_factory):
    return Header(tmp_path_factory.mktemp("header"))


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    return Compiled(HERE / "nvml_stub.c", tmp_path_factory.mktemp("stand-in") / "stub.so")


def defined(accept):
    return {(one.__name__, name): value for one in MODULES for name, value in vars(one).items() if accept(value)}


def is_struct(value):
    return isinstance(value, type) and issubclass(value, ctypes.Structure | ctypes.Union) and hasattr(value, "_fields_")


def used_from_pynvml():
    """What the agent names, and all that those wrappers use in turn."""
    used, names = {}, re.findall(r"\b(?:c_nvml|nvml|NVML_)\w+", SOURCE)
    while names:
        if (name := names.pop()) not in used and hasattr(pynvml, name):
            used[name] = value = inspect.unwrap(getattr(pynvml, name))
            names += value.__code__.co_names if inspect.isfunction(value) else ()
    return used


def test_the_structs_that_the_agent_packs(header):
    packed = defined(lambda value: isinstance(value, struct.Struct) or is_struct(value))
    del packed[f"{PACKAGE.__name__}.protocol", "_LENGTH"]
    assert len(packed) >= 4
    for where, ours in packed.items():
        assert hasattr(ours, "c_type"), f"{where} must name its type in nvml.h"
        theirs = header.types[ours.c_type]
        if is_struct(ours):
            size, fields = ctypes.sizeof(ours), c_types.ctypes_scalars(ours)
        else:
            size, fields = ours.size, c_types.format_scalars(ours.format)
        assert (size, fields - scalars(theirs)) == (size_of(theirs), set()), where


def test_the_constants_that_the_agent_defines(header):
    numbers = defined(lambda value: type(value) is int)
    checked = {where: value for where, value in numbers.items() if not OUR_OWN_NUMBER.search(where[1].lstrip("_"))}
    assert (codes.__name__, "GPU_IS_LOST") in checked
    assert checked == {where: header.constant((MODEL_NAMES | EVENT_NAMES).get(where[1], where[1])) for where in checked}
    assert {name: getattr(gpu, name) for name in MODEL_NAMES} == {n: header.constant(c) for n, c in MODEL_NAMES.items()}


def test_the_functions_that_the_agent_names_exist(header):
    named = set(re.findall(r'"(nvml[A-Z]\w+)"', SOURCE)) - header.types.keys()
    assert len(named) > 30
    assert {name for name in named if name not in header.functions and not hasattr(pynvml, name)} == set()


def test_the_structs_and_constants_that_the_agent_takes_from_pynvml(header):
    used = used_from_pynvml()
    constants = {name: value for name, value in used.items() if type(value) is int and name[0] != "_"}
    structs = {name: value for name, value in used.items() if is_struct(value)}
    assert {"nvmlMemory_v2", "NVML_GPM_METRIC_SM_UTIL"} <= constants.keys() and "c_nvmlMemory_v2_t" in structs
    assert constants == {name: header.constant(name) for name in constants}
    for name, ours in structs.items():
        theirs = header.types[name.removeprefix("c_").removesuffix("_t") + "_t"]
        expected = c_types.offsets(theirs)
        shared = {field: getattr(ours, field).offset for field, *_ in ours._fields_ if field in expected}
        assert shared.items() <= expected.items(), name
        if name == "c_nvmlGpmMetricsGet_t":  # it grows with each release, so the agent leaves room
            assert size_of(theirs) <= ctypes.sizeof(PACKAGE.gpm._request())
            assert c_types.ctypes_scalars(pynvml.c_nvmlGpmMetric_t) == scalars(header.types["nvmlGpmMetric_t"])
        else:
            assert (ctypes.sizeof(ours), c_types.ctypes_scalars(ours) - scalars(theirs)) == (size_of(theirs), set()), (
                name
            )


def test_the_functions_of_the_stand_in_and_the_structs_that_they_fill(header, stand_in):
    functions = {name: entry for name, entry in stand_in.named.items() if name.startswith("nvml")}
    assert len(functions) > 50 and functions.keys() - header.functions.keys() == set()
    for name, function in functions.items():
        for ours, theirs in zip(parameters(function), parameters(header.functions[name]), strict=True):
            assert size_of(ours) == size_of(theirs), name
            ours, theirs = pointee(ours), pointee(theirs)
            if size_of(theirs) is None or ours is None:  # a number, or a handle whose contents are the library's own
                continue
            if is_record(ours):
                assert size_of(ours) in (None, size_of(theirs)) and scalars(ours) <= scalars(theirs), name
            elif not is_record(theirs):
                assert size_of(ours) == size_of(theirs), name
    # The process lists share one function, which writes as much of this record as each version has.
    assert scalars(type_of(stand_in.named["ProcessInfo"])) == scalars(header.types["nvmlProcessDetail_v1_t"])
    assert stand_in.enums["V3_RECORD"] == size_of(header.types["nvmlProcessInfo_t"])


def test_the_constants_of_the_stand_in(header, stand_in):
    source = (HERE / "nvml_stub.c").read_text()
    own = {name: value for name, value in stand_in.enums.items() if re.search(rf"enum \w* ?{{[^}}]*\b{name}\b", source)}
    checked = {name: value for name, value in own.items() if not NOT_NVML_IN_STAND_IN.match(name)}
    assert "LOST" in checked
    assert checked == {name: header.constant(STAND_IN_NAMES.get(name, name)) for name in checked}
