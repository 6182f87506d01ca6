"""A brief look at this machine, for when no agent can be asked."""

from pathlib import Path

import msgspec

from gpuwatch.alerts.lifecycle import open_alert
from gpuwatch.alerts.search import harm
from gpuwatch.cli.status.view import Status, Wish
from gpuwatch.collect.sampler import sample_briefly
from gpuwatch.config.load import load_settings
from gpuwatch.detect.clock import SteadyClock
from gpuwatch.detect.engine import Engine
from gpuwatch.detect.node import DETECTORS
from gpuwatch.detect.placement.glance import glance
from gpuwatch.detect.sanity import plausible
from gpuwatch.model.overview import add_up, find_free
from gpuwatch.model.summary import summarize
from gpuwatch.ownership.resolve import Ownership
from gpuwatch.pipeline.reporting import Reporter

_SECONDS = 2
# These need no history to be sure of.
_EVIDENT_KINDS = ("hardware_fault", "driver_mismatch", "monitor_blind")


def look_by_itself(config: Path | None, user: str | None, wish: Wish, why: str) -> Status:
    settings = load_settings(config, need_secrets=False)
    node = settings.agent.node_name
    clock, ownership, engine, reporter = (
        SteadyClock(),
        Ownership(node, settings),
        Engine(settings, DETECTORS),
        Reporter(),
    )
    snapshots = map(plausible, sample_briefly(settings, _SECONDS))
    scenes = [ownership.attributed(snapshot, clock.advance(snapshot)) for snapshot in snapshots]
    *_, evaluation = map(engine.observe, scenes)
    *_, report = map(reporter.report, scenes)
    evident = [condition.finding for condition in evaluation.conditions if condition.finding.kind in _EVIDENT_KINDS]
    findings = {finding.key: finding for finding in [*evident, *glance(scenes, settings)]}.values()
    alerts = sorted((open_alert(finding, node, report.time) for finding in findings), key=harm)
    nodes = [summarize(report, alerts)]
    return Status(
        source="local",
        mode="live",
        now=report.time,
        notices=[f"{why}, so this is a brief look. Leaks, idle jobs and stalls need an agent."] if report.gpus else [],
        alerts=msgspec.to_builtins([alert for alert in alerts if not user or user in alert.users]),
        totals=add_up(nodes),
        nodes=nodes,
        free=find_free(nodes, *wish),
    )
