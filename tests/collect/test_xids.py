"""Xids from NVML and from the kernel log. A plain file stands in for /dev/kmsg."""

import pytest

from gpuwatch.collect.kmsg import parse_message
from gpuwatch.model.gpu import XidDetail
from tests.collect.support import frame, gpu

FAULT = "NVRM: Xid (PCI:0000:3b:00): 31, pid=4242, name=python, Ch 00000008, MMU Fault"


@pytest.fixture
def kernel(tmp_path):
    def write(text, seconds=100, priority=4):
        with write.path.open("a") as file:
            file.write(f"{priority},77,{round(seconds * 1e6)},-;{text}\n SUBSYSTEM=pci\n")

    write.path = tmp_path / "kmsg"
    write.path.touch()
    return write


@pytest.fixture
def rig(stub, new_sampler, kernel):
    """Shows GPU 1 with some fields, and returns it as the next sample has it."""
    kernel("NVRM: Xid (PCI:0000:3b:00): 48, from before the agent started", seconds=1)
    node = stub(frame(gpu(0), gpu(1)))
    sampler = new_sampler(kernel_log=str(kernel.path))
    assert [one.xids for one in sampler.sample().gpus] == [(), ()]

    def step(**fields):
        node.show(frame(gpu(0), gpu(1, **fields)))
        other, read = sampler.sample().gpus
        assert other.xids == ()
        return read

    return step


@pytest.mark.parametrize(
    ("text", "detail"),
    [
        ("Xid (0000:3b:00): 8, Channel 00000001", XidDetail(code=8, message="Channel 00000001")),
        ("Xid (PCI:0000:3B:00): 43, pid=12, Ch 8", XidDetail(code=43, pid=12, message="Ch 8")),
        (
            "Xid (PCI:0000:3b:00): 13, pid=7, name=a b, Bad",
            XidDetail(code=13, pid=7, process_name="a b", message="Bad"),
        ),
        ("Xid (PCI:0000:3b:00): 79, pid='<unknown>', name=<unknown>, Gone", XidDetail(code=79, message="Gone")),
        ("Xid (PCI:0000:3b:00 GPU-I:05 GPU-CI:00): 94, pid=0, Held", XidDetail(code=94, message="Held")),
        ("GPU 0000:3b:00.0: GPU has fallen off the bus.", XidDetail(code=79, message="GPU has fallen off the bus.")),
        (
            r"The NVIDIA GPU 0000:3b:00.0\x0aNVRM: (PCI ID: 10de:2901) in this system has\x0aNVRM: fallen off the bus",
            XidDetail(code=79, message="GPU has fallen off the bus."),
        ),
    ],
)
def test_each_shape_of_kernel_message(text, detail):
    assert parse_message(f"NVRM: {text}") == ((0, 0x3B, 0), detail)


def test_an_event_that_both_sources_report_counts_once(rig, kernel):
    kernel(FAULT)
    read = rig(xids=[31])
    assert read.xids == (31,)
    assert read.xid_details == (XidDetail(code=31, pid=4242, process_name="python", message="Ch 00000008, MMU Fault"),)
    assert rig().xids == ()


def test_it_counts_once_whichever_source_is_a_sample_late(rig, kernel):
    assert rig(xids=[31]).xids == (31,)
    kernel(FAULT)
    late = rig()
    assert (late.xids, late.xid_details[0].pid) == ((), 4242)
    kernel(FAULT, seconds=200)
    assert rig().xids == (31,)
    assert rig(xids=[31]).xids == ()


def test_separate_events_count_separately(rig, kernel):
    assert rig(xids=[31, 31, 43]).xids == (31, 31, 43)
    assert rig(xids=[31]).xids == (31,)
    assert [rig().xids for _ in range(3)] == [()] * 3
    kernel(FAULT)
    assert rig().xids == (31,)


def test_the_lines_of_one_event_are_joined_and_name_the_process(rig, kernel):
    kernel("NVRM: Xid (PCI:0000:3b:00): 13, pid='<unknown>', name=<unknown>, Graphics SM Warp Exception")
    kernel("NVRM: Xid (PCI:0000:3b:00): 13, pid=99, name=train, Graphics Exception", seconds=100.001)
    read = rig(xids=[13])
    assert (read.xids, [detail.pid for detail in read.xid_details]) == ((13,), [99])


def test_a_lost_gpu_carries_the_xid_that_explains_it(rig, kernel):
    kernel("NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.")
    kernel("NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.")
    read = rig(xids=[79], stub_fault="lost")
    assert (read.fault, read.xids) == ("lost", (79,))


def test_lines_from_user_space_or_about_other_devices_are_ignored(rig, kernel):
    kernel(FAULT, priority=12)
    kernel(f"audit: comm={FAULT}")
    kernel(FAULT.replace("3b", "c1"))
    assert rig().xids == ()


def test_an_xid_brings_the_health_counters_up_to_date(rig):
    assert rig(ecc_uncorrected=1).ecc_uncorrected is None
    assert rig(ecc_uncorrected=1, xids=[48]).ecc_uncorrected == 1
