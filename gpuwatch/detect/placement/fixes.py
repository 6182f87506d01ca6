"""What to do about a misplaced context, in the terms of its framework and launcher."""

from collections.abc import Sequence

from gpuwatch.detect.placement.activity import Context
from gpuwatch.detect.placement.footprint import Stray, StrayShape
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.gpu import Gpu
from gpuwatch.model.job import Grant
from gpuwatch.ownership.hints import device_flag
from gpuwatch.ownership.launchers import local_rank
from gpuwatch.ownership.visible_devices import cuda_orders

_EGL = (
    "EGL ignores CUDA_VISIBLE_DEVICES and numbers the GPUs in its own way. Choose the renderer's GPU too: "
    "`MUJOCO_EGL_DEVICE_ID` for MuJoCo and dm_control, `EGL_DEVICE_ID` for pyrender, or the simulator's own option. "
    "If the number from nvidia-smi lands on another GPU, try the others."
)
_FIXES_BY_PATTERN = {
    StrayShape.COPY: (
        'Load checkpoints with `torch.load(path, map_location="cpu")`: without it, every rank restores the tensors '
        "to the GPU that saved them. Call `torch.cuda.set_device(local_rank)` first, too."
    ),
    StrayShape.HELPER: (
        "Keep CUDA out of the child processes: no `.cuda()`, `pin_memory()` or `torch.cuda` calls in the dataset, its "
        "transforms or at import. Return CPU tensors, and move them in the main process with "
        "`DataLoader(pin_memory=True)`."
    ),
    StrayShape.LAUNCHER: (
        "Keep CUDA out of the parent process: move its `.cuda()` and `torch.cuda` calls into the workers. "
        "`torch.cuda.is_available()` and `torch.cuda.device_count()` open no context."
    ),
    StrayShape.PEER: (
        "Nothing, if the ranks share memory through CUDA IPC. If not, find the call that touches every GPU, such as "
        "`torch.cuda.get_rng_state_all()`, or show each rank only its own GPU with `CUDA_VISIBLE_DEVICES`."
    ),
}


def stray_fix(stray: Stray, attributed: AttributedSnapshot) -> str:
    context = stray.context
    if context.allocation.kind == "graphics":
        return _EGL
    if stray.pattern in _FIXES_BY_PATTERN:
        return _FIXES_BY_PATTERN[stray.pattern]
    if stray.pattern is StrayShape.PREALLOCATED:
        return (
            f"{_confine(stray, attributed)} To take memory only as it is needed, "
            "set `TF_FORCE_GPU_ALLOW_GROWTH=true` for "
            "TensorFlow or `XLA_PYTHON_CLIENT_PREALLOCATE=false` for JAX."
        )
    if grant := _exceeded_grant(stray):
        return unassigned_fix(context, grant)
    if stray.corroborated or context.owner.local_rank is not None:
        return _rank_fix(stray)
    if _framework(context) == "torch" and len(stray.homes) == 1:
        return f"{_confine(stray, attributed)} Or call `torch.cuda.set_device(device)` before any other CUDA call."
    return _confine(stray, attributed)


def _exceeded_grant(stray: Stray) -> Grant | None:
    """The grant that should already have hidden this GPU, if any. Advice to hide it would then change nothing."""
    grant = stray.context.owner.grant
    if grant is None or grant.source in ("hint", "policy") or stray.context.gpu.uuid in grant.gpu_uuids:
        return None
    return grant if all(home.gpu.uuid in grant.gpu_uuids for home in stray.homes) else None


def _framework(context: Context) -> str | None:
    """Goes by the libraries that the process has mapped, or else guesses that Python means PyTorch."""
    libraries = " ".join(context.process.libraries or ())
    for name, marks in {"torch": ["libtorch"], "jax": ["jax", "xla_cuda"], "tensorflow": ["tensorflow"]}.items():
        if any(mark in libraries for mark in marks):
            return name
    return "torch" if "python" in (context.process.command or ("",))[0] else None


def _rank_fix(stray: Stray) -> str:
    context, kind, framework = stray.context, stray.context.tree.kind, _framework(stray.context)
    if kind in ("vllm", "sglang"):
        return (
            "The workers touch their first GPU before they choose their own. Look for CUDA calls made at import in "
            "plugins and custom model code, and move them after the worker's `torch.cuda.set_device`; if there are "
            "none, try a newer release of the server."
        )
    if kind == "ray":
        return "Ask Ray for the GPU with `num_gpus=1`, and make no CUDA call at import, before Ray has assigned it."
    if not _rank_is_device(stray):
        call = "torch.cuda.set_device" if framework == "torch" else "cudaSetDevice"
        return (
            f"Have each rank call `{call}` with the GPU that it works on before any other CUDA call, or start it "
            "with only its own GPUs in `CUDA_VISIBLE_DEVICES`."
        )
    if framework == "jax":
        return "Give each rank only its own GPU: `jax.distributed.initialize(local_device_ids=[local_rank])`."
    if framework == "tensorflow":
        return 'Give each rank only its own GPU: `tf.config.set_visible_devices(gpus[local_rank], "GPU")`.'
    if framework is None:
        return "Have each rank call `cudaSetDevice(local_rank)` before any other CUDA call, in every thread."
    return (
        f"Call `torch.cuda.set_device({_own_rank(context)})` first in each rank, before `init_process_group`, "
        '`barrier` or `empty_cache`, and load checkpoints with `map_location="cpu"`.'
    )


def _own_rank(context: Context) -> str:
    """The Python expression by which this rank knows its number on the node."""
    for variable in ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"):
        if variable in (context.process.env or {}):
            return f'int(os.environ["{variable}"])'
    return 'int(os.environ["SLURM_LOCALID"])' if context.tree.kind == "srun" else "rank"


def _rank_is_device(stray: Stray) -> bool:
    """Where a rank has chosen other GPUs than the usual one, the usual advice would move it onto someone else's."""
    rank, visible = local_rank(stray.context.process, "SLURM_LOCALID"), stray.context.owner.visible_gpus
    return rank is None or not visible or visible[rank : rank + 1] == tuple(home.gpu.uuid for home in stray.homes)


def _confine(stray: Stray, attributed: AttributedSnapshot) -> str:
    """Hiding the other GPUs works for any program. CUDA then numbers the rest from 0, so a flag must change too."""
    context, gpus = stray.context, attributed.snapshot.gpus
    flag = device_flag(context.process.command) if context.owner.flagged_gpus else None
    wanted = context.owner.flagged_gpus if flag else tuple(home.gpu.uuid for home in stray.homes)
    setting = f"`CUDA_VISIBLE_DEVICES={_device_list(wanted, context, gpus)}`"
    if flag:
        return (
            f"Restart it under {setting} with `{flag.renumbered()}`, so that it cannot reach GPU {context.gpu.index}."
        )
    numbers = "device 0" if len(wanted) == 1 else f"devices 0 to {len(wanted) - 1}"
    return f"Restart it under {setting} and have it use {numbers}, so that it cannot reach GPU {context.gpu.index}."


def _device_list(uuids: Sequence[str], context: Context, gpus: Sequence[Gpu]) -> str:
    """Indices where they mean the same to the process as to nvidia-smi, and UUIDs elsewhere."""
    confined = context.owner.job.kind in ("slurm", "kubernetes") or context.owner.job.container
    if confined or len(cuda_orders(gpus)) > 1:
        return ",".join(uuids)
    indices = {gpu.uuid: str(gpu.index) for gpu in gpus}
    return ",".join(indices[uuid] for uuid in uuids)


def unassigned_fix(context: Context, grant: Grant) -> str:
    if grant.source == "policy":
        if not grant.gpu_uuids:
            return "Stop it, and submit it through the scheduler or ask the admin for a GPU."
        return "Stop it, and restart it on a GPU that is open to this user, or ask the admin for this one."
    if context.allocation.kind == "graphics":
        return _EGL
    keep = (
        "Remove what sets `CUDA_VISIBLE_DEVICES` in the script or its code, and use `cuda:0` for the first GPU given."
    )
    if grant.source == "slurm":
        advice = keep if grant.gpu_uuids else "Ask Slurm for a GPU with `--gres=gpu:1`."
        return f"{advice} An admin can enforce grants with `ConstrainDevices=yes` in cgroup.conf."
    if grant.source != "environment" and context.owner.job.kind == "kubernetes":
        return (
            "Request the GPUs under `resources.limits` as `nvidia.com/gpu`, and remove `privileged: true` and any "
            "`NVIDIA_VISIBLE_DEVICES=all` from the pod: either one exposes every GPU of the node."
        )
    if grant.source == "container":
        option = "--device nvidia.com/gpu" if context.owner.job.kind == "podman" else "--gpus device"
        return (
            "Restart the container without `--privileged`, which exposes every GPU of the node. If it is meant to "
            f"have this one, give it with `{option}={context.gpu.index}`."
        )
    if grant.source == "lease":
        return keep
    return (
        'The program overrides `CUDA_VISIBLE_DEVICES` after it starts: remove the `os.environ["CUDA_VISIBLE_DEVICES"]` '
        "line, or the option that sets it, and restart it."
    )
