"""The chart, installed into a real Kubernetes API server. No kubelet runs, so no pod starts."""

import base64
import json
import shutil

import pytest

from gpuwatch import __version__
from gpuwatch.config.load import load_settings
from tests.support.system import ROOT

CHART = ROOT / "deploy/helm/gpuwatch"
PLATFORMS = sorted(path.stem for path in (CHART / "platforms").iterdir())
IMAGE = "--set=image.repository=localhost/gpuwatch"


@pytest.fixture(scope="module", autouse=True)
def prometheus_operator_kinds(cluster):
    """Only the kinds: the API server has no schema to check their fields against."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    for kind in ("PodMonitor", "PrometheusRule"):
        definition = {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{kind.lower()}s.monitoring.coreos.com"},
            "spec": {
                "group": "monitoring.coreos.com",
                "scope": "Namespaced",
                "names": {"plural": f"{kind.lower()}s", "kind": kind},
                "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
            },
        }
        cluster.run("kubectl", "apply", "-f-", input=json.dumps(definition))
    cluster.run("kubectl", "wait", "--for=condition=established", "crd", "--all")


def accepted(cluster, *options, chart=CHART):
    """The chart's objects by kind and name, as the API server would store them."""
    manifest = cluster.run("helm", "template", "trial", chart, IMAGE, *options).stdout
    create = ["create", "--dry-run=server", "--validate=strict", "-f-", "-o", "jsonpath={@}{'\\n'}"]
    objects = map(json.loads, cluster.run("kubectl", *create, input=manifest).stdout.splitlines())
    return {
        (each["kind"], each["metadata"]["name"].removeprefix("trial-gpuwatch").lstrip("-")): each for each in objects
    }


def agent_of(objects):
    """The pod's annotations, its spec and its first container."""
    template = objects["DaemonSet", "agent"]["spec"]["template"]
    return template["metadata"]["annotations"], template["spec"], template["spec"]["containers"][0]


def runs_on(pod, labels):
    """Whether the DaemonSet controller keeps the pod on a node with these labels."""
    (term,) = pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    operators = {
        "Exists": lambda each: each["key"] in labels,
        "NotIn": lambda each: labels.get(each["key"]) not in each["values"],
    }
    selected = pod.get("nodeSelector", {}).items() <= labels.items()
    return selected and all(operators[each["operator"]](each) for each in term["matchExpressions"])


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
        cluster.run("helm", "upgrade", "--install", "gpuwatch", CHART, IMAGE, *(f"--set={value}" for value in values))
        kinds = "daemonset,statefulset,service,configmap,secret,podmonitor"
        found = cluster.run("kubectl", "get", kinds, "-l", "app.kubernetes.io/instance=gpuwatch", "-o", "json").stdout
        return {item["kind"]: item for item in json.loads(found)["items"]}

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
    assert agent.kubernetes.api_server == "in-cluster"

    second = install("hub.enabled=false", "podMonitor.enabled=true", "agent.privileged=true")
    assert second.keys() == {"DaemonSet", "ConfigMap", "Secret", "PodMonitor"}
    assert second["Secret"]["data"] == first["Secret"]["data"]


@pytest.mark.parametrize("platform", PLATFORMS)
def test_each_platform_reaches_the_driver_and_gives_way_to_a_driver_upgrade(cluster, platform):
    annotations, pod, container = agent_of(accepted(cluster, "-f", CHART / f"platforms/{platform}.yaml"))
    security, env = container["securityContext"], {each["name"]: each.get("value") for each in container["env"]}
    folders = {volume["name"]: volume.get("hostPath", {}).get("path") for volume in pod["volumes"]}
    mounts = {mount["mountPath"]: folders[mount["name"]] for mount in container["volumeMounts"]}
    ways = {
        "runtime class": pod.get("runtimeClassName") == "nvidia",
        "annotation": annotations.get(f"nvidia.cdi.k8s.io/container.{container['name']}")
        == "management.nvidia.com/gpu=all",
        "host folder": mounts.get(env.get("LD_LIBRARY_PATH", "").removesuffix("/lib64"))
        == "/home/kubernetes/bin/nvidia",
        "privileged": security.get("privileged"),
        "SYS_ADMIN": "SYS_ADMIN" in security.get("capabilities", {}).get("add", ()),
    }
    assert [way for way, taken in ways.items() if taken] == {
        "gpu-operator": ["runtime class"],
        "gpu-operator-before-26.7": ["runtime class"],
        "gpu-operator-nri": ["annotation"],
        "gke": ["host folder", "privileged"],
        "eks": [],
        "eks-bottlerocket": ["SYS_ADMIN"],
    }[platform]
    assert "/tmp" in mounts and security["appArmorProfile"] == {"type": "Unconfined"}

    operands = [f"nvidia.com/gpu.deploy.{name}" for name in ("client", "dcgm-exporter", "device-plugin")]
    node = {"nvidia.com/gpu.present": "true", "cloud.google.com/gke-accelerator": "nvidia-l4"}
    states = "true", "paused-for-driver-upgrade", "paused-for-mig-change"
    assert [runs_on(pod, node | dict.fromkeys(operands, state)) for state in states] == [True, False, False]
    assert not runs_on(pod, {})


def test_the_values_of_0_1_0_are_enough_on_an_old_cluster(cluster, tmp_path):
    """`helm upgrade --reuse-values` gives the new templates the old values, without the new defaults."""
    chart = shutil.copytree(CHART, tmp_path / "chart")
    shutil.copy(ROOT / "tests/deploy/values-0.1.0.yaml", chart / "values.yaml")
    annotations, pod, container = agent_of(accepted(cluster, "--kube-version=1.25.0", chart=chart))
    assert annotations["container.apparmor.security.beta.kubernetes.io/agent"] == "unconfined"
    assert "appArmorProfile" not in container["securityContext"] and pod["automountServiceAccountToken"] is False
    assert runs_on(pod, {}) and not runs_on(pod, {"nvidia.com/gpu.deploy.device-plugin": "paused-for-driver-upgrade"})


def test_the_packaged_chart_has_every_extra(cluster, tmp_path):
    extras = {
        "extraVolumes": [{"name": "site", "emptyDir": {}}],
        "extraVolumeMounts": [{"name": "site", "mountPath": "/site"}],
        "initContainers": [{"name": "before", "image": "localhost/before"}],
        "sidecars": [{"name": "beside", "image": "localhost/beside"}],
        "podAnnotations": {"example.org/note": "a: b"},
        "podLabels": {"team": "infra"},
    }
    values = {
        "agent": extras,
        "hub": extras | {"service": {"ipFamilyPolicy": "PreferDualStack"}},
        "ingress": {"enabled": True, "host": "example.org", "path": "/gpus", "tlsSecret": "tls", "className": "nginx"},
        "prometheusRule": {"enabled": True},
        "dashboards": {"enabled": True},
    }
    (tmp_path / "values.json").write_text(json.dumps(values))
    cluster.run("helm", "package", CHART, "--destination", tmp_path)
    objects = accepted(cluster, "-f", tmp_path / "values.json", chart=next(tmp_path.glob("*.tgz")))

    for key in (("DaemonSet", "agent"), ("StatefulSet", "hub")):
        metadata, pod = (objects[key]["spec"]["template"][part] for part in ("metadata", "spec"))
        assert [each["name"] for each in pod["initContainers"] + pod["containers"]] == ["before", key[1], "beside"]
        assert pod["containers"][0]["volumeMounts"][-1]["mountPath"] == "/site"
        assert (metadata["annotations"]["example.org/note"], metadata["labels"]["team"]) == ("a: b", "infra")
    assert {"name": "GPUWATCH_EXTERNAL_URL", "value": "https://example.org/gpus"} in pod["containers"][0]["env"]
    assert objects["Service", "hub"]["spec"]["ipFamilyPolicy"] == "PreferDualStack"
    (path,) = objects["Ingress", "hub"]["spec"]["rules"][0]["http"]["paths"]
    assert (path["path"], path["backend"]["service"]["name"]) == ("/gpus", "trial-gpuwatch-hub")

    for file in (ROOT / "deploy/grafana/dashboards").iterdir():
        config_map = objects["ConfigMap", f"grafana-{file.stem}"]
        assert list(config_map["data"].values()) == [file.read_text()]
        assert config_map["metadata"]["labels"]["grafana_dashboard"] == "1"
    rules = objects["PrometheusRule", ""]["spec"]
    assert [group["name"] for group in rules["groups"]] == [
        "gpuwatch-recording",
        "gpuwatch-draining",
        "gpuwatch-health",
    ]
    (tmp_path / "rules.json").write_text(json.dumps(rules))
    cluster.run("promtool", "check", "rules", tmp_path / "rules.json")


def test_node_problem_detector_gets_its_plugin_and_its_rights_only_when_asked_for(cluster):
    assert "nodes/status" not in json.dumps(list(accepted(cluster).values()))
    objects = accepted(cluster, "--set=nodeProblemDetector.enabled=true")
    _, pod, agent = agent_of(objects)
    (mount,) = pod["containers"][1]["volumeMounts"]
    files = objects["ConfigMap", "node-problem"]["data"]
    (rule,) = json.loads(files["monitor.json"])["rules"]
    assert (rule["path"], rule["args"]) == (f"{mount['mountPath']}/check", [str(agent["ports"][0]["containerPort"])])
    assert files["check"] == (CHART / "files/node-problem-check").read_text()
    (volume,) = (each for each in pod["volumes"] if each["name"] == mount["name"])
    assert volume["configMap"]["defaultMode"] == 0o555
    assert "nodes/status" in json.dumps(list(objects.values()))
