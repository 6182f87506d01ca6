"""Builds the guest's disk: the cached base system, with this tree installed and its images loaded.

Whatever is slow under emulation and needs no kernel of its own is done here, in a chroot.
"""

import functools
import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

from gpuwatch import __version__
from tests.nvml_stub import build as stub
from tests.support.manual import commands
from tests.support.system import ROOT

HERE = Path(__file__).parent
WORK = ROOT / ".vm"
BASE, BUILD, DISK, KEY = WORK / "base", WORK / "build", WORK / "disk.img", WORK / "key"
TREE = BUILD / "root"  # becomes the guest's /
CLONE = "/root/gpuwatch"  # in the guest
DRIVER = "/usr/local/nvidia"  # in the guest and its GPU containers: the stand-in for NVML, and its state
IMAGE = f"registry.example.org/gpuwatch:{__version__}"
# Compose's Prometheus and Grafana cannot be pulled, so these names stand for containers that only sleep.
_SLEEPING_SERVICES = ("prometheus", "grafana")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
    return done.stdout.strip()


def in_chroot(script):
    """It has no network, and whatever it mounts or starts ends with it."""
    private = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--uts"]
    enter = """
        mount --bind "$0" "$0" && cd "$0" && ip link set lo up && mount -t proc proc proc && mount -t tmpfs run run
        mount --rbind /dev dev && mount --rbind /sys sys
        exec env -i HOME=/root PATH=/usr/local/bin:/usr/sbin:/usr/bin chroot . bash -euo pipefail -c "$1"
    """
    return run(*private, "sh", "-ec", enter, TREE, script)


def build():
    _build_base()
    shutil.rmtree(BUILD, ignore_errors=True)
    BUILD.mkdir()
    run("cp", "-a", "--reflink=auto", BASE / "root", TREE)
    _set_up_system()
    _install_driver()
    _install_gpuwatch()
    _load_images()
    DISK.unlink(missing_ok=True)
    run("mke2fs", "-q", "-t", "ext4", "-O", "^metadata_csum", "-E", "lazy_itable_init=0", "-d", TREE, DISK, "8G")
    for name in ("vmlinuz", "initrd.img"):
        shutil.copy(max(TREE.glob(f"boot/{name}-*")), WORK / name)
    shutil.rmtree(BUILD)


def _build_base():
    digest, stamp = hashlib.sha256((HERE / "build-base").read_bytes()).hexdigest(), BASE / "built-from"
    if not stamp.exists() or stamp.read_text() != digest:
        shutil.rmtree(BASE, ignore_errors=True)
        run("unshare", "--mount", HERE / "build-base", BASE)  # so that an interrupted build leaves nothing mounted
        stamp.write_text(digest)


def _set_up_system():
    run("cp", "-r", "--preserve=mode", f"{HERE}/files/.", TREE)
    if not KEY.exists():
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", KEY)
    run("install", "-D", "-m", "600", KEY.with_suffix(".pub"), TREE / "root/.ssh/authorized_keys")
    run("install", "-D", ROOT / ".tools/bin/kubelet", TREE / "usr/local/bin/kubelet")
    run("install", "-D", ROOT / ".tools/bin/docker-compose", TREE / "usr/local/lib/docker/cli-plugins/docker-compose")
    in_chroot((HERE / "set-up-system").read_text())


def _install_driver():
    """The library finds its state at a fixed path, so that the units, the commands and the chart run unedited."""
    folder = TREE / DRIVER[1:]
    run("install", "-D", stub.library(), folder / "libstub.so")
    source = f'#include <stdlib.h>\n__attribute__((constructor)) void f(void) {{ setenv("NVML_STUB_STATE", "{DRIVER}/state", 0); }}'  # noqa: E501
    link = [f"-L{folder}", "-Wl,--no-as-needed", "-lstub", f"-Wl,-rpath,{DRIVER}"]
    run("cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", "-xc", "-", *link, input=source)
    (TREE / "usr/lib/libnvidia-ml.so.1").symlink_to(f"{DRIVER}/libnvidia-ml.so.1")


def _install_gpuwatch():
    files = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines()
    for name in files:
        if not name.startswith("tests/") and (ROOT / name).is_file():
            (TREE / CLONE[1:] / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, TREE / CLONE[1:] / name)
    download = ["download", "--only-binary=:all:", "--python-version=3.11", "--dest", TREE / "wheels"]
    run(sys.executable, "-m", "pip", *download, "hatchling", f"{ROOT}[kubernetes]")
    *install, _doctor = commands("Install and deploy")  # a test runs the last one
    in_chroot("\n".join([f"cd {CLONE}", "export PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels", *install]))


def _load_images():
    storage = ["--root", BUILD / "images", "--runroot", BUILD / "run", "--storage-driver=overlay"]
    buildah = functools.partial(run, "buildah", *storage)

    def image(name, folder, *config):
        container = buildah("from", "scratch")
        buildah("add", "--quiet", container, folder, "/")
        buildah("config", "--env", "PATH=/usr/sbin:/usr/bin:/sbin:/bin", *config, container)
        buildah("commit", "--quiet", "--rm", "--format=docker", container, name)

    image("localhost/python", BASE / "python")
    image("localhost/busybox", TREE / "srv/busybox", "--cmd", "sleep 100000")
    # Under emulation, the health checks would take half of the guest's time. `make test` runs their command.
    run("sed", "-i", "-E", "s/--interval=[0-9]+s/--interval=1h/", TREE / CLONE[1:] / "Dockerfile")
    options = ["--pull-never", "--isolation=chroot", "--format=docker", f"--volume={TREE}/wheels:/wheels:ro"]
    offline = ["BASE=localhost/python", "PIP_NO_INDEX=1", "PIP_FIND_LINKS=/wheels"]
    buildah("build", *options, *(f"--build-arg={each}" for each in offline), f"--tag={IMAGE}", TREE / CLONE[1:])
    for name, file in ((IMAGE, "gpuwatch"), ("localhost/busybox", "busybox")):
        buildah("push", "--quiet", name, f"docker-archive:{TREE}/srv/{file}.tar:{name}")

    services = yaml.safe_load((ROOT / "deploy/compose/compose.yaml").read_text())["services"]
    tags = [f"{IMAGE} {name}" for name in ("gpuwatch", "gpuwatch-hub", "gpuwatch-agent")]
    tags += [f"localhost/busybox {services[name]['image']}" for name in _SLEEPING_SERVICES]
    in_chroot(f"""
        containerd >/run/log 2>&1 & containerd=$!
        until ctr version >/dev/null 2>&1; do kill -0 $containerd; sleep 0.5; done
        dockerd --containerd /run/containerd/containerd.sock --bridge=none --iptables=false --ip-forward=false &
        dockerd=$!
        until docker version >/dev/null 2>&1; do kill -0 $dockerd; sleep 0.5; done
        for file in /srv/*.tar; do docker load --input $file; ctr --namespace k8s.io images import $file; done
        {"; ".join(f"docker tag {tag}" for tag in tags)}
        kill $dockerd; wait $dockerd; kill $containerd; wait $containerd
        rm -r /srv/gpuwatch.tar /wheels
    """)
