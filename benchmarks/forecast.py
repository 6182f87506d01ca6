"""Scores the OOM forecast, beside two rules that Prometheus users write, on the recordings and on generated families.

python -m benchmarks.forecast [--seeds 10]
"""

import argparse
import sys
from collections.abc import Iterable, Sequence

from benchmarks.baselines import RULES, Reading, Rule
from benchmarks.score import (
    CASES,
    MAX_ETA_ERROR,
    MIN_LEAD,
    Forecast,
    Label,
    Score,
    median_forecast,
    read_labels,
    score_snapshots,
    thinned,
)
from benchmarks.shapes import HEALTHY, LEAKS, Family
from benchmarks.synthetic import generate, label_of
from gpuwatch.collect.recordings import read_recording
from gpuwatch.model.snapshot import Snapshot

PACES = [(1, 1), (1, 5), (20, 3)]  # (stretch, every): a sample each second, each 5 s and each minute
FIRST_HELD_OUT_SEED = 1000  # the tests and all tuning use lower ones
MIN_RIGHT = 0.95  # of the generated cases, some of which no rule could get right

Result = tuple[Score, ...]  # gpuwatch's, then each rule's


def score_rule(rule: Rule, snapshots: Sequence[Snapshot], label: Label, stretch: float = 1) -> Score:
    """Scored leniently: it need not name a process or stay firing, and may warn at any time before the deadline."""
    start, stretch = snapshots[0].time, stretch * label.get("stretch", 1)
    series = [
        Reading((snapshot.time - start) * stretch, snapshot.gpus[0].memory_used, snapshot.gpus[0].memory_total)
        for snapshot in snapshots
    ]
    firing = [at / stretch for at in rule(series)]
    if not label["expect"]:
        wrong = [at for at in firing if at > label.get("quiet_by", -1)]
        return Score([f"false alarm at {wrong[0]:.0f} s"] if wrong else [])
    want = label["expect"][0]
    begins, deadline = want["between"]
    first = next((at for at in firing if at >= begins), None)
    score = Score([] if first is not None and first <= deadline else ["missed, or too late"])
    if first is not None and first < want.get("oom_at", 0):
        score.forecasts.append(Forecast((want["oom_at"] - first) / (want["oom_at"] - begins), 0))
    return score


def score_recordings(stretch: float, every: int) -> list[Result]:
    folder, results = CASES / "recordings/memory", []
    for label in read_labels(folder):
        if stretch == 1 or not label.get("real_time_only"):
            snapshots = list(read_recording(folder / label["file"])[1])
            ours = score_snapshots(snapshots, label, stretch, every)
            kept = thinned(snapshots, every)
            results.append((ours, *(score_rule(rule, kept, label, stretch) for rule in RULES.values())))
    return results


def score_family(family: Family, seeds: Iterable[int]) -> list[Result]:
    results = []
    for seed in seeds:
        for stretch, every in PACES:
            shape, snapshots = generate(family, seed, every)
            if stretch == 1 or not shape.real_time_only:
                label = label_of(shape)
                rules = (score_rule(rule, snapshots, label, stretch) for rule in RULES.values())
                results.append((score_snapshots(snapshots, label, stretch), *rules))
    return results


def cells_of(scores: Sequence[Score]) -> list[str]:
    """Right, false alarms, time left and ETA error."""
    right, false = sum(not score.faults for score in scores), sum(bool(score.false_alarms) for score in scores)
    median = median_forecast(scores)
    forecast = [f"{median.lead:.0%}", f"{median.error:.0%}"] if median else ["", ""]
    return [f"{right}/{len(scores)}", str(false), *forecast]


def print_row(name: str, results: Sequence[Result]) -> None:
    ours, *rules = map(cells_of, zip(*results, strict=True))
    print(f"| {' | '.join([name, *ours, *(cell for rule in rules for cell in rule[:-1])])} |", flush=True)


def meets_targets(results: Sequence[Result], least_right: float) -> bool:
    scores = [ours for ours, *_ in results]
    median = median_forecast(scores)
    right = sum(not score.faults for score in scores) >= least_right * len(scores)
    return right and median is not None and median.meets_targets


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=10, help="for each family, each run at three paces")
    count = parser.parse_args().seeds
    if count < 1:
        parser.error("--seeds must be positive")
    rules = "".join(f" {name}: right | False alarms | Time left |" for name in RULES)
    print(f"| Cases | Right | False alarms | Time left | ETA error |{rules}")
    print("|---" * (5 + 3 * len(RULES)) + "|")
    met, generated = [], []
    for stretch, every in PACES:
        results = score_recordings(stretch, every)
        print_row(f"recordings, stretch {stretch}, every {every}", results)
        met.append(meets_targets(results, 1))
    for family in (*LEAKS, *HEALTHY):
        results = score_family(family, range(FIRST_HELD_OUT_SEED, FIRST_HELD_OUT_SEED + count))
        print_row(family.__name__.replace("_", " "), results)
        generated += results
    print_row("all generated", generated)
    met.append(meets_targets(generated, MIN_RIGHT))
    print(
        f"\nTargets: every recording and {MIN_RIGHT:.0%} of the generated cases right, a median of {MIN_LEAD:.0%} "
        f"or more of the time left, and a median ETA error of {MAX_ETA_ERROR:.0%} or less: "
        + ("met" if all(met) else "MISSED")
    )
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
