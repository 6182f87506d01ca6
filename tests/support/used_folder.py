"""Fills a hub's data folder with some of everything, and reads all of it back through the API."""

from gpuwatch.alerts.silences import Silence
from gpuwatch.model.cards import XidEvent
from gpuwatch.model.notice import Notice, UserRequest
from tests.store.building import DAY, HOUR, MIDNIGHT, gpu, postmortem, report, steady
from tests.support.alerts import make_alert, resolved

FILLED_AT = MIDNIGHT + HOUR
_PERIOD = f"since={MIDNIGHT}&until={FILLED_AT}"
# What was stored, as opposed to what is derived from the time of the request.
PATHS = {
    "alerts": "alerts?state=all&since=0",
    "silences": "silences?state=all",
    "maintenance": "maintenance?state=all",
    "postmortems": "postmortems",
    "postmortem": "postmortems/died",
    "usage": f"usage?by=job&{_PERIOD}",
    "job": "usage/job?id=1",
    "chart": f"history/gpu?node=node1&gpu=0&{_PERIOD}",
    "cards": "cards",
    "nodes": "nodes",
    "overview": "overview",
    "notifications": "notifications",
}


def fill(local):
    """The data is of the hour that ends now. `responses` asks for the hour that ends at FILLED_AT."""
    state, now, start = local.state, local.now, local.now - HOUR
    state.history.add(steady(start, HOUR, every=300))
    state.history.add_postmortem(postmortem("died", start))
    card = gpu(uuid="GPU-node1-0", serial="1650923001234")
    fault = make_alert("hardware_fault", job=None, started_at=start, symptoms=("xid_48",))
    past, firing = make_alert(job="42", started_at=start), make_alert(started_at=start)
    changes = [fault, resolved(fault), past, resolved(past), firing]
    state.cards.observe(report(now, [card]))
    state.cards.update("node1", now, changes, xids=[XidEvent(uuid=card.uuid, code=48, time=start, count=1)])
    state.alerts.update("node1", changes)
    made = {"author": "admin", "created_at": now, "expires_at": now + 7 * DAY, "host_lists": True}
    state.alerts.put_silence(Silence(id="quiet", node="node[1-4]", kind="stray_context", reason="Known", **made))
    state.alerts.put_silence(Silence(id="works", node="rack3-*", reason="New switch", maintenance=True, **made))
    state.alerts.take_request(UserRequest(node="node1", user="user2", time=now, wants_mail=False))
    state.alerts.queue_notice("user1", Notice(key="ended", event="run", topic="run", title="It ended", lines=()))
    state.history.maintain()


def responses(local):
    return {name: local.client.get(f"/api/v1/{path}") for name, path in PATHS.items()}
