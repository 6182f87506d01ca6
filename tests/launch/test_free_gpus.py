"""`status`, the API, /metrics and `run` agree on which GPUs are free."""

import json

import pytest
from msgspec.structs import replace

from gpuwatch.model.availability import NotFree, why_not_free
from gpuwatch.model.finding import node_finding
from gpuwatch.model.gpu import HARDWARE_THERMAL, POWER_BRAKE, POWER_CAP, SOFTWARE_THERMAL, Gpu
from gpuwatch.model.report import NodeReport
from gpuwatch.model.snapshot import DriverProblem
from gpuwatch.text import GIB, MIB
from tests.launch.rig import HEADER, card, uuid
from tests.nvml_stub.node import StubNode
from tests.support.daemons import Daemon
from tests.support.system import run_gpuwatch, wait_for

XORG, BROWSER, TRAINER = 11, 12, 13
PROCESSES = [
    {"pid": pid, "ppid": 1, "command": [program]}
    for pid, program in [(XORG, "/usr/lib/xorg/Xorg"), (BROWSER, "firefox"), (TRAINER, "train")]
]


def window(pid, size):
    return {"pid": pid, "kind": "graphics", "memory_used": size}


# Each card's readings, and the state that it must be given. The first is leased during the test.
CARDS = [
    ({}, "reserved"),
    ({}, "free"),
    ({"allocations": [window(XORG, 300 * MIB), window(BROWSER, 200 * MIB)]}, "free"),
    ({"allocations": [window(XORG, 4 * MIB)]}, "free"),
    ({"clock_event_reasons": POWER_CAP | SOFTWARE_THERMAL}, "free"),
    ({"allocations": [window(XORG, 300 * MIB), window(BROWSER, 6 * GIB)]}, "in_use"),
    ({"allocations": [window(XORG, 4 * MIB), window(TRAINER, 90 * MIB)]}, "in_use"),
    ({"allocations": [{"pid": TRAINER, "memory_used": 500 * MIB}]}, "in_use"),
    ({"memory_used": 30 * GIB, "memory_free": 50 * GIB}, "in_use"),
    ({"compute_mode": "prohibited"}, "in_use"),
    ({"clock_event_reasons": HARDWARE_THERMAL}, "faulty"),
    ({"clock_event_reasons": POWER_BRAKE}, "faulty"),
    ({"ecc_uncorrected": 3}, "faulty"),
]


def test_everything_that_says_which_gpus_are_free_gives_the_same_answer(rig, tmp_path):
    states = [state for _, state in CARDS]
    free = [index for index, state in enumerate(states) if state == "free"]
    frame = {"gpus": [card(index, **readings) for index, (readings, _) in enumerate(CARDS)], "processes": PROCESSES}
    node = rig.enter_context(StubNode(HEADER, [frame]))
    rig.env = node.env | {name: rig.env[name] for name in ("GPUWATCH_LEASES_DIR", "GPUWATCH_LISTEN")}
    rig.hold(env={"CUDA_VISIBLE_DEVICES": uuid(0)})

    local = json.loads(run_gpuwatch("status", "--json", env=rig.env).stdout)
    assert (local["source"], [gpu["state"] for gpu in local["nodes"][0]["gpus"]]) == ("local", states)
    assert [gpu["index"] for gpu in local["free"][0]["gpus"]] == free

    with Daemon("agent", tmp_path, "--interval", "0.2", env=rig.env) as agent:
        wait_for(lambda: agent.alerts("hardware_fault"))
        gpus = agent.json("/api/v1/overview")["nodes"][0]["gpus"]
        assert [gpu["state"] for gpu in gpus] == states
        assert [gpu["index"] for gpu in agent.json("/api/v1/free-gpus")["nodes"][0]["gpus"]] == free
        assert [n for n in range(len(CARDS)) if agent.metric("gpuwatch_gpu_free", gpu=str(n)) == [1]] == free
        assert gpus[10]["not_free_reason"] == "held down by heat or power"
        assert "faulty (held down by heat or power)" in run_gpuwatch("status", "--url", agent.url).stdout

        refused = rig.run("--gpus", len(free) + 1, "true")
        assert refused.returncode == 75
        assert "GPUs 10 and 11: held down by heat or power" in refused.stderr
        assert rig.hold("--gpus", len(free))[2] == [str(index) for index in free]


def test_a_gpu_that_policy_keeps_for_others_is_shown_with_whom_it_is_for(rig, tmp_path):
    node = rig.enter_context(StubNode(HEADER, [{"gpus": [card(0), card(1)]}]))
    config = 'policy.reserved = [{gpus = [1], users = ["user2"], groups = ["vision"]}]'
    with Daemon("agent", tmp_path, "--node", "node", env=node.env, config=config) as agent:
        (free,) = wait_for(lambda: agent.json("/api/v1/free-gpus")["nodes"])
        assert [gpu["only_for"] for gpu in free["gpus"]] == [None, "user2 and group vision"]
        shown = run_gpuwatch("status", "--url", agent.url).stdout
    assert "node GPU 0,1 (1 only for user2 and group vision)" in shown
    assert "free, only for user2 and group vision" in shown


EMPTY = Gpu(index=0, uuid=uuid(0), allocations=())
REPORT = NodeReport(node="node", time=0, elapsed=0, version="", gpus=(EMPTY,))


@pytest.mark.parametrize(
    ("kind", "severity", "is_free"),
    [
        ("throttled", "critical", False),
        ("throttled", "warning", True),
        ("hardware_fault", "warning", False),
        ("hardware_fault", "info", True),
        ("kernel_fault", "critical", True),
    ],
)
def test_an_alert_can_keep_jobs_off_a_card_whose_readings_are_normal_just_now(kind, severity, is_free):
    finding = replace(node_finding(kind, severity, "GPU 0's clocks are low.", [], ""), gpu_uuids=(uuid(0),))
    assert why_not_free(REPORT, [finding], EMPTY) == (None if is_free else NotFree("faulty", "its clocks are low"))


def test_no_card_is_free_while_the_driver_cannot_start_programs():
    report = replace(REPORT, driver_problem=DriverProblem(reason="version_mismatch", message=""))
    assert why_not_free(report, [], EMPTY).state == "faulty"
