"""Our image under Docker and Compose, and the owners of Docker's and Podman's containers."""

import pytest

from tests.support.manual import commands
from tests.vm.daemons import TOKENS, Daemon, install_unit, units_removed_afterwards
from tests.vm.guest import UUIDS

EXPORT = f"export {' '.join(f'{name}={token}' for name, token in TOKENS.items())}"
DOCKERS_HOST = "172.17.0.1"


@pytest.fixture(scope="module")
def dockerd(guest):
    guest.run("systemctl start docker")
    yield
    guest.run("systemctl stop docker.socket docker containerd")


@pytest.fixture
def docker(guest, dockerd):
    ended = "docker ps --quiet --filter ancestor=gpuwatch --filter status=exited --filter status=restarting"
    with guest.alarm(f"{ended} | xargs -r -n1 docker logs 2>&1"):
        yield
    print(guest.run("docker ps --all --quiet | xargs -r -n1 docker logs --tail 30 2>&1", check=False))
    guest.run("docker ps --all --quiet | xargs -r docker rm --force", "docker volume prune --force")


def assert_sees_the_host_and_containers(guest, hub):
    guest.run("docker run -d --name trainer --gpus device=2 --user 1002 localhost/busybox")
    contained = int(guest.run("docker inspect --format '{{.State.Pid}}' trainer"))
    on_host = guest.start_as("user1", "sleep 3000", CUDA_VISIBLE_DEVICES="1")
    guest.show_gpus([], [on_host], [contained])
    process = hub.process(on_host, lambda process: "grant" in process and "user" in process)
    assert (process["user"], process["grant"]["gpu_uuids"]) == ("user1", [UUIDS[1]])
    process = hub.process(contained, lambda process: process["job"].get("name") == "trainer")
    assert (process["user"], process["job"]["kind"], process["grant"]["gpu_uuids"]) == ("user2", "docker", [UUIDS[2]])
    assert hub.alerts("monitor_blind") == []
    hub.assert_confirms_the_death_of(contained)


def test_docker_run(guest, docker):
    _build, *start = commands("Containers", {"hub.example.org": DOCKERS_HOST})  # buildah has built the image
    guest.run(EXPORT, *start)
    assert_sees_the_host_and_containers(guest, Daemon(guest, "127.0.0.1:9481"))


def test_under_dockers_apparmor_profile_the_agent_says_what_is_hidden(guest, docker):
    *_, start = commands(
        "Containers", {"--security-opt apparmor=unconfined": "", "--hub http://hub.example.org:9481": ""}
    )
    guest.show_gpus([guest.start_as("user1", "sleep 3000", CUDA_VISIBLE_DEVICES="0")])
    agent = guest.run(start)
    guest.wait("the notice", lambda: "AppArmor's profile docker-default" in guest.run(f"docker logs {agent} 2>&1"))


def test_compose(guest, docker):
    guest.run(*commands("Compose"))
    token = guest.run(". deploy/compose/.env", "echo $GPUWATCH_READ_TOKEN")
    assert_sees_the_host_and_containers(guest, Daemon(guest, "127.0.0.1:9481", token))


def test_the_unit_names_podmans_containers_and_gives_a_rootless_one_to_its_user(guest):
    session = "XDG_RUNTIME_DIR=/run/user/1001 DBUS_SESSION_BUS_ADDRESS=unix:path=/run/user/1001/bus"
    podmans = {"rootful": "podman", "rootless": f"runuser -u user1 -- env -C / {session} podman"}
    guest.run("systemctl start user@1001")
    with units_removed_afterwards(guest):
        try:
            pids = {}
            for name, podman in podmans.items():
                guest.run(f"{podman} load --input /srv/busybox.tar")
                guest.run(f"{podman} run -d --rm --name {name} --network none -u 1000 localhost/busybox")
                pids[name] = int(guest.run(f"{podman} inspect --format '{{{{.State.Pid}}}}' {name}"))
            guest.show_gpus(*([pid] for pid in pids.values()))
            guest.run(install_unit(guest, "agent"))
            agent = Daemon(guest, "127.0.0.1:9480", token=None)
            seen = [
                agent.process(pid, lambda one, name=name: one["job"].get("name") == name) for name, pid in pids.items()
            ]
            assert [(one["job"]["kind"], one["user"]) for one in seen] == [("podman", "1000"), ("podman", "user1")]
        finally:
            guest.run(
                *(f"{podman} rm --all --force --time 0" for podman in podmans.values()), "systemctl stop user@1001"
            )
