"""The agent and the hub in the guest, however they were started."""

from contextlib import contextmanager

from tests.support.manual import commands

TOKENS = {
    f"GPUWATCH_{name}": f"{name.lower()}-for-the-virtual-machine" for name in ("TOKEN", "READ_TOKEN", "INGEST_TOKEN")
}
OUT_OF_MEMORY = """Traceback (most recent call last):
  File "/work/train.py", line 41, in <module>
    loss.backward()
torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 90.00 GiB. GPU 0 has a total capacity of 79.10 GiB of \
which 78.10 GiB is free.
"""
UNITS = "gpuwatch-agent gpuwatch-hub"


class Daemon:
    def __init__(self, guest, address, token=TOKENS["GPUWATCH_READ_TOKEN"]):
        self.guest, self.address, self.token = guest, address, token

    def get(self, path):
        return self.guest.get(self.address, f"/api/v1/{path}", self.token) or {}

    def report(self):
        return self.get("nodes/node-01").get("report") or {}

    def process(self, pid, condition=lambda process: True):
        """Waits until the process is reported as `condition` wants it."""
        seen = []

        def found():
            seen[:] = [process for process in self.report().get("processes", []) if process["pid"] == pid]
            return next(filter(condition, seen), None)

        try:
            return self.guest.wait(f"pid {pid} in the report", found)
        finally:
            print("last reported as", seen)

    def alerts(self, kind):
        return [alert for alert in self.get("alerts").get("alerts", []) if alert["kind"] == kind]

    def alert(self, kind, containing=""):
        """Waits for such an alert."""
        return self.guest.wait(
            f"{kind} {containing}", lambda: next((one for one in self.alerts(kind) if containing in str(one)), None)
        )

    def assert_confirms_the_death_of(self, pid):
        """The process writes PyTorch's error to its standard error, wherever that leads, and ends."""
        self.process(pid)
        self.guest.run(f"cat >> /proc/{pid}/fd/2", "sleep 2", f"kill -KILL {pid}", input=OUT_OF_MEMORY)
        self.guest.show_gpus()

        def confirmed():
            found = self.get("postmortems").get("postmortems", [])
            return next((one for one in found if one["victim"]["pid"] == pid and one["confirmed"]), None)

        # The agent gives its child 2 minutes to explain a log, which a guest on a very busy host can exceed.
        logs = "<(journalctl --boot --unit gpuwatch-agent) /var/lib/docker/containers/*/*.log /var/log/pods/*/*/*.log"
        with self.guest.alarm(f"grep -sh 'pid {pid} could not be explained' {logs} || true"):
            postmortem = self.guest.wait("a confirmed post-mortem", confirmed)
        assert postmortem["findings"][0]["kind"] == "oom_capacity"


def journal(guest, unit):
    return guest.run(f"journalctl --boot --output cat --unit {unit}")


def install_unit(guest, role, **variables):
    """Follows the manual, and fills in the environment file before the last command starts the unit."""
    *prepare, start = commands("systemd", {"agent.env": f"{role}.env", "now gpuwatch-agent": f"now gpuwatch-{role}"})
    guest.run(*prepare)
    guest.run(f"cat >> /etc/gpuwatch/{role}.env", input="".join(f"{key}={value}\n" for key, value in variables.items()))
    return start


@contextmanager
def units_removed_afterwards(guest):
    try:
        ended = "journalctl --boot --output cat --since=@{} --unit 'gpuwatch-*' | grep -E 'Deactivated|exited' || true"
        with guest.alarm(ended.format(guest.run("date +%s"))):
            yield
    finally:
        guest.run(
            f"systemctl disable --now {UNITS} || true",
            "rm -rf /etc/gpuwatch /var/lib/gpuwatch-{agent,hub} /etc/systemd/system/gpuwatch-* /etc/sysusers.d",
        )
