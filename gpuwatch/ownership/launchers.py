"""Tells from a process's command and variables whether it launches workers, is one, or merely hosts sessions."""

import re
from functools import lru_cache

from gpuwatch.model.process import Process
from gpuwatch.text import program_name

_RANK_VARIABLES = {
    "LOCAL_RANK": "torchrun",
    "OMPI_COMM_WORLD_LOCAL_RANK": "mpi",
    "MPI_LOCALRANKID": "mpi",
    "MV2_COMM_WORLD_LOCAL_RANK": "mpi",
}
_LAUNCHERS = {
    "torchrun": re.compile(r"torchrun|torch\.distributed\.(run|launch)|pt_elastic"),
    "accelerate": re.compile(r"accelerate(-launch|\.commands\.launch)?"),
    "deepspeed": re.compile(r"deepspeed(\.launcher\.launch)?"),
    "mpi": re.compile(r"mpirun(\..*)?|mpiexec(\..*)?|orterun|orted|prterun|prted|hydra_pmi_proxy|horovodrun"),
    "vllm": re.compile(r"vllm(\.entrypoints\..*)?"),
    "ray": re.compile(r"raylet"),
}
_WORKERS = {
    "vllm": re.compile(r"^VLLM::"),
    "sglang": re.compile(r"^sglang::"),
    "ray": re.compile(r"^ray::|ray/_private/workers/default_worker\.py"),
    "spawn": re.compile(r"--multiprocessing-fork|multiprocessing\.(spawn|forkserver)|\bpopen_loky_posix"),
}
_SHELL = re.compile(r"-?(ba|da|z|k|c|tc|fi|a)?sh")
# These programs start unrelated ones, so their children are not one job.
_SESSION_HOST = re.compile(
    r"(tmux|screen|SCREEN|sshd|sshd-session|mosh-server|dropbear|login|su|sudo|init|systemd|tini|dumb-init|docker-init"
    r"|supervisord|runsv|s6-supervise|cron|crond|CRON|atd|conmon|containerd-shim\S*|jupyter\S*|code|code-server"
    r"|gnome-\S+|konsole|xterm|xargs|parallel|make|nohup)(:.*| .*)?"
)
_LIKE_SCHEDULERS_ID = re.compile(r"^[0-9_]+$|/")
_STEP_DAEMON = re.compile(r"slurmstepd: \[([0-9]{1,12})\.")


@lru_cache(maxsize=2048)
def program_of(command: tuple[str, ...] | None) -> str:
    return program_name(command)


def local_rank(process: Process, *more_variables: str) -> int | None:
    return _first_number(process, (*_RANK_VARIABLES, *more_variables))


def global_rank(process: Process) -> int | None:
    """The process's number among all the ranks of its job, on all nodes."""
    variables = ("RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK")
    env = process.env or {}
    # Every process in a Slurm job inherits SLURM_PROCID, which is a rank only if srun started the ranks themselves.
    is_srun_task = "LOCAL_RANK" not in env and env.get("SLURM_NTASKS", "1") != "1"
    return _first_number(process, (*variables, "SLURM_PROCID") if is_srun_task else variables)


def _first_number(process: Process, variables: tuple[str, ...]) -> int | None:
    for variable in variables:
        value = (process.env or {}).get(variable, "")
        if value.isascii() and value.isdigit() and len(value) < 7:
            return int(value)
    return None


def worker_kind(process: Process) -> str | None:
    """The kind of launcher that must have started this process, judging by the process alone."""
    env = process.env or {}
    ranked = (kind for variable, kind in _RANK_VARIABLES.items() if variable in env)
    return worker_title(process.command) or next(ranked, None)


@lru_cache(maxsize=2048)
def worker_title(command: tuple[str, ...] | None) -> str | None:
    line = " ".join(command or ())
    return next((kind for kind, pattern in _WORKERS.items() if pattern.search(line)), None)


@lru_cache(maxsize=2048)
def launcher_kind(command: tuple[str, ...] | None) -> str | None:
    return next((kind for kind, pattern in _LAUNCHERS.items() if pattern.fullmatch(program_of(command))), None)


def is_shell(process: Process) -> bool:
    return bool(process.command and _SHELL.fullmatch(process.command[0].rpartition("/")[2]))


def hosts_sessions(process: Process) -> bool:
    """Whether this is a shell, terminal or service manager, whose children need not be related."""
    title = process.command[0] if process.command else ""
    names = (program_of(process.command), title.partition(" ")[0])  # sshd: user1@pts/0 is no path
    return is_shell(process) or any(map(_SESSION_HOST.fullmatch, names))


def step_daemon_job(title: str) -> str | None:
    """The job id in the title of a slurmstepd, such as `slurmstepd: [382110.batch]`."""
    match = _STEP_DAEMON.match(title)
    return match[1] if match else None


def run_across_nodes(process: Process) -> str | None:
    """A name that every node's part of this run has too, if its variables show that it spans nodes."""
    env = process.env or {}
    address, port = env.get("MASTER_ADDR", "localhost"), env.get("MASTER_PORT")
    # A loopback address would join unrelated runs on different nodes.
    reachable = address not in ("localhost", "::1", "0.0.0.0", "") and not address.startswith("127.")
    if port and reachable and env.get("WORLD_SIZE", "1") not in ("1", env.get("LOCAL_WORLD_SIZE")):
        return f"{address}:{port}"
    if env.get("OMPI_COMM_WORLD_SIZE") not in (None, env.get("OMPI_COMM_WORLD_LOCAL_SIZE")):
        # Open MPI 4 gives a bare number, and a process can set anything. Neither may pass for a job's or a pod's id.
        namespace = env.get("PMIX_NAMESPACE")
        return f"pmix:{namespace}" if namespace and _LIKE_SCHEDULERS_ID.search(namespace) else namespace
    return None
