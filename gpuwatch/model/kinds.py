"""Every kind of finding and its traits. The dashboard gets this table from `/api/v1/session`."""

from typing import Literal

from msgspec import Struct


class Kind(Struct, frozen=True, omit_defaults=True):
    title: str
    # Who raises it. The hub also raises `stalled_job` for a job that spans nodes, and `explain` reports live kinds too.
    found_by: Literal["agent", "hub", "explain"] = "agent"
    # Orders the alerts of one severity, highest first: what is about to kill a job, what has, and what only wastes.
    priority: int = 0
    # The admin acts on it, even where it names a user who is affected. That user may therefore not silence it.
    about_machine: bool = False
    # While it fires, nothing current is known of its node, so the alerts from that node's agent are stale.
    makes_node_stale: bool = False
    # Marks a process that the finding says is on the wrong GPU.
    misplaced_label: str | None = None
    # Completes "2 GPUs ..." where the cost is whole GPUs and not bytes.
    gpu_cost: str | None = None
    # Heads a notification, where "TITLE on {place}" would read badly.
    heading: str | None = None
    # The charts of its GPU that show the cause, on the alert's page. With none, that page shows the memory chart.
    charts: tuple[Literal["memory", "stray", "activity", "power", "clock", "temperature", "links"], ...] = ()
    # A few samples are enough to find it, so a one-shot check reports it.
    one_shot: bool = False
    # The severities at which it keeps new jobs off its GPUs, so that they are not free.
    blocks_gpu_at: tuple[str, ...] = ()
    # It harms whatever runs on its GPUs, so `at_risk` keeps every job that was there while it fired.
    hits_jobs: bool = False
    # It is a fault of the machine that counts towards the verdict on its node and its GPUs.
    affects_health: bool = False
    # Many healthy jobs have it, so the overview shows it on the GPU's tile and does not count it as a problem.
    tile_only: bool = False
    # At `info` it only says how gpuwatch was set up, as without root. It is then shown as a notice, and is no problem.
    notice_at_info: bool = False


KINDS = {
    "stray_context": Kind(
        "Stray context", priority=1, misplaced_label="Stray", one_shot=True, charts=("memory", "stray")
    ),
    "unassigned_gpu": Kind("GPU used without a grant", priority=3, misplaced_label="Not granted", one_shot=True),
    "oom_risk": Kind("Memory about to run out", priority=10),
    "memory_leak": Kind("Memory leak", priority=2),
    "low_headroom": Kind("Little memory to spare", priority=-1, tile_only=True),
    "idle_holder": Kind("Idle process holds memory", charts=("activity", "memory")),
    "idle_allocation": Kind("Granted GPU unused", gpu_cost="held and unused", charts=("activity",)),
    "low_utilization": Kind("Low GPU utilization", gpu_cost="held and little used", charts=("activity", "memory")),
    "orphan_memory": Kind("Memory with no process", one_shot=True),
    "stalled_job": Kind("Stalled job", priority=6, gpu_cost="held with no progress", charts=("activity", "power")),
    "straggler": Kind("One rank holds a job back", priority=2, charts=("activity", "clock")),
    "hardware_fault": Kind(
        "Hardware fault",
        priority=8,
        about_machine=True,
        gpu_cost="at fault",
        one_shot=True,
        blocks_gpu_at=("warning", "critical"),
        hits_jobs=True,
        affects_health=True,
        charts=("power", "temperature"),
    ),
    "fabric_fault": Kind(
        "NVLink fabric fault",
        priority=8,
        about_machine=True,
        gpu_cost="on a faulty fabric",
        one_shot=True,
        blocks_gpu_at=("critical",),
        hits_jobs=True,
        affects_health=True,
        charts=("activity",),
    ),
    "link_degraded": Kind(
        "Link degraded",
        priority=7,
        about_machine=True,
        gpu_cost="on a degraded link",
        one_shot=True,
        blocks_gpu_at=("critical",),
        hits_jobs=True,
        affects_health=True,
        charts=("links", "activity"),
    ),
    "kernel_fault": Kind("Fault in a GPU program", priority=5),
    # The warning is for a software slowdown, which ends with the job that heated the card.
    "throttled": Kind(
        "Clocks held down",
        about_machine=True,
        gpu_cost="slowed down",
        blocks_gpu_at=("critical",),
        hits_jobs=True,
        affects_health=True,
        charts=("clock", "temperature"),
    ),
    "arch_unsupported": Kind("Software too old for the card"),
    "driver_too_old": Kind("Driver too old"),
    "driver_mismatch": Kind(
        "Driver and library differ", priority=7, about_machine=True, one_shot=True, affects_health=True
    ),
    "monitor_blind": Kind("gpuwatch cannot see", priority=4, about_machine=True, one_shot=True, notice_at_info=True),
    "node_down": Kind(
        "Node not reporting",
        "hub",
        priority=9,
        about_machine=True,
        makes_node_stale=True,
        heading="{place} not reporting",
    ),
    "hub_overloaded": Kind("Hub overloaded", "hub", priority=10, about_machine=True, heading="The hub is overloaded"),
    "clock_skew": Kind("Node's clock is off", "hub", about_machine=True),
    "duplicate_node": Kind("Two agents with one name", "hub", about_machine=True),
    "invalid_ordinal": Kind("No GPU with that number", "explain"),
    "oom_capacity": Kind("Too big for the card", "explain"),
    "oom_neighbour": Kind("Memory taken by another process", "explain"),
    "oom_fragmentation": Kind("Fragmented memory", "explain"),
    "oom_preallocation": Kind("Memory claimed up front", "explain"),
    "oom_host": Kind("Host memory ran out", "explain"),
    "library_mismatch": Kind("Libraries do not match", "explain"),
    "toolchain_bug": Kind("Known compiler or library bug", "explain"),
    "launch_resources": Kind("Kernel asks for too much", "explain"),
    "device_busy": Kind("GPU busy or exclusive", "explain"),
    "no_device": Kind("No GPU visible", "explain"),
    "collective_timeout": Kind("Collective timed out", "explain"),
    "duplicate_gpu": Kind("Ranks share one GPU", "explain"),
    "program_error": Kind("The program's own error", "explain"),
    "scheduler_kill": Kind("Ended by the scheduler", "explain"),
    "network_fault": Kind("Ranks cannot reach each other", "explain"),
}

# The kinds that can be alerts.
LIVE_KINDS = {name: kind for name, kind in KINDS.items() if kind.found_by != "explain"}
HEALTH_KINDS = [name for name, kind in KINDS.items() if kind.affects_health]
GPU_BLOCKING_KINDS = [name for name, kind in KINDS.items() if kind.blocks_gpu_at]


def traits_of(kind: str) -> Kind:
    """A kind that is not listed gets the defaults, because a hub may hear from an agent newer than itself."""
    return KINDS.get(kind) or Kind(kind.replace("_", " ").capitalize())


def title_of(kind: str) -> str:
    return traits_of(kind).title
