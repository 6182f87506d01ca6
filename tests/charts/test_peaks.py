"""A peak stays a peak, and a short job is not averaged with its absence, in every tier and at every step."""

import pytest

from gpuwatch.charts.queries import MAX_PROCESSES, Window, gpu_history, job_history, user_history
from gpuwatch.text import GIB
from tests.store.building import DAY, HOUR, MIDNIGHT, gpu, holds, job, process, report, rolled_up, steady

# The job begins and ends inside a 10 s rollup. Its workers follow one another, beside a larger neighbour.
BEGIN, END = 64, 186
OWN, OTHER = job("own", kind="process"), job("other", kind="process")


def sample(second):
    worker = 10 + second // 44
    allocations, processes = [holds(1, gib=40, utilization=5)], [process(1, "user2", OTHER)]
    if BEGIN < second <= END:
        allocations += [holds(2, gib=1, utilization=10), holds(worker, gib=30 if second == END else 10, utilization=70)]
        processes += [process(2, of=OWN), process(worker, of=OWN)]
    return report(MIDNIGHT + second, [gpu(*allocations)], processes)


def known(column):
    return [value for value in column if value is not None]


@pytest.mark.parametrize("seconds", [600, 2 * HOUR, DAY, 7 * DAY, 30 * DAY])
def test_a_short_job_keeps_its_peak_and_its_utilization(history, seconds):
    history.add(rolled_up(map(sample, range(2, 601, 2))))
    history.maintain()
    window = Window(MIDNIGHT, MIDNIGHT + seconds, 100)
    for chart in (job_history(history, "own", window), user_history(history, "user1", window)):
        assert max(known(chart.peak_memory)) == max(known(chart.gpus[0].peak_memory)) == 31 * GIB
        assert known(chart.utilization) == pytest.approx([80] * len(known(chart.peak_memory)), abs=0.5)
    assert max(known(gpu_history(history, "node1", "0", window).processes[-1].peak_memory)) == 30 * GIB


def test_the_process_with_the_highest_peak_is_listed_however_briefly_it_lived(history):
    crowd = [holds(pid, gib=1) for pid in range(1, MAX_PROCESSES + 3)]
    history.add(steady(MIDNIGHT, 1200, [gpu(*crowd)]) + steady(MIDNIGHT + 1200, 10, [gpu(holds(99, gib=79))]))
    chart = gpu_history(history, "node1", "0", Window(MIDNIGHT, MIDNIGHT + HOUR))
    assert [max(known(each.peak_memory)) for each in chart.processes if each.pid == 99] == [79 * GIB]
