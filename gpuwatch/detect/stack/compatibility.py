"""Compares the libraries of one process with its card and the driver."""

import functools

from msgspec import Struct

from gpuwatch.detect.stack.advice import cuda_for_card, driver_fix, driver_for_cuda, generation
from gpuwatch.detect.stack.loaded import Library, Loaded, read_loaded
from gpuwatch.knowledge.cuda import arch_fit, cuda_of_driver, driver_fit, releases_for
from gpuwatch.knowledge.libraries import cudnn_fit, first_cudnn_for
from gpuwatch.knowledge.versions import Version, dotted, parse_version


class Incompatibility(Struct, frozen=True, kw_only=True):
    kind: str
    fatal: bool  # nothing that the process has loaded can work; otherwise it may be slow, or fail in part
    clause: str  # completes "PROGRAM on GPU 0 ..."
    evidence: tuple[str, ...]
    fix: str


# The result is cached, since every sample and every rank of a job asks about the same libraries.
@functools.lru_cache(maxsize=256)
def incompatibilities(
    libraries: tuple[str, ...], capability: str | None, driver: str | None, driver_cuda: str | None
) -> tuple[Incompatibility, ...]:
    loaded = read_loaded(libraries)
    problems = [
        _against_driver(loaded, driver, parse_version(driver_cuda)[:2] or cuda_of_driver(driver)),
        _against_card(loaded, parse_version(capability)[:2]),
    ]
    return tuple(filter(None, problems))


def _against_driver(loaded: Loaded, driver: str | None, driver_cuda: Version) -> Incompatibility | None:
    # A forward-compatibility package brings a libcuda that is newer than the kernel module, and that is what counts.
    own = [cuda_of_driver(dotted(library.version)) for library in loaded.drivers]
    if not driver_cuda or not all(own):
        return None
    driver_cuda = max([driver_cuda, *own])
    too_new = [runtime for runtime in loaded.runtimes if driver_fit(runtime.version, driver_cuda) == "too_old"]
    if not too_new:
        return None
    cuda = max(runtime.version for runtime in too_new)
    return Incompatibility(
        kind="driver_too_old",
        fatal=len(too_new) == len(loaded.runtimes),
        clause=f"has loaded CUDA {dotted(cuda)}, but the driver supports only CUDA {dotted(driver_cuda)}",
        evidence=(
            *_paths(too_new),
            f"CUDA {dotted(cuda)} needs {driver_for_cuda(cuda)}" + (f"; this one is {driver}" if driver else ""),
            *_other_runtimes(loaded, too_new),
        ),
        fix=driver_fix(cuda, driver_cuda),
    )


def _against_card(loaded: Loaded, capability: Version) -> Incompatibility | None:
    # A card that is newer than the table may be supported by a release that is newer than the table too.
    if not releases_for(capability):
        return None
    fits = {runtime: arch_fit(runtime.version, capability) for runtime in loaded.runtimes}
    unfit = [runtime for runtime, fit in fits.items() if fit in ("ptx_only", "dropped")]
    cudnn = [library for library in loaded.cudnn if cudnn_fit(library.version, capability) in ("too_old", "dropped")]
    if not unfit and not cudnn:
        return None
    through_ptx = any(fits[runtime] == "ptx_only" for runtime in unfit)
    no_cudnn_fits = bool(cudnn) and len(cudnn) == len(loaded.cudnn)
    names = [f"CUDA {dotted(runtime.version)}" for runtime in unfit] + [f"cuDNN {dotted(one.version)}" for one in cudnn]
    evidence = [*_paths(unfit + cudnn), f"{generation(capability)} needs {cuda_for_card(capability)}"]
    if through_ptx:
        evidence.append(
            "code that also ships as PTX runs once the driver has compiled it, slowly at first; no other does"
        )
    return Incompatibility(
        kind="arch_unsupported",
        # An old runtime may still work through PTX, unless its cuDNN is too old as well. An unfit cuDNN alone is not
        # fatal, since it may never be called.
        fatal=bool(unfit) and len(unfit) == len(fits) and (no_cudnn_fits or not through_ptx),
        clause=f"has loaded {' and '.join(names)}, with no machine code for this card ({generation(capability)})",
        evidence=(*evidence, *(_other_runtimes(loaded, unfit) if unfit else ())),
        fix=f"Use a build for {cuda_for_card(capability)}{_cudnn_advice(cudnn, capability)}.",
    )


def _cudnn_advice(unfit: list[Library], capability: Version) -> str:
    if not unfit:
        return ""
    if cudnn_fit(unfit[0].version, capability) == "dropped":
        return f", with a cuDNN older than {dotted(unfit[0].version)}"
    return f", with cuDNN {dotted(first_cudnn_for(capability))} or newer"


def _paths(libraries: list[Library]) -> list[str]:
    return [f"it maps {library.path}" for library in libraries]


def _other_runtimes(loaded: Loaded, unfit: list[Library]) -> list[str]:
    others = [runtime for runtime in loaded.runtimes if runtime not in unfit]
    return [f"it has also loaded CUDA {dotted(runtime.version)}, which may do the work" for runtime in others]
