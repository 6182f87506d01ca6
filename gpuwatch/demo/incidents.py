"""What goes wrong in the demo. `origin` is when it opens; each incident either lasts or repeats."""

import math

from msgspec import structs

from gpuwatch.demo.cards import SimulatedCard
from gpuwatch.demo.healthy import HOUR, number_for, repeating, working
from gpuwatch.demo.node import FaultInjector, RunSchedule
from gpuwatch.demo.runs import Curve, SimulatedRun, Use, constant, fluctuating
from gpuwatch.model.gpu import HARDWARE_SLOWDOWN, HARDWARE_THERMAL, SOFTWARE_THERMAL, Gpu, XidDetail
from gpuwatch.text import MIB

# Fractions of a card: the size at which a leak runs out of memory, and what the idle notebook holds.
FULL, NOTEBOOK_SHARE = 0.998, 0.44
MINUTE = 60
_THERMAL_SLOWDOWN = SOFTWARE_THERMAL | HARDWARE_THERMAL | HARDWARE_SLOWDOWN


def _lasting(run: SimulatedRun) -> RunSchedule:
    return lambda time: run if time >= run.start else None


def _until(age: float, before: Curve, after: float) -> Curve:
    return lambda now: before(now) if now < age else after


def nearly_full(card: SimulatedCard, gpu: int, origin: float) -> RunSchedule:
    """Healthy, but with so little to spare that a stray context puts it at risk."""
    workers = ((working(gpu, card.memory - 780 * MIB, 91),),)
    command = "python train.py --model resnet152 --batch-size 384"
    return _lasting(SimulatedRun(2, "resnet", command, (gpu,), workers, origin - 7 * HOUR, number_for("full")))


def darknet(card: SimulatedCard, origin: float) -> RunSchedule:
    """It is told to use GPUs 6 and 7, and opens a context on GPU 0 first."""
    uses = (Use(0, constant(card.context)), working(6, card.share(0.36), 82), working(7, card.share(0.36), 80))
    command = "./darknet detector train obj.data obj.cfg darknet53.conv.74 -gpus 6,7"
    start = origin - 26 * MINUTE
    return _lasting(SimulatedRun(1, "darknet", command, (6, 7), (uses,), start, number_for("darknet"), confined=False))


def leaking_ranks(card: SimulatedCard, gpus: tuple[int, ...], origin: float) -> RunSchedule:
    """Every rank touches CUDA before `set_device`, and so leaves a context on the first GPU."""
    stray = Use(gpus[0], constant(card.context))
    workers = tuple((working(gpu, card.share(0.72), 93), *([stray] if gpu != gpus[0] else [])) for gpu in gpus)
    command = "python pretrain.py --config configs/13b.yaml"
    return _lasting(SimulatedRun(3, "pretrain-13b", command, gpus, workers, origin - 74 * MINUTE, number_for("ranks")))


def idle_notebook(card: SimulatedCard, gpu: int, origin: float) -> RunSchedule:
    last_cell = 95 * MINUTE
    workers = ((Use(gpu, constant(card.share(NOTEBOOK_SHARE)), _until(last_cell, fluctuating(40, 35, 1), 0)),),)
    command = "python -m ipykernel_launcher -f kernel-5c1e.json"
    start = origin - 4 * HOUR
    return _lasting(
        SimulatedRun(5, "notebook", command, (gpu,), workers, start, number_for("idle"), asleep_after=last_cell)
    )


def stall(card: SimulatedCard, gpus: tuple[int, ...], origin: float) -> RunSchedule:
    """A collective hangs: its kernel spins, which reads as 100% utilization."""
    hangs_at = 5 * HOUR
    memory, efficiency = constant(card.share(0.81)), _until(hangs_at, constant(0.85), 0.008)
    workers = tuple((Use(gpu, memory, _until(hangs_at, fluctuating(90, 9, gpu), 100), efficiency),) for gpu in gpus)
    command = "python train_moe.py --experts 16"
    start = origin - hangs_at - 48 * MINUTE
    return _lasting(SimulatedRun(4, "moe-ablation", command, gpus, workers, start, number_for("stall")))


def _leak(
    card: SimulatedCard, gpu: int, run_for: float, first_start: float, user: int, name: str, ceiling: float
) -> RunSchedule:
    """It grows until it has taken `ceiling` of the card, dies, and is started again."""

    def memory(age: float) -> float:
        return card.share(0.2 + (ceiling - 0.2) * age / run_for)

    def make(start: float, turn: int) -> SimulatedRun | None:
        workers = ((Use(gpu, memory, fluctuating(74, 12, gpu)),),)
        command = f"python {name.replace('-', '_')}.py --log-every 50"
        return SimulatedRun(user, name, command, (gpu,), workers, start, number_for(name, turn)) if turn >= 0 else None

    return repeating(first_start, run_for + 6 * MINUTE, run_for, make)


def fast_leak(card: SimulatedCard, gpu: int, origin: float, ceiling: float = FULL) -> RunSchedule:
    """It has run out of memory once when the demo opens, and is 22 minutes from doing so again."""
    return _leak(card, gpu, 80 * MINUTE, origin - 144 * MINUTE, 6, "ppo-train", ceiling)


def slow_leak(card: SimulatedCard, gpu: int, origin: float) -> RunSchedule:
    return _leak(card, gpu, 14 * HOUR, origin - 5 * HOUR, 7, "segment-video", FULL)


def off_the_bus(origin: float) -> FaultInjector:
    fell_at = origin - 14 * MINUTE

    def fault(gpu: Gpu, since: float, time: float) -> Gpu:
        if time < fell_at:
            return gpu
        identity = {name: getattr(gpu, name) for name in ("index", "uuid", "serial", "minor", "name", "pci_bus_id")}
        lost = Gpu(**identity, fault="lost")
        if since >= fell_at:
            return lost
        return structs.replace(
            lost, xids=(79,), xid_details=(XidDetail(code=79, message="GPU has fallen off the bus."),)
        )

    return fault


def thermal_slowdown(origin: float) -> FaultInjector:
    """Twenty minutes of thermal slowdown every six hours, the last of them over when the demo opens."""

    def fault(gpu: Gpu, since: float, time: float) -> Gpu:
        if (time - origin + 110 * MINUTE) % (6 * HOUR) > 20 * MINUTE or not gpu.utilization:
            return gpu
        return structs.replace(gpu, temperature_celsius=89, sm_clock_mhz=840, clock_event_reasons=_THERMAL_SLOWDOWN)

    return fault


def bad_riser(origin: float) -> FaultInjector:
    """The PCIe link has been replaying packets for half an hour when the demo opens, and then lost half its lanes."""

    def fault(gpu: Gpu, since: float, time: float) -> Gpu:
        age = max(0, time - origin + 30 * MINUTE)
        replays = round(4 * age + 200 * math.sin(age / 100))
        return structs.replace(gpu, pcie_replays=replays, pcie_width=8 if age > 12 * MINUTE else gpu.pcie_width)

    return fault


def worn_memory(gpu: Gpu, since: float, time: float) -> Gpu:
    return structs.replace(
        gpu,
        remapped_rows_corrected=9,
        remapped_rows_uncorrected=402,
        lifetime_ecc_corrected=18_204,
        lifetime_ecc_uncorrected=431,
        row_remap_pending=False,
        row_remap_failed=False,
    )


def contained_errors(origin: float) -> FaultInjector:
    """Xid 94 has come seven times when the demo opens."""
    times = [origin - minutes * MINUTE for minutes in (171, 149, 118, 96, 63, 41, 17)]

    def fault(gpu: Gpu, since: float, time: float) -> Gpu:
        errors = sum(at <= time for at in times)
        xids = tuple(94 for at in times if since < at <= time)
        return structs.replace(gpu, xids=xids, lifetime_ecc_uncorrected=errors, remapped_rows_uncorrected=errors)

    return fault
