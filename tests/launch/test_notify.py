"""`gpuwatch run --notify`, and what users ask of the agent without a token."""

import os
import socket

import pytest

from gpuwatch.cli import own_requests
from gpuwatch.collect.accounts import user_name
from gpuwatch.collect.proofs import own_proof, proven_user
from gpuwatch.config.leases import LeaseSettings
from gpuwatch.config.settings import Settings
from tests.support.daemons import Daemon
from tests.support.mail import MailServer
from tests.support.receivers import MockWebhook
from tests.support.system import run_gpuwatch

ME = user_name(os.geteuid())
ANYONE = {"GPUWATCH_EMAIL_SKIP_USERS": ""}  # the tests may run as root


def test_the_hub_mails_a_user_who_has_no_secret_until_they_opt_out(rig, tmp_path):
    tokens = {"GPUWATCH_INGEST_TOKEN": "ingest-token-of-the-tests", "GPUWATCH_READ_TOKEN": "read-token-of-the-tests"}
    with MailServer() as server, MockWebhook() as slack:
        receivers = server.variables | ANYONE | {"GPUWATCH_SLACK_WEBHOOK": slack.url}
        with (
            Daemon("hub", tmp_path / "hub", env=tokens | receivers) as hub,
            Daemon("agent", tmp_path / "agent", "--hub", hub.url, "--node", "n1", env=rig.env | tokens) as agent,
        ):
            # With a home of its own, the command does not find the agent's token.
            home = {name: str(tmp_path / "home") for name in ("HOME", "XDG_STATE_HOME", "XDG_DATA_HOME")}
            env = home | {"GPUWATCH_LISTEN": f"127.0.0.1:{agent.port}"}
            script = "echo 'hf_private RuntimeError: CUDA error: invalid device ordinal' >&2; exit 3"
            result = rig.run("--notify", "--", "sh", "-c", script, env=env)
            assert result.returncode == 3 and "--notify: passed on to the hub" in result.stderr
            mail = server.wait_for(ME)
            assert mail["Subject"].startswith("[gpuwatch] sh exited with status 3") and mail["Subject"].endswith("n1")
            assert "Likely cause: No GPU with that number" in mail.text and "hf_private" not in mail.text

            unproven = agent.request("POST", "/api/v1/own/mail", json={"proof": "made up", "wanted": False})
            assert unproven.status == 403
            assert f"{ME} gets no more mail" in run_gpuwatch("notify", "off", env=rig.env | env).stdout
            assert rig.run("--notify", "--", "true", env=env).returncode == 0
            assert f"{ME}: true finished" in slack.wait_for(1)[0].text
    assert len(server.mails) == 1 and not list(rig.folder.iterdir())


@pytest.fixture
def notify(tmp_path, monkeypatch):
    """Notifies with these variables where no agent runs, and returns what the user is told."""

    def notify(**variables):
        own = {"GPUWATCH_LEASES_DIR": str(tmp_path), "GPUWATCH_LISTEN": f"127.0.0.1:{no_agent.getsockname()[1]}"}
        for name, value in (own | variables).items():
            monkeypatch.setenv(name, value)
        said = []
        own_requests.notify_of_run("train.py finished after 2 h", ["Peak memory 3 GiB."], False, None, said.append)
        return said[0]

    monkeypatch.setattr("gpuwatch.cli.client.running_daemons", lambda folders: [])
    with socket.socket() as no_agent:
        no_agent.bind(("127.0.0.1", 0))
        yield notify


def test_without_an_agent_the_users_own_settings_are_used(notify):
    assert "nothing was sent: no agent answers on this node" in notify()
    with MockWebhook() as slack, MailServer() as server:
        assert notify(GPUWATCH_SLACK_WEBHOOK=slack.url) == "--notify: sent by slack"
        assert notify(**server.variables, **ANYONE) == "--notify: sent by email"
    assert f"{ME}: train.py finished" in slack.wait_for(1)[0].text and "Peak memory 3 GiB." in server.to(ME)[0].text
    assert "connection refused" in notify()


def test_a_silent_server_is_not_waited_for(notify, monkeypatch):
    monkeypatch.setattr(own_requests, "_MAX_NOTIFY_SECONDS", 0.2)
    server = MailServer()
    with socket.create_server(("127.0.0.1", server.port)):
        assert "gave up" in notify(**server.variables, **ANYONE)


def test_a_proof_holds_only_while_its_own_file_is_there(tmp_path):
    settings = Settings(leases=LeaseSettings(dir=str(tmp_path)))
    with own_proof(settings) as secret:
        (file,) = tmp_path.iterdir()
        assert proven_user(secret, settings) == ME
        assert secret not in file.name + file.read_text()
        file.write_text("")
        assert proven_user(secret, settings) is None
        file.unlink()
        file.mkdir()
        assert proven_user(secret, settings) is None
        file.rmdir()
    assert proven_user(secret, settings) is None
