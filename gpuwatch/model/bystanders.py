"""Joins lists of the jobs that a fault hit."""

from collections.abc import Iterable

from msgspec import structs

from gpuwatch.model.finding import Bystander

# A fault can last for weeks. The jobs that it hit first are the ones that it killed, and the latest may still run.
_MAX_FIRST_JOBS = _MAX_LATEST_JOBS = 32
_MAX_PIDS_PER_JOB = 16


def merged_bystanders(earlier: Iterable[Bystander], later: Iterable[Bystander]) -> tuple[Bystander, ...]:
    """Each job once, in order of appearance, with all its pids and its latest size."""
    jobs: dict[object, Bystander] = {}
    for one in (*earlier, *later):
        if (known := jobs.get(one.job)) and known.pids != one.pids:
            one = structs.replace(one, pids=tuple(dict.fromkeys(known.pids + one.pids))[:_MAX_PIDS_PER_JOB])
        jobs[one.job] = one
    merged = tuple(jobs.values())
    return merged[:_MAX_FIRST_JOBS] + merged[_MAX_FIRST_JOBS:][-_MAX_LATEST_JOBS:]
