"""Refuses rollups that would put nonsense into charts and reports. They come from the network."""

import msgspec

from gpuwatch.config.daemon import is_node_name
from gpuwatch.model.history import MAX_ROLLUP_SECONDS, MAX_ROWS, MAX_TEXT, Rollup

# A node's clock may be hours off, as when it was set to local time. Data dated further ahead would outlive retention.
MAX_FUTURE_SECONDS = 2 * 86400
# A rollup may count a little more time than it spans, from rounding or from a wall clock that runs slow.
_MAX_OVERCOUNT_MILLISECONDS = 2000
_MAX_OVERCOUNT_RATIO = 1.1
_MAX_WATTS = 100_000

_decoder = msgspec.msgpack.Decoder(Rollup)


def check_rollup(rollup: Rollup, now: float, is_decoded: bool = False) -> None:
    """Raises ValueError. Decoding checks every type and bound, so a rollup that was built instead is put through it."""
    try:
        rollup = rollup if is_decoded else _decoder.decode(msgspec.msgpack.encode(rollup))
    except (msgspec.MsgspecError, TypeError, OverflowError, UnicodeError) as error:
        raise ValueError(f"malformed rollup: {error}") from None
    if problem := _problem_with_header(rollup, now) or _problem_with_rows(rollup) or _problem_with_usage(rollup):
        raise ValueError(f"malformed rollup: {problem}")


def _problem_with_header(rollup: Rollup, now: float) -> str | None:
    if not is_node_name(rollup.node):
        return "its node has no valid name"
    if not 0 <= rollup.start <= rollup.end <= rollup.start + MAX_ROLLUP_SECONDS:
        return f"it must run forward for at most {MAX_ROLLUP_SECONDS} s"
    if not rollup.end <= now + MAX_FUTURE_SECONDS:
        return "it is dated more than 2 days ahead"
    if rollup.run >= 1 << 63:
        return "its run is out of range"
    return None


def _problem_with_rows(rollup: Rollup) -> str | None:
    if max(len(rollup.processes), len(rollup.usage), len(rollup.hosts)) > MAX_ROWS:
        return f"it has more than {MAX_ROWS} rows"
    if len({gpu.uuid for gpu in rollup.gpus}) < len(rollup.gpus):
        return "it lists a GPU twice"
    if any(not len(gpu.low) == len(gpu.mean) == len(gpu.high) for gpu in rollup.gpus):
        return "its lowest, mean and highest readings differ in number"
    gpus, user_jobs = len(rollup.gpus), len(rollup.user_jobs)
    for rows in (rollup.processes, rollup.usage):
        if any(row.gpu >= gpus or row.user_job >= user_jobs for row in rows):
            return "a row names a GPU or a job that it does not list"
    if any(row.user_job >= user_jobs or len(row.mean) != len(row.high) for row in rollup.hosts):
        return "a job's use of the host names a job that it does not list, or lacks values"
    if max((row.milliseconds for row in rollup.hosts), default=0) > _max_milliseconds(rollup):
        return "it counts more time than it lasted"
    fields = (field for each in rollup.user_jobs if each.job for field in msgspec.structs.astuple(each.job) if field)
    if any(type(field) is str and len(field) > MAX_TEXT for field in fields):
        return f"a job's name is longer than {MAX_TEXT} characters"
    return None


def _max_milliseconds(rollup: Rollup) -> float:
    return (rollup.end - rollup.start) * 1000 * _MAX_OVERCOUNT_RATIO + _MAX_OVERCOUNT_MILLISECONDS


def _problem_with_usage(rollup: Rollup) -> str | None:
    max_milliseconds = _max_milliseconds(rollup)
    held = [0] * len(rollup.gpus)
    for row in rollup.usage:
        held[row.gpu] += row.held
        parts = row.used + row.idle + row.stalled + row.stray + row.unknown
        if parts > row.held or row.busy > row.held:
            return "the parts of its usage exceed the time held"
    if any(time > max_milliseconds for time in (*held, *(gpu.milliseconds for gpu in rollup.gpus))):
        return "it counts more time than it lasted"
    max_joules = _MAX_WATTS * max_milliseconds / 1000
    if any(row.joules > max_joules for rows in (rollup.gpus, rollup.usage) for row in rows):
        return "it counts more energy than a GPU can draw"
    return None
