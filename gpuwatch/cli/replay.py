"""gpuwatch replay"""

import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import click
import msgspec

from gpuwatch.alerts.inhibition import can_inhibit, inhibitor
from gpuwatch.cli.options import config_option, json_option
from gpuwatch.cli.terminal import finding_lines, paragraph, styled
from gpuwatch.collect.recordings import read_recording
from gpuwatch.config.daemon import is_node_name
from gpuwatch.config.load import load_settings
from gpuwatch.errors import UserError
from gpuwatch.model.finding import Alert
from gpuwatch.model.kinds import title_of
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.pipeline.cluster import ClusterStep
from gpuwatch.pipeline.node import Pipeline, Step
from gpuwatch.pipeline.replay import replay_cluster
from gpuwatch.text import counted, format_duration, listed, printable

log = logging.getLogger(__name__)


@click.command("replay")
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=click.Path(path_type=Path))
@json_option
@click.option("--serve", is_flag=True, help="Then show it in the dashboard. Nothing is sent or kept.")
@click.option("--listen", metavar="ADDRESS", help="Where to serve. Unset: 127.0.0.1:9480. [GPUWATCH_LISTEN]")
@config_option
def command(files: tuple[Path, ...], as_json: bool, serve: bool, listen: str | None, config: Path | None) -> None:
    """Run a recording through the detectors, and print each change of an alert.

    Several recordings, one for each node, are replayed together as a cluster, with the hub's detectors too.
    """
    settings = load_settings(config, {"agent.listen": listen}, need_secrets=serve)
    recordings = _by_node(files)
    steps: Iterable[Step | ClusterStep]
    if len(recordings) > 1:
        steps = _warn_of_missing_nodes(replay_cluster(recordings, settings), list(recordings))
    else:
        ((node, snapshots),) = recordings.items()
        steps = map(Pipeline(node, settings).step, snapshots)
    steps = _as_json(steps) if as_json else _as_text(steps, name_nodes=len(recordings) > 1)
    if serve:
        from gpuwatch.playback import serve_replay

        serve_replay(list(recordings), steps, settings)
    for _ in steps:
        pass


def _by_node(files: Sequence[Path]) -> dict[str, Iterator[Snapshot]]:
    recordings, paths = {}, dict[str, Path]()
    for path in files:
        header, snapshots = read_recording(path)
        from_file_name = path.name.removesuffix(".gz").removesuffix(".jsonl") if len(files) > 1 else None
        node = next(name for name in (header.node, from_file_name, "recording") if name and is_node_name(name))
        if node in recordings:
            raise UserError(
                f"{paths[node]} and {path} are both recordings of {node}. Give one file for each node, "
                'or change "node" in the first line of one of them.'
            )
        recordings[node], paths[node] = snapshots, path
    return recordings


def _warn_of_missing_nodes(steps: Iterable[Step | ClusterStep], nodes: Sequence[str]) -> Iterator[Step | ClusterStep]:
    """A recording that is empty, or from another time, hides that node's ranks from the hub's detectors."""
    first: dict[str, float] = {}
    last: dict[str, float] = {}
    for step in steps:
        if isinstance(step, Step):
            first.setdefault(step.report.node, step.time)
            last[step.report.node] = max(step.time, last.get(step.report.node, step.time))
        yield step
    if empty := [node for node in nodes if node not in first]:
        log.warning("there is no snapshot of %s, so the cluster is replayed without it", listed(empty))
    if first and min(last.values()) < max(first.values()):
        early, late = min(last, key=last.__getitem__), max(first, key=first.__getitem__)
        log.warning("%s's recording ends before %s's begins, so they show no moment of one cluster", early, late)


def _as_json(steps: Iterable[Step | ClusterStep]) -> Iterator[Step | ClusterStep]:
    for step in steps:
        for alert in step.changes:
            click.echo(msgspec.json.encode(alert))
        yield step


def _as_text(steps: Iterable[Step | ClusterStep], name_nodes: bool) -> Iterator[Step | ClusterStep]:
    start, offset, count, alerts = None, 0.0, 0, set()
    firing: dict[str, Alert] = {}
    for step in steps:
        start = step.time if start is None else start
        offset, count = step.time - start, count + isinstance(step, Step)
        at = f"at {offset:.0f} s"
        for alert in step.changes:
            when = f"on {printable(alert.node)} {at}" if name_nodes else at
            if len(alert.nodes) > 1:
                when += f", across {printable(listed(alert.nodes, limit=6))}"
            alerts.add(alert.id)
            firing.pop(alert.id, None)
            if alert.state == "resolved":
                title = printable(title_of(alert.kind))
                click.echo(f"{styled('RESOLVED', 'green', bold=True)} {title}  {styled(when, dim=True)}")
                click.echo(paragraph(alert.summary) + "\n")
            else:
                when += _inhibition_note(alert, firing.values())
                firing[alert.id] = alert
                click.echo("\n".join(finding_lines(alert, when, evidence=alert.revision == 1)) + "\n")
        for record in step.postmortems if isinstance(step, Step) else ():
            when = f"on {printable(record.postmortem.node)} {at}" if name_nodes else at
            click.echo(f"{styled('POST-MORTEM', bold=True)}  {styled(when, dim=True)}")
            click.echo(paragraph(record.postmortem.summary) + "\n")
        yield step
    click.echo(f"{counted(count, 'snapshot')} over {format_duration(offset)}: {counted(len(alerts), 'alert')}.")


def _inhibition_note(alert: Alert, others: Collection[Alert]) -> str:
    """A replay prints every alert, so it says which of them a daemon would show as one problem."""
    if cause := inhibitor(alert, (other for other in others if alert.node in other.nodes and can_inhibit(other))):
        return f"; a symptom of {title_of(cause.kind)} on {printable(cause.node)}"
    count = can_inhibit(alert) and sum(
        other.node in alert.nodes and bool(inhibitor(other, [alert])) for other in others
    )
    return f"; it explains {counted(count, 'alert')} above" if count else ""
