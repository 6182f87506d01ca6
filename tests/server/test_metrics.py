import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec import structs
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from gpuwatch.collect.recordings import read_recording
from gpuwatch.config.metrics import MetricsSettings
from gpuwatch.config.settings import Settings
from gpuwatch.server.metrics.exposition import Exposition
from gpuwatch.server.metrics.family import family
from gpuwatch.text import MIB
from tests.support.app import local_app
from tests.support.system import RECORDINGS, need_program

GOLDEN = Path(__file__).with_name("metrics.golden.txt")
# They differ from run to run, or from release to release.
UNPINNED = ("process_", "gpuwatch_history_size_bytes", "gpuwatch_build_info")


def scrape(tmp_path, case="darknet", edit=lambda snapshot: snapshot, samples=30, **settings):
    snapshots = list(read_recording(RECORDINGS / f"placement/{case}.jsonl.gz")[1])[:samples]
    with local_app(tmp_path, Settings(metrics=MetricsSettings(**settings))) as local:
        local.feed(map(edit, snapshots))
        response = local.client.get("/metrics")
    assert response.content_type == "text/plain; version=0.0.4; charset=utf-8"
    return response.text


def series(text, name):
    return [s for family in text_string_to_metric_families(text) for s in family.samples if s.name == name]


def test_the_page_matches_the_golden_file(tmp_path):
    """After a deliberate change: UPDATE_GOLDEN=1 pytest tests/server/test_metrics.py, and review the diff."""
    lines = [line for line in scrape(tmp_path).splitlines() if not line.startswith(UNPINNED)]
    if os.environ.get("UPDATE_GOLDEN"):
        GOLDEN.write_text("\n".join(lines) + "\n")
    assert lines == GOLDEN.read_text().splitlines()


def test_an_unsupported_reading_and_a_dead_process_export_no_series(tmp_path):
    text = scrape(tmp_path, samples=110)
    assert "gpuwatch_gpu_sm_activity_ratio" not in text
    held = series(text, "gpuwatch_process_gpu_memory_bytes")
    assert {sample.labels["gpu"] for sample in held if sample.labels["pid"] == "420222"} == {"6", "7"}


def test_summing_by_job_leaves_no_pid_in_any_label(tmp_path):
    held = series(scrape(tmp_path, "loader-contexts", processes="job"), "gpuwatch_process_gpu_memory_bytes")
    assert [sample.value for sample in held] == [(20156 + 8 * 410) * MIB]
    assert "pid" not in held[0].labels
    assert not any("5422" in value for value in held[0].labels.values())


def test_beyond_the_limit_the_smallest_processes_are_left_out_and_counted(tmp_path):
    text = scrape(tmp_path, max_process_series=8)
    assert min(sample.value for sample in series(text, "gpuwatch_process_gpu_memory_bytes")) > 410 * MIB
    assert [sample.value for sample in series(text, "gpuwatch_process_series_dropped")] == [1]


def test_a_hostile_name_stays_inside_its_label(tmp_path):
    def rename(snapshot):
        hostile = {"command": ('x"} 1\nforged 1\x1b\\',), "user": 'u"\n'}
        return structs.replace(snapshot, processes=tuple(structs.replace(p, **hostile) for p in snapshot.processes))

    text = scrape(tmp_path, edit=rename)
    assert not series(text, "forged")
    assert len(series(text, "gpuwatch_process_gpu_memory_bytes")) == 9
    done = subprocess.run([need_program("promtool"), "check", "metrics"], input=text, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("hostname", ["Hostname", "hostname"])
def test_dcgm_names_come_with_its_units_and_labels(tmp_path, hostname):
    assert "DCGM" not in scrape(tmp_path / "off", samples=1)
    text = scrape(tmp_path, "slurm-constrained", dcgm=True, dcgm_hostname_label=hostname)
    used = series(text, "DCGM_FI_DEV_FB_USED")[2]
    assert used.value == series(text, "gpuwatch_gpu_memory_used_bytes")[2].value // MIB
    assert used.labels.keys() >= {"gpu", "UUID", "pci_bus_id", "device", "modelName", "DCGM_FI_DRIVER_VERSION"}
    assert (used.labels[hostname], used.labels["device"], used.labels["hpc_job"]) == ("node-01", "nvidia2", "382110")
    assert series(text, "DCGM_FI_DEV_SM_CLOCK")[2].value * 1e6 == series(text, "gpuwatch_gpu_sm_clock_hertz")[2].value


def test_the_body_is_rendered_once_for_each_sample_and_only_while_it_is_being_scraped(monkeypatch):
    exposition, renders, clock = Exposition(), [], SimpleNamespace(now=0)
    monkeypatch.setattr("gpuwatch.server.metrics.exposition.time", SimpleNamespace(monotonic=lambda: clock.now))
    exposition.sources.append(lambda: renders.append(clock.now) or [family("count", "Renders.", [({}, len(renders))])])
    exposition.refresh()
    assert renders == []

    clock.now = 1
    assert exposition.scrape() == exposition.scrape()
    for clock.now in (2, 120, 122, 124):
        exposition.refresh()
    assert renders == [1, 2, 120]
    assert b"count 4.0" in exposition.scrape()

    exposition.refresh()
    assert len(renders) == 5 and b"count 5.0" in exposition.scrape()
    clock.now += 11  # samples have stopped
    assert b"count 6.0" in exposition.scrape()
    exposition.invalidate()
    assert len(renders) == 6 and b"count 7.0" in exposition.scrape()


def test_the_body_is_what_prometheus_client_would_write(tmp_path):
    awkward = ["", 'a"b', "back\\slash\\n", "two\nlines", "é☃", "{x=1},"]
    values = [0, True, -1.5, 1e-9, 1234567, 85e9, 1e22, float("inf"), float("nan")]
    samples = [({"z": text, "a": str(value)}, value) for text in awkward for value in values]
    families = [family("odd", 'Help with "\\" and\na break.', samples), family("plain_total", "No labels.", [({}, 3)])]
    with local_app(tmp_path, Settings(metrics=MetricsSettings(dcgm=True))) as local:
        local.play(RECORDINGS / "placement/darknet.jsonl.gz", seconds=60)
        families += [each for source in local.state.metrics.sources for each in source() if each.samples]
    families = [*families, family("of_no_type", "As some of dcgm-exporter's are.", [({}, 1)], "unknown")]
    exposition = Exposition()
    exposition.sources.append(lambda: families)
    for _ in range(2):  # the second body reuses the first one's text
        assert exposition.scrape() == generate_latest(SimpleNamespace(collect=lambda: families))
        exposition.invalidate()
