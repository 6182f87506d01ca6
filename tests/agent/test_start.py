"""Starting on a machine that is not as it should be, reloading, and restarting."""

import os
import signal
import socket
import stat
import sys

import pytest

from gpuwatch.config.load import load_settings
from gpuwatch.daemon.address import fit_to_listener
from gpuwatch.errors import UserError
from tests.support.daemons import HURRIED, Daemon
from tests.support.system import run_gpuwatch, wait_for


def refusal(*arguments):
    done = run_gpuwatch("agent", "--listen", "127.0.0.1:0", *arguments)
    assert done.returncode == 2
    (line,) = done.stderr.splitlines()
    return line


def test_a_taken_port_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "the port is taken" in refusal("--listen", f"127.0.0.1:{taken.getsockname()[1]}")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--data-dir", "/proc/absent/data"], "cannot write to the data folder /proc/absent/data"),
        (["--interval", "often"], "'often' is not a duration"),
        (["--hub", "hub:9481"], "hub must be a URL"),
    ],
)
def test_a_bad_start_is_one_line(arguments, cause):
    assert cause in refusal(*arguments)


@pytest.mark.parametrize("key", ["token", "read_token", "allow_anonymous"])
def test_facing_the_network_needs_a_token_that_guards_reading_or_an_opt_in(key):
    with socket.socket() as never_listening:
        never_listening.bind(("0.0.0.0", 0))
        with pytest.raises(UserError, match="GPUWATCH_READ_TOKEN"):
            fit_to_listener(load_settings(flags={"server.ingest_token": "other"}), never_listening)
        fitted = fit_to_listener(load_settings(flags={f"server.{key}": "true"}), never_listening)
    assert socket.gethostname() in fitted.server.external_url


def test_the_name_that_it_advertises_to_prometheus_is_one_of_its_own():
    with socket.socket() as never_listening:
        never_listening.bind(("127.0.0.1", 0))
        fitted = fit_to_listener(load_settings(flags={"agent.advertise": "gpus.example.org:9480"}), never_listening)
    assert "gpus.example.org" in fitted.server.allowed_hosts


def test_a_reload_asked_for_during_the_start_waits_until_it_serves(tmp_path):
    script = f"""
import os, gpuwatch.cli.main, gpuwatch.server.listener as listener
bind = listener.bind
listener.bind = lambda address: os.kill(os.getpid(), {signal.SIGHUP:d}) or bind(address)
gpuwatch.cli.main.main()
"""
    with Daemon("hub", tmp_path, command=[sys.executable, "-c", script]) as hub:
        wait_for(lambda: "reloaded the settings" in hub.log)


def test_systemd_is_told_once_it_serves_and_commands_need_not_know_the_token_in_its_environment(tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{tmp_path.name}-{os.getpid()}")
        systemd.settimeout(60)
        env = {"NOTIFY_SOCKET": f"@{tmp_path.name}-{os.getpid()}", "GPUWATCH_TOKEN": "only-in-hub.env"}
        with Daemon("hub", tmp_path, env=env) as hub:
            assert systemd.recv(100) == b"READY=1"
            done = run_gpuwatch("silence", "add", "--kind", "throttled", "--reason", "the CLI finds it")
            assert done.returncode == 0, done.stderr
            note = hub.data_dir / "daemon.json"
            assert stat.S_IMODE(note.stat().st_mode) == 0o600 and "only-in-hub.env" not in note.read_text()


def test_the_data_folder_is_private_and_has_one_daemon(tmp_path):
    with Daemon("agent", tmp_path) as agent:
        assert f"in use by another gpuwatch (pid {agent.process.pid})" in refusal("--data-dir", agent.data_dir)
        assert stat.S_IMODE((agent.data_dir / "token").stat().st_mode) == 0o600
        done = run_gpuwatch("silence", "add", "--kind", "throttled", "--for", "1h", "--reason", "the CLI finds it")
        assert done.returncode == 0, done.stderr
        assert len(agent.json("/api/v1/silences")["silences"]) == 1


@pytest.mark.parametrize(("error", "reason"), [(9, "no_driver"), (18, "version_mismatch"), (0, "no_gpus")])
def test_without_gpus_it_stays_up_says_why_and_picks_them_up_later(tmp_path, darknet, error, reason):
    darknet.show({"gpus": []}, init_error=error)
    with Daemon("agent", tmp_path, env=darknet.env | HURRIED) as agent:
        wait_for(lambda: agent.metric("gpuwatch_driver_problem", reason=reason))
        (node,) = agent.json("/api/v1/nodes")["nodes"]
        readiness = agent.request("GET", "/readyz")
        assert (readiness.status, readiness.data.decode().strip(), node["gpus"]) == (503, node["problem"], [])
        assert agent.json("/api/v1/session")["not_ready"] == node["problem"]
        assert (agent.request("GET", "/healthz").status, agent.metric("gpuwatch_driver_up")) == (200, [0])

        darknet.show(darknet.frames[0])
        agent.wait_ready()
        # The cached body of /metrics is replaced a moment after the sample that makes the agent ready.
        assert len(wait_for(lambda: agent.metric("gpuwatch_gpu_memory_used_bytes"))) == 8


def test_sighup_applies_a_good_file_and_keeps_the_old_settings_on_a_bad_one(tmp_path, darknet):
    with Daemon("agent", tmp_path, env=darknet.env | HURRIED) as agent:
        (alert,) = wait_for(agent.alerts)
        agent.reload('[metrics]\ndcgm = true\n[agent]\nnode = "renamed"')
        wait_for(lambda: agent.metric("DCGM_FI_DEV_GPU_TEMP"))
        assert "agent.node changes only at a restart" in agent.log

        agent.reload("[metrics]\ndcmg = false")
        wait_for(lambda: agent.metric("gpuwatch_config_reload_ok") == [0])
        assert agent.metric("DCGM_FI_DEV_GPU_TEMP")
        assert "did you mean metrics.dcgm" in agent.json("/api/v1/session")["notices"][0]
        assert [each["id"] for each in agent.alerts()] == [alert["id"]]


def test_a_restart_keeps_the_alert_and_sends_nothing_twice(tmp_path, darknet, slack):
    with Daemon("agent", tmp_path, env=darknet.env | HURRIED | {"GPUWATCH_SLACK_WEBHOOK": slack.url}) as agent:
        slack.wait_for(1)
        (before,) = agent.alerts()
        assert agent.stop() == 0
        agent.start()
        wait_for(lambda: agent.alerts()[0]["observed_at"] > before["observed_at"] + 4)
        assert [(each["id"], each["revision"]) for each in agent.alerts()] == [(before["id"], 1)]
        darknet.show(darknet.frames[-1])
        assert "esolved" in slack.wait_for(2)[1].text
    assert "leaving behind" not in agent.log


def test_a_policy_that_names_what_is_not_there_is_reported_at_start(tmp_path, darknet):
    config = '[[policy.reserved]]\ngpus = [12]\nusers = ["no-such-user"]'
    with Daemon("agent", tmp_path, env=darknet.env, config=config) as agent:
        wait_for(lambda: "no-such-user" in agent.log and "GPU 12" in agent.log)
