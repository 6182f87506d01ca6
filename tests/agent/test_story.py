"""darknet, started with -gpus 6,7, also takes 410 MiB on a nearly full GPU 0. The product is at its defaults."""

import os
import subprocess
import sys
import threading

import pytest

from tests.nvml_stub.node import StubNode, read_recording
from tests.support.daemons import Daemon
from tests.support.system import RECORDINGS, ROOT, need_program, wait_for


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.timeout(600)
def test_the_wheel_tells_the_story_once_and_a_git_url_installs_the_same(tmp_path, slack):
    run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    pip, gpuwatch = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/gpuwatch"
    run(pip, "install", *tmp_path.glob("*.whl"))

    header, frames = read_recording(RECORDINGS / "placement/darknet.jsonl.gz")
    with (
        StubNode(header, frames, users=os.geteuid() == 0) as node,
        Daemon("agent", tmp_path, "--slack-webhook", slack.url, env=node.env, command=[gpuwatch]) as agent,
    ):
        culprit, victim, paused = node.pids[420222], node.pids[420175], threading.Event()
        player = threading.Thread(target=node.play, args=(frames[:90], paused))
        player.start()
        try:
            (message,) = slack.wait_for(1, timeout=120)
        finally:
            paused.set()
            player.join()
        (alert,) = agent.alerts()
        assert (alert["kind"], alert["gpus"], alert["pids"]) == ("stray_context", [0], [culprit])
        assert [bystander["pids"] for bystander in alert["at_risk"]] == [[victim]]
        owners = [*alert["users"], alert["at_risk"][0]["user"]]
        for fact in (
            "darknet",
            culprit,
            *owners,
            "GPU 0",
            "410 MiB",
            "train.py",
            "CUDA_VISIBLE_DEVICES=6,7",
            "-gpus 0,1",
        ):
            assert str(fact) in message.text
        assert f"{agent.url}/alerts/{alert['id']}" in message.text
        assert sum(agent.metric("gpuwatch_alerts")) == sum(agent.metric("gpuwatch_alerts", kind="stray_context")) == 1
        assert agent.metric("gpuwatch_process_gpu_memory_bytes", gpu="0", pid=str(culprit)) == [410 << 20]
        run(need_program("promtool"), "check", "metrics", input=agent.request("GET", "/metrics").data.decode())
        assert_serves_the_dashboard(agent)

        node.show(frames[-1])
        wait_for(lambda: not agent.alerts(), timeout=120)
        assert "esolved" in slack.wait_for(2, timeout=120)[1].text
        assert agent.stop() == 0
    assert len(slack.requests) == 2
    assert "--slack-webhook with ps" in agent.log.splitlines()[0]
    assert slack.url not in agent.log

    if (ROOT / ".git").exists():
        run(pip, "install", "--force-reinstall", "--no-deps", f"git+{ROOT.as_uri()}")
        with Daemon("agent", tmp_path / "from-git", command=[gpuwatch]) as agent:
            assert_serves_the_dashboard(agent)


def assert_serves_the_dashboard(agent):
    assert b'<base href="/"' in agent.request("GET", "/").data
    for path in (ROOT / "web/vendor").glob("*.js"):
        assert agent.request("GET", f"/static/vendor/{path.name}").data == path.read_bytes()
