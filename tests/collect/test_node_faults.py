"""Faults of cards, links and the fabric, from the stand-in, sysfs and the kernel log to alerts, metrics and reports.

The samples are real, and their times are set, so that minutes pass in a moment.
"""

from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from gpuwatch.collect import sysfs as sysfs_reader
from gpuwatch.config.metrics import MetricsSettings
from gpuwatch.config.settings import Settings
from tests.collect import sysfs
from tests.collect.support import frame, gpu, held
from tests.nvml_stub.state import RECOVERY_ACTION_EVENT, UNAVAILABLE_EVENT
from tests.support.app import local_app

STEP_SECONDS, STEPS = 30, 12
JOB = {"pid": 500, "ppid": 1, "uid": 0, "command": ["python", "train.py"], "environ": {}}
HEALTHY = {
    "nvlinks_up": 17,
    "inactive_nvlinks": [17],
    "stub_sleeping_nvlinks": [3],
    "fabric_state": 3,
    "fabric_health_mask": 0x1AA,
    "recovery_action": 0,
    "sram_threshold_exceeded": False,
    "stub_events": [(RECOVERY_ACTION_EVENT, 0)],  # any event has the slow readings taken at once
}
# Each GPU's fault by the step, and the kind, next action and symptoms of the alert that it should get.
FAULTS = [
    (lambda step: {"pcie_generation": 1, "utilization": 0}, None),
    (lambda step: {"pcie_width": 8, "pcie_replays": 500 * step}, "link_degraded inspect pcie_width pcie_replays"),
    (lambda step: {"pcie_generation": 2}, "link_degraded inspect pcie_generation"),
    (lambda step: {"nvlinks_up": 16, "inactive_nvlinks": [4, 17]}, "link_degraded reset nvlink_down"),
    (
        lambda step: {"nvlink_replays": 5 * step, "nvlink_recoveries": step, "nvlink_crc_errors": 10**5 * step},
        "link_degraded inspect nvlink_recoveries nvlink_replays nvlink_crc_errors",
    ),
    (lambda step: {"fabric_state": 2}, "fabric_fault inspect fabric_not_joined"),
    (lambda step: {"fabric_status": 999}, "fabric_fault inspect fabric_join_failed"),
    (lambda step: {"fabric_health_mask": 0x19A}, "fabric_fault inspect fabric_route_unhealthy"),
    (lambda step: {"fabric_health_summary": 3}, "fabric_fault inspect fabric_bandwidth"),
    (lambda step: {"recovery_action": 1}, "hardware_fault reset driver_asks_reset"),
    (lambda step: {"sram_threshold_exceeded": True}, "hardware_fault replace sram_threshold_exceeded"),
    (lambda step: {"page_retirement_pending": True}, "hardware_fault reset page_retirement_pending"),
    (lambda step: {"remapped_rows_uncorrected": 400}, "hardware_fault replace remapping_used_up"),
    (lambda step: {"banks_without_spare_rows": 2}, "hardware_fault replace remapping_used_up"),
    (lambda step: {"stub_events": [(UNAVAILABLE_EVENT, 119)] * (step == 2)}, "hardware_fault reset xid_119"),
]


def firing(local):
    alerts = local.client.get("/api/v1/alerts").json["alerts"]
    return sorted(
        (a["gpus"], " ".join([a["kind"], a["next_action"], *a["symptoms"]])) for a in alerts if "symptoms" in a
    )


def timed(snapshots):
    return [replace(snapshot, time=1_800_000_000 + STEP_SECONDS * step) for step, snapshot in enumerate(snapshots)]


def test_many_faults_at_once_each_get_their_own_alert(tmp_path, stub, new_sampler, monkeypatch):
    def node_at(step):
        cards = [HEALTHY | (fault(step) if step >= 2 else {}) for fault, _ in FAULTS]
        cards[0] |= {"serial": "1650223", "part_number": "692-2G520", "vbios_version": "96.00.74", "minor": 31}
        cards[1] |= {"stub_module": 4, "serial": "N/A"}
        cards[-1] |= {"allocations": [held(500)] * (step < 2)}  # the job is dead by the time that its Xid is read
        is_bad = step >= 2
        sysfs.port(root, "mlx5_0", state="1: DOWN" if is_bad else "4: ACTIVE")
        sysfs.port(root, "mlx5_1", rate=f"{100 if is_bad else 400} Gb/sec (4X)", link_layer="Ethernet")
        sysfs.port(root, "mlx5_2", link_downed=step, symbol_error=300 * step)
        sysfs.port(root, "mlx5_3", state="1: DOWN")
        return frame(*(gpu(index, **card) for index, card in enumerate(cards)), processes=[JOB])

    root, snapshots = tmp_path / "sys", []
    monkeypatch.setattr(sysfs_reader, "_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(sysfs_reader, "_WAIT_SECONDS", 30)
    sysfs.slot(root, "0000:3a:00.0", width=16, name=7)
    node, sampler = stub(node_at(0)), new_sampler(sysfs=str(root))
    for step in range(STEPS):
        node.show(node_at(step))
        snapshots.append(sampler.sample())

    first, second = snapshots[-1].gpus[:2]
    assert (first.serial, first.part_number, first.vbios_version) == ("1650223", "692-2G520", "96.00.74")
    assert (first.slot, first.pcie_slot_width, first.nvlinks_up, first.inactive_nvlinks) == ("slot 7", 16, 17, (17,))
    assert (second.slot, second.serial) == ("module 4", None)

    with local_app(tmp_path, Settings(metrics=MetricsSettings(dcgm=True))) as local:
        local.feed(timed(snapshots))
        ports = ([], "link_degraded inspect port_down port_slow port_flapping port_errors")
        assert firing(local) == [ports, *(([index], alert) for index, (_, alert) in enumerate(FAULTS) if alert)]

        (job,) = {
            job["job"]["id"] for a in local.client.get("/api/v1/alerts").json["alerts"] for job in a.get("at_risk", ())
        }
        report = local.client.get("/api/v1/usage/job", query_string={"id": job}).json
        assert not report["running"]
        assert ["xid_119"] in [finding["symptoms"] for finding in report["findings"]]

        grown = next(a for a in local.client.get("/api/v1/alerts").json["alerts"] if a["gpus"] == [4])
        changes = local.client.get(f"/api/v1/alerts/{grown['id']}").json["changes"]
        assert (grown["revision"] > 1, len(changes)) == (True, 1)  # a further symptom is stored, but is no new step

        families = text_string_to_metric_families(local.client.get("/metrics").text)
        series = {
            (s.name, s.labels.get("gpu") or s.labels.get("device")): s for family in families for s in family.samples
        }
    expected = {
        ("gpuwatch_gpu_pcie_link_lanes", "1"): 8,
        ("DCGM_FI_DEV_PCIE_LINK_GEN", "2"): 2,
        ("gpuwatch_gpu_nvlinks_up", "3"): 16,
        ("DCGM_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL", "4"): 5 * (STEPS - 1),
        ("DCGM_FI_DEV_FABRIC_MANAGER_STATUS", "6"): 4,
        ("gpuwatch_gpu_recovery_action", "9"): 1,
        ("gpuwatch_port_up", "mlx5_0"): 0,
        ("gpuwatch_port_rate_bytes_per_second", "mlx5_1"): 12.5e9,
    }
    assert {key: series[key].value for key in expected} == expected
    assert ("gpuwatch_gpu_page_retirement_pending", "0") not in series
    assert series["DCGM_FI_DEV_XID_ERRORS", "0"].labels.items() >= {"device": "nvidia0", "err_msg": "No Error"}.items()
    assert "GSP" in series["DCGM_FI_DEV_XID_ERRORS", "14"].labels["err_msg"]


def test_the_kernel_log_of_a_failing_node_gives_one_alert_for_the_card_and_one_for_the_fabric(
    tmp_path, stub, new_sampler
):
    log, root = tmp_path / "kmsg", tmp_path / "sys"
    log.touch()
    sysfs.nvswitch(root)
    stub(frame(*map(gpu, range(8))))
    sampler = new_sampler(kernel_log=str(log), sysfs=str(root))
    snapshots = [sampler.sample()]
    changed = "NVRM: Xid (PCI:0000:{:02x}:00): 154, GPU recovery action changed from 0x0 (None) to {}".format
    switch = "nvidia-nvswitch0: SXid (PCI:0000:05:00.0): {}".format
    lines = [
        "NVRM: Xid (PCI:0000:3d:00): 79, GPU has fallen off the bus.",
        changed(0x3D, "0x1 (GPU Reset Required)"),
        *(changed(0x3A + index, "0x2 (Node Reboot Required)") for index in range(8)),
        switch("12028, Non-fatal, Link 32 egress non-posted PRIV error (First)"),
        switch("20034, Fatal, Link 30 LTSSM Fault Up"),
        switch("20034, Severity 1 Engine instance 30 Sub-engine instance 00"),
        switch("20034, Data {0x10000000, 0x10000000}"),
    ]
    log.write_text("".join(f"4,{number},5000000,-;{line}\n" for number, line in enumerate(lines)))
    snapshots += [sampler.sample() for _ in range(2)]
    assert [(sxid.code, sxid.fatal) for sxid in snapshots[1].sxids] == [(20034, True), (12028, False)]
    with local_app(tmp_path) as local:
        local.feed(timed(snapshots))
        assert firing(local) == [
            (list(range(8)), "fabric_fault reboot fabric_manager_missing sxid_20034 sxid_12028"),
            ([3], "hardware_fault reboot xid_79 driver_asks_reboot"),
        ]
