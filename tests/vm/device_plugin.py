"""A device plugin that offers the stand-in's GPUs. It runs on the host, and ssh carries its sockets to the kubelet."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

from tests.support.system import free_port
from tests.vm.guest import UUIDS

FOLDER = "/var/lib/kubelet/device-plugins"


def message(*fields):
    """Protobuf's encoding of the fields 1, 2 and so on, each a string or a message of under 128 bytes."""
    encoded = [field.encode() if isinstance(field, str) else field for field in fields]
    return b"".join(bytes([number << 3 | 2, len(field)]) + field for number, field in enumerate(encoded, 1))


@contextmanager
def device_plugin(guest):
    stopping = threading.Event()

    def list_and_watch(_request, _context):
        yield b"".join(message(message(uuid, "Healthy")) for uuid in UUIDS)
        stopping.wait()

    def allocate(request, _context):
        """The kubelet asks for one container at a time."""
        given = ",".join(uuid for uuid in UUIDS if uuid.encode() in request)
        return message(message(message("NVIDIA_VISIBLE_DEVICES", given)))

    methods = {
        "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
        "Allocate": grpc.unary_unary_rpc_method_handler(allocate),
    }
    server = grpc.server(ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)])
    own, kubelet = server.add_insecure_port("127.0.0.1:0"), f"127.0.0.1:{free_port()}"
    server.start()
    try:
        guest.wait("the kubelet's socket", lambda: guest.run(f"ls {FOLDER}/kubelet.sock", check=False))
        guest.forward("-R", f"{FOLDER}/gpus-{own}.sock", f"127.0.0.1:{own}")
        guest.forward("-L", kubelet, f"{FOLDER}/kubelet.sock")
        with grpc.insecure_channel(kubelet, options=[("grpc.enable_http_proxy", 0)]) as channel:
            register = channel.unary_unary("/v1beta1.Registration/Register")
            register(message("v1beta1", f"gpus-{own}.sock", "nvidia.com/gpu"), timeout=300)
        yield
    finally:
        stopping.set()
        server.stop(None)
