"""Notifications, silences and their commands, on the real agent with real pynvml."""

import json
from contextlib import contextmanager

import pytest

from tests.support.alertmanager import Alertmanager
from tests.support.crashes import QUICK, crash_repeatedly, darknet_node
from tests.support.daemons import Daemon
from tests.support.receivers import HANG, OK, Reply
from tests.support.system import free_port, run_gpuwatch, wait_for


@contextmanager
def agent_with_a_stray(folder, config=""):
    with darknet_node() as (node, stray_on):
        arguments = ["--interval", "0.2", "--node", "node1"]
        with Daemon("agent", folder, *arguments, env=node.env, config=QUICK + config) as agent:
            yield agent, stray_on


def test_slack_answers_429_then_500_then_hangs_and_still_gets_the_message_once(tmp_path, slack):
    slack.script(Reply(429, "rate_limited", {"Retry-After": "2"}), Reply(500), HANG)
    with agent_with_a_stray(tmp_path, f'slack.webhook = "{slack.url}"\nnotify.timeout = "0.3s"') as (agent, stray_on):
        (message,) = slack.wait_for(1)
        (alert,) = agent.alerts("stray_context")
        assert [request.status for request in slack.requests] == [429, 500, None, 200]
        assert slack.requests[1].tick - slack.requests[0].tick >= 2
        for words in ("darknet", "GPU 0", "410 MiB", "`CUDA_VISIBLE_DEVICES=6,7`", "`-gpus 0,1`", "At risk"):
            assert words in message.text
        assert f":{agent.port}/alerts/{alert['id']}|" in message.text
        wait_for(lambda: agent.metric("gpuwatch_notifications_failed_total", destination="slack") == [3])
        stray_on()
        assert "Resolved" in slack.wait_for(2)[1].text


def test_slacks_404_shows_in_the_api_and_metrics_until_a_reload_mends_it(tmp_path, slack):
    slack.default, config = Reply(404, "no_service"), f'slack.webhook = "{slack.url}"'
    with agent_with_a_stray(tmp_path, config) as (agent, _):
        wait_for(lambda: agent.metric("gpuwatch_notifications_refused", destination="slack") == [1])
        detail = agent.json(f"/api/v1/alerts/{agent.alerts('stray_context')[0]['id']}")
        assert detail["deliveries"][0]["detail"] == "Slack answered 404 (no_service)."
        log = run_gpuwatch("notify", "log", "--data-dir", agent.data_dir).stdout
        assert "not delivered to slack: Slack answered 404 (no_service)" in log and "  darknet" in log
        assert len(slack.requests) == 1
        slack.default = OK
        agent.reload(QUICK + config)
        slack.wait_for(1)
        wait_for(lambda: agent.metric("gpuwatch_notifications_refused", destination="slack") == [0])
        assert "s3cret" not in agent.log + log + str(agent.json("/api/v1/notifications"))


def test_a_real_alertmanager_receives_and_resolves_while_slack_hangs(tmp_path, slack, hook):
    slack.default = HANG
    with Alertmanager(tmp_path, forward_to=hook.url) as alertmanager:
        config = f'slack.webhook = "{slack.url}"\nalertmanager.url = "{alertmanager.url}"\nnotify.timeout = "5m"'
        with agent_with_a_stray(tmp_path, config) as (agent, stray_on):
            wait_for(lambda: slack.requests)
            (received,) = hook.wait_for(1)[0].json["alerts"]
            assert (received["status"], received["labels"]["alertname"]) == ("firing", "stray_context")
            stray_on()
            wait_for(lambda: hook.messages[-1].json["status"] == "resolved")
            assert not alertmanager.active()
            assert agent.stop() == 0


def test_the_silence_command_holds_messages_back_until_it_is_ended(tmp_path, slack):
    with agent_with_a_stray(tmp_path) as (agent, _):

        def silence(*arguments):
            result = run_gpuwatch("silence", *arguments, "--data-dir", agent.data_dir)
            assert result.returncode == 0, result.stderr
            return result.stdout

        (alert,) = wait_for(lambda: agent.alerts("stray_context"))
        added = silence("add", "--node", "node1", "--gpu", "0", "--for", "90m", "--reason", "Known\x1b[2J")
        assert "node=node1 gpu=0" in added and "covers 1 firing alert" in added
        agent.reload(f'{QUICK}slack.webhook = "{slack.url}"')
        wait_for(lambda: agent.json(f"/api/v1/alerts/{alert['id']}")["deliveries"][0]["status"] == "silenced")
        table = silence("list")
        assert "Known" in table and "\x1b" not in table
        assert not slack.requests
        silence("end", json.loads(silence("list", "--json"))["silences"][0]["id"])
        assert alert["id"] in slack.wait_for(1)[0].text


def test_kill_9_loses_no_alert_or_silence_and_keeps_ids(tmp_path):
    done, faults = crash_repeatedly(tmp_path, kills=5)
    assert not faults
    assert done["alerts"] and done["silences"] and done["messages repeated"] <= 5


def test_the_test_command_needs_no_daemon_and_says_how_each_receiver_did(slack, hook, monkeypatch):
    hook.default = Reply(401, "")
    monkeypatch.setenv("GPUWATCH_SLACK_WEBHOOK", slack.url)
    monkeypatch.setenv("GPUWATCH_WEBHOOK_URL", hook.url)
    result = run_gpuwatch("notify", "test")
    assert (result.returncode, result.stdout) == (1, "slack: sent\nwebhook: The webhook answered 401\n")
    assert "Test message" in slack.messages[0].text and hook.requests[0].json["event"] == "test"
    assert run_gpuwatch("notify", "test", "slack").returncode == 0


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["notify", "test"], "no receiver is set up"),
        (["silence", "add", "--reason", "x"], "say what to silence"),
        (["silence", "add", "--reason", "x", "--user", "user1", "--node", ""], "--node is empty"),
        (["silence", "add", "--reason", "x", "--node", "a", "--for", "ever"], "not a duration"),
        (["silence", "list"], "no agent or hub answers"),
    ],
)
def test_bad_usage_is_one_line_and_exit_2(arguments, complaint, monkeypatch):
    monkeypatch.setenv("GPUWATCH_URL", f"http://127.0.0.1:{free_port()}")
    result = run_gpuwatch(*arguments)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1) and complaint in result.stderr
