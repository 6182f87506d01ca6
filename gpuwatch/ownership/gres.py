"""Reads Slurm's ways of listing a job's GPUs."""

import re

from msgspec import Struct

from gpuwatch.ownership.log_once import warn_once

_MAX_GRES_CHARS = 4096  # shards of 56 MIG instances take under 1,000; the pattern is quadratic on one long word
_RESOURCE = re.compile(r"(?:gres[:/])?([\w-]+)((?::[^,()]*)?)(?:\(([^()]*)\))?(?:,|$)")
_RANGE = re.compile(r"([0-9]{1,3})(?:-([0-9]{1,3}))?")
_SHARE = re.compile(r"([0-9]{1,12})/[0-9]{1,12}")


class SlurmGpus(Struct, frozen=True):
    positions: frozenset[int]  # in Slurm's own list of the node's GPUs
    shared: bool = False


def read_positions(text: str) -> frozenset[int] | None:
    """Parses a list such as `0-1,3`, and returns None for anything else."""
    ranges = [_RANGE.fullmatch(part.strip()) for part in text.split(",")]
    spans = [range(int(match[1]), int(match[2] or match[1]) + 1) for match in ranges if match]
    return frozenset(n for span in spans for n in span) if all(ranges) and all(spans) else None


def read_gres(text: str) -> SlurmGpus | None:
    """Finds `gpu:h100:3(IDX:0-1,3)` or `shard:2(0/4,2/4)` among a job's resources. None means unknown GPUs."""
    if len(text) > _MAX_GRES_CHARS:
        warn_once(f"cannot read a GRES of Slurm's that is longer than {_MAX_GRES_CHARS:,} characters")
        return None
    if _RESOURCE.sub("", text) and text != "(null)":
        warn_once(f"cannot read Slurm's GRES={text}")
        return None
    positions: set[int] = set()
    shared = False
    for name, amount, detail in _RESOURCE.findall(text):
        if name not in ("gpu", "shard", "mps") or amount.endswith(":0"):
            continue
        found = _positions_in(detail, whole=name == "gpu")
        if found is None:
            if name == "gpu" and not detail.startswith("CNT:"):  # a count with no devices is a valid reply
                warn_once(f"cannot read Slurm's GRES={text}")
            return None
        positions |= found
        shared |= name != "gpu"
    return SlurmGpus(frozenset(positions), shared)


def _positions_in(detail: str, whole: bool) -> frozenset[int] | None:
    if detail.startswith("IDX:"):
        return read_positions(detail.removeprefix("IDX:"))
    shares = [_SHARE.fullmatch(part) for part in detail.split(",")]
    if whole or not all(shares):
        return None
    return frozenset(position for position, share in enumerate(shares) if share and int(share[1]))
