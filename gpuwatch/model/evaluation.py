"""What detectors hand to the alert lifecycle."""

from msgspec import Struct

from gpuwatch.model.finding import Finding


class Condition(Struct, frozen=True):
    """A finding that holds at this moment."""

    finding: Finding
    pending_for: float = 0  # it fires once it has held this long without a break
    clear_after: float = 30  # and resolves once it has been known not to hold for this long
    nodes: tuple[str, ...] = ()  # from a cluster detector: all that it concerns, starting with the one most at fault


class Evaluation(Struct):
    conditions: list[Condition] = []
    # The (kind, subject) pairs that could not be judged, whose alerts neither fire nor resolve. The subject is a GPU's
    # UUID on a node, a node's name on the hub, or None for all. A faulty or missing GPU need not be listed.
    unknown: set[tuple[str, str | None]] = set()
