"""Real agents and a real hub, with a link between them that can be cut."""

import contextlib
import os
import socket
import threading

import pytest
import trustme

from gpuwatch.agent.hub_client import HubClient, HubError
from gpuwatch.config.daemon import AgentSettings
from gpuwatch.config.settings import Settings
from tests.nvml_stub.node import StubNode, read_recording
from tests.support.daemons import HURRIED, Daemon
from tests.support.receivers import MockWebhook
from tests.support.system import RECORDINGS, run_gpuwatch, wait_for

HEADER, FRAMES = read_recording(RECORDINGS / "placement/darknet.jsonl.gz")
STRAY, CLEAN = FRAMES[0], FRAMES[-1]
TOKEN = {"GPUWATCH_INGEST_TOKEN": "the-ingest-token-of-this-test"}


class Link:
    """Relays a loopback port. `broken` is None, "both" or "answers": then batches arrive and receipts do not."""

    def __init__(self, port):
        self.broken, self._port = None, port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while near := self._listener.accept()[0]:
                threading.Thread(target=self._connect, args=[near], daemon=True).start()

    def _connect(self, near):
        with contextlib.suppress(OSError), near, socket.create_connection(("127.0.0.1", self._port)) as far:
            threading.Thread(target=self._relay, args=[near, far, ["both"]], daemon=True).start()
            self._relay(far, near, ["both", "answers"])

    def _relay(self, source, sink, cut_by):
        with contextlib.suppress(OSError):
            while (data := source.recv(65536)) and self.broken not in cut_by:
                sink.sendall(data)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def strays(daemon):
    alerts = daemon.json("/api/v1/alerts", state="all", kind="stray_context")["alerts"]
    return {(alert["node"], alert["id"], alert["state"]) for alert in alerts}


def test_nothing_is_lost_or_counted_twice_when_either_side_or_the_link_dies(tmp_path):
    with contextlib.ExitStack() as stack:
        slack = stack.enter_context(MockWebhook())
        hub = stack.enter_context(
            Daemon("hub", tmp_path / "hub", env=HURRIED | TOKEN | {"GPUWATCH_SLACK_WEBHOOK": slack.url})
        )
        link = stack.enter_context(contextlib.closing(Link(hub.port)))
        nodes = [stack.enter_context(StubNode(HEADER, [CLEAN, STRAY])) for _ in range(3)]
        # A proxy that is not there: traffic to the hub must ignore it.
        env = HURRIED | TOKEN | {"HTTP_PROXY": "http://127.0.0.1:9", "GPUWATCH_INTERVAL": "0.5"}
        agents = [
            stack.enter_context(
                Daemon("agent", tmp_path / str(n), "--node", f"node-{n}", "--hub", link.url, env=node.env | env)
            )
            for n, node in enumerate(nodes)
        ]
        wait_for(lambda: hub.json("/api/v1/overview")["totals"]["gpus"] == 24)

        link.broken = "both"  # an alert comes and goes unheard, and its agent dies with that in its spool
        nodes[0].show(STRAY)
        wait_for(agents[0].alerts)
        nodes[0].show(CLEAN)
        wait_for(lambda: not agents[0].alerts())
        agents[0].kill()
        agents[0].start()
        assert strays(hub) == set()

        link.broken = "answers"  # the hub hears everything again and again
        nodes[1].show(STRAY)
        wait_for(lambda: len(strays(hub)) == 2)
        wait_for(lambda: all(any(f"node-{n}" in message.text for message in slack.messages) for n in (0, 1)))
        wait_for(lambda: hub.metric("gpuwatch_notifications_queued") == [0])

        hub.kill()
        link.broken = None
        nodes[2].show(STRAY)
        wait_for(agents[2].alerts)
        hub.start()
        wait_for(lambda: any("node-2" in message.text for message in slack.messages))

        for agent in agents:  # with no GPUs, nothing more is added to either side's usage
            agent.stop()
            agent.env["NVML_STUB_STATE"] += "-absent"
            agent.start()
        assert strays(hub) == set().union(*map(strays, agents))
        assert sorted(state for _, _, state in strays(hub)) == ["firing", "firing", "resolved"]
        wait_for(lambda: all(held(hub, n) == held(agent, n) > 0 for n, agent in enumerate(agents)))
        for n, agent in enumerate(agents):
            assert chart(hub, n) == chart(agent, n) != {}
            assert agent.metric("gpuwatch_spool_dropped_total") == [0]
            assert sum(f"node-{n}" in m.text and "darknet" in m.text for m in slack.messages) == 1
        assert hub.json("/api/v1/alerts", state="all", kind="node_down")["alerts"] == []


def held(daemon, number):
    rows = daemon.json("/api/v1/usage", by="node")["rows"]
    return sum(row["held_hours"] for row in rows if row["name"] == f"node-{number}")


def chart(daemon, number):
    answer = daemon.json("/api/v1/history/gpu", node=f"node-{number}", gpu=0, since="10m")
    return {
        time: high
        for time, high in zip(answer["times"], answer["gpu"]["readings"]["memory_used"]["max"], strict=True)
        if high
    }


def test_a_hub_and_an_agent_on_one_machine_need_no_set_up_and_a_dead_node_can_be_retired(tmp_path):
    with (
        StubNode(HEADER, [CLEAN]) as node,
        Daemon("hub", tmp_path / "hub", config='[hub]\nnode_down_after = "4s"') as hub,
        Daemon("agent", tmp_path / "agent", "--node", "node-01", "--hub", hub.url, env=node.env | HURRIED) as agent,
    ):
        wait_for(lambda: hub.json("/api/v1/overview")["totals"]["gpus"] == 8)
        agent.kill()
        wait_for(lambda: hub.alerts("node_down"))
        assert run_gpuwatch("retire", "node-01").stdout == "Retired node-01.\n"
        assert hub.alerts() == hub.json("/api/v1/nodes")["nodes"] == []


def test_tls_with_a_private_ca_works_and_anything_else_is_explained(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "hub.pem")
    config = f'[server]\ntls_certificate = "{tmp_path}/hub.pem"'
    trusting = f'[agent]\nhub_ca = "{tmp_path}/ca.pem"\n[server]\ningest_token = '
    with (
        Daemon("hub", tmp_path / "hub", config=config, env=TOKEN, ca=tmp_path / "ca.pem") as hub,
        Daemon("agent", tmp_path / "agent", "--hub", hub.url, env=HURRIED) as agent,
    ):

        def notices():
            return " ".join(agent.json("/api/v1/session")["notices"])

        wait_for(lambda: "set agent.hub_ca" in notices())
        agent.reload(f'{trusting}"wrong"')
        wait_for(lambda: "401" in notices())
        agent.reload(f'{trusting}"{hub.ingest_token}"')
        wait_for(lambda: hub.json("/api/v1/nodes")["nodes"] and not notices())

        plain = hub.url.replace("https", "http")
        with pytest.raises(HubError, match="write https://"):
            HubClient(Settings(agent=AgentSettings(hub=plain))).post(b"")

        def status(url, ca=""):  # as another user, who does not find the hub's note
            elsewhere = {"XDG_STATE_HOME": str(tmp_path / "other"), "GPUWATCH_AGENT_HUB_CA": str(ca)}
            return run_gpuwatch("status", "--url", url, env=os.environ | elsewhere).stderr

        assert "write https://" in status(plain)
        assert "is not trusted" in status(hub.url) and "GPUWATCH_AGENT_HUB_CA" in status(hub.url)
        assert "cannot use agent.hub_ca" in status(hub.url, tmp_path / "absent.pem")
        assert status(hub.url, tmp_path / "ca.pem") == ""


def test_a_silence_goes_to_the_hub_and_one_on_its_agent_comes_with_a_warning(tmp_path):
    add = "silence", "add", "--node", "node-01", "--reason", "Known"
    with (
        Daemon("hub", tmp_path / "hub") as hub,
        Daemon("agent", tmp_path / "agent", "--hub", hub.url, "--node", "node-01") as agent,
    ):
        wait_for(lambda: hub.json("/api/v1/nodes")["nodes"])
        assert run_gpuwatch(*add).stderr == ""
        assert [len(daemon.json("/api/v1/silences")["silences"]) for daemon in (hub, agent)] == [1, 0]
        assert "node=node-01" in run_gpuwatch("silence", "list").stdout
        assert f"its hub goes on sending; to silence that, pass --url {hub.url}" in (
            run_gpuwatch(*add, "--data-dir", agent.data_dir).stderr
        )
