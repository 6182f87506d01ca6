import math
import random

import msgspec
import pytest
from msgspec.structs import replace

from benchmarks.synthetic import START, process
from gpuwatch.config.forecast import MemorySettings
from gpuwatch.config.values import Duration
from gpuwatch.detect.memory.history import MemoryHistory
from gpuwatch.model.gpu import Gpu, MigInstance
from gpuwatch.text import GIB, MIB
from tests.detect.rig import Rig, gpu, holding, node

HOUR = 3600
INFO_THEN_WARNING = [("oom_risk", "firing", "info"), ("oom_risk", "firing", "warning")]


def leak(t):
    """3 GiB a minute, with 60 GiB to go: out of memory at 1200 s."""
    return node(gpu(holding(100, 10 + t / 20), holding(200, 10)))


def test_names_the_grower_its_rate_its_time_and_those_who_share_the_card():
    alert = Rig().play(500, leak).alert
    assert (alert.kind, alert.severity, alert.pids, alert.users) == ("oom_risk", "warning", (100,), ("user1",))
    assert alert.growth_bytes_per_second == pytest.approx(GIB / 20, rel=0.02)
    assert alert.eta_seconds == pytest.approx(700, rel=0.03)
    assert 500 < alert.eta_range_seconds[0] < 700 < alert.eta_range_seconds[1] < 1000
    assert [(job.user, job.pids, job.memory_used) for job in alert.at_risk] == [("user2", (200,), 10 * GIB)]
    assert alert.summary == (
        "train.py (pid 100, user1) is growing by 3 GiB a minute, and GPU 0 will run out of memory in about 12 min."
    )


def test_a_leak_becomes_an_oom_risk_then_critical_and_resolves_when_the_job_ends():
    rig = Rig(10).play(3 * HOUR, lambda t: node(gpu(holding(100, 20 + 20 * t / HOUR)))).play(60, node(gpu()))
    assert rig.story == [
        ("memory_leak", "firing", "info"),
        ("memory_leak", "firing", "warning"),
        ("oom_risk", "firing", "warning"),
        ("memory_leak", "resolved", "warning"),
        ("oom_risk", "firing", "critical"),
        ("oom_risk", "resolved", "critical"),
    ]
    assert rig.changes[2].time - START == pytest.approx(2.5 * HOUR, abs=60)
    assert rig.changes[3].time - rig.changes[2].time <= 10


def test_100_mib_an_epoch_is_seen_over_days_and_through_restarts():
    def epochs(t):  # 10 GiB to go, so the 103rd epoch fails
        return node(gpu(holding(100, 70 + t // HOUR * 100 / 1024)))

    rig = Rig(300)
    for _ in range(7):
        rig.play(11 * HOUR, epochs).restart(down_for=HOUR / 2)
        assert rig.now > 76 * HOUR or not rig.changes
    rig.play(2 * HOUR, epochs)
    assert rig.story == [("memory_leak", "firing", "warning")]
    assert rig.alert.eta_seconds == pytest.approx(103 * HOUR - rig.now, rel=0.1)


def test_an_alert_outlives_a_restart():
    rig = Rig().play(400, leak)
    rig.restart(down_for=120)
    rig.play(200, leak)
    assert rig.story == INFO_THEN_WARNING
    assert rig.alert.eta_seconds == pytest.approx(1200 - rig.now, rel=0.1)


@pytest.mark.parametrize("afterwards", [30, 10], ids=["stays", "is given back"])
def test_growth_that_stops_resolves_and_stays_resolved(afterwards):
    rig = Rig().play(400, leak).play(240, node(gpu(holding(100, afterwards), holding(200, 10))))
    assert not rig.firing
    rig.play(1500, node(gpu(holding(100, afterwards), holding(200, 10))))
    assert [state for _, state, _ in rig.story] == ["firing", "resolved"]


def test_a_neighbours_going_turns_an_oom_risk_back_into_a_leak():
    rig = Rig(10).play(900, lambda t: node(gpu(holding(100, 5 + t / 300), holding(200, 69))))
    assert rig.alert.kind == "oom_risk"
    assert rig.play(60, lambda t: node(gpu(holding(100, 5 + t / 300)))).alert.kind == "memory_leak"


def test_a_neighbours_recurring_peak_brings_the_end_nearer():
    rig = Rig().play(450, lambda t: node(gpu(holding(100, 10 + t / 20), holding(200, 30 if t % 100 < 10 else 10))))
    assert rig.alert.eta_seconds == pytest.approx(800 - 450, rel=0.1)


def test_the_horizons_are_settings():
    narrow = MemorySettings(oom_within=Duration(60), leak_within=Duration(600))
    rig = Rig(memory=narrow).play(580, leak)
    assert not rig.changes
    assert rig.play(60, leak).alert.kind == "memory_leak"


def test_a_mig_instance_is_judged_by_its_own_capacity():
    def rolled_up(t):
        used = int((2 + t / 100) * GIB)
        small = MigInstance(uuid="MIG-a", index=1, memory_total=10 * GIB, memory_used=used, memory_free=10 * GIB - used)
        large = MigInstance(uuid="MIG-b", memory_total=40 * GIB, memory_used=5 * GIB, memory_free=35 * GIB)
        held = holding(100, used / GIB, None, mig_uuid="MIG-a"), holding(200, 5, None, mig_uuid="MIG-b")
        return node(gpu(*held, mig_instances=(small, large)))

    alert = Rig().play(300, rolled_up).alert
    assert (alert.mig_uuid, alert.pids, alert.at_risk) == ("MIG-a", (100,), ())
    assert alert.eta_seconds == pytest.approx(500, rel=0.05)
    assert "MIG instance 1 of GPU 0" in alert.summary


def test_unified_memory_is_judged_by_the_hosts():
    def spark(t):
        card = Gpu(index=0, uuid="GPU-0", unified_memory=True, allocations=(holding(100, 10 + t / 20),))
        return node(card, host_memory_total=128 * GIB, host_memory_available=int((50 - t / 20) * GIB))

    assert Rig().play(400, spark).alert.eta_seconds == pytest.approx(600, rel=0.05)


@pytest.mark.parametrize("listed", [None, (), (replace(holding(100, 1), memory_used=None),)])
def test_with_hidden_processes_the_cards_total_is_forecast_and_the_owner_is_unknown(listed):
    alert = Rig().play(400, lambda t: node(replace(leak(t).gpus[0], allocations=listed, utilization=90))).alert
    assert (alert.pids, alert.job) == ((), None)
    assert "the owner is unknown" in alert.summary
    assert alert.eta_seconds == pytest.approx(800, rel=0.05)


@pytest.mark.parametrize("blank", [{"allocations": None}, {"memory_used": None, "memory_free": None}])
def test_unknown_readings_neither_resolve_nor_double_an_alert(blank):
    rig = Rig().play(400, leak).play(300, lambda t: node(replace(leak(t).gpus[0], **blank))).play(60, leak)
    assert rig.story == INFO_THEN_WARNING


def test_a_reused_pid_does_not_inherit_a_history():
    def ever_larger_jobs(t):
        return node(
            gpu(holding(100, 10 + 5 * (t // 60))), processes=[replace(process(100), start_time=START + t // 60)]
        )

    assert not Rig().play(800, ever_larger_jobs).changes
    assert Rig().play(800, lambda t: node(ever_larger_jobs(t).gpus[0])).firing


@pytest.mark.parametrize("step", [-HOUR, 5 * HOUR])
def test_a_clock_step_neither_raises_nor_ends_an_alert(step):
    leaking, steady = Rig().play(400, leak), Rig().play(400, node(gpu(holding(100, 40))))
    leaking.clock_offset = steady.clock_offset = step
    assert not steady.play(400, node(gpu(holding(100, 78)))).changes
    assert leaking.play(400, leak).story == INFO_THEN_WARNING
    assert leaking.alert.eta_seconds == pytest.approx(400, rel=0.1)


@pytest.mark.parametrize("gib", [69, 10**7])
def test_a_wild_reading_now_and_then_neither_raises_nor_hides_a_leak(gib):
    def glitching(snapshot):
        return lambda t: snapshot(t) if t % 150 else node(gpu(holding(100, gib), holding(200, 10)))

    assert not Rig().play(900, glitching(lambda _: leak(0))).changes
    rig = Rig().play(900, glitching(leak))
    assert rig.alert.pids == (100,)
    assert len({alert.id for alert in rig.changes}) == 1


def test_only_the_first_of_many_long_climbs_is_taken_for_a_leak():
    rig = Rig().play(1500, lambda t: node(gpu(holding(100, 20 + t % 100 / 2))))
    assert len({alert.id for alert in rig.changes}) == 1
    assert not rig.firing


def test_growth_without_work_is_a_load_until_it_has_lasted_longer_than_any():
    def loading(t):
        return node(gpu(holding(100, t / 20, utilization=0)))

    rig = Rig(10).play(880, loading)
    assert not rig.changes
    assert rig.play(200, loading).alert.severity != "info"


@pytest.mark.parametrize(("takes", "weights"), [(140, 77), (200, 50), (400, 60), (700, 66)])
def test_a_server_that_loads_for_minutes_and_then_takes_its_pool_is_quiet(takes, weights):
    def serving(t):
        held = 1 + weights * min(1, t / takes) if t < takes + 6 else max(1 + weights, 76)
        return node(gpu(holding(100, held, utilization=80 * (t > takes + 30))))

    assert not Rig().play(takes + 120, serving).changes


def warnings(rig):
    return [alert for alert in rig.changes if alert.severity != "info"]


def test_a_start_up_ramp_that_stops_far_from_the_limit_is_only_info():
    rig = Rig(15).play(1200, lambda t: node(gpu(holding(100, 10 + 11 * min(1, t / 240)))))
    assert rig.story == [("oom_risk", "firing", "info"), ("oom_risk", "resolved", "info")]
    assert "at that pace would run out" in rig.changes[0].summary


@pytest.mark.parametrize(("count", "warns"), [(4, False), (6, False), (12, True)])
def test_a_few_equal_steps_at_even_times_are_an_allocator_and_many_a_leak(count, warns):
    rig = Rig(10).play(900, lambda t: node(gpu(holding(100, 40 + 38 * min(count, t // 60) / count))))
    assert bool(warnings(rig)) == warns


def test_a_curve_that_will_level_off_below_the_limit_is_no_warning():
    assert not warnings(Rig(5).play(1500, lambda t: node(gpu(holding(100, 76 - 60 * math.exp(-t / 300))))))


def test_a_warm_up_cache_that_touches_the_limit_and_is_given_back_is_no_warning():
    rig = Rig(10).play(600, lambda t: node(gpu(holding(100, 57 + t / 4 if t <= 90 else 65))))
    assert rig.changes
    assert not warnings(rig)


def test_an_alert_resolves_once_its_forecast_time_has_passed():
    """The last 2 GiB were due to go in 200 s. That the climb has stopped would show only after 30 minutes."""
    rig = Rig(10).play(6000, lambda t: node(gpu(holding(100, 18 + t / 100))))
    assert rig.alert.eta_seconds == pytest.approx(200, abs=30)
    assert rig.play(200, node(gpu(holding(100, 78)))).firing
    assert not rig.play(500, node(gpu(holding(100, 78)))).firing
    before = len(rig.changes)
    assert len(rig.play(4000, node(gpu(holding(100, 78)))).changes) == before


def test_a_history_stops_growing_and_keeps_its_extremes():
    history, sizes = MemoryHistory(), []
    for second in range(0, 12 * 86400, 4):
        history.add(second, 4, 100_000 + (5 if second == 5 * 86400 else 0), worked=True)
        if second % 86400 == 0:
            sizes.append(len(msgspec.msgpack.encode(history)))
    assert sizes[-1] <= sizes[-2] + 10 < 5.5 * 1024
    assert history.extremes(4 * 86400, 6 * 86400) == (100_000, 100_005)


def test_creeping_by_a_few_mib_on_a_full_card_is_no_leak():
    assert not Rig(10).play(HOUR, lambda t: node(gpu(holding(100, 79.6 + t // 30 * 2 * MIB / GIB)))).changes


def test_a_climb_that_gives_way_to_swings_from_its_old_level_resolves():
    rng = random.Random(0)
    rig = Rig().play(200, lambda t: node(gpu(holding(100, 30 + t / 5))))
    assert rig.firing
    assert rig.play(900, lambda _: node(gpu(holding(100, rng.uniform(30, 78))))).alert.kind == "low_headroom"


def test_a_buffer_that_has_filled_resolves_as_soon_under_noise():
    rng = random.Random(0)
    rig = Rig().play(440, lambda t: node(gpu(holding(100, 10 + 50 * min(1, t / 200) + rng.uniform(2, 5)))))
    assert [rig.story[0][1], rig.story[-1][1]] == ["firing", "resolved"]
