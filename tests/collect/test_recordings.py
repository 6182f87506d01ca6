import gzip
import json
import signal
import subprocess

import pytest

from gpuwatch.collect.recordings import read_recording
from gpuwatch.errors import UserError
from gpuwatch.model.gpu import Allocation, Gpu
from gpuwatch.model.process import Process
from tests.collect.support import four_gpus, frame, gpu, held, nvml_children
from tests.support.system import GPUWATCH, RECORDINGS, run_gpuwatch, wait_for

HEADER = b'{"format": "gpuwatch-recording", "version": 1, "node": "n1", "driver_version": "580.1"}\n'
LINES = [
    json.dumps({**frame(gpu(0, held(7), name="é")), "time": time}, ensure_ascii=False).encode() + b"\n"
    for time in (1, 2, 3)
]
WHOLE = HEADER + b"".join(LINES)


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "a.jsonl").write_bytes(data)
        return list(read_recording(tmp_path / "a.jsonl")[1])

    return read


def test_every_labelled_recording_is_read_to_its_end(caplog):
    paths = list(RECORDINGS.glob("*/*.jsonl.gz"))
    assert paths
    for path in paths:
        assert sum(1 for _ in read_recording(path)[1]) == gzip.decompress(path.read_bytes()).count(b"\n") - 1
    assert not caplog.messages


@pytest.mark.parametrize(
    "data",
    [
        gzip.compress(WHOLE),
        gzip.compress(HEADER) + gzip.compress(b"".join(LINES)),
        b"\xef\xbb\xbf" + WHOLE.replace(b"\n", b"\r\n"),
        b"\n" + WHOLE.replace(b"\n", b"\n \n"),
        WHOLE.rstrip(),
        WHOLE + b"\0" * 100,
        WHOLE.replace(b"{", b'{"new": [{}], '),
        WHOLE.replace(b'"version": 1', b'"version": 1.0').replace(b'"pid": 7', b'"pid": 7.0'),
        HEADER + LINES[0] + HEADER + LINES[1] + LINES[2],
    ],
    ids="gzip gzip-members windows blank-lines no-line-end nuls unknown-fields floats joined".split(),  # noqa: SIM905
)
def test_other_ways_of_saving_give_the_same_snapshots(read, data, caplog):
    assert read(data) == read(WHOLE)
    assert [(snapshot.time, snapshot.driver_version) for snapshot in read(data)] == [(t, "580.1") for t in (1, 2, 3)]
    assert not caplog.messages


def test_nulls_and_absent_readings_are_unknown(read):
    card = {"uuid": "GPU-a", "memory_used": 1.6e9 + 0.25, "memory_free": "N/A", "power_watts": float("nan")}
    card |= {"compute_capability": 8.0, "xids": None, "allocations": [{"pid": 7, "kind": None}]}
    process = {"pid": 7, "command": ["caf\udce9"], "env": {"RANK": 0, "UNSET": None}, "uid": "1000"}
    lines = [{"time": 1, "gpus": [card], "processes": [process], "hidden_by": None}, {"time": 2, "processes": None}]
    first, second = read(HEADER + "\n".join(map(json.dumps, lines)).encode())
    known = {"memory_used": 1_600_000_000, "compute_capability": "8.0", "allocations": (Allocation(pid=7),)}
    assert first.gpus == (Gpu(index=0, uuid="GPU-a", **known),)
    assert first.processes == (Process(pid=7, uid=1000, command=("caf?",), env={"RANK": "0"}),)
    assert (second.gpus, second.processes) == ((), ())


@pytest.mark.parametrize("huge", [1 << 64, -(1 << 64), 1e300, str(1 << 64)])
def test_an_integer_too_large_to_store_is_unknown(read, huge):
    card = {"index": 0, "uuid": "GPU-a", "minor": huge, "memory_used": huge, "memory_free": 5}
    (snapshot,) = read(HEADER + json.dumps(frame(card)).encode())
    assert snapshot.gpus == (Gpu(index=0, uuid="GPU-a", memory_free=5),)


def test_an_unknown_kind_of_allocation_is_warned_of_once(read, caplog):
    assert len(read(WHOLE.replace(b'"pid": 7', b'"pid": 7, "kind": "Graphics"'))) == 3
    (warning,) = caplog.messages
    assert "'Graphics' is none of compute, graphics and mps" in warning


@pytest.mark.parametrize("ending", [b"", b"\n"])
def test_a_last_line_cut_anywhere_is_dropped_with_a_warning(read, caplog, ending):
    for length in range(1, len(LINES[2]) - 1):
        caplog.clear()
        assert len(read(HEADER + LINES[0] + LINES[1] + LINES[2][:length] + ending)) == 2
        assert "cut off at line 4" in caplog.text


def test_a_cut_gzip_stream_is_read_up_to_the_cut(read, caplog):
    data = gzip.compress(WHOLE, compresslevel=0)
    assert len(read(data[:-30])) == 2
    assert "cut off at line 4" in caplog.text
    assert len(read(data[:-4])) == 3


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"Traceback (most recent call last):\n", "line 1: .*not a recording"),
        (LINES[0], "line 1: not a recording"),
        (WHOLE.decode().encode("utf-16"), "UTF-16"),
        (HEADER.replace(b'1, "node": "n1"', b'2, "node": {}'), "version 2.*upgrade"),
        (HEADER + LINES[0][:50] + b"\n" + LINES[1], "line 2: not valid JSON"),
        (WHOLE + b"\n{oops\n", "line 6: not valid JSON"),
        (WHOLE + b"[1]\n", "line 5: it must be a set of named fields"),
        (WHOLE + b'{"gpus": []}', "line 5: time is missing; it must be a number"),
        (WHOLE + b'{"time": 1798160000000}', "line 5: .*Unix seconds"),
        (WHOLE + b'{"time": 4, "gpus": [{"uuid": "a", "memory_used": "lots"}]}', r"line 5: .*gpus\[0\].memory_used"),
        (WHOLE + b'{"time": ' + b"[" * 50_000, "line 5: nested too deeply"),
        (WHOLE + HEADER.replace(b"n1", b"n2"), "line 5: .*another node"),
        (gzip.compress(WHOLE)[:-8] + b"\0" * 8, "damaged"),
        (gzip.compress(WHOLE)[:12], "cut off"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_recording_names_the_cause(read, data, message):
    with pytest.raises(UserError, match=message):
        read(data)


def test_a_missing_file_names_the_cause(tmp_path):
    with pytest.raises(UserError, match=r"cannot read .*No such file"):
        read_recording(tmp_path / "none")


def test_what_record_writes_is_read_back_without_secrets(stub, tmp_path):
    process = {"pid": 7, "command": ["train", "--token", "hunter2"], "env": {"RANK": "0", "HF_TOKEN": "hunter2"}}
    stub(frame(gpu(0, held(7)), processes=[process]))
    path = tmp_path / "a.jsonl"
    done = run_gpuwatch("record", path, "--interval", "0.1", "--duration", "2s", "--node", "n1")
    header, snapshots = read_recording(path)
    first, *rest = snapshots
    assert (done.returncode, header.node, header.cuda_version) == (0, "n1", "13.0")
    assert f"Saved {1 + len(rest)} snapshot" in done.stderr
    assert len(rest) <= 20
    assert ("train", "--token", "<redacted>") in [process.command for process in first.processes]
    assert b"hunter2" not in path.read_bytes()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_leaves_a_readable_recording(stub, spawn, tmp_path, caplog, number):
    stub(four_gpus())
    path = tmp_path / "a.jsonl.gz"
    recorder = spawn([*GPUWATCH, "record", path, "--interval", "5m"], stderr=subprocess.PIPE)
    assert b"Recording to" in recorder.stderr.readline()
    recorder.send_signal(number)
    killed = number == signal.SIGKILL
    assert recorder.wait(60) == (-9 if killed else 0)
    assert [len(snapshot.gpus) for snapshot in read_recording(path)[1]] == [4]
    assert ("cut off" in caplog.text) == killed


def test_a_signal_does_not_wait_for_a_hung_gpu(stub, spawn, tmp_path, monkeypatch):
    stub(four_gpus(gpu0="hang"))
    monkeypatch.setenv("GPUWATCH_COLLECT_NVML_DEADLINE", "1m")
    recorder = spawn([*GPUWATCH, "record", tmp_path / "a.jsonl"], stderr=subprocess.PIPE)
    wait_for(lambda: nvml_children(recorder.pid))
    recorder.terminate()
    assert recorder.wait(30) == 0


def test_record_overwrites_only_when_forced_and_says_why_it_sees_no_gpu(stub, tmp_path):
    stub(frame())
    path = tmp_path / "a.jsonl"
    path.write_text("mine")
    refused = run_gpuwatch("record", path, "--duration", "0")
    assert (refused.returncode, path.read_text()) == (2, "mine")
    assert "--force" in refused.stderr
    assert "no GPUs" in run_gpuwatch("record", path, "--duration", "0", "--force").stderr
    assert [snapshot.driver_problem.reason for snapshot in read_recording(path)[1]] == ["no_gpus"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["none/a"], "No such file"), (["/dev/full", "--force"], "No space"), (["a", "--duration", "soon"], "--duration")],
)
def test_record_names_bad_usage_in_one_line(stub, tmp_path, arguments, cause):
    stub(four_gpus())
    done = run_gpuwatch("record", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert cause in done.stderr
    assert not list(tmp_path.iterdir())
