"""Acts out a recording on a machine with no GPU, for any program that uses NVML.

    python -m tests.nvml_stub.node [--costs] [--users] RECORDING -- COMMAND...

Every recorded process becomes a real, sleeping process with the recorded parent, command
line and environment, so /proc is real too. Cgroups and process states are not reproduced.
The last frame stays until COMMAND exits.
"""

import argparse
import gzip
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from tests.nvml_stub import build, state
from tests.nvml_stub.processes import Sleepers


def read_recording(path):
    """The header and the frames, as plain dictionaries that a test may edit."""
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    header, *frames = map(json.loads, data.splitlines())
    return header, frames


class StubNode:
    """A fake GPU node. Start clients with `env`; `show` sets what they see.

    Frames are those of a recording. A GPU's `stub_fault` is "lost", "hang", "crash", "reset_required", "error" or
    "no_permission"; `stub_garbage` pads its utilization samples; `xids` raises those events once; no `memory_total`
    makes it a unified-memory card; `mig_instances` partitions it.
    `stub_events` raises other events, each a type and its data. `stub_sleeping_nvlinks` are among those that are up.
    An allocation's pid that no frame lists under `processes` is passed on as it is, so it may be a real one.
    `users` runs the processes under their recorded uids, and `logs` gives each a file for its output.
    `without` names NVML functions to leave out, and `early_535` gives that driver's longer process records.
    """

    def __init__(self, header, frames, costs=False, *, users=False, logs=False, without=(), early_535=False):
        self._scratch = tempfile.TemporaryDirectory(prefix="nvml-stub-")
        self.folder = Path(self._scratch.name)
        self.folder.chmod(0o755)  # clients and sleepers may run as other users
        self.header = header
        self._xids = []
        self.env = {
            **os.environ,
            "LD_LIBRARY_PATH": str(self.folder),
            "NVML_STUB_STATE": str(self.folder / "state"),
            **({"NVML_STUB_COSTS": "1"} if costs else {}),
        }
        self._library = build.library(without, early_535)
        self.install_library(header["driver_version"])
        shutil.copy(build.compiled("sleeper.c"), self.folder / "sleeper")
        processes = {process["pid"]: process for frame in frames for process in frame.get("processes", [])}
        self._sleepers = Sleepers(
            self.folder / "sleeper", list(processes.values()), users, self.folder if logs else None
        )
        self.pids = self._sleepers.pids  # recorded pid -> real pid
        self.show(frames[0])

    def install_library(self, version):
        """Replaces the library on disk, as a package upgrade does. Running clients keep the one that they loaded."""
        for old in self.folder.glob("libnvidia-ml.so.*"):
            old.unlink()
        shutil.copy(self._library, self.folder / f"libnvidia-ml.so.{version}")
        (self.folder / "libnvidia-ml.so.1").symlink_to(f"libnvidia-ml.so.{version}")

    def show(self, frame, init_error=0):
        """`init_error` is the NVML code that nvmlInit returns: 9 no driver, 18 version mismatch; -1 makes it hang."""
        lines = [state.driver_line(self.header, init_error)]
        for index, gpu in enumerate(frame["gpus"]):
            lines += state.gpu_lines(index, gpu, self.pids)
            self._xids += state.event_lines(index, gpu)
        (self.folder / "next").write_text("\n".join(lines + self._xids) + "\n")
        (self.folder / "next").replace(self.folder / "state")

    def play(self, frames, stop):
        start = time.monotonic()
        for frame in frames:
            if stop.wait(start + frame["time"] - frames[0]["time"] - time.monotonic()):
                return
            self.show(frame)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._sleepers.close()
        self._scratch.cleanup()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--costs", action="store_true", help="burn each call's real CPU time")
    parser.add_argument("--users", action="store_true", help="run processes under their recorded uids (needs root)")
    parser.add_argument("recording", type=Path)
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    header, frames = read_recording(args.recording)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with StubNode(header, frames, args.costs, users=args.users) as node:
        stop = threading.Event()
        player = threading.Thread(target=node.play, args=(frames, stop))
        client = subprocess.Popen(args.command, env=node.env)
        player.start()
        try:
            return client.wait()
        except KeyboardInterrupt:
            client.terminate()
            return client.wait()
        finally:
            stop.set()
            player.join()


if __name__ == "__main__":
    sys.exit(main())
