"""The real agent on the NVML stand-in: under real Slurm, in a PID namespace, and without privileges."""

import os
import shlex
import sys
import tempfile
from pathlib import Path

import msgspec
import pytest

from tests.nvml_stub.node import StubNode
from tests.placement.nodes import Node, busy, idle
from tests.placement.slurm_rig import SlurmRig
from tests.support.daemons import Daemon
from tests.support.system import GPUWATCH, ROOT, need_program, need_root, wait_for

QUICK = '[placement]\nmisplaced_after = "1s"\norphan_after = "1s"\nidle_allocation_after = "2s"\nclear_after = "1s"\n'


def frame_of(node, real_pids=None):
    """`real_pids` puts real processes in the place of the node's made-up ones."""
    frame = msgspec.json.decode(msgspec.json.encode(node.snapshot()))
    for gpu in frame["gpus"]:
        gpu |= {"pci_bus_id": f"00000000:{gpu['index'] + 16:02X}:00.0", "compute_capability": "8.0"}
        for allocation in gpu["allocations"]:
            allocation["pid"] = (real_pids or {}).get(allocation["pid"], allocation["pid"])
    return frame


def stub(frame, driver="580.178.04", **options):
    return StubNode({"driver_version": driver, "cuda_version": "13.0"}, [frame], **options)


def agent_on(stub_node, folder, config="", **options):
    return Daemon(
        "agent", folder, "--interval", "0.3", "--node", "node-01", env=stub_node.env, config=QUICK + config, **options
    )


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize("constrain_devices", [True, False])
def test_real_slurm_jobs_get_their_names_and_gpus_from_one_question_each(tmp_path, constrain_devices):
    # munged's socket path must be short.
    with tempfile.TemporaryDirectory() as folder, SlurmRig(Path(folder), constrain_devices) as slurm:
        first = slurm.submit("first", "--gres=gpu:1", "--account=vision")
        slurm.submit("lazy", "--gres=gpu:1")
        task = slurm.submit("sweep", "--gres=gpu:1", "--array=7")
        step = slurm.submit("step", "--gres=gpu:1", through="srun")
        environment = Path(f"/proc/{task}/environ").read_bytes().split(b"\0")
        assert (b"CUDA_VISIBLE_DEVICES=0" if constrain_devices else b"CUDA_VISIBLE_DEVICES=2") in environment

        node = Node()
        # Only a job that is not constrained can leave its GPU.
        places = {first: 0, task: 2, step: 3 if constrain_devices else 0}
        real_pids = {node.run("", {gpu: busy(9000)}, hidden=True): pid for pid, gpu in places.items()}
        asked = tmp_path / "asked"
        real_scontrol = f"SLURM_CONF={slurm.env['SLURM_CONF']} exec {shlex.join(slurm.inside)} scontrol"
        scontrol = script(tmp_path / "scontrol", f'echo "$@" >> {asked}\n{real_scontrol} "$@"')
        with (
            stub(frame_of(node, real_pids)) as gpus,
            agent_on(gpus, tmp_path, f'[slurm]\nscontrol = "{scontrol}"') as agent,
        ):

            def loud():
                return {(a["kind"], a["job"]["name"], *a["gpus"]) for a in agent.alerts() if a["severity"] != "info"}

            expected = {("idle_allocation", "lazy", 1)} | (
                set() if constrain_devices else {("unassigned_gpu", "step", 0)}
            )
            wait_for(lambda: loud() == expected, what=f"exactly {expected}")
            processes = {process["pid"]: process for process in node_detail(agent)["processes"]}
            job = {"kind": "slurm", "id": "1", "name": "first", "account": "vision", "partition": "gpu"}
            assert processes[first]["job"] == job
            assert processes[task]["job"]["array_id"] == "3_7"
            grants = [processes[pid]["grant"]["evidence"] for pid in (first, task, step)]
            assert grants == ["Slurm gave job 1 GPU 0", "Slurm gave job 3_7 GPU 2", "Slurm gave job 4 GPU 3"]
            about_jobs = [question for question in asked.read_text().splitlines() if "show node" not in question]
            assert sorted(about_jobs) == [f"show job -d {job}" for job in (1, 2, 3, 4)]


def node_detail(agent):
    return agent.json("/api/v1/nodes/node-01")["report"]


@pytest.mark.parametrize("driver", ["525.105.17", "580.178.04"], ids=["host pids", "outsiders left out"])
def test_in_a_pid_namespace_the_agent_says_once_that_it_is_blind(tmp_path, driver):
    need_root()
    node = Node()
    if driver < "535":
        # In the namespace, pid 1 is the agent itself: a host pid must not be taken for it.
        real_pids = {node.run("", {gpu: idle(9000)}, hidden=True): pid for gpu, pid in enumerate([1, os.getpid()])}
    else:
        real_pids, node.unlisted = None, {0: 9000, 1: 9000}
    inside = [need_program("unshare"), "--pid", "--kill-child", "--mount-proc", *GPUWATCH]
    with stub(frame_of(node, real_pids), driver) as gpus:
        agent = agent_on(gpus, tmp_path, command=inside).start()
        try:
            first = wait_for(agent.alerts)[0]
            wait_for(lambda: agent.alerts()[0]["observed_at"] > first["started_at"] + 3)  # well past orphan_after
            [alert] = agent.alerts()
            assert (alert["id"], alert["kind"], alert["severity"]) == (first["id"], "monitor_blind", "warning")
            assert "hostPID" in alert["fix"]
            assert "17.6 GiB on GPUs 0 and 1" in alert["evidence"][0]
            assert not any("command" in process for process in node_detail(agent).get("processes", []))
        finally:
            agent.kill()  # unshare passes no other signal on


def as_nobody(folder, proc_options=""):
    """A command that runs gpuwatch as `nobody`. Python and the checkout may lie in folders that are closed to that
    user, so a mount namespace of its own shows them through open ones; nothing changes outside it."""
    needed = {Path(path).resolve() for path in (sys.base_prefix, sys.prefix, ROOT)}
    closed = {path: [parent for parent in path.parents if not parent.stat().st_mode & 0o001] for path in needed}
    hidden = [path for path in sorted(needed) if closed[path]]
    lines = [f"mkdir {folder}/kept{n}; mount --bind {path} {folder}/kept{n}" for n, path in enumerate(hidden)]
    lines += [f"mount -t tmpfs -o mode=755 tmpfs {top}" for top in {closed[path][-1] for path in hidden}]
    lines += [f"mkdir -p {path}; mount --bind {folder}/kept{n} {path}" for n, path in enumerate(hidden)]
    lines += [f"mount -t proc -o {proc_options} proc /proc"] if proc_options else []
    lines += [f'exec {need_program("setpriv")} --reuid=65534 --regid=65534 --clear-groups "$@"']
    return [need_program("unshare"), "--mount", "sh", "-ec", "\n".join(lines), "sh", *GPUWATCH]


@pytest.mark.parametrize("hidepid", [False, True])
def test_an_unprivileged_agent_does_what_it_can_and_says_what_it_cannot_see(hidepid):
    need_root()
    node = Node()
    pid = node.run("./darknet -gpus 2,3", {0: idle(410), 2: busy(9000), 3: busy(9000)})
    with tempfile.TemporaryDirectory() as name, stub(frame_of(node)) as gpus:
        folder = Path(name)
        os.chown(folder, 65534, 65534)
        with agent_on(gpus, folder, command=as_nobody(folder, "hidepid=2" if hidepid else "")) as agent:
            wait_for(lambda: len(agent.alerts()) == 2)
            [blind], [stray] = agent.alerts("monitor_blind"), agent.alerts("stray_context")
    assert (stray["gpus"], stray["pids"], stray["users"]) == ([0], [gpus.pids[pid]], [] if hidepid else ["root"])
    assert blind["severity"] == ("warning" if hidepid else "info")
    assert ("gid=" if hidepid else "CAP_SYS_PTRACE") in blind["fix"]


def test_a_scontrol_that_hangs_delays_no_sample(tmp_path):
    node = Node()
    node.run("python a.py", {0: busy(9000)}, env={"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "1"})
    started, release = tmp_path / "started", tmp_path / "release"
    scontrol = script(
        tmp_path / "scontrol", f"touch {started}\nwhile [ ! -e {release} ]; do sleep 0.2; done\nrm {started}"
    )
    with stub(frame_of(node)) as gpus, agent_on(gpus, tmp_path, f'[slurm]\nscontrol = "{scontrol}"') as agent:
        try:
            wait_for(started.exists)
            [alert] = wait_for(lambda: agent.alerts("unassigned_gpu"))
            assert started.exists()
            assert alert["job"]["id"] == f"slurm-7@{alert['users'][0]}"
        finally:
            release.touch()
