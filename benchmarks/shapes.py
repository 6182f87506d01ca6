"""Seeded families of memory curves, leaking and healthy, in the manner of real jobs.

A curve gives a process's memory as a share of the card, at each second of a run of some minutes. The benchmark then
slows and thins the run, so that the same curve stands for hours or days.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate

SECONDS = 900  # every curve is this long; a leak is cut off where it no longer fits
STARTUP = 6  # every job takes its working set over its first seconds

Curve = list[float]


@dataclass
class Shape:
    curves: list[Curve]  # one for each process; 0 where it is not there
    leaks_from: int | None = None
    leaking: int = 1  # how many of the curves, from the first, leak
    idle_until: int = 0  # it runs no kernels before this
    # Growth that is going to stop cannot be told from a leak until it does: it may warn, but must then clear.
    stops_at: int | None = None
    real_time_only: bool = False  # slowed down, it would no longer be the thing that it is named after
    oom_at: int | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        if self.leaks_from is not None:
            demand = map(sum, zip(*self.curves, strict=True))
            self.oom_at = next(second for second, total in enumerate(demand) if total > 1)


def curve(level: Callable[[int], float]) -> Curve:
    return [level(second) * min(1, (second + 1) / STARTUP) for second in range(SECONDS)]


def steps(base: float, changes: list[tuple[float, float]]) -> Curve:
    return curve(lambda t: base + sum(rise for at, rise in changes if at <= t))


def line(rng: random.Random, room: float = 1, start: int = STARTUP) -> Callable[[int], float]:
    base, life = rng.uniform(0.1, 0.6) * room, rng.uniform(240, 500)
    return lambda t: base + (room - base) * max(0, t - start) / life


def pulse(rng: random.Random, period: float, height: float) -> Callable[[int], float]:
    """An evaluation: it dips as the cache is emptied, then climbs at once or batch by batch."""
    length, climbs = max(2, period * rng.uniform(0.08, 0.25)), rng.random() < 0.5

    def level(t: int) -> float:
        into = t % period - (period - length)
        return 0 if into < 0 else -0.03 if into < 1 else height * (into / length if climbs else 1)

    return level


def ramp(rng: random.Random) -> Shape:
    return Shape([curve(line(rng))], STARTUP)


def late_ramp(rng: random.Random) -> Shape:
    start = rng.randint(80, 300)
    return Shape([curve(line(rng, start=start))], start)


def stairs(rng: random.Random) -> Shape:
    base, epochs = rng.uniform(0.1, 0.6), rng.uniform(12, 30)
    epoch = rng.uniform(300, 550) / epochs
    ends = accumulate(epoch * rng.uniform(0.8, 1.2) for _ in range(40))
    return Shape([steps(base, [(STARTUP + end, (1 - base) / epochs) for end in ends])], STARTUP)


def saw_teeth(rng: random.Random) -> Shape:
    height = rng.uniform(0.05, 0.3)
    floor, tooth = line(rng, 1 - height), pulse(rng, rng.uniform(8, 45), height)
    return Shape([curve(lambda t: floor(t) + tooth(t))], STARTUP)


def among_neighbours(rng: random.Random) -> Shape:
    steady, spike = rng.uniform(0.1, 0.3), rng.uniform(0.05, 0.2)
    evaluation = pulse(rng, rng.uniform(20, 45), spike)
    neighbours = [curve(lambda _: steady), curve(lambda t: 0.1 + evaluation(t))]
    return Shape([curve(line(rng, 0.9 - steady - spike)), *neighbours], STARTUP)


def two_leaks(rng: random.Random) -> Shape:
    return Shape([curve(line(rng, 0.5)), curve(line(rng, 0.5))], STARTUP, leaking=2)


def pool(rng: random.Random) -> Shape:
    share = rng.choice([0.75, 0.9, 0.95, 0.99])
    return Shape([steps(0.02, [(rng.randint(5, 60), share - 0.02)])])


def slow_loading(rng: random.Random) -> Shape:
    takes, weights = rng.randint(120, 700), rng.uniform(0.4, 0.75)
    return Shape([curve(lambda t: 0.02 + weights * min(1, t / takes))], idle_until=takes, real_time_only=True)


def variable_length(rng: random.Random) -> Shape:
    """The cache steps up at each batch that is the longest so far, and libraries creep by a few MiB."""
    base, top, power = rng.uniform(0.15, 0.5), rng.uniform(0.85, 0.99), rng.uniform(1, 8)
    longest = list(accumulate((rng.random() ** power for _ in range(SECONDS)), max))
    return Shape([curve(lambda t: base + (top - base) * longest[t] + 0.005 * math.sqrt(t / SECONDS))])


def spikes(rng: random.Random) -> Shape:
    base = rng.uniform(0.15, 0.6)
    evaluation = pulse(rng, rng.uniform(20, 100), rng.uniform(0.5, 1) * (0.98 - base))
    return Shape([curve(lambda t: base + evaluation(t))])


def start_up_ramp(rng: random.Random) -> Shape:
    """A straight climb that stops well below the limit."""
    base, takes = rng.uniform(0.05, 0.3), rng.uniform(60, 400)
    rise = rng.uniform(0.05, 0.3) * (1 - base)
    return Shape([curve(lambda t: base + rise * min(1, t / takes))], real_time_only=True)


def allocator_steps(rng: random.Random) -> Shape:
    """A few equal steps at even times, to near the limit."""
    base, count = rng.uniform(0.1, 0.6), rng.randint(2, 5)
    gap, rise = rng.uniform(20, 150), rng.uniform(0.6, 1) * (0.98 - base) / count
    return Shape([steps(base, [(gap * (step + 1), rise) for step in range(count)])])


def saturating_cache(rng: random.Random) -> Shape:
    base, top, pace = rng.uniform(0.1, 0.4), rng.uniform(0.6, 0.95), rng.uniform(15, 120)
    return Shape([curve(lambda t: top - (top - base) * math.exp(-t / pace))])


def buffer(rng: random.Random) -> Shape:
    base, top, full_at = rng.uniform(0.1, 0.3), rng.uniform(0.5, 0.95), rng.randint(80, 350)
    return Shape([curve(lambda t: base + (top - base) * min(1, t / full_at))], stops_at=full_at)


Family = Callable[[random.Random], Shape]

LEAKS: list[Family] = [ramp, late_ramp, stairs, saw_teeth, among_neighbours, two_leaks]
HEALTHY: list[Family] = [
    *(pool, slow_loading, variable_length, spikes),
    *(start_up_ramp, allocator_steps, saturating_cache, buffer),
]
