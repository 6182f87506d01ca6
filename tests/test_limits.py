"""Input that is too large, too deep or endless is refused with its cause, within 1 GiB of address space."""

import gzip
import json
import resource
import subprocess

import pytest

from gpuwatch.collect.kmsg import KernelLog
from gpuwatch.collect.pod_resources import read_pods
from gpuwatch.collect.recordings import read_recording
from gpuwatch.collect.slurm import SlurmSource
from gpuwatch.collect.state_files import read_state_file
from gpuwatch.config.load import load_settings
from gpuwatch.config.placement import SlurmSettings
from gpuwatch.errors import UserError
from gpuwatch.model.process import Process
from gpuwatch.ownership.gres import read_gres
from gpuwatch.patterns import expand_hostlist, node_matches
from tests.support.system import GPUWATCH

HEADER = b'{"format": "gpuwatch-recording", "version": 1, "node": "node1"}\n'


def sample(**fields):
    return json.dumps({"time": 1} | fields).encode() + b"\n"


def cap_memory():
    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["config", "/dev/zero"], "larger than 1 MiB"),
        (["explain", "/dev/zero"], "first 1 GiB are NUL bytes"),
        (["replay", "crowd.jsonl.gz"], "line 2: it has more than 100,000 objects"),
    ],
    ids=["config", "explain", "replay"],
)
def test_commands_refuse_it_under_a_memory_cap(arguments, cause, tmp_path):
    crowd = HEADER + b'{"time": 1, "processes": [' + b'{"pid":1},' * 3_000_000 + b'{"pid":1}]}\n'
    (tmp_path / "crowd.jsonl.gz").write_bytes(gzip.compress(crowd, 1) if "replay" in arguments else b"")
    command = [*GPUWATCH, *(str(tmp_path / each) if each.endswith(".gz") else each for each in arguments)]
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=cap_memory, timeout=60)
    assert done.returncode == 2
    assert cause in done.stderr and done.stderr.count("\n") == 1


CONFIGS = {
    "arrays": ("a = " + "[" * 100_000, "line 1 is nested more than 16 levels deep"),
    "tables": ("\na = " + "{a=" * 100_000, "line 2 is nested more than 16 levels deep"),
    "dotted keys": ("a" + '.a."b"' * 100_000 + " = 1", "nested more than 16 levels deep"),
    "dotted heading": ("[a" + " . a" * 100_000 + "]", "nested more than 16 levels deep"),
    "number": ("a = " + "9" * 5000, "too many digits"),
    "hexadecimal": ("\nhub.max_nodes = 0x" + "f" * 5000, "line 2 has a number with too many digits"),
    "copied with its fence": ("```toml\n[agent]\n```", "remove the lines with ```"),
    "name": ("x" * 900_000 + " = 1", "unknown setting"),
    "duration": (f'placement.idle_after = "{"1" * 900_000}"', "at most 100 characters"),
    "secret": ('server.token_file = "/dev/zero"', "token_file: cannot read /dev/zero: it is larger than 64 KiB"),
    "override": (f'[[overrides.rules]]\noff = ["idle_holder"]\naccounts = ["{"[" * 9000}"]', "2,000 brackets"),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_file(name, tmp_path):
    text, cause = CONFIGS[name]
    (tmp_path / "config.toml").write_text(text)
    with pytest.raises(UserError, match=cause) as refusal:
        load_settings(tmp_path / "config.toml")
    assert len(str(refusal.value)) < 1000


def test_brackets_and_dots_in_a_configs_strings_and_comments_are_no_nesting(tmp_path):
    marks = "[." * 40
    (tmp_path / "config.toml").write_text(f"# {marks}\npolicy.ignore_programs = [\"\\\"{marks}\", '''\n{marks}''']")
    assert load_settings(tmp_path / "config.toml").policy.ignore_programs == (f'"{marks}', marks)


def test_a_variable():
    with pytest.raises(UserError, match=r"GPUWATCH_PLACEMENT_IDLE_AFTER: .* at most 100 characters"):
        load_settings(environ={"GPUWATCH_CONFIG": "/dev/null", "GPUWATCH_PLACEMENT_IDLE_AFTER": "1" * 130_000 + "x"})


RECORDINGS = {
    "longer than 32 MiB": lambda: b"x" * (33 << 20),
    "in a row are blank": lambda: b"\n" * 20_000,
    "more than 1,000,000 values": lambda: b'{"time": 1, "x": [' + b"1," * 2_000_000 + b"1]}",
    "nested too deeply": lambda: b'{"time": 1, "x": ' + b"[" * 50_000,
    "10,001 processes": lambda: sample(processes=[{"pid": pid} for pid in range(10_001)]),
    "4,097 allocations": lambda: sample(gpus=[{"index": 0, "uuid": "GPU-0", "allocations": [{"pid": 1}] * 4097}]),
    "257 GPUs": lambda: sample(gpus=[{"index": index, "uuid": f"GPU-{index}"} for index in range(257)]),
}


@pytest.mark.parametrize("cause", RECORDINGS)
def test_a_gzipped_recording(cause, tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(HEADER + RECORDINGS[cause](), 1))
    with pytest.raises(UserError, match=cause):
        list(read_recording(tmp_path / "a.gz")[1])


@pytest.mark.parametrize(
    ("hosts", "cause"),
    [("a," * 200_000, "262,144 characters"), ("[" * 100_000, "2,000 brackets"), (f"a[{'1-2,' * 9000}1]", "16,384")],
    ids=["names", "brackets", "ranges"],
)
def test_a_host_list(hosts, cause):
    with pytest.raises(ValueError, match=cause):
        expand_hostlist(hosts)
    assert not node_matches("a1", hosts)


def test_an_endless_answer_from_scontrol(tmp_path, caplog):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text("#!/bin/sh\nexec cat /dev/zero\n")
    scontrol.chmod(0o755)
    source = SlurmSource(SlurmSettings(scontrol=str(scontrol)))
    _, is_complete = source.read([Process(pid=1, cgroup="/slurm/job_7")])
    assert not is_complete and "larger than 32 MiB" in caplog.text


def test_a_long_gres(caplog):
    assert read_gres("g" * 1_000_000 + "(") is None
    assert "longer than 4,096 characters" in caplog.text


def test_the_kubelets_answers(tmp_path):
    with pytest.raises(ValueError, match="more than 200,000 fields"):
        read_pods(b"\x0a\x00" * 8_000_000, {})
    (tmp_path / "checkpoint").write_bytes(b"[" + b"{}," * 5_000_000 + b"{}]")
    with pytest.raises(ValueError, match="more than 200,000 objects"):
        read_state_file(tmp_path / "checkpoint", list[dict])


def test_explain_says_that_an_input_is_empty():
    done = subprocess.run([*GPUWATCH, "explain", "-"], input="", capture_output=True, text=True, timeout=60)
    assert done.returncode == 0 and done.stdout.startswith("The input is empty.")


def test_an_endless_kernel_log():
    assert KernelLog.read_past("/dev/zero") == []
