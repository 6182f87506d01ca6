"""Real CPU-bound and I/O-bound processes under real Slurm, seen by a real agent on the NVML stand-in."""

import shlex
import sys
import tempfile
from pathlib import Path

from gpuwatch.text import MIB
from tests.placement.nodes import Node, busy
from tests.placement.slurm_rig import SlurmRig
from tests.placement.test_real_systems import agent_on, frame_of, script, stub
from tests.support.system import wait_for

# The program writes its pid, and then waits for its data loaders, which run the loop that they are given.
TRAINER = """
import mmap, os, sys
open(sys.argv[1], "w").write(str(os.getpid()))
for _ in range(int(sys.argv[3])):
    if os.fork() == 0:
        block = mmap.mmap(-1, 16 << 20)
        file = os.open(sys.argv[2], os.O_RDWR | os.O_CREAT | os.O_DIRECT | os.O_SYNC)
        while True:
            eval(sys.argv[4])
os.wait()
"""
# Each job's number of loaders, and their loop. Three decoders want more than their job's one CPU, even where a
# hypervisor takes a third of the time. The fetcher has the highest priority, so that it waits only for the disk.
LOOPS = {
    "decode": ["3", "sum(range(10000))"],
    "fetch": ["1", "os.setpriority(os.PRIO_PROCESS, 0, -20), os.pwrite(file, block, 0)"],
}
CONFIG = '[collect]\nhost_interval = "0.2s"\n[efficiency]\nlow_utilization_after = "5s"\n[slurm]\nscontrol = "{}"'


def test_a_cpu_bound_and_an_io_bound_job_each_get_their_reason(tmp_path):
    # munged's socket path must be short, and /tmp may be in memory, where nothing waits for a disk.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name, SlurmRig(Path(name), False) as slurm:
        (slurm.folder / "train.py").write_text(TRAINER)
        node, real_pids = Node(), {}
        for index, (job, loop) in enumerate(LOOPS.items()):
            pid_file = slurm.folder / f"{job}.pid"
            command = shlex.join([sys.executable, "train.py", str(pid_file), f"{job}.data", *loop])
            slurm.run("sbatch", "-J", job, "--gres=gpu:1", "--cpus-per-task=1", "--time=2", "--wrap", command)
            pid = int(wait_for(lambda file=pid_file: file.exists() and file.read_text(), what=f"job {job} to start"))
            real_pids[node.run("", {index: busy(60_000)}, hidden=True)] = pid
            node.cards[index]["utilization"] = 3
        real_scontrol = f"SLURM_CONF={slurm.env['SLURM_CONF']} exec {shlex.join(slurm.inside)} scontrol"
        scontrol = script(tmp_path / "scontrol", f'{real_scontrol} "$@"')
        with stub(frame_of(node, real_pids)) as gpus, agent_on(gpus, tmp_path, CONFIG.format(scontrol)) as agent:
            wait_for(lambda: len(agent.alerts("low_utilization")) == 2)
            alerts = {alert["job"]["name"]: alert for alert in agent.alerts("low_utilization")}
            reasons = {job: (alert["reason"], alert["severity"]) for job, alert in alerts.items()}
            assert reasons == {"decode": ("cpu_limit", "warning"), "fetch": ("io_wait", "warning")}, alerts
            assert "of its 1 CPU" in alerts["decode"]["evidence"][0] and "--cpus-per-task" in alerts["decode"]["fix"]

            host = wait_for(lambda: agent.json("/api/v1/history/job", id="1")["host"])
            assert host["overall_max"]["cpus_granted"] == 1 and host["overall_max"]["ram_used"] > MIB
