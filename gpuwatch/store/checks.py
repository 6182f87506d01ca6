"""Refuses rollups that would put nonsense into charts and reports. They come from the network."""

from collections import Counter

import msgspec

from gpuwatch.config.daemon import is_node_name
from gpuwatch.model.history import MAX_ROLLUP_SECONDS, MAX_ROWS, MAX_TEXT, Rollup

# A node's clock may be hours off, as when it was set to local time. Further ahead, retention would never reach it.
FURTHEST_AHEAD = 2 * 86400
# Rounding, and a wall clock that runs slower than the one which measures elapsed time.
_SLACK_MILLISECONDS = 2000
_SLACK_RATIO = 1.1
_MAX_WATTS = 100_000

_decoder = msgspec.msgpack.Decoder(Rollup)


def check_rollup(piece: Rollup, now: float) -> None:
    """Raises ValueError."""
    try:
        # Decoding checks every type and bound, whoever built the rollup.
        piece = _decoder.decode(msgspec.msgpack.encode(piece))
    except (msgspec.MsgspecError, TypeError, OverflowError, UnicodeError) as error:
        raise ValueError(f"malformed slice: {error}") from None
    if problem := _problem_with_header(piece, now) or _problem_with_rows(piece) or _problem_with_usage(piece):
        raise ValueError(f"malformed slice: {problem}")


def _problem_with_header(piece: Rollup, now: float) -> str | None:
    if not is_node_name(piece.node):
        return "its node has no valid name"
    if not 0 <= piece.start <= piece.end <= piece.start + MAX_ROLLUP_SECONDS:
        return f"it must run forward for at most {MAX_ROLLUP_SECONDS} s"
    if not piece.end <= now + FURTHEST_AHEAD:
        return "it is dated more than 2 days ahead"
    if piece.run >= 1 << 63:
        return "its run is out of range"
    return None


def _problem_with_rows(piece: Rollup) -> str | None:
    if max(len(piece.processes), len(piece.usage)) > MAX_ROWS:
        return f"it has more than {MAX_ROWS} rows"
    if len({gpu.uuid for gpu in piece.gpus}) < len(piece.gpus):
        return "it lists a GPU twice"
    if any(not len(gpu.low) == len(gpu.mean) == len(gpu.high) for gpu in piece.gpus):
        return "its lowest, mean and highest readings differ in number"
    gpus, tenants = len(piece.gpus), len(piece.tenants)
    for rows in (piece.processes, piece.usage):
        if any(row.gpu >= gpus or row.tenant >= tenants for row in rows):
            return "a row names a GPU or a tenant that it does not list"
    for tenant in piece.tenants:
        texts = msgspec.structs.astuple(tenant.job) if tenant.job else ()
        if any(type(text) is str and len(text) > MAX_TEXT for text in texts):
            return f"a job's name is longer than {MAX_TEXT} characters"
    return None


def _problem_with_usage(piece: Rollup) -> str | None:
    most = (piece.end - piece.start) * 1000 * _SLACK_RATIO + _SLACK_MILLISECONDS
    held: Counter[int] = Counter()
    for row in piece.usage:
        held[row.gpu] += row.held
        if max(row.used + row.idle + row.stalled + row.stray + row.unknown, row.busy) > row.held:
            return "the parts of its usage exceed the time held"
    if any(time > most for time in held.values()) or any(gpu.milliseconds > most for gpu in piece.gpus):
        return "it counts more time than it lasted"
    if any(row.joules > _MAX_WATTS * most / 1000 for rows in (piece.gpus, piece.usage) for row in rows):
        return "it counts more energy than a GPU can draw"
    return None
