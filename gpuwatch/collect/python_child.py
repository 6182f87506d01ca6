"""Starts the Python children that read NVML and explain logs."""

import os
import subprocess
import sys
from pathlib import Path

import gpuwatch


def start_python(program: str) -> subprocess.Popen[bytes]:
    """Runs the code with unbuffered pipes to its standard input and output, and without our settings' variables."""
    # -S leaves out `site`, with whatever the environment's .pth files would import; our path stands in for it.
    path = [*filter(None, sys.path), str(Path(gpuwatch.__file__).parents[1])]
    return subprocess.Popen(
        [sys.executable, "-S", "-c", f"import sys; sys.path[:] = sys.argv[1:]; {program}", *path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # a traceback could quote a user's log
        bufsize=0,
        env={name: value for name, value in os.environ.items() if not name.startswith("GPUWATCH_")},
        start_new_session=True,  # Ctrl-C and Ctrl-Z are for the parent
    )
