"""The types of settings: durations and sizes as people type them, and secrets."""

import math
import re
from typing import ClassVar

import msgspec

# The prefix of the placeholder for a secret whose file this user may not read. It is a URL, so that it validates.
UNREADABLE = "https://unreadable.invalid/"

_SECONDS = {
    "ms": 0.001,
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
    **dict.fromkeys(["w", "week", "weeks"], 7 * 86400),
}
_MAX_CHARS = 100  # of a duration or a size; their patterns take quadratic time on a long run of digits
_DURATION_EXAMPLES = "90s, 30m, 1h30m or 7d"
_SIZE_EXAMPLES = "512M, 20G or 20 GiB"
_NUMBER = r"(\d+(?:\.\d+)?|\.\d+)"
_DURATION_PART = re.compile(rf"{_NUMBER}\s*([a-z]+)\s*")
_SIZE = re.compile(rf"{_NUMBER}\s*(?:([kmgt])(i?b?)|b|bytes?)?")


class Section(msgspec.Struct, frozen=True, kw_only=True):
    """A table of the config file. Check values in `__post_init__`, raising a ValueError that names the key."""


class AgentSection(Section, frozen=True, kw_only=True):
    """A table that has no effect on a hub."""

    shared_keys: ClassVar[tuple[str, ...]] = ()  # the exceptions, which a hub or the commands beside it read too


def about(description: str) -> msgspec.Meta:
    """A setting's line in the manual: `key: Annotated[int, about("...")] = 1`."""
    return msgspec.Meta(description=description)


def _short_text(value: object, what: str, examples: str) -> str:
    text = str(value).strip().lower()
    if len(text) > _MAX_CHARS:
        raise ValueError(f"a {what} has at most {_MAX_CHARS} characters, not {len(text):,}; write it like {examples}")
    return text


class Duration(float):
    """Seconds. A bare number is seconds too."""

    @classmethod
    def parse(cls, value: object) -> "Duration":
        text = _short_text(value, "duration", _DURATION_EXAMPLES)
        parts = _DURATION_PART.findall(text)
        if re.fullmatch(_NUMBER, text):
            parts = [(text, "s")]
        elif _DURATION_PART.sub("", text) or any(unit not in _SECONDS for _, unit in parts):
            parts = []
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
        if not parts or not math.isfinite(seconds):
            raise ValueError(f"{value!r} is not a duration; write it like {_DURATION_EXAMPLES}")
        return cls(seconds)

    def text(self) -> str:
        for unit in "dhm":
            if self and self % _SECONDS[unit] == 0:
                return f"{self / _SECONDS[unit]:.0f}{unit}"
        return f"{self:.3f}".rstrip("0").rstrip(".") + "s"


class Size(int):
    """Bytes. `20G` and `20 GiB` are binary, as in Slurm and nvidia-smi; `20 GB` is decimal."""

    @classmethod
    def parse(cls, value: object) -> "Size":
        match = _SIZE.fullmatch(_short_text(value, "size", _SIZE_EXAMPLES))
        if not match or float(match[1]) > 2**63:
            raise ValueError(f"{value!r} is not a size; write it like {_SIZE_EXAMPLES}")
        number, prefix, suffix = match.groups()
        power = "kmgt".index(prefix) + 1 if prefix else 0
        return cls(float(number) * (1000 if suffix == "b" else 1024) ** power)

    def text(self) -> str:
        for power, prefix in reversed(list(enumerate("KMGT", 1))):
            for base, suffix in ((1024, "iB"), (1000, "B")):
                if self and self % base**power == 0:
                    return f"{self // base**power} {prefix}{suffix}"
        return f"{self:d}"


class Secret:
    """A value that must not reach a log, a page or an error message. Every secret setting has a `_file` form."""

    def __init__(self, value: str) -> None:
        self._value = value

    def reveal(self) -> str:
        return self._value

    def __repr__(self) -> str:
        return "<secret>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Secret) and other._value == self._value

    def __hash__(self) -> int:
        return hash(self._value)
