"""Checks that keep the data files sound as they grow."""

import re
from pathlib import Path
from string import Formatter

import pytest

import gpuwatch.explain
from gpuwatch.explain.catalog import advice, messages, phrases, phrases_of
from gpuwatch.explain.diagnose import explain_text
from gpuwatch.explain.phrases import FIELDS, Phrase, captures_of
from gpuwatch.model.kinds import KINDS, LIVE_KINDS

EXAMPLES = {"driver": "535.104", "release": "12.1", "arch": "86", "packed": "121", "library": "libcudnn.so.9"}
EXAMPLES |= {"hash": "3f9c1b7e52ad", "size": "12 MiB"}


def example_of(phrase):
    text = re.sub(r"\{(\w+)\}", lambda field: EXAMPLES.get(FIELDS[field[1]], "7"), phrase.wording)
    return re.sub(r"[*~]", " ; ", text).removeprefix("^").removesuffix("$") + "\n"


def test_every_wording_matches_its_own_example():
    failed = [phrase.wording for phrase in phrases() if not any(phrase.matches(example_of(phrase).lower()))]
    assert failed == []


def test_every_message_with_a_kind_gives_a_finding_alone():
    lone = {name: phrase for phrase, name in phrases().items() if messages()[name].kind and not messages()[name].needs}
    lone = {
        name: " ".join([*(phrases_of(other)[0].wording for other in messages()[name].near), example_of(phrase)])
        for name, phrase in lone.items()
    }
    silent = [
        name
        for name, text in lone.items()
        if messages()[name].kind not in [finding.kind for finding in explain_text(text)]
    ]
    assert silent == []


def test_a_symptom_counts_only_near_a_gpu_and_a_failure():
    symptom = "could not allocate 12 buffers"
    assert [finding.kind for finding in explain_text(f"cuda backend error: {symptom}")][:1] == ["oom_capacity"]
    assert explain_text(f"database error: {symptom}") == []
    assert explain_text(f"cuda backend: {symptom}, and uses 6") == []
    [finding] = explain_text("cuda backend ready\n" + "step done\n" * 20 + f"error: {symptom}")
    assert finding.kind == "program_error"


@pytest.mark.parametrize(
    "text",
    [
        "Using cuda device\nRuntimeError: checkpoint version mismatch: expected 3",
        "RuntimeError: CUDA tensor shape mismatch: got (3,) expected (4,)",
        "Unable to register cuDNN factory: one has already been registered\nError: data.csv not found",
        "CUDA_LAUNCH_BLOCKING=1 python train.py\nOSError: [Errno 22] Invalid argument: 'a.txt'",
        "ImportError: DLL load failed while importing _ssl",
        "".join(f"disk used: {size} GB\n" for size in range(1, 9)),
    ],
    ids=["version", "shape", "not found", "argument", "DLL", "growth"],
)
def test_a_symptom_of_something_else_is_not_blamed_on_the_gpu(text):
    assert {finding.kind for finding in explain_text(text)} <= {"program_error"}


def test_a_summary_uses_only_figures_that_every_wording_reads():
    for phrase, name in phrases().items():
        message = messages()[name]
        used = {field for _, field, _, _ in Formatter().parse(message.summary + message.fix) if field}
        assert used <= phrase.fields, name
        assert not (used and message.codes), name


def test_every_name_in_the_data_exists():
    for name, message in messages().items():
        assert {*message.needs, *message.unless, *message.near} <= messages().keys(), name
        assert all(advice()[kind].candidate for kind in message.maybe), name
        assert not message.kind or (message.kind in advice() and message.summary), name
    assert advice().keys() <= KINDS.keys()
    assert advice().keys() >= (KINDS.keys() - LIVE_KINDS.keys()) | {
        kind for one in advice().values() for kind in one.follows
    }


def test_every_message_that_the_rules_name_exists():
    source = "".join(path.read_text() for path in Path(gpuwatch.explain.__file__).parent.rglob("*.py"))
    calls = re.findall(r"hits\.(?:first|named)\(([^()]*)\)", source)
    assert {name for call in calls for name in re.findall(r'"(\w+)"', call)} <= messages().keys()


@pytest.mark.parametrize(
    ("written", "size"),
    [("1.50 GiB", 3 << 29), ("214,748,364,800 bytes", 200 << 30), ("98MB", 98 << 20), ("2G", 2 << 30), ("0B", 0)],
)
def test_sizes_are_read_in_bytes(written, size):
    text = f"Tried {written} twice"
    [match] = Phrase("tried {requested}").matches(text.lower())
    assert captures_of(match, text) == {"requested": size}
