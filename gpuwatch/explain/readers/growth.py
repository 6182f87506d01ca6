"""Reads the memory readings that a program logs step after step."""

import re
from collections.abc import Iterator
from itertools import islice

from msgspec import Struct

from gpuwatch.explain.document import Document, Quote
from gpuwatch.explain.phrases import parse_size
from gpuwatch.explain.readers.table import PastedTable

_READING = re.compile(
    r"(?P<label>(?:mem|alloc|reserved|cached|vram|gpu|(?:current|used)(?=[:= ]{1,3}\d))"
    r"[a-z_.()/\[\] -]{0,40}?(?:\d{1,2}\)?:? [a-z :]{1,24}?)??)"
    r"[:= ]{1,3}(?P<value>\d[\d,]{0,14}(?:\.\d{1,16})?)\s?(?P<unit>[kmg]i?b|[mg]\b|bytes)?(?![\d.%/])"
)
# The machine's RAM is not the card's, and memory is meant to grow while a model loads or a sweep tries larger sizes.
_NOT_A_LEAK = re.compile(r"cpu|\bram\b|rss|host|system|load|layer|shard|block|batch.?size|\bbs\b|seq|length|chunk|bfc_")
_NUMBER = re.compile(r"[\d.,]+")
_MAX_READINGS = 5000
_CONTEXT_CHARS = 160
_SERIES_KEY_CHARS = 12  # characters before a label that tell one series from another


class Series(Struct, frozen=True):
    values: list[float]
    rows: list[Quote]  # the first and the last
    in_bytes: bool
    is_free: bool = False  # it counts what is left, so a leak makes it fall
    gpu: int | None = None


def read_series(document: Document, tables: list[PastedTable]) -> Iterator[Series]:
    groups: dict[tuple[str, str], list[re.Match[str]]] = {}
    for match in islice(_READING.finditer(document.lower), _MAX_READINGS):
        before = document.around(match.start(), match.end(), _CONTEXT_CHARS)[0].lower()
        if _is_memory(match, before):
            groups.setdefault((_NUMBER.sub("", before)[-_SERIES_KEY_CHARS:].strip(), match["label"]), []).append(match)
    for (_, label), matches in groups.items():
        before = document.around(*matches[0].span(), _CONTEXT_CHARS)[0].lower()
        if len(matches) > 2 and not _NOT_A_LEAK.search(before + label):
            in_bytes = all(match["unit"] for match in matches)
            values = [
                parse_size(match["value"] + match["unit"]) if in_bytes else float(match["value"].replace(",", ""))
                for match in matches
            ]
            rows = [document.quote(*match.span()) for match in (matches[0], matches[-1])]
            is_free = bool(re.search("free|avail", before[-_SERIES_KEY_CHARS:] + label))
            yield Series(values, rows, in_bytes, is_free)
    yield from _across_tables(tables)


def _is_memory(reading: re.Match[str], before: str) -> bool:
    # These labels could count anything, so the line must mention GPU memory.
    if reading["label"].startswith(("current", "used")):
        return "vram" in before or bool("mem" in before and re.search("gpu|cuda", before))
    return bool(re.search("mem|alloc|reserved|cached|vram", reading["label"]) or reading["unit"])


def _across_tables(tables: list[PastedTable]) -> Iterator[Series]:
    by_gpu: dict[int, list[tuple[float, Quote]]] = {}
    for table in tables:
        for gpu in table.snapshot.gpus:
            if gpu.memory_used and gpu.index in table.gpu_rows:
                by_gpu.setdefault(gpu.index, []).append((gpu.memory_used, table.gpu_rows[gpu.index]))
    for index, readings in by_gpu.items():
        yield Series([used for used, _ in readings], [readings[0][1], readings[-1][1]], in_bytes=True, gpu=index)
