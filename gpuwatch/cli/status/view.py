"""What `gpuwatch status` has found out, from a daemon or by itself. `--json` prints it."""

from typing import Any, NamedTuple

from msgspec import Struct

from gpuwatch.model.overview import FreeNode, Totals
from gpuwatch.model.summary import NodeSummary


class FreeFilter(NamedTuple):
    """The free GPUs that someone is looking for."""

    gpus: int
    memory: int
    model: str


class Status(Struct, kw_only=True):
    source: str  # agent, hub, or local for its own one-shot check
    mode: str  # live, demo or replay
    now: float
    notices: list[str]
    alerts: list[dict[str, Any]]  # as the API gives them, worst first
    totals: Totals
    nodes: list[NodeSummary]
    free: list[FreeNode]
