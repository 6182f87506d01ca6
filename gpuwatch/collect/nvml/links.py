"""A GPU's links, which change slowly: PCIe, NVLink and the NVLink fabric."""

from ctypes import Structure, byref, c_ubyte, c_uint, sizeof

from gpuwatch.collect.nvml.field_values import read_field_values
from gpuwatch.collect.nvml.library import Handle
from gpuwatch.collect.nvml.protocol import Fields

_NVLINK_MAX_LINKS = 36
_LINKS_ALWAYS_TRIED = 18  # all that a card up to Blackwell has. Links beyond these are tried until one is missing.
_NVLINK_STATE_SLEEP = 2
_GPU_FABRIC_STATE_COMPLETED = 3
_FI_DEV_NVLINK_GET_STATE = 165
_FI_DEV_NVLINK_ERROR_DL_REPLAY = 161
_FI_DEV_NVLINK_ERROR_DL_RECOVERY = 162
_FI_DEV_NVLINK_ERROR_DL_CRC = 163
_FI_DEV_NVLINK_COUNT_RCV_ERRORS = 208
_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS = 215
# The fields that may hold each counter. NVLink 5, on Blackwell, has the second in place of the first.
_NVLINK_COUNTERS = {
    "nvlink_crc_errors": (_FI_DEV_NVLINK_ERROR_DL_CRC, _FI_DEV_NVLINK_COUNT_RCV_ERRORS),
    "nvlink_recoveries": (_FI_DEV_NVLINK_ERROR_DL_RECOVERY, _FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS),
    "nvlink_replays": (_FI_DEV_NVLINK_ERROR_DL_REPLAY,),
}
_UNAVAILABLE = ((1 << 32) - 1, (1 << 64) - 1)


# The oldest pynvml that we support lacks the versioned structs. Each version adds a member to the one before.
class _FabricInfoV2(Structure):
    c_type = "nvmlGpuFabricInfo_v2_t"
    _fields_ = (
        ("version", c_uint),
        ("clusterUuid", c_ubyte * 16),
        ("status", c_uint),
        ("cliqueId", c_uint),
        ("state", c_ubyte),
        ("healthMask", c_uint),
    )


class _FabricInfoV3(Structure):
    c_type = "nvmlGpuFabricInfo_v3_t"
    _fields_ = (*_FabricInfoV2._fields_, ("healthSummary", c_ubyte))


class _FabricInfoV1(Structure):
    c_type = "nvmlGpuFabricInfo_t"
    _fields_ = _FabricInfoV2._fields_[1:-1]


def read_links(gpu: Handle) -> Fields:
    return {
        "pcie_width": gpu.ask("nvmlDeviceGetCurrPcieLinkWidth"),
        "pcie_replays": gpu.ask("nvmlDeviceGetPcieReplayCounter"),
        **_read_nvlinks(gpu),
        **_read_fabric(gpu),
    }


def _read_nvlinks(gpu: Handle) -> Fields:
    active: dict[int, bool] = {}
    for link in range(_NVLINK_MAX_LINKS):
        if (state := gpu.ask("nvmlDeviceGetNvLinkState", link)) in (0, 1):
            active[link] = bool(state)
        elif link >= _LINKS_ALWAYS_TRIED:
            break
    if not active:
        return {}
    # A link that sleeps to save power is not down.
    inactive = [link for link, is_active in active.items() if not is_active]
    states = read_field_values(gpu, [(_FI_DEV_NVLINK_GET_STATE, link) for link in inactive])
    inactive = [link for link, state in zip(inactive, states, strict=True) if state != _NVLINK_STATE_SLEEP]
    if len(inactive) == len(active):  # as on a PCIe card that has no bridge fitted
        return {"nvlinks_up": 0}
    fields: Fields = {"nvlinks_up": len(active) - len(inactive), "inactive_nvlinks": inactive}
    for name, field_ids in _NVLINK_COUNTERS.items():
        for field_id in field_ids:
            values = read_field_values(gpu, [(field_id, link) for link in active])
            if counts := [value for value in values if value is not None and value not in _UNAVAILABLE]:
                fields[name] = sum(counts)
                break
    return fields


def _read_fabric(gpu: Handle) -> Fields:
    info = _fabric_info(gpu)
    if info is None or not info.state:  # a state of 0 means that the card is on no fabric
        return {}
    if info.state != _GPU_FABRIC_STATE_COMPLETED:  # the other members have no meaning until then
        return {"fabric_state": info.state}
    return {
        "fabric_state": info.state,
        "fabric_status": info.status,
        "fabric_health_mask": getattr(info, "healthMask", None),
        "fabric_health_summary": getattr(info, "healthSummary", 0) or None,
    }


def _fabric_info(gpu: Handle) -> Structure | None:
    """The newest version that the driver knows."""
    info: Structure
    for version, struct in ((3, _FabricInfoV3), (2, _FabricInfoV2)):
        info = struct(version << 24 | sizeof(struct))
        if not gpu.call("nvmlDeviceGetGpuFabricInfoV", byref(info)):
            return info
    info = _FabricInfoV1()
    return None if gpu.call("nvmlDeviceGetGpuFabricInfo", byref(info)) else info
