"""Letting go of the GPUs: by itself for one that needs a reset, and on `gpuwatch release`."""

import pytest
from msgspec.structs import replace

from gpuwatch.collect.nvml import child, problems
from gpuwatch.collect.nvml.release import ReleaseTimer
from gpuwatch.collect.recordings import read_recording
from gpuwatch.collect.sampler import Sampler
from gpuwatch.config.settings import Settings
from gpuwatch.model.gpu import RESET_GPU
from gpuwatch.pipeline.node import Pipeline
from tests.collect.support import HEADER, four_gpus, frame, gpu, held, nvml_children, readable, sample_until, settings
from tests.nvml_stub.node import StubNode
from tests.support.daemons import HURRIED, Daemon
from tests.support.disks import fill_disk
from tests.support.system import RECORDINGS, run_gpuwatch, wait_for


@pytest.mark.parametrize(
    ("second", "opened", "stays"),
    [
        (gpu(1, stub_fault="reset_required"), [0, 1], False),
        (gpu(1, stub_fault="reset_required"), [0], True),
        (gpu(1, recovery_action=RESET_GPU), [0, 1], False),
        (gpu(1, held(4_000_000), recovery_action=RESET_GPU), [0, 1], True),
    ],
)
def test_a_reader_that_has_a_gpu_open_does_not_outlast_the_sample_while_it_awaits_a_reset(
    tmp_path, monkeypatch, second, opened, stays
):
    # The stand-in has no device files, so the child opens some in its place.
    files = [str(tmp_path / f"nvidia{minor}") for minor in opened]
    monkeypatch.setattr(child, "_PROGRAM", f"kept = [open(name, 'w') for name in {files}]; {child._PROGRAM}")
    with StubNode(HEADER, [frame(gpu(0), gpu(1))]) as node, Sampler(settings()) as sampler:
        for name in ("LD_LIBRARY_PATH", "NVML_STUB_STATE"):
            monkeypatch.setenv(name, node.env[name])
        sample_until(sampler, readable)
        node.show(frame(gpu(0), second | {"xids": [154]}))
        assert all(0 in readable(sampler.sample()) for _ in range(3))
        assert (sampler._nvml._reader is not None, sampler.health().nvml_restarts) == (stays, 0)


def test_a_release_neither_fires_nor_resolves_anything():
    snapshots = list(read_recording(RECORDINGS / "placement/darknet.jsonl.gz")[1])
    snapshots = [each for each in snapshots if each.time <= snapshots[0].time + 60]
    pipeline = Pipeline("n", Settings())
    before = [pipeline.step(snapshot) for snapshot in snapshots][-1].firing
    last = snapshots[-1]
    for seconds in range(2, 3600, 2):
        step = pipeline.step(
            replace(last, time=last.time + seconds, gpus=(), processes=(), driver_problem=problems.released(1))
        )
        assert (step.changes, step.postmortems, step.report.elapsed) == ([], [], 0)
    step = pipeline.step(replace(last, time=last.time + 3600))
    assert before and [alert.id for alert in step.firing] == [alert.id for alert in before] and not step.report.elapsed


def test_a_release_outlives_a_restart_but_not_a_reboot(tmp_path):
    ReleaseTimer(tmp_path / "saved", "a").set(600)
    assert [ReleaseTimer(tmp_path / "saved", boot).seconds_left > 0 for boot in "ab"] == [True, False]


def test_the_command_closes_the_gpus_while_the_node_stays_up_on_its_hub(tmp_path):
    with StubNode(HEADER, [four_gpus()]) as node, Daemon("hub", tmp_path / "hub") as hub:
        env = node.env | HURRIED | {"GPUWATCH_INGEST_TOKEN": hub.ingest_token}
        with Daemon("agent", tmp_path / "agent", "--hub", hub.url, "--node", "n", env=env) as agent:
            agent.wait_ready()
            assert agent.request("POST", "/api/v1/release", json={}).status == 401
            assert agent.request("POST", "/api/v1/release", agent.token, json={"seconds": 1e9}).status == 400
            done = run_gpuwatch("release", "--data-dir", agent.data_dir)
            assert done.returncode == 0 and nvml_children(agent.process.pid) == [], done.stderr

            def on_hub():
                return next(iter(hub.json("/api/v1/nodes")["nodes"]), {})

            wait_for(lambda: "released the GPUs" in (on_hub().get("problem") or ""))
            assert on_hub()["up"] and [one["state"] for one in on_hub()["gpus"]] == ["unknown"] * 4
            assert agent.request("GET", "/readyz").status == 200 and nvml_children(agent.process.pid) == []
            assert run_gpuwatch("release", "--end", "--data-dir", agent.data_dir).returncode == 0
            wait_for(lambda: on_hub()["problem"] is None)
            assert hub.alerts() == agent.alerts() == [] and agent.log.count("are not watched") == 1


def test_a_release_that_is_ended_on_a_full_disk_stays_ended(small_disk):
    timer = ReleaseTimer(small_disk / "saved", "a")
    timer.set(600)
    fill_disk(small_disk)
    timer.set(0)
    assert ReleaseTimer(small_disk / "saved", "a").seconds_left == 0
