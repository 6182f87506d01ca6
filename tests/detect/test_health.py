import pytest
from msgspec.structs import replace

from gpuwatch.config.forecast import HealthSettings
from gpuwatch.config.settings import Settings
from gpuwatch.knowledge.xids import XIDS, xid
from gpuwatch.model.gpu import Gpu, XidDetail
from gpuwatch.model.snapshot import DriverProblem
from gpuwatch.pipeline.one_shot import check_once
from tests.detect.rig import Rig, gpu, holding, node

HOUR = 3600
JOB = holding(100, 10)
HEALTHY = node(gpu(JOB))


def problem(reason, **fields):
    return node(driver_problem=DriverProblem(reason=reason, message="It says why.", **fields))


@pytest.mark.parametrize(
    ("codes", "kind", "severity"),
    [
        ([13, 31, 43, 69, 8, 109], "kernel_fault", "warning"),
        ([48, 64, 74, 79, 95, 119, 120, 140], "hardware_fault", "critical"),
        ([92, 94, 999], "hardware_fault", "warning"),
        ([63, 121], "hardware_fault", "info"),
    ],
)
def test_each_xid_raises_its_kind_with_its_meaning_and_action(codes, kind, severity):
    for code in codes:
        alert = Rig().play(4, HEALTHY).play(0, node(gpu(JOB, xids=(code,)))).alert
        assert (alert.kind, alert.severity, alert.fix) == (kind, severity, xid(code).action(0))
        assert f"Xid {code}" in alert.summary
        assert xid(code).meaning in alert.summary


def test_every_entry_has_an_action_and_only_the_card_needs_repair():
    for entry in XIDS.values():
        assert "{" not in entry.action(3)
        assert entry.blame == "card" or not entry.needs_repair
    assert "--gpu-reset -i 3" in xid(48).action(3)


def test_echoes_and_ignored_codes_are_silent():
    rig = Rig(health=HealthSettings(ignore_xids=(13, 92)))
    assert not rig.play(10, node(gpu(JOB, xids=(45, 154, 13, 92)))).changes


def test_an_xid_154_that_asks_for_a_reset_is_a_fault_even_if_its_text_comes_late():
    text = "GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)"
    rig = Rig().play(0, node(gpu(xids=(154,)))).play(0, node(gpu(xid_details=(XidDetail(code=154, message=text),))))
    assert rig.alert.severity == "critical"
    assert xid(154, "GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)").severity == "info"


def test_a_kernel_fault_names_the_process_that_has_just_died_and_clears_in_ten_minutes():
    rig = Rig().play(10, HEALTHY).play(0, node(gpu(xids=(13, 13, 43))))
    assert (rig.alert.pids, rig.alert.users) == ((100,), ("user1",))
    assert rig.alert.evidence[0].startswith("Xid 13, 2 times")
    assert rig.play(580, node(gpu())).firing
    assert not rig.play(40, node(gpu())).firing


@pytest.mark.parametrize(("details", "pids"), [((XidDetail(code=31, pid=200),), (200,)), ((), ())])
def test_on_a_shared_card_only_the_kernel_log_can_name_the_culprit(details, pids):
    rig = Rig().play(0, node(gpu(JOB, holding(200, 5), xids=(31,))))
    rig.play(0, node(gpu(JOB, xid_details=details))).play(10, HEALTHY)
    assert [alert.pids for alert in rig.changes] == [pids]


def test_a_crash_loop_is_one_alert():
    rig = Rig()
    for pid in range(100, 110):
        rig.play(20, node(gpu(holding(pid, 5)))).play(0, node(gpu(xids=(31,)))).play(10, node(gpu()))
    assert rig.alert.evidence[0].startswith("Xid 31, 10 times")
    assert len({alert.id for alert in rig.changes}) == 1


def test_one_failure_is_one_alert_that_blames_no_program():
    failing = gpu(JOB, xids=(48, 31, 63, 45), ecc_uncorrected=1, row_remap_pending=True)
    alert = Rig().play(4, HEALTHY).play(0, node(failing)).play(10, node(replace(failing, xids=(43,)))).alert
    assert (alert.kind, alert.pids, alert.at_risk[0].pids) == ("hardware_fault", (), (100,))
    assert "Xid 48" in alert.summary
    assert "1 uncorrected memory error" in " ".join(alert.evidence)


@pytest.mark.parametrize(
    "repaired",
    [
        node(gpu(), boot_id="second"),
        node(gpu(energy_joules=5), boot_id="first"),
        node(gpu(holding(300, 5), utilization=90), boot_id="first"),
    ],
    ids=["reboot", "driver loaded again", "new programs run"],
)
def test_an_xid_that_needs_a_repair_fires_until_there_is_a_sign_of_one(repaired):
    broken = node(gpu(JOB, energy_joules=1e6, utilization=90), boot_id="first")
    rig = Rig(120).play(0, node(replace(broken.gpus[0], xids=(119,)), boot_id="first")).play(3 * HOUR, broken)
    rig.restart()
    assert rig.play(HOUR, broken).firing
    assert not rig.play(900, repaired).firing


def test_a_lesser_xid_clears_after_an_hour():
    rig = Rig(60).play(0, node(gpu(xids=(92,)))).play(HOUR - 120, node(gpu()))
    assert rig.firing
    assert not rig.play(240, node(gpu())).firing


@pytest.mark.parametrize(
    ("field", "bad", "good", "severity"),
    [
        ("ecc_uncorrected", 2, 0, "critical"),
        ("row_remap_pending", True, False, "warning"),
        ("row_remap_failed", True, False, "critical"),
    ],
)
def test_bad_memory_fires_until_a_reading_says_otherwise(field, bad, good, severity):
    rig = Rig(10).play(20, node(gpu(ecc_corrected=9, **{field: good})))
    assert not rig.changes
    assert rig.play(0, node(gpu(**{field: bad}))).play(300, node(gpu())).alert.severity == severity
    assert not rig.play(60, node(gpu(**{field: good}))).firing


def test_memory_errors_from_before_the_agent_started_are_a_warning():
    assert Rig().play(4, node(gpu(ecc_uncorrected=3))).alert.severity == "warning"


@pytest.mark.parametrize(
    ("fault", "said"),
    [("lost", "is lost"), ("hang", "hangs"), ("crash", "crashes"), ("reset_required", "reset"), ("error", "error")],
)
def test_an_unreadable_gpu_says_what_happened(fault, said):
    rig = Rig().play(4, HEALTHY).play(0, node(Gpu(index=0, uuid=gpu().uuid, fault=fault)))
    assert (rig.alert.kind, rig.alert.severity) == ("hardware_fault", "critical")
    assert said in rig.alert.summary
    assert not rig.play(40, HEALTHY).firing


@pytest.mark.parametrize("second", [gpu(index=1), gpu(index=1, uuid="GPU-new")], ids=["is back", "is replaced"])
def test_a_gpu_that_vanishes_fires_until_its_place_is_filled(second):
    rig = Rig().play(4, node(gpu(), gpu(index=1))).play(4, node(gpu()))
    assert not rig.changes
    rig.restart()
    assert rig.play(20, node(gpu())).alert.summary == "GPU 1 has vanished from the driver's list."
    assert "lost its access" in rig.alert.fix
    assert not rig.play(40, node(gpu(), second)).firing


def test_a_gpu_that_was_taken_out_is_forgotten_after_a_day():
    rig = Rig(300).play(0, node(gpu(), gpu(index=1))).play(25 * HOUR, node(gpu()))
    assert [state for _, state, _ in rig.story] == ["firing", "resolved"]


@pytest.mark.parametrize("reason", ["no_driver", "no_gpus", "hang"])
def test_losing_the_driver_is_one_alert_for_the_node(reason):
    both = node(gpu(), gpu(index=1))
    rig = Rig(10).play(20, both).play(150, problem(reason))
    assert (rig.alert.kind, rig.alert.gpus) == ("hardware_fault", ())
    assert not rig.play(60, both).firing


@pytest.mark.parametrize("reason", ["no_library", "no_driver", "no_gpus"])
def test_a_machine_that_never_had_gpus_is_silent(reason):
    assert not Rig(60).play(HOUR, problem(reason)).changes


def test_a_driver_mismatch_names_both_versions_and_lasts_until_the_gpus_are_back():
    mismatch = problem("version_mismatch", kernel_module_version="570.86.15", library_version="580.65")
    rig = Rig(10).play(20, HEALTHY).play(200, mismatch).play(60, problem("no_driver"))
    assert rig.alert.kind == "driver_mismatch"
    assert "(570.86.15)" in rig.alert.summary
    assert "(580.65)" in rig.alert.summary
    assert not rig.play(30, HEALTHY).firing


def clocks(reasons, utilization=99):
    return node(gpu(JOB, clock_event_reasons=reasons, utilization=utilization, temperature_celsius=88))


@pytest.mark.parametrize(
    ("reasons", "said", "severity"),
    [(0x24, "heat", "warning"), (0x48, "heat", "critical"), (0x88, "the power brake", "critical")],
)
def test_heat_and_the_power_brake_are_throttling(reasons, said, severity):
    rig = Rig().play(50, clocks(reasons))
    assert not rig.changes
    assert rig.play(20, clocks(reasons)).alert.summary == f"GPU 0's clocks are held down by {said}."
    assert rig.play(600, clocks(None)).alert.severity == severity
    assert not rig.play(200, clocks(0)).firing


@pytest.mark.parametrize("interval", [2, 300])
def test_a_power_cap_an_idle_card_and_blips_are_not_throttling(interval):
    rig = Rig(interval).play(600, clocks(0x717)).play(600, clocks(0x21, utilization=0))
    assert not rig.play(1800, lambda t: clocks(0 if t % 600 else 0x48)).changes


def test_a_card_that_flickers_at_its_thermal_limit_is_one_alert():
    rig = Rig().play(1200, lambda t: clocks(0x20 if t % 20 < 12 else 0))
    assert rig.story == [("throttled", "firing", "warning")]


@pytest.mark.parametrize("interval", [2, 30])
@pytest.mark.parametrize("at", [0, 30, 300])
@pytest.mark.parametrize("passing", [0xA8, 0x88, 0x68], ids=["brake too", "brake alone", "hardware thermal"])
def test_one_sample_of_another_reason_changes_neither_severity_nor_wording(interval, at, passing):
    rig = Rig(interval).play(600, lambda t: clocks(passing if t == at else 0x20))
    assert rig.story == [("throttled", "firing", "warning")]
    assert rig.alert.summary == "GPU 0's clocks are held down by heat."
    assert rig.alert.evidence[0] == "The driver reports software thermal slowdown."


def test_a_power_brake_that_lasts_is_critical_only_until_it_ends():
    rig = Rig().play(120, clocks(0x20)).play(70, clocks(0xA8))
    assert (rig.alert.severity, "heat and the power brake" in rig.alert.summary) == ("critical", True)
    rig.restart()
    rig.play(200, clocks(0x20))
    assert (rig.alert.severity, "brake" in rig.alert.summary + rig.alert.fix) == ("warning", False)
    assert len({alert.id for alert in rig.changes}) == 1


def test_reasons_that_take_turns_add_up_to_one_alert_named_for_the_longer():
    rig = Rig().play(16, clocks(0x20)).play(48, clocks(0x88))
    assert (rig.alert.severity, rig.alert.summary) == ("critical", "GPU 0's clocks are held down by the power brake.")


def test_a_crash_loop_is_worded_for_its_latest_crash():
    rig = Rig()
    for pid, codes in ((100, (13, 43)), (101, (31, 43))):
        rig.play(10, node(gpu(holding(pid, 5))))
        for code in codes:
            rig.play(0, node(gpu(holding(pid, 5), xids=(code,))))
        rig.play(10, node(gpu()))
        assert (rig.alert.pids, f"hit Xid {codes[0]} " in rig.alert.summary) == ((pid,), True)


def asks(before, after):
    return XidDetail(code=154, message=f"GPU recovery action changed from 0x0 ({before}) to 0x2 ({after})")


@pytest.mark.parametrize(
    ("readings", "severity", "action", "symptom"),
    [
        ({"recovery_action": 1}, "critical", "reset", "driver_asks_reset"),
        ({"recovery_action": 2}, "critical", "reboot", "driver_asks_reboot"),
        ({"recovery_action": 4}, "critical", "reset", "driver_asks_reset"),
        ({"sram_threshold_exceeded": True}, "critical", "replace", "sram_threshold_exceeded"),
        ({"page_retirement_pending": True}, "warning", "reset", "page_retirement_pending"),
        ({"retired_pages_corrected": 40, "retired_pages_uncorrected": 21}, "warning", "replace", "retirement_used_up"),
        ({"remapped_rows_uncorrected": 400}, "warning", "replace", "remapping_used_up"),
        ({"banks_without_spare_rows": 1}, "warning", "replace", "remapping_used_up"),
    ],
)
def test_a_fault_from_before_the_agent_started_says_what_to_do(readings, severity, action, symptom):
    rig = Rig(10).play(0, node(gpu(**readings))).play(100, node(gpu(**dict.fromkeys(readings, (1 << 32) - 1))))
    assert (rig.alert.severity, rig.alert.next_action, rig.alert.symptoms) == (severity, action, (symptom,))
    assert not rig.play(60, node(gpu(**dict.fromkeys(readings, 0)))).firing


def test_a_little_wear_is_quiet():
    worn = gpu(remapped_rows_corrected=20, retired_pages_corrected=5, lifetime_ecc_uncorrected=2, recovery_action=0)
    assert not Rig().play(10, node(worn)).changes


@pytest.mark.parametrize("code", [31, 45, 145])
def test_the_recovery_action_makes_a_mild_xid_the_cards_fault_until_its_reset(code):
    rig = (
        Rig(2).play(4, HEALTHY).play(0, node(gpu(JOB, xids=(code,)))).play(0, node(gpu(xids=(154,), recovery_action=1)))
    )
    rig.interval = 300
    alert = rig.play(2 * HOUR, node(gpu(recovery_action=1))).alert
    assert (alert.kind, alert.severity, alert.next_action) == ("hardware_fault", "critical", "reset")
    assert not [change for change in rig.changes if change.kind == "kernel_fault" and change.time > alert.time + 2]
    assert not rig.play(900, node(gpu(recovery_action=0))).firing


@pytest.mark.parametrize(
    "told", [{"xids": (154,), "xid_details": (asks("None", "Node Reboot Required"),)}, {"recovery_action": 2}]
)
def test_a_reboot_that_the_driver_asks_for_on_every_gpu_is_one_alert(told):
    def eight(**third):
        return node(*(gpu(index=index, **told | (third if index == 3 else {})) for index in range(8)))

    alert = Rig().play(4, eight()).play(30, eight(fault="lost", xids=(79,))).alert
    assert (alert.gpus, alert.next_action) == ((3,), "reboot")
    assert alert.symptoms == ("lost", "xid_79", "driver_asks_reboot")
    alert = Rig().play(30, eight(remapped_rows_corrected=3)).alert
    assert (len(alert.gpus), alert.next_action) == (8, "reboot")


def test_a_fatal_nvlink_xid_needs_a_reset_whatever_follows_it():
    def logged(word):
        return node(gpu(xids=(145,), xid_details=(XidDetail(code=145, message=f"RLW_CTRL {word} XC0 i0 Link 00"),)))

    rig = Rig(300).play(0, logged("Nonfatal"))
    assert (rig.alert.severity, rig.alert.next_action) == ("warning", "inspect")
    rig.play(0, logged("Fatal")).play(0, logged("Nonfatal")).play(2 * HOUR, node(gpu()))
    assert (rig.alert.severity, rig.alert.next_action, rig.alert.symptoms) == ("critical", "reset", ("xid_145",))


def test_every_code_in_the_drivers_header_from_140_on_has_an_entry():
    assert [code for code in (78, *range(140, 177)) if code not in XIDS] == []
    assert (xid(173).severity, xid(173).needs_repair) == ("critical", True)


def test_a_card_that_does_not_come_back_from_a_reboot_is_named():
    rig = Rig(10).play(20, node(gpu(), gpu(index=1, serial="1650223"), boot_id="first"))
    rig.restart(down_for=3 * 24 * HOUR)
    alert = rig.play(90, node(gpu(), boot_id="second")).alert
    assert (alert.symptoms, alert.next_action) == (("missing_after_reboot",), "inspect")
    assert "serial number 1650223" in alert.evidence[-1]


@pytest.mark.parametrize(
    "story",
    [
        [(4, node(gpu(JOB, xids=(119,)))), (60, node(gpu()))],
        [(4, node(gpu())), (0, node(gpu(xids=(119,)))), (60, node(gpu()))],
        [(60, node(Gpu(index=0, uuid=gpu().uuid, fault="lost")))],
        [(70, clocks(0x48)), (30, node(gpu(clock_event_reasons=0x48)))],
    ],
    ids=["died after the Xid", "died before it was read", "on a lost card", "throttled"],
)
def test_an_alert_keeps_the_jobs_that_it_hit_after_they_end(story):
    rig = Rig().play(10, node(gpu(holding(900, 1)))).play(30, HEALTHY)
    for seconds, snapshot in story:
        rig.play(seconds, snapshot)
    rig.restart()
    rig.play(4, node(gpu(holding(200, 5), clock_event_reasons=0x48))).play(200, node(gpu(energy_joules=1)))
    was_still_faulty = not story[-1][1].gpus[0].fault
    assert [job.user for job in rig.changes[-1].at_risk] == ["user1", "user2"][: 1 + was_still_faulty]


@pytest.mark.parametrize("lasted", [0, 300])
def test_a_one_shot_check_names_the_jobs_that_a_fault_hit(lasted):
    (finding,) = check_once([node(gpu(JOB, xids=(79,)))], Settings(), lasted=lasted).findings
    assert (finding.kind, [job.pids for job in finding.at_risk]) == ("hardware_fault", [(100,)])
