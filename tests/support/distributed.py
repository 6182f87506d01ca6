"""Recordings of one distributed job's nodes, as plain dictionaries that the stand-in can act out too."""

import json

from gpuwatch.text import GIB

START = 1_800_000_000
RANKS_PER_NODE = 2
SLURM = {"SLURM_JOB_ID": "77"}
TORCHRUN = {"MASTER_ADDR": "node-0", "MASTER_PORT": "29500", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}

_SPINNING = {"utilization": 100, "memory_utilization": 0, "power_watts": 119}
_IDLE = {"utilization": 0, "memory_utilization": 0, "power_watts": 70}
# What a rank does: its GPU's readings, and its state in /proc.
_BEHAVIOURS = {
    "trains": ({"utilization": 99, "memory_utilization": 36, "power_watts": 440}, "R"),
    "spins": (_SPINNING, "R"),
    "idles": (_IDLE, "S"),
    "stopped": (_IDLE, "T"),
    "stopped in a kernel": (_SPINNING, "T"),
}


def header(number):
    versions = {"driver_version": "580.65.06", "cuda_version": "13.0"}
    return {"format": "gpuwatch-recording", "version": 1, "node": f"node-{number}", **versions}


def frame(number, behaviours, seconds=0, job=SLURM, user="user1"):
    """Node `number` with one rank for each of `behaviours`. Rank R has the pid 100 + R."""
    gpus, processes = [], []
    for index, behaviour in enumerate(behaviours):
        (readings, state), rank = _BEHAVIOURS[behaviour], number * RANKS_PER_NODE + index
        allocation = {"pid": 100 + rank, "memory_used": 14 * GIB, "sm_utilization": readings["utilization"]}
        memory = {"memory_total": 80 * GIB, "memory_used": 14 * GIB, "memory_free": 66 * GIB}
        card = {"index": index, "uuid": f"GPU-{rank:08x}-0000-0000-0000-000000000000", "name": "NVIDIA H100"}
        gpus.append(card | memory | readings | {"power_limit_watts": 700, "allocations": [allocation]})
        env = job | {"RANK": str(rank), "LOCAL_RANK": str(index)}
        identity = {"pid": 100 + rank, "ppid": 50, "start_time": START - 1, "user": user}
        if "SLURM_JOB_ID" in job:
            identity["cgroup"] = f"/system.slice/slurmstepd.scope/job_{job['SLURM_JOB_ID']}/step_0/user/task_{index}"
        processes.append(identity | {"state": state, "command": ["python", "train.py"], "env": env})
    return {"time": START + seconds, "gpus": gpus, "processes": processes}


def frames(number, *phases, every=10, offset=0, **options):
    """Each phase is its length in seconds and the ranks' behaviours."""
    found, start = [], offset
    for seconds, behaviours in phases:
        found += [frame(number, behaviours, at, **options) for at in range(start, start + seconds, every)]
        start += seconds
    return found


def write_recording(path, number, frames, **changed_header):
    path.write_text("".join(json.dumps(line) + "\n" for line in [header(number) | changed_header, *frames]))
    return path
