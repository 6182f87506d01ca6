import re

import jsonschema
import pytest
from openapi_spec_validator import validate

from tests.support.app import local_app
from tests.support.system import RECORDINGS


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    with local_app(tmp_path_factory.mktemp("hub"), role="hub") as local:
        local.play(RECORDINGS / "memory/card-leak.jsonl.gz", node="node-02")
        local.play(RECORDINGS / "placement/darknet.jsonl.gz", 60)
        yield local


@pytest.fixture(scope="module")
def document(local):
    return local.client.get("/api/v1/openapi.json").json


def test_the_document_is_valid_and_describes_every_operation(document):
    validate(document)
    assert all(operation["summary"] for path in document["paths"].values() for operation in path.values())


def test_it_lists_exactly_the_routes_that_the_app_has(local, document):
    served = {
        (method.lower(), re.sub(r"<(?:\w+:)?(\w+)>", r"{\1}", rule.rule))
        for rule in local.app.url_map.iter_rules()
        for method in rule.methods - {"HEAD", "OPTIONS"}
        if rule.endpoint not in ("page", "static")
    }
    assert served == {(method, path) for path, operations in document["paths"].items() for method in operations}


def test_real_answers_fit_their_schemas(local, document):
    alert = local.client.get("/api/v1/alerts?kind=stray_context").json["alerts"][0]
    known = {"name": "node-01", "node": "node-01", "job_id": alert["job"]["id"], "alert_id": alert["id"]}
    checked = 0
    for path, operations in document["paths"].items():
        answers = operations.get("get", {}).get("responses", {})
        response = local.client.get(re.sub(r"{(\w+)}", lambda part: known.get(part[1], "absent"), path))
        content = answers.get(str(response.status_code), answers.get("default", {})).get("content", {})
        if schema := content.get(response.mimetype, {}).get("schema"):
            assert response.status_code < 500, path
            jsonschema.validate(response.json, schema | {"components": document["components"]})
            checked += response.status_code == 200
    assert checked >= 12


def test_no_schema_is_named_after_an_internal_module(document):
    """msgspec falls back to that when two structs share a name, and generated clients would then depend on it."""
    assert [name for name in document["components"]["schemas"] if not name.isalnum()] == []
