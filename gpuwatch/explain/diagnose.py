"""From pasted text to its causes, likeliest first."""

from collections.abc import Collection, Iterable
from typing import IO

from gpuwatch.explain.catalog import phrases
from gpuwatch.explain.causes.devices import device_causes
from gpuwatch.explain.causes.faults import fault_causes
from gpuwatch.explain.causes.kernels import kernel_causes
from gpuwatch.explain.causes.memory import memory_causes
from gpuwatch.explain.causes.preallocation import preallocation_causes
from gpuwatch.explain.causes.releases import release_causes
from gpuwatch.explain.causes.stack import stack_causes
from gpuwatch.explain.causes.stated import stated_causes
from gpuwatch.explain.causes.tables import table_causes
from gpuwatch.explain.document import Document
from gpuwatch.explain.facts import read_facts
from gpuwatch.explain.intake.decoding import BLOCK, utf8_blocks
from gpuwatch.explain.intake.prefilter import select_excerpts
from gpuwatch.explain.ranking import ranked
from gpuwatch.model.finding import Finding
from gpuwatch.model.snapshot import Snapshot

RULES = (
    release_causes,
    stack_causes,
    memory_causes,
    preallocation_causes,
    device_causes,
    kernel_causes,
    fault_causes,
    table_causes,
    stated_causes,
)


def explain_stream(stream: IO[bytes]) -> list[Finding]:
    """Reads a stream of any size once. Raises UserError if it is not text."""
    return _explain(utf8_blocks(stream), None, ())


def explain_text(text: str, seen: Snapshot | None = None, pids: Collection[int] = ()) -> list[Finding]:
    """`seen` holds a command's GPUs, in CUDA's order, just before its processes `pids` failed with this output."""
    data = text.encode(errors="replace")
    return _explain((data[start : start + BLOCK] for start in range(0, len(data), BLOCK)), seen, pids)


def _explain(blocks: Iterable[bytes], seen: Snapshot | None, pids: Collection[int]) -> list[Finding]:
    facts = read_facts(Document(select_excerpts(blocks, list(phrases()))), seen, pids)
    return ranked((cause for rule in RULES for cause in rule(facts)), seen)
