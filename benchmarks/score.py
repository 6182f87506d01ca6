"""Scores gpuwatch against folders of labelled cases, and lists what it gets wrong.

    python -m benchmarks.score                                    every folder under tests/cases
    python -m benchmarks.score tests/cases/recordings/memory --stretch 20 --every 5

A recording passes when each expected alert fires as a warning or worse, in time, on the right GPUs and pids, stays
firing, and nothing else fires. A pasted incident passes when the first finding is the labelled one.
"""

import argparse
import json
import math
import statistics
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from gpuwatch.collect.recordings import read_recording
from gpuwatch.config.settings import Settings
from gpuwatch.explain.diagnose import explain_text
from gpuwatch.model.finding import Alert
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.pipeline.node import Pipeline

Label = dict[str, Any]
CASES = Path(__file__).parents[1] / "tests/cases"
MIN_LEAD = 0.50  # the share of a leak's time that must be left at its first warning
MAX_ETA_ERROR = 0.25


class Change(NamedTuple):
    at: float  # seconds into the recording, before it was stretched
    alert: Alert

    @property
    def is_loud(self) -> bool:
        return self.alert.state == "firing" and self.alert.severity != "info"


class Forecast(NamedTuple):
    lead: float
    error: float

    @property
    def meets_targets(self) -> bool:
        return self.lead >= MIN_LEAD and self.error <= MAX_ETA_ERROR


@dataclass
class Score:
    faults: list[str] = field(default_factory=list)
    forecasts: list[Forecast] = field(default_factory=list)

    @property
    def false_alarms(self) -> int:
        return sum(fault.startswith("false") for fault in self.faults)


def read_labels(folder: Path) -> list[Label]:
    return [json.loads(line) for line in (folder / "labels.jsonl").read_text().splitlines()]


def thinned(snapshots: Sequence[Snapshot], every: int) -> list[Snapshot]:
    """Every Nth snapshot, with the utilization samples of those skipped before it, as NVML would have kept them."""
    return [_merged(snapshots[max(0, end - every + 1) : end + 1]) for end in range(0, len(snapshots), every)]


def _merged(snapshots: Sequence[Snapshot]) -> Snapshot:
    places = (
        (gpu.uuid, allocation)
        for snapshot in snapshots
        for gpu in snapshot.gpus
        for allocation in gpu.allocations or ()
    )
    samples = {(uuid, a.pid): a.sm_utilization for uuid, a in places if a.sm_utilization}
    gpus = tuple(
        replace(
            gpu,
            allocations=gpu.allocations
            and tuple(
                replace(a, sm_utilization=samples.get((gpu.uuid, a.pid), a.sm_utilization)) for a in gpu.allocations
            ),
        )
        for gpu in snapshots[-1].gpus
    )
    return replace(snapshots[-1], gpus=gpus)


def stretched(snapshot: Snapshot, start: float, factor: float) -> Snapshot:
    processes = tuple(
        replace(
            process,
            start_time=process.start_time and start + (process.start_time - start) * factor,
            cpu_seconds=process.cpu_seconds and process.cpu_seconds * factor,
        )
        for process in snapshot.processes
    )
    return replace(snapshot, time=start + (snapshot.time - start) * factor, processes=processes)


def replay(
    snapshots: Iterable[Snapshot], stretch: float = 1, every: int = 1, settings: Settings | None = None
) -> list[Change]:
    """Each change of an alert. A detector that raises an exception is an error here, though the agent carries on."""
    kept = thinned(list(snapshots), every)
    start = kept[0].time
    pipeline = Pipeline("node-01", settings or Settings())
    alerts = [alert for snapshot in kept for alert in pipeline.step(stretched(snapshot, start, stretch)).changes]
    if pipeline.detector_failures:
        raise RuntimeError(f"detectors failed: {dict(pipeline.detector_failures)}")
    return [Change((alert.time - start) / stretch, alert) for alert in alerts]


def firing_at(changes: Sequence[Change], at: float) -> set[str]:
    latest = {change.alert.id: change for change in changes if change.at <= at}
    return {alert_id for alert_id, change in latest.items() if change.is_loud}


def _check_expected(want: Label, hits: Sequence[Change], changes: Sequence[Change]) -> list[str]:
    if not hits:
        return [f"missed {want['kinds'][0]}"]
    faults = []
    earliest, latest = want["between"]
    if not earliest <= hits[0].at <= latest:
        faults.append(f"fired at {hits[0].at:.0f} s, wanted {earliest}..{latest}")
    for key in ("gpus", "pids"):
        got = {item for hit in hits for item in getattr(hit.alert, key)} - set(want.get(f"optional_{key}", []))
        if got != set(want[key]):
            faults.append(f"{key} {sorted(got)}, wanted {want[key]}")
    ids, until = {hit.alert.id for hit in hits}, want.get("until", math.inf)
    ended = [alert for at, alert in changes if alert.state == "resolved" and alert.id in ids and at <= until]
    still = ids & firing_at(changes, until)
    if (count := len(ended) + len(still)) > want.get("at_most", len(want["gpus"])):
        faults.append(f"{count} alerts for one problem")
    if not still and hits[0].at <= until:
        faults.append("resolved while the problem lasted")
    if "resolves_by" in want and ids & firing_at(changes, want["resolves_by"]):
        faults.append("did not resolve")
    return faults


def score_snapshots(snapshots: Iterable[Snapshot], label: Label, stretch: float = 1, every: int = 1) -> Score:
    stretch *= label.get("stretch", 1)
    changes = replay(snapshots, stretch, every)
    loud = [change for change in changes if change.is_loud]
    score, wanted = Score(), []
    for want in label["expect"]:
        hits = [hit for hit in loud if hit.alert.kind in want["kinds"] and set(hit.alert.gpus) & set(want["gpus"])]
        score.faults += _check_expected(want, hits, changes)
        wanted += hits
        if hits and "oom_at" in want and (left := want["oom_at"] - hits[0].at) > 0:
            eta = (hits[0].alert.eta_seconds or 0) / stretch
            score.forecasts.append(Forecast(left / (want["oom_at"] - want["between"][0]), abs(eta - left) / left))
    for change in loud:
        if change not in wanted and change.alert.kind not in label.get("allow", []):
            score.faults.append(f"false {change.alert.kind} at {change.at:.0f} s")
    if "quiet_by" in label and firing_at(changes, label["quiet_by"]):
        score.faults.append("still firing after the growth stopped")
    return score


def score_incident(text: str, label: Label) -> Score:
    findings = [
        finding for finding in explain_text(text) if finding.severity != "info" or finding.kind == label["cause"]
    ]
    first = findings[0].kind if findings else "none"
    score = Score()
    if first not in [label["cause"], *label["also_ok"]]:
        score.faults.append(f"said {first}, wanted {label['cause']}")
    elif findings and (shows := label["facts"].get("shows", "")) not in " ".join(
        [findings[0].summary, *findings[0].evidence, findings[0].fix]
    ):
        score.faults.append(f"does not show {shows}")
    pids = {pid for finding in findings if finding.kind == "stray_context" for pid in finding.pids}
    if "stray_pids" in label["facts"] and pids != set(label["facts"]["stray_pids"]):
        score.faults.append(f"stray pids {sorted(pids)}")
    return score


def score_case(folder: Path, label: Label, stretch: float = 1, every: int = 1) -> Score:
    path = folder / label["file"]
    if "cause" in label:
        return score_incident(path.read_text(), label)
    return score_snapshots(read_recording(path)[1], label, stretch, every)


def score_folder(folder: Path, stretch: float = 1, every: int = 1) -> dict[str, Score]:
    labels = [label for label in read_labels(folder) if stretch == 1 or not label.get("real_time_only")]
    return {label["file"]: score_case(folder, label, stretch, every) for label in labels}


def median_forecast(scores: Iterable[Score]) -> Forecast | None:
    forecasts = [forecast for score in scores for forecast in score.forecasts]
    return Forecast(*map(statistics.median, zip(*forecasts, strict=True))) if forecasts else None


def report(title: str, scores: dict[str, Score]) -> bool:
    """Prints the faults and a summary, and says whether the targets were met."""
    wrong = {name: score.faults for name, score in scores.items() if score.faults}
    for name, faults in wrong.items():
        print(f"{name}: {'; '.join(faults)}")
    false_alarms = sum(score.false_alarms for score in scores.values())
    summary = f"{title}: {len(scores) - len(wrong)}/{len(scores)} right, {false_alarms} false alarms (target: all, 0)"
    if median := median_forecast(scores.values()):
        summary += f", median warning with {median.lead:.0%} of the time left (target {MIN_LEAD:.0%} or more)"
        summary += f", median ETA error {median.error:.0%} (target {MAX_ETA_ERROR:.0%} or less)"
    print(summary)
    return not wrong and (median is None or median.meets_targets)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="*")
    parser.add_argument("--stretch", type=float, default=1, help="slow time down by this factor")
    parser.add_argument("--every", type=int, default=1, help="keep every Nth snapshot")
    options = parser.parse_args()
    folders = options.folders or sorted(path.parent for path in CASES.rglob("labels.jsonl"))
    if unlabelled := [folder for folder in folders if not (folder / "labels.jsonl").is_file()]:
        parser.error(f"{unlabelled[0]} has no labels.jsonl")
    if options.stretch <= 0 or options.every < 1:
        parser.error("--stretch and --every must be positive")
    met = [report(folder.name, score_folder(folder, options.stretch, options.every)) for folder in folders]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
