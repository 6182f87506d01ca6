"""Gathers the sizes reported for each failed GPU allocation, which some frameworks spread over many lines."""

from msgspec import Struct

from gpuwatch.explain.document import Quote
from gpuwatch.explain.readers.hits import Hit, Hits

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


def read_shortages(hits: Hits) -> list[Shortage]:
    torch = hits.named("torch_shortage")
    # One message can match twice: as the bare "CUDA out of memory", and just after as a wording with sizes. Keep the
    # second.
    torch = [
        hit
        for hit, following in zip(torch, [*torch[1:], None], strict=False)
        if len(hit.captures) > 1 or not following or not following.follows(hit, _TORCH_OPENING_CHARS)
    ]
    found = [_of_torch(hit, hits) for hit in torch[:_MAX_TORCH_SHORTAGES]]
    if pooled := _fatal(hits):
        found.append(_merged(pooled, hits.named("pool_values", "free_at_start"), from_pool=True))
    if library := hits.named("library_shortage"):
        found.append(_merged(library, hits.named("library_values")))
    return found


def _of_torch(hit: Hit, hits: Hits) -> Shortage:
    sizes, holders = dict(hit.captures), []
    for later in hits:
        if later.follows(hit, _MAX_TORCH_MESSAGE_CHARS):
            if later.name == "torch_shortage":
                break
            if later.name == "torch_values":
                sizes = later.captures | sizes
            elif later.name == "torch_process":
                holders.append((int(later.captures["pid"]), int(later.captures["held"])))
    return Shortage(quotes=[hit.quote], holders=holders, **sizes)  # type: ignore[arg-type]


def _fatal(hits: Hits) -> list[Hit]:
    """The pool's real failures. TensorFlow uses the same words for optional scratch space and for host memory."""
    harmless = hits.named("harmless_shortage", "host_exhausted")
    return [
        hit
        for hit in hits.named("pool_shortage")
        if not any(one.follows(hit, _SAME_SENTENCE_CHARS) for one in harmless)
    ]


def _merged(failures: list[Hit], context: list[Hit], from_pool: bool = False) -> Shortage:
    sizes: dict[str, int] = {}
    quotes: list[Quote] = []
    for hit in [*failures, *context]:
        if "gpu" in sizes and hit.captures.get("gpu", sizes["gpu"]) != sizes["gpu"]:
            continue
        new = {name: int(value) for name, value in hit.captures.items() if name not in sizes and name != "n"}
        if new or not quotes:
            sizes |= new
            quotes.append(hit.quote)
    return Shortage(quotes=quotes, from_pool=from_pool, **sizes)  # type: ignore[arg-type]
