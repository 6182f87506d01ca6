"""An 8-GPU stub node with a lease folder of its own, and the launchers that a test starts on it."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

from gpuwatch.collect.leases import read_leases
from gpuwatch.config.leases import LeaseSettings
from gpuwatch.config.settings import Settings
from gpuwatch.text import GIB
from tests.nvml_stub.node import StubNode
from tests.support.system import GPUWATCH

HEADER = {"driver_version": "535.104.05", "cuda_version": "12.2"}


def uuid(index):
    return f"GPU-{index:08x}-0000-0000-0000-000000000000"


def card(index, allocations=(), **changes):
    used = sum(allocation["memory_used"] for allocation in allocations)
    total = changes.get("memory_total", 80 * GIB)
    return {
        "uuid": uuid(index),
        "pci_bus_id": f"00000000:{index + 1:02X}:00.0",
        "name": "NVIDIA A100-SXM4-80GB",
        "compute_capability": "8.0",
        "minor": index,
        "memory_total": total,
        "memory_used": used,
        "memory_free": total - used,
        "utilization": max((allocation.get("sm_utilization", 0) for allocation in allocations), default=0),
        "allocations": list(allocations),
    } | changes


def leases_in(folder):
    return read_leases(Settings(leases=LeaseSettings(dir=str(folder))))


def python(script):
    return [sys.executable, "-S", "-c", script]


def is_running(pid):
    with contextlib.suppress(OSError):
        return state_of(pid) != "Z"
    return False


def state_of(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


class Rig(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.node = self.enter_context(StubNode(HEADER, [{"gpus": [card(index) for index in range(8)]}]))
        self.folder = self.node.folder / "leases"
        self.folder.mkdir()
        self.folder.chmod(0o1777)
        inherited = {name: value for name, value in self.node.env.items() if not name.startswith(("SLURM_", "NVIDIA_"))}
        # The launcher looks for an agent. It finds a port that is ours, and on which nothing listens.
        no_agent = self.enter_context(socket.socket())
        no_agent.bind(("127.0.0.1", 0))
        listen = f"127.0.0.1:{no_agent.getsockname()[1]}"
        self.env = inherited | {"GPUWATCH_LEASES_DIR": str(self.folder), "GPUWATCH_LISTEN": listen}

    def show(self, *cards):
        self.node.show({"gpus": list(cards)})

    def leases(self):
        return leases_in(self.folder)

    def start(self, *arguments, env=None, launcher=GPUWATCH, **options):
        """In a process group of its own, which is killed after the test."""
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        options = pipes | {"text": True, "process_group": 0, "preexec_fn": heed_signals} | options
        process = subprocess.Popen([*launcher, "run", *map(str, arguments)], env=self.env | (env or {}), **options)
        self.enter_context(process)
        self.callback(_kill_group, process.pid)
        return process

    def run(self, *arguments, **options):
        process = self.start(*arguments, **options)
        stdout, stderr = process.communicate(timeout=120)
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def hold(self, *arguments, then="true", **options):
        """A launcher whose command lives until its input is closed, with that command's pid and GPUs."""
        script = f'echo $$ "$CUDA_VISIBLE_DEVICES"; read line; {then}'
        process = self.start(*arguments, "--", "sh", "-c", script, **options)
        line = process.stdout.readline()
        assert line, process.stderr.read()
        pid, visible = line.split()
        return process, int(pid), visible.split(",")


def _kill_group(group):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def heed_signals():
    """A test run in the background, or under nohup, would hand these down ignored."""
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTSTP):
        signal.signal(number, signal.SIG_DFL)
