"""Each parser that we wrote either reads a damaged input or refuses it with the error that its callers handle.

The run is short and seeded. `FUZZ_EXAMPLES=5000 make test ARGS=tests/test_fuzz.py` makes it longer.
"""

import contextlib
import gzip
import io
import json
import os

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuwatch.collect.kmsg import KernelLog
from gpuwatch.collect.leases import LeaseRecord
from gpuwatch.collect.pod_resources import read_pods
from gpuwatch.collect.procfs import parse_command, parse_environment
from gpuwatch.collect.recordings import read_recording
from gpuwatch.collect.redaction import redact_log
from gpuwatch.collect.scontrol import read_job, read_node_drain
from gpuwatch.collect.variables import allow_list
from gpuwatch.config.load import load_settings, variable_for
from gpuwatch.config.render import settings_as_toml
from gpuwatch.config.schema import keys_of
from gpuwatch.config.settings import Settings
from gpuwatch.errors import UserError
from gpuwatch.explain.diagnose import diagnose_stream
from gpuwatch.model.gpu import Gpu
from gpuwatch.ownership.cgroups import read_cgroup
from gpuwatch.ownership.gres import read_gres
from gpuwatch.ownership.hints import device_flag
from gpuwatch.ownership.visible_devices import read_visible_devices
from gpuwatch.patterns import compile_pattern, expand_hostlist
from gpuwatch.pipeline.node import Pipeline
from tests.support import distributed

fuzz = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", "40")))

ODD = [
    "",
    "0",
    "-1",
    "9" * 25,
    "9" * 5000,
    "1e999",
    "nan",
    "²",
    "٣",
    "İ",
    "\0",
    "\n",
    "\r",
    " ",
    "..",
    *"[]{}(),=:-*\"'\\/@%",
]
odd_text = st.lists(st.sampled_from(ODD) | st.text(max_size=2), max_size=3).map("".join)
odd_value = st.recursive(
    st.none() | st.booleans() | st.floats() | odd_text | st.sampled_from([0, -1, 2**31, 2**63, 2**64 - 1, 10**400]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(odd_text, inner, max_size=2),
    max_leaves=3,
)


@st.composite
def damaged(draw, *samples):
    """One of the samples, with a few stretches replaced."""
    text = draw(st.sampled_from(samples))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, 1 << 16)) % (len(text) + 1)
        text = text[:start] + draw(odd_text) + text[start + draw(st.integers(0, 4)) :]
    return text


@st.composite
def with_odd_values(draw, document):
    """The JSON document, with a few values at any depth replaced."""
    document = json.loads(json.dumps(document))
    for _ in range(draw(st.integers(1, 2))):
        parent, key = draw(st.sampled_from(list(places_in(document))))
        parent[key] = draw(odd_value)
    return document


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "input"


CONFIG = """
[agent]
listen = "127.0.0.1:9000"
hub = "https://hub.example.org:9000"
[placement]
idle_after = "1h30m"
idle_min_memory = "2 GiB"
[[policy.reserved]]
nodes = ["gpu[01-04]"]
gpus = [0]
users = ["user1"]
[[overrides.rules]]
accounts = ["a*"]
off = ["idle_holder"]
low_utilization_percent = 5.5
"""
SETTINGS = [f"{table.name}.{key}" for table in keys_of(Settings).values() for key in keys_of(table.type)]


def load(file, text, **variables):
    file.write_text(text)
    with contextlib.suppress(UserError):
        assert settings_as_toml(load_settings(file, environ=variables))


@fuzz
@given(damaged(CONFIG))
def test_config_files(file, text):
    load(file, text)


@fuzz
@given(st.sampled_from(SETTINGS), odd_value, damaged("", "30m", "http://a:1/b", "smtp://a:25", "a@b.org", "[::1]:80"))
def test_every_setting_and_variable(file, setting, value, text):
    load(file, f"{setting} = {json.dumps(value).replace('NaN', 'nan').replace('Infinity', 'inf')}")
    load(file, "", **{variable_for(setting): text.replace("\0", "")})


FRAME = distributed.frame(0, ["trains", "spins"])


@fuzz
@given(with_odd_values(FRAME).map(json.dumps) | damaged(json.dumps(FRAME)), st.none() | st.integers(0, 400))
def test_recordings_through_the_detectors(file, line, flipped):
    data = "\n".join(
        [json.dumps(distributed.header(0)), line, json.dumps(FRAME | {"time": FRAME["time"] + 5})]
    ).encode()
    if flipped is not None:
        data = bytearray(gzip.compress(data, mtime=0))
        data[flipped % len(data)] ^= flipped % 2
    file.write_bytes(data)
    with contextlib.suppress(UserError):
        pipeline = Pipeline("node-0", Settings())
        for snapshot in read_recording(file)[1]:
            assert msgspec.msgpack.encode(pipeline.step(snapshot).report)


LOGS = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79.15 GiB "
    "of which 1.20 GiB is free. Process 41 has 30.00 GiB memory in use. Of the allocated memory 40.1 GiB is allocated "
    "by PyTorch, and 5.00 GiB is reserved by PyTorch but unallocated.",
    "2026-01-05 10:00:00 step 10/500 loss 1.5\n"
    "[1.5] NVRM: Xid (PCI:0000:3b:00): 79, pid=41, GPU has fallen off the bus",
    "| NVIDIA-SMI 535.104.05   Driver Version: 535.104.05   CUDA Version: 12.2 |\n"
    "|   0  NVIDIA A100-SXM4-80GB   On | 00000000:07:00.0 Off |  0 |\n"
    "| N/A   30C    P0    60W / 400W |  80000MiB / 81920MiB |  0%  Default |\n"
    "|    0   N/A  N/A      41      C   python     79000MiB |",
    "CUDA_VISIBLE_DEVICES=0,1 python a.py --gpus 2,3\nRuntimeError: CUDA error: invalid device ordinal\nexitcode: -9",
    "A100 with CUDA capability sm_80 is not compatible with the current PyTorch installation. torch 1.7.1+cu102",
)


@fuzz
@given(damaged(*LOGS), st.sampled_from(["utf-8", "utf-16"]))
def test_explain(text, encoding):
    with contextlib.suppress(UserError):
        assert msgspec.json.encode(diagnose_stream(io.BytesIO(text.encode(encoding))).findings)


@fuzz
@given(damaged("gpu[01-04,07],rack[1-2]n[8-11] login*", "a[!b-d]?[12]"))
def test_host_lists(text):
    assert compile_pattern(text, True).matches(text.lower())
    with contextlib.suppress(ValueError):
        assert len(expand_hostlist(text)) <= 10_000


@fuzz
@given(
    damaged(
        "4,7,1000,-;NVRM: Xid (PCI:0000:3b:00): 94, pid=41, name=python, Contained: SM (0x1). RST: No\n",
        "4,7,1000,-;NVRM: Xid (PCI:0000:3b:00): 154, GPU recovery action changed from 0x0 (None) to 0x2 (Reboot)\n",
        "3,8,2000,-;nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 20034, Fatal, Link 3 LTSSM Fault Up\n",
        "3,9,3000,-;Memory cgroup out of memory: Killed process 41 (python)\n",
    )
)
def test_kernel_log_lines(file, text):
    file.write_text(text)
    assert msgspec.msgpack.encode(KernelLog.read_past(str(file)))


@fuzz
@given(
    damaged(
        "JobId=7 ArrayJobId=3 ArrayTaskId=4 JobName=a\n   UserId=user1(1001)\n   JobState=RUNNING\n"
        "     Nodes=gpu[1-2] CPU_IDs=0-3,8 Mem=1024 GRES=gpu:h100:2(IDX:0-1),shard:2(0/4,2/4)\n",
        "NodeName=gpu1\n   State=IDLE+DRAIN\n   Reason=bad card [root@2026-01-05T10:00:00]\n",
    )
)
def test_scontrols_answers(text):
    assert msgspec.msgpack.encode(read_node_drain(text))
    try:
        job = read_job(text, "7", "gpu1", runs_here=True)
    except ValueError:
        return
    assert msgspec.msgpack.encode([job, read_gres(job.gres or "")])


def field(number, *parts):
    content = b"".join(parts)
    return bytes([number << 3 | 2, len(content)]) + content


CONTAINER = field(3, field(1, b"main"), field(2, field(1, b"nvidia.com/gpu"), field(2, b"GPU-1")), field(5, field(4)))


@fuzz
@given(damaged(field(1, field(1, b"pod"), field(2, b"research"), CONTAINER).decode("latin-1")))
def test_the_kubelets_answer(text):
    with contextlib.suppress(ValueError):
        assert msgspec.msgpack.encode(read_pods(text.encode("latin-1", "replace"), {}))


@fuzz
@given(with_odd_values({"pid": 41, "start_ticks": 5, "uuids": ["GPU-1"], "inside": [40]}))
def test_leases(document):
    with contextlib.suppress(msgspec.DecodeError):
        record = msgspec.json.decode(json.dumps(document), type=LeaseRecord)
        assert msgspec.msgpack.encode([record.pid, record.uuids])


@fuzz
@given(
    damaged(
        "python\0a.py\0--gpus\0000,1\0--api-keys\0a\0-H\0Cookie: a=b\0{'password': ['a', \"b\"]}\nsecrets:\n  - a",
        "CUDA_VISIBLE_DEVICES=1,0\0SLURM_JOB_ID=7",
        "/system.slice/slurmstepd.scope/job_7/step_0",
        "1,0",
        "GPU-0,MIG-GPU-1/2/3",
    )
)
def test_what_a_process_shows(text):
    gpus = [Gpu(index=index, uuid=f"GPU-{index}") for index in range(2)]
    command = parse_command(text.encode(), hide_arguments=False)
    environment = parse_environment(text.encode(), allow_list())
    assert msgspec.msgpack.encode([command, environment, read_cgroup(text)])
    assert len(read_visible_devices(text, gpus).gpus) <= len(gpus)
    assert (flag := device_flag(command)) is None or min(flag.ordinals) >= 0
    assert redact_log(text).count("\n") == text.count("\n")
