"""Every kind of finding, with the title that people see."""

LIVE_KINDS = {
    "stray_context": "Stray context",
    "unassigned_gpu": "GPU used without a grant",
    "oom_risk": "Memory about to run out",
    "memory_leak": "Memory leak",
    "idle_holder": "Idle process holds memory",
    "idle_allocation": "Granted GPU unused",
    "orphan_memory": "Memory with no process",
    "stalled_job": "Stalled job",
    "hardware_fault": "Hardware fault",
    "kernel_fault": "Fault in a GPU program",
    "throttled": "Clocks held down",
    "arch_unsupported": "Software too old for the card",
    "driver_too_old": "Driver too old",
    "driver_mismatch": "Driver and library differ",
    "monitor_blind": "gpuwatch cannot see",
    "node_down": "Node not reporting",
    "clock_skew": "Node's clock is off",
    "duplicate_node": "Two agents with one name",
}

# The live kinds that a hub finds about a node. The rest come from its agent.
HUB_KINDS = ("node_down", "clock_skew", "duplicate_node")

EXPLAIN_KINDS = {
    "invalid_ordinal": "No GPU with that number",
    "oom_capacity": "Too big for the card",
    "oom_neighbour": "Memory taken by another process",
    "oom_fragmentation": "Fragmented memory",
    "oom_preallocation": "Memory claimed up front",
    "oom_host": "Host memory ran out",
    "library_mismatch": "Libraries do not match",
    "toolchain_bug": "Known compiler or library bug",
    "launch_resources": "Kernel asks for too much",
    "device_busy": "GPU busy or exclusive",
    "no_device": "No GPU visible",
    "collective_timeout": "Collective timed out",
    "duplicate_gpu": "Ranks share one GPU",
}


def title_of(kind: str) -> str:
    """A hub may meet kinds from an agent newer than itself."""
    return LIVE_KINDS.get(kind) or EXPLAIN_KINDS.get(kind) or kind.replace("_", " ").capitalize()
