"""Reads the listings that have no box: gpustat, `nvidia-smi -q` and `nvidia-smi --format=csv`."""

import re
from collections.abc import Iterator
from itertools import islice

from gpuwatch.explain.document import Document
from gpuwatch.explain.readers.table import SIZE, PastedTable, TableBuilder, compute_mode_in, number_in, size_in
from gpuwatch.model.gpu import HARDWARE_SLOWDOWN, HARDWARE_THERMAL, POWER_BRAKE, SOFTWARE_THERMAL, Allocation
from gpuwatch.text import MIB

_HOLDER = r"(?P<who>[\w.$@:+-]{1,80})(?:/(?P<pid>\d{1,8}))?\((?P<memory>\d{1,7}|\?)M?\)"
_GPUSTAT = re.compile(
    r"\[(?P<index>\d{1,2})\]\s(?P<name>[^|\[]{1,60}?)\s?\|(?P<vitals>[^|]{1,80})\|\s?(?P<used>\d{1,7}|\?+)\s?/\s?"
    r"(?P<total>\d{1,7}|\?+)\s?MB(?P<bar>\s?\|)?(?P<holders>(?:\s?[\w.$@:+/-]{1,90}\((?:\d{1,7}|\?)M?\)){0,64})"
)
_SECTION = re.compile(r"^GPU (?P<bus>[0-9A-Fa-f]{4,8}:[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}\.\d)$", re.MULTILINE)
_SECTION_MEMORY = re.compile(
    rf"FB Memory Usage\nTotal : (?P<total>{SIZE})\n(?:Reserved : [^\n]{{1,20}}\n)?"
    rf"Used : (?P<used>{SIZE})\nFree : (?P<free>{SIZE})"
)
_SECTION_ERRORS = re.compile(
    r"ECC Errors\nVolatile\n(?:(?!Aggregate)[^\n]{1,60}\n){0,24}?"
    r"(?:[SD]RAM Uncorrectable[^:\n]{0,20}|Double Bit\nDevice Memory ): (?P<count>[1-9]\d{0,8})"
)
_SECTION_PROCESS = re.compile(
    r"Process ID : (?P<pid>\d{1,8})\n(?:Type : (?P<type>\S{1,4})\n)?"
    r"Name :(?P<name>[^\n]{0,200})\nUsed GPU Memory : (?P<memory>[^\n]{1,40})"
)
_COLUMN = r'"?\s?[a-z][a-z_.]{1,60}(?:\s\[\S{1,4}\])?"?'
_CSV_HEADER = re.compile(rf"^{_COLUMN}(?:\s?[,;]\s?{_COLUMN}){{0,40}}[,;]?$", re.MULTILINE)
_OF_NVIDIA_SMI = re.compile(r"\[(mib|%|w)\]|_reasons\.|ecc\.")
_LINE = re.compile(r"[^\n]+")
_SLOWDOWNS = {
    "hw_slowdown": HARDWARE_SLOWDOWN,
    "sw_thermal_slowdown": SOFTWARE_THERMAL,
    "hw_thermal_slowdown": HARDWARE_THERMAL,
    "hw_power_brake_slowdown": POWER_BRAKE,
}
_MAX_ROWS = 2000
_MAX_HEADERS = 20


def read_gpustat(document: Document) -> Iterator[PastedTable]:
    builder = TableBuilder()
    for row in islice(_GPUSTAT.finditer(document.text), _MAX_ROWS):
        index, quote = int(row["index"]), document.quote(*row.span())
        if index in builder.readings:
            yield builder.finished()
            builder = TableBuilder()
        power = re.search(r"(\d{1,4})\s?/\s?(\d{1,4})\s?W", row["vitals"])
        loads = re.findall(r"(\d{1,3})\s?%", row["vitals"].partition("(")[0])  # the fan's comes first
        builder.add_gpu(
            index,
            quote,
            name=row["name"],
            temperature_celsius=number_in(row["vitals"], r"\S{0,2}C"),
            utilization=float(loads[-1]) if loads else None,
            power_watts=float(power[1]) if power else None,
            power_limit_watts=float(power[2]) if power else None,
            memory_used=size_in(row["used"] + "MB"),
            memory_total=size_in(row["total"] + "MB"),
        )
        for holder in re.finditer(_HOLDER, row["holders"]):
            user, _, command = holder["who"].partition(":")
            memory = size_in(holder["memory"] + "MB")
            if holder["pid"]:
                builder.add_process(index, Allocation(pid=int(holder["pid"]), memory_used=memory), quote, command, user)
            else:
                builder.table.by_user.setdefault(index, []).append((user, memory or 0))
        builder.lists_processes = bool(row["bar"]) and not builder.table.by_user
    if builder.readings:
        yield builder.finished()


def read_query_report(document: Document) -> Iterator[PastedTable]:
    headings = list(islice(_SECTION.finditer(document.text), _MAX_ROWS))
    builder, buses = TableBuilder(), set[str]()
    ends = [*(heading.start() for heading in headings[1:]), len(document.text)]
    for heading, end in zip(headings, ends, strict=False):
        if heading["bus"] in buses:
            yield builder.finished()
            builder, buses = TableBuilder(), set()
        buses.add(heading["bus"])
        _read_section(document, builder, heading, end)
    if builder.readings:
        yield builder.finished()


def _read_section(document: Document, builder: TableBuilder, heading: re.Match[str], end: int) -> None:
    def value(key: str) -> str | None:
        match = re.compile(rf"\n{key} : ([^\n]{{1,80}})").search(document.text, heading.end(), end)
        return match[1] if match else None

    index = len(builder.readings)
    memory = _SECTION_MEMORY.search(document.text, heading.end(), end)
    errors = _SECTION_ERRORS.search(document.text, heading.end(), end)
    builder.add_gpu(
        index,
        document.quote(*(memory or heading).span()),
        name=value("Product Name"),
        pci_bus_id=heading["bus"],
        compute_mode=compute_mode_in(value("Compute Mode")),
        utilization=number_in(value("(?:Gpu|GPU)"), "%"),
        temperature_celsius=number_in(value("GPU Current Temp")),
        power_watts=number_in(value("(?:Average )?Power Draw")),
        power_limit_watts=number_in(value("(?:Current )?Power Limit")),
        ecc_uncorrected=int(errors["count"]) if errors else None,
        **({f"memory_{name}": size_in(size) for name, size in memory.groupdict().items()} if memory else {}),
    )
    builder.table.name_rows[index] = (
        document.quote(errors.start("count"), errors.end()) if errors else document.quote(*heading.span())
    )
    builder.lists_processes |= value("Processes") == "None"
    for row in _SECTION_PROCESS.finditer(document.text, heading.end(), end):
        kind = "graphics" if row["type"] == "G" else "compute"
        allocation = Allocation(pid=int(row["pid"]), kind=kind, memory_used=size_in(row["memory"]))
        builder.add_process(index, allocation, document.quote(*row.span()), row["name"])


def read_csv(document: Document) -> Iterator[PastedTable]:
    """GPUs from `--query-gpu`, one table for each round of `--loop`, and processes from `--query-compute-apps`."""
    headers = (match for match in _CSV_HEADER.finditer(document.lower) if _OF_NVIDIA_SMI.search(match[0]))
    builder, names = TableBuilder(), dict[str, int]()
    for header in islice(headers, _MAX_HEADERS):
        columns = [column.partition(" ")[0].replace("_throttle_", "_event_") for column in _cells(header[0])]
        for row in islice(_LINE.finditer(document.text, header.end()), _MAX_ROWS):
            values = _cells(row[0])
            if len(values) != len(columns) or row[0].lower() == header[0] or not re.search(r"\d|Active", row[0]):
                break
            cells = dict(zip(columns, values, strict=True))
            index = _csv_index(cells, names, builder)
            if "pid" in cells:
                allocation = Allocation(
                    pid=int(number_in(cells["pid"]) or 0), memory_used=_mib(cells.get("used_gpu_memory"))
                )
                builder.add_process(index, allocation, document.quote(*row.span()), cells.get("process_name", ""))
                continue
            if index in builder.readings:
                yield builder.finished()
                builder = TableBuilder()
            builder.add_gpu(index, document.quote(*row.span()), **_csv_readings(cells))
    if builder.readings or builder.allocations:
        yield builder.finished()


def _cells(line: str) -> list[str]:
    """Also as a spreadsheet saves them."""
    return [cell.strip(' "') for cell in re.split("[,;]", line.replace("\n", " ").rstrip(",;"))]


def _csv_index(cells: dict[str, str], names: dict[str, int], builder: TableBuilder) -> int:
    name = next((cells[key] for key in ("uuid", "gpu_uuid", "pci.bus_id", "gpu_bus_id") if key in cells), None)
    if (index := number_in(cells.get("index"))) is not None:
        return names.setdefault(name, int(index)) if name else int(index)
    if name:
        return names.setdefault(name, len(names))
    return 0 if "pid" in cells or "timestamp" in cells else len(builder.readings)


def _mib(cell: str | None) -> int | None:
    number = number_in(cell)
    return None if number is None else int(number * MIB)


def _csv_readings(cells: dict[str, str]) -> dict[str, object]:
    mask = re.fullmatch(r"0x[0-9A-Fa-f]{1,16}", cells.get("clocks_event_reasons.active", ""))
    active = sum(bit for name, bit in _SLOWDOWNS.items() if cells.get(f"clocks_event_reasons.{name}") == "Active")
    errors = number_in(cells.get("ecc.errors.uncorrected.volatile.total"))
    return {
        "name": cells.get("name"),
        "compute_mode": compute_mode_in(cells.get("compute_mode")),
        "utilization": number_in(cells.get("utilization.gpu")),
        "memory_utilization": number_in(cells.get("utilization.memory")),
        "temperature_celsius": number_in(cells.get("temperature.gpu")),
        "power_watts": number_in(cells.get("power.draw")),
        "power_limit_watts": number_in(cells.get("power.limit")),
        "clock_event_reasons": int(mask[0], 16) if mask else active or None,
        "ecc_uncorrected": None if errors is None else int(errors),
    } | {f"memory_{name}": _mib(cells.get(f"memory.{name}")) for name in ("total", "used", "free")}
