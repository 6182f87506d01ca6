"""Which people an alert is for, and what each of them is told."""

from msgspec import structs

from gpuwatch.model.finding import Alert
from gpuwatch.model.job import Job
from gpuwatch.model.kinds import traits_of

_MACHINE_FAULT_ADVICE = (
    "The fault is the machine's, not your program's, and is for an admin to mend."
    " Check your job, and restart it on other GPUs if it has failed or slowed down."
)


def is_person(user: str, job: Job | None) -> bool:
    """A pod that names no user is accounted to its namespace."""
    return not (job and user == job.namespace)


def owners_of(alert: Alert) -> set[str]:
    """An alert about the machine is nobody's own, but the owners of the jobs that it hit need to know."""
    kind = traits_of(alert.kind)
    if not kind.about_machine:
        return {user for user in alert.users if is_person(user, alert.job)}
    return {hit.user for hit in alert.at_risk if kind.hits_jobs and hit.user and is_person(hit.user, hit.job)}


def as_shown_to(user: str, alert: Alert) -> Alert:
    """A fault of the machine is told without other people's jobs, and without the commands that only root can run."""
    if not traits_of(alert.kind).about_machine:
        return alert
    own = tuple(hit for hit in alert.at_risk if hit.user == user)
    return structs.replace(alert, users=(user,), job=None, pids=(), at_risk=own, evidence=(), fix=_MACHINE_FAULT_ADVICE)


def submission_of(job: Job) -> str:
    """What its owner thinks of as one job: a whole Slurm array, or a workload whose pods come and go."""
    return (job.array_id or "").partition("_")[0] or job.workload_id or job.run
