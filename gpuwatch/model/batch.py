"""What an agent pushes to a hub, as gzipped msgpack.

Either side ignores fields that it does not know, so a release may add optional ones. FORMAT changes only for what an
older hub would misread, and a hub goes on reading every older format.
"""

from typing import Annotated, Any

from msgspec import Meta, Raw, Struct, field

from gpuwatch.model.cards import XidEvent
from gpuwatch.model.finding import Alert
from gpuwatch.model.gpu_sizes import GpuSize
from gpuwatch.model.history import Rollup
from gpuwatch.model.maintenance import Maintenance
from gpuwatch.model.notice import UserRequest
from gpuwatch.model.postmortem import PostMortemRecord
from gpuwatch.model.report import NodeReport

FORMAT = 1
INGEST_PATH = "/api/v1/ingest"
MAX_BATCH_BYTES = 4 << 20  # as sent
MAX_EXPANDED_BYTES = 8 << 20
MAX_SPOOL_RECORDS = 200


class SpoolRecord(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Data that must reach the hub, however late. Ingesting a record twice changes nothing."""

    changes: tuple[Alert, ...] = ()
    rollups: tuple[Rollup, ...] = field(default=(), name="slices")  # the name that batch format 1 gives them
    postmortems: tuple[PostMortemRecord, ...] = ()
    xids: tuple[XidEvent, ...] = ()
    requests: tuple[UserRequest, ...] = ()


class Sender(Struct, frozen=True, kw_only=True):
    node: str
    agent_id: str  # the same across restarts, and different for two agents that were given one name
    version: str
    push_interval: float = 10
    scrape_address: str | None = None  # host:port, where an empty host stands for the one that the hub sees
    scrape_scheme: str = "http"


class Batch(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    sender: Sender
    sent_at: float  # by the agent's clock
    report: NodeReport | None = None  # None while the agent has no fresh sample
    # All of them. It is None before the first sample, if they do not all fit, and from an agent of release 0.1.0 while
    # older changes are still in its spool.
    firing: tuple[Alert, ...] | None = None
    # Each is encoded separately, so that a bad one spoils only itself. Batch format 1 calls them `parcels`.
    spool_records: Annotated[tuple[Raw, ...], Meta(max_length=MAX_SPOOL_RECORDS)] = field(default=(), name="parcels")


class Receipt(Struct, frozen=True, kw_only=True):
    version: str  # of the hub
    stored: bool  # False: the hub could not write, so the agent keeps the spool records and offers them again
    refused: tuple[str, ...] = ()  # why spool records were thrown away
    # The positions of the spool records that must wait until a clock is put right. All the others have been stored,
    # but `stored` is False so that an agent of release 0.1.0, which does not know this field, deletes none.
    deferred: tuple[int, ...] = ()
    maintenance: tuple[Maintenance, ...] = ()  # all that is in force or planned for the sender's node
    gpu_sizes: tuple[GpuSize, ...] = ()  # that the cluster offers
    overrides: tuple[dict[str, Any], ...] = ()  # the hub's `overrides.rules`, in seconds and bytes
