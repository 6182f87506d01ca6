import itertools
import math
import random
import tracemalloc
from contextlib import closing

import msgspec
import pytest
from msgspec.structs import replace

from gpuwatch.charts.queries import Window, gpu_history, job_history
from gpuwatch.config.settings import Settings
from gpuwatch.model.history import HostRollup
from gpuwatch.model.host_use import JobHostUse
from gpuwatch.model.postmortem import PostMortemRecord
from gpuwatch.store import postmortems
from gpuwatch.store.history import open_history
from gpuwatch.store.tiers import TIERS
from gpuwatch.text import GIB, MIB
from tests.store.building import (
    DAY,
    HOUR,
    MIDNIGHT,
    gpu,
    holds,
    live_until,
    postmortem,
    report,
    rolled_up,
    settings_with,
    steady,
    usage,
)
from tests.support.disks import fill_disk


def memory(history, since, until, points=1000):
    chart = gpu_history(history, "node1", "0", Window(since, until, points))
    return chart.gpu and chart.gpu.readings["memory_used"]


def stored(history):
    with history.database.reading() as db:
        return [db[tier.table].count for tier in TIERS]


def listed(history, **filters):
    with history.database.reading() as db:
        return [each.id for each in postmortems.search(db, **{"limit": 1000} | filters).postmortems]


def test_a_repeat_is_not_counted_in_any_order_nor_after_a_restart(tmp_path, clock):
    rollups = steady(MIDNIGHT, 360)
    for seed in range(3):
        with closing(open_history(Settings(), tmp_path, clock)) as history:
            offered = random.Random(seed).choices(rollups, k=30) + rollups[seed::3]
            assert all(history.add([rollup]) for rollup in offered)
    with closing(open_history(Settings(), tmp_path, clock)) as history, history.database.reading() as db:
        assert db["received"].count == 1
        assert db["samples_10"].count == 36
        assert db.execute("select held from usage_86400").fetchall() == [(360_000,)] * 2


def test_a_brief_peak_and_a_late_stretch_show_in_every_tier(history):
    sizes = [79 if step == 400 else 10 for step in range(1, 1081)]
    rollups = rolled_up(report(MIDNIGHT + 10 * n, [gpu(holds(1, gib))], elapsed=10) for n, gib in enumerate(sizes, 1))

    def check_every_tier():
        for tier in TIERS:
            length = min(1000 * tier.seconds, 12 * HOUR)
            band = memory(history, MIDNIGHT, MIDNIGHT + length, points=length // tier.seconds)
            recorded = band.max[: 3 * HOUR // tier.seconds]
            assert sorted(recorded) == [10 * GIB] * (len(recorded) - 1) + [79 * GIB]
            assert max(filter(None, band.mean)) == pytest.approx((10 + 69 * 10 / tier.seconds) * GIB, abs=MIB)

    history.add(rollups[:333] + rollups[777:])
    history.maintain()
    assert memory(history, MIDNIGHT, MIDNIGHT + 3 * HOUR, points=18).max.count(None) == 6
    history.add(rollups[333:777])
    check_every_tier()
    history.maintain()
    check_every_tier()
    assert stored(history)[-1] == 5


def test_a_job_s_use_of_its_hosts_is_summed_over_nodes_and_keeps_its_peak_in_every_tier(history):
    def reading(step):
        own = JobHostUse(job_id="1", cpus_used=1.5, io_wait=100 * (step % 2), ram_used=(30 if step == 7 else 2) * GIB)
        return own, JobHostUse(job_id="2", cpus_used=40)

    for node in ("node1", "node2"):
        cards = [gpu(holds(1), holds(2))]
        history.add(
            rolled_up(report(MIDNIGHT + 5 * n, cards, elapsed=5, node=node, host_use=reading(n)) for n in range(1, 721))
        )
    history.maintain()
    for tier in TIERS:
        host = job_history(history, "1", Window(MIDNIGHT, MIDNIGHT + 12 * tier.seconds, 12)).host
        assert (host.overall_mean.cpus_used, host.overall_mean.io_wait, host.overall_max.ram_used) == (3, 50, 60 * GIB)
        assert (host.mean["cpus_used"][0], host.overall_mean.ram_limit, "ram_limit" in host.max) == (3, None, False)


def test_a_bucket_is_merged_once_when_it_has_ended(history, clock):
    for rollup in steady(MIDNIGHT, 21 * 60):
        clock.now = rollup.end
        history.add([rollup])
        history.maintain()
    assert stored(history) == [126, 20, 2, 0]


def test_history_goes_on_when_the_clock_steps_back_an_hour(history):
    times = [*range(60, HOUR + 1, 60)] * 2
    cards = [gpu(holds(1, gib=10))] * 60 + [gpu(holds(1, gib=30))] * 60
    history.add(rolled_up(report(MIDNIGHT + time, [card], elapsed=60) for time, card in zip(times, cards, strict=True)))
    history.maintain()
    assert usage(history).total.held_hours == 2
    assert set(memory(history, MIDNIGHT, MIDNIGHT + HOUR, points=60).max) == {30 * GIB}


def test_a_leap_of_the_clock_wipes_nothing_even_across_a_restart(tmp_path, history, clock):
    history.add(steady(MIDNIGHT, HOUR, every=60))
    history.add_postmortem(postmortem("kept"))
    history.maintain()
    before = stored(history)
    history.close()
    clock.now += 3650 * DAY
    with closing(open_history(Settings(), tmp_path, clock)) as history:
        for _ in range(60):
            clock.now += 60
            history.maintain()
        assert (stored(history), listed(history), usage(history).total.held_hours) == (before, ["kept"], 1)


def test_retention_recovers_from_a_first_start_in_1970(history, clock):
    history.reconfigure(settings_with(retention=DAY))
    clock.now = 1000
    history.maintain()
    clock.now = MIDNIGHT + HOUR
    history.add(steady(MIDNIGHT, HOUR, every=600))
    live_until(history, clock, MIDNIGHT + 15 * DAY)
    assert stored(history) == [0, 0, 0, 0]


def test_a_flood_of_short_jobs_cannot_push_the_charts_out_of_the_cap(history, clock):
    history.reconfigure(settings_with(max_size=MIB))
    for day in range(40, 10, -1):
        crowd = gpu(*(holds(day * 1000 + pid, gib=0.1) for pid in range(300)))
        history.add(steady(MIDNIGHT - day * DAY, 10, [crowd]))
    history.add(steady(MIDNIGHT, HOUR))
    history.maintain()
    assert memory(history, MIDNIGHT, MIDNIGHT + HOUR).max == [10 * GIB] * 360
    assert usage(history, "job", MIDNIGHT - 11 * DAY).next
    assert usage(history, "job", 0, MIDNIGHT - 39 * DAY).rows == []
    history.close()
    assert history.database.size() <= MIB


def test_fine_tiers_expire_first_then_charts_then_usage(history, clock):
    history.reconfigure(settings_with(retention=4 * DAY, usage_retention=6 * DAY))
    rollups = steady(MIDNIGHT, HOUR, every=60)
    history.add(rollups)
    history.add_postmortem(postmortem("old"))

    live_until(history, clock, MIDNIGHT + 3 * DAY)
    assert stored(history) == [0, 60, 6, 1]
    assert memory(history, MIDNIGHT, MIDNIGHT + HOUR).max == [10 * GIB] * 60

    live_until(history, clock, MIDNIGHT + 5 * DAY)
    history.add(rollups)
    assert (stored(history), listed(history)) == ([0, 0, 0, 0], [])
    by_day = usage(history, "user", MIDNIGHT + 600, MIDNIGHT + HOUR)
    assert (by_day.total.held_hours, by_day.since, by_day.until) == (1, MIDNIGHT, MIDNIGHT + DAY)

    live_until(history, clock, MIDNIGHT + 9 * DAY)
    with history.database.reading() as db:
        assert [db[table].count for table in ("usage_86400", "tenants", "received")] == [0, 0, 0]


def test_the_size_cap_takes_the_finest_detail_and_gives_the_room_back(history):
    noise = random.Random(1)
    for hour in range(12):
        cards = [gpu(holds(n, noise.uniform(1, 70), noise.uniform(1, 99)), index=n) for n in range(8)]
        history.add(steady(MIDNIGHT + hour * HOUR, HOUR, cards, every=20))
    history.maintain()
    assert history.size_bytes == history.database.size() > 2 * MIB
    history.reconfigure(settings_with(max_size=MIB))
    history.maintain()
    assert 0 < stored(history)[0] < 2160
    assert None not in memory(history, MIDNIGHT, MIDNIGHT + HOUR).max
    assert usage(history).total.held_hours == 96
    history.close()
    assert 0.7 * MIB < history.database.size() <= MIB


(GOOD,) = steady(MIDNIGHT, 10)


def with_row(name, **fields):
    return replace(GOOD, **{name: (replace(getattr(GOOD, name)[0], **fields),)})


@pytest.mark.parametrize(
    "bad",
    [
        replace(GOOD, node=""),
        replace(GOOD, node="a\nb"),
        replace(GOOD, node="\ud800"),
        replace(GOOD, run=1 << 63),
        replace(GOOD, start=math.nan),
        replace(GOOD, start=math.inf, end=math.inf),
        replace(GOOD, end=GOOD.start - 1),
        replace(GOOD, start=0),
        replace(GOOD, start=GOOD.start + 9 * DAY, end=GOOD.end + 9 * DAY),
        replace(GOOD, gpus=GOOD.gpus * 2),
        replace(GOOD, usage=GOOD.usage * 2),
        replace(GOOD, processes=GOOD.processes * 5000),
        replace(GOOD, user_jobs=()),
        replace(GOOD, hosts=(HostRollup(9, 1000, (1,), (1,)),)),
        replace(GOOD, hosts=(HostRollup(0, 10**9, (1,), (1,)),)),
        with_row("gpus", high=(1,)),
        with_row("gpus", mean=("x",) * 7),
        with_row("gpus", milliseconds=10**9),
        with_row("gpus", joules=10**9),
        with_row("processes", gpu=-1),
        with_row("processes", gpu=1),
        with_row("processes", memory_mib=1 << 70),
        with_row("usage", idle=5000),
        with_row("user_jobs", job=replace(GOOD.user_jobs[0].job, name="x" * 2000)),
    ],
)
def test_a_malformed_rollup_is_refused_with_all_that_came_with_it(history, bad):
    with pytest.raises(ValueError, match="malformed rollup"):
        history.add([GOOD, bad])
    assert stored(history)[0] == 0
    assert history.add([GOOD])


def test_a_full_disk_pauses_history_and_it_resumes_with_nothing_counted_twice(small_disk, clock):
    with closing(open_history(Settings(), small_disk, clock)) as history:
        history.add(steady(MIDNIGHT, 360, node="node0"))
        ballast, rollups = fill_disk(small_disk), steady(MIDNIGHT, 360)
        assert not history.add(rollups)
        assert not history.add_postmortem(postmortem("waits"))
        history.maintain()
        assert "full" in history.problem
        assert usage(history).total.held_hours == 0.1
        ballast.unlink()
        assert history.add(rollups)
        assert history.problem is None
        assert [(row.name, row.held_hours) for row in usage(history, "node").rows] == [("node0", 0.1), ("node1", 0.1)]


def test_after_a_restart_on_a_full_disk_history_is_read_and_resumes(small_disk, clock):
    with closing(open_history(Settings(), small_disk, clock)) as history:
        history.add(steady(MIDNIGHT, 360))
    ballast, rollups = fill_disk(small_disk), steady(MIDNIGHT + HOUR, 360)
    with closing(open_history(Settings(), small_disk, clock)) as history:
        assert not history.add(rollups)
        history.maintain()
        assert usage(history).total.held_hours == 0.1
        assert memory(history, MIDNIGHT, MIDNIGHT + 360).max == [10 * GIB] * 36
        ballast.unlink()
        assert history.add(rollups)
        assert usage(history).total.held_hours == 0.2


def test_a_rollup_costs_the_log_little(history):
    log = history.database.path.with_name("history.db-wal")
    rollups = steady(MIDNIGHT, 1000, [gpu(holds(n), index=n) for n in range(8)])
    before = log.stat().st_size
    assert all(history.add([rollup]) for rollup in rollups)
    assert 0 < (log.stat().st_size - before) / len(rollups) < 12_000


def test_history_starts_afresh_beside_a_file_that_was_damaged_while_open(history):
    history.add(steady(MIDNIGHT, 360))
    with history.database.transaction() as db:
        db.execute("pragma writable_schema = on")
        db.execute("update sqlite_master set rootpage = 2 where name = 'samples_10'")
        db.execute("pragma schema_version = 999")
    rollups = steady(MIDNIGHT + HOUR, 360)
    assert not history.add(rollups)
    assert history.add(rollups)
    assert len(history.database.set_aside) == 1
    assert [(row.name, row.held_hours) for row in usage(history).rows] == [("user1", 0.1)]


def test_a_damaged_row_costs_only_its_own_seconds(history):
    history.add(steady(MIDNIGHT, 60))
    with history.database.transaction() as db:
        db.execute("update samples_10 set data = x'0102' where id = 2")
    history.maintain()
    assert [bool(value) for value in memory(history, MIDNIGHT, MIDNIGHT + 30).max] == [True, False, True]


def test_with_prometheus_usage_is_kept_and_samples_are_not(history):
    history.reconfigure(settings_with(prometheus="http://127.0.0.1:1"))
    history.add(steady(MIDNIGHT, 360))
    assert (stored(history), usage(history).total.held_hours) == ([0, 0, 0, 0], 0.1)


def test_postmortems_are_kept_once_and_a_crash_loop_pushes_out_only_its_own(history):
    history.add_postmortem(postmortem("elsewhere", node="node2"))
    for number in [*range(postmortems.MAX_PER_NODE + 5), 204, 0]:
        assert history.add_postmortem(postmortem(str(number), MIDNIGHT + number))
    assert listed(history) == [*map(str, range(204, 4, -1)), "elsewhere"]


def test_one_users_crash_loop_leaves_another_users_postmortem_on_the_same_node(history):
    old = postmortem("another user's").postmortem
    old = msgspec.structs.replace(old, victim=msgspec.structs.replace(old.victim, user="user2"))
    history.add_postmortem(PostMortemRecord(old, b""))
    for number in range(1, postmortems.MAX_PER_NODE + 5):
        history.add_postmortem(postmortem(str(number), MIDNIGHT + number))
    assert listed(history) == [*map(str, range(204, 5, -1)), "another user's"]


def test_recordings_cannot_push_the_charts_out_of_the_cap(history):
    history.reconfigure(settings_with(max_size=MIB))
    history.add(steady(MIDNIGHT, 600))
    for number in range(20):
        history.add_postmortem(postmortem(str(number), MIDNIGHT + number, recording=bytes(100_000)))
    history.maintain()
    assert stored(history)[0] == 60
    assert "19" in listed(history)
    assert "0" not in listed(history)


@pytest.mark.parametrize("bad", [postmortem(""), postmortem("a/b"), postmortem("x", math.nan), postmortem("x", 1e99)])
def test_a_malformed_postmortem_is_refused(history, bad):
    with pytest.raises(ValueError, match="malformed post-mortem"):
        history.add_postmortem(bad)


def test_merging_a_storm_of_short_processes_takes_little_memory_and_keeps_their_sum(history, clock):
    """Python seldom gives back what a burst needed, so this is what keeps an agent's memory flat."""
    pids = itertools.count(1)
    for second in range(1, 61):
        cards = [gpu(*(holds(next(pids), 1) for _ in range(40)), index=n) for n in range(8)]
        assert history.add(rolled_up([report(MIDNIGHT + second, cards, elapsed=1)]))
    tracemalloc.start()
    try:
        history.maintain()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < MIB
    chart = gpu_history(history, "node1", "0", Window(MIDNIGHT, MIDNIGHT + HOUR, 60))
    assert chart.step == 60
    assert sum(series.memory[0] for series in chart.processes) == pytest.approx(40 * GIB, rel=0.01)
