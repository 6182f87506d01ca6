"""Joins and bounds the lists of jobs that a problem hit or puts at risk."""

from collections.abc import Iterable

from msgspec import structs

from gpuwatch.model.fair_share import round_robin
from gpuwatch.model.finding import Bystander

_MAX_JOBS = 64
_MAX_PIDS_PER_JOB = 16


def merged_bystanders(earlier: Iterable[Bystander], later: Iterable[Bystander]) -> tuple[Bystander, ...]:
    """Each job once, in order of appearance, with all its pids and its latest size."""
    jobs: dict[object, Bystander] = {}
    for one in (*earlier, *later):
        if (known := jobs.get(one.job)) and known.pids != one.pids:
            one = structs.replace(one, pids=tuple(dict.fromkeys(known.pids + one.pids))[:_MAX_PIDS_PER_JOB])
        jobs[one.job] = one
    return limited_bystanders(tuple(jobs.values()))


def limited_bystanders(jobs: tuple[Bystander, ...]) -> tuple[Bystander, ...]:
    """Keeps each user's first and last jobs, so that one user's many do not hide that another is affected.

    A fault can last for weeks. The jobs that it hit first are the ones that it killed, and the latest may still run.
    """
    if len(jobs) <= _MAX_JOBS:
        return jobs
    places = range(len(jobs))
    first = round_robin(places, lambda place: jobs[place].user)[: _MAX_JOBS // 2]
    latest = [place for place in round_robin(reversed(places), lambda place: jobs[place].user) if place not in first]
    return tuple(jobs[place] for place in sorted(first + latest[: _MAX_JOBS // 2]))
