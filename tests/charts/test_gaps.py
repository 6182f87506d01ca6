"""A sum over nodes is given only for steps that all of them have reported, and a real fall still shows."""

import pytest

from gpuwatch.charts.queries import Window, job_history, user_history
from gpuwatch.model.host_use import JobHostUse
from gpuwatch.text import GIB
from tests.store.building import HOUR, MIDNIGHT, gpu, holds, steady

ON, OFF = [gpu(holds(1))], [gpu()]
RAM = (JobHostUse(job_id="1", ram_used=GIB),)


def add(history, node, first_step, steps, gpus=ON, step=10):
    assert history.add(steady(MIDNIGHT + first_step * step, steps * step, gpus, node=node, host_use=RAM))


def gib(column):
    return [value and value / GIB for value in column]


@pytest.mark.parametrize("step", [10, 60])
@pytest.mark.parametrize(
    ("node_b", "totals", "gaps"),
    [
        ([(0, 6, ON)], [20, 20, 20, 20, 20, 20], []),
        ([(0, 5, ON)], [20, 20, 20, 20, 20, None], [(5, 6)]),
        ([(0, 2, ON)], [20, 20, None, None, None, None], [(2, 6)]),
        ([(0, 2, ON), (4, 2, ON)], [20, 20, None, None, 20, 20], [(2, 4)]),
        ([(0, 2, ON), (4, 2, OFF)], [20, 20, None, None, 10, 10], [(2, 4)]),
        ([(-3, 1, ON), (2, 4, ON)], [None, None, 20, 20, 20, 20], [(0, 2)]),
        ([(0, 2, ON), (2, 4, OFF)], [20, 20, 10, 10, 10, 10], []),
        ([(0, 2, ON), (2, 1, OFF)], [20, 20, 10, 10, 10, 10], []),
        ([(3, 3, ON)], [10, 10, 10, 20, 20, 20], []),
    ],
    ids=["whole", "late", "down", "back", "back without it", "away at first", "ended", "ended, then down", "joined"],
)
def test_totals_wait_for_every_node_that_the_job_is_on(history, step, node_b, totals, gaps):
    add(history, "a", 0, 6, step=step)
    for part in node_b:
        add(history, "b", *part, step=step)
    window = Window(MIDNIGHT, MIDNIGHT + 6 * step, 6)
    job = job_history(history, "1", window)
    assert gib(job.host.mean["ram_used"]) == [total and total / 10 for total in totals]
    for chart in (job, user_history(history, "user1", window)):
        assert gib(chart.memory) == gib(chart.peak_memory) == totals
        assert chart.gpu_count == [total and total / 10 for total in totals]
        assert chart.utilization == [total and 90 for total in totals]
        assert [(gap.node, (gap.since - MIDNIGHT) / step, (gap.until - MIDNIGHT) / step) for gap in chart.gaps] == [
            ("b", *gap) for gap in gaps
        ]
        assert (gib(chart.gpus[0].memory), chart.nodes_left_out) == ([10] * 6, [])


def test_a_node_that_is_silent_throughout_is_left_out_by_name_and_a_retired_one_is_not_awaited(history):
    add(history, "b", 0, 2)
    add(history, "a", 0, 6)
    add(history, "a", 360, 6)
    later = job_history(history, "1", Window(MIDNIGHT + HOUR, MIDNIGHT + HOUR + 60))
    assert (gib(later.memory), later.gaps, later.nodes_left_out) == ([10] * 6, [], ["b"])
    retired = job_history(history, "1", Window(MIDNIGHT, MIDNIGHT + 60), lambda node: node == "b")
    assert (gib(retired.memory), retired.gaps) == ([20, 20, 10, 10, 10, 10], [])
