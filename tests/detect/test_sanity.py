import math

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from benchmarks.synthetic import process
from gpuwatch.collect.recordings import read_recording
from gpuwatch.detect.sanity import plausible
from gpuwatch.model.gpu import Allocation, Gpu, MigInstance
from gpuwatch.text import GIB
from tests.detect.rig import Rig, gpu, holding, node
from tests.support.system import RECORDINGS

NUMBERS = [
    field.name
    for field in msgspec.structs.fields(Gpu)
    if field.type in (int | None, float | None) and field.name != "minor"
]


@pytest.mark.parametrize("file", ["memory/card-leak", "memory/share-leak-kv-cache", "placement/desktop"])
def test_real_readings_come_back_untouched(file):
    snapshots = list(read_recording(RECORDINGS / f"{file}.jsonl.gz")[1])
    assert snapshots
    assert all(plausible(snapshot) is snapshot for snapshot in snapshots)


@pytest.mark.parametrize("value", [math.nan, math.inf, -1000, 2**64 - 1])
def test_an_absurd_reading_costs_only_that_field(value):
    for name in NUMBERS:
        assert plausible(node(gpu(**{name: value}))).gpus == (gpu(**{name: None}),)


def test_memory_that_does_not_add_up_is_unknown():
    assert plausible(node(gpu(memory_used=81 * GIB))).gpus == (gpu(memory_used=None),)
    for used, free in [(70 * GIB, 70 * GIB), (0, 0)]:
        assert plausible(node(gpu(memory_used=used, memory_free=free))).gpus == (
            gpu(memory_used=None, memory_free=None),
        )
    mig = MigInstance(uuid="MIG-a", memory_total=GIB, memory_used=2 * GIB)
    assert plausible(node(gpu(mig_instances=(mig,)))).gpus[0].mig_instances == (replace(mig, memory_used=None),)


def test_garbage_processes_are_dropped_and_their_garbage_figures_unknown():
    listed = holding(100, 81, utilization=4000), holding(-5, 1), holding(2**32 - 1, 1)
    assert plausible(node(gpu(allocations=listed))).gpus[0].allocations == (Allocation(pid=100),)
    assert plausible(node(processes=[replace(process(1), start_time=math.nan)])).processes[0].start_time is None


def test_duplicates_count_once():
    once = gpu(holding(100, 10))
    twice = node(replace(once, allocations=once.allocations * 2), once, processes=[process(100)] * 2)
    assert plausible(twice) == node(once)


wild = st.none() | st.sampled_from([0, 1, 100, -1, 8 * GIB, 79 * GIB, 80 * GIB, 2**64 - 1])
allocations = st.builds(Allocation, pid=st.sampled_from([0, 100, 200]), memory_used=wild, sm_utilization=wild)
gpus = st.builds(
    gpu,
    index=st.integers(0, 1),
    allocations=st.none() | st.lists(allocations, max_size=3).map(tuple),
    xids=st.lists(st.sampled_from([-1, 13, 45, 79, 154]), max_size=2).map(tuple),
    fault=st.sampled_from([None, None, "lost", "new"]),
    **dict.fromkeys(["memory_used", "memory_free", "utilization", "power_watts", "clock_event_reasons"], wild),
)


@given(st.lists(st.tuples(st.lists(gpus, max_size=2), st.sampled_from([0, 0, -2, -900, 900])), min_size=2, max_size=6))
def test_no_readings_make_a_detector_fail_or_its_state_unreadable(samples):
    rig = Rig()
    for cards, clock_step in samples:
        rig.clock_offset += clock_step
        rig.play(4, node(*cards))
    saved = rig.pipeline.checkpoint()
    rig.restart()
    assert len(rig.pipeline.checkpoint()) == pytest.approx(len(saved), rel=0.2)
    assert not [alert for alert in rig.changes if alert.kind in ("oom_risk", "memory_leak")]
