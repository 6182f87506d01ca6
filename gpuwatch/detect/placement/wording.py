"""How placement findings name processes, and those who share a GPU with them."""

from collections.abc import Sequence

from gpuwatch.detect.placement.activity import Context
from gpuwatch.detect.placement.neighbours import headroom, is_nearly_full, total_memory
from gpuwatch.detect.wording import job_label, sentence, shown_user
from gpuwatch.ownership.devices import name_gpus
from gpuwatch.ownership.launchers import program_of, worker_title
from gpuwatch.text import format_size, listed, named

_MAX_PIDS_NAMED = 4
_MAX_NEIGHBOURS_NAMED = 3


def who(contexts: Sequence[Context]) -> str:
    """darknet (pid 4242, user1); train.py (pids 7, 8 and 9, user1, Slurm job 5)."""
    first = contexts[0]
    command = first.process.command
    name = (worker_title(command) == "spawn" and first.tree.name) or program_of(command)
    pids = sorted({context.pid for context in contexts})
    details = [named("pid", pids, limit=_MAX_PIDS_NAMED), shown_user(first.owner.user, first.owner.job)]
    return f"{name} ({', '.join(filter(None, [*details, job_label(first.owner.job)]))})"


def gpus_of(contexts: Sequence[Context]) -> str:
    gpus = {context.gpu.uuid: context.gpu for context in contexts}
    return name_gpus(gpus.keys(), list(gpus.values()))


def sharing_evidence(contexts: Sequence[Context], neighbours: Sequence[Sequence[Context]]) -> list[str]:
    index = contexts[0].gpu.index
    lines = []
    for job in neighbours[:_MAX_NEIGHBOURS_NAMED]:
        size = total_memory(job)
        presence = f"holds {format_size(size)} on" if size else "is also on"
        lines.append(sentence(f"{who(job)} {presence} GPU {index}"))
    if room := headroom(contexts[0]):
        place = "Its MIG instance" if contexts[0].allocation.mig_uuid else f"GPU {index}"
        lines.append(f"{place} has {format_size(room[0])} of {format_size(room[1])} free.")
    return lines


def low_memory_clause(contexts: Sequence[Context], at_risk: Sequence[Sequence[Context]]) -> str:
    names = listed(map(who, at_risk), limit=2)
    room = headroom(contexts[0])
    if room and is_nearly_full(contexts):
        return f"leaving {names} only {format_size(room[0])} to spare"
    return f"beside {names}, which lately had almost no memory to spare"
