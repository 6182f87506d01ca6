"""`driver_mismatch`: the driver's packages were upgraded while the old kernel module stayed loaded."""

from gpuwatch.detect.base import Detector, Stateless
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.evaluation import Condition, Evaluation
from gpuwatch.model.finding import node_finding


class DriverMismatch(Detector[Stateless]):
    name = "driver_mismatch"
    kinds = ("driver_mismatch",)
    state_type = Stateless

    def observe(self, attributed: AttributedSnapshot) -> Evaluation:
        problem = attributed.snapshot.driver_problem
        if problem is None or problem.reason == "no_gpus":
            return Evaluation()
        if problem.reason != "version_mismatch":
            return Evaluation(unknown={("driver_mismatch", None)})
        module, library = problem.kernel_module_version, problem.library_version
        finding = node_finding(
            kind="driver_mismatch",
            severity="critical",
            summary=f"NVIDIA's kernel module{f' ({module})' if module else ''} and its libraries"
            f"{f' ({library})' if library else ''} are of different versions, so new GPU programs cannot start.",
            evidence=(problem.message, "This usually follows a package upgrade. Jobs that were running carry on."),
            fix="Let running jobs finish, then reboot the node. Or stop everything that uses the GPUs, run "
            "`sudo gpuwatch release`, and then "
            "`rmmod nvidia_uvm nvidia_drm nvidia_modeset nvidia && modprobe nvidia`. To prevent it, "
            "keep the driver's packages out of unattended upgrades.",
            next_action="reboot",
            symptoms=("driver_mismatch",),
        )
        return Evaluation([Condition(finding, clear_after=10)])
