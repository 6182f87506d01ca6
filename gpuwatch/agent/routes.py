"""The routes that only an agent has."""

import logging
import time
from typing import Annotated

from msgspec import Meta, Struct
from werkzeug.exceptions import Conflict

from gpuwatch.collect.sampler import Sampler
from gpuwatch.errors import UserError
from gpuwatch.server.routing import Caller, Routes
from gpuwatch.text import counted, format_duration

log = logging.getLogger(__name__)

_MAX_RELEASE_SECONDS = 24 * 3600  # nothing is watched meanwhile, so a forgotten release must end


class ReleaseRequest(Struct, forbid_unknown_fields=True):
    seconds: Annotated[float, Meta(description="How long, from 1 s to 24 h.")] = 600


class Release(Struct):
    node: str
    until: float | None  # null once the agent reads the GPUs again


def agent_routes(node: str, sampler: Sampler) -> Routes:
    routes = Routes()

    @routes.post("/api/v1/release", access="admin")
    def release_gpus(caller: Caller, body: ReleaseRequest) -> Release:
        """Agent only: close the GPUs for a while, so that they can be reset. It answers once they are closed."""
        if not 1 <= body.seconds <= _MAX_RELEASE_SECONDS:
            raise UserError("a release must last from 1s to 24h")
        log.info("%s released the GPUs for %s", caller.user or "an admin", format_duration(body.seconds))
        if stuck := sampler.release(body.seconds):
            raise Conflict(
                f"The agent has stopped reading the GPUs, but has {counted(stuck, 'child process', 'child processes')} "
                "stuck inside the driver. A reset may fail, and then only a reboot helps."
            )
        return Release(node, time.time() + body.seconds)

    @routes.delete("/api/v1/release", access="admin")
    def end_release() -> Release:
        """Agent only: read the GPUs again."""
        sampler.release(0)
        return Release(node, None)

    return routes
