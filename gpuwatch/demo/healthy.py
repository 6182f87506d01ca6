"""The ordinary work of a cluster: jobs that start, run for some hours and make way for others."""

import functools
import random
import zlib
from collections.abc import Callable

from gpuwatch.demo.cards import SimulatedCard
from gpuwatch.demo.node import RunSchedule
from gpuwatch.demo.runs import SimulatedRun, Use, constant, fluctuating

HOUR = 3600
_USERS = 14
_UNUSED_TURN_FRACTION = 0.14
_TRAINING = (
    ("sft-8b", "python finetune.py --config configs/sft-8b.yaml"),
    ("vit-large", "python train.py --model vit_large --batch-size 256"),
    ("asr-conformer", "python train_asr.py --config conformer.yaml"),
    ("diffusion-512", "python train_unet.py --resolution 512"),
    ("reward-model", "python train_reward.py --lr 1e-5"),
)
_SINGLE = (
    ("chat-serve", "python serve.py --model chat-8b --gpu-memory-utilization 0.9"),
    ("embed-corpus", "python embed.py --shards 64"),
    ("lr-sweep", "python sweep.py --trials 40"),
    ("eval-suite", "python evaluate.py --tasks all"),
)


def number_for(*parts: object) -> int:
    return 100_000 + zlib.crc32(repr(parts).encode()) % 9_000_000


def repeating(
    first_start: float, period: float, length: float, make: Callable[[float, int], SimulatedRun | None]
) -> RunSchedule:
    """A run every `period` seconds, for ever in both directions. `make` takes the start and the turn's number."""

    @functools.lru_cache(maxsize=1)
    def run_of(turn: int) -> SimulatedRun | None:
        return make(first_start + turn * period, turn)

    def schedule(time: float) -> SimulatedRun | None:
        turn, age = divmod(time - first_start, period)
        return run_of(int(turn)) if age < length else None

    return schedule


def working(gpu: int, memory: int, level: float = 88) -> Use:
    return Use(gpu, constant(memory), fluctuating(level, 9, phase=gpu + level))


def _healthy_run(card: SimulatedCard, gpus: tuple[int, ...], start: float, number: int) -> SimulatedRun:
    rng = random.Random(number)
    name, command = rng.choice(_TRAINING if len(gpus) > 1 else _SINGLE)
    memory = card.share(0.9 if name == "chat-serve" else rng.uniform(0.3, 0.93))
    level = rng.uniform(78, 97) if len(gpus) > 1 else rng.uniform(35, 90)
    workers = tuple((working(gpu, memory, level),) for gpu in gpus)
    return SimulatedRun(rng.randint(1, _USERS), name, command, gpus, workers, start, number)


def healthy_schedule(
    seed: str, card: SimulatedCard, gpus: tuple[int, ...], origin: float, always_busy: bool = False
) -> RunSchedule:
    """Schedules with one seed on several nodes hold the parts of one job."""
    rng = random.Random(f"{seed}{gpus}")
    period = rng.uniform(2, 9) * HOUR

    def make(start: float, turn: int) -> SimulatedRun | None:
        number = number_for(seed, gpus, turn)
        unused = not always_busy and random.Random(f"use{number}").random() < _UNUSED_TURN_FRACTION
        return None if unused else _healthy_run(card, gpus, start, number)

    return repeating(origin - rng.uniform(0.05, 0.85) * period, period, period * 0.96, make)
