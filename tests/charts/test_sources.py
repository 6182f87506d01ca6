"""Two real agents act out one story. The hub must then tell it alike from SQLite, Prometheus and VictoriaMetrics."""

import time
from contextlib import ExitStack

import pytest

from gpuwatch.text import GIB
from tests.nvml_stub.node import StubNode
from tests.support.daemons import Daemon
from tests.support.promql_servers import has_results, promql_server
from tests.support.system import need_root, wait_for

ODD_NODE = 'rack "1"} or \\d.*|é'
HEADER = {"driver_version": "580.178.04", "cuda_version": "13.0"}
AGENT_CONFIG = '[agent]\npush_interval = "1s"\n[collect]\nhost_interval = "1s"\n[slurm]\nscontrol = "/nonexistent"'
TOKEN = {"GPUWATCH_INGEST_TOKEN": "ingest-token-of-this-test"}
PROCESSES = [
    process
    for pid, script, job_id in [(1, "train.py", "77"), (2, "eval.py", "770")]
    for process in (
        {"pid": pid + 10, "command": [f"slurmstepd: [{job_id}.0]"]},
        {"pid": pid, "ppid": pid + 10, "command": ["python", script]},
    )
]
STEP = 10


def frame(node, gib_by_pid, **readings):
    def card(index, held):
        used = sum(held.values()) * GIB
        return {
            "uuid": f"GPU-0000000{node}-0000-0000-0000-00000000000{index}",
            "pci_bus_id": f"00000000:1{index}:00.0",
            "minor": index,
            "name": "NVIDIA A100-SXM4-80GB",
            "compute_capability": "8.0",
            "memory_total": 80 * GIB,
            "memory_used": used,
            "memory_free": 80 * GIB - used,
            "utilization": 50 if held else 0,
            "power_watts": 250,
            "power_limit_watts": 400,
            "temperature_celsius": 60,
            "sm_clock_mhz": 1410,
            "clock_event_reasons": 0,
            "allocations": [{"pid": pid, "memory_used": gib * GIB, "sm_utilization": 50} for pid, gib in held.items()],
        }

    return {"gpus": [card(0, gib_by_pid) | readings, card(1, {})], "processes": PROCESSES}


def act_out_the_story(stack, folder):
    """Job 77 runs on two nodes. On one, job 770 comes and goes with a burst of heat. The other node then stops."""
    need_root()  # only a step daemon of root's shows a job
    hub = stack.enter_context(Daemon("hub", folder / "hub", env=TOKEN))
    servers = {
        program: stack.enter_context(promql_server(program, folder / program, hub.url))
        for program in ("prometheus", "victoria-metrics")
    }
    stubs, agents = [], []
    for number, name in enumerate([ODD_NODE, "node2"]):
        stubs.append(stack.enter_context(StubNode(HEADER, [frame(number, {1: 10})])))
        arguments = "--node", name, "--interval", "0.5", "--hub", hub.url
        agent = Daemon("agent", folder / f"agent{number}", *arguments, env=stubs[-1].env | TOKEN, config=AGENT_CONFIG)
        agents.append(stack.enter_context(agent))

    def scraped(query):
        wait_for(lambda: all(has_results(url, query) for url in servers.values()), 120, query)

    scraped("count(count_over_time(gpuwatch_process_gpu_memory_bytes[1m]) > 2) == 2")
    wait_for(lambda: len(hub.json("/api/v1/usage", by="node")["rows"]) == 2)
    agents[1].stop()
    # A whole step without the node, and without the last sample that may stand in for one.
    end = (time.time() + 2) // STEP * STEP + 2 * STEP
    stubs[0].show(frame(0, {1: 10, 2: 30}, temperature_celsius=95, clock_event_reasons=0x40))
    scraped("gpuwatch_gpu_temperature_celsius == 95")
    stubs[0].show(frame(0, {1: 10}))
    end = max(end, (time.time() + 2) // STEP * STEP + 2 * STEP)
    scraped(f"timestamp(gpuwatch_gpu_temperature_celsius) > {end}")
    wait_for(lambda: hub.json("/api/v1/usage/job", id="77")["last_seen"] > end)
    agents[0].stop()
    return hub, servers, end, stubs[0].pids


def known(column):
    return [value for value in column if value is not None]


def check_the_gpu(chart, pids):
    card = chart["gpu"]
    memory, heat = card["readings"]["memory_used"], card["readings"]["temperature_celsius"]
    assert (card["index"], card["memory_total"], card["power_limit_watts"]) == (0, 80 * GIB, 400)
    assert (min(known(memory["min"])), max(known(memory["max"])), memory["mean"][-1]) == (10 * GIB, 40 * GIB, 10 * GIB)
    assert (max(known(heat["max"])), heat["max"][-1], heat["max"][0]) == (95, 60, None)
    constants = {"utilization": 50, "power_watts": 250, "sm_clock_mhz": 1410}
    assert {name: card["readings"][name]["mean"][-1] for name in constants} == constants
    assert "sm_activity" not in card["readings"]
    assert set(card["clock_event_reasons"]) == {None, 0, 0x40}
    assert len(memory["mean"]) == len(chart["times"])

    evaluate, train = sorted(chart["processes"], key=lambda process: process["name"])
    assert (train["pid"], train["name"], train["job"]["id"]) == (pids[1], "train.py", "77")
    assert (evaluate["job"]["id"], max(known(evaluate["peak_memory"]))) == ("770", 30 * GIB)
    assert (train["memory"][-1], evaluate["memory"][-1]) == (10 * GIB, None)
    for total, *parts in zip(memory["mean"], train["memory"], evaluate["memory"], strict=True):
        assert sum(known(parts)) == pytest.approx(total or 0, rel=0.01)
    return train["user"]


def check_the_charts(hub, source, end, pids):
    def chart(of, **query):
        answer = hub.json(f"/api/v1/history/{of}", **{"since": end - 600, "until": end} | query)
        assert (answer["source"], answer["unavailable"]) == (source, None)
        return answer

    by_index = chart("gpu", node=ODD_NODE, gpu="0")
    assert (by_index["step"], by_index["times"][-1]) == (STEP, end - STEP)
    user = check_the_gpu(by_index, pids)
    assert chart("gpu", node=ODD_NODE, gpu=by_index["gpu"]["uuid"]) == by_index

    month = chart("gpu", node=ODD_NODE, gpu="0", since=end - 30 * 86400)["gpu"]["readings"]
    assert max(known(month["temperature_celsius"]["max"])) == 95

    busy, empty = (card["readings"]["memory_used"]["max"] for card in chart("node", node="node2")["gpus"])
    assert (set(busy), set(empty), busy[-1]) == ({None, 10 * GIB}, {None, 0}, None)

    job = chart("job", id="77")
    assert [(share["node"], share["gpu"]) for share in job["gpus"]] == [("node2", 0), (ODD_NODE, 0)]
    # The job's part on the stopped node is unknown, so there is no total from then on.
    assert (max(known(job["memory"])), job["memory"][-1], job["gpu_count"][-1]) == (20 * GIB, None, None)
    assert (job["gpus"][1]["memory"][-1], job["gaps"][-1]["node"], job["gaps"][-1]["until"]) == (10 * GIB, "node2", end)
    # Job 770 really ended, on a node that went on reporting.
    assert all(gap["until"] < end for gap in chart("job", id="770")["gaps"])
    # The heat was on a GPU that job 77 shared, so its chart has the same throttling as that GPU's.
    on_card = chart("gpu", node=ODD_NODE, gpu=0)["gpu"]["clock_event_reasons"]
    assert max(known(job["gpus"][1]["clock_event_reasons"])) == max(known(on_card)) > 0
    ram = job["host"]["mean"]["ram_used"]
    assert job["host"]["overall_max"]["cpus_used"] < 0.1 and "ram_limit" not in job["host"]["mean"]
    assert len(ram) == len(job["times"]) and ram[0] is ram[-1] is None and 0 <= known(ram)[-1] < GIB
    assert max(known(chart("user", name=user)["gpus"][1]["peak_memory"])) == 40 * GIB
    # Job 770 lived for a second or two of a step, which may be hours long.
    for seconds in (600, 30 * 86400):
        brief = chart("job", id="770", since=end - seconds)
        assert max(known(brief["peak_memory"])) == 30 * GIB
        assert max(known(brief["utilization"])) == pytest.approx(50, abs=2)

    for nobody in (".*", 'x"} or {a!="', "\\", "node2\n"):
        assert chart("node", node=nobody)["gpus"] == chart("user", name=nobody)["gpus"] == []
        assert chart("gpu", node="node2", gpu=nobody)["gpu"] is None


def test_every_source_tells_the_same_story(tmp_path, subtests):
    with ExitStack() as stack:
        hub, servers, end, pids = act_out_the_story(stack, tmp_path)
        with subtests.test("sqlite"):
            check_the_charts(hub, "sqlite", end, pids)
        for program, url in servers.items():
            hub.stop()
            hub.arguments = ["--prometheus", url]
            hub.start()
            with subtests.test(program):
                check_the_charts(hub, "prometheus", end, pids)
