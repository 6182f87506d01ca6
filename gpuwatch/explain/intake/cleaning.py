"""Takes off what terminals, launchers, log collectors and mail programs put on a line."""

import html
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, pairwise
from typing import NamedTuple


class Excerpt(NamedTuple):
    first_line: int
    text: str


class Line(NamedTuple):
    number: int
    text: str
    prefix: str  # what was taken off its start
    runs_on: bool  # a terminal broke it at the last column, perhaps inside a word


ESCAPES = re.compile(r"\x1b(?:\[[0-?]{0,40}[ -/]{0,4}[@-~]|\][^\x07\x1b\n]{0,200}(?:\x07|\x1b\\)|[()][0-9A-Z])")
# Colour codes whose escape character was spelled out or lost on the way.
_SPELLED_ESCAPES = re.compile(r"(?:\^\[|\\x1b|\\033|\\u001b|\\e|#033|[\u241b\ufffd])?\[\d{1,3}(?:;\d{1,3}){0,9}m")
_ENTITY = re.compile(r"&(?:gt|lt|amp|quot|nbsp|#39|#x27);")
_CHARACTERS = str.maketrans(
    dict.fromkeys("\0\a\b\ufeff\u200b\u200c\u200d\u2060\xad", "")
    | dict.fromkeys("\u2502\u2503\u2551\uff5c", "|")
    | dict.fromkeys("\u2018\u2019", "'")
    | dict.fromkeys("\u201c\u201d", '"')
    | {"\u2026": "...", "\u2212": "-", "\u2011": "-", "\uff1a": ":", "\u0130": "I"}
)
_UNESCAPED = {"\\n": "\r", "\\r": "", "\\t": " ", '\\"': '"'}
_STRING_ESCAPE = re.compile(r'\\[nrt"]')
# nvidia-smi's CSV, as it is copied out of a spreadsheet. Cleaning would turn its tabs into spaces.
_TABBED_COLUMNS = re.compile(
    r"^(?=[^\n]{0,1000}\[(?:MiB|%|W)\])(?: ?[a-z_.]{1,60}(?: \[\S{1,4}\])?\t){1,40}.*(?:\n[^\t\n]*\t.*)+", re.MULTILINE
)
_SPACES = re.compile(r"\s+")
_MARKUP = re.compile(r"(?:```|~~~)(?:[\w+-]{0,20}$)?|</?(?:pre|code|details|summary|p|br ?/?)>|^\*\*\b|\b\*\*$")

_CLOCK = r"\d\d?:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z| ?[+-]\d\d:?\d\d| UTC)?"
_DATE = r"(?:\d{2,4}[-/])?\d\d[-/]\d{2,4}[T _-]|(?:[A-Z][a-z]{2} )?[A-Z][a-z]{2} {1,2}\d\d? "
_PREFIXES = (
    r">",  # mail and Markdown
    r"\[(?:rank|Rank|RANK|default|worker|gpu|GPU)[ :_-]?\d+(?:/\d+)?\]:?",  # torchrun
    r"(?:rank|Rank) ?\d+:",
    r"\[\d+,\d+\]<std(?:out|err)>:",  # Open MPI
    r"\[\d+\](?::|(?= (?:[|+$>\[]|$)))",  # but not the `[0] Tesla T4` of gpustat
    r"\d{1,4}:(?= |$)",  # srun --label
    # pdsh and DeepSpeed put the host's name first. `sqlite3.OperationalError:` is an exception's name, and stays.
    r"(?![\w.]{1,60}\.(?:_?[A-Z][a-z]|\w{0,30}(?:Error|error:)))"
    r"(?:[a-z][a-z-]{0,30}\d[\w.-]{0,30}|\d+\.\d+\.\d+\.\d+):(?= |$)",
    r"[a-z][\w.-]{0,40}(?:[-_]\d+ +|  +)\|",  # Docker Compose
    r"\[pod/[^\]]{1,200}\]",
    r"\([\w:. -]{0,60}pid=\d+[^)]{0,40}\)",  # vLLM and Ray
    rf"(?:{_DATE}){_CLOCK} [\w.-]{{1,60}} (?:kernel|[\w./-]{{1,60}}\[\d+\]):",  # syslog and the journal
    rf"\[(?:{_DATE})?{_CLOCK}(?: \d{{4}})?\]:?",
    rf"(?:(?:INFO|WARNING|ERROR|DEBUG) )?(?:{_DATE})?{_CLOCK}(?::| -| \|)??(?= |$)(?: \[[\w./]+:\d+\])?",
    r"\[ *\d+\.\d{3,9}\]",  # dmesg
    r"kernel:",
    r"std(?:out|err) [FP](?= )",  # container runtimes
    r"\[?(?:INFO|WARNING|ERROR|DEBUG)\]?(?: -|:)?(?= )",
)
_PREFIX = re.compile(rf"(?:[ \t]{{0,8}}(?:{'|'.join(_PREFIXES)})){{1,12}} ?")

_TERMINAL_WIDTHS = {40, 60, 72, 80, 100, 120}
_MIN_UNUSUAL_WIDTH = 70
_RAGGED_EDGE_COLUMNS = 7  # word wrapping leaves lines short by up to about one word
_MIN_FULL_WIDTH_LINES = 3  # fewer lines may have the same length by chance
_LINE_START = re.compile(r"[A-Z][a-z]|[\w.]{0,80}(?:Error|Exception)\b|[A-Z]{2,20} |\*\*|```")  # how whole lines begin
_EXCEPTION = re.compile(r"[A-Z]\w{1,40}Error: ")
_TABLE_ROW = re.compile(r"[|+\u2552-\u2561\u251c].*[|+\u2555-\u2561\u2524]")
_DIGITS = str.maketrans("", "", "0123456789")


def clean_lines(excerpt: Excerpt) -> Iterator[Line]:
    width, is_sure = _wrap_width(excerpt)
    prefix, text, inside_a_word = "", "", False
    for (number, raw), (_, next_raw) in pairwise(chain([(0, "")], _split(excerpt), [(0, "")])):
        following = _split_prefix(next_raw)
        if len(raw) == width and 2 * len(following[0]) < len(prefix) and _is_label(following[0]):
            following = "", next_raw  # the rest of a broken line may begin like a prefix by chance
        runs_on = len(raw) == width and _runs_on((prefix, text), following, is_sure)
        text = _SPACES.sub(" ", text)
        text = text if inside_a_word else text.lstrip()
        text = _MARKUP.sub("", text if runs_on else text.rstrip())
        if text:
            yield Line(number, text, prefix, runs_on)
        inside_a_word = runs_on and bool(text) and not text.endswith(" ")
        prefix, text = following


def _split(excerpt: Excerpt) -> Iterator[tuple[int, str]]:
    """Lines with the numbers that an editor shows. Progress bars redraw many within one, with a bare CR."""
    text = _TABBED_COLUMNS.sub(lambda table: table[0].replace("\t", ", "), _plain(excerpt.text))
    for number, line in enumerate(text.split("\n" if "\n" in text else "\r"), excerpt.first_line):
        for part in _unwrapped(line).rstrip("\r").split("\r"):
            yield number, part


def _plain(text: str) -> str:
    text = _SPELLED_ESCAPES.sub("", ESCAPES.sub("", text)).translate(_CHARACTERS)
    return _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)


def _unwrapped(line: str) -> str:
    """Unescapes text that is held in a string: Docker's JSON log, a notebook or an exception's repr."""
    if line.startswith('{"log":'):
        with suppress(ValueError, RecursionError):
            return _plain(str(json.loads(line)["log"])).replace("\n", "\r")
    if line.count("\\n") > 1 or '\\n"' in line:
        return _STRING_ESCAPE.sub(lambda escape: _UNESCAPED[escape[0]], line)
    return line


def _split_prefix(line: str) -> tuple[str, str]:
    match = _PREFIX.match(line)
    return (match[0], line[match.end() :]) if match else ("", line)


def _is_label(prefix: str) -> bool:
    """Whether the prefix is a rank or a time, which only a line's start has. Quote marks are on wrapped parts too."""
    return bool(prefix.strip("> \t"))


def _wrap_width(excerpt: Excerpt) -> tuple[int | None, bool]:
    """The column at which a terminal broke long lines, if one did, and whether that is beyond doubt."""
    width = max(len(text) for _, text in _split(excerpt))
    broken = [
        len(text)
        for (_, text), (_, following) in pairwise(_split(excerpt))
        if len(text) > width - _RAGGED_EDGE_COLUMNS
        and width >= min(_TERMINAL_WIDTHS)
        and not _is_label(_split_prefix(following)[0])
    ]
    full = broken.count(width)
    is_likely = width in _TERMINAL_WIDTHS or (width >= _MIN_UNUSUAL_WIDTH and full >= _MIN_FULL_WIDTH_LINES)
    # Wrapping between words leaves a ragged edge, and needs no repair.
    return (width, full >= _MIN_FULL_WIDTH_LINES) if is_likely and 2 * full >= len(broken) else (None, False)


def _runs_on(line: tuple[str, str], next_line: tuple[str, str], is_sure: bool) -> bool:
    """Whether a full-width line continues on the next.

    Each is a prefix and a text. Table rows and repeated log lines also have equal lengths, but are complete.
    """
    (prefix, text), (next_prefix, following) = line, next_line
    if not following or following.startswith("$ ") or _is_label(next_prefix):
        return False
    if text.endswith(".") and _EXCEPTION.match(following):
        return False
    if not _is_label(prefix):
        is_row = _TABLE_ROW.fullmatch(text.strip())
        if is_row and (len(following) >= len(text) or not following.rstrip().endswith("|")):
            return False
        if text[:20].translate(_DIGITS) == following[:20].translate(_DIGITS):
            return False
    return is_sure or not _LINE_START.match(following)
