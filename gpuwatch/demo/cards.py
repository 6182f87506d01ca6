"""Card models, and what a card reads under a load."""

from typing import NamedTuple

from msgspec import structs

from gpuwatch.model.gpu import POWER_CAP, Allocation, Gpu
from gpuwatch.text import MIB

_IDLE_CLOCK_REASON = 0x1


class SimulatedCard(NamedTuple):
    name: str
    compute_capability: str
    memory: int
    context: int  # what a bare CUDA context takes
    idle_watts: float
    limit_watts: float
    clock_mhz: float
    pcie_generation: int
    has_gpm: bool = False  # only Hopper and newer report SM activity
    part_number: str = "692-2G520-0200-000"
    vbios_version: str = "96.00.99.00.01"

    def share(self, fraction: float) -> int:
        """Allocators take memory in blocks of 2 MiB."""
        return int(self.memory * fraction) // (2 * MIB) * 2 * MIB


V100 = SimulatedCard("Tesla V100-SXM2-32GB", "7.0", 32510 * MIB, 410 * MIB, 42, 300, 1530, 3)
A100 = SimulatedCard("NVIDIA A100-SXM4-80GB", "8.0", 81920 * MIB, 416 * MIB, 62, 400, 1410, 4)
H100 = SimulatedCard("NVIDIA H100 80GB HBM3", "9.0", 81559 * MIB, 518 * MIB, 72, 700, 1980, 5, has_gpm=True)
H200 = SimulatedCard("NVIDIA H200", "9.0", 143771 * MIB, 518 * MIB, 78, 700, 1980, 5, has_gpm=True)
L40S = SimulatedCard("NVIDIA L40S", "8.9", 46068 * MIB, 424 * MIB, 34, 350, 2520, 4)


def read_card(card: SimulatedCard, bare: Gpu, allocations: list[Allocation], activity: float) -> Gpu:
    """`activity` is the percentage of SMs with work. Power and heat follow it, not utilization."""
    used = min(card.memory, sum(allocation.memory_used or 0 for allocation in allocations))
    utilization = min(100, sum(allocation.sm_utilization or 0 for allocation in allocations))
    load = min(1, activity / 90)
    awake_watts = card.idle_watts * (1.6 if allocations else 1)
    return structs.replace(
        bare,
        memory_total=card.memory,
        memory_used=used,
        memory_free=card.memory - used,
        utilization=utilization,
        memory_utilization=round(activity / 2),
        sm_activity=round(activity, 1) if card.has_gpm else None,
        tensor_activity=round(activity * 0.45, 1) if card.has_gpm else None,
        power_watts=round(awake_watts + (card.limit_watts - awake_watts) * load, 1),
        power_limit_watts=card.limit_watts,
        temperature_celsius=round(31 + bare.index % 4 + 38 * load),
        sm_clock_mhz=card.clock_mhz if allocations else 345,
        max_sm_clock_mhz=card.clock_mhz,
        clock_event_reasons=POWER_CAP if load > 0.97 else 0 if utilization else _IDLE_CLOCK_REASON,
        ecc_uncorrected=0,
        lifetime_ecc_corrected=0,
        lifetime_ecc_uncorrected=0,
        pcie_generation=card.pcie_generation,
        pcie_max_generation=card.pcie_generation,
        pcie_width=16,
        pcie_max_width=16,
        allocations=tuple(allocations),
    )
