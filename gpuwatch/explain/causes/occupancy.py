"""Explains an out-of-memory error that gives no sizes, from what else the text says about the card."""

import re
from collections.abc import Iterator, Sequence

from gpuwatch.explain.causes.cause import Cause
from gpuwatch.explain.document import Quote
from gpuwatch.explain.facts import Facts
from gpuwatch.explain.readers.hits import Hit
from gpuwatch.explain.readers.table import PastedTable
from gpuwatch.model.gpu import Gpu
from gpuwatch.text import GIB, format_size, named

# A request that would take the card above this is taken not to fit, since contexts and workspaces need room too.
_NEARLY_FULL_ABOVE_FRACTION = 0.85
# Most models outgrow a card of this size, so the card itself is then the likeliest cause.
_MAX_SMALL_CARD_BYTES = 4 * GIB
_MAX_LINES_FROM_ERROR = 10  # a stack that is printed beside an error names the failed call within these
_FRAME_OF_A_PASS = re.compile(r"\d,? in (?:forward|backward)\b")
_MAY_BE_ITSELF = "If the table was taken while the job still ran, and that process is the job, it is simply too big."
_WHILE_LOADING = "It failed while the model was being copied to the card, so fewer or smaller inputs cannot help."


def target_of(facts: Facts, table: PastedTable, ordinal: int | None) -> Gpu | None:
    """The row of the GPU that the job calls `ordinal`; by default, the first that it asked for."""
    gpus = table.snapshot.gpus
    own = [gpu for gpu in gpus if any(allocation.pid in facts.own_pids for allocation in gpu.allocations or ())]
    if table is facts.observed:
        candidates = own or list(gpus)
        return candidates[ordinal or 0] if 0 <= (ordinal or 0) < len(candidates) else None
    if ordinal is None:
        ordinal = facts.launch.asked.value.devices[0] if facts.launch.asked else 0
    index = facts.launch.physical(ordinal)
    return gpus[0] if len(gpus) == 1 else next((gpu for gpu in gpus if gpu.index == index), None)


def card_sizes(facts: Facts, ordinal: int | None) -> list[int]:
    """One size if the text states it, or else all that the card was sold with."""
    for table in facts.all_tables:
        if (gpu := target_of(facts, table, ordinal)) and gpu.memory_total:
            return [gpu.memory_total]
    if stated := facts.hits.reading("total"):
        return [stated[0].number("total")]
    return [int(size * GIB) for card, _ in facts.stack.cards for size in card.memory_gib]


def crowded_out(facts: Facts, quotes: Sequence[Quote], ordinal: int | None, requested: int = 0) -> Cause | None:
    """Whether a table shows the card taken by others."""
    for table in facts.all_tables:
        gpu = target_of(facts, table, ordinal)
        if not gpu or not gpu.memory_total or not gpu.memory_used:
            continue
        own = sum(a.memory_used or 0 for a in gpu.allocations or () if a.pid in facts.own_pids)
        others = [a.pid for a in gpu.allocations or () if a.pid not in facts.own_pids and a.kind != "graphics"]
        taken = gpu.memory_used - own
        would_not_fit = not requested or gpu.memory_used + requested > _NEARLY_FULL_ABOVE_FRACTION * gpu.memory_total
        if taken > gpu.memory_total / 2 and would_not_fit:
            who = named("process", others, "processes") if others else "something else"
            return Cause(
                kind="oom_neighbour",
                weight="proof" if table is facts.observed else "error",
                summary=f"{format_size(taken)} of GPU {gpu.index}'s {format_size(gpu.memory_total)} is held by {who}.",
                quotes=[
                    *quotes,
                    table.gpu_rows.get(gpu.index),
                    *(table.process_rows.get((gpu.index, pid)) for pid in others),
                ],
                reasoning=[_MAY_BE_ITSELF] if table is not facts.observed and len(others) == 1 else [],
                gpus=(gpu.index,),
                pids=tuple(others),
            )
    return None


def unexplained_shortage(facts: Facts) -> Iterator[Cause]:
    hits = facts.hits
    error = hits.first("out_of_memory")
    indirect_error = hits.first(
        "library_would_not_start", "no_room_for_libraries", "no_convolution_algorithm", "pool_refused"
    )
    if not (hit := error or indirect_error) or hits.first("pinned_memory", "no_room_for_cache", "vllm_startup"):
        return
    total = max(card_sizes(facts, None), default=None)
    at_start = hits.first("free_at_start")
    # A framework that claims memory at start-up fills the table by itself.
    if (error or not hits.first("tensorflow", "jax")) and (crowded := crowded_out(facts, [hit.quote], None)):
        yield crowded
    elif at_start and total and (at_start.number("free")) < total / 4:
        yield Cause(
            kind="oom_neighbour",
            summary=f"Only {format_size(at_start.number('free'))} of the card's {format_size(total)} was "
            "free when the job started.",
            quotes=[hit.quote, at_start.quote],
            replaces=["oom_preallocation"],
        )
    elif error and not hits.first("no_room_for_libraries", "pool_refused"):
        yield _without_sizes(facts, error.quote, total)


def _without_sizes(facts: Facts, error: Quote, total: int | None) -> Cause:
    hits = facts.hits
    if opening := _failed_opening(facts, error):
        return Cause(
            kind="oom_neighbour",
            weight="error",
            summary="There was no room even to open the GPU, before the job held anything: something else "
            "has filled it.",
            quotes=[error, opening.quote],
        )
    if hits.first("pytorch") and (pool := next(iter(hits.reading("pool", "pool_values")), None)):
        summary = f"TensorFlow or JAX claimed {format_size(pool.number('pool'))}, which left PyTorch no room."
        return Cause(kind="oom_preallocation", weight="error", summary=summary, quotes=[error, pool.quote])
    if total and (total <= _MAX_SMALL_CARD_BYTES or facts.all_tables):
        return _too_small(facts, error, total)
    if hits.first("jax") and not hits.first("takes_as_needed", "pytorch"):
        summary = "Memory ran out outside JAX's pool, which takes three quarters of the card at start-up."
        return Cause(kind="oom_preallocation", weight="error", summary=summary, quotes=[error], maybe=["oom_neighbour"])
    # PyTorch prints sizes when a tensor does not fit. Without them, it failed while setting up its context.
    # That cannot be so in a forward or backward pass, by when the context and the model are on the card.
    if hits.first("torch_raw_shortage") and not _failed_in_a_pass(facts, error):
        return Cause(
            kind="oom_neighbour",
            weight="error",
            confidence="low",
            summary="CUDA ran out of memory outside PyTorch's allocator, most often because the card was already full.",
            quotes=[error],
            maybe=["oom_capacity", "oom_host"],
        )
    return Cause(
        kind="oom_capacity",
        weight="error",
        confidence="low",
        summary="The GPU ran out of memory, and the message gives no sizes to say who held it.",
        quotes=[error],
        maybe=["oom_neighbour"],
    )


def _failed_in_a_pass(facts: Facts, error: Quote) -> bool:
    tracebacks = (one for one in facts.errors if one.start <= error.position < one.end)
    return any(_FRAME_OF_A_PASS.search(facts.document.text, one.start, error.position) for one in tracebacks)


def _failed_opening(facts: Facts, error: Quote) -> Hit | None:
    """The call that opens the card, if it is the one that failed: it must be in the error's line or its traceback."""
    start = min((one.start for one in facts.errors if one.start <= error.position < one.end), default=error.position)
    for hit in facts.hits.named("opening_the_card"):
        is_beside = abs(hit.quote.line - error.line) <= _MAX_LINES_FROM_ERROR
        # deviceQuery names cudaSetDevice when it describes the compute mode.
        if (is_beside or start <= hit.quote.position <= error.position) and "::cudaSetDevice" not in hit.quote.text:
            return hit
    return None


def _too_small(facts: Facts, error: Quote, total: int) -> Cause:
    size, display, loading = map(facts.hits.first, ("card_memory", "drives_display", "loading_the_model"))
    summary = f"The job does not fit the card's {total / GIB:.3g} GiB"
    rows = [table.gpu_rows.get(gpu.index) for table in facts.all_tables[:1] if (gpu := target_of(facts, table, None))]
    return Cause(
        kind="oom_capacity",
        weight="error",
        summary=summary + (", part of which drives the display." if display else "."),
        quotes=[error, *(hit.quote for hit in (loading, size, display) if hit), *rows],
        reasoning=[_WHILE_LOADING] if loading else [],
        fix="Use a smaller or quantized model, a card with more memory, or the CPU." if loading else "",
    )
