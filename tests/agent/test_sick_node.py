"""The real agent, while its GPUs, disk or clock misbehave."""

import copy
import subprocess
from pathlib import Path

import pytest

from tests.support.daemons import HURRIED, Daemon
from tests.support.system import GPUWATCH, need_program, need_root, wait_for


def children_of(daemon):
    tasks = Path(f"/proc/{daemon.process.pid}/task").glob("*/children")
    return [pid for task in tasks for pid in task.read_text().split()]


def last_sample(agent):
    return agent.json("/api/v1/nodes")["nodes"][0]["last_seen"]


@pytest.mark.parametrize("fault", ["lost", "hang", "crash"])
def test_one_bad_gpu_is_named_while_the_others_go_on_and_comes_back_by_itself(tmp_path, darknet, fault):
    healthy, sick = darknet.frames[-1], copy.deepcopy(darknet.frames[-1])
    sick["gpus"][3]["stub_fault"] = fault
    sick["gpus"][7]["temperature_celsius"] = 77
    darknet.show(healthy)
    with Daemon("agent", tmp_path, "--interval", "1", env=darknet.env) as agent:
        agent.wait_ready()
        darknet.show(sick)
        wait_for(lambda: agent.metric("gpuwatch_gpu_temperature_celsius", gpu="7") == [77])
        (alert,) = wait_for(agent.alerts)
        assert (alert["kind"], alert["gpu_uuids"]) == ("hardware_fault", [sick["gpus"][3]["uuid"]])
        # /metrics is rendered a moment after the sample's alerts are published.
        wait_for(lambda: agent.metric("gpuwatch_gpu_up") == [1, 1, 1, 0, 1, 1, 1, 1])
        assert agent.metric("gpuwatch_gpu_memory_used_bytes", gpu="3") == []
        assert len(children_of(agent)) <= 2

        darknet.show(healthy)
        wait_for(lambda: agent.metric("gpuwatch_gpu_memory_used_bytes", gpu="3"), timeout=90)
        wait_for(lambda: len(children_of(agent)) == 1)


def test_sigterm_ends_it_cleanly_in_the_middle_of_a_hung_call(tmp_path, darknet):
    with Daemon("agent", tmp_path, env=darknet.env | HURRIED | {"GPUWATCH_COLLECT_NVML_DEADLINE": "60s"}) as agent:
        agent.wait_ready()
        darknet.frames[0]["gpus"][0]["stub_fault"] = "hang"
        darknet.show(darknet.frames[0])
        wait_for(lambda: agent.json("/api/v1/session")["now"] > last_sample(agent) + 1.5)
        children = children_of(agent)
        assert agent.stop() == 0
    assert "leaving behind" not in agent.log
    assert children and not any(Path(f"/proc/{pid}/cwd").exists() for pid in children)


def test_on_a_full_disk_live_data_and_slack_go_on_and_history_resumes(tmp_path, darknet, slack):
    need_root()
    disk = tmp_path / "disk"
    disk.mkdir()
    # A small disk that only the agent has, and that goes when it does.
    mount = [need_program("unshare"), "--mount", "sh", "-c", f'mount -t tmpfs -o size=8m none {disk} && exec "$@"', "-"]
    env = darknet.env | HURRIED | {"GPUWATCH_SLACK_WEBHOOK": slack.url, "GPUWATCH_DATA_DIR": str(disk / "data")}
    darknet.show(darknet.frames[-1])
    with Daemon("agent", tmp_path, "--node", "node-01", env=env, command=[*mount, *GPUWATCH]) as agent:
        agent.wait_ready()
        filler = Path(f"/proc/{agent.process.pid}/root{disk}/filler")
        subprocess.run(["dd", "if=/dev/zero", f"of={filler}", "bs=4k", "count=4096"], capture_output=True)
        wait_for(lambda: agent.metric("gpuwatch_storage_ok", database="history") == [0])
        darknet.show(darknet.frames[0])
        assert "darknet" in slack.wait_for(1)[0].text
        assert [alert["kind"] for alert in agent.alerts()] == ["stray_context"]
        held = agent.json("/api/v1/usage", by="node")["total"]["held_hours"]

        filler.unlink()
        wait_for(lambda: agent.metric("gpuwatch_storage_ok") == [1, 1, 1])
        wait_for(lambda: agent.json("/api/v1/usage", by="node")["total"]["held_hours"] > held)
    assert len(slack.requests) == 1
    assert "Traceback" not in agent.log


def test_sampling_goes_on_and_alerts_stay_when_the_clock_steps_an_hour_either_way(tmp_path, darknet, slack):
    library = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None) or pytest.skip("needs libfaketime")
    offset = tmp_path / "offset"
    offset.write_text("+0")
    clock = {
        "LD_PRELOAD": str(library),
        "FAKETIME_TIMESTAMP_FILE": str(offset),
        "FAKETIME_NO_CACHE": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        "FAKETIME_FORCE_MONOTONIC_FIX": "0",
        "NO_FAKE_STAT": "1",
    }
    with Daemon("agent", tmp_path, env=darknet.env | HURRIED | clock | {"GPUWATCH_SLACK_WEBHOOK": slack.url}) as agent:
        slack.wait_for(1)
        (alert,) = agent.alerts()
        for step, text in ((-3600, "-3600"), (7200, "+3600")):
            expected = last_sample(agent) + step
            (tmp_path / "next").write_text(text)
            (tmp_path / "next").replace(offset)
            wait_for(lambda expected=expected: 3 < last_sample(agent) - expected < 600)
            assert [(each["id"], each["revision"]) for each in agent.alerts()] == [(alert["id"], 1)]
        darknet.show(darknet.frames[-1])
        assert "esolved" in slack.wait_for(2)[1].text
