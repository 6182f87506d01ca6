"""How the placement detectors hand their findings to the alert lifecycle."""

from collections.abc import Iterable

from gpuwatch.config.placement import PlacementSettings
from gpuwatch.model.finding import Finding
from gpuwatch.model.scene import Scene
from gpuwatch.model.verdict import Condition


def holding(finding: Finding, scene: Scene, settings: PlacementSettings) -> Condition:
    """The detectors do their own waiting. Where one interval outlasts the wait to resolve, one sample is enough."""
    sparse = scene.moment.observed > settings.clear_after
    return Condition(finding, pending_for=0, clear_after=0 if sparse else float(settings.clear_after))


def unreadable(scene: Scene, kinds: Iterable[str]) -> set[tuple[str, str | None]]:
    return {(kind, gpu.uuid) for kind in kinds for gpu in scene.snapshot.gpus if gpu.allocations is None}
