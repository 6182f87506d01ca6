"""Strays in a pasted list of processes, which shows no utilization and no parents."""

import pytest

from gpuwatch.explain.diagnose import explain_text


@pytest.mark.parametrize(
    ("rows", "strays"),
    [
        pytest.param([(0, 50, 416), (1, 50, 700)], [((0,), (50,))], id="on the first GPU"),
        pytest.param([(0, 49, 9000), (1, 50, 416), (3, 50, 522)], [((1,), (50,))], id="on the process's first GPU"),
        pytest.param([(0, 50, 9000), (1, 50, 800)], [], id="the end of a split model"),
        pytest.param([(0, 50, 9000), (0, 61, 416), (0, 62, 416)], [((0,), (61, 62))], id="workers"),
        pytest.param([(0, 50, 9000), (0, 61, 416)], [], id="one small neighbour"),
        pytest.param([(0, 50, 9000), (0, 7061, 416), (0, 7062, 416)], [], id="neighbours that came much later"),
    ],
)
def test_a_likely_stray_is_reported_with_low_confidence(rows, strays):
    text = "\n".join(f"|    {gpu}   N/A  N/A  {pid:8}      C   python      {size:8}MiB |" for gpu, pid, size in rows)
    findings = explain_text(text)
    assert [(finding.gpus, finding.pids) for finding in findings] == strays
    assert all((finding.kind, finding.confidence) == ("stray_context", "low") for finding in findings)
