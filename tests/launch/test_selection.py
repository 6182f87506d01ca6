import os
import pwd
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from gpuwatch.config.leases import LeaseSettings
from gpuwatch.config.placement import PolicySettings, Reserved, SlurmSettings
from gpuwatch.config.settings import Settings
from gpuwatch.errors import UserError
from gpuwatch.launch import acquire
from gpuwatch.launch.confinement import confine_to
from gpuwatch.launch.grants import Leasable, limits_of
from gpuwatch.launch.selection import GpuRequest, select_slots
from gpuwatch.model.gpu import Allocation, Gpu, MigInstance
from gpuwatch.model.lease import Lease
from gpuwatch.model.process import Process
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.pipeline.one_shot import check_once
from gpuwatch.text import GIB
from tests.launch.rig import card, uuid

ME = pwd.getpwuid(os.getuid()).pw_name
PROCESSES = (
    Process(pid=10, user="user1", command=("python", "train.py")),
    Process(pid=11, user="root", command=("/usr/lib/xorg/Xorg",)),
)


def gpu(index, size=80, **changes):
    memory = {"memory_total": size * GIB, "memory_free": size * GIB, "memory_used": 0}
    return Gpu(
        **{"index": index, "uuid": uuid(index), "minor": index, "name": f"{size} GiB", "allocations": ()}
        | memory
        | changes
    )


def with_mig(index, *used):
    instances = tuple(
        MigInstance(
            uuid=f"MIG-{index}{n}", index=n, memory_total=10 * GIB, memory_used=size, memory_free=10 * GIB - size
        )
        for n, size in enumerate(used)
    )
    allocations = tuple(
        Allocation(pid=10, memory_used=i.memory_used, mig_uuid=i.uuid) for i in instances if i.memory_used
    )
    return gpu(index, mig_enabled=True, mig_instances=instances, allocations=allocations)


FOUR = [gpu(index) for index in range(4)]


def select(gpus, count=1, memory=None, env=None, leased=(), **sections):
    settings = Settings(**sections)
    leases = (Lease(pid=7, gpu_uuids=leased),)
    report = check_once([Snapshot(time=0, gpus=tuple(gpus), processes=PROCESSES, leases=leases)], settings).report
    return select_slots(
        report, [], GpuRequest(count, memory and memory * GIB), limits_of(gpus, env or {}, "node", settings)
    )


def chosen(*arguments, **options):
    return [slot.instance.uuid if slot.instance else slot.gpu.index for slot in select(*arguments, **options).chosen]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"allocations": (Allocation(pid=10, memory_used=GIB // 2),)}, "in use by user1"),
        ({"memory_used": 30 * GIB, "memory_free": 50 * GIB}, "in use"),
        ({"memory_used": 300 * GIB}, "its memory use cannot be read"),
        ({"allocations": None}, "cannot be read"),
        ({"fault": "lost"}, "cannot be read"),
        ({"compute_mode": "prohibited"}, "its compute mode is prohibited"),
        ({"mig_enabled": True}, "MIG is on, with no instance"),
        ({"clock_event_reasons": 0x40}, "held down by heat or power"),
    ],
)
def test_a_gpu_that_is_busy_or_unfit_is_passed_over(changes, reason):
    assert chosen([gpu(0, **changes), gpu(1)]) == [1]
    found = select([gpu(0, **changes), gpu(1)], 2)
    assert (found.chosen, found.explain()) == ([], f"GPU 0: {reason}")


def test_a_desktop_does_not_occupy_a_card_but_others_come_first():
    desktop = gpu(0, memory_used=700 << 20, allocations=(Allocation(pid=11, kind="graphics", memory_used=700 << 20),))
    assert chosen([desktop]) == [0]
    assert chosen([desktop, gpu(1)]) == [1]
    assert chosen([gpu(0, allocations=(Allocation(pid=10, kind="graphics", memory_used=90 << 20),))]) == []


def test_a_job_that_the_policy_never_blames_still_occupies_its_card():
    busy = gpu(0, memory_used=GIB // 2, allocations=(Allocation(pid=10, memory_used=GIB // 2),))
    assert chosen([busy], policy=PolicySettings(ignore_users=("user1",))) == []


def test_memory_picks_the_smallest_card_that_fits_and_otherwise_the_largest():
    cards = [gpu(0, 8), gpu(1, 80), gpu(2, 24), gpu(3, 24)]
    assert chosen(cards) == [1]
    assert chosen(cards, memory=20) == [2]
    assert chosen(cards, 2) == [2, 3]
    assert select([gpu(0, 24, memory_free=23 * GIB)], memory=24).explain() == "GPU 0: only 23 GiB free"


@pytest.mark.parametrize(
    ("env", "granted"),
    [
        ({"CUDA_VISIBLE_DEVICES": "3,1"}, [1, 3]),
        ({"CUDA_VISIBLE_DEVICES": "2,-1,0"}, [2]),
        ({"CUDA_VISIBLE_DEVICES": uuid(2)[:12]}, [2]),
        ({"SLURM_JOB_ID": "5", "SLURM_JOB_GPUS": "2,3"}, [2, 3]),
        ({"SLURM_JOB_GPUS": "0,1", "SLURM_STEP_GPUS": "3"}, [3]),
        ({"SLURM_JOB_GPUS": "2,3", "CUDA_VISIBLE_DEVICES": "1,2"}, [2]),
        ({"SLURM_JOB_GPUS": "4,5,6,7", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}, [0, 1, 2, 3]),
        ({"NVIDIA_VISIBLE_DEVICES": uuid(1)}, [1]),
        ({"NVIDIA_VISIBLE_DEVICES": "2,3"}, [2, 3]),
        ({"NVIDIA_VISIBLE_DEVICES": "4,5,6,7"}, [0, 1, 2, 3]),
        ({"NVIDIA_VISIBLE_DEVICES": "void"}, [0, 1, 2, 3]),
    ],
)
def test_it_keeps_within_what_was_granted(env, granted):
    assert chosen(FOUR, len(granted), env=env) == granted
    with pytest.raises(UserError, match="could ever serve"):
        select(FOUR, len(granted) + 1, env=env)


def test_slurm_may_count_by_device_file():
    cards = [replace(one, minor=3 - one.index) for one in FOUR]
    assert chosen(cards, env={"SLURM_JOB_GPUS": "0"}, slurm=SlurmSettings(gpu_order="minor")) == [3]


@pytest.mark.parametrize("value", ["", "-1", "NoDevFiles", "9", "0,0"])
def test_a_variable_that_hides_every_gpu_is_not_overridden(value):
    with pytest.raises(UserError, match="leaves no GPU, because"):
        select(FOUR, env={"CUDA_VISIBLE_DEVICES": value})


def test_a_number_that_could_mean_two_cards_is_not_guessed_at():
    cards, env = [gpu(0, 8), gpu(1, 80)], {"CUDA_VISIBLE_DEVICES": "0"}
    with pytest.raises(UserError, match="CUDA_DEVICE_ORDER=PCI_BUS_ID"):
        select(cards, env=env)
    assert chosen(cards, env=env | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}) == [0]


def test_the_sites_policy_is_obeyed():
    rules = (Reserved(gpus=(0, 1), users=("user2",)), Reserved(gpus=(2,), users=(ME,)))
    assert chosen(FOUR, 2, policy=PolicySettings(reserved=rules)) == [2, 3]
    with pytest.raises(UserError, match="reserves GPU 0 for user2"):
        select(FOUR, 3, policy=PolicySettings(reserved=rules))
    with pytest.raises(UserError, match="through the scheduler"):
        select(FOUR, policy=PolicySettings(require_scheduler=True))
    assert chosen(FOUR, env={"SLURM_JOB_ID": "5"}, policy=PolicySettings(require_scheduler=True)) == [0]


def test_a_gpu_that_is_free_only_to_others_is_explained():
    busy = {"memory_used": GIB, "allocations": (Allocation(pid=10, memory_used=GIB),)}
    policy = PolicySettings(reserved=(Reserved(gpus=(1, 2), users=("user2",)),))
    found = select([gpu(0, **busy), gpu(1), gpu(2, **busy)], policy=policy)
    assert found.explain() == "GPU 0: in use by user1; GPU 1: The site's policy reserves GPU 1 for user2"


def test_mig_instances_are_leased_one_by_one():
    cards = [with_mig(0, 5 * GIB, 0, 0, 0)]
    assert chosen(cards, leased=("MIG-01",)) == ["MIG-02"]
    assert chosen(cards, env={"CUDA_VISIBLE_DEVICES": "MIG-00,MIG-03"}) == ["MIG-03"]
    assert chosen(cards, leased=(uuid(0),)) == []
    with pytest.raises(UserError, match="only one MIG instance"):
        select(cards, 2)


def test_gpus_are_named_by_number_only_where_cuda_counts_as_nvml_does(tmp_path):
    first, ours = gpu(0, pci_bus_id="00000000:1A:00.0"), gpu(1, pci_bus_id="00000000:3B:00.0")

    def named(*others):
        variables = confine_to([Leasable(ours)], [*others, ours], {"CUDA_MPS_PIPE_DIRECTORY": str(tmp_path)})
        return variables["CUDA_VISIBLE_DEVICES"]

    assert (named(first), named()) == ("1", uuid(1))
    for change in ({"fault": "lost"}, {"allocations": None}, {"mig_enabled": True}, {"pci_bus_id": "00000001:00:00.0"}):
        assert named(replace(first, **change)) == uuid(1)
    (tmp_path / "control").touch()
    assert named(first) == uuid(1)


def test_a_card_whose_last_process_has_just_ended_gets_a_moment_to_settle(tmp_path, monkeypatch):
    def take(*cards):
        snapshots = (Snapshot(time=time, gpus=(one,), processes=()) for time, one in enumerate(cards))
        sampler, settings = (
            SimpleNamespace(sample=snapshots.__next__),
            Settings(leases=LeaseSettings(dir=str(tmp_path))),
        )
        got = acquire.acquire(sampler, settings, {}, GpuRequest(), list, None)
        got.lease.close()
        return got.slots

    monkeypatch.setattr(acquire, "_POLL_SECONDS", 0)
    assert take(gpu(0, utilization=98), gpu(0)) == [Leasable(gpu(0))]
    with pytest.raises(acquire.NoneFree):
        take(gpu(0, allocations=(Allocation(pid=10),)))
    monkeypatch.setattr(acquire, "_SETTLING_SECONDS", 0)
    with pytest.raises(acquire.NoneFree):
        take(gpu(0, utilization=98))


def test_on_the_stub_it_takes_the_one_gpu_that_is_free_healthy_and_granted(rig):
    busy = card(1, [{"pid": os.getpid(), "memory_used": GIB}])
    rig.show(card(0), busy, card(2, ecc_uncorrected=3), card(3))
    env = {"CUDA_VISIBLE_DEVICES": "1,2,3"}
    assert rig.hold(env=env)[2] == ["3"]
    refused = rig.run("true", env=env)
    assert refused.returncode == 75
    assert f"GPU 1: in use by {ME}; GPU 2: it has had 3 uncorrected memory errors" in refused.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--memory", "lots"], "--memory: 'lots' is not a size"),
        (["--memory", "20"], "give it a unit"),
        (["--fail-on", "stray"], "choose from stray_context"),
        (["--fail-on", "oom_risk,stray-context"], "did you mean stray_context?"),
        (["--fail-on", "clock_skew"], "not a finding that a running command can have"),
        (["--wait", "--memory", "100G"], "only 80 GiB in all"),
    ],
)
def test_what_can_never_work_is_refused_at_once(rig, arguments, message):
    result = rig.run(*arguments, "--", "echo", "ran")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr


def test_without_a_driver_the_command_is_not_run(rig):
    rig.node.show({"gpus": []}, init_error=9)
    result = rig.run("--wait", "echo", "ran")
    assert (result.returncode, result.stdout) == (2, "")
    assert "kernel module is not loaded" in result.stderr
