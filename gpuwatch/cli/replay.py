"""gpuwatch replay"""

from collections.abc import Iterable, Iterator
from pathlib import Path

import click
import msgspec

from gpuwatch.cli.options import config_option, json_option
from gpuwatch.cli.terminal import finding_lines, paragraph, styled
from gpuwatch.collect.recordings import read_recording
from gpuwatch.config.daemon import is_node_name
from gpuwatch.config.load import load_settings
from gpuwatch.model.kinds import title_of
from gpuwatch.pipeline.node import Pipeline, Step
from gpuwatch.text import counted, format_duration, printable


@click.command("replay")
@click.argument("file", type=click.Path(path_type=Path))
@json_option
@click.option("--serve", is_flag=True, help="Then show it in the dashboard. Nothing is sent or kept.")
@click.option("--listen", metavar="ADDRESS", help="Where to serve. Unset: 127.0.0.1:9480. [GPUWATCH_LISTEN]")
@config_option
def command(file: Path, as_json: bool, serve: bool, listen: str | None, config: Path | None) -> None:
    """Run a recording through the detectors, and print each change of an alert."""
    settings = load_settings(config, {"agent.listen": listen}, need_secrets=serve)
    header, snapshots = read_recording(file)
    node = header.node if header.node and is_node_name(header.node) else "recording"
    steps = (_as_json if as_json else _as_text)(map(Pipeline(node, settings).step, snapshots))
    if serve:
        from gpuwatch.agent.playback import serve_replay

        serve_replay(node, steps, settings)
    for _ in steps:
        pass


def _as_json(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        for alert in step.changes:
            click.echo(msgspec.json.encode(alert))
        yield step


def _as_text(steps: Iterable[Step]) -> Iterator[Step]:
    start, offset, count, alerts = None, 0.0, 0, set()
    for step in steps:
        start = step.report.time if start is None else start
        offset, count = step.report.time - start, count + 1
        when = f"at {offset:.0f} s"
        for alert in step.changes:
            alerts.add(alert.id)
            if alert.state == "resolved":
                title = printable(title_of(alert.kind))
                click.echo(f"{styled('RESOLVED', 'green', bold=True)} {title}  {styled(when, dim=True)}")
                click.echo(paragraph(alert.summary) + "\n")
            else:
                click.echo("\n".join(finding_lines(alert, when, evidence=alert.revision == 1)) + "\n")
        for record in step.postmortems:
            click.echo(f"{styled('POST-MORTEM', bold=True)}  {styled(when, dim=True)}")
            click.echo(paragraph(record.postmortem.summary) + "\n")
        yield step
    click.echo(f"{counted(count, 'snapshot')} over {format_duration(offset)}: {counted(len(alerts), 'alert')}.")
