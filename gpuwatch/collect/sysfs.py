"""What sysfs shows of the node: InfiniBand and RoCE ports, the GPUs' PCIe slots, and NVSwitches."""

import functools
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from gpuwatch.collect import procfs
from gpuwatch.collect.background import BackgroundCall, DaemonThreadPool
from gpuwatch.collect.kmsg import pci_address
from gpuwatch.collect.process_scan import ProcessScan
from gpuwatch.model.gpu import Gpu
from gpuwatch.model.network import Port

_INTERVAL_SECONDS = 30
# Reading a port asks the adapter's firmware, which takes milliseconds when it is well and a minute when it is not.
_WAIT_SECONDS = 0.3
_MAX_PORTS = 64
_MAX_FILE_BYTES = 128
_PORT_IS_UP = {1: False, 2: False, 3: False, 4: True, 5: True}  # down, init, armed, active and active-defer
_ERROR_COUNTERS = (
    "symbol_error",
    "port_rcv_errors",
    "link_error_recovery",
    "local_link_integrity_errors",
    "excessive_buffer_overrun_errors",
)
_MAX_COUNT = (1 << 32) - 2  # a driver that cannot read a counter may set all its bits
_MAX_GIGABITS_PER_SECOND = 100_000
_FABRIC_MANAGER_NAME = "nv-fabricmanage"  # the kernel keeps 15 characters of a name


class Slot(NamedTuple):
    name: str | None
    width: int | None


class SysfsFacts(NamedTuple):
    ports: tuple[Port, ...]
    slots: dict[str, Slot]  # by the GPU's bus id
    fabric_manager_running: bool | None

    def with_slots(self, gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
        return tuple(
            replace(gpu, slot=gpu.slot or slot.name, pcie_slot_width=slot.width)
            if (slot := self.slots.get(gpu.pci_bus_id or ""))
            else gpu
            for gpu in gpus
        )


NO_SYSFS_FACTS = SysfsFacts((), {}, None)


class SysfsReader:
    """Reads on a thread of its own, now and then, and answers with the latest reading in between."""

    def __init__(self, sees_all_processes: bool) -> None:
        self._fabric_managers = ProcessScan(_is_fabric_manager) if sees_all_processes else None
        self._pool = DaemonThreadPool("sysfs", max_threads=1)
        self._reading = BackgroundCall[SysfsFacts](self._pool)
        self._facts = NO_SYSFS_FACTS
        self._due = 0.0

    @property
    def is_current(self) -> bool:
        return not self._reading.is_pending

    def read(self, root: str, gpus: Sequence[Gpu]) -> SysfsFacts:
        if self.is_current and time.monotonic() >= self._due:
            self._due = time.monotonic() + _INTERVAL_SECONDS
            bus_ids = [gpu.pci_bus_id for gpu in gpus if gpu.pci_bus_id]
            self._reading.start(functools.partial(self._read, root, bus_ids), _WAIT_SECONDS)
        if (facts := self._reading.take_result()) is not None:
            self._facts = facts
        elif not self.is_current and time.monotonic() >= self._due:  # it hangs, and the last reading is too old
            self._facts = NO_SYSFS_FACTS._replace(slots=self._facts.slots)
        return self._facts

    def _read(self, root: str, bus_ids: Sequence[str]) -> SysfsFacts:
        if not root:
            return NO_SYSFS_FACTS
        sysfs, running = Path(root), None
        # The driver's folder links to each switch that it drives. A guest that was given only GPUs has none.
        switches = sysfs / "bus/pci/drivers/nvidia-nvswitch"
        if self._fabric_managers and any(pci_address(path.name) for path in _entries(switches)):
            running = bool(self._fabric_managers.scan())
        slots = {bus_id: self._facts.slots.get(bus_id) or read_slot(sysfs, bus_id) for bus_id in bus_ids}
        return SysfsFacts(read_ports(sysfs), {bus_id: slot for bus_id, slot in slots.items() if any(slot)}, running)

    def close(self) -> None:
        self._pool.close()


def _is_fabric_manager(pid: int) -> bool | None:
    return procfs.read_text(f"{procfs.PROC}/{pid}/comm").startswith(_FABRIC_MANAGER_NAME) or None


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def _text(path: Path) -> str:
    return (procfs.read_file(str(path), _MAX_FILE_BYTES) or b"").decode("ascii", errors="replace").strip()


def _count(path: Path) -> int | None:
    text = _text(path)
    return int(text) if text.isdecimal() and int(text) <= _MAX_COUNT else None


def read_ports(sysfs: Path) -> tuple[Port, ...]:
    """Virtual functions are left out: they come and go with containers, and share their parent's cable."""
    folders = [
        (device, port)
        for device in _entries(sysfs / "class/infiniband")
        if device.name.isprintable() and "physfn" not in (path.name for path in _entries(device / "device"))
        for port in _entries(device / "ports")
        if re.fullmatch(r"[0-9]{1,3}", port.name)
    ]
    return tuple(_read_port(device.name, folder) for device, folder in folders[:_MAX_PORTS])


def _read_port(device: str, folder: Path) -> Port:
    state = re.match(r"(\d): [A-Z]", _text(folder / "state"))  # such as "4: ACTIVE"
    up = _PORT_IS_UP.get(int(state[1])) if state else None
    # A port that is down shows a rate that it never had.
    rate = re.match(r"(\d+(?:\.\d+)?) Gb/sec", _text(folder / "rate")) if up else None
    counters = {path.name: path for path in _entries(folder / "counters")}
    errors = [_count(counters[name]) for name in _ERROR_COUNTERS if name in counters]
    known = [count for count in errors if count is not None]
    roce = _text(folder / "link_layer") == "Ethernet"
    times_down = _count(folder / "counters/link_downed")
    if roce:  # an Ethernet link's losses are counted by its network interface
        interface = _text(folder / "gid_attrs/ndevs/0")
        interfaces = [path for path in _entries(folder.parents[1] / "device/net") if path.name == interface]
        times_down = _count(interfaces[0] / "carrier_down_count") if interfaces else times_down
    return Port(
        device=device,
        number=int(folder.name),
        roce=roce,
        up=up,
        gigabits_per_second=float(rate[1]) if rate and 0 < float(rate[1]) <= _MAX_GIGABITS_PER_SECOND else None,
        times_down=times_down,
        errors=sum(known) if known else None,
    )


def read_slot(sysfs: Path, bus_id: str) -> Slot:
    """A device's folder lies within those of the bridges above it, and the nearest of them is its slot's port."""
    address = pci_address(bus_id)
    device = next((path for path in _entries(sysfs / "bus/pci/devices") if pci_address(path.name) == address), None)
    try:
        width = _count(device.resolve().parent / "max_link_width") if device else None
    except (OSError, RuntimeError):  # a loop of links
        width = None
    slots = (path for path in _entries(sysfs / "bus/pci/slots") if path.name.isprintable())
    name = next((path.name for path in slots if address and pci_address(_text(path / "address")) == address), None)
    return Slot(name and f"slot {name}", width)
