"""Adds the collector's readings of the host up by job."""

import functools
import operator
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from gpuwatch.model.host_use import HostReading, JobHostUse, combined
from gpuwatch.model.job import Owner
from gpuwatch.model.schedulers import SlurmJob
from gpuwatch.model.snapshot import Snapshot

# OpenMP can bind a main thread to one CPU while the others run anywhere. Use beyond the binding shows that.
_MAX_USE_OF_BOUND_CPUS = 1.2


def host_use_by_job(snapshot: Snapshot, owners: Mapping[int, Owner]) -> tuple[JobHostUse, ...]:
    parts = defaultdict(list)
    for reading in snapshot.host_readings:
        jobs = {owners[pid].job.id for pid in reading.pids if pid in owners and not owners[pid].system}
        if len(jobs) == 1:  # a cgroup that several jobs share says nothing of any one of them
            parts[jobs.pop()].append(reading)
    slurm_jobs = {job.id: job for job in snapshot.schedulers.slurm_jobs}
    return tuple(_job_use(job_id, readings, slurm_jobs.get(job_id)) for job_id, readings in parts.items())


def _job_use(job_id: str, parts: Sequence[HostReading], slurm: SlurmJob | None) -> JobHostUse:
    fields = combined(parts)
    for limit in ("cpus_granted", "ram_limit"):
        if any(getattr(part, limit) is None for part in parts):  # one part without a limit leaves the job without one
            fields[limit] = None
    masks = [int(mask, 16) for part in parts if (mask := part.cpu_mask) and re.fullmatch("[1-9a-f][0-9a-f]*", mask)]
    if len(masks) == len(parts):
        bound = functools.reduce(operator.or_, masks).bit_count()
        if (fields["cpus_used"] or 0) <= bound * _MAX_USE_OF_BOUND_CPUS:
            fields["cpus_granted"] = min(bound, fields["cpus_granted"] or bound)
    if slurm:
        fields["cpus_granted"] = slurm.cpus or fields["cpus_granted"]
        fields["ram_limit"] = fields["ram_limit"] or slurm.ram
    return JobHostUse(job_id=job_id, busy_workers=sum(part.busy_workers for part in parts), **fields)
