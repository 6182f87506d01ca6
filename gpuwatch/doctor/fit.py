"""Checks one piece of installed software against this machine's cards and driver."""

from collections.abc import Callable, Iterator

from msgspec import Struct

from gpuwatch.detect.stack.advice import cuda_for_card, driver_fix, generation
from gpuwatch.doctor.check import Check
from gpuwatch.knowledge.bad_releases import Component, bugs_in
from gpuwatch.knowledge.cuda import ArchFit, arch_fit, driver_fit, releases_for
from gpuwatch.knowledge.libraries import cudnn_fit, first_cudnn_for
from gpuwatch.knowledge.versions import Version, dotted
from gpuwatch.model.gpu import Gpu
from gpuwatch.ownership.devices import name_gpus


class Machine(Struct, frozen=True):
    """The cards and the driver that installed software must support."""

    cards: dict[Version, list[Gpu]]  # those that CUDA programs would see, by compute capability
    driver_cuda: Version  # with a forward-compatibility package counted in; empty if unknown

    def describe(self, capability: Version) -> str:
        gpus = self.cards[capability]
        return f"{name_gpus([gpu.uuid for gpu in gpus], gpus)} ({gpus[0].name or 'unnamed'}: {generation(capability)})"


class Build(Struct, frozen=True, kw_only=True):
    """Something that was compiled with CUDA."""

    name: str  # of the check
    title: str  # such as "torch 2.4.1 for CUDA 12.1"
    cuda: Version
    fit: Callable[[Version], ArchFit | None] | None = None  # where its own list of architectures is known
    remedy: str | None = None  # a command that installs a build that fits
    details: tuple[str, ...] = ()


def check_build(build: Build, machine: Machine) -> list[Check]:
    problems = [
        *_against_driver(build, machine),
        *_against_cards(build, machine),
        *known_bugs(build.name, "cuda", build.cuda, machine, on_any_card=build.name == "nvcc"),
    ]
    return problems or [_passed(build, machine)]


def check_cudnn(title: str, version: Version, machine: Machine) -> list[Check]:
    problems = []
    for capability in machine.cards:
        fit = cudnn_fit(version[:2], capability)
        if fit in ("too_old", "dropped"):
            wanted = f"{dotted(first_cudnn_for(capability))} or newer" if fit == "too_old" else "of an earlier release"
            summary = f"{title} does not support {machine.describe(capability)}"
            problems.append(Check("cudnn", "failed", summary, f"Install a cuDNN {wanted}."))
    problems += known_bugs("cudnn", "cudnn", version, machine)
    return problems or [Check("cudnn", "ok" if machine.cards else "info", title)]


def known_bugs(
    name: str, component: Component, version: Version, machine: Machine, on_any_card: bool = True
) -> Iterator[Check]:
    """`on_any_card` includes the bugs that do not depend on the card, such as the compiler's."""
    for bug in bugs_in(component, version):
        is_affected = any(bug.affects_card(gpu.name, card) for card, gpus in machine.cards.items() for gpu in gpus)
        applies = is_affected if bug.cards else on_any_card
        if applies:
            yield Check(name, "warning", bug.problem, bug.fix)


def _against_driver(build: Build, machine: Machine) -> Iterator[Check]:
    if build.cuda and machine.driver_cuda and driver_fit(build.cuda, machine.driver_cuda) == "too_old":
        summary = f"{build.title} needs a newer driver: this one supports CUDA {dotted(machine.driver_cuda)}"
        fix = " ".join(filter(None, [driver_fix(build.cuda, machine.driver_cuda), build.remedy]))
        yield Check(build.name, "failed", summary, fix, build.details)


def _against_cards(build: Build, machine: Machine) -> Iterator[Check]:
    for capability in machine.cards:
        # Without the build's own list, a card that is newer than the table cannot be judged.
        by_release = arch_fit(build.cuda, capability) if releases_for(capability) else None
        fit = build.fit(capability) if build.fit else by_release
        card = machine.describe(capability)
        fix = build.remedy or f"Use a build for {cuda_for_card(capability)}."
        if fit in ("too_old", "dropped"):
            yield Check(build.name, "failed", f"{build.title} has no code for {card}", fix, build.details)
        elif fit == "ptx_only" and by_release == "ptx_only":
            # Its own PTX may run, but the cuBLAS and cuDNN of that time mostly do not.
            yield Check(build.name, "failed", f"{build.title} is older than {card}", fix, build.details)
        elif fit == "ptx_only":
            summary = f"{build.title} has only PTX for {card}, which the driver compiles at a slow first start"
            yield Check(build.name, "warning", summary, fix, build.details)


def _passed(build: Build, machine: Machine) -> Check:
    if not machine.cards or not machine.driver_cuda:
        return Check(build.name, "info", f"{build.title}, with no card or driver to compare it to", None, build.details)
    details = build.details
    if driver_fit(build.cuda, machine.driver_cuda) == "minor_compatible":
        details += (f"newer than the driver's CUDA {dotted(machine.driver_cuda)}: it runs, but its PTX does not",)
    return Check(build.name, "ok", build.title, None, details)
