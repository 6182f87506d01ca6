"""A hub says so when its config holds settings that only an agent reads, and the reverse."""

import pytest

from tests.support.daemons import Daemon
from tests.support.system import run_gpuwatch, wait_for

FOR_AGENTS = 'agent.interval = 5\nplacement.idle_after = "1h"\npolicy.reserved = [{gpus = [0], users = ["user1"]}]\n'
WARNING = "a hub ignores agent.interval, policy.reserved, placement.idle_after:"


@pytest.fixture(autouse=True)
def default_leases_dir(monkeypatch):
    monkeypatch.delenv("GPUWATCH_LEASES_DIR")


def test_the_config_command_warns_for_a_hubs_file_and_not_for_an_agents(tmp_path):
    def check(text):
        (path := tmp_path / "config.toml").write_text(text)
        result = run_gpuwatch("config", path)
        assert result.returncode == 0 and "[policy]\n# Only an agent reads" in result.stdout
        return result.stderr

    assert WARNING in check(FOR_AGENTS + "[hub]")
    assert WARNING in check(FOR_AGENTS + 'server.ingest_token = "for-the-agents"')
    assert check(FOR_AGENTS) == check("straggler.after = 60") == ""
    assert "an agent with a hub ignores [straggler]" in check('straggler.after = 60\nagent.hub = "http://hub:9481"')


def test_a_hub_warns_at_start_and_at_a_reload(tmp_path):
    with Daemon("hub", tmp_path, config=FOR_AGENTS) as hub:
        assert WARNING in hub.log
        hub.reload("health.ignore_xids = [13]")
        wait_for(lambda: "reloaded" in hub.log)
        assert "a hub ignores health.ignore_xids:" in hub.log
        hub.reload("hub.max_nodes = 10")
        wait_for(lambda: hub.log.count("reloaded") == 2)
        assert hub.log.count("a hub ignores") == 2
