"""Groups the processes that one launcher or parent started. Outside a scheduler or container, each tree is a job."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence

from msgspec import Struct

from gpuwatch.model.job import Job
from gpuwatch.model.process import Process
from gpuwatch.ownership import launchers
from gpuwatch.ownership.gpu_processes import GpuProcess, ancestors_of

PLAIN_PROCESS = "process"  # the kind of a job that no launcher started: one process, perhaps with children
_MAX_SIBLING_START_GAP_SECONDS = 30
_RUN_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "PMIX_NAMESPACE", "OMPI_COMM_WORLD_SIZE", "SLURM_JOB_ID")


class _ProcessTree(Struct):
    kind: str
    leader: Process  # its pid names the job
    members: list[GpuProcess]


def job_id(node: str, leader: Process) -> str:
    """node-01:4242, with a few digits of the start after it where that is known, since pids are reused."""
    start = "" if leader.start_ticks is None else f".{leader.start_ticks % 0x10000:04x}"
    return f"{node}:{leader.pid}{start}"


def find_trees(
    node: str, gpu_processes: Sequence[GpuProcess], processes: Mapping[int, Process], previous_jobs: Mapping[str, Job]
) -> dict[str, Job]:
    """Returns each process's tree by its key. With `previous_jobs`, a tree keeps its id if its launcher dies."""
    computing = {each.pid for each in gpu_processes if each.kinds - {"graphics"}}
    by_leader: dict[int, _ProcessTree] = {}
    for gpu_process in gpu_processes:
        kind, leader = _find_leader(gpu_process.process, processes, computing)
        tree = by_leader.setdefault(leader.pid, _ProcessTree(kind, leader, []))
        tree.members.append(gpu_process)
        if tree.kind == PLAIN_PROCESS:
            tree.kind = kind
    jobs = {}
    for tree in _join_siblings(_join_ranks(list(by_leader.values())), processes):
        job = _known_job(tree, previous_jobs) or _new_job(node, tree)
        for member in tree.members:
            earlier = previous_jobs.get(member.key)
            jobs[member.key] = earlier if earlier and earlier.kind != PLAIN_PROCESS else job
    return jobs


def _known_job(tree: _ProcessTree, previous_jobs: Mapping[str, Job]) -> Job | None:
    known = [(member, previous_jobs[member.key]) for member in tree.members if member.key in previous_jobs]
    # A plain process's job is kept only if it has a name. Without one, it was made before the process could be read.
    for member, job in known:
        if job.kind != PLAIN_PROCESS or (member.pid == tree.leader.pid and job.name):
            return job
    return None


def _new_job(node: str, tree: _ProcessTree) -> Job:
    first = tree.members[0].process
    # A worker's own title, such as `python -c from multiprocessing...`, says less than its launcher's.
    named = tree.leader if launchers.worker_title(first.command) and tree.leader.command else first
    name = launchers.program_of(named.command) if named.command else None
    return Job(kind=tree.kind, id=job_id(node, tree.leader), name=name, group=launchers.run_across_nodes(first))


def _find_leader(process: Process, processes: Mapping[int, Process], computing: set[int]) -> tuple[str, Process]:
    """The highest ancestor that the process belongs with, and the kind of launcher on the way there."""
    kind, leader = launchers.worker_kind(process) or PLAIN_PROCESS, process
    lineage = [process, *ancestors_of(process, processes)]
    for position, child in enumerate(lineage):
        above = lineage[position + 1 :]
        if not above:
            # The snapshot does not show the parent, but only a launcher gives a process a worker's title or variables.
            if (child.ppid or 0) > 1 and launchers.worker_kind(child):
                leader = Process(pid=child.ppid or 0)
            break
        link = _link_kind(child, above, computing)
        if link is None:
            break
        leader = above[0]
        if link != PLAIN_PROCESS:
            kind = link
    return kind, leader


def _link_kind(child: Process, ancestors: list[Process], computing: set[int]) -> str | None:
    """The kind of launcher that binds a child to its parent; None if nothing does."""
    parent = ancestors[0]
    if parent.command and launchers.step_daemon_job(" ".join(parent.command)):
        return "srun"
    if None not in (child.uid, parent.uid) and child.uid != parent.uid:
        return None
    # Launchers often start each rank through a wrapper script. A Ray worker's shell, though, may run anything.
    wrapped_by = next((ancestor for ancestor in ancestors if not launchers.is_shell(ancestor)), parent)
    launcher = launchers.launcher_kind(wrapped_by.command)
    if launcher and (wrapped_by is parent or launcher != "ray"):
        return launcher
    if parent.pid == 1 or launchers.hosts_sessions(parent):
        return None
    forked = parent.command is not None and parent.command == child.command
    return launchers.worker_kind(child) or (PLAIN_PROCESS if forked or parent.pid in computing else None)


def _join_ranks(trees: list[_ProcessTree]) -> list[_ProcessTree]:
    """Joins ranks whose variables name the same run but that share no launcher, as when a shell loop started them."""
    runs: dict[Hashable, list[tuple[int, _ProcessTree]]] = defaultdict(list)
    joined = []
    for tree in trees:
        ranks = {launchers.local_rank(member.process, "SLURM_LOCALID") for member in tree.members}
        first = tree.members[0]
        has_launcher = tree.leader.command is not None and tree.leader.pid != first.pid
        if not has_launcher and len(ranks) == 1 and (rank := ranks.pop()) is not None:
            run = first.user, first.cgroup, _kind_of_program(first.process), *map(first.env.get, _RUN_VARIABLES)
            runs[run].append((rank, tree))
        else:
            joined.append(tree)
    for members in runs.values():
        parts = [tree for _, tree in members]
        ranks_are_distinct = len({rank for rank, _ in members}) == len(parts)
        if len(parts) > 1 and ranks_are_distinct:
            parts = [_merged("srun" if parts[0].kind == PLAIN_PROCESS else parts[0].kind, parts[0].leader, parts)]
        joined += parts
    return joined


def _join_siblings(trees: list[_ProcessTree], processes: Mapping[int, Process]) -> list[_ProcessTree]:
    """Joins the workers of an unknown launcher: one program, started together, with contexts on each other's GPUs."""
    batches_by_parent: dict[Hashable, list[list[_ProcessTree]]] = defaultdict(list)
    joined = []
    for tree in trees:
        oldest = tree.members[0]
        process, parent = oldest.process, processes.get(oldest.process.ppid or 0)
        unrelated = process.ppid in (0, 1) or (parent and launchers.hosts_sessions(parent))
        if tree.kind != PLAIN_PROCESS or tree.leader.pid != process.pid or unrelated:
            joined.append(tree)
            continue
        batches = batches_by_parent[process.ppid, oldest.user, oldest.cgroup, _kind_of_program(process)]
        previous = batches[-1][-1].leader.start_time if batches else None
        if not batches or (process.start_time or 0) - (previous or 0) > _MAX_SIBLING_START_GAP_SECONDS:
            batches.append([])
        batches[-1].append(tree)
    for batch in (batch for batches in batches_by_parent.values() for batch in batches):
        ranks = _likely_ranks(batch)
        leaders = {tree.leader.pid for tree in ranks}
        joined += [tree for tree in batch if tree.leader.pid not in leaders]
        if ranks:
            joined.append(_merged("siblings", ranks[0].leader, ranks))
    return joined


def _likely_ranks(batch: list[_ProcessTree]) -> list[_ProcessTree]:
    gpu_sets = [set(tree.members[0].gpu_uuids) for tree in batch]
    process_counts = Counter(uuid for gpus in gpu_sets for uuid in gpus)
    if batch[0].leader.ppid is not None:
        spanning = [gpus for gpus in gpu_sets if len(gpus) > 1]
        return batch if any(process_counts[uuid] > 1 for gpus in spanning for uuid in gpus) else []
    # A pasted table shows no parents and calls everything python, so the placement alone must be convincing: several
    # processes that each have a GPU to themselves and share another, or that are all on the same GPUs.
    candidates = [gpus for gpus in gpu_sets if {process_counts[uuid] > 1 for uuid in gpus} == {True, False}]
    candidates = candidates or [gpus for gpus in gpu_sets if len(gpus) > 1]
    shared = {uuid for gpus in candidates for uuid in gpus if sum(uuid in other for other in candidates) > 1}
    return [tree for tree, gpus in zip(batch, gpu_sets, strict=True) if gpus & shared]


def _kind_of_program(process: Process) -> str:
    """The program's name without digits, since workers often put their number in their title."""
    return re.sub("[0-9]+", "", launchers.program_of(process.command))


def _merged(kind: str, leader: Process, trees: list[_ProcessTree]) -> _ProcessTree:
    return _ProcessTree(kind, leader, [member for tree in trees for member in tree.members])
