import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from gpuwatch.collect.pod_resources import read_pods
from gpuwatch.collect.scontrol import read_job
from gpuwatch.model.gpu import Gpu, MigInstance
from gpuwatch.model.schedulers import SlurmJob
from gpuwatch.ownership.cgroups import Cgroup, read_cgroup
from gpuwatch.ownership.devices import find_gpu
from gpuwatch.ownership.gres import SlurmGpus, read_gres, read_positions
from gpuwatch.ownership.hints import device_flag
from gpuwatch.ownership.log_once import warn_once
from gpuwatch.ownership.visible_devices import read_visible_devices
from tests.placement.nodes import Node, pod_uid, uuid

GPUS = Node(gpus=8).snapshot().gpus
ONE = Gpu(index=0, uuid="GPU-f896fbf4-1e29-7b9d-78cb-81dae333064d")
ID, OTHER_ID = "ab" * 32, "cd" * 32


def mangled(*pieces):
    """Text that is nearly well formed reaches further into a parser than random text."""
    return st.lists(st.sampled_from(pieces) | st.text(max_size=3), max_size=14).map("".join)


def indices(value, gpus=GPUS, order=None):
    return [gpu.index for gpu in read_visible_devices(value, gpus, order).gpus]


# These three lists are what CUDA 13 did on a node with one GPU.
@pytest.mark.parametrize(
    "value",
    [
        *["0", " 0", "0 ", "0,", "00", "+0", "0,5", "0,-1", "0abc", "0;1", "0 1", "0.5", "GPU-f"],
        *[ONE.uuid, ONE.uuid.upper(), f"0,{ONE.uuid}", f"{ONE.uuid},0"],
    ],
)
def test_values_that_cuda_accepts(value):
    assert indices(value, [ONE]) == [0]


@pytest.mark.parametrize(
    "value", ["", "-1", ",0", "5,0", '"0"', "[0]", "all", "none", "NoDevFiles", "GPU-", "gpu-f896", ONE.uuid[4:]]
)
def test_values_that_give_no_device(value):
    reading = read_visible_devices(value, [ONE])
    assert (reading.devices, reading.invalid, bool(reading.problem)) == ((), False, True)


@pytest.mark.parametrize("value", ["0,0", f"{ONE.uuid},{ONE.uuid}"])
def test_a_repeated_gpu_is_an_invalid_ordinal(value):
    reading = read_visible_devices(value, [ONE])
    assert (reading.devices, reading.invalid, reading.problem) == ((), True, "GPU 0 is listed twice")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (None, [*range(8)]),
        ("2,1", [2, 1]),
        ("0,2,-1,1", [0, 2]),
        ("0, 1", [0, 1]),
        (f"1,{uuid(2)}", [1]),
        ("GPU-0", []),
    ],
)
def test_reading_stops_at_the_first_entry_that_names_no_one_gpu(value, expected):
    assert indices(value) == expected


def test_mixed_models_are_counted_fastest_first_and_that_is_a_guess():
    gpus = [replace(GPUS[0], name="Quadro P620", memory_total=2 << 30), *GPUS[1:3]]
    assert (indices("0,2", gpus), indices("0,2", gpus, "PCI_BUS_ID")) == ([1, 0], [0, 2])
    certain = [
        read_visible_devices(*case).certain for case in [("0", gpus), ("0", gpus, "PCI_BUS_ID"), (uuid(1), gpus)]
    ]
    assert certain == [False, True, True]


def test_mig_instances_are_named_in_two_ways_and_only_the_first_counts():
    parts = tuple(MigInstance(uuid=f"MIG-{n}abc", gpu_instance_id=n, compute_instance_id=0) for n in (1, 2))
    gpus = [GPUS[0], replace(GPUS[1], mig_instances=parts)]
    for value in ("MIG-2abc", f"MIG-{uuid(1)}/2/0", "MIG-2abc,MIG-1abc"):
        assert [(d.gpu.index, d.mig_uuid) for d in read_visible_devices(value, gpus).devices] == [(1, "MIG-2abc")]


@given(st.permutations(range(8)), st.integers(1, 8), st.booleans())
def test_any_list_of_gpus_reads_back(order, count, by_uuid):
    chosen = list(order[:count])
    assert indices(",".join(map(uuid if by_uuid else str, chosen))) == chosen


@given(mangled("0", "7", ",", "-1", " ", "GPU-", "MIG-", uuid(1), "/", "9" * 5000, "٣", "nvidia", "::", "="))
def test_any_value_gives_distinct_devices_or_a_reason(value):
    reading = read_visible_devices(value, GPUS)
    assert len({gpu.uuid for gpu in reading.gpus}) == len(reading.devices)
    assert reading.devices or reading.problem
    assert find_gpu(value, GPUS) in (None, *GPUS)


UNDERSCORED = pod_uid().replace("-", "_")
IN_POD = Cgroup(pod_uid=pod_uid(), container_ids=(ID,), runtime="kubernetes")
CGROUPS = {
    "/slurm_node01/uid_1001/job_42/step_0/task_1": Cgroup(slurm_job="42"),
    "/slurm/uid_1001/job_42": Cgroup(slurm_job="42"),
    "/system.slice/node01_slurmstepd.scope/job_42/step_batch/user/task_special": Cgroup(slurm_job="42"),
    "/system.slice/slurmstepd.scope/sEKNKTV3WPV500/step_extern/user/task_0": Cgroup(sluid="sEKNKTV3WPV500"),
    f"/docker/{ID}": Cgroup(container_ids=(ID,), runtime="docker"),
    f"/system.slice/docker-{ID}.scope/docker/{OTHER_ID}": Cgroup(container_ids=(ID, OTHER_ID), runtime="docker"),
    f"/machine.slice/libpod-{ID}.scope/container": Cgroup(container_ids=(ID,), runtime="podman"),
    f"/kubepods/besteffort/pod{pod_uid()}/{ID}": IN_POD,
    f"/kubepods.slice/kubepods-pod{UNDERSCORED}.slice/crio-{ID}.scope": IN_POD,
    f"/system.slice/containerd.service/kubepods-burstable-pod{UNDERSCORED}.slice:cri-containerd:{ID}": IN_POD,
    f"/../../pod{pod_uid()}/{ID}": IN_POD,
    f"/../crio-{ID}.scope": Cgroup(container_ids=(ID,), runtime="kubernetes"),
    "/user.slice/user-1001.slice/session-4.scope": None,
    "/system.slice/job_42": None,
    f"/machine.slice/libpod-conmon-{ID}.scope": None,
    "/": None,
}


@pytest.mark.parametrize("path", CGROUPS)
def test_cgroup_paths(path):
    assert read_cgroup(path) == CGROUPS[path]


@given(mangled("/", "job_", "42", "slurm", "/step_", "pod", pod_uid(), ID, "docker-", ".scope", "sEKNKTV3WPV500"))
def test_a_cgroup_names_only_what_is_in_its_path(path):
    cgroup = read_cgroup(path) or Cgroup()
    assert all(
        name in path for name in filter(None, [cgroup.slurm_job, cgroup.sluid, cgroup.pod_uid, *cgroup.container_ids])
    )


def test_bad_input_is_unknown_and_logged_once(caplog):
    warn_once.cache_clear()
    read_cgroup.cache_clear()
    for _ in range(3):
        assert read_cgroup("/slurm/uid_1/job_x\x1b/step_0") is None
        assert read_gres("gpu:2(IDX:3-1)") is None
    assert len(caplog.messages) == 2
    assert "job_x\\x1b" in caplog.messages[0]


@pytest.mark.parametrize(
    ("text", "positions", "shared"),
    [
        ("gpu:h100:3(IDX:0-1,3)", {0, 1, 3}, False),
        ("gpu(IDX:2)", {2}, False),
        ("gres/gpu:a100:1(IDX:0),gres/gpu:t4:1(IDX:4),nic:1(IDX:1),tmp(CNT:50)", {0, 4}, False),
        ("gpu:a100_1g.5gb:1(IDX:6)", {6}, False),
        ("gpu:a100:0(IDX:N/A),gpu:t4:1(IDX:1)", {1}, False),
        ("shard:2(0/4,2/4)", {1}, True),
        ("mps:50(IDX:1)", {1}, True),
        ("", set(), False),
        ("tmp(CNT:50)", set(), False),
    ],
)
def test_gres(text, positions, shared):
    assert read_gres(text) == SlurmGpus(frozenset(positions), shared)


@pytest.mark.parametrize(
    "text", ["gpu:2", "gpu(CNT:2)", "gpu:1(IDX:N/A)", "gpu:1(IDX:0", "shard:2", "gpu:1(IDX:0-99999999)"]
)
def test_gres_that_does_not_say_which_gpus_is_unknown(text):
    assert read_gres(text) is None


@given(st.frozensets(st.integers(0, 63), min_size=1))
def test_any_set_of_positions_reads_back(positions):
    assert read_positions(",".join(map(str, positions))) == positions


@given(mangled("gpu", "shard", ":", "2", "(", ")", "IDX:", "0-1", ",", "1/4"))
def test_any_gres_gives_small_positions_or_nothing(text):
    assert all(0 <= position < 1000 for position in (read_gres(text) or SlurmGpus(frozenset())).positions)


def reply(
    job=5, heading="JobName=train", state="RUNNING", nodes=("Nodes=gpu01 CPU_IDs=0-7 Mem=100 GRES=gpu:1(IDX:2)",)
):
    lines = "".join(f"     {line}\n" for line in nodes)
    return (
        f"JobId={job} {heading}\n   UserId=user1(1001) GroupId=user1(1001) MCS_label=N/A\n"
        f"   Priority=1 Nice=0 Account=vision\n   Partition=big\n   JobState={state} Reason=None\n   JOB_GRES=gpu:9\n"
        f"{lines}   MinCPUsNode=1\n   Command=/home/user1/job.sh\n\n"
    )


def test_scontrols_reply_for_an_array_has_every_task():
    text = reply(6, "ArrayJobId=5 ArrayTaskId=1 JobName=x") + reply(
        5, "ArrayJobId=5 ArrayTaskId=7 JobName=my Account=run"
    )
    assert read_job(text, "5", "gpu01", runs_here=True) == SlurmJob(
        id="5",
        name="my Account=run",
        user="user1",
        account="vision",
        partition="big",
        array_id="5_7",
        gres="gpu:1(IDX:2)",
        cpus=8,
        ram=100 << 20,
    )


@pytest.mark.parametrize(("node", "gres"), [("gpu02", "gpu:1(IDX:0)"), ("gpu10", "gpu:1(IDX:3)"), ("gpu2", None)])
def test_a_job_on_several_nodes_has_a_line_for_each_group(node, gres):
    nodes = [
        "Nodes=gpu[01-03] CPU_IDs=0 Mem=1 GRES=gpu:1(IDX:0)",
        "Nodes=big1,gpu[07,10] CPU_IDs=0 Mem=1 GRES=gpu:1(IDX:3)",
    ]
    assert read_job(reply(nodes=nodes), "5", node, runs_here=True).gres == gres


def test_a_job_that_has_ended_or_runs_elsewhere_says_nothing_about_these_gpus():
    assert read_job(reply(state="COMPLETED"), "5", "gpu01", runs_here=True).gres is None
    assert read_job(reply(), "5", "login", runs_here=False).gres is None


@given(st.integers(0, len(reply())), mangled("\n", "JobId=5 ", "Nodes=", "[", "]", " GRES=", "JobState="))
def test_a_damaged_reply_is_read_or_refused(cut, damage):
    try:
        assert read_job(reply()[:cut] + damage, "5", "gpu01", runs_here=True).id == "5"
    except ValueError as error:
        assert "does not describe job 5" in str(error)


@pytest.mark.parametrize(
    ("arguments", "ordinals", "renumbered"),
    [
        ("-gpus 6,7", (6, 7), "-gpus 0,1"),
        ("--device cuda:1", (1,), "--device cuda:0"),
        ("--gpu 3 --epochs 5", (3,), "--gpu 0"),
        ("--gpu-id=2", (2,), "--gpu-id=0"),
        ("--gpu_ids 4 5 data", (4, 5), "--gpu_ids 0 1"),
        ("--gpus 2,", (2,), "--gpus 0,"),
        ("trainer.devices=[2,3]", (2, 3), "trainer.devices=[0,1]"),
    ],
)
def test_flags_that_name_gpus(arguments, ordinals, renumbered):
    flag = device_flag(("program", *arguments.split()))
    assert (flag.ordinals, flag.renumbered()) == (ordinals, renumbered)


@pytest.mark.parametrize(
    "arguments",
    [
        "--gpus 4",
        "--devices 2",
        "--num_gpus 2",
        "--device cpu",
        "--gpu",
        "--gpu -1",
        "gpu 1",
        "--gpu 0 --device cuda:1",
    ],
)
def test_counts_and_other_flags_name_no_gpu(arguments):
    assert device_flag(("program", *arguments.split())) is None


@given(st.lists(mangled("--gpu", "s", "=", "cuda:", "1", ",", "[", "9" * 5000), max_size=4))
def test_any_flag_that_is_found_names_a_gpu(words):
    flag = device_flag(("program", *words))
    assert flag is None or 0 <= max(flag.ordinals) < 1000


@given(
    st.binary(max_size=40)
    | st.lists(st.sampled_from([b"\x0a", b"\x1a", b"\x12", b"\x02", b"\x00", b"\xff"])).map(b"".join)
)
def test_any_bytes_are_read_as_pods_or_refused(data):
    try:
        assert len(read_pods(data, {})) <= len(data) // 2
    except ValueError as error:
        assert "reply" in str(error) or isinstance(error, UnicodeDecodeError)
