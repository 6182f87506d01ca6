"""Replays real training runs, and counts false alarms, hangs found, and the runs on which OOM risk was shown.

    python -m benchmarks.real_runs FOLDER

The runs are other people's, and are not in the repository. FOLDER holds a recording of each and `labels.jsonl`, with
one line for a run: `file`, `truth` ("oom" if it ran out of memory), `gpu_hours` and `source.repository`; `oom_at` in
seconds from the start, if it ran out; and `hung_gpus`, if it hung.
"""

import argparse
import math
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.baselines import RULES, Reading, Rule
from benchmarks.score import Label, read_labels, replay
from gpuwatch.collect.recordings import read_recording
from gpuwatch.model.snapshot import Snapshot

FORECASTS = {"oom_risk", "memory_leak"}
UNJUDGED = {"idle_holder", "low_utilization"}  # the labels do not say whether a run wasted its GPUs
MIN_NOTICE_SECONDS = 30
MAX_FALSE_PER_1000_GPU_HOURS, MIN_OOMS_SHOWN, MAX_OTHERS_SHOWN = 1.5, 0.4, 0.2


class Outcome(NamedTuple):
    label: Label
    false_alarms: list[str]
    risk_shown: bool
    hang_found: bool = False


class Totals(NamedTuple):
    false_alarms: int
    false_per_1000_hours: float
    ooms_shown: list[bool]
    others_shown: list[bool]
    hangs_found: list[bool]

    @property
    def meets_targets(self) -> bool:
        return (
            self.false_per_1000_hours <= MAX_FALSE_PER_1000_GPU_HOURS
            and all(self.hangs_found)
            and sum(self.ooms_shown) >= MIN_OOMS_SHOWN * len(self.ooms_shown)
            and sum(self.others_shown) <= MAX_OTHERS_SHOWN * len(self.others_shown)
        )


def in_time(at: float, label: Label) -> bool:
    return at <= label.get("oom_at", math.inf) - MIN_NOTICE_SECONDS


def score_run(snapshots: Sequence[Snapshot], label: Label) -> Outcome:
    firing = [change for change in replay(snapshots) if change.alert.state == "firing"]
    excused = UNJUDGED | (FORECASTS if label["truth"] == "oom" else set())
    excused |= {"stalled_job"} if "hung_gpus" in label else set()
    false = {hit.alert.id: hit.alert.kind for hit in firing if hit.is_loud and hit.alert.kind not in excused}
    shown = any(alert.kind in {*FORECASTS, "low_headroom"} and in_time(at, label) for at, alert in firing)
    return Outcome(label, list(false.values()), shown, any(alert.kind == "stalled_job" for _, alert in firing))


def score_rule(rule: Rule, snapshots: Sequence[Snapshot], label: Label) -> Outcome:
    """A rule that fires again and again on one card counts as one false alarm."""
    cards = defaultdict(list)
    for snapshot in snapshots:
        for gpu in snapshot.gpus:
            if gpu.memory_used is not None and gpu.memory_total:
                cards[gpu.uuid].append(Reading(snapshot.time - snapshots[0].time, gpu.memory_used, gpu.memory_total))
    firsts = [at for series in cards.values() if (at := next(rule(series), None)) is not None]
    false = [] if label["truth"] == "oom" else ["rule"] * len(firsts)
    return Outcome(label, false, any(in_time(at, label) for at in firsts))


def totals(outcomes: Sequence[Outcome]) -> Totals:
    false = sum(len(outcome.false_alarms) for outcome in outcomes)
    return Totals(
        false,
        1000 * false / sum(outcome.label["gpu_hours"] for outcome in outcomes),
        [outcome.risk_shown for outcome in outcomes if outcome.label["truth"] == "oom"],
        [outcome.risk_shown for outcome in outcomes if outcome.label["truth"] != "oom"],
        [outcome.hang_found for outcome in outcomes if "hung_gpus" in outcome.label],
    )


def print_row(name: str, outcomes: Sequence[Outcome]) -> None:
    total = totals(outcomes)
    shares = (f"{sum(runs)}/{len(runs)}" for runs in (total.ooms_shown, total.others_shown, total.hangs_found))
    print(f"| {name} | {total.false_alarms} | {total.false_per_1000_hours:.1f} | {' | '.join(shares)} |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    labels = read_labels(folder) if (folder / "labels.jsonl").is_file() else []
    if not labels:
        parser.error(f"{folder} has no labels.jsonl, or it lists no runs")
    ours, by_rule = [], defaultdict(list)
    for label in labels:
        snapshots = list(read_recording(folder / label["file"])[1])
        ours.append(score_run(snapshots, label))
        for name, rule in RULES.items():
            by_rule[name].append(score_rule(rule, snapshots, label))
        for kind in ours[-1].false_alarms:
            print(f"{label['file']}: false {kind}")
    print(f"{len(labels)} runs, {sum(label['gpu_hours'] for label in labels):.0f} GPU-hours\n")
    print("| | False alarms | Per 1,000 GPU-hours | Risk shown: ran out | Risk shown: the rest | Hangs found |")
    print("|---" * 6 + "|")
    for name, outcomes in {"gpuwatch": ours, **by_rule}.items():
        print_row(name, outcomes)
    # One repository's runs resemble each other, so these rows show how much of the result rests on each.
    for repository in sorted({label["source"]["repository"] for label in labels if label["truth"] == "oom"}):
        if rest := [outcome for outcome in ours if outcome.label["source"]["repository"] != repository]:
            print_row(f"gpuwatch, without {repository}", rest)
    met = totals(ours).meets_targets
    print(
        f"\nTargets: at most {MAX_FALSE_PER_1000_GPU_HOURS} false alarms per 1,000 GPU-hours, every hang, and risk "
        f"shown on {MIN_OOMS_SHOWN:.0%} of the runs that ran out and at most {MAX_OTHERS_SHOWN:.0%} of the rest: "
        + ("met" if met else "MISSED")
    )
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
