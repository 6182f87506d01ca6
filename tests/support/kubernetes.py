"""A real Kubernetes API server on loopback. No kubelet or controller runs, so no pod starts."""

import os
import subprocess
from contextlib import ExitStack, contextmanager

from tests.support.system import free_port, need_program, wait_for


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.port = free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        self.certificate = folder / "certs/apiserver.crt"

    def run(self, program, *arguments, check=True, **options):
        """Runs kubectl or helm as the cluster's admin."""
        env = os.environ | {"KUBECONFIG": str(self.folder / "kubeconfig"), "HOME": str(self.folder)}
        command = [need_program(program), *map(str, arguments)]
        done = subprocess.run(command, env=env, cwd=self.folder, capture_output=True, text=True, **options)
        assert done.returncode == 0 or not check, done.stderr
        return done


@contextmanager
def api_server(folder, without="ServiceAccount"):
    """`without` is an admission plugin to turn off. The default one refuses pods until a controller has run."""
    cluster, etcd, peers = Cluster(folder), free_port(), free_port()
    cluster.run("openssl", "genrsa", "-out", "sa.key", "2048")
    (folder / "tokens.csv").write_text("test-token,admin,1,system:masters\n")
    servers = [
        f"etcd --data-dir etcd --unsafe-no-fsync --listen-client-urls http://127.0.0.1:{etcd}"
        f" --advertise-client-urls http://127.0.0.1:{etcd} --listen-peer-urls http://127.0.0.1:{peers}",
        f"kube-apiserver --etcd-servers=http://127.0.0.1:{etcd} --bind-address=127.0.0.1 --secure-port={cluster.port}"
        " --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir=certs --token-auth-file=tokens.csv"
        " --authorization-mode=RBAC --allow-privileged --service-account-key-file=sa.key"
        " --service-account-signing-key-file=sa.key --service-account-issuer=https://127.0.0.1"
        f" --service-cluster-ip-range=10.0.0.0/24 --disable-admission-plugins={without}",
    ]
    with ExitStack() as stack, (folder / "log").open("wb") as log:
        for program, *arguments in map(str.split, servers):
            server = stack.enter_context(subprocess.Popen([need_program(program), *arguments], cwd=folder, stderr=log))
            stack.callback(server.kill)
        where = [f"--server={cluster.url}", f"--certificate-authority={cluster.certificate}"]
        wait_for(cluster.certificate.exists, 120)
        cluster.run("kubectl", "config", "set-cluster", "test", *where)
        cluster.run("kubectl", "config", "set-credentials", "test", "--token=test-token")
        cluster.run("kubectl", "config", "set-context", "test", "--cluster=test", "--user=test")
        cluster.run("kubectl", "config", "use-context", "test")
        wait_for(lambda: cluster.run("kubectl", "get", "--raw", "/readyz", check=False).returncode == 0, 120)
        yield cluster
