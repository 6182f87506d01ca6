from datetime import UTC, datetime, timedelta

from gpuwatch.daemon.schedule import PeriodicJob, Schedule


def test_a_clock_set_far_ahead_makes_one_run_due_and_not_one_for_each_interval():
    schedule = Schedule([PeriodicJob("idling", lambda: None, lambda: 60)])
    schedule.start()
    (job,) = schedule._scheduler.get_jobs()
    schedule.stop(timeout=0)
    later = datetime.now(UTC) + timedelta(days=1)
    (due,) = job._get_run_times(later)
    assert later < job.trigger.get_next_fire_time(due, later) <= later + timedelta(seconds=60)
    assert job.trigger.get_next_fire_time(due, due) == due + timedelta(seconds=60)
