"""How findings name jobs, their owners and their ranks."""

from collections.abc import Sequence

from gpuwatch.model.job import Job
from gpuwatch.model.report import ProcessReport
from gpuwatch.text import counted


def job_label(job: Job) -> str | None:
    """How a scheduler's or runtime's users know the job; None for any other."""
    if job.kind == "slurm":
        return f"Slurm job {job.array_id or job.id}"
    if job.kind == "kubernetes":
        return f"pod {job.id}"
    return f"container {job.container}" if job.container else None


def shown_user(user: str | None, job: Job) -> str | None:
    """A namespace that stands in for the owner is left out, since the pod's label has it."""
    return None if user == job.namespace else user


def distributed_job_name(process: ProcessReport) -> str:
    """The whole job across its nodes, with its owner: Slurm job 5 (user1)."""
    job, name = process.job, process.name
    if job.workload:
        name = f"{job.workload_kind} {job.workload_id}"
    elif job.kind == "slurm":
        name = f"Slurm job {job.array_id or job.id}"
    return f"{name} ({user})" if (user := shown_user(process.user, job)) else name


def job_size_evidence(node_of_each_rank: Sequence[str]) -> str:
    return f"The job has {counted(len(node_of_each_rank), 'rank')} on {counted(len(set(node_of_each_rank)), 'node')}."


def rank_name(pid: int, rank: int | None, local_rank: int | None) -> str:
    if rank is not None:
        return f"rank {rank} (pid {pid})"
    return f"pid {pid}" if local_rank is None else f"local rank {local_rank} (pid {pid})"


def sentence(text: str) -> str:
    """Ends the text with a full stop. Only `a process` is capitalised, since a program's name must stay as it is."""
    return ("A" + text[1:] if text.startswith("a process ") else text) + "."
