"""`link_degraded` and `fabric_fault`, on snapshots."""

import pytest

from gpuwatch.model.network import Port, Sxid
from tests.detect.rig import Rig, gpu, holding, node

HOUR, DAY = 3600, 86400
LINK = {"pcie_width": 16, "pcie_max_width": 16, "pcie_generation": 5, "pcie_max_generation": 5, "utilization": 90}
JOINED = {"fabric_state": 3, "fabric_status": 0, "fabric_health_mask": 0x1AA, "fabric_health_summary": 1}


def cards(count=4, each=None, boot_id="first", **first):
    """GPU 0 has the given readings, on top of those of `each`."""
    each = LINK | (each or {})
    return node(*(gpu(index=index, **each | ({} if index else first)) for index in range(count)), boot_id=boot_id)


def found(rig):
    return [(alert.gpus, alert.severity, alert.next_action, *alert.symptoms) for alert in rig.firing]


@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        (cards(1), cards(1, pcie_width=8), "x8, where it used to have x16"),
        (cards(1), cards(1, pcie_width=8, boot_id="second", utilization=0), "x8, where it used to have x16"),
        (cards(pcie_width=4), cards(pcie_width=4), "x4, where the node's other cards have x16"),
        (cards(2, pcie_width=4), cards(2, pcie_width=4, pcie_slot_width=16), "x4, where the node's other cards"),
        (cards(1), cards(1, pcie_generation=3), "Gen3, where it used to have Gen5"),
        (cards(pcie_generation=3), cards(pcie_generation=3), "Gen3, where the node's other cards have Gen5"),
        (cards(1, pcie_generation=1), cards(1, pcie_generation=1), "Gen1, where the card and its slot support Gen5"),
    ],
)
def test_a_pcie_link_is_compared_with_its_past_its_siblings_and_its_slot(before, after, said):
    rig = Rig(10).play(20, before)
    rig.restart()
    alert = rig.play(120, after).alert
    assert (alert.kind, alert.gpus, alert.severity, alert.next_action) == ("link_degraded", (0,), "warning", "inspect")
    assert said in alert.summary
    assert rig.play(300, cards(len(after.gpus), pcie_width=None, pcie_generation=None)).firing
    assert not rig.play(60, cards(len(after.gpus))).firing


@pytest.mark.parametrize(
    "later",
    [
        cards(pcie_generation=1, utilization=0),
        cards(pcie_generation=2, utilization=10),
        cards(pcie_width=8, pcie_slot_width=8),
        cards(pcie_width=8, utilization=0, name="NVIDIA GeForce RTX 4090"),
        cards(pcie_width=8, pci_bus_id="00000000:FE:00.0", name="moved to a narrow slot"),
        cards(pcie_width=0, pcie_generation=(1 << 32) - 1),
        lambda t: cards(pcie_generation=1, utilization=90 if t % 20 else 0) if t % 60 else cards(),
    ],
    ids=["idle", "light work", "narrow slot", "idle desktop card", "moved", "sentinels", "lagging utilization"],
)
def test_a_link_that_is_slow_by_design_is_quiet(later):
    assert not Rig(10).play(20, cards()).play(600, later).changes


@pytest.mark.parametrize(
    "always",
    [cards(each={"pcie_width": 8, "pcie_generation": 3}), cards(2, pcie_width=4), cards(each={"nvlinks_up": 0})],
)
def test_links_that_were_always_so_are_quiet(always):
    assert not Rig(30).play(600, always).changes


def test_a_lone_card_below_its_slot_is_only_shown():
    assert found(Rig(10).play(60, cards(1, pcie_width=4, pcie_slot_width=16))) == [((0,), "info", None, "pcie_width")]


@pytest.mark.parametrize(
    ("field", "harmless", "climbing"),
    [
        ("pcie_replays", 10, 200),
        ("nvlink_replays", 0.5, 5),
        ("nvlink_recoveries", 0, 1),
        ("nvlink_crc_errors", 900, 9e3),
    ],
)
def test_errors_alert_only_while_they_keep_climbing(field, harmless, climbing):
    def rising(start, per_reading):
        return lambda t: cards(1, **{field: int(start + per_reading * (t // 30))})

    rig = Rig(30).play(900, rising(10**6, harmless))
    for count in (3, (1 << 64) - 1, None, 10**7, 10**7):  # a reset, a sentinel, a gap and one burst
        rig.play(0, cards(1, **{field: count}))
    assert not rig.play(700, cards(1, **{field: 10**7})).changes
    assert found(rig.play(300, rising(0, climbing))) == [((0,), "warning", "inspect", field)]
    assert not rig.play(700, cards(1, **{field: 0})).firing


def test_an_nvlink_that_goes_down_needs_a_reset_unless_mig_or_a_lost_peer_explains_it():
    whole, less = {"nvlinks_up": 18}, {"nvlinks_up": 16, "inactive_nvlinks": (4, 5)}
    rig = Rig(10).play(20, cards(each=whole)).play(30, cards(each=whole, **less)).play(20, cards(each=whole))
    assert not rig.changes
    assert found(rig.play(60, cards(each=whole, **less))) == [((0,), "critical", "reset", "nvlink_down")]
    assert (rig.alert.summary, rig.alert.evidence) == (
        "GPU 0 has 16 of its 18 NVLinks up.",
        ("Inactive: links 4 and 5.",),
    )
    assert not rig.play(60, cards(each=whole, nvlinks_up=0, mig_enabled=True)).firing
    assert rig.play(120, cards(each=less, fault="lost")).alert.kind == "hardware_fault"


def test_nvlinks_that_were_never_up_on_one_card_alone_are_only_shown():
    assert found(Rig().play(4, cards(each={"nvlinks_up": 18}, nvlinks_up=17))) == [((0,), "info", None, "nvlink_down")]
    assert not Rig().play(4, cards(each={"nvlinks_up": 12}, nvlinks_up=0)).changes  # it has no bridge


def ports(**first):
    healthy = {"up": True, "gigabits_per_second": 400, "times_down": 1, "errors": 7}
    unused = Port(device="mlx5_1", up=False, errors=first.get("errors"))
    return node(gpu(holding(100, 10)), ports=(Port(device="mlx5_0", **healthy | first), unused))


@pytest.mark.parametrize(
    ("later", "severity", "symptom"),
    [
        (ports(up=False, gigabits_per_second=None), "critical", "port_down"),
        (ports(gigabits_per_second=100), "warning", "port_slow"),
        (lambda t: ports(times_down=t // 50), "warning", "port_flapping"),
        (lambda t: ports(errors=t * 3), "warning", "port_errors"),
    ],
)
def test_a_port_that_was_up_is_watched_and_an_unused_one_is_not(later, severity, symptom):
    rig = Rig(10).play(60, ports()).play(60, ports(up=False)).play(20, ports())
    assert not rig.changes
    assert found(rig.play(200, later)) == [((), severity, "inspect", symptom)]
    assert rig.alert.summary.startswith("InfiniBand port mlx5_0:1 ")
    assert "mlx5_1" not in str(rig.alert)
    assert rig.alert.at_risk[0].user == "user1"
    assert rig.play(60, node(gpu())).firing
    assert not rig.play(700, ports()).firing


def test_a_port_that_stays_down_for_a_week_was_unplugged_on_purpose():
    rig = Rig(300).play(0, ports()).play(6 * DAY, ports(up=False))
    assert rig.firing
    assert not rig.play(1.1 * DAY, ports(up=False)).firing


@pytest.mark.parametrize(
    ("readings", "severity", "symptom"),
    [
        ({"fabric_state": 2}, "critical", "fabric_not_joined"),
        ({"fabric_status": 999}, "critical", "fabric_join_failed"),
        ({"fabric_health_mask": 0x1A9, "fabric_health_summary": 3}, "warning", "fabric_bandwidth"),
        ({"fabric_health_mask": 0x1A6}, "warning", "fabric_route_recovery"),
        ({"fabric_health_mask": 0x19A, "fabric_health_summary": 2}, "critical", "fabric_route_unhealthy"),
        ({"fabric_health_mask": 0x16A}, "warning", "fabric_timeout_recovery"),
        ({"fabric_health_mask": 0x4AA}, "critical", "fabric_configuration"),
        ({"fabric_health_summary": 2}, "critical", "fabric_unhealthy"),
    ],
)
def test_a_fabric_fault_is_one_alert_for_a_gpu_or_for_the_node(readings, severity, symptom):
    assert found(Rig(20).play(220, cards(each=JOINED | readings))) == [((0, 1, 2, 3), severity, "inspect", symptom)]
    rig = Rig(20).play(220, cards(each=JOINED, **readings))
    assert found(rig.play(100, cards())) == [((0,), severity, "inspect", symptom)]
    assert not rig.play(60, cards(each=JOINED)).firing


def test_a_recovery_that_leaves_the_fabric_unhealthy_is_critical_only_if_it_lasts():
    recovering = cards(each=JOINED, fabric_health_mask=0x1A6, fabric_health_summary=2)
    rig = Rig(20).play(160, recovering)
    assert not rig.changes
    assert rig.play(60, recovering).alert.severity == "critical"


def test_a_fabric_that_is_starting_or_gives_sentinels_is_quiet():
    rig = Rig(10).play(150, node(gpu(fabric_state=2), fabric_manager_running=False))
    odd = {"fabric_health_mask": (1 << 32) - 1, "fabric_health_summary": 255, "fabric_status": (1 << 32) - 1}
    assert not rig.play(300, node(gpu(**JOINED | odd), fabric_manager_running=True)).changes


@pytest.mark.parametrize(
    ("readings", "severity"), [({}, "critical"), ({"fabric_state": 2}, "critical"), (JOINED, "warning")]
)
def test_a_missing_fabric_manager_is_one_alert(readings, severity):
    rig = Rig(20).play(220, node(gpu(**readings), gpu(index=1, **readings), fabric_manager_running=False))
    assert (rig.alert.severity, rig.alert.gpus, rig.alert.symptoms[0]) == (severity, (0, 1), "fabric_manager_missing")


def test_a_fatal_sxid_lasts_until_a_reboot_and_another_is_only_shown():
    def logged(code, fatal):
        return node(gpu(), boot_id="first", sxids=(Sxid(switch="0000:05:00.0", code=code, fatal=fatal),))

    idle = node(gpu(), boot_id="first")
    rig = Rig(120).play(0, logged(12028, False))
    assert found(rig) == [((0,), "info", None, "sxid_12028")]
    assert found(rig.play(0, logged(20034, True)).play(2 * HOUR, idle)) == [((0,), "critical", "reboot", "sxid_20034")]
    assert not rig.play(300, node(gpu(), boot_id="second")).firing


def test_a_count_that_dips_and_comes_back_is_no_climb():
    """A sum dips whenever one of its counters cannot be read."""
    rig = Rig(30).play(900, lambda t: ports(errors=5000 + t // 30 if t % 90 == 0 else t // 30))
    assert not rig.changes
    assert found(rig.play(300, lambda t: ports(errors=(t - 900) * 30)))[0][-1] == "port_errors"


def test_a_desktop_card_that_is_busy_at_its_idle_clock_may_keep_a_slow_link():
    desktop = {"name": "NVIDIA GeForce RTX 4090", "max_sm_clock_mhz": 3105, "sm_clock_mhz": 2520}
    slow = {"pcie_generation": 1, "pcie_width": 8, "utilization": 40}
    rig = Rig(10).play(20, cards(1, desktop)).play(300, cards(1, desktop, **slow, sm_clock_mhz=210))
    assert not rig.changes
    assert rig.play(120, cards(1, desktop, **slow)).alert.symptoms == ("pcie_width", "pcie_generation")


def test_a_peer_that_is_gone_or_in_mig_mode_explains_the_nvlinks_that_led_to_it():
    def after(later, seconds=300, interval=20):
        return Rig(interval).play(40, cards(2, {"nvlinks_up": 12})).play(seconds, later)

    assert not after(cards(2, {"nvlinks_up": 0}, mig_enabled=True)).changes
    assert {alert.kind for alert in after(cards(1, nvlinks_up=0), 1.1 * DAY, 300).changes} == {"hardware_fault"}
    # Behind a switch, a card's links do not lead to its peers.
    assert found(after(cards(2, JOINED | {"nvlinks_up": 10}, mig_enabled=True))) == [
        ((1,), "critical", "reset", "nvlink_down")
    ]
