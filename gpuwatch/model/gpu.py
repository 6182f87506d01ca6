"""One GPU's readings at one moment. `None` always means unknown, never zero.

Each numeric reading also has a row in readings.py.
"""

from msgspec import Struct

# With its index, stands in for the UUID of a GPU that has been unreadable ever since the collector started.
UNIDENTIFIED = "unidentified-"

# The bits of `clock_event_reasons` that hold clocks down. The others mean that the card is idle, or set to be slow.
POWER_CAP, HARDWARE_SLOWDOWN, SOFTWARE_THERMAL, HARDWARE_THERMAL, POWER_BRAKE = 0x4, 0x8, 0x20, 0x40, 0x80
HELD_DOWN_BY_HARDWARE = HARDWARE_SLOWDOWN | HARDWARE_THERMAL | POWER_BRAKE  # these cut the clocks by half or more
CLOCK_EVENTS = {  # by their names in /metrics
    "power_cap": POWER_CAP,
    "hardware_slowdown": HARDWARE_SLOWDOWN,
    "software_thermal": SOFTWARE_THERMAL,
    "hardware_thermal": HARDWARE_THERMAL,
    "power_brake": POWER_BRAKE,
}

# The values of `recovery_action`, which is what the driver asks for after a fault. They are NVML's own.
NO_RECOVERY, RESET_GPU, REBOOT_NODE, DRAIN_P2P, DRAIN_AND_RESET, RECOVER_IMEX_DOMAIN = range(6)
# The values of `fabric_state`, which says how far the GPU's registration with the fabric manager has come.
FABRIC_NOT_STARTED, FABRIC_IN_PROGRESS, FABRIC_COMPLETED = 1, 2, 3


class Allocation(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One process's context on one GPU. A pid that NVML lists twice appears once."""

    pid: int
    kind: str = "compute"  # compute, graphics or mps
    memory_used: int | None = None
    sm_utilization: float | None = None  # 0 when NVML gave no sample since the last snapshot
    mig_uuid: str | None = None


class MigInstance(Struct, frozen=True, kw_only=True, omit_defaults=True):
    uuid: str
    index: int = 0
    profile: str | None = None  # such as 1g.10gb
    gpu_instance_id: int | None = None
    compute_instance_id: int | None = None
    memory_total: int | None = None
    memory_used: int | None = None
    memory_free: int | None = None
    # Percent, from GPM. They are those of its GPU instance, which several compute instances may share.
    graphics_activity: float | None = None
    sm_activity: float | None = None
    tensor_activity: float | None = None
    dram_activity: float | None = None


class XidDetail(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What the kernel log adds to one of a GPU's `xids`. It may arrive a sample after the code."""

    code: int
    pid: int | None = None
    process_name: str | None = None
    message: str | None = None


# A hub holds thousands, and none can be part of a cycle, so the garbage collector need not track them.
class Gpu(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    index: int
    uuid: str
    minor: int | None = None
    name: str | None = None
    pci_bus_id: str | None = None
    compute_capability: str | None = None
    serial: str | None = None  # as printed on the board. GeForce cards have none.
    part_number: str | None = None
    vbios_version: str | None = None
    slot: str | None = None  # "slot 4" as the firmware names it, or "module 4" on a baseboard
    compute_mode: str | None = None  # default, exclusive_process or prohibited
    # Why the GPU could not be read: lost, hang, crash, reset_required or error. Its readings are then unknown.
    fault: str | None = None

    # Bytes. What `memory_used` and `memory_free` leave of the total is the driver's reserve.
    memory_total: int | None = None
    memory_used: int | None = None
    memory_free: int | None = None
    unified_memory: bool = False  # the card has no memory of its own, and uses the host's

    # Percent. The activities come from GPM, and repeat their last value between its readings.
    utilization: float | None = None
    memory_utilization: float | None = None
    encoder_utilization: float | None = None
    decoder_utilization: float | None = None
    graphics_activity: float | None = None
    sm_activity: float | None = None
    sm_occupancy: float | None = None
    tensor_activity: float | None = None
    dram_activity: float | None = None

    pcie_tx_bytes_per_second: float | None = None
    pcie_rx_bytes_per_second: float | None = None
    nvlink_tx_bytes_per_second: float | None = None
    nvlink_rx_bytes_per_second: float | None = None

    power_watts: float | None = None
    power_limit_watts: float | None = None
    energy_joules: float | None = None  # since the driver loaded
    temperature_celsius: float | None = None
    memory_temperature_celsius: float | None = None
    fan_percent: float | None = None
    sm_clock_mhz: float | None = None
    max_sm_clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    clock_event_reasons: int | None = None  # NVML's bit mask

    ecc_corrected: int | None = None  # since the driver loaded
    ecc_uncorrected: int | None = None
    remapped_rows_corrected: int | None = None
    remapped_rows_uncorrected: int | None = None
    row_remap_pending: bool | None = None
    row_remap_failed: bool | None = None
    banks_without_spare_rows: int | None = None
    # The card keeps these counts for life, as it does the remapped rows. Cards before Ampere retire pages instead.
    lifetime_ecc_corrected: int | None = None
    lifetime_ecc_uncorrected: int | None = None
    lifetime_sram_uncorrected: int | None = None
    sram_threshold_exceeded: bool | None = None
    retired_pages_corrected: int | None = None
    retired_pages_uncorrected: int | None = None
    page_retirement_pending: bool | None = None
    recovery_action: int | None = None

    pcie_generation: int | None = None
    pcie_max_generation: int | None = None  # the most that the card and the machine both support
    pcie_width: int | None = None  # in lanes
    pcie_max_width: int | None = None
    pcie_slot_width: int | None = None  # of the port that the card is plugged into, from sysfs
    pcie_replays: int | None = None
    nvlinks_up: int | None = None
    inactive_nvlinks: tuple[int, ...] = ()  # by number, whether or not they were ever connected
    nvlink_crc_errors: int | None = None  # these three are sums over the card's links
    nvlink_replays: int | None = None
    nvlink_recoveries: int | None = None
    fabric_state: int | None = None
    fabric_status: int | None = None  # NVML's return code for a registration that has completed
    fabric_health_mask: int | None = None
    fabric_health_summary: int | None = None

    xids: tuple[int, ...] = ()  # new since the last snapshot, each event once
    xid_details: tuple[XidDetail, ...] = ()

    mig_enabled: bool = False  # CUDA can then use only its instances, of which there may be none
    mig_instances: tuple[MigInstance, ...] = ()
    allocations: tuple[Allocation, ...] | None = None  # None when the process lists could not be read

    @property
    def is_busy(self) -> bool:
        return bool(self.utilization or self.encoder_utilization or self.decoder_utilization)

    def mig_instance(self, uuid: str | None) -> MigInstance | None:
        return next((each for each in self.mig_instances if each.uuid == uuid), None) if uuid else None
