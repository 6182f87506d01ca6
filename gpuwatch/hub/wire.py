"""Opens and checks what agents send."""

import math
import zlib
from collections.abc import Iterable

import msgspec

from gpuwatch.config.daemon import is_node_name
from gpuwatch.decode_errors import describe_error
from gpuwatch.model.batch import FORMAT, MAX_EXPANDED_BYTES, Batch, SpoolRecord
from gpuwatch.model.finding import Alert

_GZIP = 16 + zlib.MAX_WBITS
_MAX_UNIX_TIME = 4e10  # far beyond any real clock, and within what dates can hold


class BadBatch(ValueError):
    pass


class OversizedBatch(BadBatch):
    pass


class _FormatField(msgspec.Struct):
    format: int = FORMAT


_batches, _spool_records = msgspec.msgpack.Decoder(Batch), msgspec.msgpack.Decoder(SpoolRecord)


def open_batch(body: bytes) -> Batch:
    try:
        inflater = zlib.decompressobj(_GZIP)
        content = inflater.decompress(body, MAX_EXPANDED_BYTES + 1)
        if len(content) > MAX_EXPANDED_BYTES:
            raise OversizedBatch(f"The batch expands to more than {MAX_EXPANDED_BYTES >> 20} MiB.")
        if not inflater.eof:
            raise BadBatch("The batch is cut off.")
        if (version := msgspec.msgpack.decode(content, type=_FormatField).format) > FORMAT:
            raise BadBatch(f"The batch has format {version}, and this hub reads up to {FORMAT}: upgrade the hub.")
        batch = _batches.decode(content)
    except zlib.error:
        raise BadBatch("The body is not a gzipped msgpack batch: it is not gzip, or is damaged.") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadBatch(f"The body is not a gzipped msgpack batch: {describe_error(error, Batch)}.") from None
    node = batch.sender.node
    if not is_node_name(node):
        raise BadBatch("The node's name must be 1 to 253 printable characters, with no slash.")
    if not 0 < batch.sender.push_interval <= 300:
        raise BadBatch("The push interval must be above 0 and at most 300 s.")
    _check(node, [(node, batch.sent_at)])
    _check(node, [(batch.report.node, batch.report.time)] if batch.report else [])
    _check_alerts(node, batch.firing or ())
    return batch


def open_spool_record(raw: msgspec.Raw, node: str) -> SpoolRecord:
    try:
        spool_record = _spool_records.decode(raw)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadBatch(f"Not a spool record: {describe_error(error, SpoolRecord)}.") from None
    _check_alerts(node, spool_record.changes)
    _check(node, ((piece.node, piece.end) for piece in spool_record.rollups))
    _check(node, ((record.postmortem.node, record.postmortem.time) for record in spool_record.postmortems))
    _check(node, ((request.node, request.time) for request in spool_record.requests))
    _check(node, ((node, event.time) for event in spool_record.xids))
    if not all(0 <= event.code < 1 << 32 and 0 < event.count < 1 << 31 for event in spool_record.xids):
        raise BadBatch("An Xid event holds an impossible number.")
    return spool_record


def _check_alerts(node: str, alerts: Iterable[Alert]) -> None:
    for alert in alerts:
        if alert.source != "agent" or alert.nodes != (alert.node,):
            raise BadBatch(f"An agent may raise alerts only about its own node, {node!r}.")
        _check(node, ((alert.node, time) for time in (alert.started_at, alert.time, alert.observed_at)))
        values = [alert.eta_seconds, alert.growth_bytes_per_second, *(alert.eta_range_seconds or ())]
        if not 0 < alert.revision < 1 << 31 or not all(math.isfinite(value or 0) for value in values):
            raise BadBatch(f"Alert {alert.id[:40]!r} holds an impossible number.")


def _check(node: str, stamps: Iterable[tuple[str, float]]) -> None:
    for about, time in stamps:
        if about != node:
            raise BadBatch(f"An agent may report only its own node, {node!r}.")
        if not 0 <= time < _MAX_UNIX_TIME:
            raise BadBatch(f"{time} is not a time.")
