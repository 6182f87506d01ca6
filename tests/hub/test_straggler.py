"""A job on two nodes of a real Slurm, with real agents on the stand-in, a real hub and Slack."""

import contextlib
import re
import shlex
import tempfile
from datetime import datetime
from pathlib import Path

from tests.nvml_stub.node import StubNode
from tests.placement.slurm_rig import SlurmRig
from tests.support.daemons import HURRIED, Daemon
from tests.support.distributed import frame, header
from tests.support.receivers import MockWebhook
from tests.support.system import wait_for

ENV = HURRIED | {"GPUWATCH_INGEST_TOKEN": "the-ingest-token-of-this-test", "GPUWATCH_STRAGGLER_AFTER": "4"}
PUSH_INTERVALS = "1", "1.3"  # they drift past each other, so the pushes come in every phase


def gpus_with(number, pids=(), utilizations=()):
    """A node's four GPUs, with these real processes on the first ones."""
    gpus = frame(2 * number, ["idles"] * 4)["gpus"]
    for gpu, pid, utilization in zip(gpus, pids, utilizations, strict=False):
        gpu |= {"utilization": utilization, "memory_utilization": 30}
        gpu["allocations"][0] |= {"pid": pid, "sm_utilization": utilization}
    for gpu in gpus[len(pids) :]:
        gpu |= {"allocations": [], "memory_used": 0, "memory_free": gpu["memory_total"]}
    return {"gpus": gpus}


def test_a_job_on_two_nodes_gets_one_alert_and_its_held_hours_agree_with_slurm(tmp_path):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # munged's socket path must be short
        # Agents see every step daemon on the machine, so the job needs an id that no other test's Slurm uses.
        slurm = stack.enter_context(SlurmRig(folder, constrain_devices=False, more_conf="FirstJobId=7100\n", nodes=2))
        scontrol = tmp_path / "scontrol"
        scontrol.write_text(f'#!/bin/sh\nSLURM_CONF={folder}/slurm.conf exec {shlex.join(slurm.inside)} scontrol "$@"')
        scontrol.chmod(0o755)
        slack = stack.enter_context(MockWebhook())
        hub = stack.enter_context(Daemon("hub", tmp_path / "hub", env=ENV | {"GPUWATCH_SLACK_WEBHOOK": slack.url}))
        stubs = [stack.enter_context(StubNode(header(n), [gpus_with(n)])) for n in range(2)]
        for name, stub, interval in zip(slurm.nodes, stubs, PUSH_INTERVALS, strict=True):
            config = f'[slurm]\nscontrol = "{scontrol}"\nnode = "{name}"'
            env = stub.env | ENV | {"GPUWATCH_AGENT_PUSH_INTERVAL": interval}
            stack.enter_context(
                Daemon("agent", tmp_path / name, "--hub", hub.url, "--node", name, env=env, config=config)
            )
        wait_for(lambda: len(hub.json("/api/v1/nodes")["nodes"]) == 2)

        task = "srun sh -c 'echo $$ > $SLURMD_NODENAME.$SLURM_LOCALID; until [ -e stop ]; do sleep 0.2; done'"
        job = slurm.run("sbatch", "--parsable", "-N2", "--ntasks-per-node=2", "--gres=gpu:2", "--wrap", task).strip()

        def pid_of(name, local_rank):
            path = folder / f"{name}.{local_rank}"
            return int(wait_for(lambda: path.exists() and path.read_text(), what="a rank to start"))

        pids = [[pid_of(name, 0), pid_of(name, 1)] for name in slurm.nodes]
        for number, utilizations in enumerate([(100, 100), (100, 35)]):
            stubs[number].show(gpus_with(number, pids[number], utilizations))
        slack.wait_for(1)
        (folder / "stop").touch()
        wait_for(lambda: not slurm.run("squeue", "-h"), what="the job to end")
        for number, stub in enumerate(stubs):
            stub.show(gpus_with(number))
        wait_for(lambda: not hub.alerts("straggler") and not hub.json("/api/v1/jobs", id=job)["jobs"])

        (alert,) = [one for one in hub.json("/api/v1/alerts", state="all")["alerts"] if one["kind"] == "straggler"]
        assert (alert["kind"], alert["source"], alert["job"]["id"]) == ("straggler", "hub", job)
        assert (alert["node"], alert["gpus"], alert["pids"]) == (slurm.nodes[1], [1], [pids[1][1]])
        assert alert["nodes"] == sorted(slurm.nodes) and "The program is likely at fault" in slack.messages[0].text

        described = slurm.run("scontrol", "show", "job", job)
        start, end = (
            datetime.fromisoformat(re.search(rf"\b{key}Time=(\S+)", described)[1]) for key in ("Start", "End")
        )
        ended_at = max(node["last_seen"] for node in hub.json("/api/v1/nodes")["nodes"])
        wait_for(lambda: min(n["last_seen"] for n in hub.json("/api/v1/nodes")["nodes"]) > ended_at + 2)
        report = hub.json("/api/v1/usage/job", id=job)
        assert len(report["gpus"]) == 4
        # Slurm counts whole seconds, and an agent looks for its step daemons once a second.
        error = report["usage"]["held_hours"] * 3600 / 4 - (end - start).total_seconds()
        assert abs(error) <= 3
