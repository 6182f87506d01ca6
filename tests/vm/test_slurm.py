"""Slurm on cgroup v2 with `PrivateData=jobs`, watched by the agent's unit."""

import pytest

from tests.support.manual import commands
from tests.vm.daemons import Daemon, install_unit, journal, units_removed_afterwards
from tests.vm.guest import UUIDS

SERVICES = "munge mariadb slurmdbd slurmctld slurmd"


@pytest.fixture(scope="module")
def slurm(guest):
    guest.run(
        "for minor in 0 1 2 3; do [ -e /dev/nvidia$minor ] || mknod -m 666 /dev/nvidia$minor c 195 $minor; done",
        "systemctl start munge mariadb",
        "mariadb -e 'GRANT ALL ON slurm_acct_db.* TO slurm@localhost IDENTIFIED VIA unix_socket'",
        "systemctl start slurmdbd",
    )
    try:
        guest.wait("slurmdbd", lambda: guest.run("sacctmgr show cluster", check=False))
        guest.run("systemctl start slurmctld slurmd")
        guest.wait("an idle node", lambda: guest.run("sinfo --noheader --format %t", check=False) == "idle")
        yield
        guest.run("scancel --partition gpu")
        guest.wait("the jobs to end", lambda: not guest.run("squeue --noheader"))  # or their step daemons linger
    finally:
        guest.run("sacctmgr --immediate delete user gpuwatch-agent", check=False)
        guest.run("sacctmgr --immediate delete account monitoring", check=False)
        guest.run(*(f"systemctl stop {service}" for service in reversed(SERVICES.split())))


@pytest.fixture(scope="module")
def agent(guest, slurm):
    with units_removed_afterwards(guest):
        guest.run(install_unit(guest, "agent"))
        yield Daemon(guest, "127.0.0.1:9480", token=None)


def submit(guest, user, options, script):
    """Returns the job's id and its batch script's pid."""
    wrap = f"--wrap 'echo $$ > pid-$SLURM_JOB_ID; {script}'"
    job = guest.run(f"cd /home/{user}", f"runuser -u {user} -- sbatch --parsable {options} {wrap}")
    return job, int(guest.wait("the job to start", lambda: guest.run(f"cat /home/{user}/pid-{job}", check=False)))


@pytest.fixture(scope="module")
def jobs(guest, slurm):
    """user1 has GPUs 0 and 1, and never uses them. user2 has GPU 2."""
    idle, _ = submit(guest, "user1", "--job-name forgotten --gres gpu:2", "exec sleep 3000")
    busy, pid = submit(guest, "user2", "--job-name sweep --array 7 --gres gpu:1", "exec sleep 3000")
    guest.show_gpus([], [], [pid])
    return idle, busy, pid


def test_a_job_is_known_by_its_cgroup_and_variables_and_the_agent_says_that_slurm_hides_it(guest, jobs, agent):
    _, job, pid = jobs
    assert guest.run(f"cat /proc/{pid}/cgroup").startswith(f"0::/system.slice/node-01_slurmstepd.scope/job_{job}/")
    process = agent.process(pid, lambda process: "grant" in process and "user" in process)
    assert (process["user"], process["job"]["kind"], process["job"]["id"]) == ("user2", "slurm", job)
    assert (process["grant"]["source"], process["grant"]["gpu_uuids"]) == ("slurm", [UUIDS[2]])
    guest.wait("the notice", lambda: "PrivateData" in journal(guest, "gpuwatch-agent"))


def test_as_an_operator_the_agent_also_sees_a_job_that_uses_no_gpu(guest, jobs, agent):
    idle, busy, pid = jobs
    assert idle not in [each["job"]["id"] for each in agent.report().get("reservations", [])]
    guest.run(*commands("Private jobs", page="slurm.md"))

    def reservation():
        return next((each for each in agent.report().get("reservations", []) if each["job"]["id"] == idle), None)

    held = guest.wait("the idle job", reservation)
    assert (held["user"], held["job"]["name"], held["gpu_uuids"]) == ("user1", "forgotten", UUIDS[:2])
    assert agent.process(pid, lambda process: "array_id" in process["job"])["job"]["array_id"] == f"{busy}_7"


def test_a_job_on_another_jobs_gpu_is_reported(guest, jobs, agent):
    *_, pid = jobs
    assert agent.alerts("unassigned_gpu") == []
    guest.show_gpus([pid], [], [pid])
    alert = agent.alert("unassigned_gpu")
    assert "user2" in alert["summary"] and "GPU 0" in alert["summary"]


def test_the_cause_of_a_jobs_death_is_confirmed_from_its_log(jobs, agent):
    agent.assert_confirms_the_death_of(jobs[-1])
