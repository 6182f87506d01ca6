"""Checks what is installed outside Python: the driver's CUDA library, nvcc and cuDNN."""

import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from gpuwatch.detect.stack.advice import cuda_for_card
from gpuwatch.doctor.check import Check, best_of, run_program
from gpuwatch.doctor.fit import Build, Machine, check_build, check_cudnn
from gpuwatch.knowledge.cuda import arch_fit, cuda_of_driver
from gpuwatch.knowledge.versions import Version, dotted, parse_version
from gpuwatch.model.snapshot import Snapshot

_TIMEOUT_SECONDS = 15  # toolkits often live on a network file system
_DEFAULT_TOOLKIT = "/usr/local/cuda"


class SharedLibrary(Struct, frozen=True):
    path: Path
    version: Version  # from the name of the file that the links lead to


def find_libraries(environ: Mapping[str, str]) -> dict[str, SharedLibrary]:
    """The libcuda, libcudart and libcudnn that the dynamic loader would take, by their sonames."""
    wanted = re.compile(r"libcuda\.so\.1|libcudart\.so\.\d+(\.\d+)?|libcudnn\.so\.\d+")
    paths: list[Path] = []
    for folder in filter(None, environ.get("LD_LIBRARY_PATH", "").split(":")):
        paths += sorted(Path(folder).glob("libcud*.so.*"))
    cache = run_program([shutil.which("ldconfig") or "/sbin/ldconfig", "-p"], _TIMEOUT_SECONDS).output
    paths += map(Path, re.findall(r"libcud\S+ \(libc6,[^)]*\) => (.+)", cache))  # 32-bit ones have no comma
    found: dict[str, SharedLibrary] = {}
    for path in paths:
        if wanted.fullmatch(path.name) and path.name not in found and os.access(path, os.R_OK):
            found[path.name] = SharedLibrary(path, parse_version(path.resolve().name.partition(".so")[2]))
    return found


def usable_cuda(snapshot: Snapshot, libraries: dict[str, SharedLibrary]) -> Version:
    """The newest CUDA that programs started here can use."""
    built_in = parse_version(snapshot.cuda_version) or cuda_of_driver(snapshot.driver_version)
    libcuda = libraries.get("libcuda.so.1")
    return max(built_in, cuda_of_driver(dotted(libcuda.version))) if libcuda and built_in else built_in


def check_libcuda(snapshot: Snapshot, libraries: dict[str, SharedLibrary]) -> Check:
    libcuda, driver = libraries.get("libcuda.so.1"), parse_version(snapshot.driver_version)
    if libcuda is None:
        fix = (
            "Install the driver's compute libraries. In a container, set `NVIDIA_DRIVER_CAPABILITIES=compute,utility`."
        )
        return Check(
            "libcuda", "warning", "libcuda.so.1, which every CUDA program needs, is not on the library path", fix
        )
    remove = f"Take {libcuda.path.parent} off `LD_LIBRARY_PATH` or out of /etc/ld.so.conf.d, or remove that file."
    if "stubs" in libcuda.path.resolve().parts:
        return Check("libcuda", "failed", f"{libcuda.path} is the toolkit's stub, which is only for linking", remove)
    # WSL's is named libcuda.so.1.1, and says nothing about the driver.
    if libcuda.version < (100,) or not driver or libcuda.version == driver:
        return Check("libcuda", "ok", str(libcuda.path))
    if libcuda.version < driver or not _is_compat(libcuda.path.resolve()):
        summary = f"{libcuda.path} belongs to another driver than the loaded {snapshot.driver_version}"
        return Check("libcuda", "failed", summary, f"If the driver was just upgraded, reboot. If not: {remove}")
    if any("GeForce" in (gpu.name or "") for gpu in snapshot.gpus):
        summary = f"{libcuda.path} is a forward-compatibility package, which GeForce cards refuse with error 804"
        return Check("libcuda", "failed", summary, remove)
    return Check("libcuda", "ok", f"{libcuda.path}, a forward-compatibility package")


def _is_compat(libcuda: Path) -> bool:
    """NVIDIA's container toolkit may mount the package's files among the system's libraries."""
    return "compat" in str(libcuda) or os.access(Path(_DEFAULT_TOOLKIT, "compat", libcuda.name), os.F_OK)


def check_nvcc(environ: Mapping[str, str], machine: Machine) -> tuple[Version, list[Check]]:
    """Returns nvcc's version, which is empty if there is no nvcc, and the checks."""
    homes = [environ.get("CUDA_HOME"), environ.get("CUDA_PATH"), _DEFAULT_TOOLKIT]
    folders = [environ.get("PATH", os.defpath), *(f"{home}/bin" for home in homes if home)]
    nvcc = shutil.which("nvcc", path=os.pathsep.join(folders))
    if nvcc is None:
        return (), [Check("nvcc", "info", "not found; it is needed only to compile CUDA code")]
    result = run_program([nvcc, "--version"], _TIMEOUT_SECONDS)
    match = re.search(r"release (\d+\.\d+)(?:, V([\d.]+))?", result.output)
    if not match:
        summary = f"{nvcc} {result.problem or 'does not say its version'}"
        return (), [Check("nvcc", "failed", summary, "Reinstall the CUDA toolkit, or take it off `PATH`.")]
    version = parse_version(match[2] or match[1])
    title = f"CUDA {match[1]} at {nvcc}"
    wanted = " and ".join(dict.fromkeys(map(cuda_for_card, machine.cards)))
    remedy = f"To compile for these cards, put the nvcc of {wanted} first on `PATH`." if wanted else None
    checks = check_build(Build(name="nvcc", title=title, cuda=version, remedy=remedy), machine)
    for capability in machine.cards:
        if arch_fit(version, capability) == "compatible":
            summary = f"{title} cannot target {machine.describe(capability)}, though code for earlier cards runs there"
            checks = [check for check in checks if check.status != "ok"] + [Check("nvcc", "warning", summary, remedy)]
    return version, checks


def check_system_libraries(libraries: dict[str, SharedLibrary], machine: Machine, nvcc: Version) -> list[Check]:
    """Several releases often sit side by side, so one that fits is enough. nvcc's own runtime is checked with it."""
    cudarts = [library for name, library in libraries.items() if name.startswith("libcudart")]
    if nvcc and all(library.version[:1] == nvcc[:1] for library in cudarts):
        cudarts = []
    runtimes = [
        check_build(Build(name="cudart", title=str(one.path), cuda=_release_of(one)), machine) for one in cudarts
    ]
    cudnn = [
        check_cudnn(f"cuDNN {dotted(library.version)} at {library.path}", library.version, machine)
        for name, library in libraries.items()
        if name.startswith("libcudnn")
    ]
    return [*best_of(runtimes), *best_of(cudnn)]


def _release_of(runtime: SharedLibrary) -> Version:
    """Every CUDA 11 names its runtime libcudart.so.11.0, so only a full version tells the minor release."""
    return runtime.version[:2] if len(runtime.version) > 2 or runtime.version < (11,) else runtime.version[:1]
