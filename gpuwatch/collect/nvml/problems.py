"""Why NVML gives no GPUs, in words for people."""

from gpuwatch.collect.nvml import codes
from gpuwatch.collect.nvml.kernel_module import module_version
from gpuwatch.model.snapshot import RELEASED, DriverProblem
from gpuwatch.text import format_duration

NO_GPUS = DriverProblem(reason="no_gpus", message="The NVIDIA driver is loaded, but it reports no GPUs.")
NO_PERMISSION = DriverProblem(
    reason="no_permission", message="This process may not open the GPUs: a file mode or a device cgroup forbids it."
)
HANG = DriverProblem(reason="hang", message="The NVIDIA driver does not answer: it is stuck, or still starting.")
CRASH = DriverProblem(reason="error", message="The process that reads NVML died before it reached any GPU.")
SPAWN_HANG = DriverProblem(
    reason="error", message="Starting a process to read NVML hangs. A network filesystem may have stopped answering."
)

_BY_CODE = {
    codes.LIBRARY_NOT_FOUND: DriverProblem(
        reason="no_library",
        message="libnvidia-ml.so.1 was not found: the NVIDIA driver is not installed, or not mounted in the container.",
    ),
    codes.DRIVER_NOT_LOADED: DriverProblem(
        reason="no_driver", message="The NVIDIA kernel module is not loaded, or its device files are missing."
    ),
    codes.NO_PERMISSION: NO_PERMISSION,
    codes.OPERATING_SYSTEM: NO_PERMISSION,
}


def released(seconds_left: float) -> DriverProblem:
    left = format_duration(seconds_left)
    return DriverProblem(
        reason=RELEASED, message=f"An admin has released the GPUs, so they are not watched for another {left}."
    )


def start_failure(code: int, explanation: str, library: str | None, running: str | None) -> DriverProblem:
    """`running` is the driver version that an earlier child saw, for where /proc/driver is not mounted."""
    if code != codes.LIB_RM_VERSION_MISMATCH:
        return _BY_CODE.get(code) or DriverProblem(reason="error", message=f"NVML cannot be read: {explanation}.")
    module = module_version() or (None if running == library else running)
    module_text, library_text = (f" ({version})" if version else "" for version in (module, library))
    return DriverProblem(
        reason="version_mismatch",
        message=f"Driver/library version mismatch: the loaded kernel module{module_text} and the installed "
        f"library{library_text} differ, so new GPU programs cannot start.",
        kernel_module_version=module,
        library_version=library,
    )
