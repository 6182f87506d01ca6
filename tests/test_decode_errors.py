"""No decoder's own error reaches a user, from a route or from a command."""

import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from click.testing import CliRunner

from gpuwatch.cli.main import main
from tests.support.app import AS_ADMIN, local_app

RAW = re.compile(r"Expected `|`\$|Object (missing|contains)|Invalid (enum )?value|malformed|truncated|codec|Traceback")


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with local_app(tmp_path_factory.mktemp("hub"), role="hub") as local:
        yield local.client


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("limit=many", "limit must be a whole number from 1 to 1000"),
        ("limit=0", "limit must be a whole number from 1 to 1000"),
        ("severity=bad", "severity must be one of critical, info, warning"),
        ("since=yesterday", "since must be a number"),
        ("until=nan", "until must be a finite number"),
        ("q=" + "x" * 301, "q must be text of at most 300 characters"),
    ],
)
def test_a_bad_parameter_is_named_with_what_it_takes(client, query, message):
    assert client.get(f"/api/v1/alerts?{query}").json == {"error": f"Bad parameter: {message}."}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "it is empty or cut off"),
        (b"node=a", "it is not valid JSON near byte"),
        (b"[]", "it must be a set of named fields"),
        (b'{"reason": "\xff"}', "it is not UTF-8"),
        (b'{"reason": "a"}', "duration is missing; it must be a number or text"),
        (b'{"duration": 1e999}', "duration must be a number or text"),
        (b'{"node": ["a"]}', "node must be text of 1 to 300 characters"),
        (b'{"nodes": "a"}', "nodes is not a known field; the fields are alert_id, alert_scope, node, "),
    ],
)
def test_a_bad_body_is_named_with_what_it_takes(client, body, message):
    error = client.post("/api/v1/silences", data=body, headers=AS_ADMIN).json["error"]
    assert error.startswith(f"Bad JSON body: {message}")


def test_no_parameter_of_any_route_gives_a_raw_error(client):
    errors = [
        client.get(re.sub("{.*?}", "x", path), query_string={parameter["name"]: value}).json
        for path, methods in client.get("/api/v1/openapi.json").json["paths"].items()
        for parameter in methods.get("get", {}).get("parameters", ())
        for value in ("?", "-1", "9" * 400)
        if parameter["in"] == "query"
    ]
    refusals = [error["error"] for error in errors if error and "error" in error]
    assert len(refusals) > 100
    assert [text for text in refusals if RAW.search(text) or "another type" in text or "Its log" in text] == []


@pytest.mark.parametrize(
    ("status", "media_type", "body"),
    [
        (200, "text/html", b"<html>Log in</html>"),
        (200, "text/plain", b"Log in"),
        (200, "application/json", b'{"rows": ['),
        (200, "application/json", b'{"status": "\xff"}'),
        (200, "application/json", b"[]"),
        (200, "application/json", b'{"status": "ok"}'),
        (502, "text/html", b"<html>Bad Gateway</html>"),
        (403, "application/json", b'{"error": {"code": 403}}'),
    ],
)
def test_every_command_says_when_something_else_answers(status, media_type, body):
    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(status)
            self.send_header("Content-Type", media_type)
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_DELETE = do_GET

    commands = (
        "status; check; cards; cards 1324; report; report --job 7; release; notify log; silence list; silence end 1; "
        "silence add --node a --reason b; maintenance list; maintenance end a; maintenance add a --reason b"
    )
    with HTTPServer(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        results = {name: CliRunner().invoke(main, [*name.split(), "--url", url]) for name in commands.split("; ")}
        server.shutdown()
    for name, result in results.items():
        assert result.exit_code == 2, (name, result.exception)
        assert url in result.output and re.search("not (as )?gpuwatch", result.output), (name, result.output)
        assert not RAW.search(result.output), name
