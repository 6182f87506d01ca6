"""The labelled incidents, as they are and as they get pasted."""

import io
from functools import cache

import pytest

from benchmarks.score import CASES, read_labels, score_incident
from gpuwatch.explain.diagnose import diagnose_stream, explain_text
from gpuwatch.explain.document import Document
from gpuwatch.explain.intake.decoding import utf8_blocks
from gpuwatch.explain.intake.prefilter import select_excerpts
from tests.explain.variants import VARIANTS

LABELS = {
    CASES / folder / label["file"]: label
    for folder in ("incidents", "explain", "logs")
    for label in read_labels(CASES / folder)
}


def answer(findings):
    """A program's own error is quoted with its rank, and some variants put a rank on every line or break the quote."""
    return [
        one.kind if one.kind == "program_error" else (one.kind, one.confidence, one.gpus, one.pids, one.summary)
        for one in findings
    ]


def cleaned(data):
    return Document(select_excerpts(utf8_blocks(io.BytesIO(data)), [])).text


@cache
def clean_text(path):
    return cleaned(path.read_bytes())


@cache
def clean_answer(path):
    return answer(explain_text(path.read_text(encoding="utf-8")))


@pytest.mark.parametrize("path", LABELS, ids=lambda path: path.stem)
def test_the_first_finding_is_the_labelled_cause(path):
    assert score_incident(path.read_text(encoding="utf-8"), LABELS[path]).faults == []


@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_of_a_text_gets_the_same_answer(name):
    differences = {}
    for path in LABELS:
        data = VARIANTS[name](path.read_text(encoding="utf-8"))
        # Only the rule for Xids reads more than the cleaned text: the times in the prefixes.
        if cleaned(data) == clean_text(path) and "Xid" not in clean_text(path):
            continue
        changed = answer(diagnose_stream(io.BytesIO(data)).findings)
        if changed != clean_answer(path):
            differences[path.name] = changed
    assert differences == {}


@pytest.mark.parametrize(
    ("name", "words"),
    {
        "cudnn-bindings": ["built for cuDNN 5", "6.0.21 was loaded"],
        "gpu-zero": ["410 MiB on GPU 0", "GPUs 6 and 7", "895 MiB", "`CUDA_VISIBLE_DEVICES=6,7` with `-gpus 0,1`"],
        "gradient-test": ["nvcc 9.1, patches included, miscompiles", "CUDA 9.2", "-G", "`-O0` does not"],
        "nvrtc": ["fused kernels do not compile", "`MXNET_USE_FUSION=0`"],
        "ordinal": ["6 and 7 as 0 and 1", "Keep `CUDA_VISIBLE_DEVICES=6,7` and use `-gpus 0,1`", "leak onto GPU 0"],
        "small-card": ["1 GiB", "drives the display", "being copied to the card", "smaller inputs cannot help"],
        "tuned-kernel": ["registers or threads", "T4", "not about GPU memory", "more trials", "VerifyGPUCode"],
        "workspace": ["TITAN V is sm_70", "CUDA 8.0 stops at sm_62", "no batch size", "CUDA 9.0"],
    }.items(),
)
def test_a_core_incident_gets_one_answer_that_says_why(name, words):
    [finding] = explain_text((CASES / f"incidents/core-{name}.txt").read_text())
    said = " ".join([finding.summary, *finding.evidence, finding.fix])
    assert [word for word in words if word not in said] == []


def test_a_process_that_opens_every_card_is_named_once_with_all_of_them():
    [finding] = explain_text((CASES / "explain/one-on-all.txt").read_text())
    assert (finding.gpus, finding.pids) == ((0, 1, 3), (511,))
    assert "465 MiB on GPUs 0, 1 and 3" in finding.summary
