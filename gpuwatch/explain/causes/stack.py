"""Software that does not fit the card, the driver or itself."""

import re
from collections.abc import Iterator

from gpuwatch.detect.stack.advice import cuda_for_card
from gpuwatch.explain.catalog import messages
from gpuwatch.explain.causes.cause import Cause
from gpuwatch.explain.causes.stated import failures
from gpuwatch.explain.facts import Facts
from gpuwatch.explain.readers.hits import Hit
from gpuwatch.explain.readers.stack import Quoted
from gpuwatch.knowledge.cuda import arch_fit, cuda_release, driver_fit, releases_for
from gpuwatch.knowledge.libraries import cudnn_fit, first_cudnn_for, torch_wheel_for
from gpuwatch.knowledge.versions import Version, dotted, parse_version, sm_name

_OPTIONAL_LIBRARY = re.compile("nvinfer|cupti|cufile|nvonnx|cudart")
_NUMBERED_AS_CUDA = re.compile("cudart|nvrtc|cublas")
# A missing driver library is reported as `no_driver`, and NCCL probes for plugins that few machines have.
_IGNORED_LIBRARY = re.compile(r"libcuda\.|libnvidia-ml|nvcuda\.|libnccl-")
_OLDEST_FOR_CUDNN = (3, 0)
_SAME_WARNING_CHARS = 80
_NOT_MEMORY = (
    "The error reads like a shortage of memory, but the library has no kernel for this card: "
    "no batch size or workspace will help."
)


def stack_causes(facts: Facts) -> Iterator[Cause]:
    yield from _architecture(facts)
    yield from _cudnn_and_card(facts)
    yield from _extension(facts)
    yield from _driver(facts)
    yield from _driver_parts(facts)
    yield from _missing_library(facts)


def _cuda_in_use(facts: Facts) -> Quoted[Version] | None:
    """PyTorch and JAX bring their own CUDA, so the toolkit that nvcc reports says nothing about them."""
    if facts.hits.first("compiler_lacks_arch"):
        return facts.stack.toolkit
    brings_its_own = facts.hits.first("pytorch", "jax") and facts.hits.first("toolkit_version")
    return facts.stack.runtime or (None if brings_its_own else facts.stack.toolkit)


def _architecture(facts: Facts) -> Iterator[Cause]:
    certain = facts.hits.first("card_not_in_build", "no_kernel_image", "invalid_device_function", "compiler_lacks_arch")
    if cause := _outside_the_release(facts, certain):
        yield cause
    elif certain and certain.name in ("card_not_in_build", "no_kernel_image") and len(facts.stack.capabilities) == 1:
        capability, card_quote = facts.stack.capabilities[0]
        built = facts.hits.first("built_for")
        yield Cause(
            kind="arch_unsupported",
            summary=f"The installed build has no kernels for this card, which is {sm_name(capability)}.",
            quotes=[certain.quote, card_quote, built.quote if built else None],
            fix=_fix_for(facts, capability),
        )


def _outside_the_release(facts: Facts, certain: Hit | None) -> Cause | None:
    stack, cuda = facts.stack, _cuda_in_use(facts)
    if not cuda or not (release := cuda_release(cuda.value)):
        return None
    unsupported = [one for one in stack.capabilities if arch_fit(cuda.value, one.value) not in ("native", "compatible")]
    # Many machines have an old card for the display beside the one that does the work.
    if not unsupported or (not certain and len(unsupported) < len(stack.capabilities)):
        return None
    capability, card_quote = unsupported[0]
    is_dropped = capability < release.capabilities[0]
    error = certain or _any_library_failure(facts)
    if not error and not (stack.runtime and is_dropped):
        return None
    card = next((card.name for card, _ in stack.cards if card.capability == capability), "card")
    limit = f"{'starts' if is_dropped else 'stops'} at {sm_name(release.capabilities[0 if is_dropped else -1])}"
    return Cause(
        kind="arch_unsupported",
        weight="proof" if error else "state",
        summary=f"The {card} is {sm_name(capability)}, and CUDA {dotted(release.version)} {limit}.",
        quotes=[error.quote if error else None, card_quote, cuda.quote],
        reasoning=[_NOT_MEMORY] if error and error.name == "library_would_not_start" else [],
        fix=_fix_for(facts, capability),
        replaces=["oom_preallocation"],
    )


def _cudnn_and_card(facts: Facts) -> Iterator[Cause]:
    stack, error = facts.stack, _any_library_failure(facts)
    if not error or "cudnn" not in error.quote.text.lower() or len(stack.capabilities) != 1:
        return
    capability, card_quote = stack.capabilities[0]
    if capability < _OLDEST_FOR_CUDNN:
        summary = f"The card is {sm_name(capability)}, and no cuDNN runs on less than {sm_name(_OLDEST_FOR_CUDNN)}."
        fix = "Build or run the program without cuDNN, or use a newer card."
        yield Cause(kind="arch_unsupported", summary=summary, quotes=[error.quote, card_quote], fix=fix)
    elif stack.cudnn and not facts.hits.first("pytorch") and cudnn_fit(stack.cudnn.value, capability) == "too_old":
        yield Cause(
            kind="arch_unsupported",
            weight="error",
            summary=f"cuDNN {dotted(stack.cudnn.value)} is older than this card, which is {sm_name(capability)}.",
            quotes=[error.quote, card_quote, stack.cudnn.quote],
            fix=f"Install cuDNN {dotted(first_cudnn_for(capability))} or newer, and a build of the program for it.",
        )


def _extension(facts: Facts) -> Iterator[Cause]:
    """An extension built with another CUDA fails with "invalid device function", not PyTorch's "no kernel image"."""
    runtime, toolkit, error = facts.stack.runtime, facts.stack.toolkit, facts.hits.first("invalid_device_function")
    if not (error and runtime and toolkit and facts.hits.first("pytorch")) or runtime.value[:2] == toolkit.value[:2]:
        return
    if facts.hits.first("toolkit_version") and not _outside_the_release(facts, error):
        yield Cause(
            kind="library_mismatch",
            weight="error",
            summary=f"PyTorch was built with CUDA {dotted(runtime.value[:2])}, and its extensions are compiled with "
            f"CUDA {dotted(toolkit.value[:2])}.",
            quotes=[error.quote, runtime.quote, toolkit.quote],
            fix=f"Rebuild the extension with the nvcc of CUDA {dotted(runtime.value[:2])}, for this card.",
            underlies=["arch_unsupported"],
        )


def _any_library_failure(facts: Facts) -> Hit | None:
    """A failure that missing kernels could explain. Errors that name another cause are excluded."""
    if facts.shortages or facts.hits.first("device_assert", "invalid_ordinal", "out_of_memory", "driver_insufficient"):
        return None
    vague = failures(facts, "arch_unsupported", "oom_preallocation") or facts.hits.named("illegal_access")
    return vague[0] if vague else facts.hits.first("library_failure")


def _fix_for(facts: Facts, capability: Version) -> str:
    if not releases_for(capability):
        return ""
    driver = facts.stack.driver_cuda.value if facts.stack.driver_cuda else ()
    wheel = torch_wheel_for([capability], driver) if facts.hits.first("pytorch") else None
    example = f", such as the `{wheel.tag}` wheel of PyTorch {wheel.last}" if wheel else ""
    return (
        f"Use a build that includes {sm_name(capability)}, made with {cuda_for_card(capability)}{example}. "
        f"Rebuild your own kernels and extensions for compute capability {dotted(capability)}."
    )


def _driver(facts: Facts) -> Iterator[Cause]:
    stack, cuda = facts.stack, _cuda_in_use(facts)
    if (insufficient := facts.hits.first("driver_insufficient")) and (absent := facts.hits.first("driver_absent")):
        yield Cause(
            kind="no_device",
            summary="No driver can be reached from where the job runs, and CUDA reports that as an old one.",
            quotes=[absent.quote, insufficient.quote],
            fix=messages()["no_driver"].fix,
            replaces=["driver_too_old"],
        )
    if not stack.driver_cuda or facts.hits.first("built_without_cuda"):
        return
    newest = dotted(stack.driver_cuda.value)
    supports = f"{f'Driver {stack.driver.value}' if stack.driver else 'The driver'} goes up to CUDA {newest}"
    stated = facts.hits.first("driver_insufficient", "ptx_too_new")
    errors = [stated] if stated else failures(facts, "driver_too_old", "no_device", "arch_unsupported")
    fit = driver_fit(cuda.value, stack.driver_cuda.value) if cuda else "fits"
    # Within one major release an older driver runs everything but PTX.
    fails = fit == "too_old" or (fit == "minor_compatible" and facts.hits.first("ptx_too_new", "invalid_image"))
    if cuda and errors and fails and (release := cuda_release(cuda.value)):
        needed = release.minimum_driver if fit == "too_old" else release.driver
        yield Cause(
            kind="driver_too_old",
            summary=f"{supports}, and the program was built with CUDA {dotted(release.version)}.",
            quotes=[errors[0].quote, stack.driver_cuda.quote, cuda.quote],
            fix=f"Upgrade the driver to {needed} or newer, or install a build for CUDA {newest} or older.",
        )
    elif stated:
        what = "program's PTX" if stated.name == "ptx_too_new" else "program"
        yield Cause(
            kind="driver_too_old",
            summary=f"{supports}, and the {what} comes from a newer toolkit.",
            quotes=[stated.quote, stack.driver_cuda.quote],
            fix=f"Upgrade the driver, or install a build for CUDA {newest} or older.",
        )


def _driver_parts(facts: Facts) -> Iterator[Cause]:
    modules, libraries = facts.hits.reading("module"), facts.hits.reading("userland")
    if not modules or not libraries:
        return
    module, library = modules[0].captures["module"], libraries[0].captures["userland"]
    differ = parse_version(str(module))[:2] != parse_version(str(library))[:2]
    error = facts.hits.first("module_and_library_differ")
    if error := error or (facts.hits.first("no_device", "unknown_at_start") if differ else None):
        yield Cause(
            kind="driver_mismatch",
            summary=f"The driver's libraries are version {library}, and the kernel module that is loaded is {module}.",
            quotes=[error.quote, modules[0].quote, libraries[0].quote],
        )


def _missing_library(facts: Facts) -> Iterator[Cause]:
    if not (hit := next((hit for hit in facts.hits.named("missing_library") if _is_needed(facts, hit)), None)):
        return
    library = str(hit.captures["library"])
    installed, wheel = facts.hits.first("installed_major"), facts.hits.first("cupy_wheel")
    present = parse_version(str(installed.captures["version"])) if installed else ()
    wanted = parse_version(library.partition(".so")[2]) if _NUMBERED_AS_CUDA.search(library) else ()
    if installed and wanted and wanted[0] != present[0]:
        package = f" (`cupy-cuda{present[0]}x`)" if wheel else ""
        yield Cause(
            kind="library_mismatch",
            summary=f"The program needs {library} from CUDA {wanted[0]}, and CUDA {dotted(present)} is installed.",
            quotes=[hit.quote, installed.quote, wheel.quote if wheel else None],
            fix=f"Install the program's build for CUDA {present[0]}{package}, or CUDA {wanted[0]} beside it.",
        )
    else:
        yield Cause(
            kind="library_mismatch",
            summary=f"The program needs {library}, which is not installed or not on the library path.",
            quotes=[hit.quote],
            fix=f"Install the release that provides {library} and put its folder on the library path, or install a "
            "build of the program for the CUDA and cuDNN that you have.",
        )


def _is_needed(facts: Facts, hit: Hit) -> bool:
    library = str(hit.captures["library"])
    optional = facts.hits.named("optional_extension")
    if _IGNORED_LIBRARY.search(library) or any(hit.follows(one, _SAME_WARNING_CHARS) for one in optional):
        return False
    # TensorFlow is often imported only for its logging, beside a framework that does get onto the GPU.
    if facts.hits.first("library_probe") and facts.hits.first("torch_shortage", "illegal_access", "device_assert"):
        return False
    # TensorFlow looks for these on every machine, with a GPU or without, and carries on.
    is_only_probed = facts.hits.first("library_probe") and _OPTIONAL_LIBRARY.search(library)
    return not is_only_probed or ("cudart" in library and bool(facts.hits.first("gpu_skipped")))
