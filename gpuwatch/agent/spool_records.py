"""Divides, rewrites and inspects the records in an agent's spool."""

from collections.abc import Iterator, Sequence

import msgspec
from msgspec import structs

from gpuwatch.agent.trimming import trimmed_alerts
from gpuwatch.model.batch import SpoolRecord
from gpuwatch.model.postmortem import PostMortemRecord

# An alert takes about 1 KiB, so a record of this many passes any proxy that lets a report through.
_MAX_CHANGES_PER_RECORD = 16
_MAX_CHANGE_BYTES = 32 << 10
# A hub of release 0.1.0 has these words in its reason when it refuses a rollup or a post-mortem for its date.
_DATED_AHEAD_REASONS = ("dated more than 2 days ahead", "its id, node, time, revision or size is out of bounds")

_decoder = msgspec.msgpack.Decoder(SpoolRecord)


def divided(record: SpoolRecord) -> Iterator[SpoolRecord]:
    """Alerts and post-mortems get records of their own, so that one that is refused takes nothing else with it."""
    changes = [trimmed_alerts([alert], _MAX_CHANGE_BYTES)[0] for alert in record.changes]
    for start in range(0, len(changes), _MAX_CHANGES_PER_RECORD):
        yield SpoolRecord(changes=tuple(changes[start : start + _MAX_CHANGES_PER_RECORD]))
    if record.rollups or record.xids or record.requests:
        yield structs.replace(record, changes=(), postmortems=())
    for postmortem in record.postmortems:
        yield SpoolRecord(postmortems=(postmortem,))


def smaller_records(content: bytes) -> list[SpoolRecord]:
    """What to send in place of a record that is too large. It is empty if the record cannot be made smaller."""
    record = _decoded(content)
    parts = [SpoolRecord(changes=(alert,)) for alert in record.changes]
    parts += divided(structs.replace(record, changes=()))
    if len(parts) > 1:
        return parts
    bare = tuple(PostMortemRecord(each.postmortem, b"") for each in record.postmortems if each.recording)
    return [SpoolRecord(postmortems=bare)] if bare else []


def renamed(content: bytes, node: str) -> bytes:
    """A hub takes only records about their sender, so those from before the node was renamed get its present name."""
    record = _decoded(content)
    new = structs.replace(
        record,
        changes=tuple(structs.replace(alert, node=node, nodes=(node,)) for alert in record.changes),
        rollups=tuple(structs.replace(rollup, node=node) for rollup in record.rollups),
        postmortems=tuple(
            structs.replace(each, postmortem=structs.replace(each.postmortem, node=node)) for each in record.postmortems
        ),
        requests=tuple(structs.replace(request, node=node) for request in record.requests),
    )
    return content if new == record else msgspec.msgpack.encode(new)


def sorts_in(content: bytes) -> frozenset[str]:
    """Which sorts of thing the record holds. A hub stores each sort differently, and may fail on just one."""
    record = _decoded(content)
    return frozenset(name for name in ("changes", "rollups", "postmortems", "requests") if getattr(record, name))


def refused_for_their_date(contents: Sequence[bytes], reasons: Sequence[str]) -> tuple[set[int], list[str]]:
    """The positions of the records that a hub of release 0.1.0 refused for its slow clock, and its other reasons.

    It gives one reason for each rollup or post-mortem, and no positions. Those that it refused have the latest dates.
    """
    others = [reason for reason in reasons if not any(words in reason for words in _DATED_AHEAD_REASONS)]
    count, dates = len(reasons) - len(others), []
    for position, record in enumerate(map(_decoded, contents) if count else ()):
        dates += [(rollup.end, position) for rollup in record.rollups]
        dates += [(each.postmortem.time, position) for each in record.postmortems]
    return {position for _, position in sorted(dates, reverse=True)[:count]}, others


def _decoded(content: bytes) -> SpoolRecord:
    """A damaged record reads as empty. It is sent as it is, and the hub says what is wrong with it."""
    try:
        return _decoder.decode(content)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return SpoolRecord()
