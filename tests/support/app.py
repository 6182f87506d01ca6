"""A daemon's app in this process, with Flask's test client and a clock that the test sets.

with local_app(tmp_path) as local:
    local.play(RECORDINGS / "placement/darknet.jsonl.gz", seconds=60)
    local.client.get("/api/v1/alerts").json
    local.client.post("/api/v1/silences", json={...}, headers=AS_ADMIN)
"""

from contextlib import contextmanager

from gpuwatch.agent.feed import Feed
from gpuwatch.agent.latest import LatestSample
from gpuwatch.agent.metrics import node_families
from gpuwatch.agent.uplink import Uplink
from gpuwatch.collect.recordings import read_recording
from gpuwatch.config.settings import Settings
from gpuwatch.config.values import Secret
from gpuwatch.daemon.serve import Hooks, build_app
from gpuwatch.daemon.state import open_state
from gpuwatch.hub.main import hub_hooks, open_hub
from gpuwatch.pipeline.node import Pipeline
from gpuwatch.server.auth import Guard

TOKEN, INGEST_TOKEN = "write-token-of-the-tests", "ingest-token-of-the-tests"
AS_ADMIN, AS_AGENT = ({"Authorization": f"Bearer {token}"} for token in (TOKEN, INGEST_TOKEN))


class Local:
    now = 1_800_000_000.0
    latest_feed = None

    def play(self, path, seconds=None, node="node-01"):
        """Feeds a recording's first seconds in as that node, and moves the clock along."""
        snapshots = list(read_recording(path)[1])
        self.feed([each for each in snapshots if seconds is None or each.time <= snapshots[0].time + seconds], node)

    def feed(self, snapshots, node="node-01"):
        pipeline, feed = Pipeline(node, self.state.settings.value), self.new_feed()
        for snapshot in snapshots:
            self.now = snapshot.time
            feed.publish(pipeline.step(snapshot))
        feed.flush()
        assert not pipeline.detector_failures
        self.latest_feed = feed, LatestSample(node, self.state.cluster, self.state.settings)
        self.state.metrics.invalidate()

    def new_feed(self, forward=None):
        state = self.state
        return Feed(
            state.alerts, state.history, state.cards, state.cluster, state.settings.value.agent.push_interval, forward
        )

    def new_uplink(self, sender, **options):
        state = self.state
        latest = LatestSample(sender.node, state.cluster, state.settings)
        return Uplink(sender, state.settings, state.data_dir, latest, state.notices, state.clock, **options)

    def node_families(self):
        if self.latest_feed:
            feed, latest = self.latest_feed
            yield from node_families(latest, feed, self.state.settings.value.metrics)


@contextmanager
def local_app(folder, settings=None, role="agent"):
    """Yields `.state`, `.app`, `.guard`, `.client` and `.now`; for a hub also `.hub`, whose clocks are `.now`."""
    local, settings = Local(), settings or Settings()
    with open_state(role, "live", settings, folder / "data", lambda: local.now) as local.state:
        hooks = Hooks(metrics=[local.node_families])
        if role == "hub":
            local.hub = open_hub(local.state, lambda: local.now)
            hooks = hub_hooks(local.state, local.hub)
        local.guard = Guard(settings.server, settings.server.token or Secret(TOKEN), Secret(INGEST_TOKEN))
        local.app = build_app(local.state, local.guard, hooks)
        local.client = local.app.test_client()
        yield local
