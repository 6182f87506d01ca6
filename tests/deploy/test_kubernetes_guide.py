"""The Kubernetes guide's commands, run as they are written against a real API server."""

import base64
import json
import tomllib

from tests.support.manual import commands
from tests.support.system import ROOT, need_program


def test_the_kubernetes_guide_installs_the_chart_and_its_upgrade_keeps_the_webhook(cluster):
    for heading in ("Install the chart", "Send alerts to Slack", "Name owners, and mark unfit nodes"):
        for line in commands(heading, page="kubernetes.md"):
            program, arguments = line.split(maxsplit=1)
            cluster.run("bash", "-c", f"cd {ROOT} && {need_program(program)} {arguments}")

    def found(kind, name):
        return json.loads(cluster.run("kubectl", "-n", "gpuwatch", "get", kind, name, "-o", "json").stdout)

    secret, config, agents = found("secret", "gpuwatch"), found("cm", "gpuwatch"), found("ds", "gpuwatch-agent")
    cluster.run("helm", "uninstall", "gpuwatch", "--namespace", "gpuwatch")
    assert base64.b64decode(secret["data"]["slack-webhook"]).startswith(b"https://hooks.slack.com/")
    assert tomllib.loads(config["data"]["agent.toml"]) == {"kubernetes": {"owner_keys": ["example.org/owner"]}}
    assert len(agents["spec"]["template"]["spec"]["containers"]) == 2
