"""A driver out of reach and whatever else hides things: each is said once, with its remedy."""

import os
import pwd
import signal
import tempfile
from pathlib import Path

import pytest

from gpuwatch.agent import late_toolkit
from gpuwatch.collect import platform, procfs, slurm, visibility
from gpuwatch.collect.nvml.problems import start_failure
from gpuwatch.config.placement import SlurmSettings
from gpuwatch.config.settings import Settings
from gpuwatch.doctor.check import run_program
from gpuwatch.knowledge.blind_spots import blind_spots
from gpuwatch.model.process import Process
from gpuwatch.model.schedulers import Pod, PodContainer, SchedulerFacts
from gpuwatch.model.snapshot import DriverProblem, Snapshot, Visibility
from gpuwatch.pipeline.node import Pipeline
from tests.collect.support import frame, gpu, run_python, sample_until
from tests.placement.slurm_rig import SlurmRig
from tests.support.app import local_app

NO_LIBRARY, NO_DRIVER = 12, 9


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "ROOT", tmp_path)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)

    def plug(slot, pci_class="0x030200", driver=None, vendor="0x10de"):
        device = tmp_path / f"sys/bus/pci/devices/0000:{slot:02x}:00.0"
        device.mkdir(parents=True)
        (device / "vendor").write_text(vendor + "\n")
        (device / "class").write_text(pci_class + "\n")
        if driver:
            (device / "driver").symlink_to(f"../../drivers/{driver}")

    return plug


def failing(code):
    return platform.ProblemContext().add_to(start_failure(code, "", None, None))


def changes(pipeline, start, seconds, **facts):
    steps = (
        pipeline.step(Snapshot(time=at, gpus=(), processes=(), **facts)) for at in range(start, start + seconds, 10)
    )
    return [alert for step in steps for alert in step.changes]


def test_bridges_audio_other_makers_and_passed_through_gpus_raise_nothing(machine):
    (
        machine(1, "0x068000"),
        machine(2, "0x040300"),
        machine(3, driver="vfio-pci"),
        machine(4, "0x030000", vendor="0x1a03"),
    )
    assert changes(Pipeline("n", Settings()), 0, 3600, driver_problem=failing(NO_LIBRARY)) == []


@pytest.mark.parametrize(
    ("code", "driver", "files", "in_pod", "remedy", "after"),
    [
        (NO_DRIVER, None, {}, False, "modprobe nvidia", 120),
        (NO_DRIVER, "nvidia", {}, False, "nvidia-smi -L", 120),
        (NO_LIBRARY, "nouveau", {}, False, "Blacklist", 20),
        (NO_LIBRARY, "nvidia", {".dockerenv": ""}, False, "--gpus all", 20),
        (NO_LIBRARY, "nvidia", {"run/.containerenv": ""}, False, "nvidia-ctk cdi", 20),
        (NO_LIBRARY, None, {}, True, "driver pod", 900),
        (NO_LIBRARY, "nvidia", {"sys/class/dmi/id/product_name": "Google Compute Engine"}, True, "gke.yaml", 900),
        (NO_LIBRARY, "nvidia", {"proc/cmdline": "bottlerocket.root=x"}, True, "SYS_ADMIN", 900),
    ],
)
def test_a_gpu_on_the_bus_raises_its_platforms_remedy(machine, monkeypatch, code, driver, files, in_pod, remedy, after):
    machine(1, driver=driver)
    for name, text in files.items():
        (platform.ROOT / name).parent.mkdir(parents=True, exist_ok=True)
        (platform.ROOT / name).write_text(text)
    if in_pod:
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    [alert] = changes(Pipeline("n", Settings()), 0, 1000, driver_problem=failing(code))
    assert (alert.kind, alert.severity, alert.time) == ("monitor_blind", "warning", after) and remedy in alert.fix


def test_the_kubelets_list_is_a_sign_too_and_the_alert_ends_with_its_cause(machine):
    pods = SchedulerFacts(pods=(Pod(name="a", containers=(PodContainer(name="c", device_ids=("GPU-1",)),)),))
    pipeline = Pipeline("n", Settings())
    seen = changes(pipeline, 0, 60, driver_problem=failing(NO_DRIVER), schedulers=pods) + changes(pipeline, 60, 60)
    assert [(alert.kind, alert.state) for alert in seen] == [("monitor_blind", "firing"), ("monitor_blind", "resolved")]


def test_the_sampler_counts_the_bus_and_recovers_when_the_driver_appears(machine, stub, new_sampler, short_retries):
    machine(1)
    node, sampler = stub(frame(gpu(0))), new_sampler(kernel_log="/no/such/kmsg")
    node.show(frame(), init_error=NO_DRIVER)
    assert sample_until(sampler, lambda snapshot: snapshot.driver_problem.reason == "no_driver").driver_problem.pci_gpus
    node.show(frame(gpu(0)))
    assert sample_until(sampler, lambda snapshot: not snapshot.driver_problem).hidden_by.kernel_log == "/no/such/kmsg"


def test_a_pod_without_the_library_restarts_once_for_each_boot(tmp_path, monkeypatch):
    sent = []
    monkeypatch.setattr(late_toolkit, "_TOOLKIT_READY_AFTER_SECONDS", 0)
    monkeypatch.setattr(late_toolkit.os, "kill", lambda *arguments: sent.append(arguments))
    for where, boot, total in [("docker", "a", 0), ("kubernetes", "a", 1), ("kubernetes", "a", 1), ("gke", "b", 2)]:
        problem = DriverProblem(reason="no_library", message="", pci_gpus=8, module_loaded=True, platform=where)
        watcher = late_toolkit.LateToolkit(tmp_path)
        for _ in range(3):
            watcher.observe(Snapshot(time=0, gpus=(), processes=(), boot_id=boot, driver_problem=problem))
        assert sent == [(os.getpid(), signal.SIGTERM)] * total


@pytest.mark.parametrize(
    ("label", "profile"),
    [
        ("docker-default (enforce)\n", "docker-default"),
        ("unconfined\n", None),
        ("x (complain)\n", None),
        ("u:r:t:s0", None),
    ],
)
def test_apparmor_is_blamed_only_for_a_profile_that_it_enforces(tmp_path, monkeypatch, label, profile):
    (tmp_path / "self/attr").mkdir(parents=True)
    (tmp_path / "self/attr/current").write_text(label)
    monkeypatch.setattr(procfs, "PROC", str(tmp_path))
    hidden_by = visibility.with_environments_refused(Visibility())
    assert hidden_by.apparmor == profile and ("unconfined" in blind_spots(hidden_by)["environments"].fix) == bool(
        profile
    )


def test_an_environment_that_was_wiped_is_no_refusal(stack):
    watcher = visibility.RefusalWatcher()
    stack.callback(watcher.close)
    watcher.observe([Process(pid=os.getpid(), command=("retitled",))])
    assert not watcher.visibility.environments


def test_a_grpc_that_cannot_be_imported_matters_only_beside_a_kubelet(tmp_path):
    (tmp_path / "grpc.py").write_text("raise ImportError('libstdc++.so.6: cannot open shared object file')")
    (tmp_path / "pod-resources").mkdir()
    (tmp_path / "pod-resources/kubelet.sock").touch()
    program = f"from {visibility.__name__} import grpc_problem as f; print(f('/no/kubelet'), f('{tmp_path}'))"
    assert run_python(program, env={**os.environ, "PYTHONPATH": str(tmp_path)}).startswith("None libstdc++.so.6")


def test_the_nodes_page_has_what_no_alert_says(tmp_path):
    hidden_by = Visibility(slurm_private_data="gpuwatch-agent", kernel_log="/dev/kmsg")
    with local_app(tmp_path) as local:
        local.feed([Snapshot(time=at, gpus=(), processes=(), hidden_by=hidden_by) for at in range(0, 60, 2)])
        node = local.client.get("/api/v1/nodes/node-01").json
    [alert], [spot] = node["alerts"], node["blind_spots"]
    assert "gpuwatch-agent set AdminLevel=Operator" in alert["fix"] and "/dev/kmsg" in spot["summary"]


def test_doctor_runs_programs_with_no_temporary_folder(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/no/such/folder")
    assert run_program(["echo", "hello"], 30).output == "hello\n"


def test_real_slurm_with_private_data_is_noticed_and_so_is_its_cure(monkeypatch):
    nobody = pwd.getpwnam("nobody")
    monkeypatch.setattr(slurm, "_RETRY_SECONDS", 0)
    with tempfile.TemporaryDirectory() as name, SlurmRig(folder := Path(name), True, "PrivateData=jobs\n") as rig:
        folder.chmod(0o755)
        job = Process(pid=1, cgroup=procfs.read_cgroup_path(rig.submit("private", "--gres=gpu:1")))
        scontrol = folder / "scontrol"
        scontrol.touch(0o755)
        source = slurm.SlurmSource(SlurmSettings(scontrol=str(scontrol)))
        monkeypatch.setattr(source._process_scan, "scan", set)  # other tests' jobs may be on this machine

        def read_as(prefix):
            inside = " ".join(rig.inside)
            scontrol.write_text(f'#!/bin/sh\nSLURM_CONF={folder}/slurm.conf exec {inside} {prefix} scontrol "$@"\n')
            with monkeypatch.context() as patch:
                patch.setattr(os, "getuid", lambda: nobody.pw_uid)
                [answer], is_complete = source.read([job])
            return answer.name, is_complete, source.hidden_from

        assert read_as(f"setpriv --reuid={nobody.pw_uid} --regid={nobody.pw_gid} --clear-groups") == (
            None,
            False,
            "nobody",
        )
        assert read_as("") == ("private", True, None)
