"""A Debian guest under QEMU's software emulation, whose only link to the outside is ssh on the host's loopback.

    python -m tests.vm.guest [--same-disk]

builds the disk, boots the guest and keeps it until Ctrl-C. Meanwhile `make test-vm` uses that guest, and
`ssh -F .vm/ssh_config guest` logs in.
"""

import shlex
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import urllib3

from tests.nvml_stub import state
from tests.support.system import free_port
from tests.vm import disk
from tests.vm.disk import CLONE, DRIVER, WORK

SSH = ["ssh", "-F", str(WORK / "ssh_config")]
CONSOLE = WORK / "console.log"
UUIDS = [f"GPU-{index:08x}-1111-2222-3333-444444444444" for index in range(4)]
# A step takes about thirty times as long as on the host, and longer still on a busy one.
MAX_WAIT_SECONDS = 900
GIB = 1 << 30


class Guest:
    def __init__(self):
        # Shell commands that print something once waiting is pointless, such as the name of a failed unit.
        self.alarms = ["systemctl --failed --no-legend"]
        self._forwards, self._started = {}, []
        self._http = urllib3.PoolManager(retries=False, timeout=120)

    def is_connected(self):
        return subprocess.run([*SSH, "-O", "check", "guest"], capture_output=True).returncode == 0

    def connect(self, check=lambda: None):
        """Opens the one connection that every command and forward shares, since a login is slow."""
        self._forwards.clear()
        deadline = time.monotonic() + MAX_WAIT_SECONDS
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        while subprocess.run([*SSH, "-MNf", "guest"], **quiet).returncode:
            check()
            assert time.monotonic() < deadline, f"the guest did not boot: see {CONSOLE}"
            time.sleep(2)

    def reboot(self):
        self.end_started()
        deadline, earlier = time.monotonic() + MAX_WAIT_SECONDS, CONSOLE.stat().st_size
        self.run("systemctl reboot", check=False)
        while b"reboot: Restarting" not in CONSOLE.read_bytes()[earlier:]:
            assert time.monotonic() < deadline, "the guest did not shut down"
            time.sleep(1)
        subprocess.run([*SSH, "-O", "exit", "guest"], capture_output=True)
        self.connect()

    def run(self, *lines, check=True, input=""):
        """Runs shell commands as root, in the clone, and returns their output. The first that fails ends them."""
        script = "\n".join([f"set -e -o pipefail; cd {CLONE}", *lines])
        done = subprocess.run(
            [*SSH, "guest", script], input=input, capture_output=True, text=True, timeout=MAX_WAIT_SECONDS
        )
        assert done.returncode == 0 or not check, f"{script}\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
        return done.stdout.strip()

    def write(self, path, text):
        self.run(f"cat > {path}.new", f"mv {path}.new {path}", input=text)

    def start_as(self, user, command, **variables):
        """Starts a process outside any job or container, and returns its pid."""
        env = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
        become = f"setpriv --reuid {user} --regid {user} --init-groups"
        self._started.append(self.run(f"{become} env {env} {command} </dev/null >/dev/null 2>&1 & echo $!"))
        return int(self._started[-1])

    def end_started(self):
        while self._started:
            self.run(f"kill {self._started.pop()}", check=False)

    def forward(self, option, listen, target):
        """`option` is ssh's -L or -R. It lasts until the guest reboots."""
        disk.run(*SSH, "-O", "forward", option, f"{listen}:{target}", "guest")

    @contextmanager
    def forwarding(self, option, listen, target):
        self.forward(option, listen, target)
        try:
            yield
        finally:
            disk.run(*SSH, "-O", "cancel", option, f"{listen}:{target}", "guest")

    def get(self, address, path, token=None):
        """The JSON that a server in the guest answers with, or None while it does not answer or has no such thing."""
        if address not in self._forwards:
            self._forwards[address] = f"127.0.0.1:{free_port()}"
            self.forward("-L", self._forwards[address], address)
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        with suppress(urllib3.exceptions.HTTPError):
            response = self._http.request("GET", f"http://{self._forwards[address]}{path}", headers=headers)
            assert response.status in (200, 404, 503), response.data
            return response.json() if response.status == 200 else None
        return None

    def wait(self, what, condition):
        """Polls until `condition` returns something true, and returns that. It fails as soon as an alarm goes off."""
        deadline, polls = time.monotonic() + MAX_WAIT_SECONDS, 0
        while not (result := condition()):
            assert time.monotonic() < deadline, f"still waiting for {what}"
            if (polls := polls + 1) % 5 == 0:
                assert not (alarm := self.run(*self.alarms)), f"{alarm}\nwhile waiting for {what}"
            time.sleep(3)
        return result

    @contextmanager
    def alarm(self, command):
        self.alarms.append(command)
        try:
            yield
        finally:
            self.alarms.remove(command)

    def show_gpus(self, *pids_by_gpu, memory=GIB):
        """Makes the driver report four H100s, where these processes are busy on GPU 0, GPU 1 and so on."""
        lines = [state.driver_line({"driver_version": "580.178.04", "cuda_version": "13.0"}, 0)]
        for index, uuid in enumerate(UUIDS):
            pids = pids_by_gpu[index] if index < len(pids_by_gpu) else []
            gpu = {
                "uuid": uuid,
                "minor": index,
                "memory_total": 80 * GIB,
                "memory_used": memory * len(pids),
                "memory_free": 80 * GIB - memory * len(pids),
                "utilization": 90 if pids else 0,
                "allocations": [{"pid": pid, "memory_used": memory, "sm_utilization": 90} for pid in pids],
            }
            lines += state.gpu_lines(index, gpu, {})
        self.write(f"{DRIVER}/state", "\n".join(lines) + "\n")


@contextmanager
def booted():
    """Nothing that the guest writes is kept."""
    port = free_port()
    CONSOLE.write_text("")
    (WORK / "ssh_config").write_text(f"""
        HostName 127.0.0.1
        Port {port}
        User root
        IdentityFile {disk.KEY}
        ControlPath {WORK}/ssh
        StrictHostKeyChecking no
        UserKnownHostsFile /dev/null
        BatchMode yes
        ConnectTimeout 30
        LogLevel error
    """)
    command = [
        *("qemu-system-x86_64", "-accel", "tcg", "-smp", "1", "-m", "3G", "-nodefaults", "-display", "none"),
        *("-kernel", WORK / "vmlinuz", "-initrd", WORK / "initrd.img", "-serial", f"file:{CONSOLE}"),
        *("-append", "root=/dev/vda rw console=ttyS0 quiet net.ifnames=0 mitigations=off nosoftlockup"),
        *("-drive", f"file={disk.DISK},format=raw,if=virtio,cache=unsafe,snapshot=on", "-device", "virtio-rng-pci"),
        *("-netdev", f"user,id=net,restrict=on,hostfwd=tcp:127.0.0.1:{port}-:22"),
        *("-device", "virtio-net-pci,netdev=net,romfile="),
    ]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as qemu:

        def check():
            assert qemu.poll() is None, "QEMU ended"
            assert b"Kernel panic" not in CONSOLE.read_bytes(), f"see {CONSOLE}"

        try:
            guest = Guest()
            guest.connect(check)
            yield guest
        finally:
            subprocess.run([*SSH, "-O", "exit", "guest"], capture_output=True)
            qemu.kill()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if "--same-disk" not in sys.argv:
        disk.build()
    with booted(), suppress(KeyboardInterrupt):
        print("The guest is up.", flush=True)
        signal.pause()
