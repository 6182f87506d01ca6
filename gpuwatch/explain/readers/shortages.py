"""Gathers the sizes reported for each failed GPU allocation, which some frameworks spread over many lines."""

from msgspec import Struct

from gpuwatch.explain.page import Quote
from gpuwatch.explain.readers.signs import Sign, Signs

_MAX_TORCH_MESSAGE_CHARS = 2500
_SAME_SENTENCE_CHARS = 160
_TORCH_OPENING_CHARS = 41  # "CUDA out of memory. ", however it is spaced
_MAX_TORCH_SHORTAGES = 16


class Shortage(Struct, frozen=True, kw_only=True):
    """One failed allocation. Sizes are bytes, and messages/memory.toml defines them."""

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
    # One message can match twice: as the bare "CUDA out of memory", and just after as a wording with sizes. Keep the
    # second.
    torch = [
        sign
        for sign, following in zip(torch, [*torch[1:], None], strict=False)
        if len(sign.figures) > 1 or not following or not following.follows(sign, _TORCH_OPENING_CHARS)
    ]
    found = [_of_torch(sign, signs) for sign in torch[:_MAX_TORCH_SHORTAGES]]
    if pooled := _fatal(signs):
        found.append(_merged(pooled, signs.named("pool_figures", "free_at_start"), from_pool=True))
    if library := signs.named("library_shortage"):
        found.append(_merged(library, signs.named("library_figures")))
    return found


def _of_torch(sign: Sign, signs: Signs) -> Shortage:
    figures, holders = dict(sign.figures), []
    for later in signs:
        if later.follows(sign, _MAX_TORCH_MESSAGE_CHARS):
            if later.name == "torch_shortage":
                break
            if later.name == "torch_figures":
                figures = later.figures | figures
            elif later.name == "torch_process":
                holders.append((int(later.figures["pid"]), int(later.figures["held"])))
    return Shortage(quotes=[sign.quote], holders=holders, **figures)  # type: ignore[arg-type]


def _fatal(signs: Signs) -> list[Sign]:
    """The pool's real failures. TensorFlow uses the same words for optional scratch space and for host memory."""
    harmless = signs.named("harmless_shortage", "host_exhausted")
    return [
        sign
        for sign in signs.named("pool_shortage")
        if not any(one.follows(sign, _SAME_SENTENCE_CHARS) for one in harmless)
    ]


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
