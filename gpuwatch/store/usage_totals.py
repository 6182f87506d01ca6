"""Keeps the sums of the daily usage rows for each job and for each node's day, so that long reports read fewer rows.

The sums are only a shortcut. Triggers delete a sum when a row under it changes, even while release 0.1.0 writes the
file, and reports read the daily rows wherever a sum is missing. So no report depends on when the sums were taken.
"""

import json

from gpuwatch.store.database import Connection
from gpuwatch.store.tiers import EACH, floor_to
from gpuwatch.store.usage_tables import DAILY_USAGE_BY_USER_JOB, DAY
from gpuwatch.text import natural_order

SUMMED_COLUMNS = ("held", "used", "idle", "stalled", "stray", "unknown", "busy", "joules")
# The model of `u`, a row of usage. An unknown one is the empty text.
MODEL = "coalesce((select model from gpu_models where gpu = u.gpu), '')"

# This many jobs take some tens of milliseconds, for which agents' pushes wait.
_MAX_JOBS_PER_TRANSACTION = 2000
_COLUMNS = ", ".join(f"{column} integer not null" for column in SUMMED_COLUMNS)
_SUMS = ", ".join(f"total({column})" for column in SUMMED_COLUMNS)

# The condition is checked for each row that a push changes, so it costs one look-up while the job runs. `or ignore`
# cannot replace it, because an upsert overrides that in the triggers that it fires.
_ON_CHANGE = f"""
create trigger if not exists usage_{DAY}_{{event}} after {{event}} on usage_{DAY} when {{row}}.tenant begin
    delete from node_totals where start = {{row}}.start;
    insert into unsummed_jobs select {{row}}.tenant
    where not exists (select 1 from unsummed_jobs where tenant = {{row}}.tenant);
end;
"""
_ROWS_OF_GPU = f"""from usage_{DAY} where gpu = new.gpu and node = (select node from gpus where id = new.gpu)
    and start in (select start from usage_{DAY} where gpu = 0 and node = (select node from gpus where id = new.gpu))"""

TOTALS_SCHEMA = f"""
begin;
-- All the daily rows of one row of `tenants`, which lie on the days from `first_start` to `last_start`. `model` is
-- null where the sums cannot stand for the job: it ran on several models, had several users, or has no id.
create table if not exists job_totals (
    tenant integer primary key, first_start integer not null, last_start integer not null, model text, {_COLUMNS},
    name text not null, name_order text not null
);
create index if not exists job_totals_by_name on job_totals (name_order);
-- The rows of `tenants` that `job_totals` lacks.
create table if not exists unsummed_jobs (tenant integer primary key);
-- What all jobs held on one node and model in one day. A day has all of its rows here, or none.
-- The rows of node 0 are the sums of all nodes.
create table if not exists node_totals (
    start integer not null, node integer not null, model text not null, {_COLUMNS}, primary key (start, node, model)
) without rowid;
create index if not exists usage_{DAY}_of_nodes on usage_{DAY} (node, start, held, joules, gpu) where gpu = 0;
create index if not exists tenants_by_user on tenants (user);

insert or ignore into unsummed_jobs select id from tenants
where not exists (select 1 from sqlite_master where name = 'job_unsummed');
create trigger if not exists job_unsummed after insert on unsummed_jobs begin
    delete from job_totals where tenant = new.tenant;
end;
{_ON_CHANGE.format(event="insert", row="new")}
{_ON_CHANGE.format(event="update", row="new")}
{_ON_CHANGE.format(event="delete", row="old")}
create trigger if not exists job_gains_user after insert on tenants begin
    insert into unsummed_jobs select id from tenants where job_id = new.job_id and job_kind = new.job_kind
    and not exists (select 1 from unsummed_jobs where tenant = id);
end;
-- Release 0.1.0 recorded no models, so a GPU may have a past when its model becomes known.
create trigger if not exists gpu_changes_model before insert on gpu_models
when new.model is not (select model from gpu_models where gpu = new.gpu) begin
    delete from node_totals where start in (select start {_ROWS_OF_GPU});
    insert into unsummed_jobs select distinct tenant {_ROWS_OF_GPU} and +tenant not in unsummed_jobs;
end;
commit;
"""

_SUM_JOBS = f"""
insert into job_totals
select t.id, min(start), max(start),
    case when t.job_id != '' and min({MODEL}) = max({MODEL})
        and (select count(*) from tenants where job_id = t.job_id and job_kind = t.job_kind) = 1 then min({MODEL}) end,
    {_SUMS}, t.job_id, chosen.value
from json_each(?) chosen cross join tenants t on t.id = cast(chosen.key as integer)
cross join {DAILY_USAGE_BY_USER_JOB} on u.tenant = t.id group by t.id
"""


def sum_ended_jobs(db: Connection, now: float) -> bool:
    """Sums some of the jobs that have no row for today, and returns whether there may be more."""
    (chosen,) = db.conn.execute(
        "select json_group_array(json_array(tenant, job_id)) from ("
        " select j.tenant, job_id from unsummed_jobs j left join tenants on id = j.tenant where not exists"
        f" (select 1 from {DAILY_USAGE_BY_USER_JOB} where u.tenant = j.tenant and start >= ?) limit ?)",
        (floor_to(now, DAY), _MAX_JOBS_PER_TRANSACTION),
    ).fetchone()
    orders = {tenant: natural_order(job_id or "") for tenant, job_id in json.loads(chosen)}
    db.conn.execute(_SUM_JOBS, (json.dumps(orders),))
    db.conn.execute(f"delete from unsummed_jobs where tenant in {EACH}", (json.dumps(list(orders)),))
    return len(orders) == _MAX_JOBS_PER_TRANSACTION


def sum_past_day(db: Connection, now: float) -> bool:
    """Sums the latest day before today that lacks its sums, and returns whether there was one."""
    (day,) = db.conn.execute(
        f"with recursive days (day) as (select max(start) from usage_{DAY} where start < ? union all"
        f" select (select max(start) from usage_{DAY} where start < day) from days where day is not null)"
        " select (select day from days where not exists (select 1 from node_totals where start = day)"
        f" and exists (select 1 from usage_{DAY} where start = day and +tenant))",
        (floor_to(now, DAY),),
    ).fetchone()
    db.conn.execute(
        f"insert into node_totals select start, node, {MODEL}, {_SUMS} from usage_{DAY} u"
        " where start = ? and +tenant group by 2, 3",
        (day,),
    )
    db.conn.execute(
        f"insert into node_totals select start, 0, model, {_SUMS} from node_totals where start = ? group by model",
        (day,),
    )
    return day is not None
