"""Which ranks of a job differ from their peers at this moment, and how.

Ranks in a collective advance together, and those that wait spin at full utilization. So the slow rank is either as
busy as its peers with a worse card, link or share, or it is the one that is not busy.
"""

import string
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from statistics import median_high
from typing import Literal, NamedTuple

from gpuwatch.config.straggler import StragglerSettings
from gpuwatch.detect.cluster.straggler.readings import Rank, Readings
from gpuwatch.detect.ranks import IDLE_UTILIZATION
from gpuwatch.model.gpu import POWER_CAP, Gpu

StragglerReason = Literal["shared_gpu", "slow_clock", "pcie_link", "nvlink", "network_link", "idle_rank"]

# Utilization is in percent. A card below this lowers its clock and its PCIe generation to save power.
_MIN_BUSY_UTILIZATION = 60
# Peers that wait in a collective are at or near 100. Unequal pipeline stages are spread out below this.
_MIN_WAITING_UTILIZATION = 90
# A neighbour below this, such as a notebook that is used now and then, takes little from the rank.
_MIN_NEIGHBOUR_UTILIZATION = 15
# A card that works harder than its peers meets the same power limit sooner, and loses up to a third of its clock.
_MAX_POWER_CAPPED_CLOCK_FRACTION = 0.6
# Replicas of one model hold about equal memory. Pipeline stages, and a generator beside a trainer, do not.
_MAX_REPLICA_MEMORY_DIFFERENCE = 0.15
# Processes without rank numbers may be separate experiments, so they must be more alike, and more of them.
_MAX_UNNUMBERED_MEMORY_DIFFERENCE = 0.05
_MIN_UNNUMBERED_RANKS = 3
# Spinning moves no data, so peers that wait use memory no more than the slow rank. Peers that use it this many times
# as much are getting on with work of their own.
_MAX_WAITING_MEMORY_UTILIZATION_RATIO = 1.5
# More idle ranks than this share of the job are one of its pipeline stages.
_MAX_IDLE_RANKS_FRACTION = 0.25
# A port of the job's network that is down or degraded loses half its rate or more. A node that lacks less than that
# differs only in a slower port, such as one for management, which NCCL does not wait for.
_MIN_LOST_FRACTION_OF_FASTEST_PORT = 0.45
_GIGABITS_PER_LANE = {1: 2, 2: 4, 3: 7.9, 4: 15.8, 5: 31.5, 6: 60.5}  # by PCIe generation


class Outlier(NamedTuple):
    rank: Rank
    reason: StragglerReason
    value: float  # the rank's value for that reason
    usual: float  # and the median of its peers
    peers: int


def find_outliers(ranks: Sequence[Rank], settings: StragglerSettings) -> list[Outlier]:
    """A rank's peers run the same program on the same model of card."""
    numbered = [rank for rank in ranks if rank.process.has_rank_number]
    numbers = {(r.node, r.process.local_rank) if r.process.rank is None else r.process.rank for r in numbered}
    # A number that is used twice shows several runs in one allocation, and nothing says which rank is in which.
    is_numbered = len(numbers) == len(numbered) > 1
    groups: dict[tuple[str | None, str], list[Rank]] = defaultdict(list)
    for rank in numbered if is_numbered else ranks:
        # Workers that retitle themselves put their number in the title, as in VLLM::Worker_TP3.
        groups[rank.gpu.name, rank.process.name.rstrip(string.digits)].append(rank)
    fewest = 2 if is_numbered else _MIN_UNNUMBERED_RANKS
    peer_groups = (_Peers(group, is_numbered, settings) for group in groups.values() if len(group) >= fewest)
    return [outlier for peers in peer_groups for outlier in peers.outliers()]


def _median(values: Iterable[float | None]) -> float:
    """0 if none is known, which no rank can fall short of."""
    known = [value for value in values if value is not None]
    return median_high(known) if known else 0


def _pcie_gigabits(gpu: Gpu) -> float | None:
    return gpu.pcie_width and gpu.pcie_width * _GIGABITS_PER_LANE.get(gpu.pcie_generation or 0, 1)


class _Peers:
    """The medians include the outliers, and lean to the healthy side, so up to half of the ranks can stand out."""

    def __init__(self, ranks: Sequence[Rank], is_numbered: bool, settings: StragglerSettings) -> None:
        self._ranks, self._is_numbered, self._settings = ranks, is_numbered, settings
        self._typical = [rank.typical() for rank in ranks]
        self._utilization = _median(readings.utilization for readings in self._typical)
        self._clock = _median(readings.clock_mhz for readings in self._typical)
        self._pcie = _median(_pcie_gigabits(rank.gpu) for rank in ranks)
        self._nvlinks = _median(rank.gpu.nvlinks_up for rank in ranks)
        self._network = _median(sum(rank.port_gigabits) for rank in ranks)

    @cached_property
    def _memory_utilization(self) -> float:
        return _median(readings.memory_utilization for readings in self._typical)

    @cached_property
    def _memory(self) -> float:
        return _median(rank.memory_used for rank in self._ranks)

    def outliers(self) -> list[Outlier]:
        if self._utilization < _MIN_BUSY_UTILIZATION:
            return []  # something other than a rank limits this job
        by_reason: dict[StragglerReason, list[Outlier]] = defaultdict(list)
        for rank, readings in zip(self._ranks, self._typical, strict=True):
            found = self._shared(readings) or self._slow_card(rank, readings) or self._idle(rank, readings)
            if found and (self._is_numbered or self._is_awaited(rank, readings)):
                by_reason[found[0]].append(Outlier(rank, *found, peers=len(self._ranks) - 1))
        if len(idle := by_reason["idle_rank"]) > 1:
            is_few = len(idle) <= _MAX_IDLE_RANKS_FRACTION * len(self._ranks)
            if not is_few or len({outlier.rank.node for outlier in idle}) > 1:
                idle.clear()
        return [outlier for found in by_reason.values() if 2 * len(found) <= len(self._ranks) for outlier in found]

    def _shared(self, readings: Readings) -> tuple[StragglerReason, float, float] | None:
        taken = readings.neighbour_utilization or 0
        return ("shared_gpu", taken, 0) if taken >= _MIN_NEIGHBOUR_UTILIZATION else None

    def _slow_card(self, rank: Rank, readings: Readings) -> tuple[StragglerReason, float, float] | None:
        gpu, clock, is_busy = rank.gpu, readings.clock_mhz, (readings.utilization or 0) >= _MIN_BUSY_UTILIZATION
        if is_busy and clock and clock < self._settings.clock_percent / 100 * self._clock:
            limit = _median(peer.gpu.power_limit_watts for peer in self._ranks)
            works_harder = gpu.clock_event_reasons == POWER_CAP and (gpu.power_limit_watts or limit) >= limit
            if not works_harder or clock < _MAX_POWER_CAPPED_CLOCK_FRACTION * self._clock:
                return "slow_clock", clock, self._clock
        if (pcie := _pcie_gigabits(gpu)) and pcie < self._pcie and self._has_slow_pcie(gpu, pcie, is_busy):
            return "pcie_link", pcie, self._pcie
        # A card with no NVLink up may never have had a bridge.
        if gpu.nvlinks_up and gpu.nvlinks_up < self._nvlinks:
            return "nvlink", gpu.nvlinks_up, self._nvlinks
        if (network := sum(rank.port_gigabits)) < self._network and self._has_slow_network(rank, network):
            return "network_link", network, self._network
        return None

    def _has_slow_network(self, rank: Rank, gigabits: float) -> bool:
        """A node with another number of ports, or of ports whose rate is known, is not compared."""
        fastest = _median(max(peer.port_gigabits, default=0) for peer in self._ranks)
        is_alike = len(rank.port_gigabits) == _median(len(peer.port_gigabits) for peer in self._ranks)
        return is_alike and self._network - gigabits >= _MIN_LOST_FRACTION_OF_FASTEST_PORT * fastest

    def _has_slow_pcie(self, gpu: Gpu, gigabits: float, is_busy: bool) -> bool:
        """Boards with slots of different widths are common, so the link must also be below what its slot supports."""
        width = min(filter(None, [gpu.pcie_max_width, gpu.pcie_slot_width]), default=0)
        is_narrow = (gpu.pcie_width or 0) < width and bool(gpu.pcie_slot_width or len(self._ranks) > 2)
        is_old = is_busy and (gpu.pcie_generation or 0) < (gpu.pcie_max_generation or 0)
        return (is_narrow or is_old) and round(self._pcie / gigabits) >= 2

    def _idle(self, rank: Rank, readings: Readings) -> tuple[StragglerReason, float, float] | None:
        utilization = readings.utilization
        if utilization is None or utilization >= self._settings.utilization_percent / 100 * self._utilization:
            return None
        if utilization <= IDLE_UTILIZATION and not self._is_numbered:
            return None  # a process that does nothing shows no sign of advancing together with the others
        if self._most_wait and self._holds_usual_memory(rank, _MAX_REPLICA_MEMORY_DIFFERENCE):
            return "idle_rank", utilization, self._utilization
        return None

    @cached_property
    def _most_wait(self) -> bool:
        waiting = sum((readings.utilization or 0) >= _MIN_WAITING_UTILIZATION for readings in self._typical)
        return waiting >= min((1 - _MAX_IDLE_RANKS_FRACTION) * len(self._ranks), len(self._ranks) - 1)

    def _holds_usual_memory(self, rank: Rank, tolerance: float) -> bool:
        return abs((rank.memory_used or 0) - self._memory) <= tolerance * self._memory

    @cached_property
    def _are_replicas(self) -> bool:
        return all(self._holds_usual_memory(rank, _MAX_UNNUMBERED_MEMORY_DIFFERENCE) for rank in self._ranks)

    def _is_awaited(self, rank: Rank, readings: Readings) -> bool:
        """Whether the readings alone show that processes without rank numbers advance together with this one."""
        own = readings.memory_utilization
        is_in_step = own is not None and self._memory_utilization <= _MAX_WAITING_MEMORY_UTILIZATION_RATIO * own
        return is_in_step and rank.memory_used is not None and self._are_replicas
