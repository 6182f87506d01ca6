"""How the placement detectors hand their findings to the alert lifecycle."""

from collections.abc import Iterable

from gpuwatch.config.placement import PlacementSettings
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.evaluation import Condition
from gpuwatch.model.finding import Finding


def holding(finding: Finding, attributed: AttributedSnapshot, settings: PlacementSettings) -> Condition:
    """The detectors do their own waiting. Where one interval outlasts the wait to resolve, one sample is enough."""
    sparse = attributed.moment.observed > settings.clear_after
    return Condition(finding, pending_for=0, clear_after=0 if sparse else float(settings.clear_after))


def unreadable(attributed: AttributedSnapshot, kinds: Iterable[str]) -> set[tuple[str, str | None]]:
    return {(kind, gpu.uuid) for kind in kinds for gpu in attributed.snapshot.gpus if gpu.allocations is None}
