"""A one-shot check of this machine, for when no agent can be asked."""

from pathlib import Path

import msgspec

from gpuwatch.alerts.lifecycle import open_alert
from gpuwatch.cli.status.view import FreeFilter, Status
from gpuwatch.collect.sampler import sample_briefly
from gpuwatch.config.load import load_settings
from gpuwatch.model.overview import add_up, find_free
from gpuwatch.model.summary import summarize
from gpuwatch.pipeline.one_shot import check_once

_SAMPLING_SECONDS = 2


def check_locally(config: Path | None, user: str | None, query: FreeFilter, why: str) -> Status:
    settings = load_settings(config, need_secrets=False)
    result = check_once(sample_briefly(settings, _SAMPLING_SECONDS), settings)
    report = result.report
    alerts = [open_alert(finding, report.node, report.time) for finding in result.findings]
    nodes = [summarize(report, alerts)]
    notice = f"{why}, so this is a one-shot check. Leaks, idle jobs and stalls need an agent."
    return Status(
        source="local",
        mode="live",
        now=report.time,
        notices=[notice] if report.gpus else [],
        alerts=msgspec.to_builtins([alert for alert in alerts if not user or user in alert.users]),
        totals=add_up(nodes),
        nodes=nodes,
        free=find_free(nodes, *query),
    )
