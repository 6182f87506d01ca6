"""Checks that keep the data files sound as they grow."""

import io
import re
from functools import cache
from pathlib import Path
from string import Formatter
from typing import Annotated, Literal

import msgspec
import pytest

import gpuwatch.explain
from benchmarks.score import CASES
from gpuwatch.explain.catalog import advice, messages, phrases, phrases_of
from gpuwatch.explain.diagnose import explain_text
from gpuwatch.explain.document import Document
from gpuwatch.explain.intake.decoding import utf8_blocks
from gpuwatch.explain.intake.prefilter import select_excerpts
from gpuwatch.explain.phrases import Phrase, captures_of, wordings
from gpuwatch.model.kinds import KINDS, LIVE_KINDS


class Sighting(msgspec.Struct, forbid_unknown_fields=True):
    """A real line of a message, and where it was seen. tests/cases/README.md describes the fields."""

    message: str
    line: str
    seen: Literal["log", "source", "format"]
    source: Annotated[str, msgspec.Meta(min_length=1)]


SIGHTINGS = [
    sighting
    for path in sorted((CASES / "messages").glob("*.jsonl"))
    for sighting in msgspec.json.Decoder(Sighting).decode_lines(path.read_bytes())
]


@cache
def as_read(line):
    return Document(select_excerpts(utf8_blocks(io.BytesIO(line.encode())), []))


def matches(template, line):
    text = as_read(line)
    return any(
        phrase.may_be_in(text.squeezed) and any(phrase.matches(text.lower))
        for phrase in map(Phrase, wordings(template))
    )


def lines_of(name):
    return [sighting.line for sighting in SIGHTINGS if sighting.message == name]


def test_every_template_matches_a_real_line():
    unseen = [
        (name, template)
        for name, message in messages().items()
        for template in message.says
        if not any(matches(template, line) for line in lines_of(name))
    ]
    assert unseen == []


def test_every_real_line_matches_a_template_of_its_message():
    unmatched = [
        sighting
        for sighting in SIGHTINGS
        if not any(matches(template, sighting.line) for template in messages()[sighting.message].says)
    ]
    assert unmatched == []


def test_every_message_with_a_kind_gives_its_finding_from_a_real_line():
    def gives_finding(message, line):
        context = [phrases_of(other)[0].wording for other in message.near]
        return message.kind in [finding.kind for finding in explain_text(" ".join([*context, line]))]

    silent = [
        name
        for name, message in messages().items()
        if message.kind and not message.needs and not any(gives_finding(message, line) for line in lines_of(name))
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


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("ptxas miscompiled this loop", "toolchain_bug"),
        ("ptxas segfaulted", "toolchain_bug"),
        ("error: mismatched cudnn version", "library_mismatch"),
        ("aborting: the kernel's block size exceeds 1024", "launch_resources"),
    ],
)
def test_a_clue_is_found_in_its_inflected_forms(text, kind):
    assert [finding.kind for finding in explain_text(text)] == [kind]


def test_a_summary_uses_only_figures_that_every_wording_reads():
    for phrase, name in phrases().items():
        message = messages()[name]
        used = {field for _, field, _, _ in Formatter().parse(message.summary + message.fix) if field}
        assert all(f"{{{field}}}" in phrase.wording for field in used), name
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
