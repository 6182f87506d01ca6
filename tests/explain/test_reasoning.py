"""The arithmetic and the ranking, beyond what the labelled incidents pin down."""

import pytest

from benchmarks.score import CASES
from gpuwatch.explain.diagnose import explain_text
from gpuwatch.model.gpu import Allocation, Gpu
from gpuwatch.model.process import Process
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.text import GIB

BARE = "RuntimeError: CUDA error: out of memory\n"


def shortage(requested, live, unused, outside=0.5, others=0, total=80, gpu=0):
    own = live + unused + outside
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {requested:.2f} GiB. GPU {gpu} has a total "
        f"capacity of {total:.2f} GiB of which {total - own - others:.2f} GiB is free. Including non-PyTorch memory, "
        f"this process has {own:.2f} GiB memory in use. Of the allocated memory {live:.2f} GiB is allocated by "
        f"PyTorch, and {unused:.2f} GiB is reserved by PyTorch but unallocated. If reserved but unallocated memory is "
        "large try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation.\n"
    )


def kinds(text, *seen):
    return [finding.kind for finding in explain_text(text, *seen)]


def case(name):
    return next(CASES.glob(f"*/{name}.txt")).read_text()


def card_with(**held):
    allocations = tuple(Allocation(pid=int(pid[1:]), memory_used=gib * GIB) for pid, gib in held.items())
    gpu = Gpu(
        index=5, uuid="GPU-5", memory_total=80 * GIB, memory_used=sum(held.values()) * GIB, allocations=allocations
    )
    return Snapshot(time=0, gpus=(gpu,), processes=(Process(pid=7, user="user2"),))


@pytest.mark.parametrize(
    ("sizes", "kind"),
    [
        ({"requested": 2, "live": 78, "unused": 0.5}, "oom_capacity"),
        ({"requested": 0.2, "live": 78, "unused": 1.4}, "oom_capacity"),
        ({"requested": 4, "live": 55, "unused": 23}, "oom_fragmentation"),
        ({"requested": 30, "live": 55, "unused": 23}, "oom_capacity"),
        ({"requested": 4, "live": 20, "unused": 1, "others": 57}, "oom_neighbour"),
        ({"requested": 70, "live": 20, "unused": 1, "others": 57}, "oom_capacity"),
        ({"requested": 4, "live": 17, "unused": 1, "outside": 60.5}, "oom_preallocation"),
        ({"requested": 4, "live": 20, "unused": 40, "others": 18}, "oom_fragmentation"),
    ],
)
def test_the_sizes_decide_and_not_the_advice_that_comes_with_them(sizes, kind):
    assert kinds(shortage(**sizes)) == [kind]


def test_the_arithmetic_is_shown():
    [finding] = explain_text(shortage(requested=4, live=20, unused=3, others=55))
    assert finding.evidence[-1] == (
        "80 GiB on the card = 20 GiB of live tensors + 3 GiB reserved but unused + 512 MiB outside the allocator "
        "+ 55 GiB in other processes + 1536 MiB free."
    )


def test_a_finding_names_the_gpu_as_nvidia_smi_does():
    [finding] = explain_text("$ CUDA_VISIBLE_DEVICES=4,6 python train.py\n" + shortage(2, 78, 0.5, gpu=1))
    assert finding.gpus == (6,)


def test_a_setting_that_is_on_already_is_not_advised():
    text = "$ export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True\n" + shortage(4, 55, 23)
    assert "on already" in explain_text(text)[0].fix


def test_a_bare_error_gives_candidates_and_what_to_paste():
    findings = explain_text(
        "RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"
    )
    assert {finding.kind for finding in findings} >= {"oom_capacity", "library_mismatch", "kernel_fault"}
    assert {finding.confidence for finding in findings} == {"low"}
    assert "paste this again with the output of `nvidia-smi`" in findings[0].fix


@pytest.mark.parametrize(
    ("name", "causes"),
    [
        ("thread-two-causes", ["library_mismatch", "oom_capacity"]),
        ("thread-wrong-guesses", ["driver_mismatch"]),
        ("oom-then-timeout", ["oom_capacity"]),
        ("timeout-then-sigkill", ["collective_timeout"]),
        ("launch-failure-and-79", ["hardware_fault"]),
        ("assert-then-cublas", ["kernel_fault"]),
        ("oom-with-orphan", ["orphan_memory", "oom_neighbour"]),
        ("log-leak", ["memory_leak"]),
        ("014", ["driver_mismatch"]),
        ("041", ["hardware_fault"]),
    ],
)
def test_each_real_cause_is_given_and_no_consequence(name, causes):
    assert kinds(case(name)) == causes


@pytest.mark.parametrize(
    ("earlier", "later", "kind"),
    [
        ("[  100.512]", "[  130.512]", "hardware_fault"),
        ("[  100.512]", "[90000.512]", "kernel_fault"),
        ("2026-01-05T10:00:00+00:00 node01 kernel:", "2026-01-05T10:00:30+00:00 node01 kernel:", "hardware_fault"),
        ("2026-01-05T10:00:00+00:00 node01 kernel:", "2026-01-09T10:00:00+00:00 node01 kernel:", "kernel_fault"),
        ("Jan  5 10:00:00 node01 kernel: [90000.512]", "Jan  9 10:00:00 node01 kernel: [100.512]", "kernel_fault"),
    ],
    ids=["uptime, close", "uptime, apart", "ISO, close", "ISO, apart", "across a reboot"],
)
def test_an_xid_from_long_before_the_last_is_another_story(earlier, later, kind):
    text = f"{earlier} NVRM: Xid (PCI:0000:41:00): 48, pid=100\n{later} NVRM: Xid (PCI:0000:07:00): 31, pid=200\n"
    assert kinds(text) == [kind]


@pytest.mark.parametrize(("pid", "causes"), [(411, ["idle_holder"]), (90411, [])])
def test_a_ps_row_speaks_only_for_its_own_pid(pid, causes):
    table = "[0] Tesla T4 | 30'C, 0 % | 9000 / 15360 MB | user1:python/411(8990M)\n"
    assert kinds(f"{table}user1 {pid} 0.0 4.1 9000 800 pts/1 Tl 09:00 0:10 python\n") == causes


def test_registers_are_multiplied_out():
    [finding] = explain_text(case("032"))
    assert "32768" in finding.summary
    assert "35 registers, rounded up to 40, times 1024 threads = 40960." in finding.evidence
    assert "at most 800 threads" in finding.fix


def test_the_ranks_that_did_not_time_out_are_named():
    assert any("ranks 0, 4 and 5" in line for line in explain_text(case("020"))[0].evidence)


def test_an_old_display_card_is_not_blamed():
    text = "CUDA used to build PyTorch: 12.1\nGPU 0: NVIDIA GeForce GT 710\nGPU 1: NVIDIA GeForce RTX 4090\n"
    assert kinds(text) == []
    assert kinds(text.partition("GPU 1")[0]) == ["arch_unsupported"]


def test_what_run_saw_names_the_neighbour():
    for error in (BARE, shortage(4, 2, 0, others=75)):
        [finding] = explain_text(error, card_with(p7=75, p9=2), [9])
        assert (finding.kind, finding.confidence) == ("oom_neighbour", "high")
        assert (finding.gpus, finding.gpu_uuids, finding.pids, finding.users) == ((5,), ("GPU-5",), (7,), ("user2",))


def test_what_run_saw_clears_the_neighbours():
    assert kinds(BARE, card_with(p7=1, p9=78), [9]) == ["oom_capacity"]


def test_a_failure_that_is_not_about_gpus_is_the_programs_however_full_the_card():
    assert kinds("KeyError: 'labels'", card_with(p7=75, p9=2), [9]) == ["program_error"]


@pytest.mark.parametrize(("requested", "words"), [(1.5, "may therefore be enough"), (2.5, "cannot help")])
def test_allocator_settings_are_ruled_out_only_if_free_and_unused_memory_are_too_little(requested, words):
    [finding] = explain_text(shortage(requested, live=77.5, unused=1.2))
    assert words in finding.evidence[-1]
