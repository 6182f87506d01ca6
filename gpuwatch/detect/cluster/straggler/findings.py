"""The words of a `straggler` finding: what differs, whether the card or the program is at fault, and what to do."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuwatch.detect.base import explicit_subject
from gpuwatch.detect.cluster.straggler.outliers import Outlier
from gpuwatch.detect.cluster.straggler.readings import Rank
from gpuwatch.detect.commands import process_command
from gpuwatch.detect.wording import distributed_job_name, job_size_evidence, rank_name
from gpuwatch.model.finding import Finding
from gpuwatch.model.gpu import CLOCK_EVENTS
from gpuwatch.text import counted, format_duration, listed, named


class _Wording(NamedTuple):
    difference: str  # reads on from "is held back by rank 3:"
    at_fault: str
    fix: str
    details: Sequence[str] = ()


def straggler_finding(culprits: Sequence[Outlier], ranks: Sequence[Rank], seconds: float, is_sent: bool) -> Finding:
    """`culprits` are on one node, and have one reason."""
    first, processes = culprits[0], [culprit.rank.process for culprit in culprits]
    process, wording = first.rank.process, _wording(first)
    who = listed((rank_name(each.pid, each.rank, each.local_rank) for each in processes), limit=2)
    gpus = [culprit.rank.gpu for culprit in culprits]
    return Finding(
        kind="straggler",
        severity="warning" if is_sent else "info",
        confidence="medium" if is_sent else "low",
        **explicit_subject(gpus, [each.pid for each in processes], process.user, process.job),
        summary=f"{distributed_job_name(process)} is held back by {who} on {named('GPU', [gpu.index for gpu in gpus])} "
        f"of {first.rank.node}: {wording.difference}. {wording.at_fault}",
        evidence=(
            f"It has differed for {format_duration(seconds)} from the median of {counted(first.peers, 'peer')} "
            "on the same model of card.",
            job_size_evidence([rank.node for rank in ranks]),
            *wording.details,
        ),
        fix=wording.fix,
        reason=first.reason,
    )


def _wording(outlier: Outlier) -> _Wording:
    rank, reason, value, usual, _ = outlier
    gpu, process = rank.gpu, rank.process
    elsewhere = f"`--exclude={rank.node}`" if process.job.kind == "slurm" else "another GPU"
    move = f"Until it is repaired, restart the job from a checkpoint with {elsewhere}."
    card, link = "The card is at fault, not the program.", "The card's link is at fault, not the program."
    if reason == "slow_clock":
        events = [name.replace("_", " ") for name, bit in CLOCK_EVENTS.items() if (gpu.clock_event_reasons or 0) & bit]
        return _Wording(
            f"its clock is at {value:.0f} MHz, and its peers' at {usual:.0f} MHz",
            card,
            f"Have an admin check its cooling, power limit and locked clocks with `nvidia-smi -q -i {gpu.index} "
            f"-d PERFORMANCE,CLOCK,POWER` on {rank.node}. {move}",
            [f"The driver reports {listed(events)}."] if events else [],
        )
    if reason == "pcie_link":
        generation = f"Gen{gpu.pcie_generation} " if gpu.pcie_generation else ""
        difference = f"its PCIe link, at {generation}x{gpu.pcie_width}, has {value / usual:.0%} of its peers' bandwidth"
        return _Wording(difference, link, f"Have an admin reseat the card and its riser. {move}")
    if reason == "nvlink":
        fix = f"Have an admin check `nvidia-smi nvlink --status -i {gpu.index}` on {rank.node}. {move}"
        return _Wording(f"it has {counted(int(value), 'NVLink')} up, and its peers have {usual:.0f}", link, fix)
    if reason == "network_link":
        return _Wording(
            f"its node's network ports carry {value:g} Gb/s, and its peers' carry {usual:g} Gb/s",
            "The node's link is at fault, not the program.",
            f"Have an admin check `ibstat` on {rank.node}. {move}",
        )
    if reason == "shared_gpu":
        other = rank.neighbour
        name = f"{other.name} (pid {other.pid}{f', {other.user}' if other.user else ''})" if other else "another job"
        return _Wording(
            f"it shares its GPU with {name}, which takes {value:.0f}% of it",
            "That other program is at fault, not the card.",
            f"Have its owner or an admin move {name} to another GPU, or end it.",
        )
    profile = process_command("py-spy top --pid PID", process.pid, process.job, rank.node)
    return _Wording(
        f"its GPU is {value:.0f}% busy, while its peers wait for it at {usual:.0f}%",
        "The program is likely at fault, not the card.",
        f"See what the rank does between steps with {profile}. Look at its data loader, its share of the data and "
        "the CPUs that it is bound to.",
        ["Rank 0 often logs, evaluates and saves for the whole job, so this may be meant."] if is_rank_0(rank) else [],
    )


def is_rank_0(rank: Rank) -> bool:
    """Where processes have no rank numbers, the one on GPU 0 is taken to be rank 0."""
    process = rank.process
    return next(number for number in (process.rank, process.local_rank, rank.gpu.index) if number is not None) == 0
