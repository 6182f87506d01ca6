"""The errors of a GPU's memory, and what the card has done about them."""

from ctypes import Structure, byref, c_uint, c_ulonglong, sizeof

from gpuwatch.collect.nvml.field_values import read_field_values
from gpuwatch.collect.nvml.library import Handle
from gpuwatch.collect.nvml.protocol import Fields

_MEMORY_ERROR_TYPE_CORRECTED = 0
_MEMORY_ERROR_TYPE_UNCORRECTED = 1
_VOLATILE_ECC = 0
_AGGREGATE_ECC = 1
_FI_DEV_RETIRED_SBE = 29
_FI_DEV_RETIRED_DBE = 30
_FI_DEV_RETIRED_PENDING = 31
_FLAGS: dict[int | None, bool] = {0: False, 1: True}  # any other value is a sentinel


# The oldest pynvml that we support lacks this struct.
class _SramStatus(Structure):
    c_type = "nvmlEccSramErrorStatus_v1_t"
    _fields_ = (
        ("version", c_uint),
        *((name, c_ulonglong) for name in ("aggregateUncParity", "aggregateUncSecDed", "aggregateCor")),
        *((name, c_ulonglong) for name in ("volatileUncParity", "volatileUncSecDed", "volatileCor")),
        *((f"aggregateUncBucket{part}", c_ulonglong) for part in ("L2", "Sm", "Pcie", "Mcu", "Other")),
        ("bThresholdExceeded", c_uint),
    )


def read_memory_errors(gpu: Handle) -> Fields:
    corrected_rows, uncorrected_rows, pending, failed = gpu.ask("nvmlDeviceGetRemappedRows") or [None] * 4
    corrected_pages, uncorrected_pages, page_pending = read_field_values(
        gpu, (_FI_DEV_RETIRED_SBE, _FI_DEV_RETIRED_DBE, _FI_DEV_RETIRED_PENDING)
    )
    return {
        "ecc_corrected": gpu.ask("nvmlDeviceGetTotalEccErrors", _MEMORY_ERROR_TYPE_CORRECTED, _VOLATILE_ECC),
        "ecc_uncorrected": gpu.ask("nvmlDeviceGetTotalEccErrors", _MEMORY_ERROR_TYPE_UNCORRECTED, _VOLATILE_ECC),
        "remapped_rows_corrected": corrected_rows,
        "remapped_rows_uncorrected": uncorrected_rows,
        "row_remap_pending": _FLAGS.get(pending),
        "row_remap_failed": _FLAGS.get(failed),
        "retired_pages_corrected": corrected_pages,
        "retired_pages_uncorrected": uncorrected_pages,
        "page_retirement_pending": _FLAGS.get(page_pending),
        **_read_lifetime_errors(gpu),
        **_read_sram(gpu),
    }


def _read_lifetime_errors(gpu: Handle) -> Fields:
    banks = gpu.ask("nvmlDeviceGetRowRemapperHistogram")
    return {
        "lifetime_ecc_corrected": gpu.ask("nvmlDeviceGetTotalEccErrors", _MEMORY_ERROR_TYPE_CORRECTED, _AGGREGATE_ECC),
        "lifetime_ecc_uncorrected": gpu.ask(
            "nvmlDeviceGetTotalEccErrors", _MEMORY_ERROR_TYPE_UNCORRECTED, _AGGREGATE_ECC
        ),
        "banks_without_spare_rows": None if banks is None else banks.none,
    }


def _read_sram(gpu: Handle) -> Fields:
    status = _SramStatus(1 << 24 | sizeof(_SramStatus))
    if gpu.call("nvmlDeviceGetSramEccErrorStatus", byref(status)):
        return {}
    return {
        "lifetime_sram_uncorrected": status.aggregateUncParity + status.aggregateUncSecDed,
        "sram_threshold_exceeded": _FLAGS.get(status.bThresholdExceeded),
    }
