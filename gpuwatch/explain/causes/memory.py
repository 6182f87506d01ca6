"""Out of GPU memory: too big, fragmented, crowded out or claimed up front.

Most frameworks print only some of the sizes. The rest comes from tables and from the card's name.
"""

from collections.abc import Iterator

from msgspec import structs

from gpuwatch.explain.causes.breakdown import (
    MAX_CONTEXT,
    MIN_FRAGMENTED_FRACTION,
    MIN_PREALLOCATED_FRACTION,
    MemoryBreakdown,
    larger_than_card,
    shortage_cause,
)
from gpuwatch.explain.causes.cause import Cause
from gpuwatch.explain.causes.occupancy import card_sizes, crowded_out, target_of, unexplained_shortage
from gpuwatch.explain.causes.preallocation import LOW_FRACTION
from gpuwatch.explain.facts import Facts
from gpuwatch.explain.readers.shortages import Shortage
from gpuwatch.text import GIB, format_size

JAX_SHARE = 0.75
_SMALLEST_CARD = GIB
USABLE_FRACTION = 0.9  # the rest of a card goes to the context and the libraries' workspaces
_RAISE_THE_SHARE = (
    "Raise the pool's share: `XLA_PYTHON_CLIENT_MEM_FRACTION=.95` for JAX, "
    "`per_process_gpu_memory_fraction` for TensorFlow."
)
_LLAMA_FIX = (
    "Offload fewer layers (`-ngl`), shorten the context (`-c`), use a smaller quantization, or spread the model over "
    "more GPUs (`--split-mode`, `--tensor-split`)."
)


def memory_causes(facts: Facts) -> Iterator[Cause]:
    for shortage in facts.shortages:
        if shortage.total and shortage.free is not None and shortage.allocated is not None and not shortage.from_pool:
            cause = MemoryBreakdown(shortage, facts).cause()
        else:
            cause = _from_partial_sizes(shortage, facts)
        yield _with_gpu(cause, shortage, facts)
    if not facts.shortages:
        yield from unexplained_shortage(facts)


def _with_gpu(cause: Cause, shortage: Shortage, facts: Facts) -> Cause:
    """Messages count GPUs as CUDA does, and findings as nvidia-smi does. A table may also name the neighbour."""
    if cause.kind == "oom_neighbour" and not cause.pids:
        shown = crowded_out(facts, shortage.quotes, shortage.gpu)
        if shown and shown.pids:
            reasoning = [*cause.reasoning, shown.summary]
            return structs.replace(cause, gpus=shown.gpus, pids=shown.pids, quotes=shown.quotes, reasoning=reasoning)
    if cause.gpus or shortage.gpu is None:
        return cause
    gpu = target_of(facts, facts.observed, shortage.gpu) if facts.observed else None
    return structs.replace(cause, gpus=(gpu.index if gpu else facts.launch.physical(shortage.gpu),))


def _from_partial_sizes(shortage: Shortage, facts: Facts) -> Cause:
    sizes = [shortage.total] if shortage.total else card_sizes(facts, shortage.gpu)
    if sizes and (shortage.requested or 0) > max(sizes):
        return larger_than_card(shortage, max(sizes))
    total = min(sizes, default=None)
    if shortage.from_pool:
        cause = _pool_too_small(shortage, facts, total) or _pool_denied(shortage, facts, total) or _in_pool(shortage)
    else:
        cause = _taken_by_others(shortage, facts, total)
    held = shortage.allocated or shortage.reserved or 0
    if not cause and held < (total or 0) / 2:
        cause = crowded_out(facts, shortage.quotes, shortage.gpu, shortage.requested or 0)
        # TensorFlow preallocates the card, so the one holder is probably this job: beside another's claim, it would
        # have failed before its first tensor.
        if cause and len(cause.pids) == 1 and cause.weight != "proof" and facts.hits.first("tensor_did_not_fit"):
            cause = None
    return cause or _did_not_fit(shortage, facts)


def _taken_by_others(shortage: Shortage, facts: Facts, total: int | None) -> Cause | None:
    """CuPy says what it holds, and llama.cpp what was free before it loaded anything."""
    if shortage.allocated is not None and shortage.requested and not shortage.allowed:
        needed = shortage.allocated + shortage.requested
        if needed < (total / 2 if total else _SMALLEST_CARD) and not facts.all_tables:
            summary = f"The job could not get {format_size(needed)} in all, so something else seems to fill the card."
            return shortage_cause(shortage, "oom_neighbour", summary, weight="error", maybe=["oom_capacity"])
    if total and shortage.free is not None and shortage.free < total / 2 and facts.hits.first("llama_cpp"):
        summary = f"Only {format_size(shortage.free)} of the card's {format_size(total)} was free when the job started."
        return shortage_cause(shortage, "oom_neighbour", summary)
    return None


def _did_not_fit(shortage: Shortage, facts: Facts) -> Cause:
    if not shortage.requested:
        return shortage_cause(
            shortage, "oom_capacity", "The job's tensors outgrew the memory that it has.", weight="error"
        )
    held = shortage.allocated or shortage.reserved or shortage.used
    summary = f"A request for {format_size(shortage.requested)} did not fit on the card"
    if held:
        summary += f", on top of {format_size(held)} in use"
    if shortage.free is not None and not shortage.from_pool:
        summary += f", with {format_size(shortage.free)} free"
    is_convincing = shortage.requested >= GIB or shortage.allocated or shortage.pool
    return shortage_cause(
        shortage,
        "oom_capacity",
        f"{summary}.",
        weight="error",
        fix=_LLAMA_FIX if facts.hits.first("llama_cpp") else "",
        maybe=[] if is_convincing else ["oom_neighbour"],
    )


def _pool_too_small(shortage: Shortage, facts: Facts, total: int | None) -> Cause | None:
    """The card had room, and the framework's share of it did not."""
    requested, pool = shortage.requested or 0, shortage.pool
    fraction = facts.hits.first("memory_fraction")
    if not total:
        if fraction and float(share := fraction.captures["fraction"]) <= LOW_FRACTION:
            summary = f"The framework was told to keep to {share} of the card, and that pool ran out."
            quotes = [*shortage.quotes, fraction.quote]
            return Cause(kind="oom_preallocation", weight="error", summary=summary, quotes=quotes, fix=_RAISE_THE_SHARE)
        return None
    if not pool and (fraction or facts.hits.first("jax")):
        pool = int(total * (float(fraction.captures["fraction"]) if fraction else JAX_SHARE))
    needed = requested + (shortage.allocated or 0)
    if pool and (fraction or pool >= MIN_PREALLOCATED_FRACTION * total) and pool < needed < USABLE_FRACTION * total:
        return shortage_cause(
            shortage,
            "oom_preallocation",
            f"The framework keeps to a pool of {format_size(pool)}, so {format_size(requested)} more failed although "
            f"the card has {format_size(total)}.",
            fix=_RAISE_THE_SHARE,
        )
    return None


def _pool_denied(shortage: Shortage, facts: Facts, total: int | None) -> Cause | None:
    """The framework could not have its usual share of the card."""
    found = min((size for size in (shortage.pool, shortage.free) if size is not None), default=None)
    if total and found is not None and total - found > max(total / 2, MAX_CONTEXT):
        summary = f"The framework found only {format_size(found)} of the card's {format_size(total)} free at its start."
        return None if facts.hits.first("memory_fraction") else shortage_cause(shortage, "oom_neighbour", summary)
    # When its pool is refused, JAX asks for a tenth less each time, and runs with what it gets.
    refusals = facts.hits.named("pool_refused")
    claim = refusals[0].number("requested") if len(refusals) > 1 else None
    jax_preallocates = facts.hits.first("jax") and not facts.hits.first("takes_as_needed")
    if jax_preallocates and claim and claim > (shortage.requested or 0):
        return shortage_cause(
            shortage,
            "oom_preallocation",
            f"JAX could not claim its {format_size(claim)} of the card, as when another process has claimed it first, "
            "and the smaller pool that it got ran out.",
            weight="error",
            maybe=["oom_neighbour"],
            fix="Give each process a share with `XLA_PYTHON_CLIENT_MEM_FRACTION`, or a GPU of its own.",
        )
    return None


def _in_pool(shortage: Shortage) -> Cause | None:
    requested, pool, live = shortage.requested or 0, shortage.pool, shortage.allocated
    if not pool or live is None:
        return None
    if requested and pool - live >= max(requested, 2 * MIN_FRAGMENTED_FRACTION * pool):
        return shortage_cause(
            shortage,
            "oom_fragmentation",
            f"{format_size(pool - live)} of the framework's {format_size(pool)} pool is unused, in pieces that cannot "
            f"take {format_size(requested)}.",
            fix="Set `TF_GPU_ALLOCATOR=cuda_malloc_async`; for JAX, leave preallocation on.",
        )
    summary = (
        f"Live tensors take {format_size(live)} of the framework's {format_size(pool)}, and the next does not fit."
    )
    return shortage_cause(shortage, "oom_capacity", summary)
