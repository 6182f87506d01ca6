"""A real Slurm with four stand-in GPUs on each node, in network and host-name namespaces of its own."""

import contextlib
import os
import secrets
import subprocess
import tempfile
from pathlib import Path

from tests.support.system import need_program, need_root, wait_for

CGROUPS = Path("/sys/fs/cgroup")
SLURM_CONF = """
ClusterName=trial
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/state
SlurmdSpoolDir={spool}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
MailProg=/bin/true
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
{nodes}
PartitionName=gpu Nodes=ALL Default=YES State=UP
"""
NODE = "NodeName={} NodeHostname=localhost NodeAddr=127.0.0.1 Port={} CPUs=8 RealMemory=1000 Gres=gpu:h100:4"
# The namespace has only loopback, so nothing of Slurm's can be reached from outside or reach out.
PREPARE = "ip link set lo up; ip addr add 127.0.0.2/8 dev lo; hostname localhost; echo ready; exec cat"


class SlurmRig:
    def __init__(self, folder, constrain_devices, more_conf="", nodes=1):
        need_root()
        for program in ("slurmctld", "slurmd", "sbatch", "munged", "unshare", "nsenter", "ip"):
            need_program(program)
        self.folder = folder
        # A node's name is in its cgroups' names, which other rigs must not share.
        self.nodes = [f"trial{secrets.token_hex(4)}" for _ in range(nodes)]
        self.node = self.nodes[0]
        self.env = {**os.environ, "SLURM_CONF": str(folder / "slurm.conf")}
        self._more_conf = more_conf
        self._constrain = "yes" if constrain_devices else "no"
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        with self._stack as stack:
            stack.callback(self._remove_cgroups)
            # Each step's socket is in the spool, and a socket's path may be at most 108 bytes long.
            self._write_files(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="spool-"))))
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            holder = stack.enter_context(subprocess.Popen(["unshare", "--net", "--uts", "sh", "-ec", PREPARE], **pipes))
            assert holder.stdout.readline() == b"ready\n"
            self.inside = ["nsenter", "--target", str(holder.pid), "--net", "--uts"]
            munge = [f"--{name}={self.folder}/munge.{name}" for name in ("key-file", "pid-file", "seed-file")]
            self._start("munged", "-F", "-f", f"--socket={self.folder}/munge.sock", *munge)
            wait_for((self.folder / "munge.sock").exists)
            self._start("slurmctld", "-D")
            for node in self.nodes:
                self._start("slurmd", "-D", "-N", node)
            wait_for(lambda: self.run("sinfo", "-h", "-o", "%T", check=False).split() == ["idle"], what="Slurm's nodes")
            stack.callback(self._cancel_jobs)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def run(self, *command, check=True):
        done = subprocess.run(
            [*self.inside, *command], env=self.env, cwd=self.folder, capture_output=True, text=True, timeout=60
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def submit(self, name, *options, through=""):
        """Starts a job that sleeps, and returns the sleeper's pid."""
        pid_file = self.folder / f"{name}.pid"
        script = f"{through} sh -c 'echo $$ > {pid_file}; exec sleep 300'"
        self.run("sbatch", "-J", name, "-o", os.devnull, *options, "--wrap", script)
        return int(wait_for(lambda: pid_file.exists() and pid_file.read_text(), what=f"job {name} to start"))

    def _write_files(self, spool):
        spool.chmod(0o755)
        for folder in (self.folder / "state", self.folder / "dev", *(spool / node for node in self.nodes)):
            folder.mkdir(parents=True)
        for minor in range(4):
            os.mknod(self.folder / f"dev/nvidia{minor}", 0o020600, os.makedev(195, minor))
        (self.folder / "munge.key-file").write_bytes(os.urandom(128))
        (self.folder / "munge.key-file").chmod(0o400)
        nodes = "\n".join(NODE.format(node, 6818 + number) for number, node in enumerate(self.nodes))
        conf = SLURM_CONF.format(nodes=nodes, folder=self.folder, spool=spool)
        (self.folder / "slurm.conf").write_text(conf + self._more_conf)
        (self.folder / "gres.conf").write_text(f"Name=gpu Type=h100 File={self.folder}/dev/nvidia[0-3]\n")
        plugin = "cgroup/v1" if (CGROUPS / "freezer").exists() else "cgroup/v2\nIgnoreSystemd=yes"
        (self.folder / "cgroup.conf").write_text(f"CgroupPlugin={plugin}\nConstrainDevices={self._constrain}\n")

    def _start(self, program, *arguments):
        log = self._stack.enter_context((self.folder / f"{program}.log").open("ab"))
        command = [*self.inside, need_program(program), *arguments]
        daemon = subprocess.Popen(command, env=self.env, cwd=self.folder, stdout=log, stderr=log)
        self._stack.callback(daemon.wait, 60)
        self._stack.callback(daemon.terminate)

    def _cancel_jobs(self):
        self.run("scancel", "--partition=gpu")
        wait_for(lambda: not self.run("squeue", "-h"), what="the jobs to end")

    def _remove_cgroups(self):
        for root in (root for node in self.nodes for root in CGROUPS.glob(f"*/slurm_{node}")):
            for folder, _, _ in os.walk(root, topdown=False):
                with contextlib.suppress(OSError):
                    Path(folder).rmdir()
