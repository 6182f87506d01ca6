"""Which GPU a job may have: numbering, visibility, exclusive mode and ranks that share one."""

import re
from collections.abc import Iterator
from itertools import chain, islice

from gpuwatch.explain.causes.cause import Cause
from gpuwatch.explain.causes.occupancy import target_of
from gpuwatch.explain.document import Quote
from gpuwatch.explain.facts import Facts
from gpuwatch.explain.readers.hits import Hit
from gpuwatch.explain.readers.stack import Quoted
from gpuwatch.explain.readers.table import MAX_GPUS
from gpuwatch.model.gpu import Gpu
from gpuwatch.ownership.visible_devices import VisibleDevices, read_in_order
from gpuwatch.text import counted, listed, named


def device_causes(facts: Facts) -> Iterator[Cause]:
    visible = _visible(facts)
    error = facts.hits.first("invalid_ordinal", "no_device", "unknown_at_start")
    if error and visible and not visible.devices and facts.launch.visible:
        value = facts.launch.visible.value or '""'
        yield Cause(
            kind="invalid_ordinal" if visible.invalid else "no_device",
            summary=f"CUDA_VISIBLE_DEVICES={value} leaves the job no GPU, because {visible.problem}.",
            quotes=[error.quote, facts.launch.visible.quote, count.quote if (count := _installed(facts)) else None],
            fix="List each GPU once in `CUDA_VISIBLE_DEVICES`."
            if visible.invalid
            else "Set `CUDA_VISIBLE_DEVICES` to numbers that `nvidia-smi -L` lists, which start at 0, or unset it.",
            replaces=[] if visible.invalid else ["invalid_ordinal"],
        )
    elif error := facts.hits.first("invalid_ordinal"):
        # The first explanation that fits is the only one given.
        causes = chain(_renumbered(facts, error), _out_of_range(facts, error, visible), _after_work(facts, error))
        yield from islice(causes, 1)
    yield from _busy(facts)
    yield from _duplicate_gpu(facts, visible)


def _installed(facts: Facts) -> Quoted[int] | None:
    """How many GPUs the machine has."""
    if counts := [hit for hit in facts.hits.named("device_count") if hit.number("count")]:
        return Quoted(counts[0].number("count"), counts[0].quote)
    for table in facts.all_tables:
        if table is facts.observed and table.snapshot.gpus and not facts.launch.visible:
            return Quoted(len(table.snapshot.gpus), None)
        if table.gpu_rows:
            last = table.snapshot.gpus[-1].index
            return Quoted(last + 1, table.name_rows.get(last))
    listing = facts.hits.named("device_listing")
    return Quoted((listing[-1].number("gpu")) + 1, listing[-1].quote) if listing else None


def _visible(facts: Facts) -> VisibleDevices | None:
    """None where the variable is not shown, or names devices by UUIDs that the text does not list."""
    if not facts.launch.visible or facts.launch.visible.value.startswith(("GPU-", "MIG-")):
        return None
    installed = _installed(facts)
    count = min(installed.value, MAX_GPUS) if installed else MAX_GPUS
    return read_in_order(facts.launch.visible.value, [Gpu(index=index, uuid=str(index)) for index in range(count)])


def _renumbered(facts: Facts, error: Hit) -> Iterator[Cause]:
    """The program was given nvidia-smi's GPU numbers, but CUDA renumbers the visible GPUs from 0."""
    visible, asked, numbers = facts.launch.visible, facts.launch.asked, facts.launch.visible_numbers
    if asked:
        wanted, flag, quote = asked.value.devices, asked.value.flag, asked.quote
    elif in_code := next((hit for hit in facts.hits.reading("ordinal") if hit.number("ordinal")), None):
        wanted, flag, quote = (in_code.number("ordinal"),), "cuda:", in_code.quote
    else:
        return
    if not visible or not numbers or max(wanted) < len(numbers) or not set(wanted) <= set(numbers):
        return
    typed = flag + ",".join(str(numbers.index(number)) for number in wanted) + ("]" if flag.endswith("[") else "")
    yield Cause(
        kind="invalid_ordinal",
        summary=f"CUDA renumbers the visible {named('GPU', numbers)} as "
        f"{listed(range(len(numbers)))}, so inside the job there is no GPU {max(wanted)}.",
        quotes=[error.quote, visible.quote, quote],
        fix=f"Keep `CUDA_VISIBLE_DEVICES={visible.value}` and use `{typed}`. Unsetting the "
        "variable also works, but lets the job leak onto GPU 0.",
        gpus=tuple(numbers),
    )


def _seen_count(facts: Facts, visible: VisibleDevices | None) -> Quoted[int] | None:
    if reported := facts.hits.reading("count", "invalid_ordinal", "ordinal_values"):
        return Quoted(reported[0].number("count"), reported[0].quote)
    if visible and facts.launch.visible:
        return Quoted(len(visible.devices), facts.launch.visible.quote)
    return _installed(facts)


def _out_of_range(facts: Facts, error: Hit, visible: VisibleDevices | None) -> Iterator[Cause]:
    launch, count = facts.launch, _seen_count(facts, visible)
    if not count or not count.value:
        return
    sees = f"the job sees only {counted(count.value, 'GPU')}"
    asked = [Quoted(hit.number("ordinal"), hit.quote) for hit in facts.hits.reading("ordinal")]
    asked += [Quoted(max(launch.asked.value.devices), launch.asked.quote)] if launch.asked else []
    if launch.ranks and launch.ranks.value > count.value:
        yield Cause(
            kind="invalid_ordinal",
            summary=f"{launch.ranks.value} ranks were started, each on the GPU of its own number, and {sees}.",
            quotes=[error.quote, launch.ranks.quote, count.quote],
            fix=f"Start {counted(count.value, 'rank')} on this node, or make {launch.ranks.value} GPUs visible.",
        )
    elif beyond := next((number for number in asked if number.value >= count.value), None):
        checkpoint = "deserialize" in error.quote.text
        yield Cause(
            kind="invalid_ordinal",
            summary=f"The {'checkpoint was saved on' if checkpoint else 'program asked for'} GPU "
            f"{beyond.value}, and {sees}, numbered from 0.",
            quotes=[error.quote, beyond.quote, count.quote],
            fix="Load it with `torch.load(path, map_location='cpu')`."
            if checkpoint
            else f"Use a GPU number below {count.value}.",
        )


def _after_work(facts: Facts, error: Hit) -> Iterator[Cause]:
    """A wrong GPU number fails at the first call. Later, Thrust and CUB give this error for a kernel that crashed."""
    steps = [step for step in facts.timeline.progress.steps if step.position < error.quote.position]
    has_worked = any(float(step.value) > 1 and not step.counter.startswith("/") for step in steps)
    is_from_cuda = re.search(r"(?i)invalid device ordinal|cudaErrorInvalidDevice", error.quote.text)
    if has_worked and is_from_cuda and not facts.hits.reading("ordinal"):
        yield Cause(
            kind="kernel_fault",
            weight="error",
            confidence="low",
            summary="CUDA reports an invalid device after the job had worked on its GPUs, so their numbers were right. "
            "More likely a kernel crashed, and a later call reports that wrongly.",
            quotes=[error.quote, facts.document.quote(steps[-1].position, steps[-1].position + 1)],
            maybe=["hardware_fault"],
            replaces=["invalid_ordinal"],
        )


def _busy(facts: Facts) -> Iterator[Cause]:
    if not (error := facts.hits.first("device_busy", "exclusive_refusal", "no_device", "invalid_ordinal")):
        yield from _busy_as_shortage(facts)
        return
    # The driver's own API calls a GPU that is taken an invalid device.
    refused = error.name in ("device_busy", "exclusive_refusal") or "CUDA_ERROR_INVALID_DEVICE" in error.quote.text
    for table in facts.all_tables:
        gpu = target_of(facts, table, None)
        if not gpu or not (gpu.compute_mode == "prohibited" or (refused and gpu.compute_mode == "exclusive_process")):
            continue
        pids = tuple(a.pid for a in gpu.allocations or () if a.kind != "graphics" and a.pid not in facts.own_pids)
        holder = f"process {listed(pids)}" if pids else "another process"
        admits = "no process" if gpu.compute_mode == "prohibited" else f"one process at a time, and {holder} has it"
        yield Cause(
            kind="device_busy",
            summary=f"GPU {gpu.index}'s compute mode admits {admits}.",
            quotes=[error.quote, table.gpu_rows.get(gpu.index), facts.launch.visible and facts.launch.visible.quote],
            replaces=["invalid_ordinal"],
            gpus=(gpu.index,),
            pids=pids,
        )
        return
    if refused and (mode := facts.hits.first("exclusive_mode")):
        summary = "The GPU's compute mode admits one process at most, and this one was not the first."
        yield Cause(kind="device_busy", summary=summary, quotes=[error.quote, mode.quote], replaces=["invalid_ordinal"])


def _busy_as_shortage(facts: Facts) -> Iterator[Cause]:
    """Some drivers refuse a second process as out of memory."""
    if facts.shortages or not (error := facts.hits.first("out_of_memory")):
        return
    for table in facts.all_tables[:1]:
        gpu = target_of(facts, table, None)
        if not gpu or gpu.compute_mode != "exclusive_process" or (gpu.memory_used or 0) > (gpu.memory_total or 0) / 2:
            return
        if pids := tuple(a.pid for a in gpu.allocations or () if a.kind == "compute" and a.pid not in facts.own_pids):
            yield Cause(
                kind="device_busy",
                weight="error",
                summary=f"GPU {gpu.index} has room, but admits one process at a time, and process {pids[0]} has it.",
                quotes=[error.quote, table.gpu_rows.get(gpu.index)],
                replaces=["oom_capacity", "oom_neighbour"],
                gpus=(gpu.index,),
                pids=pids,
            )


def _duplicate_gpu(facts: Facts, visible: VisibleDevices | None) -> Iterator[Cause]:
    if not (error := facts.hits.first("duplicate_gpu", "nccl_invalid_usage")):
        return
    ranks, count = facts.launch.ranks, _seen_count(facts, visible)
    summary, reasoning = "", []
    quotes: list[Quote | None] = [error.quote]
    if ranks and count and ranks.value > count.value > 0:
        summary = "There are more ranks than GPUs, and NCCL allows one rank on a GPU."
        quotes += [ranks.quote, count.quote]
        reasoning = [f"{ranks.value} ranks were started on {counted(count.value, 'GPU')}."]
    if pairs := facts.hits.named("duplicate_values"):
        bus = pairs[0].captures["device"]
        sharing = {pair.number(end) for pair in pairs if pair.captures["device"] == bus for end in ("rank", "peer")}
        which = listed(sorted(sharing))
        summary = f"Ranks {which} took the same GPU (bus id {bus}), and NCCL allows one rank on a GPU."
    if summary:
        yield Cause(kind="duplicate_gpu", summary=summary, quotes=quotes, reasoning=reasoning)
