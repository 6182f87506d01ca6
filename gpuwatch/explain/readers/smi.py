"""Reads the boxed tables of nvidia-smi, from driver 304 to today's, and of nvitop.

Rows are found by their cells, not by their columns, so spacing and line breaks do not matter.
"""

import re
from collections.abc import Iterator

from gpuwatch.explain.document import Document
from gpuwatch.explain.readers.table import SIZE, PastedTable, TableBuilder, compute_mode_in, number_in, size_in
from gpuwatch.model.gpu import Allocation

_UNKNOWN = r"ERR!|N/A|Unknown\sError|Not\sSupported|Insufficient\sPermissions|Function\sNot\sFound|GPU\sis\slost"
_TYPE = r"C\+G|M\+C|[CGMOX]"
_EVENT = re.compile(
    rf"""\|\s?(?:
      (?P<banner>NVIDIA-SMI|NVITOP)\s
    | (?P<heading>(?:Compute\s)?[Pp]rocesses:)
    | (?P<empty>No\srunning\s(?:compute\s)?processes)
    | (?P<unlisted>\d{{1,2}}\s(?:Not\sSupported|ERROR:)|\.\.\.)
    | (?P<index>\d{{1,2}})\.?\s(?P<name>[^|]{{1,60}}?)\s?(?:On|Off|WDDM|TCC|MCDM|N/A|ERR!)?\s?\|\s?
        (?P<bus>[0-9A-Fa-f]{{4,8}}:[0-9A-Fa-f]{{2}}:[0-9A-Fa-f]{{2}}\.\d|N/A|ERR!)
        (?P<display>[^|]{{0,12}})\|(?P<ecc>[^|]{{0,24}})(?=\|)
    | (?P<vitals>[^|/]{{0,40}}(?:/[^|/]{{0,24}}){{1,7}})\|\s?
        (?P<memory>(?:\d{{1,3}}%\s)?(?:{SIZE}|{_UNKNOWN})(?:\s?/\s?(?:{SIZE}|{_UNKNOWN}))?)\s?\|(?P<load>[^|]{{0,40}})(?=\|)
    )""",
    re.VERBOSE,
)
_SMI_PROCESS = re.compile(
    rf"(?:\|\s?|^)(?P<index>\d{{1,2}})\.?\s(?:(?:N/A|\d{{1,2}})\s(?:N/A|\d{{1,2}})\s)?(?P<pid>\d{{1,8}})\s(?:(?P<type>{_TYPE})\s)?"
    rf"(?P<command>[^|\d\s][^|]{{0,120}}?\s|)(?P<memory>\d{{1,7}}\s?Mi?B|N/A)\s?(?:(?=\|)|$)",
    re.MULTILINE,
)
_NVITOP_PROCESS = re.compile(
    rf"\|\s?(?P<index>\d{{1,2}})(?::\d)?\s(?P<pid>\d{{1,8}})\s(?P<type>{_TYPE})\s(?P<user>\S{{1,32}})\s(?P<memory>{SIZE}|N/A)\s"
    r"(?P<load>\d{1,3}|N/A)\s(?:(?:[\d.]{1,7}|N/A)\s){1,3}(?P<age>[\d:]{4,10}|[\d.]{1,6}\sdays|N/A)\s(?P<command>[^|]{0,200})"
)
_POWER = re.compile(r"(\d{1,4})W\s?/\s?(?:(\d{1,4})W)?")
_BORDER = re.compile(r"\|?\s?[+\u2558][-=\u2550]{8}")


def read_boxed_tables(document: Document) -> Iterator[PastedTable]:
    if "|" not in document.text and "MiB" not in document.text:
        return
    reader = _Reader(document)
    events = [match for pattern in (_EVENT, _NVITOP_PROCESS, _SMI_PROCESS) for match in pattern.finditer(document.text)]
    for match in sorted(events, key=re.Match.start):
        if reader.starts_another(match):
            yield from reader.finish()
            reader = _Reader(document)
        reader.take(match)
    yield from reader.finish()


class _Reader:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._builder = TableBuilder()
        self._upper: re.Match[str] | None = None  # the first of a GPU's two rows
        self._has_heading = False
        self._cut_short = False
        self._last_process: re.Match[str] | None = None

    def starts_another(self, match: re.Match[str]) -> bool:
        if match.re is not _EVENT:
            same_row = self._last_process and self._last_process.start() == match.start()
            return not same_row and (int(match["index"]), int(match["pid"])) in self._builder.allocations
        if match["index"] or (match["vitals"] and not self._upper):
            return self._has_heading or bool(self._last_process) or self._index(match) in self._builder.readings
        return bool(match["banner"] or (match["heading"] and self._has_heading))

    def take(self, match: re.Match[str]) -> None:
        if match.re is not _EVENT:
            if not self._last_process or self._last_process.start() != match.start():
                self._take_process(match)
        elif match["index"]:
            self._upper = match
        elif match["vitals"]:
            self._take_gpu(match)
        elif match["heading"] or match["empty"]:
            self._has_heading = True
        elif match["unlisted"]:
            self._cut_short = True

    def finish(self) -> Iterator[PastedTable]:
        if last := self._last_process:
            # People trim long lists. One without its closing border may lack rows.
            self._cut_short |= not _BORDER.match(self._document.text, last.end())
        self._builder.lists_processes = self._has_heading and not self._cut_short
        if self._builder.readings or self._builder.allocations:
            yield self._builder.finished()

    def _index(self, match: re.Match[str]) -> int:
        if match["index"]:
            return int(match["index"])
        compact = re.match(r"(\d{1,2})\s", match["vitals"])  # nvitop's one row for each GPU
        return int(compact[1]) if compact else len(self._builder.readings)

    def _take_gpu(self, lower: re.Match[str]) -> None:
        upper, self._upper = self._upper, None
        index, vitals = self._index(upper or lower), lower["vitals"]
        used, _, total = lower["memory"].replace("N/A", "").partition("/")
        power = _POWER.search(vitals)
        errors = upper and re.fullmatch(r"\s?(\d{1,9})\*?\s?", upper["ecc"])
        self._builder.add_gpu(
            index,
            self._document.quote(*lower.span()),
            name=" ".join(upper["name"].split()) if upper else None,
            pci_bus_id=upper["bus"] if upper and ":" in upper["bus"] else None,
            ecc_uncorrected=int(errors[1]) if errors else None,
            temperature_celsius=number_in(vitals, "C"),
            power_watts=float(power[1]) if power else None,
            power_limit_watts=float(power[2]) if power and power[2] else None,
            memory_used=size_in(used),
            memory_total=size_in(total),
            utilization=number_in(lower["load"], "%"),
            compute_mode=compute_mode_in(lower["load"]),
        )
        if upper:
            self._builder.table.drives_display |= upper["display"].strip() == "On"
            self._builder.table.name_rows[index] = self._document.quote(*upper.span())
        if unreadable := lower[0].count("ERR!") + (upper[0].count("ERR!") if upper else 0):
            self._builder.table.unreadable[index] = unreadable

    def _take_process(self, row: re.Match[str]) -> None:
        cells = row.groupdict()
        if not (cells["type"] or self._has_heading):
            return
        self._last_process = row
        allocation = Allocation(
            pid=int(row["pid"]),
            kind={"G": "graphics", "M": "mps", "M+C": "mps"}.get(row["type"], "compute"),
            memory_used=size_in(row["memory"]),
            sm_utilization=number_in(cells.get("load")),
        )
        self._builder.add_process(
            int(row["index"]), allocation, self._document.quote(*row.span()), row["command"], cells.get("user")
        )
        if age := re.fullmatch(r"(\d+):\d\d:\d\d|(\d+(?:\.\d+)?)\sdays", cells.get("age") or ""):
            self._builder.table.run_hours[allocation.pid] = float(age[1]) if age[1] else float(age[2]) * 24
