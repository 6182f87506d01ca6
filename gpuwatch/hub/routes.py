"""The routes that only a hub has."""

from flask import request
from msgspec import Struct
from werkzeug.exceptions import BadRequest, Conflict, NotFound, RequestEntityTooLarge

from gpuwatch.config.daemon import join_address
from gpuwatch.hub.core import AgentRefused, Hub
from gpuwatch.hub.wire import BadBatch, OversizedBatch, open_batch
from gpuwatch.model.batch import INGEST_PATH, MAX_BATCH_BYTES, Receipt
from gpuwatch.server.auth import Guard
from gpuwatch.server.routing import Routes


class Retired(Struct):
    retired: str


class TargetGroup(Struct):
    targets: list[str]
    labels: dict[str, str]


def take_push(hub: Hub, body: bytes, address: str) -> Receipt:
    """The server calls this without going through Flask: see server/pushes.py."""
    try:
        receipt = hub.ingest(open_batch(body), address)
    except BadBatch as error:
        hub.batches["malformed"] += 1
        raise (RequestEntityTooLarge if isinstance(error, OversizedBatch) else BadRequest)(str(error)) from None
    except AgentRefused as error:
        hub.batches["unwelcome"] += 1
        raise Conflict(str(error)) from None
    hub.batches["stored" if receipt.stored else "not_stored"] += 1
    return receipt


def hub_routes(hub: Hub) -> Routes:
    routes = Routes()

    @routes.post(INGEST_PATH, access="ingest", max_body=MAX_BATCH_BYTES)
    def ingest(guard: Guard, body: bytes) -> Receipt:
        """Hub only: take an agent's batch, as gzipped msgpack."""
        return take_push(hub, body, guard.client_address(request))

    @routes.delete("/api/v1/nodes/<name>", access="admin")
    def retire_node(name: str) -> Retired:
        """Hub only: forget a node that is gone for good. Its alerts end, and its history stays."""
        if not hub.retire(name):
            raise NotFound(f"No node is called {name!r}.")
        return Retired(name)

    @routes.get("/api/v1/prometheus/targets")
    def list_targets() -> list[TargetGroup]:
        """Hub only: the agents, for Prometheus's HTTP service discovery."""
        groups = []
        for member in hub.members():
            host, _, port = (member.sender.scrape_address or "").rpartition(":")
            if port:
                target = join_address(host.strip("[]") or member.address, port)
                labels = {"__scheme__": member.sender.scrape_scheme, "__meta_gpuwatch_node": member.sender.node}
                groups.append(TargetGroup([target], labels))
        return groups

    return routes
