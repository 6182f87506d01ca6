"""The environment variables that are kept. The rest are dropped as they are read."""

# ruff: noqa: SIM905 - these word lists read better as text

import fnmatch
import re
from collections.abc import Iterable

ALLOWED = (
    # Which GPUs a process may use, and how.
    *"CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER NVIDIA_VISIBLE_DEVICES CUDA_FORCE_PTX_JIT CUDA_MPS_*".split(),
    *"EGL_DEVICE_ID EGL_VISIBLE_DEVICES MUJOCO_EGL_DEVICE_ID MUJOCO_GL PYOPENGL_PLATFORM".split(),
    # Its rank in a distributed job.
    *"RANK LOCAL_RANK GROUP_RANK NODE_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT".split(),
    *"TORCHELASTIC_RUN_ID OMPI_COMM_WORLD_* OMPI_MCA_ess_base_jobid PMIX_NAMESPACE PMIX_RANK PMI_RANK PMI_SIZE".split(),
    *"MPI_LOCALRANKID MPI_LOCALNRANKS MV2_COMM_WORLD_*".split(),
    # Its job.
    *"SLURM_JOB_ID SLURM_JOB_SLUID SLURM_JOB_NAME SLURM_JOB_USER SLURM_JOB_ACCOUNT SLURM_JOB_PARTITION".split(),
    *"SLURM_ARRAY_JOB_ID SLURM_ARRAY_TASK_ID SLURM_STEP_ID SLURM_PROCID SLURM_LOCALID SLURM_NTASKS".split(),
    *"SLURM_JOB_GPUS SLURM_STEP_GPUS SLURM_GPUS_ON_NODE SLURM_SHARDS_ON_NODE".split(),
    *"RAY_JOB_ID RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES HOSTNAME GPUWATCH_LEASE".split(),
    # How its framework allocates memory.
    *"PYTORCH_CUDA_ALLOC_CONF PYTORCH_ALLOC_CONF TF_FORCE_GPU_ALLOW_GROWTH TF_GPU_ALLOCATOR".split(),
    *"XLA_PYTHON_CLIENT_* XLA_CLIENT_MEM_FRACTION".split(),
)


def allow_list(extra: Iterable[str] = ()) -> re.Pattern[bytes]:
    """Matches the names to keep. `*` stands for any characters."""
    return re.compile("|".join(map(fnmatch.translate, (*ALLOWED, *extra))).encode())
