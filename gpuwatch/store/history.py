"""history.db: samples for charts, usage for reports, and post-mortems. The same on an agent and a hub."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path

from gpuwatch.config.settings import Settings
from gpuwatch.errors import StorageError
from gpuwatch.model.history import Rollup
from gpuwatch.model.postmortem import PostMortemRecord
from gpuwatch.store import postmortems, retention, tiers
from gpuwatch.store.checks import check_rollup
from gpuwatch.store.database import Connection, Database
from gpuwatch.store.repair import repair_json
from gpuwatch.store.schema import ADDITIONS, migrations
from gpuwatch.store.usage_tables import UsageWriter
from gpuwatch.store.usage_totals import TOTALS_SCHEMA, sum_ended_jobs, sum_past_day

log = logging.getLogger(__name__)

# A bucket is merged this long after it ends, when its rollups have usually arrived. A later one costs an extra row.
_MERGE_DELAY_SECONDS = 30
# Locks are not fair: without a pause, `maintain` would take the database again before a waiting writer woke.
_PAUSE_SECONDS = 0.001
# After an upgrade, summing a year of jobs takes a minute. With only that pause, a hub would store one push for each
# step, and refuse the rest.
_PAUSE_PER_SECOND_OF_WORK = 2
_BUSY_FOR_SECONDS_AFTER_WRITE = 1
# A rollup changes a few bytes in each of about ten pages, and each goes to the log whole. With SQLite's usual 4096
# a hub writes more than twice as much, and 512 gains little more.
_PAGE_SIZE = 1024


class History:
    """Safe to use from any thread."""

    def __init__(self, settings: Settings, database: Database, clock: Callable[[], float]) -> None:
        self.settings = settings.history
        self.database = database
        self.clock = clock
        self._usage_writer = UsageWriter()
        self._losses = 0
        self.problem: str | None = None  # why the latest write failed
        self._closing = threading.Event()
        self._written_at = -math.inf
        database.verify()
        # The retention clock is read before any row is written, and even in a run too short for a `maintain`.
        with suppress(StorageError), self._transaction() as db:
            retention.advance_clock(db, self.settings, clock())
        self.size_bytes = database.size()  # as of the last `maintain`, so that a scrape never waits for the disk

    def add(self, rollups: Sequence[Rollup], *, are_decoded: bool = False) -> bool:
        """True once all are committed; a repeat is skipped. False if the disk failed or hangs: try them again later.

        Raises ValueError, with nothing written, if any of them is malformed. `are_decoded` says that msgspec has
        checked their types, as it has for those in a push.
        """
        now = self.clock()
        for rollup in rollups:
            check_rollup(rollup, now, are_decoded)
        packed = [None if self.settings.prometheus else tiers.pack(rollup) for rollup in rollups]

        def write(db: Connection) -> None:
            for rollup, data in zip(rollups, packed, strict=True):
                node = self._usage_writer.node_id(db, rollup.node)
                if self._usage_writer.add(db, node, rollup) and data:
                    tiers.insert(db, tiers.TIERS[0], node, rollup.middle, data)

        return not rollups or self._write(write)

    def add_postmortem(self, record: PostMortemRecord) -> bool:
        """As `add`."""
        text = postmortems.checked_text(record.postmortem, self.clock())
        return self._write(lambda db: postmortems.insert(db, record, text))

    def maintain(self) -> None:
        """Merges, expires and shrinks, while `add` and queries go on. Call it about once a minute."""
        now = self.clock()
        try:
            with self._transaction() as db:
                retention_now = retention.advance_clock(db, self.settings, now)
                cap = retention.size_cap(db, self.settings, retention_now)
            for fine, coarse in pairwise(tiers.TIERS):
                self._repeat(partial(tiers.roll_up, fine=fine, coarse=coarse, before=now - _MERGE_DELAY_SECONDS))
            self._repeat(lambda db: retention.expire(db, self._usage_writer, self.settings, retention_now))
            shrink = partial(retention.shrink, usage_writer=self._usage_writer, cap=cap, now=retention_now)
            # On a full disk, shrinking must make room for the totals. They may then exceed the cap in turn.
            self._repeat(shrink)
            for step in (sum_past_day, sum_ended_jobs):
                self._repeat(partial(step, now=now), can_wait=True)
            self._repeat(shrink)
        except StorageError as error:
            self._note_failure(error)
        self.size_bytes = self.database.size()

    def reconfigure(self, settings: Settings) -> None:
        self.settings = settings.history

    def close(self) -> None:
        """Also ends a `maintain` in another thread, after its current transaction."""
        self._closing.set()
        self.database.close()

    def _repeat(self, step: Callable[[Connection], bool], can_wait: bool = False) -> None:
        """Work that `can_wait` leaves most of the time to agents' rollups, for as long as those keep coming."""
        while not self._closing.is_set():
            began = time.monotonic()
            with self._transaction() as db:
                if not step(db):
                    return
            gives_way = can_wait and began - self._written_at < _BUSY_FOR_SECONDS_AFTER_WRITE
            self._closing.wait((time.monotonic() - began) * _PAUSE_PER_SECOND_OF_WORK if gives_way else _PAUSE_SECONDS)

    @contextmanager
    def _transaction(self) -> Iterator[Connection]:
        with self.database.transaction() as db:
            self._forget_lost_ids()
            yield db

    def _forget_lost_ids(self) -> None:
        """Clears the cached row ids if rows were lost, to a rollback or to a corrupt file that was set aside."""
        if self._losses != self.database.losses:
            self._losses = self.database.losses
            self._usage_writer.clear_cache()

    def _write(self, work: Callable[[Connection], None]) -> bool:
        def write(db: Connection) -> None:
            self._forget_lost_ids()
            work(db)

        self._written_at = time.monotonic()
        try:
            self.database.commit(write)
        except StorageError as error:
            self._note_failure(error)
            return False
        if self.problem:
            log.warning("history is being written again")
            self.problem = None
        return True

    def _note_failure(self, error: StorageError) -> None:
        if not self.problem and not self._closing.is_set():
            log.warning("history is paused until it can be written: %s", error)
        self.problem = str(error)


def open_history(settings: Settings, data_dir: Path, clock: Callable[[], float] = time.time) -> History:
    """Raises UserError if a newer release wrote the file."""
    database = Database(
        data_dir / "history.db",
        migrations,
        additions=ADDITIONS + TOTALS_SCHEMA,
        page_size=_PAGE_SIZE,
        repair_json=repair_json,
    )
    return History(settings, database, clock)
