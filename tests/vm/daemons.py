"""The agent and the hub in the guest, however they were started."""

from contextlib import contextmanager

from tests.vm.manual import commands

TOKENS = {
    f"GPUWATCH_{name}": f"{name.lower()}-for-the-virtual-machine" for name in ("TOKEN", "READ_TOKEN", "INGEST_TOKEN")
}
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


def install_unit(guest, role, **variables):
    """Follows the manual, and fills in the environment file before the last command starts the unit."""
    *prepare, start = commands("systemd", {"agent.env": f"{role}.env", "now gpuwatch-agent": f"now gpuwatch-{role}"})
    guest.run(*prepare)
    guest.run(f"cat >> /etc/gpuwatch/{role}.env", input="".join(f"{key}={value}\n" for key, value in variables.items()))
    return start


@contextmanager
def units_removed_afterwards(guest):
    try:
        with guest.alarm(f"systemctl show --property NRestarts {UNITS} | grep '=[1-9]' || true"):
            yield
    finally:
        guest.run(
            f"systemctl disable --now {UNITS} || true",
            "rm -rf /etc/gpuwatch /var/lib/gpuwatch-{agent,hub} /etc/systemd/system/gpuwatch-* /etc/sysusers.d",
        )
