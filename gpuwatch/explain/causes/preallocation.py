"""Memory that is claimed up front, and memory that grows step after step."""

from collections.abc import Iterator
from itertools import pairwise

from gpuwatch.explain.causes.cause import Cause
from gpuwatch.explain.facts import Facts
from gpuwatch.explain.readers.growth import Series
from gpuwatch.explain.readers.table import PastedTable
from gpuwatch.text import GIB, MIB, counted, format_size, listed, named

# More than this share of a card, and more than a desktop takes, is another job.
MIN_NEIGHBOUR_FRACTION = 0.3
MAX_DESKTOP_BYTES = 2 * GIB
# A configured share of the card at or below the first starves the job. From the second up, it leaves none for peaks.
LOW_FRACTION = 0.5
HIGH_FRACTION = 0.97
MIN_CUDNN_FREE_BYTES = 600 * MIB  # cuDNN needs this much to load its kernels
# JAX takes 75% of a card and a context; TensorFlow 90% and more.
CLAIMED_SHARES = ((0.745, 0.79), (0.88, 1.0))
# How far one process's shares of several cards may differ. Preallocated shares match; a split model's never quite do.
_SIMILAR_MAX_SPREAD, _IDENTICAL_MAX_SPREAD = 0.03, 0.002
_MIN_LEAK_RISES = 4
_MIN_GROWTH_FRACTION = 0.1  # of the first reading; a quarter of that if memory then ran out
_MIN_LEAK_BYTES = 16 * MIB


def preallocation_causes(facts: Facts) -> Iterator[Cause]:
    yield from _server_start(facts)
    yield from _kv_cache(facts)
    yield from _whole_card(facts)
    yield from _room_for_cudnn(facts)
    for table in facts.tables[-1:]:
        yield from _claimed_cards(facts, table)
        yield from _claimed_without_process_list(facts, table)
    for series in facts.series:
        yield from _leak(facts, series)


def _server_start(facts: Facts) -> Iterator[Cause]:
    if not (hit := facts.hits.first("vllm_startup")):
        return
    free, total, wanted = (hit.number(name) for name in ("free", "total", "requested"))
    taken = total - free
    asks = (
        f"vLLM asks for {hit.captures['fraction']} of the card, {format_size(wanted)}, and {format_size(free)} is free."
    )
    if taken > max(MIN_NEIGHBOUR_FRACTION * total, MAX_DESKTOP_BYTES):
        yield Cause(
            kind="oom_neighbour",
            summary=f"{format_size(taken)} of the card's {format_size(total)} was taken before vLLM started.",
            quotes=[hit.quote],
            reasoning=[asks, "A lower fraction helps only if the model fits in what is left."],
        )
    elif total:
        yield Cause(
            kind="oom_preallocation",
            summary=f"vLLM's share of the card is {format_size(wanted - free)} more than is free, on a card "
            "that is mostly empty.",
            quotes=[hit.quote],
            reasoning=[asks],
            fix=f"Start it with `--gpu-memory-utilization {max(1, int(free / total * 100) - 2) / 100}`.",
        )


def _kv_cache(facts: Facts) -> Iterator[Cause]:
    if not (error := facts.hits.first("no_room_for_cache")):
        return
    by_field = {name: hit for hit in reversed(facts.hits.named("cache_values")) for name in hit.captures}
    # vLLM counts what other processes hold as its own "non-torch" memory.
    numbers = {name: hit.number(name) for name, hit in by_field.items()}
    foreign, total = numbers.get("held", 0), numbers.get("total", 0)
    if total and foreign > max(MIN_NEIGHBOUR_FRACTION * total, MAX_DESKTOP_BYTES):
        yield Cause(
            kind="oom_neighbour",
            summary=f"{format_size(foreign)} of the card's {format_size(total)} is held outside the server, which "
            "leaves no room for its KV cache.",
            quotes=[error.quote, by_field["held"].quote],
            replaces=["oom_capacity"],
        )
    elif (share := by_field.get("fraction")) and float(share.captures["fraction"]) <= LOW_FRACTION:
        yield Cause(
            kind="oom_preallocation",
            summary=f"The server may use only {share.captures['fraction']} of the card, which leaves no room "
            "for its KV cache.",
            quotes=[error.quote, share.quote],
            fix="Raise `--gpu-memory-utilization`, or lower `--max-model-len`.",
            replaces=["oom_capacity"],
        )
    elif tokens := by_field.get("limit"):
        yield Cause(
            kind="oom_capacity",
            summary=f"Beside the weights, the KV cache has room for {tokens.captures['limit']} tokens, and one "
            f"request may need {tokens.captures['needed']}.",
            quotes=[error.quote],
            fix=f"Start it with `--max-model-len {tokens.captures['limit']}`, or use a quantized model or more GPUs.",
        )


def _whole_card(facts: Facts) -> Iterator[Cause]:
    """A server that was told to fill the card fails later, in whatever it did not measure."""
    shares = facts.hits.reading("fraction", "cache_values")
    if not shares or float(shares[-1].captures["fraction"]) < HIGH_FRACTION or facts.hits.first("loading_the_model"):
        return
    if error := facts.hits.first("torch_shortage", "out_of_memory"):
        yield Cause(
            kind="oom_preallocation",
            weight="error",
            summary=f"The server claims {shares[-1].captures['fraction']} of the card, which leaves nothing for peaks.",
            quotes=[error.quote, shares[-1].quote],
            fix="Lower `--gpu-memory-utilization` to 0.9.",
            underlies=["oom_capacity"],
        )


def _room_for_cudnn(facts: Facts) -> Iterator[Cause]:
    if not (hit := facts.hits.first("room_for_cudnn")):
        return
    error = facts.hits.first("no_room_for_libraries", "cudnn_would_not_start", "library_would_not_start")
    free = hit.number("free")
    if error and free < MIN_CUDNN_FREE_BYTES:
        summary = f"The framework's claim on the card left {format_size(free)} free, too little for cuDNN to start."
        yield Cause(kind="oom_preallocation", summary=summary, quotes=[error.quote, hit.quote])
    elif error:
        yield Cause(
            kind="library_mismatch",
            weight="error",
            summary=f"cuDNN did not start with {format_size(free)} free, so it is the library and not the memory.",
            quotes=[error.quote, hit.quote],
            replaces=["oom_preallocation"],
        )


def _claimed_cards(facts: Facts, table: PastedTable) -> Iterator[Cause]:
    """One process with the same large share of several cards, of which it computes on at most one."""
    framework = facts.hits.first("tensorflow", "jax")
    claims: dict[int, dict[int, float]] = {}
    for gpu in table.snapshot.gpus:
        for allocation in gpu.allocations or ():
            if allocation.memory_used and gpu.memory_total and _is_claim(allocation.memory_used, gpu.memory_total):
                claims.setdefault(allocation.pid, {})[gpu.index] = allocation.memory_used / gpu.memory_total
    loads = {gpu.index: gpu.utilization for gpu in table.snapshot.gpus}
    for pid, shares in claims.items():
        idle = [index for index in shares if loads[index] == 0]
        spread = max(shares.values()) - min(shares.values())
        several = len(shares) > 1 and spread < _SIMILAR_MAX_SPREAD and len(idle) >= len(shares) - 1
        is_convincing = framework or len(idle) < len(shares) or spread < _IDENTICAL_MAX_SPREAD
        if (several and is_convincing) or (framework and idle and len(shares) == 1):
            working = listed(index for index in shares if index not in idle)
            yield Cause(
                kind="oom_preallocation",
                weight="state",
                confidence="high" if framework and several else "medium",
                summary=f"Process {pid} has claimed {min(shares.values()):.0%} of {counted(len(shares), 'card')} and "
                f"computes on {f'GPU {working}' if working else 'none'}, as TensorFlow and JAX do by default.",
                quotes=[table.process_rows[index, pid] for index in shares] + [table.gpu_rows.get(idle[0])],
                fix=f"Start it with `CUDA_VISIBLE_DEVICES={working or min(shares)}`, and with "
                "`TF_FORCE_GPU_ALLOW_GROWTH=true` for TensorFlow or `XLA_PYTHON_CLIENT_PREALLOCATE=false` for JAX.",
                replaces=["idle_holder"],
                gpus=tuple(shares),
                pids=(pid,),
            )


def _claimed_without_process_list(facts: Facts, table: PastedTable) -> Iterator[Cause]:
    """For a table with no process list: idle cards that are as full as TensorFlow or JAX leaves them."""
    framework = facts.hits.first("tensorflow", "jax")
    gpus = [
        gpu.index
        for gpu in table.snapshot.gpus
        if gpu.allocations is None and gpu.utilization == 0 and _is_claim(gpu.memory_used, gpu.memory_total)
    ]
    if framework and gpus:
        yield Cause(
            kind="oom_preallocation",
            weight="state",
            confidence="low",
            summary=f"Most of {named('GPU', gpus)} is taken with no work going on, as TensorFlow and JAX claim it "
            "by default.",
            quotes=[*table.rows_of(gpus), framework.quote],
            gpus=tuple(gpus),
        )


def _is_claim(used: int | None, total: int | None) -> bool:
    return any(low <= (used or 0) / (total or float("inf")) <= high for low, high in CLAIMED_SHARES)


def _leak(facts: Facts, series: Series) -> Iterator[Cause]:
    values = [-value for value in series.values] if series.is_free else series.values
    steps = [later - earlier for earlier, later in pairwise(values)]
    # The first step loads the model and its optimizer, and a warm-up flattens out. A leak does neither.
    growth, late_growth = sum(steps[1:]), sum(steps[len(steps) // 2 + 1 :])
    rises, falls = sum(step > 0 for step in steps), sum(step < 0 for step in steps)
    is_steady = rises >= _MIN_LEAK_RISES and falls <= rises / 4
    has_levelled_off = late_growth < growth / 5
    if not is_steady or has_levelled_off or growth <= 0:
        return
    failed = facts.shortages or facts.hits.first("out_of_memory")
    min_growth = _MIN_GROWTH_FRACTION * abs(values[1]) / (4 if failed else 1)
    if growth < min_growth or (series.in_bytes and growth < _MIN_LEAK_BYTES):
        return
    first, last = (
        format_size(value) if series.in_bytes else f"{value:g}" for value in (series.values[0], series.values[-1])
    )
    what = "Free GPU memory falls" if series.is_free else "GPU memory in use grows"
    yield Cause(
        kind="memory_leak",
        weight="error" if failed else "state",
        confidence="medium",
        summary=f"{what} steadily, from {first} to {last} over {len(values)} "
        f"readings{', until it runs out' if failed else ''}.",
        quotes=series.rows,
        gpus=() if series.gpu is None else (series.gpu,),
    )
