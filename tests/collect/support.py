"""Frames for the NVML stub, and ways to watch a sampler."""

import subprocess
import sys
from pathlib import Path

from gpuwatch.config.collection import CollectSettings
from gpuwatch.config.settings import Settings
from gpuwatch.text import GIB
from tests.support.system import ROOT, wait_for

HEADER = {"driver_version": "580.178.04", "cuda_version": "13.0"}


def gpu(index, *allocations, **fields):
    return {
        "index": index,
        "uuid": f"GPU-{index:08x}",
        "minor": index,
        "name": "NVIDIA H100 80GB HBM3",
        "pci_bus_id": f"00000000:{0x3A + index:02X}:00.0",
        "compute_capability": "9.0",
        "memory_total": 80 * GIB,
        "memory_used": 9 * GIB,
        "memory_free": 70 * GIB,
        "utilization": 50,
        "allocations": list(allocations),
        **fields,
    }


def held(pid, memory=GIB, **fields):
    return {"pid": pid, "memory_used": memory, **fields}


def frame(*gpus, processes=()):
    return {"time": 0, "gpus": list(gpus), "processes": list(processes)}


def four_gpus(**faults):
    """`four_gpus(gpu2="hang")`"""
    return frame(*(gpu(index, stub_fault=faults.get(f"gpu{index}")) for index in range(4)))


def settings(**collect):
    return Settings(collect=CollectSettings(**{"kernel_log": "", **collect}))


def sample_until(sampler, condition):
    return wait_for(lambda: condition(snapshot := sampler.sample()) and snapshot)


def faults(snapshot):
    return [gpu.fault for gpu in snapshot.gpus]


def readable(snapshot):
    return [gpu.index for gpu in snapshot.gpus if gpu.memory_total]


def nvml_children(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for task in tasks for child in read_or_nothing(task).split()]
    return [child for child in children if b"nvml.worker" in read_or_nothing(Path(f"/proc/{child}/cmdline"))]


def read_or_nothing(path):
    try:
        return path.read_bytes()
    except OSError:
        return b""


def is_running(pid):
    return bool(read_or_nothing(Path(f"/proc/{pid}/cmdline")))


def run_python(program, *wrapper, env=None):
    done = subprocess.run([*wrapper, sys.executable, "-c", program], env=env, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
