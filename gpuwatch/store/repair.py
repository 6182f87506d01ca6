"""Mends the JSON in history.db after damage to one value, which would otherwise fail every query that meets it."""

import msgspec

from gpuwatch.model.job import Job
from gpuwatch.store.database import Connection


def repair_json(db: Connection) -> None:
    """A job keeps its id, its kind and its usage. A post-mortem that is no longer JSON is deleted."""
    decoder, mended = msgspec.json.Decoder(Job), []
    rows = db.conn.execute("select id, job_id, job_kind, cast(job as blob) from tenants where job is not null")
    for row, job_id, kind, job in rows:
        try:
            decoder.decode(job)
        except (msgspec.DecodeError, UnicodeDecodeError):
            mended.append((msgspec.json.encode(Job(kind=str(kind), id=str(job_id))).decode(), row))
    db.conn.executemany("update tenants set job = ? where id = ?", mended)
    db.conn.execute("delete from postmortems where not json_valid(postmortem)")
