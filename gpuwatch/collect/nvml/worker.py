"""The NVML child's main loop."""

import os
import resource
import select
import signal
import threading
import time
from collections.abc import Collection

from gpuwatch.collect.nvml import codes, kernel_module, library, protocol
from gpuwatch.collect.nvml.device import NvmlDevice, open_device
from gpuwatch.collect.nvml.events import XidEvents

_REQUEST_DESCRIPTOR = 0


class NvmlReader:
    def __init__(self) -> None:
        # The library may print to stdout, so answers go out on a descriptor of their own.
        self._answers = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self._devices: dict[int, NvmlDevice] = {}
        self._count: int | None = None
        self._events: XidEvents | None = None

    def send(self, *message: object) -> None:
        """Buffers the message until the next `send_now`, so that the parent wakes only once for each GPU."""
        self._answers.write(protocol.pack(*message))

    def send_now(self, *message: object) -> None:
        self.send(*message)
        self._answers.flush()

    def serve(self) -> None:
        if code := library.start():
            self.send_now(protocol.FAILED, code, library.error_name(code), library.library_version())
            return
        self._loaded = library.loaded_file()
        self._installation = self._read_installation()
        self.send_now(protocol.STARTED, library.ask("nvmlSystemGetDriverVersion"), library.cuda_version())
        buffer = bytearray()
        while received := os.read(_REQUEST_DESCRIPTOR, 4096):
            buffer += received
            if request := protocol.unpack(buffer):
                self.answer(**request[0])

    def answer(
        self,
        only: Collection[int] | None = None,
        skip: Collection[int] = (),
        events: bool = False,
        describe: bool = False,
        check_driver: bool = False,
    ) -> None:
        code, count = library.attempt("nvmlDeviceGetCount")
        if code:
            self.send_now(protocol.FAILED, code, library.error_name(code), None)
            return
        if count != self._count:  # an index may now mean another GPU
            self._count = count
            self._devices.clear()
        self.send(protocol.COUNTED, count)
        if events:  # events come first, so that the Xid that explains a hang is sent before the hang
            self.send_now(protocol.TARGET, protocol.EVENTS)
            self._report_events()
        if describe:
            self.send_now(protocol.TARGET, protocol.KERNEL_MODULE)
            self.send(protocol.DESCRIBED, kernel_module.describe_gpus())
        for index in range(count):
            if index not in skip and (only is None or index in only):
                self.send_now(protocol.TARGET, index)
                self._report_gpu(index)
        if check_driver:
            self.send_now(protocol.TARGET, None)
            if self._read_installation() != self._installation or not library.still_starts():
                self.send(protocol.DRIVER_CHANGED)
        self.send(protocol.TARGET, None)
        self.send_now(protocol.DONE, time.process_time())

    def _report_events(self) -> None:
        self._events = self._events or XidEvents()
        if xids := self._events.drain():
            self.send(protocol.XIDS, xids)

    def _report_gpu(self, index: int) -> None:
        try:
            if (device := self._devices.get(index) or open_device(index)) is None:
                self.send(protocol.DENIED, index)
                return
            self._devices[index] = device
            if self._events:
                self._events.watch(device)
            self.send(protocol.READ, index, device.read(time.monotonic()))
        except library.GpuFault as fault:
            self.send(protocol.FAULT, index, str(fault))

    def _read_installation(self) -> object:
        """Identifies the installed library and GPUs. A running NVML does not notice when either changes."""
        return library.installed_file(self._loaded), kernel_module.gpu_folders()


def _exit_with_parent() -> None:
    """The parent's end of the pipe closes however it dies. PR_SET_PDEATHSIG would follow one of its threads."""
    hang_up = select.poll()
    hang_up.register(_REQUEST_DESCRIPTOR, 0)
    hang_up.poll()
    os._exit(0)


def main() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a GPU that crashes every probe must not fill the disk
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    worker = NvmlReader()
    try:
        worker.serve()
    except Exception as error:  # a bug of ours, which must not be blamed on a GPU
        worker.send_now(protocol.FAILED, codes.UNKNOWN, repr(error), None)
    os._exit(0)
