"""Periodic work, on APScheduler."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from apscheduler.executors.pool import ThreadPoolExecutor
from apscheduler.schedulers.background import BackgroundScheduler
from apscheduler.triggers.interval import IntervalTrigger

log = logging.getLogger(__name__)

_MIN_CLOCK_STEP_SECONDS = 1


class PeriodicJob(NamedTuple):
    name: str
    run: Callable[[], object]
    every: Callable[[], float]  # returns the interval in seconds, and is called again after a reload
    at_once: bool = False  # otherwise it first runs after one interval


class _Every(IntervalTrigger):  # type: ignore[misc]
    """APScheduler lists every run that it missed, which after a clock is set years ahead takes all memory."""

    def get_next_fire_time(self, previous_fire_time: datetime | None, now: datetime) -> datetime:
        last, interval = previous_fire_time or now, timedelta(seconds=self.interval_length)
        return last + (max((now - last) // interval, 0) + 1) * interval


class Schedule:
    """Each periodic job has a thread to itself, so that a slow one delays no other."""

    def __init__(self, periodic_jobs: Sequence[PeriodicJob]) -> None:
        self._jobs = periodic_jobs
        self._busy = {job.name: threading.Lock() for job in periodic_jobs}
        self._failing: set[str] = set()
        self._offset = time.time() - time.monotonic()
        self._scheduler = BackgroundScheduler(
            timezone=UTC,
            executors={"default": ThreadPoolExecutor(len(periodic_jobs) or 1)},
            job_defaults={"misfire_grace_time": None, "coalesce": True, "max_instances": 1},
        )
        # APScheduler warns of each run that it skips while the last is still going. Such skips are intended.
        logging.getLogger("apscheduler").setLevel(logging.ERROR)

    def start(self) -> None:
        self._scheduler.start()
        self.reschedule()

    def reschedule(self) -> None:
        for job in self._jobs:
            first = datetime.now(UTC) + timedelta(seconds=0 if job.at_once else job.every())
            self._scheduler.add_job(
                self._run,
                _Every(seconds=job.every(), timezone=UTC),
                [job],
                id=job.name,
                next_run_time=first,
                replace_existing=True,
            )

    def follow_clock(self) -> None:
        """APScheduler plans by the wall clock, so a step back of an hour would pause every periodic job for an hour."""
        previous, self._offset = self._offset, time.time() - time.monotonic()
        if abs(self._offset - previous) > _MIN_CLOCK_STEP_SECONDS:
            log.warning("the clock stepped by %+.0f s", self._offset - previous)
            self.reschedule()

    def stop(self, timeout: float) -> None:
        """Waits that long, in all, for the periodic jobs that are running."""
        self._scheduler.shutdown(wait=False)
        deadline = time.monotonic() + timeout
        for busy in self._busy.values():
            busy.acquire(timeout=max(deadline - time.monotonic(), 0))

    def _run(self, job: PeriodicJob) -> None:
        if not self._busy[job.name].acquire(blocking=False):
            return
        try:
            job.run()
            self._failing.discard(job.name)
        except Exception:
            if job.name not in self._failing:
                log.exception("%s failed, and will be tried again", job.name)
            self._failing.add(job.name)
        finally:
            self._busy[job.name].release()
