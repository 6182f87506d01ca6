"""Real, sleeping processes that look in /proc like the recorded ones."""

import contextlib
import os
import signal
from collections import defaultdict


class Sleepers:
    """`pids` maps each recorded pid to its real one. A recorded parent that was not itself recorded is a `launcher`."""

    def __init__(self, program, processes, users, log_folder=None):
        self._log_folder = log_folder
        self._program = program
        self._users = users
        self._children = defaultdict(list)
        for process in processes:
            self._children[process.get("ppid") or 0].append(process)
        read_end, write_end = os.pipe()
        self._leaders = [
            self._spawn({"pid": ppid, "command": ["launcher"], "env": {}}, write_end, leader=True)
            for ppid in self._children.keys() - {process["pid"] for process in processes}
        ]
        os.close(write_end)
        with os.fdopen(read_end) as pipe:  # ends when every process has exec'd
            self.pids = {int(recorded): int(real) for recorded, real in map(str.split, pipe)}

    def _spawn(self, process, report, leader=False):
        """Starts a process and its descendants; a leader gets a process group of its own."""
        if pid := os.fork():
            return pid
        try:
            if leader:
                os.setsid()
            os.write(report, b"%d %d\n" % (process["pid"], os.getpid()))
            for child in self._children.get(process["pid"], []):
                self._spawn(child, report)
            if self._log_folder:
                log = os.open(self._log_folder / f"{process['pid']}.log", os.O_WRONLY | os.O_CREAT)
                os.dup2(log, 1)
                os.dup2(log, 2)
            if self._users and process.get("uid"):
                os.setgroups([])
                os.setgid(process["uid"])
                os.setuid(process["uid"])
            env = {"WIPE": "1"} if process.get("env") is None else process["env"]
            os.execve(self._program, process.get("command") or ["sleeper"], env)
        finally:
            os._exit(1)

    def close(self):
        for leader in self._leaders:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(leader, signal.SIGKILL)
            os.waitpid(leader, 0)
