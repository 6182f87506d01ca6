"""How the placement detectors hand their findings to the alert lifecycle."""

from collections.abc import Iterable

from gpuwatch.config.placement import PlacementSettings
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.evaluation import Condition
from gpuwatch.model.finding import Finding


def holding(finding: Finding, attributed: AttributedSnapshot, settings: PlacementSettings) -> Condition:
    """These detectors wait by themselves, so it fires at once. If samples are sparse, one clear sample resolves it."""
    sparse = attributed.moment.observed > settings.clear_after
    return Condition(finding, pending_for=0, clear_after=0 if sparse else float(settings.clear_after))


def unreadable(attributed: AttributedSnapshot, kinds: Iterable[str]) -> set[tuple[str, str | None]]:
    return {(kind, gpu.uuid) for kind in kinds for gpu in attributed.snapshot.gpus if gpu.allocations is None}
