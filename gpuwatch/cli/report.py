"""gpuwatch report"""

import os
import sys
import time
from typing import get_args

import click
import msgspec

from gpuwatch.cli.client import AGENT_FIRST, Client, NewClient, client_options
from gpuwatch.cli.options import json_option
from gpuwatch.cli.report_text import job_lines, usage_lines
from gpuwatch.errors import UserError
from gpuwatch.model.usage import Grouping, JobReport, UsageReport
from gpuwatch.usage.job_verdict import with_verdict
from gpuwatch.usage.periods import parse_period

# An epilog starts before the agent's next sample, which sees the job gone, and before its log has been explained.
_MAX_EPILOG_WAIT_SECONDS = 10
_POLL_SECONDS = 0.25


class _Session(msgspec.Struct):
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
    if as_csv:
        sys.stdout.buffer.write(client.get("/api/v1/usage", format="csv", **query))
        return
    usage = _usage_report(client, query)
    click.echo(msgspec.json.encode(usage) if as_json else "\n".join(usage_lines(usage)))


def _now(client: Client) -> float:
    """The time that `7d` or `monday` counts back from. A replay's clock stands at the end of its recording."""
    session = client.get_as("/api/v1/session", _Session)
    return session.now if session.mode == "replay" else time.time()


def _usage_report(client: Client, query: dict[str, str]) -> UsageReport:
    pages = client.get_pages("/api/v1/usage", UsageReport, **query)
    return msgspec.structs.replace(pages[0], rows=[row for page in pages for row in page.rows], next=None)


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
