"""What the live detectors say about a pasted table."""

from collections.abc import Iterator

from msgspec import structs

from gpuwatch.config.settings import Settings
from gpuwatch.explain.causes.cause import Cause
from gpuwatch.explain.causes.holders import holder_causes, is_spinning
from gpuwatch.explain.facts import Facts
from gpuwatch.explain.readers.table import PastedTable
from gpuwatch.explain.table_processes import completed_snapshot, with_guessed_parents, with_guessed_pids
from gpuwatch.model.contexts import MAX_BARE_CONTEXT_BYTES
from gpuwatch.model.finding import Finding
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.pipeline.one_shot import check_once
from gpuwatch.text import counted, format_size, listed, named

# A log of `nvidia-smi -l` holds thousands of tables, of which the first and the last few are enough.
_MAX_TABLES_FROM_EACH_END = 3
# The ranks of one job hold about as much memory as each other.
_MAX_RANK_MEMORY_RATIO = 1.25
_SETTINGS = Settings()


def table_causes(facts: Facts) -> Iterator[Cause]:
    reported: set[tuple[str, tuple[int, ...]]] = set()
    first, rest = facts.tables[:_MAX_TABLES_FROM_EACH_END], facts.tables[_MAX_TABLES_FROM_EACH_END:]
    wait = max(_SETTINGS.health.stall_after, _SETTINGS.health.throttle_after)
    for table in first + rest[-_MAX_TABLES_FROM_EACH_END:]:
        snapshot = completed_snapshot(facts, table)
        lasting = check_once([snapshot], _SETTINGS, ["throttled", "stalled_job"], lasted=wait).findings
        misplaced = _misplaced(table, snapshot)
        causes = [
            *misplaced,
            *(_as_cause(table, finding) for finding in lasting if finding.kind == "throttled"),
            *_stalled(facts, table, [finding for finding in lasting if finding.kind == "stalled_job"]),
            *holder_causes(facts, table, snapshot, {pid for cause in misplaced for pid in cause.pids}),
        ]
        for cause in causes:
            if (cause.kind, cause.gpus) not in reported:
                reported.add((cause.kind, cause.gpus))
                yield _with_results(facts, table, cause) if cause.kind == "stray_context" else cause


def _misplaced(table: PastedTable, snapshot: Snapshot) -> list[Cause]:
    """A table is pasted because someone is asking about it, so a stray that is only likely is reported too."""
    findings = _strays(snapshot)
    clearest = [finding for finding in findings if finding.severity != "info" or len(finding.pids) > 1]
    if not clearest:
        guessed = [structs.replace(one, confidence="low") for one in _strays(with_guessed_parents(snapshot))]
        clearest = _merged_by_process([stray for stray in guessed if not _may_be_split_model(stray, snapshot)])
    return [_as_cause(table, finding) for finding in clearest] or list(_strays_by_user(table))


def _strays(snapshot: Snapshot) -> list[Finding]:
    # A table is mostly taken between steps or after the run, so a utilization of zero says nothing about work.
    gpus = tuple(structs.replace(gpu, utilization=gpu.utilization or None) for gpu in snapshot.gpus)
    return check_once([structs.replace(snapshot, gpus=gpus)], _SETTINGS, ["stray_context"]).findings


def _may_be_split_model(stray: Finding, snapshot: Snapshot) -> bool:
    """A small share, alone on a later GPU whose utilization is not shown, may just be a model's last layers."""
    _, *later = (gpu for gpu in snapshot.gpus if any(a.pid in stray.pids for a in gpu.allocations or ()))
    return any(g.index in stray.gpus and g.utilization is None and len(g.allocations or ()) == 1 for g in later)


def _merged_by_process(strays: list[Finding]) -> list[Finding]:
    """A process that has opened every card is reported once, with all of them."""
    groups: dict[tuple[int, ...], list[Finding]] = {}
    for stray in strays:
        groups.setdefault(stray.pids, []).append(stray)
    merged = []
    for first, *others in groups.values():
        gpus = tuple(sorted(index for stray in (first, *others) for index in stray.gpus))
        wasted = sum(stray.wasted_bytes or 0 for stray in (first, *others))
        on_one = f"{format_size(first.wasted_bytes or 0)} on GPU {first.gpus[0]}"
        summary = first.summary.replace(on_one, f"{format_size(wasted)} on {named('GPU', gpus)}")
        merged.append(structs.replace(first, gpus=gpus, wasted_bytes=wasted, summary=summary))
    return merged


def _strays_by_user(table: PastedTable) -> Iterator[Cause]:
    """The finding's own wording is not used, since it would name pids that were made up."""
    for stray in _strays(with_guessed_pids(table)) if table.by_user else ():
        if stray.severity != "info" and len(stray.pids) > 1:
            yield Cause(
                kind=stray.kind,
                weight="state",
                summary=f"{listed(stray.users)} holds {format_size(stray.wasted_bytes or 0)} on GPU {stray.gpus[0]} in "
                f"{counted(len(stray.pids), 'context')}, one for each rank that works on another GPU.",
                quotes=table.rows_of([*stray.gpus, *table.by_user]),
                gpus=stray.gpus,
            )


def _with_results(facts: Facts, table: PastedTable, stray: Cause) -> Cause:
    """A job that seems too big would have fitted, if the strays hold more than it asked for."""
    gpus = [gpu for gpu in table.snapshot.gpus if gpu.index in stray.gpus]
    held = sum(a.memory_used or 0 for gpu in gpus for a in gpu.allocations or () if a.pid in stray.pids)
    in_the_way = any(
        shortage.requested and shortage.requested < held and facts.launch.physical(shortage.gpu or 0) in stray.gpus
        for shortage in facts.shortages
    )
    return structs.replace(stray, underlies=["oom_neighbour", "oom_capacity"] if in_the_way else ["oom_neighbour"])


def _as_cause(table: PastedTable, finding: Finding) -> Cause:
    return Cause(
        kind=finding.kind,
        weight="state",
        summary=finding.summary,
        quotes=table.rows_of(finding.gpus, finding.pids),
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


def _stalled(facts: Facts, table: PastedTable, stalls: list[Finding]) -> Iterator[Cause]:
    spinning = sorted({index for finding in stalls for index in finding.gpus})
    if not spinning:
        return
    gpus = [gpu for gpu in table.snapshot.gpus if gpu.index in spinning]
    others = [gpu for gpu in table.snapshot.gpus if gpu.index not in spinning]
    hang = facts.hits.first("hangs", "collective_timeout")
    idle = [gpu for gpu in others if gpu.utilization == 0 and gpu.allocations]
    rank_memory = gpus[0].memory_used or 1
    low, high = rank_memory / _MAX_RANK_MEMORY_RATIO, rank_memory * _MAX_RANK_MEMORY_RATIO
    late = [gpu for gpu in idle if low < (gpu.memory_used or 0) < high]
    all_wait = len(gpus) + len(late) > 1 and not any(gpu.utilization for gpu in others)
    # A job that hangs in its first collective has loaded next to nothing.
    never_began = all(gpu.utilization == 100 and (gpu.memory_used or 0) <= MAX_BARE_CONTEXT_BYTES for gpu in gpus)
    looks_hung = all_wait and (never_began or all(map(is_spinning, gpus)))
    if not hang and not looks_hung:
        return
    power = f"{gpus[0].power_watts or 0:.0f} W of {gpus[0].power_limit_watts or 0:.0f} W"
    which = f"GPU {spinning[0]} reads" if len(gpus) == 1 else f"GPUs {listed(spinning)} read"
    yield Cause(
        kind="stalled_job",
        weight="state",
        confidence="medium" if hang else "low",
        summary=f"{which} as fully busy at only {power}, which is how a hung collective waits.",
        quotes=[*table.rows_of(spinning), hang.quote if hang else None],
        reasoning=[f"GPU {gpu.index} is idle: its rank may be the one that the others wait for." for gpu in idle[:2]],
        replaces=["idle_holder"],
        gpus=tuple(spinning),
    )
