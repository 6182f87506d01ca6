"""Sign-in through a real nginx, with TLS and a sub-path; admins by group; and private command lines."""

import contextlib
import gzip
import re
import socket
import subprocess

import msgspec
import pytest
import trustme
import urllib3

from gpuwatch.collect.recordings import read_recording
from gpuwatch.config.daemon import ServerSettings
from gpuwatch.config.settings import Settings
from gpuwatch.config.values import Secret
from gpuwatch.server.routes import SHARED_ROUTES
from tests.collect.support import HEADER, frame, gpu, held
from tests.nvml_stub.node import StubNode
from tests.support.app import AS_ADMIN, local_app
from tests.support.daemons import Daemon
from tests.support.system import RECORDINGS, ROOT, free_port, need_program, wait_for

SECRET, CANARY = "what-only-the-proxy-knows", "--idea=unpublished"
NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    map $remote_user $groups {{ boss "staff, gpu-admins"; default ""; }}
    server {{
        listen 127.0.0.1:{port} ssl;
        ssl_certificate tls.pem; ssl_certificate_key tls.pem;
        {location}
    }}
}}
"""


def documented(language):
    section = (ROOT / "docs/security.md").read_text().partition("## Behind a reverse proxy")[2]
    return re.search(rf"```{language}\n(.*?)```", section, re.DOTALL)[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_the_documented_nginx_signs_people_in_and_names_admins_by_group(tmp_path):
    nginx, port, authority = need_program("nginx"), free_port(), trustme.CA()
    base = f"https://127.0.0.1:{port}/gpus"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "tls.pem")
    (tmp_path / "htpasswd").write_text("".join(f"{name}:{{PLAIN}}pw\n" for name in ("boss", "ann")))
    (tmp_path / "proxy-secret").write_text(SECRET)
    config = documented("toml").replace("https://intranet.example.org/gpus", base)
    job = {"pid": 7, "command": ["train", CANARY]}
    http = urllib3.PoolManager(retries=False, timeout=30, ca_cert_data=authority.cert_pem.bytes().decode())

    def ask(user, path, method="GET", headers=None, **options):
        login = urllib3.make_headers(basic_auth=f"{user}:pw") if user else {}
        headers = {**login, "X-Requested-With": "gpuwatch", **(headers or {})}
        return http.request(method, base + path, headers=headers, **options)

    with contextlib.ExitStack() as stack:
        node = stack.enter_context(StubNode(HEADER, [frame(gpu(0, held(7)), processes=[job])]))
        env = node.env | {"GPUWATCH_TOKEN": "the-write-token-of-this-test"}
        agent = stack.enter_context(Daemon("agent", tmp_path, env=env, config=config)).wait_ready()
        location = documented("nginx").replace("http://127.0.0.1:9481", agent.url).replace("PROXY_SECRET", SECRET)
        (tmp_path / "nginx.conf").write_text(NGINX.format(port=port, location=location))
        proxy = stack.enter_context(subprocess.Popen([nginx, "-e", "stderr", "-p", tmp_path, "-c", "nginx.conf"]))
        stack.callback(proxy.terminate)
        wait_for(lambda: proxy.poll() is not None or is_listening(port))

        assert ask(None, "/api/v1/session").status == 401
        page = ask("ann", "/nodes/any").data.decode()
        assert 'href="/gpus/"' in page and ask("ann", "/static/main.js").status == 200
        claims = {"X-Forwarded-User": "boss", "X-Forwarded-Groups": "gpu-admins", "X_Forwarded_Groups": "gpu-admins"}
        sessions = [ask("boss", "/api/v1/session").json(), ask("ann", "/api/v1/session", headers=claims).json()]
        assert [(one["user"], one["is_admin"]) for one in sessions] == [("boss", True), ("ann", False)]
        assert agent.request("GET", "/api/v1/jobs", headers=claims).status == 401  # without the proxy's secret
        assert [ask(user, "/api/v1/release", "DELETE").status for user in ("ann", "boss")] == [403, 200]
        assert [CANARY.encode() in ask(user, "/api/v1/jobs").data for user in ("ann", "boss")] == [False, True]


def private_settings():
    proxy = {"trusted_proxies": ("127.0.0.1",), "user_header": "X-User", "proxy_secret": Secret(SECRET)}
    return Settings(server=ServerSettings(private_commands=True, **proxy))


def as_user(name):
    return {"X-User": name, "X-Gpuwatch-Proxy-Secret": SECRET}


def with_canary(path):
    for snapshot in read_recording(path)[1]:
        marked = (
            msgspec.structs.replace(one, command=(*(one.command or ("x",)), CANARY)) for one in snapshot.processes
        )
        yield msgspec.structs.replace(snapshot, processes=tuple(marked))


def test_no_route_shows_a_command_or_its_flags_to_anyone_but_its_user_and_admins(tmp_path):
    with local_app(tmp_path, private_settings()) as local:
        snapshots = list(with_canary(RECORDINGS / "placement/darknet.jsonl.gz"))
        local.feed([each for each in snapshots if each.time <= snapshots[0].time + 60])
        [alert, *_] = local.client.get("/api/v1/alerts", headers=AS_ADMIN).json["alerts"]
        [owner], job = alert["users"], alert["job"]["id"]
        paths = [route.path for route in SHARED_ROUTES if route.method == "GET" and "<" not in route.path]
        details = "nodes/node-01", f"alerts/{alert['id']}", f"jobs/{job}", f"users/{owner}", f"usage/job?id={job}"
        paths += [f"/api/v1/{detail}" for detail in details]

        def shown(headers):
            answers = {path: local.client.get(path, headers=headers) for path in paths}
            assert all(answer.status_code < 500 for answer in answers.values())
            return {path for path, answer in answers.items() if re.search(rf"{CANARY}|-gpus \d", answer.text)}

        expected = {"/api/v1/alerts", "/api/v1/jobs", *paths[-5:]}
        assert shown(AS_ADMIN) >= expected and shown(as_user(owner)) >= expected
        assert shown(as_user("someone")) == shown({}) == set()
        assert local.client.get("/api/v1/alerts").json["alerts"][0]["summary"] == alert["summary"]


def test_a_post_mortems_recording_has_only_the_callers_own_arguments(tmp_path):
    with local_app(tmp_path, private_settings()) as local:
        local.feed(list(with_canary(RECORDINGS / "memory/card-leak.jsonl.gz")))
        [postmortem, *_] = local.client.get("/api/v1/postmortems").json["postmortems"]

        def users_with_arguments(headers):
            answer = local.client.get(f"/api/v1/postmortems/{postmortem['id']}/recording", headers=headers)
            (tmp_path / "got.jsonl").write_bytes(gzip.decompress(answer.data))
            snapshots = read_recording(tmp_path / "got.jsonl")[1]
            return {one.user for snapshot in snapshots for one in snapshot.processes if CANARY in one.command}

        victim = postmortem["victim"]["user"]
        assert users_with_arguments(as_user(victim)) == {victim} <= users_with_arguments(AS_ADMIN)
        assert users_with_arguments(as_user("someone")) == users_with_arguments({}) == set()


@pytest.mark.parametrize(
    ("given", "needs"), [({"groups_header": "G"}, "user_header"), ({"admin_groups": ("a",)}, "groups_header")]
)
def test_groups_that_could_have_no_effect_are_refused(given, needs):
    with pytest.raises(ValueError, match=f"needs {needs}"):
        ServerSettings(**given)
