"""Kernels that ask for too much, and collectives that time out."""

import math
from collections.abc import Iterator

from gpuwatch.explain.causes.cause import Cause
from gpuwatch.explain.facts import Facts
from gpuwatch.explain.readers.hits import Hit
from gpuwatch.text import counted, format_duration, listed, named

MAX_THREADS = 1024
REGISTERS_PER_BLOCK = 65536
_HALF_REGISTER_ARCHS = {32, 53, 62}  # the Jetson TK1, TX1, Nano and TX2
_KEPLER = 30  # cards before Kepler also have half as many registers
_WARP = 32
_MAX_RANKS = 1024
_REGISTER_STEP = 8  # a thread's registers are handed out in eights
_TUNE_AGAIN = (
    "Tune again with more trials, so that valid schedules are found, and reject invalid ones with TVM's "
    "`VerifyGPUCode` pass; or give the schedule fewer threads in a block."
)


def kernel_causes(facts: Facts) -> Iterator[Cause]:
    if error := facts.hits.first("out_of_resources", "invalid_configuration", "invalid_launch_value"):
        yield from _launch(facts, error)
    if error := facts.hits.first("collective_timeout"):
        yield from _collective(facts, error)


def _launch(facts: Facts, error: Hit) -> Iterator[Cause]:
    by_field = {name: hit for hit in facts.hits.named("launch_values") for name in hit.captures}
    block = by_field.get("x") or by_field.get("threads")
    threads = math.prod(map(int, block.captures.values())) if block else 0
    tuned = facts.hits.first("tvm")
    fix = _TUNE_AGAIN if tuned else ""
    if block and threads > MAX_THREADS:
        yield Cause(
            kind="launch_resources",
            summary=f"The kernel was launched with {threads} threads in a block, and CUDA allows {MAX_THREADS}.",
            quotes=[error.quote, block.quote],
            fix=fix or f"Use blocks of at most {MAX_THREADS} threads.",
        )
        return
    if block and (used := by_field.get("registers")):
        registers, limit = used.number("registers"), _register_limit(facts, by_field)
        rounded = math.ceil(registers / _REGISTER_STEP) * _REGISTER_STEP
        if rounded * threads > limit:
            yield Cause(
                kind="launch_resources",
                summary=f"{registers} registers for each of {threads} threads is more than the {limit} that a "
                "block has on this card; this is not about GPU memory.",
                quotes=[error.quote, used.quote, block.quote],
                reasoning=[
                    f"{registers} registers, rounded up to {rounded}, times {threads} threads = {rounded * threads}."
                ],
                fix=f"Launch at most {limit // rounded // _WARP * _WARP} threads in a block, or compile with "
                f"`-maxrregcount={limit // threads // _REGISTER_STEP * _REGISTER_STEP}`.",
            )
            return
    if tuned:
        card = next((f"the {card.name}" for card, _ in facts.stack.cards), "the card")
        yield Cause(
            kind="launch_resources",
            summary=f"A TVM schedule asks for more registers or threads in one block than {card} has; this is "
            "not about GPU memory.",
            quotes=[error.quote, *(quote for _, quote in facts.stack.cards[:1])],
            fix=fix,
        )


def _register_limit(facts: Facts, by_field: dict[str, Hit]) -> int:
    if "limit" in by_field:
        return by_field["limit"].number("limit") or REGISTERS_PER_BLOCK
    targets = [capability[0] * 10 + capability[1] for capability, _ in facts.stack.capabilities]
    if "arch" in by_field:
        targets = [by_field["arch"].number("arch")]
    is_small = any(target in _HALF_REGISTER_ARCHS or target < _KEPLER for target in targets)
    return REGISTERS_PER_BLOCK // 2 if is_small else REGISTERS_PER_BLOCK


def _collective(facts: Facts, error: Hit) -> Iterator[Cause]:
    def values(field: str) -> list[int | str]:
        return sorted({hit.captures[field] for hit in facts.hits.reading(field, "collective_values")})

    ranks, operations, numbers, limits = map(values, ("rank", "operation", "seq", "milliseconds"))
    if not limits:
        return
    who = named("Rank", ranks) if ranks else "Ranks"
    what = f"{listed(operations) or 'a collective'}{f' number {listed(numbers)}' if numbers else ''}"
    # Ranks enqueue collectives long before they run, so the number of the one that timed out says nothing of this.
    completed = min((hit.number("n") for hit in facts.hits.named("last_collective")), default=None)
    reasoning = []
    if len(operations) > 1 or len(numbers) > 1:
        reasoning.append("The ranks were in different collectives, so their code took different paths.")
    elif (completed is not None and completed < 1) or (numbers and int(numbers[0]) <= 2):
        reasoning.append("The job's first collective never finished, which points to the set-up or the network.")
    elif completed:
        reasoning.append(f"{counted(completed, 'collective')} had worked, so the set-up is sound.")
    highest_rank = int(ranks[-1]) if ranks else -1
    size = facts.launch.ranks.value if facts.launch.ranks else highest_rank + 1
    if len(ranks) > 1 and (silent := [rank for rank in range(min(size, _MAX_RANKS)) if rank not in ranks]):
        reasoning.append(f"No timeout is shown for {named('rank', silent)}: look there first.")
    yield Cause(
        kind="collective_timeout",
        weight="aftermath",
        confidence="high",
        summary=f"{who} waited {format_duration(int(limits[0]) / 1000)} in {what} for a rank that never joined.",
        quotes=[error.quote],
        reasoning=reasoning,
    )
