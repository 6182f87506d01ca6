"""`gpuwatch top` in a real pseudo-terminal."""

import re
import subprocess
import sys

import msgspec
import pytest

from gpuwatch.cli.top import lines
from gpuwatch.cli.top.processes import by_job, contexts_of
from gpuwatch.config.settings import Settings
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.pipeline.node import Pipeline
from gpuwatch.text import GIB
from tests.nvml_stub.node import StubNode, read_recording
from tests.support import distributed
from tests.support.daemons import HURRIED, Daemon
from tests.support.system import GPUWATCH, RECORDINGS, free_port, run_gpuwatch
from tests.support.terminal import Terminal

TOP = [*GPUWATCH, "top", "--interval", "0.5"]
ENTER, ESCAPE = "\r", "\x1b"


@pytest.fixture
def node(monkeypatch):
    """darknet's stray, beside a program whose name holds an escape code and Textual's markup."""
    monkeypatch.setenv("GPUWATCH_LISTEN", f"127.0.0.1:{free_port()}")
    header, (frame, *_) = read_recording(RECORDINGS / "placement/darknet.jsonl.gz")
    frame["processes"][1]["command"] = ["\x1b[2J[red]wipe"]
    with StubNode(header, [frame]) as node:
        yield node


def test_with_no_agent_it_finds_the_stray_itself_and_follows_keys_and_resizes(node):
    with Terminal([*TOP, "--user", "nobody"], node.env | HURRIED) as top:
        screen = top.wait_for("no agent", "CRITICAL Stray context", "Fix: Restart it under", "STRAY ./darknet")
        assert screen.index("Stray context") < screen.index("V100") < screen.index("COMMAND")
        assert screen.count("V100") == 8
        assert re.search(rf"\*?0 +{node.pids[420222]} \w+ +410M +0 +\d+ +\d+M +\d+s . STRAY ./darknet", screen)
        assert any(cell.fg == "red" for row in top.screen.buffer.values() for cell in row.values())

        top.resize(150, 45)
        top.wait_for("V100-SXM2-32GB", "\\x1b[2J[red]wipe", "-gpus 6,7")
        top.press(f"/stray{ENTER}")
        top.wait_for("STRAY ./darknet", "/ stray", without=["wipe"])
        top.press(f"j{ENTER}")
        top.wait_for("DETAIL", f"Pid {node.pids[420222]}", "410 MiB on GPU 0")
        top.press(ESCAPE)
        top.wait_for(without=["DETAIL"])
        top.press(ESCAPE)
        top.wait_for("wipe")
        top.press("sm")
        top.wait_for("GPU-MEM↓", "No process matches.", "None that concern nobody.")
        top.press("q")
        assert top.wait_for_exit() == 0


def test_with_a_url_it_browses_the_cluster_without_colour_and_says_when_the_hub_is_gone(node, tmp_path):
    env = node.env | HURRIED
    with (
        Daemon("hub", tmp_path / "hub") as hub,
        Daemon("agent", tmp_path / "agent", "--hub", hub.url, "--node", "gpu-01", env=env),
        Terminal([*TOP, "--url", hub.url], env | {"NO_COLOR": "1"}) as top,
    ):
        top.wait_for("1 node, 8 GPUs", "Stray context  gpu-01", "NODE")
        top.press(ENTER)
        top.wait_for("STRAY ./darknet", "esc back")
        cells = [cell for row in top.screen.buffer.values() for cell in row.values()]
        assert {colour for cell in cells for colour in (cell.fg, cell.bg)} == {"default"}
        hub.stop()
        top.wait_for("NOT LIVE", "no agent or hub answers")
        hub.start()
        top.wait_for("STRAY ./darknet", without=["NOT LIVE"])
        top.press(ESCAPE)
        top.wait_for("1 node, 8 GPUs")


def test_with_no_driver_it_claims_nothing(node):
    node.show({"gpus": []}, init_error=9)
    with Terminal(TOP, node.env) as top:
        top.wait_for(
            "kernel module is not loaded", "Unknown: there are no current readings.", "The processes are unknown."
        )


def test_it_refuses_a_pipe_and_a_bad_interval():
    assert "top needs a terminal" in run_gpuwatch("top").stderr
    assert "--interval" in run_gpuwatch("top", "--interval", "0").stderr


def test_no_other_command_imports_textual():
    others = "[import_module(f'gpuwatch.cli.{name}') for name in COMMANDS]; import gpuwatch.agent.main"
    code = f"import sys; from importlib import import_module; from gpuwatch.cli.main import COMMANDS; {others}"
    assert subprocess.check_output([sys.executable, "-c", f"{code}; print('textual' in sys.modules)"]) == b"False\n"


def two_jobs():
    """Job 77 has two ranks that each use a core. Job 78's one process is the largest, and uses no CPU."""
    pipeline = Pipeline("node-0", Settings())
    for seconds in (0, 10):
        frame = distributed.frame(0, ["trains", "trains", "idles"], seconds)
        for process in frame["processes"][:2]:
            process |= {"cpu_seconds": seconds, "resident_bytes": GIB}
        frame["processes"][2] |= {"cgroup": "/slurm/job_78", "user": "user2", "cpu_seconds": 5, "ppid": 51}
        frame["gpus"][2]["allocations"][0]["memory_used"] = 40 * GIB
        report = pipeline.step(msgspec.convert(frame, Snapshot)).report
    return contexts_of(report, [])


@pytest.mark.parametrize(
    ("sort", "reverse", "text", "user", "pids"),
    [
        ("GPU", False, "", None, [[100, 101], [102]]),
        ("GPU", True, "", None, [[102], [101, 100]]),
        ("GPU-MEM", False, "", None, [[102], [100, 101]]),
        ("CPU%", False, "", None, [[100, 101], [102]]),
        ("GPU", False, "TRAIN 77", None, [[100, 101]]),
        ("GPU", False, "", "user2", [[102]]),
    ],
)
def test_processes_are_grouped_by_job_sorted_and_filtered(sort, reverse, text, user, pids):
    jobs = by_job(two_jobs(), sort, reverse, text, user)
    assert [[context.process.pid for context in members] for _, members in jobs] == pids


def test_a_jobs_line_adds_up_its_processes_and_unknown_is_a_dash():
    first, second = (
        ["".join(text for text, _ in line.spans).split() for line in lines.job_lines(*job, distributed.START, "user1")]
        for job in by_job(two_jobs(), "GPU", False, "", None)
    )
    assert first[0] == ["user1", "28.0G", "200", "2.0G", "Slurm", "job", "77", "train.py", "2", "GPUs"]
    assert first[1][:7] == ["*0", "100", "user1", "14.0G", "99", "100", "1.0G"]
    assert second[1][:7] == ["2", "102", "user2", "40.0G", "0", "0", "-"]
    assert lines.sparkline([0, None, 50, 100], 6) == "  ▁ ▄▇"
