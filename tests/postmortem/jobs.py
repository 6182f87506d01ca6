"""Real programs that end in a chosen way, when they are told to."""

import os
import signal
import sys

OOM = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 GiB. GPU 0 has a total capacity of 79.15 GiB "
    "of which 3.10 GiB is free. Including non-PyTorch memory, this process has 76.04 GiB memory in use. Of the "
    "allocated memory 75.20 GiB is allocated by PyTorch, and 120.00 MiB is reserved by PyTorch but unallocated."
)
SECRET = "hunter2hunter2"
_ENDINGS = {
    "oom": f"sys.exit({OOM!r})",
    "exception": f"raise KeyError('no shard-17 with password={SECRET}')",
    "kill": "os.kill(os.getpid(), signal.SIGKILL)",
    "clean": "print('done')",
}
_PROGRAM = """import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
print('step 1 loss 2.5', flush=True)
with open(sys.argv[0] + '.pid', 'w') as file:
    file.write(str(os.getpid()))
signal.sigtimedwait([signal.SIGUSR1], 120)
{ending}
"""


class Program:
    def __init__(self, folder, name, ending):
        self.name, self.path = f"{name}.py", folder / f"{name}.py"
        self.path.write_text(_PROGRAM.format(ending=_ENDINGS[ending]))
        self.command = f"{sys.executable} -S {self.path}"

    @property
    def pid(self):
        """None until it has started."""
        file = self.path.with_suffix(".py.pid")
        return int(file.read_text() or 0) or None if file.exists() else None

    def end(self):
        os.kill(self.pid, signal.SIGUSR1)
