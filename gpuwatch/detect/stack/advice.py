"""What to do about a stack that does not fit, in the same words for alerts and for `gpuwatch doctor`."""

from gpuwatch.knowledge.cards import architecture_of
from gpuwatch.knowledge.cuda import releases, releases_for, releases_matching
from gpuwatch.knowledge.versions import Version, dotted, sm_name


def generation(capability: Version) -> str:
    """For example, `sm_70, Volta`."""
    return ", ".join(filter(None, [sm_name(capability), architecture_of(capability)]))


def cuda_for_card(capability: Version) -> str:
    """The releases that support a card, such as `CUDA 11.8 or newer` or `CUDA 9.0 to 12.9`."""
    supporting = releases_for(capability)
    if not supporting:
        return "the newest CUDA"
    first, last = supporting[0], supporting[-1]
    return f"CUDA {dotted(first.version)} " + ("or newer" if last is releases()[-1] else f"to {dotted(last.version)}")


def driver_for_cuda(cuda: Version) -> str:
    """The drivers that run a release, such as `driver 525.60.13 or newer`."""
    matching = releases_matching(cuda)
    return f"driver {matching[0].minimum_driver} or newer" if matching else "a newer driver"


def driver_fix(cuda: Version, driver_cuda: Version) -> str:
    usable = f"{driver_cuda[0]}.x" if driver_cuda >= (11,) else dotted(driver_cuda)
    return (
        f"Use a build for CUDA {usable} or older, or have {driver_for_cuda(cuda)} installed."
        " On data-centre cards, NVIDIA's cuda-compat package does without a new driver."
    )
