"""The live rules on a short look: a few samples for `status` and `run`, or one pasted table for `explain`."""

from collections.abc import Sequence

from gpuwatch.config.settings import Settings
from gpuwatch.detect.placement.activity import Activity
from gpuwatch.detect.placement.misplacement import misplacements
from gpuwatch.detect.placement.orphan_memory import orphans_at_a_glance
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.finding import SEVERITY_RANK, Finding


def glance(scenes: Sequence[AttributedSnapshot], settings: Settings) -> list[Finding]:
    """stray_context, unassigned_gpu and orphan_memory as of the last attributed snapshot, most severe first.

    Nothing was watched for long, so the lack of a utilization sample counts for nothing, and what a longer look
    might clear is only `info`.
    """
    activity = Activity()
    layouts = [activity.observe(attributed) for attributed in scenes]
    if not layouts:
        return []
    findings = [*misplacements(layouts[-1], settings.placement, {}, brief=True), *orphans_at_a_glance(scenes)]
    return sorted(findings, key=lambda finding: (-SEVERITY_RANK[finding.severity], finding.gpus))
