"""Jobs' use of the host, from real processes in /proc, and from cgroup files as each version of the kernel has them."""

import os
import subprocess
import sys
import time

import pytest

from gpuwatch.collect import procfs
from gpuwatch.collect.cgroup_files import CgroupCounters, CgroupFiles, job_key
from gpuwatch.collect.host_use import HostUseReader
from gpuwatch.config.collection import CollectSettings
from gpuwatch.config.values import Duration
from gpuwatch.model.process import Process
from gpuwatch.text import GIB, MIB

# For each line that it is sent, the program has a loader burn that much CPU time. A loader that gets "end" exits.
TRAINER = """
import os, sys, time
held = bytearray(b"x") * (64 << 20)
print(flush=True)
while True:
    if os.fork() == 0:
        while True:
            line = sys.stdin.readline().split()
            until = time.process_time() + float(line[0])
            while time.process_time() < until: pass
            if line[1:]: os._exit(0)
            print(flush=True)
    if os.wait()[1]: break
    print(flush=True)
"""
ALWAYS = CollectSettings(host_interval=Duration(0.001))


def test_data_loaders_count_once_whether_they_live_end_or_come_and_go_between_readings():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", TRAINER], text=True, **pipes) as trainer:
        trainer.stdout.readline()
        reader, job = HostUseReader(), ({trainer.pid}, [Process(pid=trainer.pid)], None)

        def cpu_seconds_after(*lines):
            since = time.monotonic()
            for line in lines:
                print(line, file=trainer.stdin, flush=True)
                trainer.stdout.readline()
            seconds = time.monotonic() - since
            (reading,) = reader.read(ALWAYS, *job)
            return reading.cpus_used * seconds, reading.busiest_process_cpu / 100 * seconds

        (first,) = reader.read(ALWAYS, *job)
        assert (first.pids, first.cpus_used, first.ram_limit) == ((trainer.pid,), None, None)
        assert 64 * MIB < first.ram_used < 200 * MIB
        assert cpu_seconds_after("0.4") == pytest.approx((0.4, 0.4), abs=0.1)
        assert cpu_seconds_after("0.1 end", "0.2 end") == pytest.approx((0.3, 0), abs=0.1)

        latest = reader.read(CollectSettings(), *job)
        assert latest and reader.read(CollectSettings(), *job) is latest
        assert reader.read(CollectSettings(host_interval=Duration(0)), *job) == ()
    assert reader.read(ALWAYS, *job) == ()


def test_a_process_that_is_bound_to_some_cpus_has_their_mask(spawn, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 1024)
    pid, cpu = spawn(["sleep", "60"]).pid, max(os.sched_getaffinity(0))
    os.sched_setaffinity(pid, {cpu})
    (reading,) = HostUseReader().read(ALWAYS, {pid}, [Process(pid=pid)], None)
    assert int(reading.cpu_mask, 16) == 1 << cpu


PRESSURE = "some avg10=1.00 avg60=2.00 avg300=3.00 total={}\nfull avg10=0.00 avg60=0.00 avg300=0.00 total=9\n"
V2 = {
    "cpu.stat": "usage_usec 12000000\nuser_usec 1\n",
    "cpu.max": "250000 100000\n",
    "cpu.pressure": PRESSURE.format(2_000_000),
    "io.pressure": PRESSURE.format(3_000_000),
    "memory.stat": f"anon {2 * GIB}\nfile {9 * GIB}\nshmem {GIB}\ninactive_anon 7\n",
    "memory.max": f"{16 * GIB}\n",
}
V1 = {
    "cpuacct/cpuacct.usage": "12000000000\n",
    "cpu/cpu.cfs_quota_us": "250000\n",
    "cpu/cpu.cfs_period_us": "100000\n",
    "memory/memory.stat": f"rss 0\nhierarchical_memory_limit {16 * GIB}\ntotal_rss {2 * GIB}\ntotal_shmem {GIB}\n",
}
LIMITED = CgroupCounters(12, 2, 3, 2.5, 3 * GIB, 16 * GIB)
SLURM_V2, SLURM_V1 = "system.slice/slurmstepd.scope/job_7", "slurm/uid_1001/job_7"
POD = f"kubepods-burstable-pod{'1' * 32}.slice/cri-containerd-{'a' * 64}.scope"


def v2_files(folder, **changes):
    files = V2 | {name.replace("_", "."): text for name, text in changes.items()}
    return {"cgroup.controllers": "", **{f"{folder}/{name}": text for name, text in files.items()}}


def v1_files(folder):
    return {name.replace("/", f"/{folder}/"): text for name, text in V1.items()}


@pytest.mark.parametrize(
    ("listing", "files", "expected"),
    [
        (f"0::/{SLURM_V2}/step_0/user/task_0", v2_files(SLURM_V2), LIMITED),
        (
            f"0::/{SLURM_V2}/step_0/user/task_0",
            v2_files(SLURM_V2, cpu_max="max 100000\n", memory_max="max\n", io_pressure=""),
            CgroupCounters(12, 2, None, None, 3 * GIB, None),
        ),
        (f"0::/../../{POD}", v2_files(f"kubepods.slice/kubepods-burstable.slice/{POD}"), LIMITED),
        (
            f"5:memory:/{SLURM_V1}/step_0\n4:cpu,cpuacct:/{SLURM_V1}/step_0/task_0\n0::/",
            v1_files(SLURM_V1),
            LIMITED._replace(cpu_stall_seconds=None, io_stall_seconds=None),
        ),
        (
            f"6:freezer:/{SLURM_V1}/step_0\n5:memory:/slurmd.service\n4:cpu,cpuacct:/slurmd.service",
            v1_files("slurmd.service"),
            CgroupCounters(),
        ),
    ],
    ids=["v2", "v2 without limits", "v2 from a cgroup namespace", "v1", "v1 where only the freezer is the job's"],
)
def test_the_job_s_own_cgroup_gives_its_counters_and_limits(tmp_path, monkeypatch, listing, files, expected):
    monkeypatch.setattr(procfs, "PROC", str(tmp_path))
    for name, text in {"5/cgroup": listing + "\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert CgroupFiles(tmp_path, 5, job_key(procfs.read_cgroup_path(5))).read() == expected
