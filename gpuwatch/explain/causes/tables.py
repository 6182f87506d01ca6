"""What the live detectors say about a pasted table."""

import re
from collections.abc import Iterator
from typing import Any

from msgspec import structs

from gpuwatch.config.settings import Settings
from gpuwatch.detect.base import Detector
from gpuwatch.detect.health.stalled_job import StalledJob
from gpuwatch.detect.health.throttled import Throttled
from gpuwatch.detect.placement.glance import glance
from gpuwatch.explain.causes.cause import Cause
from gpuwatch.explain.causes.holders import holder_causes, is_spinning
from gpuwatch.explain.causes.strays import BARE_CONTEXT, stray_causes
from gpuwatch.explain.facts import Facts
from gpuwatch.explain.readers.table import Table
from gpuwatch.model.attributed import AttributedSnapshot, Moment
from gpuwatch.model.finding import Finding
from gpuwatch.model.process import Process
from gpuwatch.model.snapshot import Snapshot, Visibility
from gpuwatch.ownership.resolve import Ownership
from gpuwatch.text import listed

MAX_JUDGED = 3  # from each end of the text
ALIKE = 1.25  # the ranks of one job hold about as much memory as each other
_SETTINGS = Settings()
# What the tools print for the name of a process that has gone.
_GONE = re.compile(r"-|Unknown Error|\[?Not Found\]?|No Such Process|Zombie Process|.*<defunct>", re.IGNORECASE)


def table_causes(facts: Facts) -> Iterator[Cause]:
    told: set[tuple[str, tuple[int, ...]]] = set()
    for table in facts.tables[:MAX_JUDGED] + facts.tables[MAX_JUDGED:][-MAX_JUDGED:]:
        attributed = _attributed(_snapshot(facts, table))
        # A table is mostly taken between steps or after the run, so that a zero in it says nothing about work.
        by_shape = tuple(structs.replace(gpu, utilization=gpu.utilization or None) for gpu in attributed.snapshot.gpus)
        misplaced = glance([_attributed(structs.replace(attributed.snapshot, gpus=by_shape))], _SETTINGS)
        found = [finding for finding in misplaced if finding.kind != "orphan_memory"] + _if_it_lasted(
            Throttled, attributed
        )
        # The live rules only mention ranks that reach onto each other's GPUs. Here they are what is asked about.
        causes = [_as_cause(table, one) for one in found if one.severity != "info" or len(one.pids) > 1]
        if not any(cause.kind == "stray_context" for cause in causes):
            causes += stray_causes(facts, table)
        for cause in [*causes, *_stalled(facts, table, attributed), *holder_causes(facts, table, attributed)]:
            if (cause.kind, cause.gpus) not in told:
                told.add((cause.kind, cause.gpus))
                yield _with_results(facts, table, cause) if cause.kind == "stray_context" else cause


def _with_results(facts: Facts, table: Table, stray: Cause) -> Cause:
    """A job that seems too big would have fitted, if the strays hold more than it asked for."""
    gpus = [gpu for gpu in table.snapshot.gpus if gpu.index in stray.gpus]
    held = sum(a.memory_used or 0 for gpu in gpus for a in gpu.allocations or () if a.pid in stray.pids)
    in_the_way = any(
        shortage.requested and shortage.requested < held and facts.launch.physical(shortage.gpu or 0) in stray.gpus
        for shortage in facts.shortages
    )
    return structs.replace(stray, underlies=["oom_neighbour", "oom_capacity"] if in_the_way else ["oom_neighbour"])


def _snapshot(facts: Facts, table: Table) -> Snapshot:
    """The table, with what the rest of the text knows of its processes."""
    processes = [process for process in table.snapshot.processes if not _is_gone(facts, process)]
    # A desktop whose display server is not listed is one that cannot be seen, as from WSL.
    shows_desktop = any(a.kind == "graphics" for gpu in table.snapshot.gpus for a in gpu.allocations or ())
    hidden = bool(facts.signs.first("container")) or (table.drives_display and not shows_desktop)
    return structs.replace(
        table.snapshot,
        processes=tuple(_as_typed(facts, process, table) for process in processes),
        hidden_by=Visibility(pid_namespace=hidden and not processes),
    )


def _is_gone(facts: Facts, process: Process) -> bool:
    told = (re.search(rf"\b{process.pid}\b", sign.quote.text) for sign in facts.signs.named("job_is_gone"))
    return bool(_GONE.fullmatch(" ".join(process.command or ()))) or any(told)


def _as_typed(facts: Facts, process: Process, table: Table) -> Process:
    """Tables cut a command down to its program. The pasted command line has the flags that choose GPUs."""
    asked = facts.launch.asked
    if not asked or not asked.quote or not process.command or facts.launch.visible:
        return process
    words = asked.quote.text.removesuffix("&").split()
    held = {index for index, pid in table.process_rows if pid == process.pid}
    if process.command[0] in words and held >= set(asked.value.devices):
        return structs.replace(process, command=tuple(words[words.index(process.command[0]) :]))
    return process


def _attributed(snapshot: Snapshot) -> AttributedSnapshot:
    return Ownership("pasted", _SETTINGS).attributed(snapshot, Moment(0))


def _if_it_lasted(detector_type: type[Detector[Any]], attributed: AttributedSnapshot) -> list[Finding]:
    """What a detector that waits would say if the cards stayed as they are."""
    wait = max(_SETTINGS.health.stall_after, _SETTINGS.health.throttle_after)
    detector = detector_type(_SETTINGS)
    detector.observe(attributed)
    evaluation = detector.observe(structs.replace(attributed, moment=Moment(wait, elapsed=wait)))
    return [condition.finding for condition in evaluation.conditions]


def _as_cause(table: Table, finding: Finding) -> Cause:
    rows = [quote for (_, pid), quote in table.process_rows.items() if pid in finding.pids]
    return Cause(
        kind=finding.kind,
        weight="state",
        summary=finding.summary,
        quotes=[*(table.gpu_rows.get(index) for index in finding.gpus), *rows],
        gpus=finding.gpus,
        pids=finding.pids,
        # Tables print no UUIDs and name no jobs: those in the finding were made up for the detectors.
        detected=structs.replace(
            finding,
            severity="warning" if finding.severity == "info" else finding.severity,
            gpu_uuids=(),
            job=None,
            at_risk=tuple(structs.replace(one, job=None) for one in finding.at_risk),
        ),
    )


def _stalled(facts: Facts, table: Table, attributed: AttributedSnapshot) -> Iterator[Cause]:
    spinning = sorted({index for finding in _if_it_lasted(StalledJob, attributed) for index in finding.gpus})
    gpus = [gpu for gpu in table.snapshot.gpus if gpu.index in spinning]
    others = [gpu for gpu in table.snapshot.gpus if gpu.index not in spinning]
    hang = facts.signs.first("hangs", "collective_timeout")
    idle = [gpu for gpu in others if gpu.utilization == 0 and gpu.allocations]
    late = [gpu for gpu in idle if gpus and 1 / ALIKE < (gpu.memory_used or 0) / (gpus[0].memory_used or 1) < ALIKE]
    all_wait = len(gpus) + len(late) > 1 and not any(gpu.utilization for gpu in others)
    # A job that hangs in its first collective has loaded next to nothing.
    never_began = all(gpu.utilization == 100 and (gpu.memory_used or 0) <= BARE_CONTEXT for gpu in gpus)
    if not gpus or not (hang or (all_wait and (never_began or all(map(is_spinning, gpus))))):
        return
    power = f"{gpus[0].power_watts or 0:.0f} W of {gpus[0].power_limit_watts or 0:.0f} W"
    which = f"GPU {spinning[0]} reads" if len(gpus) == 1 else f"GPUs {listed(spinning)} read"
    yield Cause(
        kind="stalled_job",
        weight="state",
        confidence="medium" if hang else "low",
        summary=f"{which} as fully busy at only {power}, which is how a hung collective waits.",
        quotes=[*(table.gpu_rows.get(index) for index in spinning), hang.quote if hang else None],
        reasoning=[f"GPU {gpu.index} is idle: its rank may be the one that the others wait for." for gpu in idle[:2]],
        replaces=["idle_holder"],
        gpus=tuple(spinning),
    )
