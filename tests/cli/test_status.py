import json
import os
import pty
import re
import subprocess

import msgspec
import pytest
from msgspec.structs import replace

from gpuwatch.cli.status.render import render
from gpuwatch.cli.status.view import Status
from gpuwatch.cli.top.sources import Query, open_source
from gpuwatch.collect import recordings
from gpuwatch.config.settings import Settings
from gpuwatch.errors import UserError
from gpuwatch.model.overview import Overview, add_up
from gpuwatch.model.schedulers import Pod, PodContainer, SchedulerFacts, SlurmJob
from gpuwatch.pipeline.node import Pipeline
from tests.nvml_stub.node import StubNode, read_recording
from tests.support.app import local_app
from tests.support.daemons import HURRIED, Daemon
from tests.support.system import GPUWATCH, RECORDINGS, free_port, run_gpuwatch, wait_for

DARKNET = RECORDINGS / "placement/darknet.jsonl.gz"


@pytest.fixture
def node(monkeypatch):
    """darknet's stray, with GPUs 4 and 5 emptied, and an escape sequence for a program's name."""
    monkeypatch.setenv("GPUWATCH_LISTEN", f"127.0.0.1:{free_port()}")
    header, (frame, *_) = read_recording(DARKNET)
    for gpu in frame["gpus"][4:6]:
        gpu |= {"allocations": [], "memory_used": 0, "memory_free": gpu["memory_total"], "utilization": 0}
    frame["processes"][1]["command"] = ["\x1b[2Jwipe训"]
    with StubNode(header, [frame]) as node:
        yield node


def in_a_terminal(*arguments, env, until=None):
    ours, theirs = pty.openpty()
    output = b""
    with subprocess.Popen([*GPUWATCH, *arguments], env=env | {"TERM": "xterm"}, stdout=theirs) as process:
        os.close(theirs)
        try:
            while not (until and until(output)):
                output += os.read(ours, 65536)
        except OSError:
            pass
        process.terminate()
    os.close(ours)
    return output.decode()


def test_with_no_agent_it_checks_by_itself_and_shows_the_stray_and_the_free_gpus(node):
    done = run_gpuwatch("status", env=node.env | {"PYTHONIOENCODING": "latin-1"})
    assert done.returncode == 0, done.stderr
    for fact in ("No agent is running", "darknet", "410 MiB", "CUDA_VISIBLE_DEVICES=6,7", "GPU 4,5", "\\x1b[2Jwipe"):
        assert fact in done.stdout
    assert "darknet 410 MiB (misplaced) (yours)" in done.stdout
    assert "(yours)" not in run_gpuwatch("status", env=node.env | {"SUDO_USER": "someone-else"}).stdout
    assert "\x1b" not in done.stdout
    assert "wipe\\u8bad" in done.stdout


def test_it_names_the_job_behind_a_reserved_gpu(tmp_path):
    snapshot = next(iter(recordings.read_recording(DARKNET)[1]))
    gpus = [replace(gpu, allocations=(), memory_used=0, utilization=0) for gpu in snapshot.gpus]
    container = PodContainer(name="main", device_ids=(gpus[1].uuid,))
    facts = SchedulerFacts(
        slurm_jobs=(SlurmJob(id="382110", user="user2", gres="gpu:1(IDX:0)"),),
        pods=(Pod(uid="a", namespace="research", name="llama-0", running=True, containers=(container,)),),
    )
    with local_app(tmp_path) as local:
        local.feed([replace(snapshot, gpus=tuple(gpus), processes=(), schedulers=facts)])
        overview = msgspec.json.decode(local.client.get("/api/v1/overview").data, type=Overview)
    shown = {"totals": overview.totals, "nodes": overview.nodes}
    text = render(Status(source="agent", mode="live", now=0, notices=[], alerts=[], free=[], **shown))
    assert re.search(r"^ +0 .*reserved \(held for slurm job 382110\)", text, re.MULTILINE), text
    assert re.search(r"^ +1 .*reserved \(held for pod research/llama-0\)", text, re.MULTILINE), text


def test_with_no_driver_it_says_so(node):
    node.show({"gpus": []}, init_error=9)
    output = run_gpuwatch("status", env=node.env).stdout
    assert "kernel module is not loaded" in output and "No problems" not in output


def test_it_finds_the_running_agent_and_answers_where_gpus_are_free(node, tmp_path):
    with Daemon("agent", tmp_path, "--node", "node-01", env=node.env | HURRIED) as agent:
        (alert,) = wait_for(agent.alerts)
        status = json.loads(run_gpuwatch("status", "--json").stdout)
        assert (status["source"], [each["id"] for each in status["alerts"]]) == ("agent", [alert["id"]])
        assert "node-01 GPU 4,5" in run_gpuwatch("status", "--gpus", 2, "--memory", "30G").stdout
        assert (
            run_gpuwatch("status", "--gpus", 2, "--memory", "40G").stdout
            == "No node has 2 free GPUs with 40 GiB each.\n"
        )

        assert run_gpuwatch("status", "--user", "user9").stdout == "user9 has nothing on any GPU.\n"

        assert "\x1b[31m" in in_a_terminal("status", env=os.environ.copy())
        assert "\x1b" not in in_a_terminal("status", env=os.environ | {"NO_COLOR": "1"})
        watched = in_a_terminal(
            "status", "--watch", env=os.environ.copy(), until=lambda seen: seen.count(b"\x1b[J") > 1
        )
        assert watched.count("Stray context") == 2


def test_a_token_file_from_before_tokens_were_configured_does_not_shut_a_reader_out(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/token").write_text("outdated\n")
    with Daemon("hub", tmp_path, env={"GPUWATCH_TOKEN": "writer", "GPUWATCH_READ_TOKEN": "reader"}) as hub:
        done = run_gpuwatch("status", "--url", hub.url, env=os.environ | {"GPUWATCH_READ_TOKEN": "reader"})
    assert (done.stdout, done.stderr) == ("No node has reported yet.\n", "")


def test_a_data_folder_picks_the_daemon_and_is_an_error_once_that_has_stopped(node, tmp_path):
    with Daemon("hub", tmp_path) as hub:
        chosen = ("--data-dir", hub.data_dir)
        assert run_gpuwatch("status", *chosen, env=node.env).stdout == "No node has reported yet.\n"
        assert "node-09" in run_gpuwatch("check", *chosen, "--node", "node-09", env=node.env).stdout
        assert open_source(None, str(hub.data_dir), None).fetch(Query()).nodes == []
    for command in ("status", "check"):
        done = run_gpuwatch(command, *chosen, env=node.env)
        assert done.returncode == 2
        assert "no running agent or hub is found in" in done.stdout + done.stderr
    with pytest.raises(UserError, match="no running agent or hub is found in"):
        open_source(None, str(hub.data_dir), None)


def test_processes_that_look_alike_on_a_gpu_are_counted_and_not_repeated():
    header, (frame, *_) = read_recording(RECORDINGS / "placement/ddp-subset.jsonl.gz")
    with StubNode(header, [frame]) as node:
        output = run_gpuwatch("status", env=node.env | {"GPUWATCH_LISTEN": f"127.0.0.1:{free_port()}"}).stdout
    assert re.findall(r"410 MiB \(misplaced\) \(yours\)( x 3)?", output) == [" x 3"], output


def test_a_url_where_nothing_answers_is_an_error_and_not_a_check_of_this_machine(node):
    done = run_gpuwatch("status", "--url", f"127.0.0.1:{free_port()}", env=node.env)
    assert (done.returncode, done.stdout) == (2, "")
    assert "no agent or hub answers" in done.stderr


def test_one_jobs_alerts_on_several_gpus_are_one_problem_and_a_symptom_is_none():
    *_, step = map(Pipeline("node-01", Settings()).step, list(recordings.read_recording(DARKNET)[1])[:20])
    (alert,) = msgspec.to_builtins(step.firing)
    alerts = [alert, alert | {"gpus": [1]}, alert | {"gpus": [2]}, alert | {"node": "node-02"}]
    alerts.append(alert | {"id": "symptom", "kind": "idle_holder", "inhibited_by": alert["id"]})
    status = Status(source="hub", mode="live", now=0, notices=[], alerts=alerts, totals=add_up([]), nodes=[], free=[])
    assert render(status).count("Stray context") == 2
    assert render(status).count("likewise on 2 more GPUs") == 1
    assert "Idle process" not in render(status)
