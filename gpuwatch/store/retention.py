"""Retention and the size cap. Each step is one short transaction, and says whether there is more to do."""

import math

from gpuwatch.config.history import HistorySettings
from gpuwatch.store import retention_clock
from gpuwatch.store.database import Connection
from gpuwatch.store.tiers import EACH, TIERS, Tier
from gpuwatch.store.usage_tables import DAY, HOUR, PEAK_SECONDS, UsageWriter

_DEFAULT_CAP_BYTES = 250_000_000
_DEFAULT_CAP_BYTES_PER_EXTRA_NODE = 20_000_000
_MAX_ROWS_PER_DELETE = 2000
_MAX_PAGES_PER_VACUUM = 2000
_LARGE_ROW_BYTES = 4096
# This much of the cap is kept free. Without it, each minute's rows would go to the end of the file, and be written
# a second time when it is cut back.
_FREE_FRACTION_OF_CAP = 0.01
# At the cap, a crash loop's post-mortems must not push out the charts, and neither must the usage of many short jobs.
_MAX_POSTMORTEM_FRACTION = 0.2
_MIN_CHART_FRACTION = 0.4
# Usage this recent is deleted only after all charts, so that last week's report still works.
_PROTECTED_USAGE_SECONDS = 9 * DAY
_OLDEST_ROW = "select min(time) from (select min(start) time from received union select min(time) from postmortems)"


def read_marks(db: Connection) -> dict[str, float]:
    """For each table that has lost rows, the time from which it is still complete. Also the retention clock."""
    return dict(db.conn.execute("select name, value from marks"))


def _raise_mark(db: Connection, name: str, value: float) -> None:
    db.conn.execute(
        "insert into marks values (?, ?) on conflict (name) do update set value = max(value, excluded.value)",
        (name, value),
    )


def advance_clock(db: Connection, settings: HistorySettings, now: float) -> float:
    """The time that retention counts back from."""
    trusted = retention_clock.advance(db, now, settings.retention, _OLDEST_ROW)
    # A mark that a wrong clock left in the future would put its table out of use. A clock that is set back lowers none.
    db.conn.execute("update marks set value = ?1 where value > ?1", (max(now, trusted),))
    return min(now, trusted)


def expire(db: Connection, usage_writer: UsageWriter, settings: HistorySettings, now: float) -> bool:
    horizon, usage_horizon = now - settings.retention, now - max(settings.usage_retention, settings.retention)
    deleted = sum(_drop_samples(db, tier, max(horizon, now - tier.kept_for) - tier.seconds) for tier in TIERS)
    deleted += _drop_usage(db, usage_writer, HOUR, horizon - HOUR)
    deleted += _drop_usage(db, usage_writer, DAY, usage_horizon - DAY)
    deleted += db.conn.execute(
        "delete from postmortems where id in (select id from postmortems where time < ? limit 50)", (horizon,)
    ).rowcount
    return deleted > 0


def _drop_samples(db: Connection, tier: Tier, last_bucket: float, limit: int = _MAX_ROWS_PER_DELETE) -> int:
    oldest = f"from {tier.table} where bucket <= ? and not pending order by bucket limit {limit}"
    rows = db.conn.execute(f"select id, bucket {oldest}", (last_bucket,)).fetchall()
    if rows:
        db.conn.executemany(f"delete from {tier.table} where id = ?", [row[:1] for row in rows])
        _raise_mark(db, tier.table, rows[-1][1] + tier.seconds)
    return len(rows)


def _drop_usage(db: Connection, usage_writer: UsageWriter, span: int, last_start: float) -> int:
    """Deletes some rows of the oldest period, and the rows of `tenants` and `received` that only they needed."""
    (oldest,) = db.conn.execute(f"select min(start) from usage_{span}").fetchone()
    if oldest is None or oldest > last_start:
        return 0
    _raise_mark(db, f"usage_{span}", oldest + span)
    rows = db.conn.execute(
        f"select start, node, gpu, tenant from usage_{span} where start = ? limit {_MAX_ROWS_PER_DELETE}", (oldest,)
    ).fetchall()
    db.conn.executemany(f"delete from usage_{span} where start = ? and node = ? and gpu = ? and tenant = ?", rows)
    if span == DAY:
        usage_writer.clear_cache()
        db.conn.execute(f"delete from held_{PEAK_SECONDS} where start < ?", (oldest + span,))
        db.conn.execute("delete from received where stop < ?", (oldest + span,))
        db.conn.execute(
            f"delete from tenants where id in {EACH}"
            f" and not exists (select 1 from usage_{DAY} where tenant = tenants.id)",
            (str([user_job for *_, user_job in rows]),),
        )
    return len(rows)


def size_cap(db: Connection, settings: HistorySettings, now: float) -> int:
    recent = "select count(distinct node) from received where stop > ?"
    (nodes,) = db.conn.execute(recent, (now - settings.retention,)).fetchone()
    return settings.max_size or _DEFAULT_CAP_BYTES + _DEFAULT_CAP_BYTES_PER_EXTRA_NODE * max(0, nodes - 1)


def _number(db: Connection, sql: str) -> int:
    return int(db.conn.execute(sql).fetchone()[0] or 0)


def shrink(db: Connection, usage_writer: UsageWriter, cap: int, now: float) -> bool:
    """Deletes what matters least while the data exceeds the cap, then hands the room back to the disk."""
    page, pages, free = (_number(db, f"pragma {name}") for name in ("page_size", "page_count", "freelist_count"))
    excess = (pages - free) * page - int(cap * (1 - _FREE_FRACTION_OF_CAP))
    rows = min(_MAX_ROWS_PER_DELETE, max(50, excess // _LARGE_ROW_BYTES))
    if excess > 0 and _evict(db, usage_writer, cap, now, rows):
        return True
    # Free pages are soon used again, unless the cap or the retention was lowered.
    much_is_free = free >= max(pages // 4, _MAX_PAGES_PER_VACUUM)
    surplus = free if much_is_free else min(free, pages - cap // page)
    if surplus <= 0:
        return False
    # Python steps a statement that returns no columns only once, which frees one page.
    for _ in range(min(surplus, _MAX_PAGES_PER_VACUUM)):
        db.conn.execute("pragma incremental_vacuum(1)")
    return _number(db, "pragma freelist_count") < free


def _evict(db: Connection, usage_writer: UsageWriter, cap: int, now: float, rows: int) -> bool:
    def drop_usage(older_than: float) -> bool:
        return any(_drop_usage(db, usage_writer, span, now - older_than) for span in (HOUR, DAY))

    def buckets_kept(tier: Tier) -> float:
        first, last = (_number(db, f"select {end}(bucket) from {tier.table}") for end in ("min", "max"))
        return (last - first) / tier.seconds

    if _number(db, "select total(length(recording)) from postmortems") > cap * _MAX_POSTMORTEM_FRACTION:
        db.conn.execute("delete from postmortems where id = (select id from postmortems order by time limit 1)")
        return True
    chart_bytes = sum(_rough_size(db, tier) for tier in TIERS)
    if chart_bytes < cap * _MIN_CHART_FRACTION and drop_usage(_PROTECTED_USAGE_SECONDS):
        return True
    # The tier with the most buckets loses rows first. The tiers so keep about as many each, and fine detail goes first.
    longest_first = sorted(TIERS, key=buckets_kept, reverse=True)
    return any(_drop_samples(db, tier, math.inf, rows) for tier in longest_first) or drop_usage(2 * DAY)


def _rough_size(db: Connection, tier: Tier) -> int:
    """Estimates bytes without a scan. Rows are added at one end and deleted at the other, so the ids count them."""
    rows = _number(db, f"select (select max(id) from {tier.table}) - (select min(id) from {tier.table}) + 1")
    latest = f"select data from {tier.table} order by id desc limit 50"
    return rows * _number(db, f"select avg(length(data)) from ({latest})")
