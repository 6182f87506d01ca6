import pytest

from gpuwatch.config.placement import PolicySettings, Reserved, SlurmSettings
from gpuwatch.config.settings import Settings
from gpuwatch.model.lease import Lease
from gpuwatch.model.schedulers import Container, Pod, PodContainer, SchedulerFacts, SlurmJob
from tests.placement.nodes import Node, Use, busy, docker_cgroup, gist, idle, pod_cgroup, pod_uid, slurm_cgroup, uuid

CVD, NVD = "CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"
IN_JOB = {"cgroup": slurm_cgroup(7)}


def slurm(*gres):
    return SchedulerFacts(slurm_jobs=tuple(SlurmJob(id=str(7 + n), gres=text) for n, text in enumerate(gres)))


def pod(device_ids):
    container = PodContainer(name="main", device_ids=device_ids)
    return SchedulerFacts(pods=(Pod(uid=pod_uid(), namespace="research", name="trainer-0", containers=(container,)),))


def beside_another_user(options, facts=None):
    """Another user's job on the GPU turns even a wrong reading of the process's own variable into a warning."""
    node = Node(schedulers=facts or SchedulerFacts())
    node.run("python serve.py", {2: busy(6000)}, user="user2")
    return node, node.run(**{"command": "python a.py", "uses": {2: busy(9000)}} | options)


@pytest.mark.parametrize(
    ("options", "facts", "summary", "fix"),
    [
        (IN_JOB | {"env": {"SLURM_JOB_GPUS": "1", CVD: "2"}}, None, "Slurm gave it GPU 1", "ConstrainDevices"),
        (IN_JOB | {"env": {"SLURM_STEP_GPUS": "0,1"}}, None, "Slurm gave it GPUs 0 and 1", "ConstrainDevices"),
        (IN_JOB | {"env": None}, slurm("gpu:a100:1(IDX:3)"), "Slurm gave it GPU 3", "ConstrainDevices"),
        (IN_JOB | {"env": {"SLURM_JOB_GPUS": "2"}}, slurm("gpu:1(IDX:3)"), "Slurm gave it GPU 3", "ConstrainDevices"),
        (IN_JOB, slurm("shard:1(1/4,0/4,0/4,0/4)"), "Slurm gave it GPU 0", "ConstrainDevices"),
        (IN_JOB, slurm("", "gpu:1(IDX:3)"), "Slurm gave it no GPU", "--gres=gpu:1"),
        (IN_JOB | {"env": {CVD: "NoDevFiles"}}, None, "Slurm gave it no GPU", "--gres=gpu:1"),
        ({"cgroup": pod_cgroup()}, pod((uuid(1) + "::3",)), "Kubernetes gave it GPU 1", "privileged"),
        ({"cgroup": pod_cgroup(), "env": {NVD: "all"}}, pod(()), "Kubernetes gave it no GPU", "nvidia.com/gpu"),
        ({"cgroup": pod_cgroup(), "env": {NVD: uuid(1)}}, None, "its container was given GPU 1", "privileged"),
        (
            {"cgroup": docker_cgroup(), "env": None},
            SchedulerFacts(containers=(Container(id="a" * 64, name="trainer", device_ids=("nvidia.com/gpu=1",)),)),
            "container trainer) uses GPU 2 (8.8 GiB) though its container was given GPU 1",
            "--gpus device=2",
        ),
        ({"env": {CVD: "1"}}, None, "its CUDA_VISIBLE_DEVICES names GPU 1", "os.environ"),
        ({"env": {CVD: "1,-1,2"}}, None, "names GPU 1", "os.environ"),
        ({"env": {CVD: ""}}, None, "names no GPU", "os.environ"),
        ({"cgroup": docker_cgroup(), "env": {NVD: "all", CVD: "0"}}, None, "names GPU 0", "os.environ"),
    ],
)
def test_work_outside_a_grant_is_reported_with_its_source(options, facts, summary, fix):
    node, pid = beside_another_user(options, facts)
    alert = node.one_alert(40)
    assert gist(alert) == ("unassigned_gpu", "warning", [2], [pid])
    assert summary in alert.summary
    assert fix in alert.fix
    assert [victim.user for victim in alert.at_risk] == ["user2"]


@pytest.mark.parametrize(
    ("options", "facts"),
    [
        pytest.param(IN_JOB | {"env": {CVD: "0"}}, None, id="constrained job whose grant is unknown"),
        pytest.param(
            IN_JOB | {"env": {"SLURM_JOB_GPUS": "0", "SLURM_STEP_GPUS": "2"}}, None, id="step on another node"
        ),
        pytest.param(
            IN_JOB | {"env": {"SLURM_JOB_GPUS": "2,3", CVD: "1"}}, None, id="own choice within the job's GPUs"
        ),
        pytest.param(IN_JOB | {"env": {"SLURM_JOB_GPUS": "1,x"}}, None, id="malformed variable"),
        pytest.param(IN_JOB | {"env": {"SLURM_JOB_GPUS": "9"}}, None, id="a GPU that the node lacks"),
        pytest.param(IN_JOB, slurm(""), id="Slurm does not manage GPUs"),
        pytest.param(IN_JOB, slurm("gpu(CNT:1)"), id="a count with no devices"),
        pytest.param(IN_JOB, slurm("shard:2(0/4,0/4,2/4,0/4)"), id="shards"),
        pytest.param({"cgroup": pod_cgroup(), "env": {NVD: "all", CVD: "0"}}, None, id="the image's all in a pod"),
        pytest.param({"cgroup": pod_cgroup(), "env": {CVD: "0"}}, pod(None), id="dynamic resources"),
        pytest.param({"cgroup": pod_cgroup(), "env": {NVD: uuid(2)}}, pod(()), id="a scheduler that shares GPUs"),
        pytest.param({"cgroup": pod_cgroup()}, pod(("nvidia2",)), id="GKE's names"),
        pytest.param({"cgroup": pod_cgroup()}, pod((uuid(1), "GPU-gone")), id="a grant that is known in part"),
        pytest.param(
            {"cgroup": f"{docker_cgroup()}/docker/{'b' * 64}", "env": {NVD: "0"}}, None, id="nested containers"
        ),
        pytest.param({"cgroup": docker_cgroup(), "env": {CVD: "0"}}, None, id="container with device files only"),
        pytest.param({"env": {NVD: "2,3", CVD: "0"}}, None, id="Enroot or Apptainer"),
        pytest.param({"env": {CVD: '"1"'}}, None, id="malformed CUDA_VISIBLE_DEVICES"),
        pytest.param({"env": {CVD: "0", "CUDA_MPS_PIPE_DIRECTORY": "/tmp/mps"}}, None, id="MPS numbers its own way"),
        pytest.param({"env": {CVD: "0"}, "command": "ray::Actor"}, None, id="Ray sets the variable later"),
        pytest.param({"env": None}, None, id="unreadable environment"),
        pytest.param({"env": {"LOCAL_RANK": "0"}, "command": "python a.py --device cuda:1"}, None, id="hints alone"),
    ],
)
def test_thin_or_misleading_evidence_accuses_nobody(options, facts):
    node, _ = beside_another_user(options, facts)
    assert [alert.summary for _, alert in node.loud(40)] == []


def test_overriding_ones_own_variable_is_sent_only_while_another_user_works_there():
    node = Node()
    node.run("python a.py", {2: busy(9000)}, env={CVD: "1"})
    node.run("python mine.py", {2: busy(9000)})
    node.run("python idle.py", {2: idle(9000)}, user="user3")
    node.run("python b.py", {2: busy(9000)}, user="user2", since=60, until=120)
    changes = node.changes(200)
    assert [(at, alert.severity) for at, alert in changes] == [(20, "info"), (60, "warning"), (152, "info")]


def test_rendering_outside_the_variable_is_sent_with_egls_fix():
    node = Node()
    pid = node.run("python sim.py", {0: busy(86, kind="graphics")}, env={CVD: "3"})
    alert = node.one_alert(40)
    assert gist(alert) == ("unassigned_gpu", "warning", [0], [pid])
    assert "MUJOCO_EGL_DEVICE_ID" in alert.fix


def test_an_idle_context_outside_the_grant_is_one_stray_and_not_also_a_trespass():
    node = Node()
    node.run("python a.py", {1: busy(9000), 0: idle(500)}, env={"SLURM_JOB_GPUS": "1"}, **IN_JOB)
    alert = node.one_alert()
    assert (alert.kind, alert.confidence) == ("stray_context", "high")
    assert "Slurm gave job 7 GPU 1." in alert.evidence


def test_a_trespass_that_later_looks_like_a_stray_stays_the_same_alert():
    node = Node()
    node.run(
        "python a.py", {1: Use(9000, works=lambda time: time > 60), 0: idle(500)}, env={"SLURM_JOB_GPUS": "1"}, **IN_JOB
    )
    assert node.one_alert().kind == "unassigned_gpu"


def test_a_trespass_that_squeezes_is_critical():
    node = Node(total=16_000)
    node.run("python a.py", {2: busy(6000)}, env={"SLURM_JOB_GPUS": "1"}, **IN_JOB)
    node.run("python b.py", {2: busy(9500)}, env={"SLURM_JOB_GPUS": "2"}, cgroup=slurm_cgroup(8), user="user2")
    alert = node.one_alert(40)
    assert alert.severity == "critical"
    assert "leaving b.py (pid 1010, user2, Slurm job 8) only 500 MiB to spare" in alert.summary
    assert "GPU 2 was given to Slurm job 8 of user2." in alert.evidence


def test_a_trespass_outlasts_a_silent_kubelet():
    node = Node(schedulers=lambda time: pod((uuid(1),)) if time < 40 else SchedulerFacts(unknown=("kubernetes",)))
    node.run("python a.py", {2: busy(9000)}, cgroup=pod_cgroup(), until=200)
    changes = node.changes(260)
    assert [(at, alert.state) for at, alert in changes] == [(20, "firing"), (232, "resolved")]


def test_work_from_outside_on_a_jobs_gpu_is_shown_and_not_sent():
    node, _ = beside_another_user(IN_JOB | {"env": {"SLURM_JOB_GPUS": "2"}})
    alert = node.one_alert(40)
    assert (alert.severity, alert.users) == ("info", ("user2",))


def test_a_lease_is_a_grant_for_its_own_users_processes_only():
    node = Node(leases=(Lease(pid=500, gpu_uuids=(uuid(1),), user="user1"),))
    pid = node.run("python a.py", {2: busy(9000)}, env={"GPUWATCH_LEASE": "500"})
    node.run("python b.py", {3: busy(9000)}, env={"GPUWATCH_LEASE": "500"}, user="user2")
    alert = node.one_alert(40)
    assert (gist(alert), alert.job.kind) == (("unassigned_gpu", "warning", [2], [pid]), "lease")


@pytest.mark.parametrize(("order", "accused"), [("auto", [1]), ("nvml", [1, 3]), ("minor", [0, 1])])
def test_slurms_numbering_is_either_of_two_unless_it_is_set(order, accused):
    node = Node()
    for card, minor in zip(node.cards, [3, 2, 1, 0], strict=True):
        card["minor"] = minor
    for gpu in (0, 1, 3):
        node.run("python a.py", {gpu: busy(9000)}, env={"SLURM_JOB_GPUS": "0"}, cgroup=slurm_cgroup(gpu + 1))
    changes = node.loud(24, settings=Settings(slurm=SlurmSettings(gpu_order=order)))
    assert sorted(alert.gpus[0] for _, alert in changes) == accused


def test_a_card_that_gres_conf_leaves_out_shifts_slurms_numbers():
    node = Node()
    node.run("python a.py", {2: busy(9000)}, env={"SLURM_JOB_GPUS": "1", CVD: "0"}, **IN_JOB)
    assert node.loud(24)
    assert not node.loud(24, settings=Settings(slurm=SlurmSettings(unlisted_gpus=(0,))))
    node.cards[0]["name"] = "NVIDIA T400"
    assert not node.loud(24)


def test_a_card_that_fell_off_the_bus_shifts_cudas_numbers():
    node, _ = beside_another_user({"env": {CVD: "1"}})
    node.cards[0] |= {"fault": "lost", "allocations": None}
    assert node.loud(40) == []


def test_reserved_gpus_are_only_for_their_users_and_groups():
    rules = (
        Reserved(gpus=(0, uuid(1)), users=("user1",), groups=("vision",)),
        Reserved(gpus=(3,), users=("x",), nodes=("other-*",)),
    )
    node = Node()
    node.run("python owner.py", {0: busy(900), 2: busy(900)}, groups=())
    node.run("python member.py", {1: busy(900)}, user="user2", groups=("vision",))
    node.run("python groups_unknown.py", {1: busy(900)}, user="user3")
    node.run("python elsewhere.py", {3: busy(900)}, user="user4", groups=())
    pid = node.run("python job.py", {1: busy(900)}, user="user4", groups=(), env={"SLURM_JOB_GPUS": "1"}, **IN_JOB)
    [(_, alert)] = node.loud(40, settings=Settings(policy=PolicySettings(reserved=rules)))
    assert gist(alert) == ("unassigned_gpu", "warning", [1], [pid])
    assert alert.evidence[0] == "The site's policy reserves GPU 1 for user1 and group vision."


def test_what_policy_ignores_still_takes_its_gpu_and_can_be_put_at_risk():
    settings = Settings(policy=PolicySettings(ignore_programs=("serve.py",)))
    node = Node(total=16_000)
    server = node.run("python serve.py", {0: busy(15_000)}, user="user2")
    node.run("python a.py", {1: busy(9000), 0: idle(500)})
    owner = node.attributed(settings=settings).owners[server]
    assert (owner.ignored, owner.system) == (True, False)
    assert [victim.pids for victim in node.one_alert(40, settings=settings).at_risk] == [(server,)]


def test_policy_can_require_the_scheduler_and_ignore_programs_and_users():
    policy = PolicySettings(require_scheduler=True, ignore_programs=("burn*", "* --canary"), ignore_users=("user3",))
    node = Node()
    node.run("python job.py", {0: busy(900)}, **IN_JOB)
    node.run("python pod.py", {0: busy(900)}, cgroup=pod_cgroup())
    node.run("/usr/bin/Xorg", {1: busy(900, kind="graphics")}, user="root")
    node.run("./burn-in", {1: busy(900)})
    node.run("python probe.py --canary", {1: busy(900)})
    node.run("python admin.py", {1: busy(900)}, user="user3")
    pid = node.run("python by_ssh.py", {2: busy(900)}, user="user2")
    alert = node.one_alert(40, settings=Settings(policy=policy))
    assert gist(alert) == ("unassigned_gpu", "warning", [2], [pid])
    assert "through the scheduler" in alert.fix
