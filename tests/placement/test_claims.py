"""A process can set any variable and any title, so neither makes it part of a scheduler's job."""

import pytest
from msgspec.structs import replace

from gpuwatch.alerts.inhibition import without_symptoms
from gpuwatch.alerts.silences import Matcher
from gpuwatch.model.job import Job
from gpuwatch.model.schedulers import Pod, PodContainer, SchedulerFacts, SlurmJob
from tests.placement.nodes import Node, busy, docker_cgroup, idle, pod_cgroup, slurm_cgroup, uuid
from tests.support.alerts import make_alert

CLAIM = {"SLURM_JOB_ID": "4242", "SLURM_JOB_NAME": "4242", "SLURM_JOB_ACCOUNT": "rich", "SLURM_JOB_GPUS": "0,1"}
DESCRIBED = SchedulerFacts(slurm_jobs=(SlurmJob(id="4242", user="user1", gres="gpu:1(IDX:0)"),))
MPI = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_SIZE": "1", "PMIX_NAMESPACE": "4242"}


def idle_alert(node):
    return node.one_alert(4000, 100, within=4000)


@pytest.mark.parametrize("schedulers", [SchedulerFacts(), DESCRIBED], ids=["no controller", "another user's job"])
@pytest.mark.parametrize("means", ["variable", "title", "own cgroup", "container", "MPI's variable"])
def test_a_claim_gets_no_command_silence_or_account_of_the_job(schedulers, means):
    node = Node(schedulers=schedulers)
    fields = {
        "variable": lambda: {"env": CLAIM | {"SLURM_JOB_GPUS": "1"}},
        "title": lambda: {"parent": node.run("'slurmstepd: [4242.0]'", user="user2")},
        "own cgroup": lambda: {"cgroup": "/user.slice/user-1002.slice/user@1002.service/slurm/job_4242/step_0"},
        "container": lambda: {"env": CLAIM, "cgroup": docker_cgroup()},
        "MPI's variable": lambda: {"env": MPI},
    }[means]()
    node.run("python a.py", {1: idle(30_000)}, user="user2", **fields)
    node.run("python b.py", {0: busy(9000)}, cgroup=slurm_cgroup(4242) if schedulers.slurm_jobs else None)
    alert = idle_alert(node)
    assert (alert.kind, alert.users, alert.job.account) == ("idle_holder", ("user2",), None)
    assert "scancel" not in alert.fix and "Slurm job" not in alert.summary
    assert not Matcher(job="4242").matches(alert)


def test_a_claim_that_the_controller_confirms_is_the_job():
    node = Node(schedulers=DESCRIBED)
    node.run("python a.py", {0: idle(30_000)}, env=CLAIM)
    alert = idle_alert(node)
    assert "`scancel 4242`" in alert.fix and Matcher(job="4242").matches(alert)
    assert alert.job.account is None  # the controller names none


@pytest.mark.parametrize("claimed", ["4242", "4243"])
def test_a_claim_changes_nothing_about_another_users_job(claimed):
    def attributed(with_claim):
        node = Node()
        node.run("python b.py", {0: busy(9000)}, cgroup=slurm_cgroup(4242), env={"SLURM_JOB_GPUS": "0"})
        if with_claim:
            node.run("python a.py", {1: busy(900)}, user="user2", env=CLAIM | {"SLURM_JOB_ID": claimed})
        found = node.attributed()
        return [owner for owner in found.owners.values() if owner.job.id == "4242"], found.reservations

    assert attributed(True) == attributed(False)
    assert [owner.grant.gpu_uuids for owner in attributed(True)[0]] == [(uuid(0),)]


def test_only_one_users_claims_are_one_job():
    node = Node()
    pids = [node.run("python a.py", {n: busy(900)}, user=f"user{n // 2}", env=CLAIM) for n in range(3)]
    owners = node.attributed().owners
    assert [owners[pid].job.id for pid in pids] == ["slurm-4242@user0", "slurm-4242@user0", "slurm-4242@user1"]


@pytest.mark.parametrize("facts", [{"unknown": ("slurm",)}, {"slurm_jobs": (SlurmJob(id="9", user="user1"),)}])
def test_a_job_cannot_claim_to_be_a_task_of_another(facts):
    node = Node(schedulers=SchedulerFacts(**facts))
    env = {"SLURM_JOB_ID": "9", "SLURM_ARRAY_JOB_ID": "4242", "SLURM_ARRAY_TASK_ID": "1"}
    pid = node.run("python a.py", {0: busy(900)}, env=env, cgroup=slurm_cgroup(9))
    assert node.attributed().owners[pid].job.names == ["9", "a.py"]


def test_a_name_that_is_a_number_is_found_by_a_search_but_is_no_id():
    job = Job(kind="slurm", id="9", name="20260101_1", program="a.py")
    assert (job.names, job.search_words) == (["9", "a.py"], ["9", "a.py", "20260101_1"])


@pytest.mark.parametrize(("gpu", "pod"), [(0, "trainer"), (1, None)])
def test_a_host_name_names_a_pod_only_on_that_pods_gpu(gpu, pod):
    listed = Pod(namespace="research", name="trainer", containers=(PodContainer(name="main", device_ids=(uuid(0),)),))
    node = Node(schedulers=SchedulerFacts(pods=(listed,)))
    pid = node.run("python a.py", {gpu: busy(900)}, cgroup=pod_cgroup(), env=CLAIM | {"HOSTNAME": "trainer"})
    job = node.attributed().owners[pid].job
    assert (job.kind, job.pod) == ("kubernetes", pod)


@pytest.mark.parametrize(("user", "kept"), [("user1", 1), ("user2", 2)])
def test_a_borrowed_master_address_mutes_no_other_users_alert(user, kept):
    def alert(kind, number, user):
        job = Job(kind="torchrun", id=f"node1:{number}", group="node1:29500")
        return replace(make_alert(kind, "node1", number), job=job, users=(user,))

    assert len(without_symptoms([alert("stalled_job", 0, user), alert("idle_holder", 1, "user1")])) == kept
