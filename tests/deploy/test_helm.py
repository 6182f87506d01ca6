"""The chart, installed into a real Kubernetes API server. No kubelet runs, so no pod starts."""

import base64
import json
import os
import subprocess
from contextlib import ExitStack

import pytest

from gpuwatch import __version__
from gpuwatch.config.load import load_settings
from tests.support.system import ROOT, free_port, need_program, wait_for

CHART = ROOT / "deploy/helm/gpuwatch"
# Only the kind: the API server has no schema to check the PodMonitor's fields against.
POD_MONITORS = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "podmonitors.monitoring.coreos.com"},
    "spec": {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"plural": "podmonitors", "kind": "PodMonitor"},
        "versions": [{
            "name": "v1", "served": True, "storage": True,
            "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
        }],
    },
}  # fmt: skip


@pytest.fixture
def cluster(tmp_path):
    """Runs kubectl or helm against an API server on loopback."""
    etcd, peers, port = (free_port() for _ in range(3))
    env = os.environ | {"KUBECONFIG": str(tmp_path / "kubeconfig"), "HOME": str(tmp_path)}

    def run(program, *arguments, check=True, **options):
        command = [need_program(program), *map(str, arguments)]
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, **options)
        assert done.returncode == 0 or not check, done.stderr
        return done

    run("openssl", "genrsa", "-out", "sa.key", "2048")
    (tmp_path / "tokens.csv").write_text("test-token,admin,1,system:masters\n")
    servers = [
        f"etcd --data-dir etcd --unsafe-no-fsync --listen-client-urls http://127.0.0.1:{etcd}"
        f" --advertise-client-urls http://127.0.0.1:{etcd} --listen-peer-urls http://127.0.0.1:{peers}",
        f"kube-apiserver --etcd-servers=http://127.0.0.1:{etcd} --bind-address=127.0.0.1 --secure-port={port}"
        " --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir=certs --token-auth-file=tokens.csv"
        " --authorization-mode=RBAC --allow-privileged --service-account-key-file=sa.key"
        " --service-account-signing-key-file=sa.key --service-account-issuer=https://127.0.0.1"
        " --service-cluster-ip-range=10.0.0.0/24",
    ]
    with ExitStack() as stack, (tmp_path / "log").open("wb") as log:
        for program, *arguments in map(str.split, servers):
            server = stack.enter_context(
                subprocess.Popen([need_program(program), *arguments], cwd=tmp_path, stderr=log)
            )
            stack.callback(server.kill)
        where = [f"--server=https://127.0.0.1:{port}", f"--certificate-authority={tmp_path}/certs/apiserver.crt"]
        wait_for((tmp_path / "certs/apiserver.crt").exists, 120)
        run("kubectl", "config", "set-cluster", "test", *where)
        run("kubectl", "config", "set-credentials", "test", "--token=test-token")
        run("kubectl", "config", "set-context", "test", "--cluster=test", "--user=test")
        run("kubectl", "config", "use-context", "test")
        wait_for(lambda: run("kubectl", "get", "--raw", "/readyz", check=False).returncode == 0, 120)
        yield run


def settings_of(pod, objects, tmp_path):
    """What gpuwatch would make of this pod's variables and config file."""
    (container,) = pod["containers"]
    environ = {}
    for variable in container["env"]:
        key = variable.get("valueFrom", {}).get("secretKeyRef", {}).get("key")
        value = base64.b64decode(objects["Secret"]["data"].get(key, "")).decode() if key else variable.get("value", "x")
        environ[variable["name"]] = value.replace("$(POD_IP)", "127.0.0.1")
    (tmp_path / "pod.toml").write_text(objects["ConfigMap"]["data"][container["args"][-1].rpartition("/")[2]])
    return load_settings(tmp_path / "pod.toml", environ=environ)


def test_the_api_server_accepts_the_chart_and_gpuwatch_accepts_its_settings(cluster, tmp_path):
    def install(*values):
        options = [f"--set={value}" for value in ("image.repository=localhost/gpuwatch", *values)]
        manifest = cluster("helm", "template", "trial", CHART, *options).stdout
        cluster("kubectl", "create", "--dry-run=server", "--validate=strict", "-f-", input=manifest)
        cluster("helm", "upgrade", "--install", "gpuwatch", CHART, *options)
        kinds = "daemonset,statefulset,service,configmap,secret,podmonitor"
        found = cluster("kubectl", "get", kinds, "-l", "app.kubernetes.io/name=gpuwatch", "-o", "json").stdout
        return {item["kind"]: item for item in json.loads(found)["items"]}

    cluster("kubectl", "apply", "-f-", input=json.dumps(POD_MONITORS))
    cluster("kubectl", "wait", "--for=condition=established", "crd/podmonitors.monitoring.coreos.com")
    first = install(
        "agent.config.metrics.dcgm=true", "hub.config.hub.max_nodes=7", "hub.externalUrl=https://example.org"
    )
    agent_pod, hub_pod = (first[kind]["spec"]["template"]["spec"] for kind in ("DaemonSet", "StatefulSet"))
    assert agent_pod["hostPID"] and "nvidia.com/gpu" not in str(agent_pod["containers"][0]["resources"])
    assert hub_pod["securityContext"]["runAsNonRoot"] and first["StatefulSet"]["spec"]["volumeClaimTemplates"]
    assert hub_pod["containers"][0]["image"].endswith(f":{__version__}")
    agent, hub = (settings_of(pod, first, tmp_path) for pod in (agent_pod, hub_pod))
    assert agent.agent.hub == f"http://{first['Service']['metadata']['name']}:9481"
    assert agent.server.ingest_token == hub.server.ingest_token is not None
    assert (agent.server.token, agent.metrics.dcgm, hub.hub.max_nodes) == (None, True, 7)

    second = install("hub.enabled=false", "podMonitor.enabled=true", "agent.privileged=true")
    assert second.keys() == {"DaemonSet", "ConfigMap", "Secret", "PodMonitor"}
    assert second["Secret"]["data"] == first["Secret"]["data"]
