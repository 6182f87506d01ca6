"""The time that a database's retention counts back from. It follows the wall clock, but not its jumps.

A clock that is wrongly set months ahead must not expire everything, and at a start it looks just like a long downtime.
So retention follows either only after the daemon has run for a week or two without the clock going back.
"""

from gpuwatch.store.database import Connection

# history.db has had this table since its first migration. The other databases add it.
CREATE_MARKS = "create table if not exists marks (name text primary key, value real not null) without rowid;"

_TRUST_JUMP_AFTER_SECONDS = 7 * 86400
# The clock is advanced at least hourly while the daemon runs, so any more between two readings is a jump or downtime.
_MAX_STEP_SECONDS = 3600
# With a retention of a few hours, one jump must still not expire most of the data.
_MAX_STEP_FRACTION_OF_RETENTION = 0.1


def advance(db: Connection, now: float, retention: float, oldest_row: str) -> float:
    """Returns the trusted time. It is ahead of `now` while the wall clock is set back, so expire by the earlier one.

    `oldest_row` is SQL for the time of the oldest row, where the clock starts in a file that has never had one.

    The mark `aged` is the trusted time, and advances only while the daemon runs. The mark `on_trial` is a reading of
    the wall clock from `tried_for` seconds of running ago, advanced in the same way. Once that reading is old enough,
    it replaces `aged`. If the clock has gone back meanwhile, the reading has gone back with it.
    """
    marks = dict(db.conn.execute("select name, value from marks where typeof(value) = 'real'"))
    if "aged" not in marks:
        (oldest,) = db.conn.execute(oldest_row).fetchone()
        marks["aged"] = min(now, oldest) if isinstance(oldest, int | float) else now
    max_step = min(_MAX_STEP_SECONDS, retention * _MAX_STEP_FRACTION_OF_RETENTION)
    passed = min(max(now - marks.get("clock", now), 0), max_step)
    aged: float = marks["aged"] + passed
    on_trial = min(now, marks.get("on_trial", now) + passed)
    tried_for = marks.get("tried_for", 0) + passed
    if tried_for >= _TRUST_JUMP_AFTER_SECONDS:
        aged, on_trial, tried_for = on_trial, now, 0
    marks = {"clock": now, "aged": aged, "on_trial": on_trial, "tried_for": tried_for}
    db.conn.executemany("insert or replace into marks values (?, ?)", marks.items())
    return aged
