"""`check`, `maintenance` and the shipped recipes, with real daemons and a real Slurm."""

import json
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from gpuwatch.collect.scontrol import read_node_drain
from tests.launch.rig import Rig, card
from tests.placement.slurm_rig import SlurmRig
from tests.support.daemons import HURRIED, Daemon
from tests.support.system import GPUWATCH, ROOT, run_gpuwatch, wait_for

XID_48 = "4,1,1000000,-;NVRM: Xid (PCI:0000:02:00): 48, pid=7, name=x, An uncorrectable double bit error\n"
DRIVER_LOADED = "4,2,2000000,-;NVRM: loading NVIDIA UNIX x86_64 Kernel Module  535.104.05\n"
REASON = "GPU 1 reported Xid 48, an uncorrectable (double-bit) memory error. Next: reset."


@pytest.fixture
def rig(tmp_path):
    """A node with a kernel log of its own, and `gpuwatch` on its PATH."""
    with Rig() as rig:
        rig.kernel_log = tmp_path / "kmsg"
        rig.kernel_log.touch()
        path = f"{Path(sys.executable).parent}:{rig.env['PATH']}"
        rig.env |= HURRIED | {"GPUWATCH_COLLECT_KERNEL_LOG": str(rig.kernel_log), "PATH": path}
        yield rig


def log(rig, line):
    with rig.kernel_log.open("a") as file:
        file.write(line)


def outcome(done):
    return done.returncode, done.stdout.removesuffix("\n")


def nhc(env):
    """NHC's `die` evaluates its message between single quotes."""
    script = f"""die() {{ shift; eval echo "'$*'"; }}; . {ROOT}/deploy/nhc/gpuwatch.nhc; check_gpuwatch"""
    return outcome(subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True))


def node_problem_plugin(port, token=""):
    command = [ROOT / "deploy/helm/gpuwatch/files/node-problem-check", str(port)]
    env = {"GPUWATCH_READ_TOKEN": token, "PATH": "/usr/bin:/bin"}
    return outcome(subprocess.run(command, env=env, capture_output=True, text=True))


def test_slurm_drains_on_an_xid_and_resumes_only_what_we_drained(rig, tmp_path):
    program, runs = tmp_path / "healthcheck", tmp_path / "runs"
    program.write_text("#!/bin/sh\n")
    program.chmod(0o755)
    conf = f"HealthCheckProgram={program}\nHealthCheckInterval=2\n"
    # munged's socket path must be short.
    with tempfile.TemporaryDirectory() as folder, SlurmRig(Path(folder), False, conf) as slurm:
        env = rig.env | {"SLURM_CONF": slurm.env["SLURM_CONF"], "GPUWATCH_DATA_DIR": str(tmp_path / "agent/data")}
        wanted = ("GPUWATCH_", "NVML_", "LD_", "PATH", "SLURM_CONF", "XDG_")
        exports = shlex.join(f"{name}={value}" for name, value in env.items() if name.startswith(wanted))

        def drain():
            return read_node_drain(slurm.run("scontrol", "show", "node", slurm.node))

        def after_a_whole_check():
            before = len(runs.read_text())
            wait_for(lambda: len(runs.read_text()) >= before + 2, what="two health checks")
            return drain()

        with Daemon("agent", tmp_path / "agent", env=env, command=[*slurm.inside, *GPUWATCH]) as agent:
            wait_for(lambda: "watching 8 GPUs" in agent.log)
            log(rig, XID_48)
            recipe = ROOT / "deploy/slurm/gpuwatch-healthcheck"
            (tmp_path / "next").write_text(f"#!/bin/sh\nenv {exports} {recipe}\necho >> {runs}\n")
            (tmp_path / "next").chmod(0o755)
            (tmp_path / "next").replace(program)
            assert wait_for(drain, what="the drain").reason == f"gpuwatch: {REASON}"
            slurm.run("sbatch", "-o", "/dev/null", "--gres=gpu:1", "--wrap", "sleep 300")
        # With the agent gone, the kernel log keeps the node drained.
        assert after_a_whole_check().reason == f"gpuwatch: {REASON}"
        assert slurm.run("squeue", "-h", "-o", "%T") == "PENDING\n"

        log(rig, DRIVER_LOADED)
        wait_for(lambda: slurm.run("squeue", "-h", "-o", "%T") == "RUNNING\n", what="the job to start")

        slurm.run("scontrol", "update", f"NodeName={slurm.node}", "State=DRAIN", "Reason=ask gpuwatch: a new fan")
        for line in ("", XID_48):
            log(rig, line)
            subprocess.run([*slurm.inside, recipe], env=env | {"SLURMD_NODENAME": slurm.node}, check=True)
            assert drain().describe() == "drained in Slurm: ask gpuwatch: a new fan"
        command = [*slurm.inside, *GPUWATCH, "status", "--json"]
        status = subprocess.run(command, env=env | {"GPUWATCH_SLURM_NODE": slurm.node}, capture_output=True)
        assert json.loads(status.stdout)["totals"]["gpus_by_state"]["free"] == 0


def test_every_checker_hears_of_maintenance_and_of_a_fault_from_the_agent(rig, tmp_path):
    tokens = {"GPUWATCH_READ_TOKEN": "read-token-of-this-test", "GPUWATCH_INGEST_TOKEN": "ingest-token-of-this-test"}
    env = rig.env | tokens | {"GPUWATCH_NODE": "node-01"}
    token = tokens["GPUWATCH_READ_TOKEN"]
    with (
        Daemon("hub", tmp_path / "hub", env=env, token=token) as hub,
        Daemon("agent", tmp_path / "agent", "--hub", hub.url, env=env, token=token) as agent,
    ):
        wait_for(lambda: hub.json("/api/v1/free-gpus")["nodes"])
        env["GPUWATCH_DATA_DIR"] = str(agent.data_dir)

        def gpuwatch(*arguments):
            return run_gpuwatch(*arguments, env=env)

        on_hub = ("--url", hub.url, "--data-dir", hub.data_dir)
        assert outcome(gpuwatch("check")) == (0, "healthy: 8 GPUs, and no fault found.")
        refused = gpuwatch("maintenance", "add", "node-01", "--reason", "x", "--url", agent.url)
        assert refused.returncode == 2 and hub.url in refused.stderr
        added = gpuwatch("maintenance", "add", "node-[01-02]", "--reason", "Ann's fans", *on_hub)
        assert "It covers 1 node." in added.stdout and "node-02" in added.stderr
        wait_for(lambda: not agent.json("/api/v1/free-gpus")["nodes"])
        assert "Ann's fans" in gpuwatch("maintenance", "list", *on_hub).stdout
        run = gpuwatch("run", "--", "true")
        assert run.returncode == 75 and "the node is in maintenance: Ann's fans" in run.stderr
        assert nhc(env) == (1, "check_gpuwatch:  drain: in maintenance: Anns fans")
        assert node_problem_plugin(agent.port, token)[0] == 0
        homes = dict.fromkeys(("HOME", "XDG_RUNTIME_DIR", "XDG_STATE_HOME"), str(tmp_path / "another user"))
        stranger = rig.env | homes | {"GPUWATCH_LISTEN": f"127.0.0.1:{agent.port}"}
        code, line = outcome(run_gpuwatch("check", env=stranger))
        assert code == 2 and "token" in line
        assert "has ended" in gpuwatch("maintenance", "end", "node-[01-02]", *on_hub).stdout
        wait_for(lambda: agent.json("/api/v1/free-gpus")["nodes"])

        rig.show(*(card(index, xids=[48] * (index == 1)) for index in range(8)))  # the kernel log stays empty
        wait_for(hub.alerts)
        assert outcome(gpuwatch("check", "--url", hub.url)) == (1, f"drain: {REASON}")
        assert node_problem_plugin(agent.port, token) == (1, f"drain: {REASON}")
        assert node_problem_plugin(agent.port)[0] == 2
        checks = json.loads(gpuwatch("doctor", "--json", "--python", "true").stdout)["checks"]
        assert [check["status"] for check in checks if "Xid 48" in check["summary"]] == ["failed"]
    code, line = outcome(gpuwatch("check", "--url", f"http://{rig.env['GPUWATCH_LISTEN']}"))
    assert code == 2 and line.startswith("unknown: no agent or hub answers")


def test_an_agent_that_starts_after_an_xid_keeps_the_node_drained(rig, tmp_path):
    log(rig, XID_48.replace("1000000", str(int(time.monotonic() * 1e6))))
    with Daemon("agent", tmp_path / "agent", env=rig.env) as agent:
        agent.wait_ready()
        assert agent.json("/api/v1/check")["line"] == f"drain: {REASON}"
