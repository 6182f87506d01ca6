"""What explain accepts and refuses, and what it keeps of a long log."""

import gzip
import io
import json
import os
import random
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.score import CASES
from gpuwatch.errors import UserError
from gpuwatch.explain.catalog import phrases
from gpuwatch.explain.diagnose import diagnose_stream, explain_text
from gpuwatch.explain.intake import prefilter
from gpuwatch.explain.intake.decoding import BLOCK, utf8_blocks
from tests.support.system import run_gpuwatch

FRAGMENTED = (CASES / "incidents/070.txt").read_text()
STEP = "2026-01-05 10:00:00 step 41 loss 0.25 on cuda, out of 9000\n"
STEPS = 12_000  # more than the start and the end that are kept whole
SAMPLES = [path.read_text() for path in sorted(CASES.glob("*/*.txt"))]


def kinds(data):
    return [finding.kind for finding in diagnose_stream(io.BytesIO(data)).findings]


@pytest.mark.parametrize(
    ("data", "advice"),
    [
        (gzip.compress(FRAGMENTED.encode()), "zcat"),
        (b"\x89PNG\r\n\x1a\n" + bytes(100), "screenshot"),
        (random.Random(0).randbytes(5000), "pass a log"),
        (random.Random(1).randbytes(BLOCK * 2), "pass a log"),
        (bytes(BLOCK * 3), "NUL"),
    ],
    ids=["gzip", "image", "random", "long random", "zeros"],
)
def test_binary_input_is_refused_with_advice(data, advice):
    with pytest.raises(UserError, match=f"binary, not text.*{advice}"):
        kinds(data)


@pytest.mark.parametrize(
    "data",
    [
        bytes(BLOCK * 2) + FRAGMENTED.encode(),
        b"start\n" + bytes(3000) + FRAGMENTED.encode(),
        ("Größe überschritten\n" + FRAGMENTED).encode("cp1252"),
        FRAGMENTED.encode("utf-32"),
        FRAGMENTED.encode("utf-16")[:-1],
    ],
    ids=["truncated while open", "hole", "code page", "utf-32", "utf-16 cut short"],
)
def test_damaged_text_is_still_read(data):
    assert kinds(data) == ["oom_fragmentation"]


@pytest.mark.parametrize("text", ["", "\n\n", "hello"])
def test_nothing_gives_no_finding(text):
    assert explain_text(text) == []


@pytest.mark.parametrize("dress", ["{}", "\x1b[31m{}\x1b[0m"], ids=["plain", "coloured"])
def test_an_error_in_the_middle_of_a_long_log_is_found_with_its_line_number(dress):
    error = FRAGMENTED.splitlines()[-1].removeprefix("torch.OutOfMemoryError: ")
    [finding] = explain_text(STEP * STEPS + dress.format(error) + "\n" + STEP * STEPS)
    assert finding.kind == "oom_fragmentation"
    assert finding.evidence[0].startswith(f"line {STEPS + 1}: CUDA out of memory")


@pytest.mark.parametrize("boundary", [prefilter.HEAD, prefilter.HEAD + 3 * BLOCK])
def test_an_error_that_straddles_two_blocks_is_found(boundary):
    before = "x" * (boundary - 20) + "\n"
    assert kinds((before + "an illegal memory access was encountered\n" + STEP * STEPS).encode()) == ["kernel_fault"]


def test_a_log_that_keeps_nearly_saying_things_does_not_hide_a_new_error(monkeypatch):
    monkeypatch.setattr(prefilter, "FIRST_SEARCHES", 0)
    monkeypatch.setattr(prefilter, "SEARCHES_PER_BLOCK", 0)
    assert kinds((STEP * STEPS + "uncorrectable NVLink error\n" + STEP * STEPS).encode()) == ["hardware_fault"]


@pytest.mark.parametrize("before", [16 * 1024 - 30, 16 * 1024 - 1, 16 * 1024])
def test_a_message_is_read_wherever_it_falls_in_the_page(before):
    error = FRAGMENTED.splitlines()[-1].removeprefix("torch.OutOfMemoryError: ")
    assert kinds(("x" * (before - 1) + "\n" + error).encode()) == ["oom_fragmentation"]


def test_a_table_in_the_middle_of_a_long_log_is_read_whole():
    [finding] = explain_text(STEP * STEPS + (CASES / "incidents/057.txt").read_text() + STEP * STEPS)
    assert len(finding.pids) == 7


def test_the_launch_at_the_top_explains_the_error_at_the_bottom():
    text = "$ CUDA_VISIBLE_DEVICES=2,3 python train.py --device cuda:3\n" + STEP * STEPS + "invalid device ordinal\n"
    assert "`--device cuda:1`" in explain_text(text)[0].fix


def test_what_is_kept_of_a_log_is_bounded():
    data = "".join(SAMPLES).encode() * 25
    kept = sum(
        len(excerpt.text) for excerpt in prefilter.select_excerpts(utf8_blocks(io.BytesIO(data)), list(phrases()))
    )
    assert len(data) > 2_000_000
    assert kept < prefilter.HEAD + prefilter.MIDDLE + prefilter.TAIL + 2 * BLOCK


@given(st.randoms(use_true_random=True))
def test_mangled_incidents_never_crash_it(chance):
    lines = [line for sample in chance.sample(SAMPLES, 4) for line in sample.splitlines()]
    text = "\n".join(line for line in lines if chance.random() < 0.9)
    for digit in chance.sample("0123456789", 2):
        text = text.replace(digit, chance.choice(["0", "", "99999999999", ".", "-1", ","]))
    for finding in explain_text(text):
        assert finding.summary and finding.fix


def test_the_command_reads_standard_input_and_shows_cause_lines_arithmetic_and_fix():
    done = run_gpuwatch("explain", "-", input=FRAGMENTED)
    assert (done.returncode, done.stderr) == (0, "")
    parts = ["1. Fragmented memory", "high confidence", "line 4  torch.Out", "139.8 GiB on the card = ", "Fix: Set"]
    assert sorted(parts, key=done.stdout.index) == parts


def test_json_has_every_field_of_the_contract():
    [finding] = json.loads(run_gpuwatch("explain", CASES / "incidents/009.txt", "--json").stdout)["findings"]
    assert finding.keys() >= {"kind", "severity", "confidence", "summary", "evidence", "fix", "users"}
    assert (finding["gpus"], finding["gpu_uuids"], finding["job"]) == ([0], [], None)


def test_pasted_text_cannot_steer_the_terminal_or_break_a_legacy_one():
    text = "\x1b]0;title\x07\x1bc\x9b2J ☃ CUDA error: invalid device ordinal \u202e" + " and more" * 20
    done = run_gpuwatch("explain", "-", input=text, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0
    assert "invalid device ordinal" in done.stdout
    assert not set(done.stdout) & set("\x1b\x07\x9b\u202e")


@pytest.mark.parametrize("name", ["missing.log", ".", "core.bin"])
def test_an_unreadable_file_exits_2_with_one_line(name, tmp_path):
    (tmp_path / "core.bin").write_bytes(b"\x7fELF" + bytes(100))
    done = run_gpuwatch("explain", tmp_path / name)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)


def test_it_runs_without_anything_that_only_linux_has():
    program = (
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['fcntl', 'pwd', 'grp', 'resource', 'termios', 'tty', 'pynvml']))\n"
        "from gpuwatch.cli.main import main\n"
        "main()"
    )
    command = [sys.executable, "-c", program, "explain", CASES / "incidents/core-gpu-zero.txt"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Stray context" in done.stdout


@pytest.mark.parametrize(
    "text",
    [
        "clocks_event_reasons.active,index\n0x80,1\n",
        '"INDEX";"clocks_throttle_reasons.hw_thermal_slowdown";\n"1";"Active";\n',
        "index\tpower.draw [W]\tclocks_event_reasons.hw_slowdown\r\n1\t61.2 W\tActive\r\n",
    ],
)
def test_csv_is_read_in_any_column_order_and_as_a_spreadsheet_saves_it(text):
    assert [(finding.kind, finding.gpus) for finding in explain_text(text)] == [("throttled", (1,))]
