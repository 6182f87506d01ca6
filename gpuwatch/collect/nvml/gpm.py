"""GPU performance monitoring (Hopper and later): what the SMs, the memory and the links did between two samples."""

import ctypes
import functools
import math
from typing import Any

from gpuwatch.collect.nvml import codes
from gpuwatch.collect.nvml.library import Handle, ask, attempt, binding, check
from gpuwatch.collect.nvml.protocol import GPM_REFUSED, Fields

_INTERVAL_SECONDS = 10
# The first interval is short so that a one-shot check gets values too. NVML needs over 100 ms between two samples.
_FIRST_INTERVAL_SECONDS = 0.2
_PERCENTAGES = {
    binding.NVML_GPM_METRIC_GRAPHICS_UTIL: "graphics_activity",
    binding.NVML_GPM_METRIC_SM_UTIL: "sm_activity",
    binding.NVML_GPM_METRIC_SM_OCCUPANCY: "sm_occupancy",
    binding.NVML_GPM_METRIC_ANY_TENSOR_UTIL: "tensor_activity",
    binding.NVML_GPM_METRIC_DRAM_BW_UTIL: "dram_activity",
}
_RATES = {  # NVML gives MiB a second
    binding.NVML_GPM_METRIC_PCIE_TX_PER_SEC: "pcie_tx_bytes_per_second",
    binding.NVML_GPM_METRIC_PCIE_RX_PER_SEC: "pcie_rx_bytes_per_second",
    binding.NVML_GPM_METRIC_NVLINK_TOTAL_RX_PER_SEC: "nvlink_rx_bytes_per_second",
    binding.NVML_GPM_METRIC_NVLINK_TOTAL_TX_PER_SEC: "nvlink_tx_bytes_per_second",
}
_METRICS = [*_PERCENTAGES, *_RATES]
# The request has a slot for every metric that its author knew, and the driver may be newer than pynvml.
_MAX_REQUEST_BYTES = 64 * 1024


@functools.cache
def _request() -> Any:
    request = binding.c_nvmlGpmMetricsGet_t(version=binding.NVML_GPM_METRICS_GET_VERSION, numMetrics=len(_METRICS))
    ctypes.resize(request, max(ctypes.sizeof(request), _MAX_REQUEST_BYTES))
    for slot, metric in enumerate(_METRICS):
        request.metrics[slot].metricId = metric
    return request


class GpmReader:
    """Reads the metrics of a GPU or of one of its GPU instances, and repeats them until the next reading is due."""

    def __init__(self, handle: Handle, gpu_instance_id: int | None = None) -> None:
        self._handle = handle
        self._gpu_instance_id = gpu_instance_id
        self._samples: list[object] = []
        self._is_refused = False
        self._has_earlier = False
        self._due = 0.0
        self._values: Fields = {}

    def read(self, now: float) -> Fields:
        if now >= self._due:
            sampled = self._sample()
            self._values = self._compare() if sampled and self._has_earlier else {}
            is_first = sampled and not self._has_earlier
            # The reading is due a little early, so that jitter does not put it off until the sample after.
            self._due = now + (_FIRST_INTERVAL_SECONDS if is_first else 0.98 * _INTERVAL_SECONDS)
            self._has_earlier = sampled
            if self._is_refused:
                self._values = {GPM_REFUSED: True}
        return self._values

    def close(self) -> None:
        while self._samples:
            attempt("nvmlGpmSampleFree", self._samples.pop())

    def _sample(self) -> bool:
        if not self._samples:
            code, support = self._handle.attempt("nvmlGpmQueryDeviceSupport")
            self._is_refused = code == codes.NO_PERMISSION
            if code or not support.isSupportedDevice:
                return False
            samples = [ask("nvmlGpmSampleAlloc"), ask("nvmlGpmSampleAlloc")]
            if None in samples:
                return False
            self._samples = samples
        self._samples.reverse()
        if self._gpu_instance_id is None:
            code, _ = attempt("nvmlGpmSampleGet", self._handle.pointer, self._samples[1])
        else:
            code, _ = attempt("nvmlGpmMigSampleGet", self._handle.pointer, self._gpu_instance_id, self._samples[1])
        self._is_refused = check(code) == codes.NO_PERMISSION
        return not code

    def _compare(self) -> Fields:
        request = _request()
        request.sample1, request.sample2 = self._samples
        if ask("nvmlGpmMetricsGet", request) is None:
            return {}
        values = {}
        for metric in request.metrics[: len(_METRICS)]:
            metric_id, value = metric.metricId, metric.value
            if metric.nvmlReturn or not math.isfinite(value) or value < 0:
                continue
            if metric_id in _RATES:
                values[_RATES[metric_id]] = round(value * (1 << 20))
            else:
                values[_PERCENTAGES[metric_id]] = round(min(value, 100), 3)  # light inference reads 0.08
        return values
