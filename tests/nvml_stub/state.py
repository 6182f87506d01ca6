"""The lines of the file that nvml_stub.c answers from. -1 stands for a reading that the card does not support."""

MIB = 1 << 20
COMPUTE_MODES = {"default": 0, "prohibited": 2, "exclusive_process": 3}
MEMORY = ["memory_total", "memory_used", "memory_free"]
ROW_REMAPS = ["remapped_rows_corrected", "remapped_rows_uncorrected", "row_remap_pending", "row_remap_failed"]
LINKS = [f"{link}_bytes_per_second" for link in ("pcie_tx", "pcie_rx", "nvlink_tx", "nvlink_rx")]
NVLINK_ERRORS = ["nvlink_replays", "nvlink_recoveries", "nvlink_crc_errors"]
RETIRED_PAGES = ["retired_pages_corrected", "retired_pages_uncorrected", "page_retirement_pending"]
FABRIC = ["fabric_state", "fabric_status", "fabric_health_mask", "fabric_health_summary"]
XID_EVENT, UNAVAILABLE_EVENT, RECOVERY_ACTION_EVENT = 0x8, 0x4000, 0x8000


def _integers(fields, *keys, scale=1, absent=-1):
    return [absent if fields.get(key) is None else round(fields[key] * scale) for key in keys]


def _reals(fields, *keys, scale=1):
    return [-1 if fields.get(key) is None else fields[key] * scale for key in keys]


def _line(*words):
    return " ".join(map(str, words))


def driver_line(header, init_error):
    major, minor = map(int, header["cuda_version"].split("."))
    return _line("driver", header["driver_version"], major * 1000 + minor * 10, init_error)


def event_lines(index, gpu):
    events = [*((XID_EVENT, code) for code in gpu.get("xids", [])), *gpu.get("stub_events", [])]
    return [_line("event", index, *event) for event in events]


def _health_line(gpu):
    inactive = gpu.get("inactive_nvlinks", [])
    states = dict.fromkeys(inactive, "0") | dict.fromkeys(gpu.get("stub_sleeping_nvlinks", []), "2")
    links = "".join(states.get(link, "1") for link in range(gpu.get("nvlinks_up", 0) + len(inactive)))
    return _line(
        "health",
        *(gpu.get(name) or "-" for name in ("serial", "part_number", "vbios_version")),
        links or "-",
        *_integers(gpu, "stub_module"),
        *_integers(gpu, "pcie_generation", "pcie_max_generation", absent=5),
        *_integers(gpu, "pcie_width", "pcie_max_width", absent=16),
        *_integers(gpu, "pcie_replays", *NVLINK_ERRORS, absent=0),
        *_integers(gpu, "recovery_action"),
        *_integers(gpu, "lifetime_ecc_corrected", "lifetime_ecc_uncorrected", "lifetime_sram_uncorrected", absent=0),
        *_integers(gpu, "sram_threshold_exceeded", "banks_without_spare_rows", *RETIRED_PAGES),
        *_integers(gpu, *FABRIC, absent=0),
    )


def gpu_lines(index, gpu, pids):
    instances = {instance.get("index", slot): instance for slot, instance in enumerate(gpu.get("mig_instances", []))}
    yield _line(
        "gpu",
        gpu["uuid"],
        gpu.get("pci_bus_id") or f"00000000:{0x10 + index:02X}:00.0",
        gpu.get("stub_fault") or gpu.get("fault") or "-",
        *_integers(gpu, "minor"),
        *(gpu.get("compute_capability") or "9.0").split("."),
        *_integers(gpu, *MEMORY, "utilization", "memory_utilization"),
        *_integers(gpu, "power_watts", "power_limit_watts", scale=1000),
        *_integers(gpu, "temperature_celsius", "sm_clock_mhz", "clock_event_reasons", "ecc_uncorrected"),
        *_reals(gpu, "sm_activity", "tensor_activity"),
        gpu.get("name") or "NVIDIA H100",
    )
    yield _line(
        "more",
        COMPUTE_MODES[gpu.get("compute_mode") or "default"],
        int(bool(instances or gpu.get("mig_enabled"))),
        *_integers(gpu, "stub_garbage", absent=0),
        *_integers(gpu, "memory_temperature_celsius"),
        *_integers(gpu, "ecc_corrected", *ROW_REMAPS, absent=0),
        *_reals(gpu, "sm_occupancy"),
        *_reals(gpu, *LINKS, scale=1 / MIB),
    )
    yield _health_line(gpu)
    for slot, instance in instances.items():
        figures = _integers(instance, "gpu_instance_id", "compute_instance_id", *MEMORY)
        figures += _reals(instance, "graphics_activity", "sm_activity", "tensor_activity", "dram_activity")
        yield _line("instance", slot, instance["uuid"], instance.get("profile") or "1g.10gb", *figures)
    slots = {instance["uuid"]: slot for slot, instance in instances.items()}
    for allocation in gpu.get("allocations") or []:
        yield _line(
            "allocation",
            index,
            slots.get(allocation.get("mig_uuid"), -1),
            allocation.get("kind", "compute"),
            pids.get(allocation["pid"], allocation["pid"]),
            *_integers(allocation, "memory_used"),
            *_integers(allocation, "sm_utilization", absent=0),
        )
