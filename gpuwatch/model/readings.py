"""The table of a GPU's numeric readings: the values each may have, its metrics, and its place in history.

The sanity check, /metrics, history and the PromQL charts all read this table, so a new field of `Gpu` needs one row.
"""

from typing import NamedTuple

from gpuwatch.text import MIB


class Unit(NamedTuple):
    """The range of values that a reading can truly have, and the factor to the base unit that its metric uses."""

    low: float
    high: float
    factor: float = 1


class Dcgm(NamedTuple):
    """A reading as dcgm-exporter exports it."""

    name: str  # after `DCGM_FI_`
    help: str = ""  # if it differs from the reading's own
    factor: float = 1  # from the field's unit to DCGM's


class RollupColumn(NamedTuple):
    """A reading's place in a rollup. Never change either value once released. A new one takes the next position."""

    position: int
    # In the field's unit. Values are stored as whole multiples of it, from 0 to 2**30, which take a third of the room.
    resolution: float


class Reading(NamedTuple):
    field: str  # of Gpu
    unit: Unit  # a value outside its range becomes unknown
    metric: str = ""  # after METRIC_PREFIX, if it is exported. A name that ends in `_total` makes a counter.
    help: str = ""
    stored: RollupColumn | None = None  # needs `metric` too, for charts that come from Prometheus
    dcgm: Dcgm | None = None


METRIC_PREFIX = "gpuwatch_gpu_"
PERCENT_TO_RATIO = 0.01

# NVML marks a missing value by setting all its bits. So each upper bound is below the largest value of NVML's type,
# and far above what any real card reports.
BYTES = Unit(0, 1 << 46)
CAPACITY = Unit(1, BYTES.high)
PERCENT = Unit(0, 100, PERCENT_TO_RATIO)
_GPM_PERCENT = Unit(0, 101, PERCENT_TO_RATIO)  # GPM divides one counter by another, and can overshoot a little
_FAN_PERCENT = Unit(0, 200, PERCENT_TO_RATIO)  # a fan may run faster than its rated maximum
_PCIE_RATE = Unit(0, 1e13)
_NVLINK_RATE = Unit(0, 1e14)
_CELSIUS = Unit(-60, 200)
_MHZ = Unit(0, 50_000, 1e6)
_COUNT = Unit(0, (1 << 32) - 2)
_FLAG = Unit(0, 1)
_LINK_ERRORS = Unit(0, 1 << 53)
_CODE = Unit(0, 254)
_PCIE_GENERATION = Unit(1, 15)
_PCIE_LANES = Unit(1, 32)

# /metrics lists the families in this order.
# fmt: off
READINGS = (
    Reading("memory_total", CAPACITY, "memory_total_bytes", "Memory on the card, the driver's reserve included."),
    Reading("memory_used", BYTES, "memory_used_bytes", "Memory in use, without the driver's reserve.",
            stored=RollupColumn(0, MIB)),
    Reading("memory_free", BYTES, "memory_free_bytes", "Memory that can still be allocated."),
    Reading("utilization", PERCENT, "utilization_ratio", "Share of time in which any kernel ran.",
            stored=RollupColumn(1, 0.1), dcgm=Dcgm("DEV_GPU_UTIL", "Time in which any kernel ran, in percent.")),
    Reading("memory_utilization", PERCENT, "memory_utilization_ratio",
            "Share of time in which memory was read or written.",
            dcgm=Dcgm("DEV_MEM_COPY_UTIL", "Time in which memory was read or written, in percent.")),
    Reading("encoder_utilization", PERCENT, "encoder_utilization_ratio", "Use of the video encoder.",
            dcgm=Dcgm("DEV_ENC_UTIL", "Use of the video encoder, in percent.")),
    Reading("decoder_utilization", PERCENT, "decoder_utilization_ratio", "Use of the video decoder.",
            dcgm=Dcgm("DEV_DEC_UTIL", "Use of the video decoder, in percent.")),
    Reading("graphics_activity", _GPM_PERCENT,
            dcgm=Dcgm("PROF_GR_ENGINE_ACTIVE", "Share of time in which the graphics engine worked.", PERCENT_TO_RATIO)),
    Reading("sm_activity", _GPM_PERCENT, "sm_activity_ratio", "Share of the multiprocessors that were busy.",
            stored=RollupColumn(2, 0.1), dcgm=Dcgm("PROF_SM_ACTIVE", factor=PERCENT_TO_RATIO)),
    Reading("sm_occupancy", _GPM_PERCENT, "sm_occupancy_ratio", "Resident warps, as a share of the most possible."),
    Reading("tensor_activity", _GPM_PERCENT, "tensor_activity_ratio",
            "Share of time in which the tensor cores worked.", stored=RollupColumn(3, 0.1),
            dcgm=Dcgm("PROF_PIPE_TENSOR_ACTIVE", factor=PERCENT_TO_RATIO)),
    Reading("dram_activity", _GPM_PERCENT, "dram_activity_ratio", "Share of the memory bandwidth in use.",
            dcgm=Dcgm("PROF_DRAM_ACTIVE", factor=PERCENT_TO_RATIO)),
    Reading("pcie_tx_bytes_per_second", _PCIE_RATE, "pcie_transmit_bytes_per_second", "PCIe traffic from the card.",
            dcgm=Dcgm("PROF_PCIE_TX_BYTES", "PCIe traffic from the card, in bytes a second.")),
    Reading("pcie_rx_bytes_per_second", _PCIE_RATE, "pcie_receive_bytes_per_second", "PCIe traffic to the card.",
            dcgm=Dcgm("PROF_PCIE_RX_BYTES", "PCIe traffic to the card, in bytes a second.")),
    Reading("nvlink_tx_bytes_per_second", _NVLINK_RATE, "nvlink_transmit_bytes_per_second",
            "NVLink traffic from the card."),
    Reading("nvlink_rx_bytes_per_second", _NVLINK_RATE, "nvlink_receive_bytes_per_second",
            "NVLink traffic to the card."),
    Reading("power_watts", Unit(0, 10_000), "power_watts", "Power drawn.", stored=RollupColumn(4, 0.1),
            dcgm=Dcgm("DEV_POWER_USAGE", "Power drawn, in watts.")),
    Reading("power_limit_watts", Unit(1, 10_000), "power_limit_watts", "The power limit in force."),
    Reading("energy_joules", Unit(0, 1e14), "energy_joules_total", "Energy used since the driver loaded.",
            dcgm=Dcgm("DEV_TOTAL_ENERGY_CONSUMPTION", "Energy used since the driver loaded, in millijoules.", 1000)),
    Reading("temperature_celsius", _CELSIUS, "temperature_celsius", "Temperature of the chip.",
            stored=RollupColumn(5, 0.1), dcgm=Dcgm("DEV_GPU_TEMP", "Temperature of the chip, in Celsius.")),
    Reading("memory_temperature_celsius", _CELSIUS, "memory_temperature_celsius", "Temperature of the memory.",
            dcgm=Dcgm("DEV_MEMORY_TEMP", "Temperature of the memory, in Celsius.")),
    Reading("fan_percent", _FAN_PERCENT, "fan_speed_ratio", "Fan speed, as a share of its maximum."),
    Reading("sm_clock_mhz", _MHZ, "sm_clock_hertz", "Clock of the multiprocessors.", stored=RollupColumn(6, 1),
            dcgm=Dcgm("DEV_SM_CLOCK", "Clock of the multiprocessors, in MHz.")),
    Reading("max_sm_clock_mhz", _MHZ),
    Reading("memory_clock_mhz", _MHZ, "memory_clock_hertz", "Clock of the memory.",
            dcgm=Dcgm("DEV_MEM_CLOCK", "Clock of the memory, in MHz.")),
    Reading("clock_event_reasons", Unit(0, 0xFFFE)),  # a bit mask, so /metrics and history handle it themselves
    Reading("ecc_corrected", _COUNT, "ecc_corrected_errors_total", "Corrected memory errors since the driver loaded.",
            dcgm=Dcgm("DEV_ECC_SBE_VOL_TOTAL")),
    Reading("ecc_uncorrected", _COUNT, "ecc_uncorrected_errors_total",
            "Uncorrected memory errors since the driver loaded.", dcgm=Dcgm("DEV_ECC_DBE_VOL_TOTAL")),
    Reading("remapped_rows_corrected", _COUNT, "remapped_rows_corrected_total", "Rows remapped for corrected errors.",
            dcgm=Dcgm("DEV_CORRECTABLE_REMAPPED_ROWS")),
    Reading("remapped_rows_uncorrected", _COUNT, "remapped_rows_uncorrected_total",
            "Rows remapped for uncorrected errors.", dcgm=Dcgm("DEV_UNCORRECTABLE_REMAPPED_ROWS")),
    Reading("row_remap_pending", _FLAG, "row_remap_pending", "1 if a row remap waits for a reset.",
            dcgm=Dcgm("DEV_ROW_REMAP_PENDING")),
    Reading("row_remap_failed", _FLAG, "row_remap_failed", "1 if a row remap has ever failed.",
            dcgm=Dcgm("DEV_ROW_REMAP_FAILURE")),
    Reading("pcie_replays", _COUNT, "pcie_replays_total", "PCIe packets that had to be sent again.",
            stored=RollupColumn(7, 1), dcgm=Dcgm("DEV_PCIE_REPLAY_COUNTER")),
    Reading("banks_without_spare_rows", Unit(0, 0xFFFE), "banks_without_spare_rows",
            "Memory banks in which no further row can be remapped.", dcgm=Dcgm("DEV_BANKS_REMAP_ROWS_AVAIL_NONE")),
    Reading("lifetime_ecc_corrected", _COUNT, "lifetime_ecc_corrected_errors_total",
            "Corrected memory errors in the card's life.", dcgm=Dcgm("DEV_ECC_SBE_AGG_TOTAL")),
    Reading("lifetime_ecc_uncorrected", _COUNT, "lifetime_ecc_uncorrected_errors_total",
            "Uncorrected memory errors in the card's life.", dcgm=Dcgm("DEV_ECC_DBE_AGG_TOTAL")),
    Reading("lifetime_sram_uncorrected", _COUNT, "lifetime_sram_uncorrected_errors_total",
            "Uncorrected errors in on-chip memory in the card's life."),
    Reading("sram_threshold_exceeded", _FLAG, "sram_threshold_exceeded",
            "1 if those errors have passed NVIDIA's threshold for a return.", dcgm=Dcgm("DEV_THRESHOLD_SRM")),
    Reading("retired_pages_corrected", _COUNT, "retired_pages_corrected_total", "Pages retired for corrected errors.",
            dcgm=Dcgm("DEV_RETIRED_SBE")),
    Reading("retired_pages_uncorrected", _COUNT, "retired_pages_uncorrected_total",
            "Pages retired for uncorrected errors.", dcgm=Dcgm("DEV_RETIRED_DBE")),
    Reading("page_retirement_pending", _FLAG, "page_retirement_pending", "1 if a page's retirement waits for a reset.",
            dcgm=Dcgm("DEV_RETIRED_PENDING")),
    Reading("recovery_action", _CODE, "recovery_action",
            "What the driver asks for: 0 nothing, 1 a reset, 2 a reboot, 3 an end to peer traffic, "
            "4 a drain and reset, 5 IMEX recovery.", dcgm=Dcgm("DEV_GET_GPU_RECOVERY_ACTION")),
    Reading("pcie_generation", _PCIE_GENERATION, "pcie_link_generation",
            "Generation of the PCIe link. An idle card lowers it.", dcgm=Dcgm("DEV_PCIE_LINK_GEN")),
    Reading("pcie_max_generation", _PCIE_GENERATION, "pcie_link_max_generation",
            "The highest that the card and the machine support.", dcgm=Dcgm("DEV_PCIE_MAX_LINK_GEN")),
    Reading("pcie_width", _PCIE_LANES, "pcie_link_lanes", "Width of the PCIe link.", dcgm=Dcgm("DEV_PCIE_LINK_WIDTH")),
    Reading("pcie_max_width", _PCIE_LANES, "pcie_link_max_lanes", "The widest link that the card supports.",
            dcgm=Dcgm("DEV_PCIE_MAX_LINK_WIDTH")),
    Reading("pcie_slot_width", _PCIE_LANES, "pcie_slot_lanes", "The widest link that the card's slot supports."),
    Reading("nvlinks_up", Unit(0, 64), "nvlinks_up", "NVLinks that are up."),
    Reading("nvlink_crc_errors", _LINK_ERRORS, "nvlink_crc_errors_total", "NVLink packets that arrived damaged.",
            stored=RollupColumn(8, 1), dcgm=Dcgm("DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL")),
    Reading("nvlink_replays", _LINK_ERRORS, "nvlink_replays_total", "NVLink packets that had to be sent again.",
            dcgm=Dcgm("DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL")),
    Reading("nvlink_recoveries", _LINK_ERRORS, "nvlink_recoveries_total", "Times that an NVLink had to retrain.",
            dcgm=Dcgm("DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL")),
    Reading("fabric_state", Unit(1, 3), "fabric_state",
            "Registration with the NVLink fabric: 1 not started, 2 in progress, 3 completed."),
    Reading("fabric_status", Unit(0, 999), "fabric_status", "NVML's error code for that registration, or 0."),
    Reading("fabric_health_mask", _COUNT, "fabric_health_mask", "NVML's bit mask of the fabric's health.",
            dcgm=Dcgm("DEV_FABRIC_HEALTH_MASK")),
    Reading("fabric_health_summary", Unit(1, 3), "fabric_health_summary",
            "The fabric's health: 1 healthy, 2 unhealthy, 3 limited capacity.", dcgm=Dcgm("DEV_FABRIC_HEALTH_SUMMARY")),
)
# fmt: on

# The resolution of each reading that history keeps, by field, in the order in which a rollup holds them.
STORED_RESOLUTIONS = {
    field: stored.resolution for stored, field in sorted((row.stored, row.field) for row in READINGS if row.stored)
}
