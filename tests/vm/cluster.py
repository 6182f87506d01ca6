"""A Kubernetes cluster of one node. The kubelet runs in the guest, and the control plane, which is slow there, here."""

import json
import subprocess
from contextlib import ExitStack, contextmanager

from tests.support.kubernetes import api_server
from tests.support.system import need_program
from tests.vm.device_plugin import device_plugin

API_SERVICE, DNS_SERVICE = "10.0.0.1", "10.0.0.10"  # no kube-proxy runs, so these are addresses of the guest itself
_CONTROLLERS = (
    "daemonset,statefulset,deployment,replicaset,job,garbagecollector,"
    "serviceaccount,root-ca-cert-publisher,persistentvolume-binder,endpointslice"
)


def apply(cluster, *objects):
    cluster.run("kubectl", "apply", "-f-", input=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))


def get(cluster, *arguments):
    return json.loads(cluster.run("kubectl", "get", "--all-namespaces", "-o", "json", *arguments).stdout)["items"]


def resolve(guest, name, address):
    guest.run(f"echo {address} {name} >> /run/cluster-hosts", "systemctl kill --signal HUP cluster-dns")


@contextmanager
def one_node_cluster(guest, folder):
    with ExitStack() as stack:
        # No controller removes the taint that the plugin would put on a new node.
        cluster = stack.enter_context(api_server(folder, without="TaintNodesByCondition"))
        log = stack.enter_context((folder / "controllers.log").open("wb"))
        for program, *arguments in (
            ["kube-scheduler"],
            ["kube-controller-manager", f"--controllers={_CONTROLLERS}", f"--root-ca-file={cluster.certificate}"],
        ):
            arguments += [f"--kubeconfig={folder}/kubeconfig", "--secure-port=0", "--leader-elect=false"]
            stack.callback(stack.enter_context(subprocess.Popen([need_program(program), *arguments], stderr=log)).kill)

        guest.run(*(f"ip address replace {address}/32 dev lo" for address in (API_SERVICE, DNS_SERVICE)))
        stack.enter_context(guest.forwarding("-R", f"{API_SERVICE}:443", f"127.0.0.1:{cluster.port}"))
        kubeconfig = cluster.run("kubectl", "config", "view", "--flatten").stdout
        guest.write("/etc/kubernetes/kubeconfig", kubeconfig.replace(cluster.url, f"https://{API_SERVICE}"))
        stack.callback(_stop_node, guest)
        guest.run(
            "iptables --policy FORWARD ACCEPT",  # Docker, if it has run in this guest, drops traffic between pods
            ": > /run/cluster-hosts",
            "systemd-run --unit cluster-dns dnsmasq --keep-in-foreground --bind-interfaces --no-resolv --local=/#/"
            f" --listen-address {DNS_SERVICE} --addn-hosts /run/cluster-hosts",
            "systemctl start kubelet",
        )
        guest.wait("the node", lambda: get(cluster, "nodes"))
        stack.enter_context(device_plugin(guest))
        guest.wait("its GPUs", lambda: get(cluster, "nodes")[0]["status"]["allocatable"].get("nvidia.com/gpu") == "4")
        yield cluster


def _stop_node(guest):
    guest.run(
        "systemctl stop kubelet cluster-dns",
        "ctr --namespace k8s.io tasks list --quiet | xargs -r ctr --namespace k8s.io tasks delete --force || true",
        "systemctl stop containerd",
        "findmnt --list --noheadings --output TARGET | grep ^/var/lib/kubelet/ | xargs -r umount || true",
        "rm -rf /var/lib/kubelet /var/log/{pods,containers} /var/lib/gpuwatch /srv/volume",
    )
