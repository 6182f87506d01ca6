import pytest
from msgspec.structs import replace

from benchmarks.synthetic import process
from gpuwatch.text import GIB
from tests.detect.rig import Rig, gpu, holding, node

SPINNING = {"utilization": 100, "memory_utilization": 0, "power_watts": 119, "power_limit_watts": 700}
TRAINING = {"utilization": 99, "memory_utilization": 36, "power_watts": 440, "power_limit_watts": 700}


def showing(readings, **more):
    return node(gpu(holding(100, 14, 100), holding(200, 1, 0), **readings | more))


@pytest.mark.parametrize("sm_activity", [0.8, 18, None], ids=["one SM", "a collective's channels", "no GPM"])
def test_a_spin_is_reported_after_ten_minutes_and_resolves_with_work(sm_activity):
    rig = Rig(10).play(100, showing(TRAINING)).play(590, showing(SPINNING, sm_activity=sm_activity))
    assert not rig.changes
    alert = rig.play(30, showing(SPINNING, sm_activity=sm_activity)).alert
    assert (alert.kind, alert.pids) == ("stalled_job", (100,))
    assert not rig.play(90, showing(TRAINING)).firing


@pytest.mark.parametrize(
    "snapshot",
    [
        showing(TRAINING),
        showing(SPINNING, sm_activity=80),
        showing(SPINNING, memory_utilization=20),
        showing(SPINNING, power_watts=500),
        showing(SPINNING, sm_activity=2, nvlink_tx_bytes_per_second=100 * GIB),
        showing(SPINNING, utilization=0, sm_activity=0),
        lambda t: showing(SPINNING, power_watts=120 + t % 30 * 2),
        lambda t: showing(SPINNING if t % 300 else TRAINING, sm_activity=1),
        node(gpu(**SPINNING)),
    ],
    ids=["training", "busy SMs", "memory", "power", "NVLink", "idle", "moving power", "slow steps", "empty card"],
)
def test_work_of_any_kind_is_no_stall(snapshot):
    assert not Rig(10).play(1500, snapshot).changes


@pytest.mark.parametrize("sm_activity", [12, None])
@pytest.mark.parametrize("sign", [{"utilization": 98}, {"memory_utilization": 6}])
def test_inference_on_a_small_model_at_low_flat_power_is_no_stall(sign, sm_activity):
    assert not Rig(30).play(1500, showing(SPINNING, sm_activity=sm_activity, **sign)).changes


def test_time_that_nobody_watched_does_not_count_and_unknown_does_not_resolve():
    rig = Rig(10).play(400, showing(SPINNING))
    rig.restart(down_for=3600)
    assert not rig.play(100, showing(SPINNING)).changes
    assert rig.play(150, showing(SPINNING)).play(600, showing({})).story == [("stalled_job", "firing", "warning")]


def test_a_hidden_process_can_stall_too():
    alert = Rig(10).play(700, node(gpu(holding(100, 14), allocations=(), **SPINNING))).alert
    assert alert.pids == ()
    assert "cannot see" in alert.summary


def ranks(odd_readings, odd_state="R"):
    cgroup = "/system.slice/slurmstepd.scope/job_77/step_0/user/task_0"
    processes = [replace(process(100 + rank), cgroup=cgroup, env={"LOCAL_RANK": str(rank)}) for rank in range(4)]
    processes[2] = replace(processes[2], state=odd_state)
    gpus = [gpu(holding(100 + n, 14, 100), index=n, **(odd_readings if n == 2 else SPINNING)) for n in range(4)]
    return Rig(20).play(700, node(*gpus, processes=processes)).firing


@pytest.mark.parametrize(
    ("readings", "state", "said"),
    [
        ({"utilization": 0}, "S", "leaves GPU 2 idle"),
        (TRAINING, "R", "is still working on GPU 2"),
        (SPINNING, "T", "is stopped"),
    ],
)
def test_the_rank_that_differs_is_named(readings, state, said):
    alert = ranks(readings, state)[0]
    assert f"likely waiting for local rank 2 (pid 102), which {said}" in alert.summary
    assert "--pid 102" in alert.fix


def test_no_rank_is_named_when_all_spin_alike():
    alerts = ranks(SPINNING)
    assert len(alerts) == 4
    assert "waiting for" not in alerts[0].summary
    assert "another node" in alerts[0].evidence[-1]
