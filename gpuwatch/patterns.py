"""Patterns for names: lists (`a, b`), wildcards (`rack3-*`) and Slurm's host lists (`gpu[01-04,07]`)."""

import fnmatch
import itertools
import math
import re
from collections.abc import Iterable
from functools import lru_cache
from os.path import commonprefix
from typing import NamedTuple

# Twice the default of `hub.max_nodes`. A slip such as gpu[1-99999999] must not fill the memory.
MAX_EXPANDED_NAMES = 10_000
# Enough for row[1-2]rack[1-8]chassis[1-4]n[1-4]. Each further bracket can multiply the time that a match takes.
_MAX_RANGES_IN_A_NAME = 4

_MAX_CHARS = 256 * 1024  # room for MAX_EXPANDED_NAMES names of 25 characters
# Terms with wildcards or brackets become one regular expression, which is slow to compile. Slurm's list of every
# second node among 5,000 has 12,500 characters.
_MAX_WILDCARD_CHARS = 16 * 1024
_MAX_BRACKETS = 2000  # each one that is not closed is searched to the end of the text

_WILDCARD = re.compile(r"[*?\[]")
_BRACKETS = re.compile(r"(\[[^\]]+\])")
# Digits, commas and dashes, other than a shell's set of digits such as [0-35-7].
_MEANT_AS_RANGES = re.compile(r"\[(?=.*[0-9])(?!([0-9]-[0-9]){2,}\])[0-9,\s-]+\]")
_RANGE = re.compile(r"\s*([0-9]{1,9})(?:\s*-\s*([0-9]{1,9}))?\s*")


class Pattern(NamedTuple):
    """It takes names in lower case."""

    names: frozenset[str]
    regex: re.Pattern[str] | None  # for the terms that have wildcards or brackets
    prefix: str  # every name that `regex` matches starts with it

    def matches(self, name: str) -> bool:
        return name in self.names or (self.regex is not None and self.regex.fullmatch(name) is not None)


@lru_cache(maxsize=8192)
def compile_pattern(text: str, spaces_separate: bool = False) -> Pattern:
    """Any text is accepted, and matches at least itself. Ranges are not expanded, so they may be of any size.

    Text that `check_size` refuses matches only itself.
    """
    try:
        check_size(text, spaces_separate)
    except ValueError:
        return Pattern(frozenset([text.lower()]), None, "")
    terms = split_terms(text.lower(), spaces_separate)
    wild = [term for term in terms if _WILDCARD.search(term)]
    regex = re.compile("|".join(map(_term_regex, wild)), re.DOTALL) if wild else None
    prefix = _WILDCARD.split(commonprefix(wild))[0]  # noqa: RUF071 (these are names, not paths)
    return Pattern(frozenset([text.lower(), *terms]), regex, prefix)


def check_size(text: str, spaces_separate: bool = False) -> None:
    """Raises ValueError for a pattern that would take too long to read."""
    if len(text) > _MAX_CHARS:
        raise ValueError(f"the list is longer than {_MAX_CHARS:,} characters; use a wildcard such as gpu*")
    if text.count("[") > _MAX_BRACKETS:
        raise ValueError(f"the list has more than {_MAX_BRACKETS:,} brackets")
    if sum(len(term) for term in split_terms(text, spaces_separate) if _WILDCARD.search(term)) > _MAX_WILDCARD_CHARS:
        raise ValueError(f"the list's ranges and wildcards are longer than {_MAX_WILDCARD_CHARS:,} characters")


def node_matches(node: str, pattern: str) -> bool:
    return compile_pattern(pattern, True).matches(node.lower())


def split_terms(text: str, spaces_separate: bool = False) -> list[str]:
    """Splits at the commas outside brackets. Slurm also splits hosts at spaces, but a job's name may have some."""
    term = r"(?:\[[^\]]*\]|[^,\s])+" if spaces_separate else r"(?:\[[^\]]*\]|[^,])+"
    return list(filter(None, map(str.strip, re.findall(term, text))))


def escape(name: str, spaces_separate: bool = False) -> str:
    """The pattern that matches only this name."""
    return re.sub(r"[*?\[,\s]" if spaces_separate else r"[*?\[,]", r"[\g<0>]", name)


def expand_hostlist(hostlist: str) -> list[str]:
    """The hosts that `scontrol show hostnames` prints, with wildcards left in. A bad list is a ValueError."""
    check_size(hostlist, spaces_separate=True)
    hosts: list[str] = []
    for term in split_terms(hostlist, spaces_separate=True):
        choices: list[Iterable[str]] = []
        sizes = []
        for index, part in enumerate(_BRACKETS.split(term)):
            if index % 2 == 0 and ("[" in part or "]" in part):
                raise ValueError(f"{term!r} has an empty or unpaired bracket; write it like gpu[01-04,07]")
            ranges = _ranges(part)
            if not ranges and _MEANT_AS_RANGES.fullmatch(part):
                raise ValueError(f"{part} is not a range from low to high; write it like gpu[01-04,07]")
            choices.append((str(n).zfill(width) for span, width in ranges for n in span) if ranges else [part])
            sizes += [sum(len(span) for span, _ in ranges)] if ranges else []
        if len(sizes) > _MAX_RANGES_IN_A_NAME:
            raise ValueError(f"{term!r} has more than {_MAX_RANGES_IN_A_NAME} ranges")
        if len(hosts) + math.prod(sizes) > MAX_EXPANDED_NAMES:
            raise ValueError(f"{hostlist!r} names more than {MAX_EXPANDED_NAMES} hosts; use a wildcard such as gpu*")
        hosts += map("".join, itertools.product(*choices))
    return hosts


def unmatched_hosts(hostlist: str, known: Iterable[str]) -> list[str]:
    """The names and wildcards in a valid host list that match none of the known names."""
    names = {name.lower() for name in known}
    unmatched = []
    for term in [] if hostlist.lower() in names else split_terms(hostlist, spaces_separate=True):
        hosts = expand_hostlist(term)
        if not _WILDCARD.search(hosts[0]):
            unmatched += [host for host in hosts if host.lower() not in names]
        elif not any(map(compile_pattern(term).matches, names)):
            unmatched.append(term)
    return unmatched


def _ranges(part: str) -> list[tuple[range, int]]:
    """The numbers of `[01-04,7]`, each with its padding, which is the lower bound's width. Empty for other text."""
    found = [_RANGE.fullmatch(item) for item in part[1:-1].split(",")] if _BRACKETS.fullmatch(part) else []
    ranges = [(range(int(item[1]), int(item[2] or item[1]) + 1), len(item[1])) for item in found if item]
    return ranges if len(ranges) == len(found) and all(span for span, _ in ranges) else []


def _term_regex(term: str) -> str:
    runs = [""]  # the regular expressions for what stands between the stars
    tokens = re.findall(r"\[[^\]]+\]|.", term, re.DOTALL)
    if sum(bool(_ranges(token)) for token in tokens) > _MAX_RANGES_IN_A_NAME:
        return re.escape(term)
    for token in tokens:
        if token == "*":
            runs.append("")
        else:
            runs[-1] += _token_regex(token)
    # Atomic groups, as in fnmatch, keep a pattern with many stars from taking exponential time.
    return runs[0] + "".join(f"(?>.*?{run})" for run in runs[1:-1]) + (f".*{runs[-1]}" if runs[1:] else "")


def _token_regex(token: str) -> str:
    options = [
        _digits_regex(str(low).zfill(length), str(high).zfill(length))
        for span, width in _ranges(token)
        for length in range(width, max(width, len(str(span[-1]))) + 1)
        if (low := max(span[0], 10 ** (length - 1) if length > width else 0)) <= (high := min(span[-1], 10**length - 1))
    ]
    # Other brackets hold a set of characters, as in a shell. `[12]` can be read either way, so it matches both.
    if not options or token[1:-1].isdigit():
        options.append(fnmatch.translate(token).removeprefix("(?s:")[: -len(r")\Z")])
    return options[0] if len(token) == 1 else f"(?:{'|'.join(options)})"


def _digits_regex(low: str, high: str) -> str:
    """Matches the numbers from `low` to `high`, which have the same number of digits."""
    rest = len(low) - 1
    if low == high:
        return low
    if low[1:] == "0" * rest and high[1:] == "9" * rest:
        return f"[{low[0]}-{high[0]}]" + "[0-9]" * rest
    if low[0] == high[0]:
        return low[0] + _digits_regex(low[1:], high[1:])
    between = [f"[{int(low[0]) + 1}-{int(high[0]) - 1}]" + "[0-9]" * rest] if int(high[0]) - int(low[0]) > 1 else []
    ends = [_digits_regex(low, low[0] + "9" * rest), _digits_regex(high[0] + "0" * rest, high)]
    return f"(?:{'|'.join(ends + between)})"
