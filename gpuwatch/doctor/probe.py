"""Runs in the user's own Python, which may be as old as 3.6 and has no gpuwatch. Prints what it finds as it goes.

It asks the frameworks how they were built, and never has them open a context on a GPU.
"""

import importlib
import importlib.util
import json
import os
import re
import runpy
import sys
from pathlib import Path

LINE_PREFIX = "gpuwatch-probe "


def print_facts(**facts: object) -> None:
    print("\n" + LINE_PREFIX + json.dumps(facts), flush=True)


def packages() -> "dict[str, str]":
    """Reads the names of the metadata folders, which takes no import and works in every version of Python."""
    found: "dict[str, str]" = {}  # noqa: UP037
    for folder in sys.path:
        for path in Path(folder).glob("*-info"):
            match = re.match(r"(.+?)-(\d[^-]*?)(-py.*)?\.(dist|egg)-info$", path.name)
            if match:
                found.setdefault(re.sub("[-_.]+", "-", match.group(1)).lower(), match.group(2))
    for path in Path(sys.prefix, "conda-meta").glob("cud*.json"):
        name, version, _ = [*path.stem.rsplit("-", 2), "", ""][:3]
        found["conda:" + name] = version
    return found


def tensorflow(folder: str) -> "dict[str, object]":
    """Reads the one small file that records the build, since the import takes long."""
    info = runpy.run_path(str(Path(folder, "python/platform/build_info.py"))).get("build_info", {})
    cuda = info.get("cuda_version") if info.get("is_cuda_build") else None
    # TensorFlow's compute_90 stands for machine code and PTX both.
    targets = info.get("cuda_compute_capabilities") or []
    machine_code = ["sm_" + re.sub(r"\D", "", target) for target in targets]
    ptx = [target for target in targets if target.startswith("compute_")]
    return {"cuda": cuda, "architectures": machine_code + ptx, "is_known": bool(info)}


def torch(folder: str) -> "dict[str, object]":
    module = importlib.import_module("torch")
    cuda = module.version.cuda
    # torch.cuda.get_arch_list() would start the driver, and is empty where there is none.
    flags = getattr(module._C, "_cuda_getArchFlags", lambda: "")() if cuda else ""
    facts: "dict[str, object]" = {"version": module.__version__, "cuda": cuda, "architectures": (flags or "").split()}  # noqa: UP037
    try:
        module.backends.cudnn.version()
    except (RuntimeError, OSError) as error:
        facts["cudnn_error"] = str(error)
    return facts


def main() -> None:
    sys.path[:] = [folder for folder in sys.path if folder]  # a folder named torch in the current one is not PyTorch
    print_facts(python=sys.version.split()[0], packages=packages())
    for name, describe in [("tensorflow", tensorflow), ("torch", torch)]:
        spec = importlib.util.find_spec(name)
        if spec and spec.origin and spec.submodule_search_locations:
            print_facts(**{name: {"is_unfinished": True}})
            try:
                print_facts(**{name: describe(next(iter(spec.submodule_search_locations)))})
            except Exception as error:
                print_facts(**{name: {"error": f"{type(error).__name__}: {error}"}})
    os._exit(0)  # a framework's own exit handlers may hang


if __name__ == "__main__":
    main()
