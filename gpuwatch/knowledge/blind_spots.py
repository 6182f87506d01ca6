"""What can hide things from gpuwatch, and the remedy for each. The log, the pages, alerts and `doctor` share these."""

from msgspec import Struct

from gpuwatch.model.snapshot import DriverProblem, Visibility


class BlindSpot(Struct, frozen=True):
    summary: str
    fix: str


NAMESPACE_FIX = (
    "Run the agent in the host's PID namespace: `--pid=host` for Docker and Podman, or `hostPID: true` in Kubernetes."
)
ACCESS_FIX = (
    "Check that `nvidia-smi` works as the agent's user, and that it may open /dev/nvidia*. "
    "A container that has lost its GPUs must be created anew."
)
_ENVIRONMENTS_FIX = "Run the agent as root, or with `CAP_SYS_PTRACE` and `CAP_DAC_READ_SEARCH`."


def blind_spots(hidden_by: Visibility) -> dict[str, BlindSpot]:
    """The keys are the names of the fields that are set."""
    spots = {
        "pid_namespace": BlindSpot(
            "gpuwatch runs in its own PID namespace, so it cannot tell whose the GPUs' processes are.", NAMESPACE_FIX
        ),
        "hidepid": BlindSpot(
            "/proc hides other users from gpuwatch (hidepid), so it cannot tell whose the GPUs' processes are.",
            "Run the agent as root, or add its user to the group in /proc's `gid=` mount option. "
            "Under systemd, leave `ProtectProc=` unset.",
        ),
        "environments": _environments(hidden_by.apparmor),
        "slurm_private_data": BlindSpot(
            f"Slurm's PrivateData hides other users' jobs from {hidden_by.slurm_private_data}, so gpuwatch knows them "
            "only from their processes, and misses GPUs that they hold and do not use.",
            "Give that user an account in Slurm, and run "
            f"`sacctmgr modify user {hidden_by.slurm_private_data} set AdminLevel=Operator`. Without slurmdbd, run the "
            "agent as root or as Slurm's own user.",
        ),
        "grpc": BlindSpot(
            f"gRPC cannot be imported ({hidden_by.grpc}), so pods' GPUs are known only from the kubelet's checkpoint "
            "file, which leaves out DRA.",
            "Run `pip install 'gpuwatch-cluster[kubernetes]'` in the agent's environment, install any library that the "
            "error names, and restart the agent.",
        ),
        "kernel_log": BlindSpot(
            f"The kernel log cannot be read ({hidden_by.kernel_log}), so Xids lack their process and text, and those "
            "that only the kernel reports are missed, as is every SXid.",
            "Run the agent as root or with `CAP_SYSLOG`, and give a container the device: `--device /dev/kmsg`, or "
            'privilege in Kubernetes. To do without it, set `collect.kernel_log = ""`.',
        ),
        "gpm": BlindSpot(
            "The driver refuses gpuwatch its performance counters (GPM), so SM and tensor activity are unknown.",
            "Run the agent as root, or with `CAP_SYS_ADMIN`.",
        ),
    }
    return {cause: spot for cause, spot in spots.items() if getattr(hidden_by, cause)}


def _environments(profile: str | None) -> BlindSpot:
    consequence = "so it knows less about which GPUs they were given."
    if profile is None:
        return BlindSpot(f"gpuwatch may not read other users' environments, {consequence}", _ENVIRONMENTS_FIX)
    return BlindSpot(
        f"AppArmor's profile {profile} keeps gpuwatch from other processes' environments, {consequence}",
        "Run the agent unconfined: `--security-opt apparmor=unconfined` for Docker and Podman, or "
        "`appArmorProfile: {type: Unconfined}` in Kubernetes. It needs `SYS_PTRACE` and `DAC_READ_SEARCH` too.",
    )


_CHART_VALUES = "Install the chart with the values for this platform"
_NO_LIBRARY_FIXES = {
    "host": "Install the NVIDIA driver with its libraries. If they are outside the linker's path, add their folder to "
    "the agent's `LD_LIBRARY_PATH`.",
    "docker": "Install the NVIDIA Container Toolkit, and create the container anew with `--gpus all`.",
    "podman": "Run `sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`, and create the container anew with "
    "`--device nvidia.com/gpu=all`.",
    "kubernetes": f"{_CHART_VALUES}: `platforms/gpu-operator.yaml` sets the `nvidia` runtime class, and "
    "`platforms/gpu-operator-nri.yaml` the annotation that NRI needs. If the pod started before the container "
    "toolkit was ready, replace it with `kubectl delete pod`.",
    "gke": f"GKE gives the driver's libraries only to pods that request a GPU. {_CHART_VALUES}, `platforms/gke.yaml`, "
    "which mounts /home/kubernetes/bin/nvidia.",
    "bottlerocket": f"Bottlerocket ignores NVIDIA_VISIBLE_DEVICES without `SYS_ADMIN`. {_CHART_VALUES}, "
    "`platforms/eks-bottlerocket.yaml`.",
}
POD_PLATFORMS = ("kubernetes", "gke", "bottlerocket")
# The agent may start before the driver at boot, and an upgrade unloads the driver for a while.
MIN_DRIVER_ABSENT_SECONDS = 120


def driver_fix(problem: DriverProblem) -> str:
    """The remedy for a driver that is out of reach, on the platform where the collector runs."""
    platform = problem.platform or "host"
    if problem.reason == "no_permission":
        return f"{ACCESS_FIX} Under Slurm, ask for a GPU: `--gpus=1`."
    if problem.reason == "no_library":
        library_fix = _NO_LIBRARY_FIXES.get(platform, _NO_LIBRARY_FIXES["host"])
        needs_module_too = problem.module_loaded is False and (platform != "host" or problem.rival_module)
        return f"{_module_fix(problem)} {library_fix}" if needs_module_too else library_fix
    if problem.reason == "no_driver" and not problem.module_loaded:
        return _module_fix(problem)
    if problem.reason in ("no_driver", "no_gpus") and platform != "host":
        return f"The container lacks the GPUs' device files. {_NO_LIBRARY_FIXES.get(platform, ACCESS_FIX)}"
    if problem.reason == "no_driver":
        return "The module is loaded, so /dev/nvidia* are missing or closed. `sudo nvidia-smi -L` makes them."
    if problem.reason == "no_gpus":
        return (
            "See whether `lspci -d 10de:` lists the cards, and whether `dmesg | grep NVRM` says why they did not "
            "start. Under Slurm, ask for a GPU."
        )
    return f"Look for the cause with `dmesg | grep NVRM`, and reboot if `nvidia-smi` fails as root. {ACCESS_FIX}"


def _module_fix(problem: DriverProblem) -> str:
    if rival := problem.rival_module:
        return f"The {rival} module has the GPUs. Blacklist it, install NVIDIA's driver, and reboot."
    if problem.platform in POD_PLATFORMS:
        return (
            "NVIDIA's kernel module is not loaded: see why in the log of this node's driver pod, which "
            "`kubectl get pods -A -o wide | grep nvidia` lists."
        )
    return (
        "Run `sudo modprobe nvidia` on the host. After a kernel upgrade, `dkms status` shows whether the module was "
        "rebuilt, and Secure Boot refuses one that is not signed."
    )
