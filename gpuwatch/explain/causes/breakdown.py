"""Out of GPU memory, where the message accounts for the whole card, as PyTorch's does."""

from typing import Any

from gpuwatch.explain.causes.cause import Cause
from gpuwatch.explain.facts import Facts
from gpuwatch.explain.readers.shortages import Shortage
from gpuwatch.text import GIB, MIB, counted, format_size, named

# What a process holds outside its allocator. Before CUDA 11.7 loaded kernels lazily, PyTorch's took over 1 GiB.
USUAL_CONTEXT = 1200 * MIB
MAX_CONTEXT = 2 * GIB
_MIN_CONTEXT = 200 * MIB
# Shares of the card. Below them, a desktop's memory or the allocator's ordinary slack would be blamed for a job
# that is simply too big.
MIN_UNLISTED_NEIGHBOUR_FRACTION = 0.2
MIN_LISTED_NEIGHBOUR_FRACTION = 0.1
MIN_FRAGMENTED_FRACTION = 0.1
MIN_PREALLOCATED_FRACTION = 0.7  # JAX claims three quarters of a card, and TensorFlow nearly all of it
WRONG_SHAPE_ABOVE_CARD_SIZES = 10  # a request this many times the card's size comes from a wrong tensor shape

_WRONG_SHAPE = (
    "Check the shapes at the failing line: a request this large usually comes from a wrong broadcast, or from a "
    "matrix of every pair of items. Otherwise work on it in chunks."
)
_ALREADY_EXPANDABLE = (
    "Expandable segments are on already. Keep tensor shapes from changing between steps, call "
    "`torch.cuda.empty_cache()` between phases, or use a smaller batch."
)
_OTHER_RANKS = (
    "Call `torch.cuda.set_device(local_rank)` first in every rank, and load checkpoints with `map_location='cpu'`."
)


def shortage_cause(shortage: Shortage, kind: str, summary: str, **details: Any) -> Cause:
    return Cause(kind=kind, summary=summary, quotes=shortage.quotes, **details)


def larger_than_card(shortage: Shortage, total: int) -> Cause:
    requested = shortage.requested or 0
    summary = f"One request for {format_size(requested)} is more than the whole card's {format_size(total)}."
    return shortage_cause(
        shortage, "oom_capacity", summary, fix=_WRONG_SHAPE if requested > WRONG_SHAPE_ABOVE_CARD_SIZES * total else ""
    )


class MemoryBreakdown:
    """total = live + unused + outside (the allocator, but in this process) + others + free"""

    def __init__(self, shortage: Shortage, facts: Facts) -> None:
        self.shortage, self.hits = shortage, facts.hits
        self.requested, self.total = shortage.requested or 0, shortage.total or 0
        self.free, self.live = shortage.free or 0, shortage.allocated or 0
        self.unused = max(0, shortage.unused or (shortage.reserved or 0) - self.live)
        reserved = self.live + self.unused
        self.holders = [(pid, held) for pid, held in shortage.holders if held <= self.total]
        own = shortage.own if shortage.own and shortage.own <= self.total else None  # WSL reports impossible sizes
        # In a container, the process does not know its own pid and lists itself among the others. It is the smallest
        # entry that can hold its reserved memory, unless it is not listed at all and has the memory that the list
        # leaves over.
        taken = self.total - self.free
        fitting = [(held, pid) for pid, held in self.holders if held >= reserved]
        unlisted = taken - sum(held for _, held in self.holders)
        must_be_listed = unlisted < reserved + _MIN_CONTEXT
        if not own and fitting and (min(fitting)[0] < reserved + MAX_CONTEXT or must_be_listed):
            own, pid = min(fitting)
            self.holders.remove((pid, own))
        self.knows_own = own is not None
        self.outside = max(0, own - reserved if own else min(USUAL_CONTEXT, taken - reserved))
        self.others = max(0, taken - reserved - self.outside)
        # A claim as large as JAX's or TensorFlow's is taken to be that of the framework in this process.
        is_claim_sized = self.others + self.outside >= MIN_PREALLOCATED_FRACTION * self.total
        if is_claim_sized and not own and self.hits.first("jax", "tensorflow"):
            self.outside, self.others = self.outside + self.others, 0

    def cause(self) -> Cause:
        room = min(self.total, self.shortage.allowed or self.total)
        is_limited = room < self.total
        if self.live + self.requested > room:
            return self._too_big()
        if self.free > 2 * self.requested + self.total / 4 and not is_limited:
            return self._refused_with_room()
        # A part is blamed only if it is large and would have covered the shortfall. Fragments need a margin, since they
        # never pack perfectly.
        shortfall = self.requested - (0 if is_limited else self.free)
        neighbour = MIN_LISTED_NEIGHBOUR_FRACTION if self.holders else MIN_UNLISTED_NEIGHBOUR_FRACTION
        min_fragmented = max(MIN_FRAGMENTED_FRACTION * room, min(self.requested, 2 * shortfall))
        min_preallocated = max(MIN_UNLISTED_NEIGHBOUR_FRACTION * self.total + MAX_CONTEXT, shortfall)
        parts = [
            (self.others, max(neighbour * self.total, shortfall), self._neighbour),
            (self.unused, min_fragmented, self._fragmented),
            (self.outside, min_preallocated, self._preallocated),
        ]
        for size, min_size, blame in sorted(parts, key=lambda part: -part[0]):
            if size >= min_size:
                return blame()
        return self._too_big()

    def _explained(self, kind: str, summary: str, note: str = "", **details: Any) -> Cause:
        about = "" if self.knows_own else "about "
        parts = {
            "{} of live tensors": self.live,
            "{} reserved but unused": self.unused,
            about + "{} outside the allocator": self.outside,
            about + "{} in other processes": self.others,
            "{} free": self.free,
        }
        terms = " + ".join(words.format(format_size(size)) for words, size in parts.items() if size >= MIB)
        reasoning = [f"{format_size(self.total)} on the card = {terms}.", note]
        return shortage_cause(self.shortage, kind, summary, reasoning=reasoning, **details)

    def _too_big(self) -> Cause:
        if self.requested > self.total:
            return larger_than_card(self.shortage, self.total)
        held, more = f"Live tensors take {format_size(self.live)}", f"{format_size(self.requested)} more does not fit"
        if self.shortage.allowed and self.requested <= self.free:
            return self._explained(
                "oom_capacity",
                f"The process is limited to {format_size(self.shortage.allowed)} of the card, and "
                f"{format_size(self.live + self.requested)} of tensors does not fit in that.",
                fix="Raise or remove `torch.cuda.set_per_process_memory_fraction`, or use a smaller batch or model.",
            )
        spare = self.free + self.unused
        if spare < self.requested:
            note = "Free and unused memory together are less than the request, so allocator settings cannot help."
        else:
            note = f"Free and unused memory come to {format_size(spare)}, which would hold the request in one piece."
            if not self.hits.first("expandable_segments"):
                note += " PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True may therefore be enough, narrowly."
        return self._explained("oom_capacity", f"{held} of the card's {format_size(self.total)}, and {more}.", note)

    def _fragmented(self) -> Cause:
        return self._explained(
            "oom_fragmentation",
            f"{format_size(self.unused)} is reserved but unused, in pieces that cannot take the "
            f"{format_size(self.requested)} that was asked for.",
            fix=_ALREADY_EXPANDABLE if self.hits.first("expandable_segments") else "",
        )

    def _preallocated(self) -> Cause:
        return self._explained(
            "oom_preallocation",
            f"This process holds {format_size(self.outside)} outside PyTorch, as it does when JAX or TensorFlow is "
            "loaded beside it and claims its share of the card.",
            weight="proof" if self.hits.first("jax", "tensorflow") else "error",
        )

    def _neighbour(self) -> Cause:
        count, pids = len(self.holders), sorted({pid for pid, _ in self.holders})
        who = f"{named('Process', pids, 'Processes')} {'holds' if len(pids) == 1 else 'hold'}"
        are_ranks = count > 1 and len({held for _, held in self.holders}) == 1 and self.others < count * MAX_CONTEXT
        return self._explained(
            "oom_neighbour",
            f"{who if count else 'Something else holds about'} {format_size(self.others)} of the card's "
            f"{format_size(self.total)}; this job's tensors take {format_size(self.live)}.",
            f"{counted(count, 'context')} of one small size are usually the job's other ranks." if are_ranks else "",
            pids=tuple(pids),
            fix=_OTHER_RANKS if are_ranks else "",
        )

    def _refused_with_room(self) -> Cause:
        return self._explained(
            "oom_host",
            f"A request for {format_size(self.requested)} failed with {format_size(self.free)} free on the card, so "
            "the limit is elsewhere: on Windows and WSL, GPU memory must be backed by RAM or the page file.",
            weight="error",
            confidence="low",
            maybe=["oom_fragmentation"],
            fix="Enlarge the page file or WSL's memory, use fewer data loader workers, and check `ulimit -v`.",
        )
