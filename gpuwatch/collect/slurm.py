"""Finds Slurm's jobs on this node, and asks the controller about each of them once, and about the node."""

import os
import re
import shutil
import socket
import time
from collections.abc import Sequence

from msgspec import structs

from gpuwatch.collect import procfs
from gpuwatch.collect.accounts import user_name
from gpuwatch.collect.process_scan import ProcessScan
from gpuwatch.collect.programs import run_limited
from gpuwatch.collect.scontrol import read_job, read_node_drain
from gpuwatch.config.placement import SlurmSettings
from gpuwatch.errors import reason_of
from gpuwatch.model.maintenance import SchedulerDrain
from gpuwatch.model.process import Process
from gpuwatch.model.schedulers import SlurmJob
from gpuwatch.ownership.cgroups import read_cgroup
from gpuwatch.ownership.launchers import step_daemon_job
from gpuwatch.ownership.log_once import warn_once
from gpuwatch.ownership.slurm import job_in_variable
from gpuwatch.text import shortened

_DEADLINE_SECONDS = 20
_MAX_REPLY_BYTES = 32 << 20  # asked for the first task of an array, scontrol describes every task
_RETRY_SECONDS = 60  # a controller that is struggling must not be asked by every node at every sample
_NODE_POLL_SECONDS = 30  # 1,000 nodes then ask the controller 33 times a second
_PRIVATE_JOBS = re.compile(r"^PrivateData\s*=.*\bjobs\b", re.MULTILINE)


class SlurmSource:
    name = "slurm"
    poll_seconds = 10.0  # a job's end is noticed within this time, from /proc alone

    def __init__(self, settings: SlurmSettings) -> None:
        self._settings = settings
        self._process_scan = ProcessScan(_step_daemon)
        self._answers: dict[str, SlurmJob] = {}
        self._retry_at = self._ask_about_node_at = 0.0
        self.drain: SchedulerDrain | None = None  # the controller's latest answer
        # The user from whom PrivateData hides jobs. It stays set between jobs, until another user's job is described.
        self.hidden_from: str | None = None

    def is_present(self) -> bool:
        return shutil.which(self._settings.scontrol) is not None

    def job_of(self, process: Process) -> str | None:
        cgroup = read_cgroup(process.cgroup)
        return (cgroup and (cgroup.slurm_job or cgroup.sluid)) or job_in_variable(process)

    def read(self, processes: Sequence[Process]) -> tuple[tuple[SlurmJob, ...], bool]:
        """The jobs, and whether all is known about them. Step daemons show the jobs that are on no GPU."""
        present = self.is_present()
        if not present and not processes:
            return (), True
        daemons = self._process_scan.scan()
        sluids = {job_id: sluid for job_id, sluid in daemons if sluid}
        cgroups = filter(None, (read_cgroup(process.cgroup) for process in processes))
        here = {job_id for job_id, _ in daemons} | {cgroup.slurm_job for cgroup in cgroups if cgroup.slurm_job}
        job_ids = sorted(here.union(filter(None, map(job_in_variable, processes))), key=int)
        self._answers = {job_id: self._answers[job_id] for job_id in job_ids if job_id in self._answers}
        for job_id in job_ids:
            if present and job_id not in self._answers and time.monotonic() >= self._retry_at:
                self._ask(job_id, job_id in here)
        jobs = (self._answers.get(job_id) or SlurmJob(id=job_id) for job_id in job_ids)
        complete = not present or len(self._answers) == len(job_ids)
        return tuple(structs.replace(job, sluid=sluids.get(job.id)) for job in jobs), complete

    def read_drain(self) -> None:
        """Brings `drain` up to date, if that is due. It stays as it was while the controller does not answer."""
        if time.monotonic() < max(self._ask_about_node_at, self._retry_at) or not self.is_present():
            return
        reply, problem = self._scontrol("show", "node", self._node_name())
        self._ask_about_node_at = time.monotonic() + (_RETRY_SECONDS if problem else _NODE_POLL_SECONDS)
        if not problem or "not found" in reply + problem:  # a workstation may have Slurm's commands and be no node
            self.drain = read_node_drain(reply)

    def _node_name(self) -> str:
        return self._settings.node or socket.gethostname().partition(".")[0]

    def _ask(self, job_id: str, runs_here: bool) -> None:
        reply, problem = self._scontrol("show", "job", "-d", job_id)
        if problem and "Invalid job id" not in problem:
            warn_once(f"scontrol failed, so Slurm's jobs are known only from their processes: {problem}")
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            return
        if problem and runs_here and self._are_jobs_private():
            self.hidden_from = user_name(os.getuid())
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            return
        self._answers[job_id] = SlurmJob(id=job_id)
        if not problem:
            try:
                self._answers[job_id] = read_job(reply, job_id, self._node_name(), runs_here)
            except ValueError as error:
                warn_once(f"cannot read scontrol's reply: {error}")
            if _is_anothers(self._answers[job_id]):
                self.hidden_from = None

    def _are_jobs_private(self) -> bool:
        """Slurm denies a hidden job in the same words as one that has ended and left processes behind."""
        if self.hidden_from:
            return True
        if os.getuid() == 0 or any(map(_is_anothers, self._answers.values())):
            return False
        return bool(_PRIVATE_JOBS.search(self._scontrol("show", "config")[0]))

    def _scontrol(self, *arguments: str) -> tuple[str, str | None]:
        """The reply, and what went wrong if anything did."""
        # The variables that are dropped would change the reply's format, or send the query to another cluster.
        env = {
            name: value for name, value in os.environ.items() if not name.startswith(("SCONTROL_", "SLURM_CLUSTERS"))
        }
        try:
            status, reply, errors = run_limited(
                [self._settings.scontrol, *arguments], env, _DEADLINE_SECONDS, _MAX_REPLY_BYTES
            )
        except (OSError, ValueError) as error:
            return "", reason_of(error)
        last_error_line = shortened(errors.strip().rpartition("\n")[2], 300)
        return reply, (last_error_line or f"exit {status}") if status else None


def _is_anothers(job: SlurmJob) -> bool:
    return job.user not in (None, user_name(os.getuid()))


def _step_daemon(pid: int) -> tuple[str, str | None] | None:
    """The job that a slurmstepd serves, and the SLUID that its cgroup gives that job."""
    stat = procfs.read_stat(pid)
    # Only root's processes count. Any user can set this title, and could so make us flood the controller with queries.
    if stat is None or not stat.name.startswith(b"slurmstepd") or procfs.read_uid(pid) != 0:
        return None
    job_id = step_daemon_job((procfs.read_raw_command(pid) or b"").replace(b"\0", b" ").decode(errors="replace"))
    cgroup = read_cgroup(procfs.read_cgroup_path(pid))
    return (job_id, cgroup.sluid if cgroup else None) if job_id else None
