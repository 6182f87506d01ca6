"""The real agent and hub, while real processes die, under real Slurm and without."""

import contextlib
import gzip
import subprocess
from pathlib import Path

from gpuwatch.text import GIB
from tests.nvml_stub.node import StubNode
from tests.placement.slurm_rig import SlurmRig
from tests.postmortem.jobs import OOM, SECRET, Program
from tests.support.daemons import HURRIED, Daemon
from tests.support.system import run_gpuwatch, wait_for

HEADER = {"driver_version": "570.172.08", "cuda_version": "12.8"}
ENDINGS = ("oom", "exception", "kill", "clean")
INGEST = {"GPUWATCH_INGEST_TOKEN": "an-ingest-token-for-this-test"}


def frame(programs):
    """Each program has a nearly empty GPU to itself."""
    gpus = [
        {"uuid": f"GPU-{n:036}", "memory_total": 80 * GIB, "memory_used": GIB, "memory_free": 79 * GIB}
        for n in range(10)
    ]
    for gpu, program in zip(gpus, programs, strict=False):
        gpu["allocations"] = [{"pid": program.pid, "memory_used": GIB}]
    return {"gpus": gpus}


def followed(agent, programs):
    """The agent holds a pidfd for each process that it follows."""
    pids = []
    for file in Path(f"/proc/{agent.process.pid}/fdinfo").iterdir():
        with contextlib.suppress(OSError):
            pids += [line.split()[1] for line in file.read_text().splitlines() if line.startswith("Pid:")]
    return all(str(program.pid) in pids for program in programs)


def postmortems(daemon, token):
    answer = daemon.request("GET", "/api/v1/postmortems", token).json()
    return {each["victim"]["name"]: each for each in answer["postmortems"]}


def test_each_way_of_ending_gets_its_cause_and_only_admins_see_the_log(tmp_path):
    plain = {ending: Program(tmp_path, ending, ending) for ending in ENDINGS}
    piped = Program(tmp_path, "piped", "oom")
    batch = {ending: Program(tmp_path, f"batch_{ending}", ending) for ending in ENDINGS}
    programs = [*batch.values(), *plain.values(), piped]
    (tmp_path / "clean.log").write_text(f"{OOM}\n")  # from an earlier run
    with contextlib.ExitStack() as stack:
        slurm = stack.enter_context(SlurmRig(tmp_path / "slurm", constrain_devices=False))
        ids = {
            ending: slurm.run("sbatch", "--parsable", "--gres=gpu:1", "--wrap", program.command).strip()
            for ending, program in batch.items()
        }
        scripts = [f"exec >>{ending}.log 2>&1; {program.command}; true" for ending, program in plain.items()]
        for script in [*scripts, f"{piped.command} 2>&1 | cat >piped.log"]:
            shell = stack.enter_context(subprocess.Popen(["bash", "-c", script], cwd=tmp_path))
            stack.callback(shell.kill)
        node = stack.enter_context(StubNode(HEADER, [frame([])]))
        hub = stack.enter_context(Daemon("hub", tmp_path / "hub", env=INGEST))
        agent = stack.enter_context(
            Daemon("agent", tmp_path / "agent", "--hub", hub.url, env=node.env | HURRIED | INGEST)
        )
        wait_for(lambda: all(program.pid for program in programs))
        node.show(frame(programs))
        wait_for(lambda: followed(agent, programs))
        wait_for(lambda: hub.request("GET", f"/api/v1/usage/job?id={ids['exception']}").status == 200)
        # The GPU context goes first, and the traceback follows.
        node.show(frame([]))
        wait_for(lambda: not agent.json("/api/v1/jobs")["jobs"])
        for program in programs:
            program.end()

        wait_for(lambda: len(postmortems(hub, hub.token)) >= 6)
        found = postmortems(hub, hub.token)
        causes = {name: (each["confirmed"], [f["kind"] for f in each["findings"][:1]]) for name, each in found.items()}
        expected = {"oom": (True, ["oom_capacity"]), "exception": (True, ["program_error"]), "kill": (False, [])}
        assert causes == {f"{prefix}{name}.py": cause for prefix in ("", "batch_") for name, cause in expected.items()}
        assert found["batch_oom.py"]["victim"]["job"]["id"] == ids["oom"]
        assert "memory" not in found["kill.py"]["summary"]
        assert found == postmortems(agent, agent.token)

        arguments = "report", "--job", ids["exception"], "--url", hub.url
        told = run_gpuwatch(*arguments, env=hub.env | {"GPUWATCH_TOKEN": hub.token}).stdout
        assert ("shard-17" in told, SECRET in told, told.count("Post-mortem (confirmed)")) == (True, False, 1)
        one = f"/api/v1/postmortems/{found['batch_exception.py']['id']}"
        paths = ["/api/v1/postmortems", one, f"/api/v1/usage/job?id={ids['exception']}", "/api/v1/alerts", "/metrics"]
        for daemon in (agent, hub):
            answers = [daemon.request("GET", path) for path in paths]
            assert [answer.status for answer in answers] == [200] * len(paths)
            recording = gzip.decompress(daemon.request("GET", f"{one}/recording").data)
            assert b"program_error" in recording
            assert b"shard-17" not in b"".join([*(answer.data for answer in answers), recording, daemon.log.encode()])
