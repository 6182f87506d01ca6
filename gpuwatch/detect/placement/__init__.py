"""Findings about who is on which GPU: strays, use without a grant, idleness and what cannot be seen."""

from collections.abc import Sequence

from gpuwatch.config.settings import Settings
from gpuwatch.detect.placement.activity import Activity
from gpuwatch.detect.placement.misplacement import Misplacement, misplacements
from gpuwatch.detect.placement.orphan_memory import OrphanMemory, one_shot_orphans
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.finding import Finding

# These detectors wait before they report, so a one-shot check calls `one_shot_findings` in their place.
ONE_SHOT_KINDS = frozenset([*Misplacement.kinds, *OrphanMemory.kinds])


def one_shot_findings(samples: Sequence[AttributedSnapshot], settings: Settings) -> list[Finding]:
    """The findings as of the last sample. Those that longer watching might clear are only `info`."""
    activity = Activity()
    *_, layout = map(activity.observe, samples)
    return [*misplacements(layout, settings, {}, one_shot=True), *one_shot_orphans(samples)]
