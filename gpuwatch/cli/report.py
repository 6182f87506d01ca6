"""gpuwatch report"""

import os
import sys
import time
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import get_args

import click
import msgspec

from gpuwatch.cli.client import AGENT_FIRST, PAGE_SIZE, Client, NewClient, Refused, client_options
from gpuwatch.cli.options import json_option
from gpuwatch.cli.report_text import job_lines, usage_lines
from gpuwatch.errors import UserError
from gpuwatch.model.usage import Grouping, JobReport, UsageReport
from gpuwatch.usage.job_verdict import with_verdict
from gpuwatch.usage.periods import parse_period

# An epilog starts before the agent's next sample, which sees the job gone, and before its log has been explained.
_MAX_EPILOG_WAIT_SECONDS = 10
_POLL_SECONDS = 0.25
# A hub sorts all of a report before it answers, and may first have to finish other people's.
_USAGE_TIMEOUT_SECONDS = 300


class _ServerClock(msgspec.Struct):
    mode: str
    now: float


@click.command("report")
@click.option(
    "--by", type=click.Choice(get_args(Grouping), case_sensitive=False), help="What a row is. [default: user]"
)
@click.option("--since", metavar="TIME", help="Such as 12h, 30d, monday or 2026-03-01. [default: 7d]")
@click.option("--until", metavar="TIME", help="A date stands for the start of that day. [default: now]")
@click.option("--user", metavar="NAME", help="Count only this user.")
@click.option("--account", metavar="NAME", help="Count only this account.")
@click.option("--partition", metavar="NAME", help="Count only this Slurm partition.")
@click.option("--namespace", metavar="NAME", help="Count only this Kubernetes namespace.")
@click.option("--workload", metavar="NAME", help="Count only this workload, as NAME or NAMESPACE/NAME.")
@click.option("--node", metavar="NAME", help="Count only this node.")
@click.option("--model", metavar="NAME", help="Count only this GPU model, such as H100.")
@click.option("--sort", metavar="COLUMN", help="Such as name, or -wasted for the largest first. [default: -held]")
@click.option("--job", metavar="ID", help="Tell what became of one job: a verdict, its figures and advice.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@json_option
@client_options(AGENT_FIRST)
def command(job: str | None, as_csv: bool, as_json: bool, new_client: NewClient, **selection: str | None) -> None:
    """Show GPU-hours held, used and wasted and their cost, or what became of a job."""
    query = {name: value for name, value in selection.items() if value is not None}
    if as_csv and as_json:
        raise UserError("choose one of --csv and --json")
    if empty := [name for name, value in (query | {"job": job}).items() if value is not None and not value.strip()]:
        raise UserError(f"--{empty[0]} is empty")
    if job is not None:
        if query or as_csv:
            raise UserError(f"--job covers the job's whole life, and does not go with --{next(iter(query), 'csv')}")
        report = _job_report(new_client(), job)
        click.echo(msgspec.json.encode(report) if as_json else "\n".join(job_lines(report)))
        return
    client = new_client()
    # Read here, so that a date is in the time zone of the person who typed it.
    since, until = parse_period(query.get("since", "7d"), query.get("until", "now"), _now(client))
    query |= {"since": f"{since:.0f}", "until": f"{until:.0f}" if "until" in query else "now"}
    client.timeout = _USAGE_TIMEOUT_SECONDS
    if as_csv:
        client.download("/api/v1/usage", sys.stdout.buffer.write, format="csv", **query)
    elif as_json:
        sys.stdout.buffer.writelines(_as_json(_usage_pages(client, query)))
    else:
        lines = usage_lines(_usage_pages(client, query))
        while some := list(islice(lines, PAGE_SIZE)):
            click.echo("\n".join(some))


def _now(client: Client) -> float:
    """The time that `7d` or `monday` counts back from. A replay's clock stands at the end of its recording."""
    session = client.get_as("/api/v1/session", _ServerClock)
    return session.now if session.mode == "replay" else time.time()


def _usage_pages(client: Client, query: dict[str, str]) -> Iterator[UsageReport]:
    """Each page is fetched when the one before has been printed, so a million rows need little memory."""
    fetch = partial(client.get_as, "/api/v1/usage", UsageReport, limit=PAGE_SIZE, **query)
    try:
        page = fetch(snapshot=True)
    except Refused as error:
        if "'snapshot'" not in str(error):  # release 0.1.0's servers refuse the parameter
            raise
        page = fetch()
    yield page
    while page.next:
        yield (page := fetch(cursor=page.next))


def _as_json(pages: Iterator[UsageReport]) -> Iterator[bytes]:
    """One report with the rows of all pages."""
    first = next(pages)
    # No text can pass for the empty list, since the quotes inside a text are escaped.
    head, _, tail = msgspec.json.encode(msgspec.structs.replace(first, rows=[], next=None)).partition(b'"rows":[]')
    yield head + b'"rows":[' + msgspec.json.encode(first.rows)[1:-1]
    yield from (b"," + msgspec.json.encode(page.rows)[1:-1] for page in pages if page.rows)
    yield b"]" + tail + b"\n"


def _job_report(client: Client, job: str) -> JobReport:
    def fetch() -> JobReport:
        report = client.get_as("/api/v1/usage/job", JobReport, id=job)
        # Release 0.1.0's servers give only the figures.
        return report if report.verdict else with_verdict(msgspec.structs.replace(report, ended=not report.running))

    report = fetch()
    if (report.ended and _is_settled(report)) or not os.environ.get("SLURM_SCRIPT_CONTEXT", "").startswith("epilog"):
        return report
    deadline = time.monotonic() + _MAX_EPILOG_WAIT_SECONDS
    while not _is_settled(fetch()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    # The live view changes a moment before the sample is stored.
    time.sleep(_POLL_SECONDS)
    report = fetch()
    # The epilog's own job has ended, though the agent may still list its reservation, or a rank on a slower node.
    if [each.id for each in report.jobs] == [os.environ.get("SLURM_JOB_ID")]:
        return with_verdict(msgspec.structs.replace(report, running=False, ended=True, silent_nodes=[]))
    return report


def _is_settled(report: JobReport) -> bool:
    return not report.running and not report.awaiting_log
