"""The GPUs that a command line asks for, as in `-gpus 6,7` or `--device cuda:1`."""

import re
from functools import lru_cache
from itertools import takewhile

from msgspec import Struct

_FLAG = re.compile(
    r"-{0,2}(?:\w+\.)?(gpus?|cuda|(?:cuda[-_]|gpu[-_])?devices?|(?:gpu|device|cuda)[-_]?(?:ids?|idx|index|list))"
)
_NUMBERS = re.compile(r"\[?(?:cuda:|gpu:)?[0-9]{1,3}(?:, ?(?:cuda:)?[0-9]{1,3})*,?\]?")
_NUMBER = re.compile(r"[0-9]+")
# These are the two places where findings quote a flag: a grant's evidence, and the fix that renumbers it.
_QUOTED_FLAG = re.compile(
    rf"(?:(?<=command says )|(?<=` with `)){_FLAG.pattern}[ =]{_NUMBERS.pattern}(?: {_NUMBERS.pattern})*"
)
_MAY_BE_A_COUNT = ("gpus", "devices", "cuda")


class DeviceFlag(Struct, frozen=True):
    name: str  # with the space or = that follows it
    value: str
    ordinals: tuple[int, ...]

    @property
    def text(self) -> str:
        return self.name + self.value

    def renumbered(self) -> str:
        """The same flag for a process that sees only the GPUs that it names."""
        numbers = iter(range(len(self.ordinals)))
        return self.name + _NUMBER.sub(lambda _: str(next(numbers)), self.value)


def without_quoted_flags(text: str) -> str:
    if " " not in text:  # most of an answer's strings are names and ids
        return text
    return _QUOTED_FLAG.sub(lambda flag: "<hidden>," if flag[0].endswith(",") else "<hidden>", text)


@lru_cache(maxsize=2048)
def device_flag(command: tuple[str, ...] | None) -> DeviceFlag | None:
    """Returns None unless exactly one flag names GPUs, since the roles of two such flags cannot be known."""
    words = [word.strip() for word in (command or ())[1:]]
    flags = []
    for position, word in enumerate(words):
        name, equals, value = word.partition("=")
        match = _FLAG.fullmatch(name)
        if not match or not (equals or name.startswith("-")):
            continue
        values = [value] if equals else list(takewhile(_NUMBERS.fullmatch, words[position + 1 :]))
        value = " ".join(values)
        is_count = value.isdigit() and match[1] in _MAY_BE_A_COUNT
        if values and _NUMBERS.fullmatch(values[0]) and not is_count:
            flags.append(DeviceFlag(name + (equals or " "), value, tuple(map(int, _NUMBER.findall(value)))))
    return flags[0] if len(flags) == 1 else None
