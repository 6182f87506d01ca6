"""The messages between the agent and its NVML child: marshalled tuples, each preceded by its length.

The child sends STARTED or FAILED once. It then answers each request (the arguments of `Worker.answer`) with COUNTED,
a TARGET and an outcome for each GPU, and DONE. After a hang or crash, the last TARGET names the cause.
"""

import marshal
import struct
from typing import Any

STARTED = "started"  # driver version, CUDA version
FAILED = "failed"  # NVML's code, its name or another explanation, the library's version; the child then exits
COUNTED = "counted"  # the number of GPUs
XIDS = "xids"  # [(uuid, code), ...]
TARGET = "target"  # a GPU's index, EVENTS, KERNEL_MODULE, or None for the driver as a whole
READ = "read"  # index, the fields of a Gpu
FAULT = "fault"  # index, the kind of fault
DENIED = "denied"  # index: a device cgroup or file mode keeps this GPU from us
DESCRIBED = "described"  # [the fields that name a Gpu, ...] from the kernel module, in NVML's order
DRIVER_CHANGED = "driver_changed"  # a new process might load another library, or find other GPUs
DONE = "done"  # the child's CPU seconds
BROKE = "broke"  # "hang" or "crash": the agent generates this for a child that timed out or died

EVENTS = "events"
KERNEL_MODULE = "kernel_module"

GPM_REFUSED = "gpm_refused"  # among the fields of READ, though not one of a Gpu

ChildMessage = tuple[Any, ...]
Fields = dict[str, Any]

_LENGTH = struct.Struct("I")


def pack(*message: object) -> bytes:
    body = marshal.dumps(message)  # type: ignore[arg-type]
    return _LENGTH.pack(len(body)) + body


def unpack(buffer: bytearray) -> ChildMessage | None:
    """Takes the first message out of the buffer, if all of it is there."""
    if len(buffer) < _LENGTH.size or len(buffer) < (end := _LENGTH.size + _LENGTH.unpack_from(buffer)[0]):
        return None
    message: ChildMessage = marshal.loads(buffer[_LENGTH.size : end])
    del buffer[:end]
    return message
