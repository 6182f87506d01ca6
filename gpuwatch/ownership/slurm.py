"""Slurm's jobs, from cgroups, variables and scontrol's answers, and the GPUs that each was given.

Any process can set SLURM_JOB_ID, so the variable alone is a claim. A claim that nothing confirms makes a job of its own
kind, whose id holds the user's name. That user's ranks then still form one job across nodes, and no command, silence
or report for Slurm's job of that number applies to it.
"""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec import structs

from gpuwatch.config.placement import SlurmSettings
from gpuwatch.model.gpu import Gpu
from gpuwatch.model.job import Grant, Job, Reservation
from gpuwatch.model.process import Process
from gpuwatch.model.schedulers import SlurmJob
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.ownership.devices import Uuids, find_gpu, find_uuids, has_numbering_shifted, name_gpus
from gpuwatch.ownership.gpu_processes import Assignments, GpuProcess, ancestors_of
from gpuwatch.ownership.gres import read_gres, read_positions
from gpuwatch.ownership.launchers import program_of, step_daemon_job
from gpuwatch.ownership.log_once import warn_once

CLAIMED = "slurm_claim"  # the kind of a job that only a variable names
_STEP_GPUS, _JOB_GPUS = "SLURM_STEP_GPUS", "SLURM_JOB_GPUS"


class Slurm:
    def __init__(self, settings: SlurmSettings) -> None:
        self._settings = settings
        self._manages_gpus = False  # if Slurm does not, a job with no GPU in its GRES may use any
        self._preferred_numbering = 0  # the index of the numbering that last matched all of a job's GPUs

    def assignments(
        self, snapshot: Snapshot, gpu_processes: Sequence[GpuProcess], processes: Mapping[int, Process]
    ) -> Assignments:
        answers = {answer.id: answer for answer in snapshot.schedulers.slurm_jobs}
        members, claims = _members_and_claims(gpu_processes, answers, processes)
        is_awaited = "slurm" in snapshot.schedulers.unknown
        for answer in answers.values():
            if answer.gres and (given := read_gres(answer.gres)) and given.positions:
                self._manages_gpus = True
        assignments = Assignments()
        numberings = self._numberings(snapshot.gpus)
        # Jobs with processes come first, since they show which numbering Slurm uses.
        for job_id in dict.fromkeys([*members, *answers]):
            answer = answers.get(job_id) or SlurmJob(id=job_id)
            job = _job(answer, members[job_id], is_awaited)
            self._assign(assignments, job, answer, members[job_id], snapshot.gpus, numberings)
        for (job_id, user), claimants in claims.items():
            name = claimants[0].env.get("SLURM_JOB_NAME") or _program(claimants)
            self._assign_claim(
                assignments, Job(kind=CLAIMED, id=f"slurm-{job_id}@{user}", name=name), claimants, snapshot
            )
            for claimant in claimants:
                claimant.awaits_scheduler = is_awaited
        return assignments

    def _assign_claim(self, assignments: Assignments, job: Job, members: list[GpuProcess], snapshot: Snapshot) -> None:
        """A claim teaches us nothing about the site, and holds no GPU that another job holds."""
        own, reader = Assignments(), copy.copy(self)
        reader._assign(own, job, SlurmJob(id=job.id), members, snapshot.gpus, self._numberings(snapshot.gpus))
        taken = {uuid for each in assignments.reservations for uuid in each.gpu_uuids}
        assignments.jobs |= own.jobs
        for pid, grant in own.grants.items():
            evidence = f"Its variables say that Slurm gave it {name_gpus(grant.gpu_uuids, snapshot.gpus)}"
            assignments.grants[pid] = structs.replace(grant, evidence=evidence)
        assignments.reservations += [each for each in own.reservations if taken.isdisjoint(each.gpu_uuids)]

    def _assign(
        self,
        assignments: Assignments,
        job: Job,
        answer: SlurmJob,
        members: list[GpuProcess],
        gpus: Sequence[Gpu],
        numberings: list[Uuids],
    ) -> None:
        assignments.jobs |= {member.pid: job for member in members}
        if any(member.beside_collector for member in members):
            return  # NVML may be showing the collector only this job's GPUs, renumbered
        in_use = {uuid for member in members for uuid in member.gpu_uuids}
        given = read_gres(answer.gres) if answer.gres is not None else None
        held: Uuids | None
        allowed: Uuids | None
        if given and not given.positions:
            held = allowed = () if self._manages_gpus else None
        elif any(gpu.mig_instances for gpu in gpus):  # Slurm counts each instance, so only UUIDs can be trusted
            held = allowed = self._from_variables(members, ["CUDA_VISIBLE_DEVICES"], gpus, [], in_use)
        elif given:
            held = allowed = self._to_uuids(given.positions, numberings, in_use)
        else:
            # A step inherits SLURM_JOB_GPUS from the batch script, which may have run on another node.
            allowed = self._from_variables(members, [_STEP_GPUS, _JOB_GPUS], gpus, numberings, in_use)
            held = self._from_variables(members, [_STEP_GPUS], gpus, numberings, in_use) or allowed
        if allowed is not None:
            evidence = f"Slurm gave job {job.array_id or job.id} {name_gpus(allowed, gpus)}"
            assignments.grants |= dict.fromkeys(
                (member.pid for member in members), Grant(source="slurm", gpu_uuids=allowed, evidence=evidence)
            )
        if held:
            sharing = ("SLURM_SHARDS_ON_NODE", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE")
            shared = given.shared if given else any(name in member.env for member in members for name in sharing)
            shared |= any(gpu.mig_instances for gpu in gpus if gpu.uuid in held)
            user = answer.user or next((member.user for member in members), None)
            assignments.reservations.append(Reservation(job=job, user=user, gpu_uuids=held, shared=shared))

    def _numberings(self, gpus: Sequence[Gpu]) -> list[Uuids]:
        """Every way in which Slurm may be numbering this node's GPUs."""
        if has_numbering_shifted(gpus):
            return []  # Slurm still counts the card that is missing
        unlisted = {gpu.uuid for name in self._settings.unlisted_gpus if (gpu := find_gpu(name, gpus))}
        by_index = sorted((gpu for gpu in gpus if gpu.uuid not in unlisted), key=lambda gpu: gpu.index)
        minors_known = all(gpu.minor is not None for gpu in by_index)
        by_minor = [sorted(by_index, key=lambda gpu: gpu.minor or 0)] if minors_known else []
        orders = {"nvml": [by_index], "minor": by_minor, "auto": [by_index, *by_minor]}[self._settings.gpu_order]
        models = dict.fromkeys(gpu.name for gpu in by_index if gpu.name)
        if self._settings.gpu_order == "auto" and len(models) > 1:  # gres.conf often leaves a display card out
            orders += [[gpu for gpu in order if gpu.name != model] for model in models for order in orders]
        return list(dict.fromkeys(tuple(gpu.uuid for gpu in order) for order in orders))

    def _to_uuids(self, positions: frozenset[int], numberings: list[Uuids], in_use: set[str]) -> Uuids | None:
        """Maps Slurm's GPU numbers to UUIDs by the numbering that best matches the GPUs that the job uses."""
        candidates = {
            choice: tuple(uuids[position] for position in sorted(positions))
            for choice, uuids in enumerate(numberings)
            if max(positions) < len(uuids)
        }
        if not candidates:
            return None
        matched = {choice: len(in_use.intersection(uuids)) for choice, uuids in candidates.items()}
        best = max(candidates, key=lambda choice: (matched[choice], choice == self._preferred_numbering))
        if in_use and in_use.issubset(candidates[best]):
            self._preferred_numbering = best
        return candidates[best]

    def _from_variables(
        self,
        members: list[GpuProcess],
        names: list[str],
        gpus: Sequence[Gpu],
        numberings: list[Uuids],
        in_use: set[str],
    ) -> Uuids | None:
        if any(member.env.get("CUDA_VISIBLE_DEVICES") == "NoDevFiles" for member in members):
            return ()
        values = {(name, member.env[name]) for member in members for name in names if member.env.get(name)}
        listing = ",".join(sorted(value for _, value in values))
        if not listing:
            return None
        if listing.startswith(("GPU-", "MIG-")):
            return find_uuids(listing.split(","), gpus)
        positions = read_positions(listing)
        if positions is None:
            warn_once(f"cannot read the GPUs in {' '.join(map('='.join, sorted(values)))}")
            return None
        self._manages_gpus = True
        return self._to_uuids(positions, numberings, in_use)


def _members_and_claims(
    gpu_processes: Sequence[GpuProcess], answers: Mapping[str, SlurmJob], processes: Mapping[int, Process]
) -> tuple[dict[str, list[GpuProcess]], dict[tuple[str, str], list[GpuProcess]]]:
    """Each job's processes by its id, and those that only claim a job by that id and their user."""
    by_sluid = {answer.sluid: answer.id for answer in answers.values() if answer.sluid}
    proven = {each.pid: job_id for each in gpu_processes if (job_id := _proven_job(each, by_sluid, processes))}
    owners = {proven[each.pid]: each.user for each in gpu_processes if each.pid in proven}
    owners |= {answer.id: answer.user for answer in answers.values() if answer.user}
    members: dict[str, list[GpuProcess]] = defaultdict(list)
    claims: dict[tuple[str, str], list[GpuProcess]] = defaultdict(list)
    for each in gpu_processes:
        claim = job_in_variable(each.process)
        owner = owners.get(claim or "")
        # A pod chooses the uid of its processes, so that uid confirms nothing.
        confirmed = claim if owner and owner == each.user and each.cgroup.runtime != "kubernetes" else None
        if job_id := proven.get(each.pid) or confirmed or each.cgroup.sluid:
            members[job_id].append(each)
        elif claim and not owner and not each.cgroup.runtime:
            claims[claim, each.user or "unknown"].append(each)
    return members, claims


def _proven_job(gpu_process: GpuProcess, by_sluid: Mapping[str, str], processes: Mapping[int, Process]) -> str | None:
    """The job that its cgroup names, or else a step daemon above it. Any user can give a process the daemon's title."""
    cgroup = gpu_process.cgroup
    if job_id := cgroup.slurm_job or by_sluid.get(cgroup.sluid or ""):
        return job_id
    as_root = (each for each in ancestors_of(gpu_process.process, processes) if each.uid == 0 or each.user == "root")
    return next(filter(None, (step_daemon_job(" ".join(each.command or ())) for each in as_root)), None)


def job_in_variable(process: Process) -> str | None:
    value = (process.env or {}).get("SLURM_JOB_ID", "")
    return value if value.isascii() and value.isdigit() and len(value) <= 12 else None


def _program(members: list[GpuProcess]) -> str | None:
    return next((program_of(member.process.command) for member in members if member.process.command), None)


def _job(answer: SlurmJob, members: list[GpuProcess], is_awaited: bool) -> Job:
    """Variables fill in only for a controller that has not described the job.

    An array's id is another job's number, so it is taken from them only on a node that has no controller to ask.
    """
    described = (member.env for member in members if member.env.get("SLURM_JOB_ID") == answer.id)
    env = {} if answer.user else next(described, {})
    array = [] if is_awaited else [env.get("SLURM_ARRAY_JOB_ID"), env.get("SLURM_ARRAY_TASK_ID")]
    return Job(
        kind="slurm",
        id=answer.id,
        name=answer.name or env.get("SLURM_JOB_NAME") or _program(members),
        account=answer.account or env.get("SLURM_JOB_ACCOUNT"),
        partition=answer.partition or env.get("SLURM_JOB_PARTITION"),
        array_id=answer.array_id or ("{}_{}".format(*array) if array and all(array) else None),
    )
