"""The verdict that each fault leads to, and how it escalates."""

import time

import pytest
from msgspec.structs import replace

from benchmarks.synthetic import process
from gpuwatch.agent.missed_faults import MissedFaults
from gpuwatch.collect.kmsg import KernelLog
from gpuwatch.collect.scontrol import read_node_drain
from gpuwatch.config.settings import Settings
from gpuwatch.doctor.health import with_logged_events
from gpuwatch.knowledge.xids import XIDS
from gpuwatch.model.check import check_of
from gpuwatch.model.kinds import HEALTH_KINDS
from gpuwatch.model.schedulers import SchedulerFacts
from gpuwatch.model.snapshot import DriverProblem
from gpuwatch.model.summary import summarize
from gpuwatch.pipeline.one_shot import check_once
from tests.detect.rig import Rig, gpu, holding, node


def summary_after(snapshot):
    step = Rig().play(20, snapshot).pipeline.step(snapshot)
    return summarize(step.report, step.firing)


@pytest.mark.parametrize(
    ("fault", "health", "action", "exit_code"),
    [
        ({}, "healthy", None, 0),
        ({"xids": (63,)}, "healthy", None, 0),
        ({"remapped_rows_corrected": 400}, "degraded", "replace", 0),
        ({"row_remap_pending": True}, "drain", "reset", 1),
        ({"xids": (48,)}, "drain", "reset", 1),
        ({"xids": (79,)}, "drain", "reboot", 1),
        ({"xids": (54,)}, "drain", "inspect", 1),
        ({"row_remap_failed": True}, "drain", "replace", 1),
    ],
)
def test_a_fault_gives_its_card_and_the_node_a_verdict(fault, health, action, exit_code):
    summary = summary_after(node(gpu(), gpu(index=1, **fault)))
    check = check_of(summary, "agent")
    assert (check.health, check.next_action, check.exit_code) == (health, action, exit_code)
    assert [(one.health, one.next_action) for one in check.gpus] == [("healthy", None), (health, action)]
    assert check.line.startswith(f"{health}: {'GPU 1' if action else '2 GPUs'}")


def test_no_xid_that_a_program_can_cause_drains_a_node_however_often_it_comes():
    codes = tuple(code for code, entry in XIDS.items() if entry.blame != "card")
    rig = Rig().play(120, lambda now: node(gpu(holding(100 * (1 + int(now) // 10), 10), xids=codes)))
    step = rig.pipeline.step(node(gpu()))
    assert "kernel_fault" in {alert.kind for alert in rig.changes}
    assert summarize(step.report, step.firing).verdict.health == "healthy"


@pytest.mark.parametrize("reason", ["no_library", "no_permission", "released"])
def test_a_node_that_cannot_be_read_is_not_called_healthy(reason):
    check = check_of(summary_after(node(driver_problem=DriverProblem(reason=reason, message="Why\nnot."))), "agent")
    assert (check.exit_code, check.line) == (2, "unknown: Why\\nnot.")


def test_a_cordoned_node_is_not_offered_and_still_passes():
    summary = summary_after(node(gpu(), schedulers=SchedulerFacts(cordoned=True)))
    assert (summary.gpus[0].state, summary.gpus[0].not_free_reason) == (
        "reserved",
        "the node is cordoned in Kubernetes",
    )
    assert check_of(summary, "agent").exit_code == 0


@pytest.mark.parametrize(
    ("state", "reason", "expected"),
    [
        ("IDLE", "", None),
        ("MIXED+PLANNED", "", None),
        ("IDLE+POWERED_DOWN", "", None),
        ("MIXED+DRAIN", "   Reason=fan [2] State=x [root@2026-12-25T12:00:00]\n", "drained in Slurm: fan [2] State=x"),
        ("DOWN*+DRAIN+NOT_RESPONDING", "   Reason=Not responding\n", "down in Slurm: Not responding"),
        ("IDLE+MAINTENANCE+RESERVED", "", "reserved for maintenance in Slurm"),
    ],
)
def test_slurms_states(state, reason, expected):
    drain = read_node_drain(f"NodeName=n1 Arch=x86_64\n   State={state} ThreadsPerCore=1\n{reason}")
    assert (drain and drain.describe()) == expected


def reboot(rig, boot):
    rig.restart(down_for=300)
    return rig.play(60, node(gpu(), boot_id=boot))


def test_a_fault_that_keeps_returning_asks_for_a_reboot_an_inspection_and_a_replacement():
    rig = Rig().play(10, node(gpu(xids=(48,), ecc_uncorrected=1), boot_id="a"))
    rig.restart()  # of the agent alone, which is no repair
    assert rig.play(10, node(gpu(xids=(48,), ecc_uncorrected=2), boot_id="a")).alert.next_action == "reset"
    assert not rig.play(60, node(gpu(ecc_uncorrected=0), boot_id="a")).firing
    alert = rig.play(10, node(gpu(xids=(48,), ecc_uncorrected=1), boot_id="a")).alert
    assert alert.next_action == "reboot" and alert.summary.endswith("The fault came back after a reset.")
    for boot, action in (("b", "inspect"), ("c", "replace")):
        assert not reboot(rig, boot).firing
        alert = rig.play(10, node(gpu(xids=(48,)), boot_id=boot)).alert
        assert alert.next_action == action and alert.summary.endswith("after a reboot.")
    assert "has come back 3 times" in alert.evidence[0]


def test_an_xid_that_expires_beside_its_memory_error_is_no_return():
    rig = Rig().play(2, node(gpu(xids=(48,), ecc_uncorrected=1), boot_id="a"))
    alert = rig.play(700, node(gpu(holding(100, 10), ecc_uncorrected=1, utilization=50), boot_id="a")).alert
    assert (alert.symptoms, alert.next_action) == (("ecc_uncorrected",), "reset")


def test_a_mild_fault_that_outlasts_its_reboot_still_drains():
    rig = Rig().play(10, node(gpu(row_remap_pending=True), boot_id="a"))
    rig.restart(down_for=300)
    alert = rig.play(10, node(gpu(row_remap_pending=True), boot_id="b")).alert
    assert (alert.severity, alert.next_action) == ("critical", "inspect")


@pytest.mark.parametrize(("code", "index", "days"), [(119, 0, 0), (48, 1, 0), (48, 0, 8)])
def test_another_fault_another_card_or_a_much_later_one_starts_afresh(code, index, days):
    rig = reboot(Rig().play(10, node(gpu(xids=(48,)), gpu(index=1), boot_id="a")), "b")
    rig.now += days * 86400
    cards = (gpu(index=each, xids=(code,) if each == index else ()) for each in (0, 1))
    assert rig.play(60, node(*cards, boot_id="b")).alert.next_action == "reset"


LOADED = "NVRM: loading NVIDIA UNIX x86_64 Kernel Module  535.104.05"


def xid_line(code, text="something"):
    return f"NVRM: Xid (PCI:0000:07:00): {code}, pid=7, name=x, {text}"


@pytest.mark.parametrize(
    ("lines", "job_age", "expected"),
    [
        ([LOADED, xid_line(48)], None, "drain"),
        ([xid_line(48), LOADED], None, "healthy"),
        ([xid_line(48)], 60, "drain"),
        ([xid_line(48)], 900, "healthy"),  # a later job has worked for long enough
        ([xid_line(48)], 9000, "drain"),  # this job is older than the Xid
        ([xid_line(94)], None, "healthy"),  # it needs no repair, and is two hours old
        ([xid_line(13), xid_line(31)], None, "healthy"),
        (["nvidia-nvswitch0: SXid (PCI:0000:c1:00.0): 20034, Fatal, Link 30 LTSSM Fault Up"], None, "drain"),
    ],
)
def test_without_an_agent_the_kernel_log_stands_in(tmp_path, lines, job_age, expected):
    (tmp_path / "kmsg").write_text("".join(f"4,{n},{n + 1}000000,-;{line}\n" for n, line in enumerate(lines)))
    jobs = [replace(process(100, "user1"), start_time=50_000 - job_age)] if job_age else []
    card = gpu(*[holding(100, 10) for _ in jobs], pci_bus_id="00000000:07:00.0", utilization=50)
    snapshot = replace(node(card, processes=jobs), time=50_000)
    snapshot = with_logged_events(snapshot, KernelLog.read_past(str(tmp_path / "kmsg")), uptime=7200)
    result = check_once([snapshot], Settings(), HEALTH_KINDS)
    assert summarize(result.report, result.findings).verdict.health == expected


@pytest.mark.parametrize(
    ("code", "age", "stopped_for", "recovery_action", "expected"),
    [
        (119, 600, None, None, (119,)),
        (119, 600, 900, None, (119,)),
        (119, 600, 300, None, ()),  # the last run saw it, and perhaps its reset too
        (119, 90_000, None, None, ()),
        (119, 600, None, 0, ()),  # the driver asks for nothing
        (13, 600, None, None, ()),
    ],
)
def test_an_agent_takes_up_the_faults_that_it_missed_once(
    tmp_path, monkeypatch, code, age, stopped_for, recovery_action, expected
):
    monkeypatch.setattr(time, "monotonic", lambda: 100_000)
    (tmp_path / "kmsg").write_text(f"4,1,{100_000 - age}000000,-;{xid_line(code)}\n")
    missed = MissedFaults(str(tmp_path / "kmsg"), stopped_for and time.time() - stopped_for)
    snapshot = node(gpu(pci_bus_id="00000000:07:00.0", recovery_action=recovery_action))
    assert not missed.add_to(node()).gpus  # the driver is still starting
    assert [missed.add_to(snapshot).gpus[0].xids for _ in range(2)] == [expected, ()]
