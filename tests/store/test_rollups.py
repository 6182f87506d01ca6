import math
from itertools import pairwise

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuwatch.model.gpu import Allocation, Gpu
from gpuwatch.model.history import Rollup
from gpuwatch.model.job import Job
from gpuwatch.model.report import NodeReport, ProcessReport
from gpuwatch.rollups import RollupBuilder
from gpuwatch.store.checks import check_rollup
from gpuwatch.store.merging import MAX_PROCESSES_PER_GPU, merge
from tests.store.building import MIDNIGHT, gpu, holds, job, process, report, rolled_up, steady

MEMORY, TEMPERATURE = 0, 5


def test_a_rollup_keeps_the_lowest_mean_and_highest_reading():
    degrees = [60, 60, 95, 60, 50]
    (rollup,) = rolled_up(report(MIDNIGHT + 2 * n, [gpu(temperature_celsius=t)]) for n, t in enumerate(degrees, 1))
    card = rollup.gpus[0]
    assert (rollup.start, rollup.end, card.milliseconds, card.joules) == (MIDNIGHT, MIDNIGHT + 10, 10_000, 3600)
    assert (card.low[TEMPERATURE], card.mean[TEMPERATURE], card.high[TEMPERATURE]) == (500, 650, 950)
    assert card.mean[2] is None


def test_a_process_that_was_there_for_part_of_the_time_stacks_by_that_part():
    cards = [gpu(holds(1), holds(2, gib=20))] + [gpu(holds(1))] * 4
    fields = {"processes": [process(pid, of=job(pid, kind="process")) for pid in (1, 2)]}
    (rollup,) = rolled_up(report(MIDNIGHT + 2 * n, [card], **fields) for n, card in enumerate(cards, 1))
    assert [(row.memory_mib, row.peak_memory_mib) for row in rollup.processes] == [(10240, 10240), (4096, 20480)]
    assert rollup.gpus[0].mean[MEMORY] == 10240 + 4096


@pytest.mark.parametrize("interval", [0.5, 2, 7, 30, 300])
def test_rollups_join_without_holes_at_any_interval(interval):
    rollups = rolled_up(report(MIDNIGHT + 0.3 + n * interval, elapsed=interval) for n in range(1, 41))
    assert all(one.end == other.start for one, other in pairwise(rollups))
    assert sum(rollup.gpus[0].milliseconds for rollup in rollups) == 40 * interval * 1000
    assert max(rollup.end - rollup.start for rollup in rollups) <= 10 + interval


@pytest.mark.parametrize(("step", "runs"), [(3600, 1), (-3600, 2)])
@pytest.mark.parametrize("elapsed", [0, 2])
def test_no_rollup_spans_a_gap_or_a_step_of_the_clock(step, runs, elapsed):
    reports = [report(MIDNIGHT + 2), report(MIDNIGHT + 4 + step, elapsed=elapsed), report(MIDNIGHT + 6 + step)]
    rollups = rolled_up(reports)
    assert [rollup.end - rollup.start for rollup in rollups] == [2, 2 + elapsed]
    assert len({rollup.run for rollup in rollups}) == runs


def test_the_end_of_a_slurm_job_closes_the_rollup_at_once():
    builder = RollupBuilder(10)
    assert builder.add(report(MIDNIGHT + 2), []) is None
    assert builder.add(report(MIDNIGHT + 4, [gpu()]), []).usage[0].held == 2000
    assert builder.flush() is None


def test_a_gpu_that_cannot_be_read_has_no_readings_and_no_time():
    (rollup,) = steady(MIDNIGHT, 10, [gpu(holds(1), fault="lost")])
    assert (rollup.gpus[0].milliseconds, set(rollup.gpus[0].high), rollup.usage) == (0, {None}, ())


def test_a_crowd_of_processes_is_summed_and_none_of_their_memory_is_lost():
    crowd = [holds(pid, gib=pid / 1024) for pid in range(1, 301)]
    (rollup,) = steady(MIDNIGHT, 10, [gpu(*crowd)])
    assert len(rollup.processes) == MAX_PROCESSES_PER_GPU
    assert sum(row.memory_mib for row in rollup.processes) == sum(range(301))
    assert rollup.processes[0].pid == 300
    assert len(rollup.usage) == 300


def test_merging_weighs_by_time_and_keeps_peaks_and_reasons():
    brief = report(MIDNIGHT + 1, [gpu(holds(1, gib=70), clock_event_reasons=0x40)], elapsed=1)
    long = report(MIDNIGHT + 20, [gpu(holds(2), clock_event_reasons=0x4, temperature_celsius=None)], elapsed=9)
    merged = merge(rolled_up([brief, long]))
    card = merged.gpus[0]
    assert (card.low[MEMORY], card.mean[MEMORY], card.high[MEMORY]) == (10 * 1024, 16 * 1024, 70 * 1024)
    assert (card.mean[TEMPERATURE], card.clock_event_reasons) == (600, 0x44)
    assert [(row.memory_mib, row.peak_memory_mib) for row in merged.processes] == [(7168, 71680), (9216, 10240)]


def test_a_sweep_of_short_jobs_merges_into_a_bounded_row():
    merged = merge(rolled_up(report(MIDNIGHT + 10 * n, [gpu(holds(n, gib=25))], elapsed=10) for n in range(1, 101)))
    assert max(len(merged.processes), len(merged.user_jobs)) <= MAX_PROCESSES_PER_GPU
    assert sum(row.memory_mib for row in merged.processes) == 25 * 1024
    assert all(merged.user_jobs[row.user_job].job == job(row.pid) for row in merged.processes if row.pid)


def test_rollups_of_older_and_newer_releases_are_read_and_merge():
    (rollup,) = steady(MIDNIGHT, 10)
    newer, older = (msgspec.msgpack.decode(msgspec.msgpack.encode(rollup)) for _ in range(2))
    newer["novelty"] = 1
    for row in (newer["gpus"][0], newer["processes"][0], newer["usage"][0], newer["tenants"][0]):
        row.append("novelty")
    for place in (3, 4, 5):
        newer["gpus"][0][place].append(7)
        del older["gpus"][0][place][2:]
    del older["gpus"][0][6:], older["usage"]
    rollups = [msgspec.convert(fields, Rollup) for fields in (older, newer)]
    for each in rollups:
        check_rollup(each, MIDNIGHT)
    assert merge(rollups).gpus[0].mean == (*rollup.gpus[0].mean, 7)


readings = st.none() | st.floats(0, 100) | st.sampled_from([-1, 1e30, math.nan, math.inf])
allocations = st.builds(holds, st.integers(0, 4), st.none() | st.floats(0, 200), st.none() | st.floats(0, 100))
cards = st.builds(
    lambda held, **fields: gpu(*held, **fields),
    st.lists(allocations, max_size=4, unique_by=lambda allocation: allocation.pid),
    temperature_celsius=readings,
    utilization=st.none() | st.floats(0, 100),
    power_watts=st.none() | st.floats(0, 2000),
)


@given(st.lists(st.tuples(st.floats(-100, 400), st.booleans(), cards), max_size=12), st.text(max_size=3))
def test_whatever_a_node_does_its_rollups_are_accepted(samples, name):
    time, reports = MIDNIGHT, []
    for step, gap, card in samples:
        time += step
        named = [process(1, of=job(1, name=name * 2000))]
        reports.append(report(time, [card], named, elapsed=0 if gap else abs(step)))
    rollups = rolled_up(reports)
    for rollup in rollups:
        check_rollup(rollup, MIDNIGHT)
    observed = sum(rollup.gpus[0].milliseconds for rollup in rollups)
    assert observed == pytest.approx(sum(each.elapsed for each in reports) * 1000, abs=len(rollups))


def test_a_storm_of_short_processes_is_counted_whole_in_rollups_of_bounded_size():
    builder, rollups = RollupBuilder(1000), []
    for batch in range(1, 61):
        pids = range(100 * batch, 100 * batch + 100)
        allocations = tuple(Allocation(pid=pid, memory_used=1 << 26, sm_utilization=1) for pid in pids)
        processes = tuple(ProcessReport(pid=pid, name="trial", job=Job(kind="process", id=str(pid))) for pid in pids)
        card = Gpu(index=0, uuid="GPU-a", utilization=90, allocations=allocations)
        rollups.append(
            builder.add(NodeReport(node="n", time=batch, elapsed=1, version="", gpus=(card,), processes=processes), [])
        )
    rollups = list(filter(None, [*rollups, builder.flush()]))
    assert max(len(rollup.user_jobs) for rollup in rollups) < 1000
    assert sum(row.held for rollup in rollups for row in rollup.usage) == 60_000
