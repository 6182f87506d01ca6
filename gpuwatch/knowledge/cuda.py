"""Which cards a CUDA release supports, and which driver it needs."""

import functools
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from gpuwatch.knowledge.tables import read_table
from gpuwatch.knowledge.versions import Version, parse_version

# native: it has machine code for the card.
# compatible: it has machine code for an earlier card of the same generation, which runs on this one.
# ptx_only: only code that also ships as PTX runs, after the driver has compiled it.
# too_old: nothing in it runs on a card this new.  dropped: it no longer supports a card this old.
ArchFit = Literal["native", "compatible", "ptx_only", "too_old", "dropped"]
# minor_compatible: it runs, except for its PTX and for calls that the driver does not have yet.
DriverFit = Literal["fits", "minor_compatible", "too_old"]

# Jetson modules run only machine code that was compiled for exactly their capability, at least before CUDA 13.2.
_TEGRA = {(3, 2), (5, 3), (6, 2), (7, 2), (8, 7)}


class CudaRelease(Struct, frozen=True):
    version: Version
    driver: str  # the oldest Linux driver that has it built in
    minimum_driver: str  # the oldest that runs it at all, through minor-version compatibility
    capabilities: tuple[Version, ...]  # what it compiles for, oldest first


class _ReleaseRow(Struct):
    version: str
    driver: str
    oldest: str
    adds: list[str] = []
    removes: list[str] = []


class _CudaFile(Struct):
    sources: list[str]
    release: list[_ReleaseRow]
    minor_compatible: dict[str, str]


@functools.cache
def releases() -> tuple[CudaRelease, ...]:
    """Oldest first."""
    table = read_table("cuda.toml", _CudaFile)
    known: set[Version] = set()
    found = []
    for row in table.release:
        known = (known | set(map(parse_version, row.adds))) - set(map(parse_version, row.removes))
        version = parse_version(row.version)
        minimum = min(row.driver, table.minor_compatible.get(str(version[0]), row.driver), key=parse_version)
        supported = sorted(capability for capability in known if capability >= parse_version(row.oldest))
        found.append(CudaRelease(version, row.driver, minimum, tuple(supported)))
    return tuple(found)


def cuda_release(version: Version) -> CudaRelease | None:
    return next((release for release in releases() if release.version == version[:2]), None)


def releases_matching(cuda: Version) -> list[CudaRelease]:
    """The release with this version, or every minor release of a bare major version."""
    return [release for release in releases() if release.version[: len(cuda)] == cuda[:2]]


def releases_for(capability: Version) -> list[CudaRelease]:
    """Those that compile for it, oldest first. Empty for a card that is newer than this table."""
    return [release for release in releases() if capability in release.capabilities]


def cuda_of_driver(driver: str | None) -> Version:
    """The newest CUDA built into a driver, which is what nvidia-smi shows. Empty if unknown."""
    branch = parse_version(driver)[:1]
    if branch > parse_version(releases()[-1].driver)[:1]:
        return ()
    return max((one.version for one in releases() if parse_version(one.driver)[:1] <= branch), default=())


def driver_fit(cuda: Version, driver_cuda: Version) -> DriverFit:
    """Whether software built with `cuda` runs on a driver that has `driver_cuda` built in."""
    if cuda[:2] <= driver_cuda[:2]:
        return "fits"
    return "minor_compatible" if cuda[0] == driver_cuda[0] >= 11 else "too_old"


def arch_fit(cuda: Version, capability: Version) -> ArchFit | None:
    """How software built with this CUDA release fares on a card, at best. None for an unknown release.

    A bare major version, as in `libcudart.so.12`, gets the best answer of its minor releases.
    """
    matching = releases_matching(cuda)
    if not cuda or not matching:
        return None
    targets = {target for release in matching for target in release.capabilities}
    return code_fit(targets, targets, capability)


def code_fit(machine_code: Iterable[Version], ptx: Iterable[Version], capability: Version) -> ArchFit:
    """How a binary with machine code and PTX for these capabilities fares on a card."""
    built = set(machine_code)
    earlier = [target for target in built if target <= capability]
    if capability in built:
        return "native"
    if capability not in _TEGRA and any(target[0] == capability[0] and target not in _TEGRA for target in earlier):
        return "compatible"
    if any(target <= capability for target in ptx):
        return "ptx_only"
    return "too_old" if earlier else "dropped"
