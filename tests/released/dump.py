"""Pins what this release stores, sends and offers, for every later release to honour. Run it once, as a release is cut.

python -m tests.released.dump
"""

import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

from gpuwatch import __version__
from gpuwatch.agent.hub_client import HubClient
from gpuwatch.agent.hub_overrides import HubOverrides
from gpuwatch.collect.recordings import read_recording
from gpuwatch.hub.wire import open_batch
from gpuwatch.model.batch import Sender
from gpuwatch.pipeline.node import Pipeline
from gpuwatch.server.logouts import Logouts
from tests.released.surface import public_surface
from tests.support.alerts import settings_from
from tests.support.app import AS_ADMIN, Local, local_app
from tests.support.mail import MailServer
from tests.support.receivers import MockWebhook, Reply
from tests.support.system import RECORDINGS, wait_for
from tests.support.used_folder import FILLED_AT, fill

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/history.sql"))


def live(folder):
    """node-01 has a stray that Slack has heard of. A job leaks and dies on node-02 while Slack is down."""
    with MockWebhook() as slack:
        settings = settings_from(folder, slack__webhook=slack.url, notify__group_wait="0.1s")
        with local_app(folder, settings) as local:
            manager = local.state.alerts
            local.play(RECORDINGS / "placement/darknet.jsonl.gz", seconds=120)
            manager.announce("weekly-usage-2026-12-21", "GPU usage", ["Nothing was wasted."])
            wait_for(lambda: len(manager.messages()) == 2)
            slack.default = Reply(503)
            local.feed(read_recording(RECORDINGS / "memory/card-leak.jsonl.gz")[1], node="node-02")
            silence = {"node": "rack3-*", "duration": "30d", "reason": "Replacing a switch"}
            assert local.client.post("/api/v1/silences", json=silence, headers=AS_ADMIN).status_code < 300
            local.state.history.maintain()


def dump_cluster(folder, target):
    """The first 30 s of node-01, as its spool, as the batch that empties that, and in the hub's inventory."""
    with local_app(folder / "agent") as agent, local_app(folder / "hub", role="hub") as hub:
        sender = Sender(node="node-01", agent_id="first", version=__version__, scrape_address=":9480")
        uplink = agent.new_uplink(sender)
        feed, pipeline = agent.new_feed(uplink.send), Pipeline("node-01", agent.state.settings.value)
        for snapshot in list(read_recording(RECORDINGS / "placement/darknet.jsonl.gz")[1])[:16]:
            agent.now = hub.now = snapshot.time
            feed.publish(pipeline.step(snapshot))
        feed.flush()
        shutil.copytree(agent.state.data_dir / "spool", target / "spool")

        def post(_, batch):
            (target / "batch.gz").write_bytes(batch)
            return hub.hub.ingest(open_batch(batch), "127.0.0.1")

        with patch.object(HubClient, "post", post):
            uplink.push()
        hub.hub.save()
        shutil.copy(hub.state.data_dir / "nodes.json", target)


def dump_extras(folder, target):
    """What release 0.1.0 did not store: cards, maintenance, mail while its server is down, logouts and overrides."""
    target.mkdir()
    with patch.object(Local, "now", FILLED_AT), local_app(folder, settings_from(folder, **MailServer().flags)) as local:
        fill(local)
        wait_for(local.state.alerts.messages)
    dump_databases(folder / "data", target)
    Logouts(save=(target / "logouts.json").write_bytes).add("ended", FILLED_AT)
    HubOverrides(target).take(({"accounts": ["vision"], "off": ["idle_holder"]},))


def dump_databases(data_dir, target):
    for path in data_dir.glob("*.db"):
        with closing(sqlite3.connect(path)) as db:
            (target / f"{path.stem}.sql").write_text("".join(f"{line}\n" for line in db.iterdump()))


def load_databases(dumps, data_dir):
    data_dir.mkdir(0o700)
    for path in dumps.glob("*.sql"):
        with closing(sqlite3.connect(data_dir / f"{path.stem}.db")) as db:
            db.executescript(path.read_text())


def main():
    target = Path(__file__).parent / __version__
    target.mkdir()  # a released folder is never made again
    (target / "surface.txt").write_text("".join(f"{name}\n" for name in sorted(public_surface())))
    with tempfile.TemporaryDirectory() as folder:
        dump_cluster(Path(folder), target)
        live(Path(folder))
        dump_databases(Path(folder) / "data", target)
    with tempfile.TemporaryDirectory() as folder:
        dump_extras(Path(folder), target / "extras")


if __name__ == "__main__":
    main()
