"""What a hub sends for many nodes, from their batches."""

import gzip

import msgspec
import pytest

from gpuwatch.model.batch import INGEST_PATH, Batch, Sender
from tests.support.alerts import make_alert
from tests.support.app import AS_ADMIN, AS_AGENT, local_app


@pytest.fixture
def hub(tmp_path, configure):
    with local_app(tmp_path, configure(), role="hub") as local:
        yield local


def push(hub, node, *firing):
    batch = Batch(sender=Sender(node=node, agent_id=node, version="0"), sent_at=hub.now, firing=firing)
    body = gzip.compress(msgspec.msgpack.encode(batch))
    assert hub.client.post(INGEST_PATH, data=body, headers=AS_AGENT).status_code == 200


def test_one_finding_across_a_jobs_nodes_is_one_message_less_the_silenced_node(hub, configure, slack):
    hub.client.post("/api/v1/silences", json={"node": "n0", "duration": "1h", "reason": "Known"}, headers=AS_ADMIN)
    for node in (f"n{number}" for number in range(8)):
        push(hub, node, *(make_alert(node=node, gpu=gpu, started_at=hub.now) for gpu in (0, 1)))
    hub.state.alerts.reconfigure(configure(slack__webhook=slack.url))
    text = slack.wait_for(1)[0].text
    assert "Stray context on 7 nodes" in text and "14 alerts like this, on n1, n2, n3, n4, n5, n6 and n7." in text


def test_a_rack_going_dark_is_one_message(hub, configure, slack):
    for number in range(20):
        push(hub, f"rack3-{number:02}")
    for _ in range(45):
        hub.now += 1
        hub.hub.evaluate()
    hub.state.alerts.reconfigure(configure(slack__webhook=slack.url))
    text = slack.wait_for(1)[0].text
    assert "20 nodes not reporting" in text and "rack3-19" in text
