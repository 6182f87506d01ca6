"""Asks the kubelet's pod-resources API which devices each pod has. It needs the `kubernetes` extra, for gRPC."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from gpuwatch.model.schedulers import Pod, PodContainer

DRA_DRIVER = "gpu.nvidia.com"
DraGpus = Mapping[tuple[str, str], str]  # device ids, by pool and device name

_LIST_METHOD = "/v1.PodResourcesLister/List"
_DEADLINE_SECONDS = 5
_MAX_REPLY_BYTES = 16 << 20
# An empty message takes 2 bytes in the reply and hundreds once decoded. A node has a few hundred pods.
_MAX_FIELDS = 200_000
_VARINT, _LENGTH_DELIMITED = 0, 2  # protobuf's wire types
_FIXED_WIDTHS = {1: 8, 5: 4}  # in bytes, by wire type


def gpu_ids(resource: str, ids: Iterable[str]) -> list[str]:
    """Sites rename the resource, as in nvidia.com/a100, and then only the ids show that it is a GPU."""
    is_gpu = resource.startswith(("nvidia.com/gpu", "nvidia.com/mig-"))
    return [name for name in ids if is_gpu or name.startswith(("GPU-", "MIG-"))]


def list_pods(socket_path: Path, dra_gpus: DraGpus) -> list[Pod] | None:
    """Returns None without gRPC. A kubelet that does not answer is an OSError, and a bad answer a ValueError."""
    try:
        import grpc  # imported here, so that only a Kubernetes node spends its 20 MB
    except ImportError:
        return None
    options = [("grpc.max_receive_message_length", _MAX_REPLY_BYTES), ("grpc.enable_http_proxy", 0)]
    try:
        with grpc.insecure_channel(f"unix:{socket_path}", options) as channel:
            call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(_LIST_METHOD)
            return read_pods(call(b"", timeout=_DEADLINE_SECONDS), dra_gpus)
    except grpc.RpcError as error:
        raise OSError(error.code().name) from None


class _Decoder:
    """Counts the fields of one reply."""

    def __init__(self) -> None:
        self._count = 0

    def fields(self, message: bytes) -> dict[int, list[bytes]]:
        """Returns a message's strings and nested messages by field number, which spares us a protobuf dependency."""
        fields: dict[int, list[bytes]] = defaultdict(list)
        position = 0
        while position < len(message):
            self._count += 1
            if self._count > _MAX_FIELDS:
                raise ValueError(f"the reply has more than {_MAX_FIELDS:,} fields")
            tag, position = _varint(message, position)
            number, wire_type = tag >> 3, tag & 7
            if wire_type == _VARINT:
                _, position = _varint(message, position)
            elif wire_type == _LENGTH_DELIMITED:
                length, position = _varint(message, position)
                fields[number].append(message[position : position + length])
                position += length
            elif wire_type in _FIXED_WIDTHS:
                position += _FIXED_WIDTHS[wire_type]
            else:
                raise ValueError("the reply is not a protobuf message")
        if position > len(message):
            raise ValueError("the reply is cut short")
        return fields


def read_pods(reply: bytes, dra_gpus: DraGpus) -> list[Pod]:
    """Decodes a ListPodResourcesResponse. The field numbers are from the kubelet's api.proto."""
    decoder, pods = _Decoder(), []
    for pod in map(decoder.fields, decoder.fields(reply)[1]):
        containers = list(map(decoder.fields, pod[3]))
        pods.append(
            Pod(
                name=_text(pod[1]),
                namespace=_text(pod[2]),
                containers=tuple(_container(decoder, container, dra_gpus) for container in containers),
                # Before Kubernetes 1.34 a kubelet lists claims only behind a feature gate, so only one that does list
                # some has shown that it can.
                may_have_claims=not any(container[5] for container in containers),
            )
        )
    return pods


def _container(decoder: _Decoder, container: dict[int, list[bytes]], dra_gpus: DraGpus) -> PodContainer:
    device_ids: list[str] = []
    for devices in map(decoder.fields, container[2]):
        device_ids += gpu_ids(_text(devices[1]), (name.decode() for name in devices[2]))
    claimed = [gpu for claim in container[5] for gpu in _claimed_gpus(decoder, decoder.fields(claim), dra_gpus)]
    known = None if None in claimed else (*device_ids, *filter(None, claimed))
    return PodContainer(name=_text(container[1]), device_ids=known)


def _claimed_gpus(decoder: _Decoder, claim: dict[int, list[bytes]], dra_gpus: DraGpus) -> Iterator[str | None]:
    """Yields None for what is or may be a GPU, and cannot be identified. Other drivers' devices are passed over."""
    for device in map(decoder.fields, claim[4] or [b""]):
        # Kubelets before 1.31 name no driver.
        if _text(device[2]) in (DRA_DRIVER, ""):
            gpu = dra_gpus.get((_text(device[3]), _text(device[4])))
            # A claim on part of a GPU's capacity has a share id. It is written as the device plugin writes a replica.
            yield f"{gpu}::0" if gpu and device[5] and "::" not in gpu else gpu


def _text(values: list[bytes]) -> str:
    return values[-1].decode() if values else ""


def _varint(message: bytes, start: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(message[start : start + 10]):
        value |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return value, start + count + 1
    raise ValueError("the reply is cut short")
