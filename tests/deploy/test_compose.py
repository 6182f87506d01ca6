"""Compose's own reading of the file. No Docker engine is needed, and none of its containers is started."""

import json
import subprocess
from pathlib import Path

from gpuwatch.config.load import load_settings
from tests.support.system import ROOT, need_program

SECRETS = ["GPUWATCH_TOKEN", "GPUWATCH_READ_TOKEN", "GPUWATCH_INGEST_TOKEN", "GRAFANA_PASSWORD"]


def compose_config(env):
    command = [need_program("docker-compose"), "-f", ROOT / "deploy/compose/compose.yaml", "--env-file", "/dev/null"]
    return subprocess.run([*command, "config", "--format", "json"], env=env, capture_output=True, text=True)


def test_the_file_is_valid_and_its_parts_fit_together():
    done = compose_config({name: name.lower() for name in SECRETS})
    assert done.returncode == 0, done.stderr
    services = json.loads(done.stdout)["services"]
    assert services.keys() == {"agent", "hub", "prometheus", "grafana"}
    agent, hub = (load_settings(environ=services[name]["environment"]).server for name in ("agent", "hub"))
    assert (agent.ingest_token, agent.read_token) == (hub.ingest_token, hub.read_token) != (None, None)
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}
    assert "apparmor=unconfined" in services["agent"]["security_opt"]
    assert "apparmor=unconfined" not in services["hub"]["security_opt"]
    mounts = [
        each for name in ("prometheus", "grafana") for each in services[name]["volumes"] if each["type"] == "bind"
    ]
    assert [any(Path(mount["source"]).iterdir()) for mount in mounts] == [True] * 3


def test_it_does_not_start_without_its_tokens():
    assert "TOKEN" in compose_config({"GRAFANA_PASSWORD": "x"}).stderr
