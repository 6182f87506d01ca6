"""The tables of history.db. Add a migration to change a table, and never edit one that was released."""

from gpuwatch.store.database import Connection, Migrations

migrations = Migrations("history")

_SAMPLES = """
-- Rollups, merged to {0} s and compressed. `pending` rows are not yet part of the next tier.
create table samples_{0} (
    id integer primary key, bucket integer not null, node integer not null, pending integer not null, data blob not null
);
create index samples_{0}_by_time on samples_{0} (bucket, node);
create index samples_{0}_pending on samples_{0} (bucket, node) where pending;
"""

_USAGE = """
-- GPU-milliseconds. Each node also has a row with gpu 0 and tenant 0: there `held` is the time observed, and `joules`
-- all that its GPUs drew.
create table usage_{0} (
    start integer not null, node integer not null, gpu integer not null, tenant integer not null,
    held integer not null, used integer not null, idle integer not null, stalled integer not null,
    stray integer not null, unknown integer not null, busy integer not null, joules integer not null,
    peak_memory_mib integer, first_seen integer not null, last_seen integer not null,
    primary key (start, node, gpu, tenant)
) without rowid;
"""

# Release 0.1.0 neither reads nor writes these, so they may lack rows for any period.
ADDITIONS = """
create table if not exists gpu_models (gpu integer primary key, model text not null);
-- The GPU-milliseconds held on all nodes in each 5 minutes, which give the peak. An unknown model is the empty text.
create table if not exists held_300 (
    start integer not null, model text not null, held integer not null, primary key (start, model)
) without rowid;
"""


@migrations()
def create_history(db: Connection) -> None:
    db.executescript(
        """
        create table nodes (id integer primary key, name text not null unique);
        create table gpus (
            id integer primary key, node integer not null, uuid text not null, position integer not null,
            memory_total_mib integer, unique (node, uuid)
        );
        -- Each pair of a user and a job. An unknown one is the empty text, since a unique index does not compare nulls.
        create table tenants (
            id integer primary key, job_id text not null, job_kind text not null, user text not null,
            account text, array_id text, job_group text, job text, unique (job_id, job_kind, user)
        );
        create index tenants_by_array on tenants (array_id) where array_id is not null;
        create index tenants_by_group on tenants (job_group) where job_group is not null;
        -- The periods that have been counted, so that none is counted twice.
        create table received (
            node integer not null, run integer not null, start real not null, stop real not null,
            primary key (node, run, start)
        ) without rowid;
        create table postmortems (
            id text primary key, time real not null, node text not null, gpu_uuid text not null, user text,
            job_id text, postmortem text not null, recording blob not null
        );
        create index postmortems_by_time on postmortems (time, id);
        create index postmortems_by_job on postmortems (job_id);
        create index postmortems_by_node on postmortems (node, time);
        create table marks (name text primary key, value real not null) without rowid;
        """
        + "".join(_SAMPLES.format(seconds) for seconds in (10, 60, 600, 3600))
        + "".join(_USAGE.format(seconds) for seconds in (3600, 86400))
        + "create index usage_86400_by_tenant on usage_86400 (tenant);"
    )
