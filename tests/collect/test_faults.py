"""GPUs and drivers that fail, and come back."""

import ctypes.util
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuwatch.collect import sampler as sampler_module
from gpuwatch.collect.nvml import child, kernel_module
from gpuwatch.collect.nvml.inventory import Inventory
from gpuwatch.collect.sampler import sample_briefly
from tests.collect.support import (
    faults,
    four_gpus,
    frame,
    gpu,
    is_running,
    nvml_children,
    readable,
    sample_until,
    settings,
)
from tests.support.system import ROOT, wait_for

DEADLINE = 0.7


def all_read(snapshot):
    return readable(snapshot) == [0, 1, 2, 3] and not snapshot.driver_problem


@pytest.mark.parametrize("fault", ["lost", "hang", "crash", "reset_required", "error"])
def test_a_bad_gpu_is_quarantined_with_its_name_and_comes_back(stub, new_sampler, short_retries, fault):
    node = stub(four_gpus())
    sampler = new_sampler(nvml_deadline=DEADLINE)
    healthy = sample_until(sampler, all_read).gpus[1]

    node.show(four_gpus(gpu1=fault))
    snapshot = sample_until(sampler, lambda snapshot: snapshot.gpus[1].fault and readable(snapshot) == [0, 2, 3])
    bad = snapshot.gpus[1]
    assert faults(snapshot) == [None, fault, None, None]
    assert (bad.uuid, bad.name, bad.pci_bus_id) == (healthy.uuid, healthy.name, healthy.pci_bus_id)
    assert (bad.memory_used, bad.allocations, snapshot.driver_problem) == (None, None, None)
    assert not sampler.health().sources[0].ok
    assert len(nvml_children(os.getpid())) <= 2

    node.show(four_gpus())
    assert faults(sample_until(sampler, all_read)) == [None] * 4
    assert sampler.health().sources[0].ok
    assert sampler.health().nvml_restarts >= 1


def test_a_gpu_recovers_while_another_stays_hung(stub, new_sampler, short_retries):
    node = stub(four_gpus(gpu0="hang", gpu2="crash"))
    sampler = new_sampler(nvml_deadline=DEADLINE)
    sample_until(sampler, lambda snapshot: faults(snapshot) == ["hang", None, "crash", None])
    node.show(four_gpus(gpu0="hang"))
    assert sample_until(sampler, lambda snapshot: readable(snapshot) == [1, 2, 3]).gpus[0].fault == "hang"


def test_one_slow_call_is_not_a_fault(stub, new_sampler, monkeypatch):
    node = stub(four_gpus())
    sampler = new_sampler(nvml_deadline=2)
    sample_until(sampler, all_read)
    node.show(four_gpus(gpu2="hang"))
    close = child.Child.close
    monkeypatch.setattr(child.Child, "close", lambda self: (close(self), node.show(four_gpus())))
    seen = []
    sample_until(sampler, lambda snapshot: seen.extend(faults(snapshot)) or all_read(snapshot))
    assert set(seen) == {None}
    assert sampler.health().nvml_restarts >= 1


def test_a_gpu_keeps_its_place_in_the_list_while_its_hang_is_unconfirmed(stub, new_sampler):
    stub(four_gpus(gpu1="hang"))
    snapshot = sample_until(new_sampler(nvml_deadline=2), lambda snapshot: 3 in readable(snapshot))
    assert [one.index for one in snapshot.gpus] == [0, 1, 2, 3]


def test_a_bad_gpu_is_not_probed_at_every_sample(stub, new_sampler):
    node = stub(four_gpus(gpu3="lost"))
    sampler = new_sampler()
    sampler.sample()
    node.show(four_gpus())
    assert [sampler.sample().gpus[3].fault for _ in range(3)] == ["lost"] * 3


def test_a_gpu_that_was_never_readable_has_a_stand_in_uuid_until_it_is(stub, new_sampler, short_retries):
    node = stub(four_gpus(gpu2="lost"))
    sampler = new_sampler()
    bad = sampler.sample().gpus[2]
    assert (bad.index, bad.uuid, bad.fault) == (2, "unidentified-2", "lost")
    node.show(four_gpus())
    assert [one.uuid for one in sample_until(sampler, all_read).gpus] == [f"GPU-0000000{index}" for index in range(4)]


def test_a_gpu_that_is_broken_at_a_restart_keeps_its_uuid_but_not_over_a_reboot(stub, new_sampler, tmp_path):
    node = stub(four_gpus())
    new_sampler(tmp_path).sample()
    node.show(four_gpus(gpu2="lost"))
    for _ in range(2):
        assert new_sampler(tmp_path).sample().gpus[2].uuid == "GPU-00000002"
    assert not Inventory(tmp_path / "gpus.json", "another boot").has_name(2)


def test_the_kernel_module_names_a_gpu_that_nvml_cannot(stub, new_sampler, tmp_path, monkeypatch):
    for index, uuid in enumerate(["GPU-a", "GPU-b", "GPU-????????-????", "GPU-d"]):
        folder = tmp_path / f"gpus/0000:{0x3A + index:02x}:00.0"
        folder.mkdir(parents=True)
        (folder / "information").write_text(f"Model: \t\t H100\nGPU UUID: \t {uuid}\nDevice Minor: \t {3 - index}\n")
    redirect = f"import pathlib, {kernel_module.__name__} as k; k.PROC_FOLDER = pathlib.Path('{tmp_path}'); main()"
    monkeypatch.setattr(child, "_PROGRAM", child._PROGRAM.replace("main()", redirect))
    stub(four_gpus(gpu1="lost", gpu2="lost"))
    assert [(one.uuid, one.minor, one.pci_bus_id) for one in new_sampler().sample().gpus if one.fault] == [
        ("GPU-b", 2, "00000000:3B:00.0"),
        ("unidentified-2", 1, "00000000:3C:00.0"),
    ]


def test_a_gpu_that_drops_out_of_the_list_is_lost_and_the_others_keep_their_uuids(stub, new_sampler):
    node = stub(four_gpus())
    sampler = new_sampler()
    sampler.sample()
    node.show(frame(gpu(0), gpu(2), gpu(3)))
    listed = [(one.index, one.uuid[-1], one.fault) for one in sampler.sample().gpus]
    assert listed == [(0, "0", None), (1, "2", None), (2, "3", None), (3, "1", "lost")]
    node.show(four_gpus())
    assert faults(sampler.sample()) == [None] * 4


def test_gpus_that_a_cgroup_keeps_from_us_are_left_out_and_not_broken(stub, new_sampler):
    node = stub(four_gpus(gpu0="no_permission", gpu1="no_permission"))
    snapshot = new_sampler().sample()
    assert [(one.index, one.fault) for one in snapshot.gpus] == [(2, None), (3, None)]
    assert snapshot.denied_gpus == (0, 1)
    node.show(frame(gpu(0, stub_fault="no_permission")))
    assert new_sampler().sample().driver_problem.reason == "no_permission"


def test_unkillable_children_do_not_pile_up(stub, new_sampler, short_retries, monkeypatch):
    node = stub(four_gpus(gpu1="hang"))
    sampler = new_sampler(nvml_deadline=DEADLINE)
    is_gone = child.Child.is_gone
    with monkeypatch.context() as patch:  # only a real driver can hold a process in D state
        patch.setattr(child.Child, "is_gone", lambda self, wait=0: self.target != 1 and is_gone(self, wait))
        sample_until(sampler, lambda snapshot: faults(snapshot) == [None, "hang", None, None])
        end = time.monotonic() + 2  # several probes' worth
        sample_until(sampler, lambda snapshot: time.monotonic() > end and readable(snapshot) == [0, 2, 3])
        assert sampler.health().nvml_stuck_children == 1
    node.show(four_gpus())
    sample_until(sampler, all_read)
    assert sampler.health().nvml_stuck_children == 0


@pytest.mark.parametrize(
    ("code", "reason"), [(9, "no_driver"), (18, "version_mismatch"), (4, "no_permission"), (999, "error"), (-1, "hang")]
)
def test_a_driver_that_will_not_start_is_named_and_waited_for(stub, new_sampler, short_retries, code, reason):
    node = stub(four_gpus())
    node.show(four_gpus(), init_error=code)
    sampler = new_sampler(nvml_deadline=DEADLINE if reason == "hang" else 5)
    snapshot = sampler.sample()
    assert (snapshot.driver_problem.reason, snapshot.gpus) == (reason, ())
    node.show(four_gpus())
    sample_until(sampler, all_read)


def test_gpus_are_picked_up_when_they_appear(stub, new_sampler, short_retries):
    node = stub(frame())
    sampler = new_sampler()
    assert sampler.sample().driver_problem.reason == "no_gpus"
    node.show(four_gpus())
    sample_until(sampler, all_read)


def test_a_library_is_picked_up_when_it_is_installed(stub, new_sampler, short_retries):
    node = stub(four_gpus())
    (node.folder / "libnvidia-ml.so.1").unlink()
    if ctypes.util.find_library("nvidia-ml"):
        pytest.skip("this machine has a real NVML")
    sampler = new_sampler()
    assert sampler.sample().driver_problem.reason == "no_library"
    node.install_library("580.178.04")
    sample_until(sampler, all_read)


def test_an_upgrade_is_noticed_while_the_old_child_keeps_reading(
    stub, new_sampler, short_retries, monkeypatch, tmp_path
):
    monkeypatch.setattr(kernel_module, "PROC_FOLDER", tmp_path)
    (tmp_path / "version").write_text("NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  580.178.04  Release\n")
    node = stub(four_gpus())
    sampler = new_sampler()
    sampler.sample()
    node.install_library("590.12.01")
    node.show(four_gpus(), init_error=18)
    snapshot = sample_until(sampler, lambda snapshot: snapshot.driver_problem)
    problem = snapshot.driver_problem
    assert (problem.kernel_module_version, problem.library_version) == ("580.178.04", "590.12.01")
    assert "580.178.04" in problem.message
    assert "590.12.01" in problem.message
    assert readable(snapshot) == [0, 1, 2, 3]
    node.header = {"driver_version": "590.12.01", "cuda_version": "13.1"}
    node.show(four_gpus())
    assert sample_until(sampler, all_read).driver_version == "590.12.01"


def test_a_library_replaced_on_disk_is_loaded_anew(stub, new_sampler, short_retries):
    node = stub(four_gpus())
    sampler = new_sampler()
    sampler.sample()
    node.install_library("580.178.05")
    assert all_read(sample_until(sampler, lambda _: sampler.health().nvml_restarts))


def test_a_child_killed_from_outside_is_replaced_and_no_gpu_is_blamed(stub, new_sampler):
    stub(four_gpus())
    sampler = new_sampler()
    sampler.sample()
    spent = sampler.health().nvml_cpu_seconds
    (pid,) = nvml_children(os.getpid())
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not is_running(pid))
    assert all_read(sampler.sample())
    assert sampler.health().nvml_restarts == 1
    assert sampler.health().nvml_cpu_seconds > spent > 0


def test_the_child_outlives_the_thread_that_started_it(stub, new_sampler):
    stub(four_gpus())
    sampler = new_sampler()
    thread = threading.Thread(target=sampler.sample)
    thread.start()
    thread.join()
    assert all_read(sampler.sample())
    assert sampler.health().nvml_restarts == 0


def test_a_hung_child_dies_with_a_parent_that_is_killed(stub, spawn):
    node = stub(four_gpus())
    program = (
        "from gpuwatch.collect.sampler import *\ns = Sampler(Settings())\nwhile s.sample(): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    parent = spawn([sys.executable, "-c", program], cwd=ROOT, bufsize=0, **pipes)
    parent.stdout.readline()
    (pid,) = nvml_children(parent.pid)
    node.show(four_gpus(gpu0="hang"))
    parent.stdin.write(b"\n")
    time.sleep(0.3)  # lets the child enter the hanging call, though it must die either way
    parent.kill()
    wait_for(lambda: not is_running(pid))


def test_closing_cuts_short_a_sample_on_another_thread(stub, new_sampler):
    stub(four_gpus(gpu0="hang"))
    sampler = new_sampler(nvml_deadline=60)
    with ThreadPoolExecutor() as pool:
        in_flight = pool.submit(sampler.sample)
        (pid,) = wait_for(lambda: nvml_children(os.getpid()))
        sampler.close()
        snapshot = in_flight.result(timeout=30)
    assert (snapshot.gpus, snapshot.driver_problem) == ((), None)
    assert not is_running(pid)
    assert sampler.sample().gpus == ()
    assert nvml_children(os.getpid()) == []


def test_a_one_shot_check_reports_a_hang_at_once(stub):
    stub(four_gpus(gpu1="hang"))
    (snapshot,) = sample_briefly(settings(nvml_deadline=2), 0)
    assert (snapshot.gpus[1].fault, readable(snapshot)) == ("hang", [0, 2, 3])


def test_a_one_shot_check_waits_for_a_driver_that_starts_slowly(stub):
    node = stub(four_gpus())
    node.show(four_gpus(), init_error=-1)
    start = threading.Timer(3.5, node.show, [four_gpus()])  # later than one read may take, and before the deadline
    start.start()
    (snapshot,) = sample_briefly(settings(nvml_deadline=1), 0)
    start.join()
    assert (snapshot.driver_problem, readable(snapshot)) == (None, [0, 1, 2, 3])


def test_a_one_shot_check_gives_up_on_a_driver_that_never_starts(stub):
    stub(four_gpus()).show(four_gpus(), init_error=-1)
    (snapshot,) = sample_briefly(settings(nvml_deadline=0.2), 0)
    assert snapshot.driver_problem.reason == "hang"


def test_a_source_that_raises_costs_only_its_part_and_is_logged_once(stub, new_sampler, monkeypatch, caplog):
    stub(four_gpus())
    monkeypatch.setattr(sampler_module, "read_leases", lambda _: 1 / 0)
    sampler = new_sampler()
    sample_until(sampler, lambda _: caplog.messages)
    assert all_read(sampler.sample())
    assert {source.name for source in sampler.health().sources if not source.ok} == {"leases", "kmsg"}
    assert caplog.messages == ["reading leases failed"]


@pytest.fixture
def hung_probe(stub, new_sampler, short_retries, monkeypatch):
    """GPU 1 is lost, and the start of its probe, like any later one, waits until `disk_answers` is set."""
    node, sampler = stub(four_gpus()), new_sampler(nvml_deadline=DEADLINE)
    sample_until(sampler, all_read)
    start_python, asked, disk_answers, late = child.start_python, threading.Event(), threading.Event(), []

    def start_on_hung_disk(program):
        asked.set()
        assert disk_answers.wait(60)
        late.append(start_python(program))
        return late[-1]

    monkeypatch.setattr(child, "start_python", start_on_hung_disk)
    monkeypatch.setattr(child, "_MAX_SPAWN_SECONDS", 1)
    node.show(four_gpus(gpu1="lost"))
    assert readable(sample_until(sampler, lambda _: asked.is_set())) == [0, 2, 3]
    yield node, sampler, disk_answers, late
    disk_answers.set()


def test_a_lost_gpu_stays_named_while_no_process_can_start(hung_probe):
    node, sampler, disk_answers, _ = hung_probe
    node.show(four_gpus(gpu1="lost", gpu2="hang"))  # which ends the reader, and no other can start
    snapshot = sample_until(sampler, lambda snapshot: snapshot.driver_problem)
    assert "network filesystem" in snapshot.driver_problem.message
    assert faults(snapshot) == [None, "lost", None, None]
    node.show(four_gpus())
    disk_answers.set()
    sample_until(sampler, all_read)


def test_a_child_that_starts_late_does_not_outlive_a_release(hung_probe):
    _, sampler, disk_answers, late = hung_probe
    sampler.release(600)
    disk_answers.set()
    wait_for(lambda: late and late[0].poll() is not None)
    assert not nvml_children(os.getpid())
