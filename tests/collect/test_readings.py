"""What real pynvml reads from the stub."""

import importlib.util
import json

import msgspec
import pytest

from gpuwatch.collect.sampler import sample_briefly
from gpuwatch.model.gpu import Allocation, MigInstance
from gpuwatch.text import GIB
from tests.collect.support import frame, gpu, held, run_python, sample_until, settings

READINGS = {
    "compute_mode": "exclusive_process",
    "utilization": 97,
    "memory_utilization": 36,
    "power_watts": 440.5,
    "power_limit_watts": 700,
    "temperature_celsius": 71,
    "memory_temperature_celsius": 78,
    "sm_clock_mhz": 1755,
    "clock_event_reasons": 0x44,
    "ecc_corrected": 12,
    "ecc_uncorrected": 2,
    "remapped_rows_corrected": 3,
    "remapped_rows_uncorrected": 1,
    "row_remap_pending": True,
    "row_remap_failed": False,
    "sm_activity": 0.08,
    "sm_occupancy": 21.5,
    "tensor_activity": 44,
    "pcie_tx_bytes_per_second": 1 << 20,
    "pcie_rx_bytes_per_second": 2 << 20,
    "nvlink_tx_bytes_per_second": 3 << 30,
    "nvlink_rx_bytes_per_second": 4 << 30,
}
PIDS = range(5_000_001, 5_001_000)  # above any real pid


def lists(*versions):
    kinds = ("Compute", "Graphics", "MPSCompute")
    return [f"nvmlDeviceGet{kind}RunningProcesses{version}" for kind in kinds for version in versions]


def test_every_reading_arrives_in_its_unit(stub, new_sampler):
    shown = gpu(0, **READINGS)
    stub(frame(shown))
    snapshot = sample_until(new_sampler(), lambda snapshot: snapshot.gpus[0].sm_activity)
    read = msgspec.structs.asdict(snapshot.gpus[0])
    assert {name: read[name] for name in shown} == {**shown, "allocations": ()}
    assert read["dram_activity"] == 36
    assert read["energy_joules"] > 0
    assert (snapshot.driver_version, snapshot.cuda_version, snapshot.driver_problem) == ("580.178.04", "13.0", None)
    assert 0 < snapshot.host_memory_available < snapshot.host_memory_total
    assert snapshot.boot_id


def test_unsupported_readings_are_unknown_and_not_zero(stub, new_sampler):
    stub(frame(gpu(0, held(PIDS[0], memory=None), utilization=None, minor=None)))
    (read,) = new_sampler().sample().gpus
    unknown = "utilization minor power_watts temperature_celsius ecc_uncorrected sm_activity fan_percent fault"
    assert {getattr(read, name) for name in unknown.split()} == {None}
    assert read.allocations == (Allocation(pid=PIDS[0], memory_used=None, sm_utilization=None),)


def test_a_pid_in_several_lists_appears_once_and_is_not_summed(stub, new_sampler):
    both, drawing, client = PIDS[:3]
    allocations = [held(both, 3 * GIB, kind="graphics"), held(both, 3 * GIB, sm_utilization=40)]
    allocations += [held(drawing, kind="graphics"), held(client, None, kind="mps"), held(client, 2 * GIB)]
    stub(frame(gpu(0, *allocations)))
    assert new_sampler().sample().gpus[0].allocations == (
        Allocation(pid=both, kind="compute", memory_used=3 * GIB, sm_utilization=40),
        Allocation(pid=drawing, kind="graphics", memory_used=GIB, sm_utilization=0),
        Allocation(pid=client, kind="mps", memory_used=2 * GIB, sm_utilization=0),
    )


@pytest.mark.parametrize("kind", ["graphics", "mps"])
def test_a_process_of_another_kind_is_seen_at_once_on_a_gpu_that_had_settled(stub, new_sampler, kind):
    node, sampler = stub(frame(gpu(0, held(PIDS[0])))), new_sampler()
    for _ in range(3):
        sampler.sample()
    node.show(frame(gpu(0, held(PIDS[0]), held(PIDS[1], kind=kind), memory_used=10 * GIB, memory_free=69 * GIB)))
    for _ in range(4):
        assert [allocation.kind for allocation in sampler.sample().gpus[0].allocations] == ["compute", kind]


def test_only_the_compute_list_is_read_while_nothing_changes(stub):
    stub(frame(gpu(0, held(PIDS[0]))))
    script = """
from gpuwatch.collect.nvml import device, library, processes
library.start()
handle, calls = device.open_device(0).handle, []
call, handle.call = handle.call, lambda *arguments: calls.append(1) or call(*arguments)
lists = processes.ProcessLists(handle)
for now, used in [(0, 5), (2, 5), (4, 5), (30, 5), (32, 5), (34, 5), (36, 6), (38, None), (40, None), (42, None)]:
    calls.clear()
    assert len(lists.read(used, now)) == 1
    print(len(calls), end="")
"""
    assert run_python(script).strip() == "3311313333"


@pytest.mark.parametrize(("utilization", "read_at"), [(0, "0 2 4 6 8 10 12 14"), (90, "0 10 12 14")])
def test_the_video_engines_are_read_at_every_sample_unless_they_are_unused_on_a_busy_gpu(stub, utilization, read_at):
    stub(frame(gpu(0, utilization=utilization)))
    script = """
from gpuwatch.collect.nvml import device, library
library.start()
library.binding.nvmlDeviceGetDecoderUtilization = lambda _: print(now) or [40 if now >= 10 else 0, 1]
gpu = device.open_device(0)
for now in range(0, 16, 2):
    assert gpu.read(now)["decoder_utilization"] == (40 if now >= 10 else 0)
"""
    assert run_python(script).split() == read_at.split()


def test_more_processes_than_the_first_buffer_holds(stub, new_sampler):
    stub(frame(gpu(0, *map(held, PIDS))))
    assert [allocation.pid for allocation in new_sampler().sample().gpus[0].allocations] == list(PIDS)


def test_garbage_utilization_samples_are_dropped(stub, new_sampler):
    stub(frame(gpu(0, held(PIDS[0], sm_utilization=30), held(PIDS[1]), stub_garbage=True)))
    sampler = new_sampler()
    for _ in range(2):  # a stamp from the future must not hide the later samples
        assert [allocation.sm_utilization for allocation in sampler.sample().gpus[0].allocations] == [30, 0]


def test_one_gpus_samples_are_not_taken_for_the_next_ones(stub, new_sampler):
    working = [held(pid, sm_utilization=30) for pid in PIDS[:9]]
    stub(frame(gpu(0, *working), gpu(1, held(PIDS[8]), stub_garbage=True)))
    assert new_sampler().sample().gpus[1].allocations[0].sm_utilization == 0


@pytest.mark.parametrize(
    "options", [{"early_535": True}, {"without": lists("_v3")}, {"without": lists("_v3", "_v2")}], ids=str
)
def test_each_size_of_process_record_is_read_right(stub, new_sampler, options):
    stub(frame(gpu(0, *(held(pid, size * GIB) for size, pid in enumerate(PIDS[:3], 1)))), **options)
    allocations = new_sampler().sample().gpus[0].allocations
    assert [(one.pid, one.memory_used // GIB) for one in allocations] == [(PIDS[0], 1), (PIDS[1], 2), (PIDS[2], 3)]


def test_an_old_driver_is_read_through_its_older_calls(stub, new_sampler):
    missing = "GetMemoryInfo_v2 GetTemperatureV GetCurrentClocksEventReasons GetMigMode GetRemappedRows"
    without = [f"nvmlDevice{name}" for name in missing.split()] + ["nvmlGpmQueryDeviceSupport", "nvmlEventSetCreate"]
    without += [name for name in lists("", "_v2", "_v3") if "MPS" in name]
    stub(
        frame(gpu(0, held(PIDS[0]), **READINGS)), {"driver_version": "450.80", "cuda_version": "11.0"}, without=without
    )
    (read,) = new_sampler().sample().gpus
    assert (read.memory_used, read.memory_free) == (10 * GIB, 70 * GIB)  # the old call counts the reserve as used
    assert (read.temperature_celsius, read.clock_event_reasons, len(read.allocations)) == (71, 0x44, 1)
    assert (read.row_remap_pending, read.fault) == (None, None)


def test_unreadable_process_lists_are_unknown_and_not_empty(stub, new_sampler):
    stub(frame(gpu(0, held(PIDS[0]))), without=lists("", "_v2", "_v3"))
    (read,) = new_sampler().sample().gpus
    assert (read.allocations, read.memory_used) == (None, 9 * GIB)


def test_mig_instances_have_their_own_memory_and_processes(stub, new_sampler):
    sizes = {"memory_total": 10 * GIB, "memory_used": 4 * GIB, "memory_free": 6 * GIB, "compute_instance_id": 0}
    first = {"uuid": "MIG-a", "index": 0, "profile": "1g.10gb", "gpu_instance_id": 7, **sizes}
    after_a_gap = {"uuid": "MIG-b", "index": 3, "profile": "1g.10gb+me", "gpu_instance_id": 9, **sizes}
    node = stub(frame(gpu(0, held(PIDS[0], mig_uuid="MIG-b"), mig_instances=[first, after_a_gap]), gpu(1)))
    sampler = new_sampler()
    split, whole = sampler.sample().gpus
    assert split.mig_instances == (MigInstance(**first), MigInstance(**after_a_gap))
    assert split.allocations == (Allocation(pid=PIDS[0], memory_used=GIB, mig_uuid="MIG-b"),)
    assert (split.mig_enabled, split.utilization, whole.mig_enabled) == (True, None, False)

    node.show(frame(gpu(0, mig_instances=[{**first, "uuid": "MIG-c"}]), gpu(1)))
    assert [instance.uuid for instance in sampler.sample().gpus[0].mig_instances] == ["MIG-c"]


def test_gpm_gives_each_mig_instance_its_activity_and_a_process_that_of_an_instance_that_it_has_alone(
    stub, new_sampler
):
    def instances(*activities):
        return [
            {
                "uuid": f"MIG-{n}{len(activities)}",
                "gpu_instance_id": 7 + n,
                "graphics_activity": each,
                "sm_activity": each / 2,
            }
            for n, each in enumerate(activities)
        ]

    def activities(snapshot):
        return [(each.graphics_activity, each.sm_activity) for each in snapshot.gpus[0].mig_instances]

    allocations = [
        held(pid, mig_uuid=f"MIG-{n}3") for pid, n in zip(range(4_100_001, 4_100_005), (0, 1, 2, 2), strict=True)
    ]
    node = stub(frame(gpu(0, *allocations, mig_instances=instances(80, 0, 40))))
    sampler = new_sampler()
    snapshot = sample_until(sampler, lambda snapshot: activities(snapshot) == [(80, 40), (0, 0), (40, 20)])
    assert [each.sm_utilization for each in snapshot.gpus[0].allocations] == [80, 0, None, None]

    node.show(frame(gpu(0, mig_instances=instances(10))))
    assert activities(sampler.sample()) == [(None, None)]  # the id's earlier sample was of another instance
    sample_until(sampler, lambda snapshot: activities(snapshot) == [(10, 5)])


def test_unified_memory_is_marked_whether_or_not_nvml_gives_values(stub, new_sampler):
    stub(frame(gpu(0, held(PIDS[0]), memory_total=None), gpu(1, name="NVIDIA GB10"), gpu(2, name="NVIDIA GB100")))
    gpus = new_sampler().sample().gpus
    assert [one.unified_memory for one in gpus] == [True, True, False]
    assert (gpus[0].memory_total, gpus[0].memory_used, gpus[0].allocations[0].memory_used) == (None, None, GIB)


def test_costly_readings_are_taken_at_their_own_intervals(stub):
    node = stub(frame(gpu(0, sm_activity=50, temperature_celsius=40)))
    program = """
import collections, json
from gpuwatch.collect.nvml import device, library
calls, real = collections.Counter(), library.binding._nvmlGetFunctionPointer
counting = lambda name, found: lambda *arguments: calls.update([name]) or found(*arguments)
library.binding._nvmlGetFunctionPointer = lambda name: counting(name, real(name))
library.start()
gpu = device.open_device(0)
for now in range(1000, 1060, 2):
    gpu.read(now)
print(json.dumps(calls))
"""
    calls = json.loads(run_python(program, env=node.env))
    assert calls["nvmlDeviceGetMemoryInfo_v2"] == calls["nvmlDeviceGetComputeRunningProcesses_v3"] == 30
    assert calls["nvmlGpmSampleGet"] == 7  # one to start from, then every 10 s
    assert calls["nvmlDeviceGetTotalEnergyConsumption"] == 1
    assert calls["nvmlDeviceGetFanSpeed"] == 1  # it has no fan
    assert calls["nvmlDeviceGetPowerUsage"] == 2  # unsupported here, so asked again only every 30 s
    assert calls["nvmlDeviceGetName"] == 1
    assert "nvmlDeviceGetProcessUtilization" not in calls  # it has no processes
    assert "nvmlDeviceGetPcieThroughput" not in calls


def test_an_old_pynvml_package_that_hides_the_binding_serves_as_well(stub, new_sampler, tmp_path, monkeypatch):
    (tmp_path / "pynvml").mkdir()
    (tmp_path / "pynvml/__init__.py").write_text("from .nvml import *")
    (tmp_path / "pynvml/nvml.py").symlink_to(importlib.util.find_spec("pynvml").origin)
    monkeypatch.syspath_prepend(tmp_path)
    stub(frame(gpu(0)))
    assert [one.memory_total for one in new_sampler().sample().gpus] == [80 * GIB]


def test_a_one_shot_check_gives_several_snapshots_with_their_processes(stub):
    process = {"pid": 7, "ppid": 6, "command": ["python", "train.py"], "env": {"RANK": "0"}}
    node = stub(frame(gpu(0, held(7)), processes=[process]))
    assert len(sample_briefly(settings(), 0)) == 1
    first, *_, last = sample_briefly(settings(), 0.3)
    assert last.time - first.time >= 0.25
    (read,) = (one for one in last.processes if one.pid == node.pids[7])
    assert (read.command, read.env, read.ppid) == (("python", "train.py"), {"RANK": "0"}, node.pids[6])
