"""A job that stalls across two nodes, with real agents on the stand-in, a real hub and Slack."""

import contextlib
import os
import signal

from tests.nvml_stub.node import StubNode
from tests.support.daemons import HURRIED, Daemon
from tests.support.distributed import TORCHRUN, frame, header
from tests.support.receivers import MockWebhook
from tests.support.system import wait_for


def test_a_stopped_rank_on_another_node_is_one_alert_and_one_message(tmp_path):
    env = HURRIED | {"GPUWATCH_INGEST_TOKEN": "the-ingest-token-of-this-test", "GPUWATCH_HEALTH_STALL_AFTER": "3"}
    with contextlib.ExitStack() as stack:
        slack = stack.enter_context(MockWebhook())
        hub = stack.enter_context(Daemon("hub", tmp_path / "hub", env=env | {"GPUWATCH_SLACK_WEBHOOK": slack.url}))
        nodes = [stack.enter_context(StubNode(header(n), [frame(n, ["trains"] * 2, job=TORCHRUN)])) for n in range(2)]
        for n, node in enumerate(nodes):
            arguments = "--hub", hub.url, "--node", f"node-{n}"
            stack.enter_context(Daemon("agent", tmp_path / f"node-{n}", *arguments, env=node.env | env))

        def states():
            reports = [
                hub.json(f"/api/v1/nodes/{node['name']}")["report"] for node in hub.json("/api/v1/nodes")["nodes"]
            ]
            return [process.get("state") for report in reports if report for process in report["processes"]]

        pid = nodes[1].pids[103]
        os.kill(pid, signal.SIGSTOP)
        wait_for(lambda: len(states()) == 4 and "T" in states())
        nodes[0].show(frame(0, ["spins", "spins"]))
        nodes[1].show(frame(1, ["spins", "stopped"]))

        wait_for(lambda: len(hub.alerts("stalled_job")) == 4, what="the hub's alert and the three spinning GPUs'")
        (alert,) = [alert for alert in hub.alerts("stalled_job") if not alert["inhibited"]]
        assert (alert["source"], alert["node"], alert["nodes"]) == ("hub", "node-1", ["node-0", "node-1"])
        slack.wait_for(1)
        wait_for(lambda: hub.metric("gpuwatch_notifications_queued") == [0])
        assert len(slack.messages) == 1, [message.text for message in slack.messages]
        assert f"rank 3 (pid {pid}) on node-1, which is stopped" in slack.messages[0].text
