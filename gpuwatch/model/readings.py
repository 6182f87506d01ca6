"""The table of a GPU's numeric readings: the values each may have, its metrics, and its place in history.

The sanity check, /metrics, history and the PromQL charts all read this table, so a new field of `Gpu` needs one row.
"""

from typing import NamedTuple

from gpuwatch.text import MIB


class Range(NamedTuple):
    low: float
    high: float


class Export(NamedTuple):
    """A reading as a metric."""

    name: str  # without the prefix, which is METRIC_PREFIX or `DCGM_FI_`
    help: str
    factor: float = 1  # from the field's unit to the metric's


class Stored(NamedTuple):
    """A reading's place in a rollup. Never change either value once released. A new one takes the next position."""

    position: int
    # In the field's unit. Values are stored as whole multiples of it, from 0 to 2**30, which take a third of the room.
    resolution: float


class Reading(NamedTuple):
    field: str  # of Gpu
    valid: Range  # a value outside it becomes unknown
    metric: Export | None = None  # a counter if its name ends in `_total`
    dcgm: Export | None = None  # under dcgm-exporter's name and unit
    stored: Stored | None = None  # needs `metric` too, for charts that come from Prometheus

    @property
    def is_counter(self) -> bool:
        return self.metric is not None and self.metric.name.endswith("_total")


METRIC_PREFIX = "gpuwatch_gpu_"
PERCENT_TO_RATIO = 0.01
_MHZ_TO_HERTZ = 1e6

# NVML marks a missing value by setting all its bits. So each upper bound is below the largest value of NVML's type,
# and far above what any real card reports.
BYTES = Range(0, 1 << 46)
CAPACITY_BYTES = Range(1, BYTES.high)
PERCENT = Range(0, 100)
_GPM_PERCENT = Range(0, 101)  # GPM divides one counter by another, and the result can overshoot a little
_FAN_PERCENT = Range(0, 200)  # a fan may run faster than its rated maximum
_PCIE_RATE = Range(0, 1e13)
_NVLINK_RATE = Range(0, 1e14)
_CELSIUS = Range(-60, 200)
_MHZ = Range(0, 50_000)
_COUNT = Range(0, (1 << 32) - 2)
_FLAG = Range(0, 1)

# /metrics lists the families in this order.
# fmt: off
READINGS = (
    Reading("memory_total", CAPACITY_BYTES,
            Export("memory_total_bytes", "Memory on the card, the driver's reserve included.")),
    Reading("memory_used", BYTES, Export("memory_used_bytes", "Memory in use, without the driver's reserve."),
            stored=Stored(0, MIB)),
    Reading("memory_free", BYTES, Export("memory_free_bytes", "Memory that can still be allocated.")),

    Reading("utilization", PERCENT,
            Export("utilization_ratio", "Share of time in which any kernel ran.", PERCENT_TO_RATIO),
            dcgm=Export("DEV_GPU_UTIL", "Time in which any kernel ran, in percent."),
            stored=Stored(1, 0.1)),
    Reading("memory_utilization", PERCENT,
            Export("memory_utilization_ratio", "Share of time in which memory was read or written.", PERCENT_TO_RATIO),
            dcgm=Export("DEV_MEM_COPY_UTIL", "Time in which memory was read or written, in percent.")),
    Reading("encoder_utilization", PERCENT,
            Export("encoder_utilization_ratio", "Use of the video encoder.", PERCENT_TO_RATIO),
            dcgm=Export("DEV_ENC_UTIL", "Use of the video encoder, in percent.")),
    Reading("decoder_utilization", PERCENT,
            Export("decoder_utilization_ratio", "Use of the video decoder.", PERCENT_TO_RATIO),
            dcgm=Export("DEV_DEC_UTIL", "Use of the video decoder, in percent.")),

    Reading("graphics_activity", _GPM_PERCENT,
            dcgm=Export("PROF_GR_ENGINE_ACTIVE", "Share of time in which the graphics engine worked.",
                        PERCENT_TO_RATIO)),
    Reading("sm_activity", _GPM_PERCENT,
            Export("sm_activity_ratio", "Share of the multiprocessors that were busy.", PERCENT_TO_RATIO),
            dcgm=Export("PROF_SM_ACTIVE", "Share of the multiprocessors that were busy.", PERCENT_TO_RATIO),
            stored=Stored(2, 0.1)),
    Reading("sm_occupancy", _GPM_PERCENT,
            Export("sm_occupancy_ratio", "Resident warps, as a share of the most possible.", PERCENT_TO_RATIO)),
    Reading("tensor_activity", _GPM_PERCENT,
            Export("tensor_activity_ratio", "Share of time in which the tensor cores worked.", PERCENT_TO_RATIO),
            dcgm=Export("PROF_PIPE_TENSOR_ACTIVE", "Share of time in which the tensor cores worked.", PERCENT_TO_RATIO),
            stored=Stored(3, 0.1)),
    Reading("dram_activity", _GPM_PERCENT,
            Export("dram_activity_ratio", "Share of the memory bandwidth in use.", PERCENT_TO_RATIO),
            dcgm=Export("PROF_DRAM_ACTIVE", "Share of the memory bandwidth in use.", PERCENT_TO_RATIO)),

    Reading("pcie_tx_bytes_per_second", _PCIE_RATE,
            Export("pcie_transmit_bytes_per_second", "PCIe traffic from the card."),
            dcgm=Export("PROF_PCIE_TX_BYTES", "PCIe traffic from the card, in bytes a second.")),
    Reading("pcie_rx_bytes_per_second", _PCIE_RATE,
            Export("pcie_receive_bytes_per_second", "PCIe traffic to the card."),
            dcgm=Export("PROF_PCIE_RX_BYTES", "PCIe traffic to the card, in bytes a second.")),
    Reading("nvlink_tx_bytes_per_second", _NVLINK_RATE,
            Export("nvlink_transmit_bytes_per_second", "NVLink traffic from the card.")),
    Reading("nvlink_rx_bytes_per_second", _NVLINK_RATE,
            Export("nvlink_receive_bytes_per_second", "NVLink traffic to the card.")),

    Reading("power_watts", Range(0, 10_000), Export("power_watts", "Power drawn."),
            dcgm=Export("DEV_POWER_USAGE", "Power drawn, in watts."),
            stored=Stored(4, 0.1)),
    Reading("power_limit_watts", Range(1, 10_000), Export("power_limit_watts", "The power limit in force.")),
    Reading("energy_joules", Range(0, 1e14), Export("energy_joules_total", "Energy used since the driver loaded."),
            dcgm=Export("DEV_TOTAL_ENERGY_CONSUMPTION", "Energy used since the driver loaded, in millijoules.", 1000)),
    Reading("temperature_celsius", _CELSIUS, Export("temperature_celsius", "Temperature of the chip."),
            dcgm=Export("DEV_GPU_TEMP", "Temperature of the chip, in Celsius."),
            stored=Stored(5, 0.1)),
    Reading("memory_temperature_celsius", _CELSIUS, Export("memory_temperature_celsius", "Temperature of the memory."),
            dcgm=Export("DEV_MEMORY_TEMP", "Temperature of the memory, in Celsius.")),
    Reading("fan_percent", _FAN_PERCENT,
            Export("fan_speed_ratio", "Fan speed, as a share of its maximum.", PERCENT_TO_RATIO)),

    Reading("sm_clock_mhz", _MHZ, Export("sm_clock_hertz", "Clock of the multiprocessors.", _MHZ_TO_HERTZ),
            dcgm=Export("DEV_SM_CLOCK", "Clock of the multiprocessors, in MHz."),
            stored=Stored(6, 1)),
    Reading("max_sm_clock_mhz", _MHZ),
    Reading("memory_clock_mhz", _MHZ, Export("memory_clock_hertz", "Clock of the memory.", _MHZ_TO_HERTZ),
            dcgm=Export("DEV_MEM_CLOCK", "Clock of the memory, in MHz.")),
    Reading("clock_event_reasons", Range(0, 0xFFFE)),  # a bit mask, so /metrics and history handle it themselves

    Reading("ecc_corrected", _COUNT,
            Export("ecc_corrected_errors_total", "Corrected memory errors since the driver loaded.")),
    Reading("ecc_uncorrected", _COUNT,
            Export("ecc_uncorrected_errors_total", "Uncorrected memory errors since the driver loaded.")),
    Reading("remapped_rows_corrected", _COUNT,
            Export("remapped_rows_corrected_total", "Rows remapped for corrected errors."),
            dcgm=Export("DEV_CORRECTABLE_REMAPPED_ROWS", "Rows remapped for corrected errors.")),
    Reading("remapped_rows_uncorrected", _COUNT,
            Export("remapped_rows_uncorrected_total", "Rows remapped for uncorrected errors."),
            dcgm=Export("DEV_UNCORRECTABLE_REMAPPED_ROWS", "Rows remapped for uncorrected errors.")),
    Reading("row_remap_pending", _FLAG, Export("row_remap_pending", "1 if a row remap waits for a reset.")),
    Reading("row_remap_failed", _FLAG, Export("row_remap_failed", "1 if a row remap has ever failed."),
            dcgm=Export("DEV_ROW_REMAP_FAILURE", "1 if a row remap has ever failed.")),
    Reading("pcie_replays", _COUNT, Export("pcie_replays_total", "PCIe packets that had to be sent again."),
            dcgm=Export("DEV_PCIE_REPLAY_COUNTER", "PCIe packets that had to be sent again.")),
)
# fmt: on

# The resolution of each reading that history keeps, by field, in the order in which a rollup holds them.
STORED_RESOLUTIONS = {
    field: stored.resolution for stored, field in sorted((row.stored, row.field) for row in READINGS if row.stored)
}
