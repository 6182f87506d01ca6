import subprocess
import sys

import pytest

from tests.support.app import local_app

ERROR = "RuntimeError: CUDA error: invalid device ordinal\n"


@pytest.fixture
def post(tmp_path):
    with local_app(tmp_path) as local:
        yield lambda **body: local.client.post("/api/v1/explain", **body)


@pytest.mark.parametrize(
    "body",
    [
        {"data": ERROR},
        {"data": ERROR, "content_type": "application/x-www-form-urlencoded"},
        {"data": ERROR.encode("utf-16")},
        {"json": {"text": ERROR}},
        {"json": {"level": "error", "message": ERROR}},
        {"data": f'{{"text": "starting"}}\n{{"text": "{ERROR.strip()}"}}\n'},
    ],
    ids=["raw", "as curl sends it", "utf-16", "wrapped", "a JSON log", "a log of texts"],
)
def test_a_reader_gets_findings(post, body):
    assert [finding["kind"] for finding in post(**body).json["findings"]] == ["invalid_ordinal"]


def test_healthy_text_gets_an_empty_list(post):
    assert post(data="step 1 loss 0.5").json == {"findings": []}


def test_two_megabytes_are_read_and_more_are_refused(post):
    body = ERROR.rjust(2 * 1024 * 1024)
    assert post(data=body).json["findings"]
    refusal = post(data=body + " ")
    assert refusal.status_code == 413
    assert "too large" in refusal.text
    assert "2 MiB" in refusal.text


@pytest.mark.parametrize(("data", "cause"), [(bytes(range(256)) * 9, "binary"), ('{"text": 5}', "text must be text")])
def test_a_bad_body_is_refused_with_its_cause(post, data, cause):
    refusal = post(data=data)
    assert refusal.status_code == 400
    assert cause in refusal.text


def test_a_daemon_does_not_load_the_catalog_until_asked():
    program = "import sys, gpuwatch.server.routes.explain; sys.exit('gpuwatch.explain' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 0
