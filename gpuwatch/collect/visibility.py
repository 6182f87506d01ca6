"""What hides things from the collector, and whether NVML's pids are valid in its PID namespace."""

import functools
import importlib
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from msgspec.structs import replace

from gpuwatch.collect import procfs
from gpuwatch.collect.background import BackgroundCall, DaemonThreadPool
from gpuwatch.collect.processes import PidCheck
from gpuwatch.model.process import Process, ProcessIdentity
from gpuwatch.model.snapshot import Visibility
from gpuwatch.text import shortened

_HOST_PID_NAMESPACE = 0xEFFFFFFC  # its inode number is fixed in the kernel
_FIRST_TRANSLATING_DRIVER = (535, 113)  # from here on, NVML gives pids as the caller's namespace has them
_REFUSAL_WAIT_SECONDS = 0.2
_MAX_PROCESSES_TRIED = 20  # AppArmor writes a line to the kernel log for each refusal


def read_visibility() -> Visibility:
    """The limits that show before anything has been refused."""
    try:
        pid_namespace = Path(procfs.PROC, "self/ns/pid").stat().st_ino != _HOST_PID_NAMESPACE
    except OSError:
        pid_namespace = False
    return Visibility(pid_namespace=pid_namespace, hidepid=procfs.read_stat(1) is None)


def with_environments_refused(visibility: Visibility) -> Visibility:
    # The first file is AppArmor's own, from Linux 5.8. Under SELinux the second has a label with no mode after it.
    labels = (procfs.read_text(f"{procfs.PROC}/self/attr/{name}") for name in ("apparmor/current", "current"))
    profile, mode, _ = next(filter(None, labels), "").partition(" (enforce)")
    return replace(visibility, environments=True, apparmor=profile if mode else None)


class RefusalWatcher:
    """Finds out whether an environment is unknown because it was refused, and not because its process wiped it.

    Capabilities do not settle that: AppArmor refuses a process that has them all, and none is needed for one's own.
    """

    def __init__(self) -> None:
        self.visibility = read_visibility()
        self._pool = DaemonThreadPool("refusals", max_threads=1)
        self._tried: set[ProcessIdentity] = set()
        self._check = BackgroundCall[bool](self._pool)

    def observe(self, gpu_processes: Iterable[Process]) -> None:
        """A refusal is kept for good, since its cause ends only with a restart."""
        if self.visibility.environments:
            return
        if not self._check.is_pending:
            unknown = {process.identity for process in gpu_processes if process.env is None and process.command}
            if pids := [pid for pid, _ in unknown - self._tried]:
                self._check.start(lambda: any(map(_refuses_environment, pids)), _REFUSAL_WAIT_SECONDS)
            self._tried = unknown
        if self._check.take_result():
            self.visibility = with_environments_refused(self.visibility)

    def close(self) -> None:
        self._pool.close()


def _refuses_environment(pid: int) -> bool:
    try:
        os.close(os.open(f"{procfs.PROC}/{pid}/environ", os.O_RDONLY))
    except OSError as error:
        # The files of a process that is exiting pass to root, and its command line is then empty.
        return isinstance(error, PermissionError) and bool(procfs.read_raw_command(pid))
    return False


def refuses_other_processes() -> bool:
    """For a node with no GPU process to judge by: whether most processes of other users and cgroups are closed to us.

    It follows the link to each one's program, which the kernel guards as it does the environment.
    """
    ours = os.getuid(), procfs.read_cgroup_path(os.getpid())
    refused: list[bool] = []
    for folder in Path(procfs.PROC).glob("[0-9]*"):
        pid = int(folder.name)
        stat = procfs.read_stat(pid)
        is_kernel_thread = stat is None or stat.layout[0] == b"0"
        if not is_kernel_thread and (procfs.read_uid(pid), procfs.read_cgroup_path(pid)) != ours:
            try:
                (folder / "exe").readlink()
                refused.append(False)
            except PermissionError:
                refused.append(True)
            except (FileNotFoundError, ProcessLookupError):  # it has just exited
                continue
        if len(refused) == _MAX_PROCESSES_TRIED:
            break
    return 2 * sum(refused) > len(refused)


def grpc_problem(kubelet_dir: str) -> str | None:
    """Why the kubelet's API cannot be called, on a node that has one."""
    return _import_error("grpc") if os.access(f"{kubelet_dir}/pod-resources/kubelet.sock", os.F_OK) else None


@functools.cache
def _import_error(module: str) -> str | None:
    try:
        importlib.import_module(module)
    except Exception as error:  # a binary that does not fit the system can raise anything
        return shortened(str(error) or type(error).__name__, 200)
    return None


def namespace_check(gpu_pids: Collection[int], driver_version: str | None, nvml_pid: int | None) -> PidCheck:
    """Returns a check of NVML's pids for a collector in a PID namespace, where a host pid may mean another process.

    The driver's version says whether it translates pids into our namespace. That is known only from the open kernel
    module's source, so each process is checked as well.
    """
    version = tuple(map(int, re.findall(r"\d+", driver_version or "")))
    translated = version >= _FIRST_TRANSLATING_DRIVER and procfs.status_field("self", b"Tgid") == b"%d" % os.getpid()

    def check_pid(pid: int) -> bool:
        if not translated or pid in (os.getpid(), nvml_pid):
            return False
        if procfs.status_field(pid, b"Tgid") != b"%d" % pid:  # /proc answers for a thread as if it were a process
            return False
        # Where NVML reaches the driver through device files, so does every process on a GPU.
        if nvml_pid and procfs.holds_gpu_device(nvml_pid) and (mapped := procfs.maps_gpu_device(pid)) is not None:
            return mapped
        # A translating driver omits processes of other namespaces, so all its pids exist here unless they just ended.
        found = sum(procfs.read_stat(other) is not None for other in gpu_pids)
        return 2 * found > len(gpu_pids)

    return check_pid
