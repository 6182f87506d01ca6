"""Checks the GPU packages of the Python that the user trains with."""

import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from gpuwatch.doctor.check import Check, CheckStatus, best_of, run_program
from gpuwatch.doctor.fit import Build, Machine, check_build, check_cudnn, known_bugs
from gpuwatch.doctor.probe import LINE_PREFIX
from gpuwatch.knowledge.cuda import ArchFit, code_fit
from gpuwatch.knowledge.libraries import torch_wheel_for
from gpuwatch.knowledge.versions import Version, dotted, parse_packed, parse_version
from gpuwatch.text import listed, shortened

_TIMEOUT_SECONDS = 60  # a first import of PyTorch from a network file system can take most of this
# cupy-cuda12x, cupy-cuda102, mxnet-cu80, jax-cuda12-plugin, tensorrt-cu12
_CUDA_IN_NAME = re.compile(r"(cupy|mxnet|jax|tensorrt)-cu(?:da)?(\d{2,3})(?:x|mkl|-plugin)?")
_CUDA_IN_VERSION = {"jaxlib": re.compile(r"\+cuda(\d{2,3})"), "paddlepaddle-gpu": re.compile(r"\.post(\d{2,3})")}
_LIBRARY_PATH_FIX = "Try without `LD_LIBRARY_PATH`, which may put other CUDA libraries first. Otherwise reinstall."
_RUNTIMES = ("conda:cudatoolkit", "conda:cuda-cudart")
_CUDNN = re.compile(r"nvidia-cudnn-cu\d+|conda:cudnn")
_CONFLICTING_PACKAGES = {
    "cupy": r"cupy(-cuda\w+)?",
    "onnxruntime": r"onnxruntime(-gpu)?",
    "cudnn": r"nvidia-cudnn-cu\d+",
}


class Framework(msgspec.Struct):
    version: str | None = None
    cuda: str | None = None
    architectures: list[str] = []  # sm_80 for machine code, compute_90 for PTX
    is_known: bool = True
    is_unfinished: bool = False
    error: str | None = None
    cudnn_error: str | None = None

    def fit(self, capability: Version) -> ArchFit:
        machine_code = [parse_packed(target) for target in self.architectures if target.startswith("sm_")]
        ptx = [parse_packed(target) for target in self.architectures if target.startswith("compute_")]
        return code_fit(machine_code, ptx, capability)


class Environment(msgspec.Struct):
    python: str = ""
    packages: dict[str, str] = {}
    torch: Framework | None = None
    tensorflow: Framework | None = None


def check_python(python: str | None, machine: Machine, nvcc: Version, seconds: float = _TIMEOUT_SECONDS) -> list[Check]:
    if python is None:
        return [Check("python", "info", "no python on PATH; name the one that you train with by --python")]
    result = run_program([python, "-c", Path(__file__).with_name("probe.py").read_text()], seconds)
    found = _read(result.output)
    if not found.python:
        last_line = tuple(shortened(line, 200) for line in result.output.strip().splitlines()[-1:])
        summary = f"{python} {result.problem or 'did not answer as Python does'}"
        return [Check("python", "failed", summary, "Name a working Python 3.6 or newer with `--python`.", last_line)]
    checks = [
        *_check_torch(found, result.problem, machine, nvcc),
        *_check_tensorflow(found, machine),
        *_check_packages(found.packages, machine),
        *_check_conflicts(found.packages, machine),
    ]
    summary = f"Python {found.python} at {python}" + ("" if checks else ", with no GPU framework installed")
    return [Check("python", "ok", summary), *checks]


def _read(output: str) -> Environment:
    facts: dict[str, object] = {}
    try:
        for line in output.splitlines():
            if line.startswith(LINE_PREFIX):
                facts |= msgspec.json.decode(line.removeprefix(LINE_PREFIX), type=dict[str, object])
        return msgspec.convert(facts, Environment)
    except msgspec.DecodeError:
        return Environment()


def _check_torch(found: Environment, problem: str | None, machine: Machine, nvcc: Version) -> Iterator[Check]:
    torch = found.torch
    if torch is None:
        return
    wheel = torch_wheel_for(list(machine.cards), machine.driver_cuda) if machine.cards else None
    remedy = f"Install the {wheel.tag} build of PyTorch {wheel.last}, as pytorch.org shows." if wheel else None
    if torch.error or torch.is_unfinished:
        summary = f"`import torch` fails: {shortened(torch.error, 300)}" if torch.error else f"`import torch` {problem}"
        yield Check("torch", "failed", summary, _LIBRARY_PATH_FIX)
    elif not torch.cuda:
        yield _without_cuda("torch", f"torch {torch.version}", remedy or "Install a build for CUDA.", machine)
    else:
        build = _build("torch", f"torch {torch.version}", torch, remedy)
        yield from check_build(build, machine)
        if torch.cudnn_error:
            summary = f"torch rejects its cuDNN: {shortened(torch.cudnn_error, 300)}"
            yield Check("cudnn", "failed", summary, _LIBRARY_PATH_FIX)
        if nvcc and nvcc[0] != build.cuda[0]:
            summary = f"torch was built with CUDA {torch.cuda} but nvcc is {dotted(nvcc[:2])}"
            fix = f"To compile extensions, set `CUDA_HOME` to a CUDA {build.cuda[0]}."
            yield Check("torch", "warning", f"{summary}: extensions will not build", fix)


def _check_tensorflow(found: Environment, machine: Machine) -> Iterator[Check]:
    tensorflow = found.tensorflow
    if tensorflow is None:
        return
    names = ("tensorflow", "tensorflow-gpu", "tensorflow-cpu", "tf-nightly")
    title = " ".join(["tensorflow", *[found.packages[name] for name in names if name in found.packages][:1]])
    if tensorflow.error or tensorflow.is_unfinished or not tensorflow.is_known:
        yield Check("tensorflow", "info", f"{title} does not say how it was built, and was not checked")
    elif not tensorflow.cuda:
        yield _without_cuda("tensorflow", title, "Install one: `pip install 'tensorflow[and-cuda]'`.", machine)
    else:
        yield from check_build(_build("tensorflow", title, tensorflow, None), machine)


def _build(name: str, title: str, framework: Framework, remedy: str | None) -> Build:
    return Build(
        name=name,
        title=f"{title} for CUDA {framework.cuda}",
        cuda=parse_version(framework.cuda),
        fit=framework.fit if framework.architectures else None,
        remedy=remedy,
        details=(f"built for {' '.join(framework.architectures)}",) if framework.architectures else (),
    )


def _without_cuda(name: str, title: str, fix: str, machine: Machine) -> Check:
    if not machine.cards:
        return Check(name, "info", f"{title} is a build without CUDA")
    return Check(name, "failed", f"{title} is a build without CUDA, and cannot use the GPUs", fix)


def _check_packages(packages: dict[str, str], machine: Machine) -> Iterator[Check]:
    cudnns = []
    for name, version in sorted(packages.items()):
        title = f"{name.removeprefix('conda:')} {version}"
        if cuda := _cuda_of(name, version):
            family = re.split("[-:]", name)[0]
            yield from check_build(Build(name=family, title=f"{title} for CUDA {dotted(cuda)}", cuda=cuda), machine)
        elif _CUDNN.fullmatch(name):
            cudnns.append(check_cudnn(title, parse_version(version), machine))
        elif name.startswith("nvidia-nccl-cu"):
            yield from known_bugs("nccl", "nccl", parse_version(version), machine)
        elif name in ("onnxruntime-gpu", "paddlepaddle-gpu"):
            yield Check(name.removesuffix("-gpu"), "info", f"{title} does not say which CUDA it needs")
    yield from best_of(cudnns)


def _cuda_of(name: str, version: str) -> Version:
    if name in _RUNTIMES:
        return parse_version(version)[:2]
    in_name = _CUDA_IN_NAME.fullmatch(name)
    in_version = _CUDA_IN_VERSION[name].search(version) if name in _CUDA_IN_VERSION else None
    digits = in_name[2] if in_name else in_version[1] if in_version else ""
    is_major_only = len(digits) == 2 and digits.startswith("1")  # 12 is CUDA 12, but 80 is 8.0 and 102 is 10.2
    return (int(digits),) if is_major_only else parse_packed(digits)


def _check_conflicts(packages: dict[str, str], machine: Machine) -> Iterator[Check]:
    """Packages that write over each other's files, or that must come from one release."""
    for family, pattern in _CONFLICTING_PACKAGES.items():
        installed = sorted(name for name in packages if re.fullmatch(pattern, name))
        if len(installed) > 1:
            fix = f"Run `pip uninstall {' '.join(installed)}`, then install the one that you need."
            # Upgrading PyTorch to another CUDA leaves the old cuDNN's package behind, and the new one still works.
            status: CheckStatus = "warning" if family == "cudnn" else "failed"
            yield Check(family, status, f"{listed(installed)} are installed over each other", fix)
    if jaxlib := packages.get("jaxlib"):
        plugins = {name: version for name, version in packages.items() if re.fullmatch(r"jax-cuda\d+-plugin", name)}
        extra = next((name.split("-")[1] for name in plugins), "cuda12")
        fix = f"Run `pip install --upgrade 'jax[{extra}]'`."
        for name, version in plugins.items():
            if parse_version(version) != parse_version(jaxlib):
                yield Check("jax", "failed", f"{name} {version} is not from the same release as jaxlib {jaxlib}", fix)
        if not plugins and "cuda" not in jaxlib and machine.cards:
            yield Check("jax", "warning", f"jaxlib {jaxlib} has no CUDA plugin beside it, so JAX runs on the CPU", fix)
