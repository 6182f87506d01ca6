"""An agent and a hub in this process, with no socket between and clocks that the test sets."""

from contextlib import contextmanager

import msgspec

from gpuwatch.agent.hub_client import HubClient, HubError
from gpuwatch.config.daemon import AgentSettings
from gpuwatch.config.settings import Settings
from gpuwatch.model.batch import INGEST_PATH, Receipt, Sender
from gpuwatch.pipeline.node import Pipeline
from tests.support.app import AS_AGENT, local_app


def fail(status, retry_after=0):
    raise HubError("no", status, retry_after)


class Link:
    """`hub.meddle(body)` runs before the hub gets a batch, and `hub.meddle_after()` before the agent gets a receipt."""

    def __init__(self, agent, hub):
        self.agent, self.hub = agent, hub
        self.hub_ahead = 0  # seconds
        self.edit_receipt = lambda receipt: receipt
        hub.meddle, hub.meddle_after = lambda body: None, lambda: None
        self.start_agent()

    def start_agent(self, node="node-01"):
        self.uplink = self.agent.new_uplink(Sender(node=node, agent_id="a", version="0"), jitter=max)
        self.feed, self.pipeline = (
            self.agent.new_feed(self.uplink.send),
            Pipeline(node, self.agent.state.settings.value),
        )

    def play(self, snapshots):
        for snapshot in snapshots:
            self.set_time(snapshot.time)
            self.step = self.pipeline.step(snapshot)
            self.feed.publish(self.step)
        assert not self.pipeline.detector_failures

    def set_time(self, now):
        self.agent.now, self.hub.now = now, now + self.hub_ahead

    def push(self, times=1):
        for _ in range(times):
            self.uplink.push()

    def post(self, body):
        self.hub.meddle(body)
        response = self.hub.client.post(INGEST_PATH, data=body, headers=AS_AGENT)
        if response.status_code != 200:
            raise HubError(response.json["error"], response.status_code)
        self.hub.meddle_after()
        return self.edit_receipt(msgspec.json.decode(response.data, type=Receipt))


@contextmanager
def linked(folder, monkeypatch, hub_folder=None, hub_settings=None, **sections):
    settings = Settings(agent=AgentSettings(hub="http://127.0.0.1:9"), **sections)
    with (
        local_app(folder / "agent", settings) as agent,
        local_app(hub_folder or folder / "hub", hub_settings, "hub") as hub,
    ):
        link = Link(agent, hub)
        monkeypatch.setattr(HubClient, "post", lambda _, body: link.post(body))
        yield link
