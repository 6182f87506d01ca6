"""Gathers the figures of each failed GPU allocation, which some frameworks spread over many lines."""

from msgspec import Struct

from gpuwatch.explain.page import Quote
from gpuwatch.explain.readers.signs import Sign, Signs

_MESSAGE_LENGTH = 2500  # characters within which PyTorch's one message ends
_SENTENCE = 160
_OPENING = 41  # "CUDA out of memory. ", however it is spaced
_MOST = 16


class Shortage(Struct, frozen=True, kw_only=True):
    """All in bytes. See messages/memory.toml."""

    quotes: list[Quote]
    gpu: int | None = None
    requested: int | None = None
    total: int | None = None
    free: int | None = None
    used: int | None = None
    allocated: int | None = None
    reserved: int | None = None
    unused: int | None = None
    own: int | None = None
    allowed: int | None = None
    pool: int | None = None
    holders: list[tuple[int, int]] = []  # pids and their memory; a sandbox gives all its processes one pid
    from_pool: bool = False  # of TensorFlow or XLA: `free` is then what was free before the pool was claimed


def read_shortages(signs: Signs) -> list[Shortage]:
    torch = signs.named("torch_shortage")
    # The wording that begins with "CUDA out of memory" stands just before those that know more.
    torch = [
        sign
        for sign, following in zip(torch, [*torch[1:], None], strict=False)
        if len(sign.figures) > 1 or not following or not following.follows(sign, _OPENING)
    ]
    found = [_of_torch(sign, signs) for sign in torch[:_MOST]]
    if pooled := _fatal(signs):
        found.append(_merged(pooled, signs.named("pool_figures", "free_at_start"), from_pool=True))
    if library := signs.named("library_shortage"):
        found.append(_merged(library, signs.named("library_figures")))
    return found


def _of_torch(sign: Sign, signs: Signs) -> Shortage:
    figures, holders = dict(sign.figures), []
    for later in signs:
        if later.follows(sign, _MESSAGE_LENGTH):
            if later.name == "torch_shortage":
                break
            if later.name == "torch_figures":
                figures = later.figures | figures
            elif later.name == "torch_process":
                holders.append((int(later.figures["pid"]), int(later.figures["held"])))
    return Shortage(quotes=[sign.quote], holders=holders, **figures)  # type: ignore[arg-type]


def _fatal(signs: Signs) -> list[Sign]:
    """TensorFlow has the same words for scratch space that it did without, and for the machine's RAM."""
    harmless = signs.named("harmless_shortage", "host_exhausted")
    return [sign for sign in signs.named("pool_shortage") if not any(one.follows(sign, _SENTENCE) for one in harmless)]


def _merged(failures: list[Sign], context: list[Sign], from_pool: bool = False) -> Shortage:
    figures: dict[str, int] = {}
    quotes: list[Quote] = []
    for sign in [*failures, *context]:
        if "gpu" in figures and sign.figures.get("gpu", figures["gpu"]) != figures["gpu"]:
            continue
        new = {name: int(value) for name, value in sign.figures.items() if name not in figures and name != "n"}
        if new or not quotes:
            figures |= new
            quotes.append(sign.quote)
    return Shortage(quotes=quotes, from_pool=from_pool, **figures)  # type: ignore[arg-type]
