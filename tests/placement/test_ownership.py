import pytest

from gpuwatch.collect.policy_check import policy_problems
from gpuwatch.config.load import load_settings
from gpuwatch.config.settings import Settings
from gpuwatch.errors import UserError
from gpuwatch.model.attributed import Moment
from gpuwatch.model.gpu import MigInstance
from gpuwatch.model.job import Job
from gpuwatch.model.lease import Lease
from gpuwatch.model.schedulers import Container, Pod, PodContainer, SchedulerFacts, SlurmJob
from gpuwatch.ownership.resolve import Ownership
from tests.placement.nodes import Node, busy, docker_cgroup, idle, pod_cgroup, pod_uid, slurm_cgroup, uuid

SLUID_CGROUP = "/system.slice/slurmstepd.scope/sEKNKTV3WPV500/step_0/user/task_0"


def jobs(node, time=0):
    return {pid: owner.job for pid, owner in node.attributed(time).owners.items()}


def test_a_lone_process_is_a_job_named_after_its_program():
    node = Node()
    pid = node.run("/usr/bin/python3 -u /home/user1/train.py", {0: busy(900)})
    assert jobs(node) == {pid: Job(kind="process", id=f"node-01:{pid}", name="train.py")}


def test_a_reused_pid_is_another_job():
    node = Node()
    pid = node.run("python a.py", {0: busy(900)}, start_ticks=lambda time: 5000 + time)
    assert jobs(node, 0)[pid].id != jobs(node, 100)[pid].id


@pytest.mark.parametrize(
    "parent",
    [
        "-bash",
        "/bin/sh sweep.sh",
        "'tmux: server'",
        "tmux new",
        "'sshd: user1@pts/0'",
        "python /opt/bin/jupyter-lab",
        None,
    ],
)
def test_programs_started_from_one_session_are_not_one_job(parent):
    node = Node()
    parent = node.run(parent) if parent else 1
    for gpu in (1, 2):
        node.run("python train.py", {gpu: busy(9000), 0: idle(500)}, parent=parent)
    assert len(set(jobs(node).values())) == 2


def test_programs_that_only_share_an_unknown_parent_and_a_gpu_are_not_one_job():
    node = Node()
    node.ranks(lambda rank: {0: busy(9000)}, variables=None)
    assert len(set(jobs(node).values())) == 4


def test_programs_started_from_a_desktop_or_an_editor_are_not_its_job():
    node = Node()
    editor = node.run("./editor", {0: busy(200, kind="graphics")})
    node.run("python a.py", {1: busy(9000)}, parent=editor)
    assert len(set(jobs(node).values())) == 2


@pytest.mark.parametrize(
    ("launcher", "worker", "kind", "name"),
    [
        ("python /opt/bin/torchrun --nproc-per-node 2 train.py", "python -u train.py", "torchrun", "train.py"),
        ("python -m torch.distributed.run train.py", "python -u train.py", "torchrun", "train.py"),
        ("python /opt/bin/accelerate launch train.py", "python train.py", "accelerate", "train.py"),
        ("python -u -m deepspeed.launcher.launch train.py", "python train.py", "deepspeed", "train.py"),
        ("mpirun -np 2 ./solver", "./solver", "mpi", "solver"),
        (
            "python main.py",
            "python -c 'from multiprocessing.spawn import x' --multiprocessing-fork",
            "spawn",
            "main.py",
        ),
        ("python main.py", "python main.py", "process", "main.py"),
        ("python /opt/bin/vllm serve model", "VLLM::Worker_TP0", "vllm", "vllm"),
    ],
)
def test_a_launcher_groups_its_workers(launcher, worker, kind, name):
    node = Node()
    parent = node.run(launcher, parent=node.run("bash"))
    node.ranks(lambda rank: {rank: busy(9000)}, 2, worker, parent, variables=None)
    assert set(jobs(node).values()) == {Job(kind=kind, id=f"node-01:{parent}", name=name)}


def test_ranks_behind_wrapper_scripts_and_their_helpers_are_one_job():
    node = Node()
    launcher = node.run("orted")
    for rank in range(2):
        worker = node.run("python train.py", {rank: busy(9000)}, parent=node.run("bash bind.sh", parent=launcher))
        node.run("python train.py", {rank: idle(500)}, parent=worker)
    assert {job.id for job in jobs(node).values()} == {f"node-01:{launcher}"}


def test_a_job_keeps_its_id_through_ranks_coming_and_going_its_launchers_death_and_a_restart():
    node = Node()
    launcher = node.run("torchrun", until=20)
    options = {"parent": launcher, "ppid": lambda time: launcher if time < 20 else 1, "env": None}
    node.run("python train.py", {0: busy(9000)}, until=10, **options)
    node.run("python train.py", {1: busy(9000)}, **options)
    node.run("python train.py", {0: busy(9000)}, since=10, **options)
    node.unreadable = lambda time: [1] if time == 25 else []
    saved, seen = b"", set()
    for time in range(0, 40, 5):
        ownership = Ownership("node-01", Settings(), saved)
        seen |= {owner.job for owner in ownership.attributed(node.snapshot(time), Moment(time)).owners.values()}
        saved = ownership.save()
    assert seen == {Job(kind="torchrun", id=f"node-01:{launcher}", name="train.py")}


def test_saved_jobs_that_cannot_be_read_are_worked_out_afresh(caplog):
    node = Node()
    pid = node.run("python a.py", {0: busy(900)})
    assert (
        Ownership("node-01", Settings(), b"\xc1").attributed(node.snapshot(), Moment(0)).owners[pid].job.name == "a.py"
    )
    assert "afresh" in caplog.text


def test_a_loop_of_parents_ends():
    node = Node()
    first = node.run("python a.py", {0: busy(900)}, parent=1010)
    second = node.run("python a.py", {1: busy(900)}, parent=first)
    assert jobs(node).keys() == {first, second}


@pytest.mark.parametrize(
    ("env", "group"),
    [
        ({"MASTER_ADDR": "node-07", "WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "2"}, "node-07:29500"),
        ({"MASTER_ADDR": "node-01", "LOCAL_WORLD_SIZE": "2"}, None),
        ({"MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": "16"}, None),
        ({"OMPI_COMM_WORLD_SIZE": "8", "OMPI_COMM_WORLD_LOCAL_SIZE": "2", "PMIX_NAMESPACE": "run@1"}, "run@1"),
    ],
)
def test_only_a_run_that_spans_nodes_has_a_group(env, group):
    node = Node()
    node.ranks(lambda rank: {rank: busy(9000)}, 2, env=env)
    assert {job.group for job in jobs(node).values()} == {group}


def test_a_slurm_job_is_known_from_its_variables_and_better_from_scontrol():
    env = {"SLURM_JOB_ID": "9", "SLURM_JOB_NAME": "sweep", "SLURM_ARRAY_JOB_ID": "3", "SLURM_ARRAY_TASK_ID": "7"}
    node = Node()
    pid = node.run("python a.py", {0: busy(900)}, env=env, cgroup=slurm_cgroup(9))
    assert jobs(node)[pid] == Job(kind="slurm", id="9", name="sweep", array_id="3_7")
    node.fields["schedulers"] = SchedulerFacts(slurm_jobs=(SlurmJob(id="9", name="renamed", account="vision"),))
    assert jobs(node)[pid] == Job(kind="slurm", id="9", name="renamed", account="vision", array_id="3_7")


def test_the_cgroup_beats_a_variable_that_says_another_job():
    node = Node()
    pid = node.run(
        "python a.py", {0: busy(900)}, env={"SLURM_JOB_ID": "9", "SLURM_JOB_NAME": "x"}, cgroup=slurm_cgroup(7)
    )
    assert jobs(node)[pid] == Job(kind="slurm", id="7", name="a.py")


@pytest.mark.parametrize("known_from", ["daemon's cgroup", "ancestor", "variable", "nowhere"])
def test_a_sluid_is_turned_into_the_job_id(known_from):
    answers = (SlurmJob(id="42", sluid="sEKNKTV3WPV500"),) if known_from == "daemon's cgroup" else ()
    answers += (SlurmJob(id="42", user="user1"),) if known_from == "variable" else ()
    node = Node(schedulers=SchedulerFacts(slurm_jobs=answers))
    parent = node.run("'slurmstepd: [42.0]'", user="root") if known_from == "ancestor" else None
    env = {"SLURM_JOB_ID": "42"} if known_from == "variable" else None
    pid = node.run("python a.py", {0: busy(900)}, parent=parent, env=env, cgroup=SLUID_CGROUP)
    assert jobs(node)[pid].id == ("sEKNKTV3WPV500" if known_from == "nowhere" else "42")


def test_a_container_in_a_slurm_job_belongs_to_the_job():
    node = Node(schedulers=SchedulerFacts(containers=(Container(id="a" * 64, name="trainer"),)))
    pid = node.run("python a.py", {0: busy(900)}, cgroup=f"{slurm_cgroup(7)}/libpod-{'a' * 64}")
    assert jobs(node)[pid] == Job(kind="slurm", id="7", name="a.py", container="trainer")


def test_the_container_that_the_agent_shares_with_everyone_is_no_job():
    node = Node(schedulers=SchedulerFacts(own_cgroup=docker_cgroup()))
    for gpu in (0, 1):
        node.run("python a.py", {gpu: busy(900)}, cgroup=docker_cgroup(), env={"NVIDIA_VISIBLE_DEVICES": "2,3"})
    assert [(owner.job.kind, owner.grant) for owner in node.attributed().owners.values()] == [("process", None)] * 2


def test_a_pod_keeps_its_name_while_the_kubelet_is_silent():
    containers = (
        PodContainer(name="main", id="1" * 64, device_ids=(uuid(0),)),
        PodContainer(name="log", device_ids=()),
    )
    pods = (Pod(uid=pod_uid(), namespace="research", name="trainer-0", containers=containers),)
    node = Node(schedulers=lambda time: SchedulerFacts(pods=pods if time == 0 else ()))
    pid = node.run("python a.py", {0: busy(900)}, cgroup=pod_cgroup())
    ownership = Ownership("node-01", Settings())
    assert {ownership.attributed(node.snapshot(time), Moment(time)).owners[pid].job for time in (0, 2)} == {
        Job(
            kind="kubernetes",
            id="research/trainer-0",
            name="trainer-0",
            namespace="research",
            pod="trainer-0",
            container="main",
        )
    }


def test_reservations_come_from_schedulers_and_leases_whether_or_not_anything_runs():
    def pod(name, device, running=True):
        return Pod(
            uid=name,
            namespace="ns",
            name=name,
            running=running,
            containers=(PodContainer(name="c", device_ids=(device,)),),
        )

    facts = SchedulerFacts(
        slurm_jobs=(SlurmJob(id="7", user="user1", gres="gpu:1(IDX:0)"), SlurmJob(id="8", gres="shard:1(0/2,1/2)")),
        pods=(pod("live", uuid(2)), pod("sliced", uuid(3) + "::1"), pod("finished", uuid(4), running=False)),
    )
    node = Node(gpus=6, schedulers=facts, leases=(Lease(pid=500, gpu_uuids=(uuid(5),), user="user2"),))
    assert [(held.job.id, held.user, held.gpu_uuids, held.shared) for held in node.attributed().reservations] == [
        ("7", "user1", (uuid(0),), False),
        ("8", None, (uuid(1),), True),
        ("ns/live", "ns", (uuid(2),), False),
        ("ns/sliced", "ns", (uuid(3),), True),
        ("node-01:500", "user2", (uuid(5),), False),
    ]


def test_on_a_mig_node_slurms_positions_are_not_gpus():
    node = Node(schedulers=SchedulerFacts(slurm_jobs=(SlurmJob(id="7", gres="gpu:1g.10gb:1(IDX:1)"),)))
    node.cards[0]["mig_instances"] = (MigInstance(uuid="MIG-aa"), MigInstance(uuid="MIG-bb"))
    pid = node.run("python a.py", {0: busy(900)}, env={"CUDA_VISIBLE_DEVICES": "MIG-bb"}, cgroup=slurm_cgroup(7))
    attributed = node.attributed()
    assert (attributed.owners[pid].grant.gpu_uuids, attributed.reservations[0].shared) == ((uuid(0),), True)


@pytest.mark.parametrize(
    ("command", "options", "source", "gpus"),
    [
        (
            "a --gpu 0",
            {"env": {"SLURM_JOB_GPUS": "1,2", "CUDA_VISIBLE_DEVICES": "1"}, "cgroup": slurm_cgroup(7)},
            "slurm",
            [1, 2],
        ),
        (
            "a",
            {"env": {"NVIDIA_VISIBLE_DEVICES": "2,3", "CUDA_VISIBLE_DEVICES": "0"}, "cgroup": docker_cgroup()},
            "container",
            [2, 3],
        ),
        ("a --gpu 1", {"env": {"CUDA_VISIBLE_DEVICES": "3,2"}}, "environment", [3, 2]),
        ("a --gpu 2", {}, "hint", [2]),
        ("a", {"env": {"LOCAL_RANK": "2"}}, "hint", [2]),
        ("a --gpu 1", {"env": {"LOCAL_RANK": "0"}}, None, None),
    ],
)
def test_the_strongest_evidence_is_the_grant(command, options, source, gpus):
    node = Node()
    pid = node.run(command, {2: busy(900)}, **options)
    grant = node.attributed().owners[pid].grant
    assert (grant and grant.source, grant and grant.gpu_uuids) == (source, gpus and tuple(map(uuid, gpus)))


def test_a_uid_with_no_account_goes_by_its_number_and_a_hidden_process_has_no_user():
    node = Node()
    numbered, hidden = node.run("a", {0: busy(900)}, user=None, uid=1001), node.run("b", {1: busy(900)}, hidden=True)
    owners = node.attributed().owners
    assert (owners[numbered].user, owners[hidden].user) == ("1001", None)


def test_policy_that_names_what_the_node_lacks_is_reported(tmp_path):
    config = tmp_path / "config.toml"
    config.write_text(
        '[policy]\nignore_users = ["root", "no-such-user"]\n'
        f'[[policy.reserved]]\ngpus = [0, 9, "{uuid(1)}", "GPU-ff"]\n'
        'users = ["1234"]\ngroups = ["root", "no-such-group"]\n'
        '[[policy.reserved]]\ngpus = [7]\nusers = ["root"]\nnodes = ["no-such-node*"]\n'
    )
    assert policy_problems(load_settings(config), Node().snapshot()) == [
        "policy.reserved names GPU 9, which this node does not have",
        "policy.reserved names GPU 'GPU-ff', which this node does not have",
        "policy.ignore_users names user 'no-such-user', who is not known on this node",
        "policy.reserved names group 'no-such-group', which is not known on this node",
    ]


def test_a_reservation_for_nobody_is_refused(tmp_path):
    config = tmp_path / "config.toml"
    config.write_text("[[policy.reserved]]\ngpus = [0]\n")
    with pytest.raises(UserError, match="users or groups must name"):
        load_settings(config)
