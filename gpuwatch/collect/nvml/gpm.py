"""GPU performance monitoring (Hopper and later): what the SMs, the memory and the links did between two samples."""

import functools
import math
from ctypes import Structure, byref, c_double, c_uint, c_void_p

from gpuwatch.collect.nvml.library import Handle, call
from gpuwatch.collect.nvml.protocol import Fields

_INTERVAL_SECONDS = 10
# The first interval is short so that a one-shot check gets values too. NVML needs over 100 ms between two samples.
_FIRST_INTERVAL_SECONDS = 0.2
_PERCENTAGES = {1: "graphics_activity", 2: "sm_activity", 3: "sm_occupancy", 5: "tensor_activity", 10: "dram_activity"}
_RATES = {  # NVML gives MiB a second
    20: "pcie_tx_bytes_per_second",
    21: "pcie_rx_bytes_per_second",
    60: "nvlink_rx_bytes_per_second",
    61: "nvlink_tx_bytes_per_second",
}
_METRICS = [*_PERCENTAGES, *_RATES]
_METRIC_SLOTS = 1024  # the driver's struct has a slot for every metric that it knows: 477 in release 620


class _Metric(Structure):
    _fields_ = (("id", c_uint), ("code", c_uint), ("value", c_double), ("names", c_void_p * 3))


class _Request(Structure):
    _fields_ = (
        ("version", c_uint),
        ("count", c_uint),
        ("earlier", c_void_p),
        ("later", c_void_p),
        ("metrics", _Metric * _METRIC_SLOTS),
    )


@functools.cache
def _request() -> _Request:
    request = _Request(version=1, count=len(_METRICS))
    for slot, metric in enumerate(_METRICS):
        request.metrics[slot].id = metric
    return request


class GpmReader:
    """Reads one GPU's metrics, and repeats the last values until the next reading is due."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._samples: list[c_void_p] = []
        self._has_earlier = False
        self._due = 0.0
        self._values: Fields = {}

    def read(self, now: float) -> Fields:
        if now >= self._due:
            sampled = self._sample()
            self._values = self._compare() if sampled and self._has_earlier else {}
            # The reading is due a little early, so that jitter does not put it off until the sample after.
            self._due = now + (
                _FIRST_INTERVAL_SECONDS if sampled and not self._has_earlier else 0.98 * _INTERVAL_SECONDS
            )
            self._has_earlier = sampled
        return self._values

    def _sample(self) -> bool:
        if not self._samples:
            support = (c_uint * 2)(1)  # the struct's version, and the answer
            if self._handle.call("nvmlGpmQueryDeviceSupport", support) or not support[1]:
                return False
            samples = [c_void_p(), c_void_p()]
            if any(call("nvmlGpmSampleAlloc", byref(sample)) for sample in samples):
                return False
            self._samples = samples
        self._samples.reverse()
        return not self._handle.call("nvmlGpmSampleGet", self._samples[1])

    def _compare(self) -> Fields:
        request = _request()
        request.earlier, request.later = self._samples
        if call("nvmlGpmMetricsGet", byref(request)):
            return {}
        values = {}
        for metric in request.metrics[: len(_METRICS)]:
            if metric.code or not math.isfinite(metric.value) or metric.value < 0:
                continue
            if metric.id in _RATES:
                values[_RATES[metric.id]] = round(metric.value * (1 << 20))
            else:
                values[_PERCENTAGES[metric.id]] = round(min(metric.value, 100), 3)  # light inference reads 0.08
        return values
