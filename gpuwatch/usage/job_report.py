"""What history.db knows of one job."""

import json
from collections.abc import Container
from functools import reduce

from gpuwatch.config.settings import Settings
from gpuwatch.model.job import Job
from gpuwatch.model.usage import JobGpu, JobReport, Usage
from gpuwatch.store import postmortems, user_jobs
from gpuwatch.store.database import Connection
from gpuwatch.store.tiers import EACH
from gpuwatch.store.usage_tables import DAILY_USAGE_BY_USER_JOB
from gpuwatch.store.usage_totals import MODEL
from gpuwatch.text import MIB
from gpuwatch.usage.sums import Sums, hours, sums_sql

_MAX_POSTMORTEMS = 100


def stored_report(
    db: Connection, job_id: str, settings: Settings, only: Container[str] | None = None
) -> JobReport | None:
    """The job as if it had ended, with no findings or verdict. Its post-mortems may quote its private log.

    Where `job_id` stands for several jobs, `only` picks some of them by their ids.
    """
    owners = [owner for owner in user_jobs.find_job(db, job_id.strip()) if only is None or owner.job.id in only]
    prices = settings.prices
    rows = db.conn.execute(
        f"select name, position, uuid, {MODEL}, min(first_seen), max(last_seen), max(peak_memory_mib),"
        f" memory_total_mib, {sums_sql(db, prices, MODEL)}"
        f" from {DAILY_USAGE_BY_USER_JOB} join gpus on gpus.id = u.gpu join nodes on nodes.id = u.node"
        f" where tenant in {EACH} group by u.gpu order by name, position",
        (json.dumps([owner.id for owner in owners]),),
    )
    gpus, parts = [], []
    for node, index, uuid, model, first, last, peak, total, *sums in rows:
        parts.append(Sums(*sums))
        gpus.append(
            JobGpu(
                node=node,
                gpu=index,
                uuid=uuid,
                model=model or None,
                first_seen=first,
                last_seen=last,
                peak_memory=peak and peak * MIB,
                memory_total=total and total * MIB,
                held_hours=hours(parts[-1].held),
                mean_utilization=parts[-1].utilization,
            )
        )
    if not gpus:
        return None
    jobs = list({(job.kind, job.id): job for _, _, job in owners}.values())
    return JobReport(
        id=job_id,
        jobs=jobs,
        users=sorted({owner.user for owner in owners if owner.user}),
        running=False,
        ended=True,
        first_seen=min(gpu.first_seen for gpu in gpus),
        last_seen=max(gpu.last_seen for gpu in gpus),
        peak_memory=max((gpu.peak_memory for gpu in gpus if gpu.peak_memory is not None), default=None),
        usage=Usage(**reduce(Sums.plus, parts).usage_fields(prices)),
        gpus=gpus,
        findings=[],
        postmortems=postmortems.of_jobs(db, [job.id for job in jobs])[:_MAX_POSTMORTEMS],
        currency=prices.currency if prices.any_set else None,
        low_utilization_percent=_low_utilization_percent(jobs[-1], settings),
    )


def _low_utilization_percent(job: Job, settings: Settings) -> float:
    """The verdict follows the overrides, as the alert does."""
    is_off = settings.overrides.is_off("low_utilization", job)
    return 0 if is_off else settings.for_job(job).efficiency.low_utilization_percent


def nodes_last_seen_with(db: Connection, report: JobReport) -> set[str]:
    """The nodes whose latest record still has the job, so that nothing shows that it has ended there."""
    nodes = json.dumps(list({gpu.node for gpu in report.gpus}))
    latest = dict(
        db.conn.execute(
            f"select name, max(stop) from nodes join received on node = id where name in {EACH} group by id", (nodes,)
        )
    )
    return {gpu.node for gpu in report.gpus if gpu.last_seen >= int(latest.get(gpu.node, 0))}
