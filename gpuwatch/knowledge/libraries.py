"""Which cards cuDNN and the frameworks' wheels have code for."""

import functools

from msgspec import Struct

from gpuwatch.knowledge.cuda import ArchFit, code_fit, driver_fit
from gpuwatch.knowledge.tables import read_table
from gpuwatch.knowledge.versions import Version, parse_version


class _Cudnn(Struct):
    since: str
    oldest: str
    newest: str


class TorchWheel(Struct, frozen=True):
    cuda: str
    first: str  # the range of PyTorch versions that were built this way
    last: str
    architectures: str

    @property
    def tag(self) -> str:
        """cu128, as in the version's suffix and the name of PyTorch's index."""
        return "cu" + self.cuda.replace(".", "")

    def fit(self, capability: Version) -> ArchFit:
        targets = self.architectures.split()
        ptx = [target for target in targets if target.endswith("+PTX")]
        return code_fit(map(parse_version, targets), map(parse_version, ptx), capability)


class _LibrariesFile(Struct):
    sources: list[str]
    cudnn: list[_Cudnn]
    torch: list[TorchWheel]
    newest_cuda: dict[str, dict[str, str]]


@functools.cache
def _table() -> _LibrariesFile:
    return read_table("libraries.toml", _LibrariesFile)


def cudnn_fit(cudnn: Version, capability: Version) -> ArchFit | None:
    """native, too_old or dropped; None if unknown. A bare major version gets the best answer of its releases."""
    table = _table().cudnn
    rows = [row for row in table if parse_version(row.since)[: len(cudnn)] <= cudnn]
    if not rows or not cudnn:
        return None
    candidates = [row for row in rows if parse_version(row.since)[:1] == cudnn] or rows[-1:]
    if capability > parse_version(candidates[-1].newest):
        return None if candidates[-1] is table[-1] else "too_old"
    return "dropped" if capability < parse_version(candidates[0].oldest) else "native"


def first_cudnn_for(capability: Version) -> Version:
    """Empty for a card that is newer than this table."""
    return next((parse_version(row.since) for row in _table().cudnn if capability <= parse_version(row.newest)), ())


def cuda_of_old_wheel(framework: str, version: Version) -> Version:
    """The newest CUDA that this release was published for. Empty from CUDA 11 on, where a version no longer tells."""
    rows = _table().newest_cuda[framework]
    since = max((first for first in rows if parse_version(first) <= version), key=parse_version, default=None)
    return parse_version(rows[since]) if since else ()


def torch_wheel_for(capabilities: list[Version], driver_cuda: Version = ()) -> TorchWheel | None:
    """The wheel to recommend for these cards and, if it is given, this driver.

    That is the newest PyTorch that runs, in its oldest CUDA build, which asks least of the driver.
    """
    running = [
        wheel
        for wheel in _table().torch
        if all(wheel.fit(capability) in ("native", "compatible") for capability in capabilities)
        and (not driver_cuda or driver_fit(parse_version(wheel.cuda), driver_cuda) != "too_old")
    ]
    return max(running, key=lambda wheel: parse_version(wheel.last), default=None)
