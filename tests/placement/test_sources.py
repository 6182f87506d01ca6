"""The kubelet, the container runtimes and scontrol, as the scheduler watcher reads them."""

import json
import os
import sys

import pytest

from gpuwatch.collect import kubelet as kubelet_module
from gpuwatch.collect.containers import ContainerSource
from gpuwatch.collect.kubelet import KubeletSource
from gpuwatch.collect.slurm import SlurmSource
from gpuwatch.config.placement import ContainerSettings, SlurmSettings
from gpuwatch.model.process import Process
from gpuwatch.model.schedulers import Container, SlurmJob
from gpuwatch.ownership.log_once import warn_once
from tests.placement.kubelet_rig import claim, kubelet_folders, pod
from tests.placement.nodes import docker_cgroup, pod_cgroup, slurm_cgroup, uuid


@pytest.fixture(autouse=True)
def forget_logged_warnings():
    warn_once.cache_clear()


@pytest.fixture
def kubelet():
    with kubelet_folders() as rig:
        yield rig


IMAGE_ENV = {"NVIDIA_VISIBLE_DEVICES": "all"}  # as CUDA's images set it
TRAINER, SNEAK = ("research/trainer-0", "main"), ("research/sneak", "main")
DEVICES = [
    {"resource_name": "nvidia.com/gpu", "device_ids": [uuid(1), uuid(2)]},
    {"resource_name": "rdma/hca", "device_ids": ["0"]},
]


def test_a_real_grpc_server_says_which_pod_has_which_gpus(kubelet):
    kubelet.write_checkpoint({"0": [uuid(3)]})  # stale, and the API is believed
    with kubelet.serving([pod("trainer-0", devices=DEVICES), pod("sneak"), pod("bystander")]):
        assert kubelet.grants() == {TRAINER: (uuid(1), uuid(2)), SNEAK: ()}


def test_a_pod_with_dynamic_resources_has_an_unknown_grant(kubelet):
    with kubelet.serving([pod("trainer-0", devices=DEVICES), pod("sneak", dynamic_resources=[{"claim_name": "gpu"}])]):
        assert kubelet.grants()[SNEAK] is None


def test_only_nvidias_gpu_driver_makes_a_claim_count(kubelet):
    others = [claim("compute-domain.nvidia.com", "channel-0"), claim("dra.net", "eth1")]
    pods = [
        pod("trainer-0", devices=DEVICES, dynamic_resources=others),
        pod("sneak", dynamic_resources=[claim("gpu.nvidia.com", "gpu-0")]),  # only the API server can identify it
    ]
    with kubelet.serving(pods):
        assert kubelet.grants() == {TRAINER: (uuid(1), uuid(2)), SNEAK: None}


@pytest.mark.parametrize("env", [{"NVIDIA_VISIBLE_DEVICES": "void"}, {}, None])
def test_a_pod_that_the_checkpoint_omits_may_have_a_claim(kubelet, env):
    kubelet.write_checkpoint([uuid(3)])
    assert kubelet.grants(env=env) == {TRAINER: (uuid(3),), SNEAK: None}


def test_the_checkpoint_has_the_gpu_of_an_init_container(kubelet):
    kubelet.write_checkpoint([uuid(0)], container="download")
    (log,) = kubelet.folder.glob("log/containers/trainer-0_*")
    log.rename(log.with_name(log.name.replace("_main-", "_download-")))
    with kubelet.serving([pod("trainer-0"), pod("sneak", devices=DEVICES)]):
        assert kubelet.grants()["research/trainer-0", "download"] == (uuid(0),)


def test_without_the_checkpoint_an_init_containers_gpus_are_unknown(kubelet):
    with kubelet.serving([pod("trainer-0", devices=DEVICES), pod("sneak") | {"containers": [{"name": "later"}]}]):
        assert kubelet.grants()[SNEAK] is None


def test_a_kubelet_that_refuses_leaves_the_checkpoint(kubelet, caplog):
    kubelet.write_checkpoint({"0": [uuid(3)]})
    with kubelet.serving(None):
        assert kubelet.grants(env=IMAGE_ENV) == {TRAINER: (uuid(3),), SNEAK: ()}
    assert caplog.text.count("RESOURCE_EXHAUSTED") == 1


def test_without_grpc_the_checkpoint_is_used(kubelet, monkeypatch):
    kubelet.write_checkpoint([uuid(3)])
    (kubelet.folder / "pod-resources/kubelet.sock").touch()
    monkeypatch.setitem(sys.modules, "grpc", None)
    assert kubelet.grants(env=IMAGE_ENV) == {TRAINER: (uuid(3),), SNEAK: ()}


def test_a_kubelet_with_no_gpus_to_give_accuses_no_pod(kubelet):
    kubelet.write_checkpoint({"-1": ["0"]}, registered="rdma/hca")
    assert kubelet.grants() == {TRAINER: None, SNEAK: None}


@pytest.mark.parametrize("text", ["", "{", "[]", '{"Data": {"PodDeviceEntries": [{"PodUID": 3}]}}', "\udcff"])
def test_a_malformed_checkpoint_is_unknown_and_logged_once(kubelet, caplog, text):
    kubelet.checkpoint.write_text(text, errors="surrogateescape")
    source = KubeletSource(kubelet.settings, "node-01")
    for _ in range(2):
        [found], complete = source.read([Process(pid=5, cgroup=pod_cgroup())])
        assert (found.name, {c.device_ids for c in found.containers}, complete) == ("trainer-0", {None}, False)
    assert caplog.text.count("cannot read the kubelet's checkpoint") == 1


def test_a_pod_is_running_while_a_process_is_in_its_cgroup(kubelet, monkeypatch):
    kubelet.write_checkpoint([uuid(3)])
    assert [found.running for found in KubeletSource(kubelet.settings, "node-01").read([])[0]] == [False]
    monkeypatch.setattr(kubelet_module.procfs, "read_cgroup_path", lambda pid: pod_cgroup() if pid == 1 else None)
    assert [found.running for found in KubeletSource(kubelet.settings, "node-01").read([])[0]] == [True]


def containers_in(folder, cgroup):
    settings = ContainerSettings(docker_dir=str(folder / "docker"), podman_dir=str(folder / "podman"))
    return ContainerSource(settings).read([Process(pid=5, cgroup=cgroup)])[0]


@pytest.mark.parametrize(
    ("requests", "device_ids"),
    [
        ([{"Count": 0, "DeviceIDs": ["2", "3"]}], ("2", "3")),
        ([{"Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=1", "vendor.com/nic=0"]}], ("nvidia.com/gpu=1",)),
        ([{"Count": -1, "DeviceIDs": None}], None),
        (None, None),
    ],
)
def test_dockers_files_give_a_containers_name_and_gpus(tmp_path, requests, device_ids):
    folder = tmp_path / "docker/containers" / ("a" * 64)
    folder.mkdir(parents=True)
    (folder / "config.v2.json").write_text('{"Name": "/trainer"}')
    (folder / "hostconfig.json").write_text(json.dumps({"DeviceRequests": requests}))
    assert containers_in(tmp_path, docker_cgroup()) == (Container(id="a" * 64, name="trainer", device_ids=device_ids),)


@pytest.mark.parametrize("file", ["containers.json", "volatile-containers.json"])
def test_podmans_files_give_a_containers_name(tmp_path, file):
    (tmp_path / "podman/overlay-containers").mkdir(parents=True)
    (tmp_path / "podman/overlay-containers" / file).write_text(
        json.dumps([{"id": "b"}, {"id": "a" * 64, "names": ["llm"]}])
    )
    assert containers_in(tmp_path, f"/machine.slice/libpod-{'a' * 64}.scope") == (Container(id="a" * 64, name="llm"),)


def test_a_pipe_in_a_files_place_is_not_waited_for(tmp_path, caplog):
    (tmp_path / "podman/overlay-containers").mkdir(parents=True)
    os.mkfifo(tmp_path / "podman/overlay-containers/containers.json")
    assert containers_in(tmp_path, f"/machine.slice/libpod-{'a' * 64}.scope") == ()
    assert "not a plain file" in caplog.text


@pytest.mark.parametrize(
    ("behaviour", "complete", "logged"),
    [
        ("echo nonsense", True, "cannot read scontrol's reply"),
        ("echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1", True, ""),
        ("echo 'Unable to contact slurm controller' >&2; exit 1", False, "Unable to contact"),
    ],
)
def test_a_bad_answer_from_scontrol_is_unknown_and_not_asked_for_again_at_once(
    tmp_path, caplog, monkeypatch, behaviour, complete, logged
):
    monkeypatch.setattr("gpuwatch.collect.slurm._step_daemon", lambda pid: None)  # other tests run real jobs
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(f"#!/bin/sh\necho asked >> {tmp_path}/asked\n{behaviour}\n")
    scontrol.chmod(0o755)
    source = SlurmSource(SlurmSettings(scontrol=str(scontrol)))
    for _ in range(3):
        assert source.read([Process(pid=5, cgroup=slurm_cgroup(7))]) == ((SlurmJob(id="7"),), complete)
    assert (tmp_path / "asked").read_text() == "asked\n"
    assert [logged in message for message in caplog.messages] == [True] * bool(logged)
