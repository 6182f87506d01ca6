"""Finds where a value ends, in text that may be a shell script, a log, JSON, YAML or a Python repr.

Where the end is in doubt, the value is taken to be longer. No function reads far past the end that it returns, so a
caller that goes on from there takes linear time.
"""

import re

Span = tuple[int, int]

_OPENING_QUOTE = re.compile(r"""[bru]?(\\{0,7})("{3}|'{3}|["'])""")
_QUOTE_OR_LINE_END = re.compile(r"""(?<!\\)(\\*+)(["'\n\0])""")
_BRACKET_OR_QUOTE = re.compile(r"""[\[\]{}()\n\0]|\\{0,7}["']""")
# Inside a word, a quote counts only if the word goes on after it. `;`, `&` and `|` count unless a command or a URL's
# next parameter follows.
_WORD_PART = r"""\\[ ]|[^\s\0"';&|(\[{]|["']++(?=[^\s\0,;&|)\]}:])|[;&|](?![\s\0&|]|[\w.-]{1,64}=|$)"""
_WORD = re.compile(rf"(?:{_WORD_PART})*+")
# A shell joins 'it'\''s' into one word.
_JOINED_STRING = re.compile(r"""(?:\\')?(["'])(?=["']?[^\s\0,;&|)\]}"'])""")
_JOINED_WORD = re.compile(rf"\w|{_JOINED_STRING.pattern}")
_ANOTHER_SETTING = r"--?[A-Za-z]|&&|\|"
_FURTHER_WORDS = re.compile(
    rf"""(?:[ \t]++(?!{_ANOTHER_SETTING}|["']?[\w.-]{{1,64}}["']?[=:](?!=))(?:{_WORD_PART}|[(\[{{])++)*+"""
)
_REST_OF_LINE = re.compile(r"[^\r\n\0]*+")
_REST_OF_SETTING = re.compile(rf"(?:[^\s\0]|[ \t]++(?!{_ANOTHER_SETTING}))*+")
# What may stand between a YAML key and the lines of its value: `|`, `>-`, a tag, an anchor or a comment.
_BLOCK_START = re.compile(r"(?:[|>][+\d-]{0,2}|[!&][\w!.-]{1,64})?(?:[ \t]*+\#[ ][^\n]{0,200})?[ \t\r]*+(?=\n)")
_NEXT_LINE = re.compile(r"\n(?:[ \t\r]*+\n){0,3}([^\n]*+)")
_MAX_KEY_COLUMN = 200  # room for a time, a rank, a logger's name and the indentation
_WITHOUT_DIGITS = str.maketrans("123456789", "0" * 9)


class ValueScanner:
    def __init__(self, text: str, quotes_span_lines: bool) -> None:
        self.text = text
        self._quotes_span_lines = quotes_span_lines

    def is_quoted(self, start: int) -> bool:
        return bool(_OPENING_QUOTE.match(self.text, start))

    def word(self, start: int, key: int) -> Span:
        """A string, a list, a table, a call or a bare word, without its outer quotes. Its name starts at `key`."""
        end = start
        if opening := _OPENING_QUOTE.match(self.text, start):
            inner_end, end = self.closing_quote(opening.end(), opening[1], opening[2])
            if not _JOINED_WORD.match(self.text, end):
                return opening.end(), inner_end
            while joined := _JOINED_STRING.match(self.text, end):
                end = self.closing_quote(joined.end(), "", joined[1])[1]
        while True:
            end = _end_of(_WORD, self.text, end)
            if not self.text.startswith(("(", "[", "{"), end):
                return start, end
            end = self._closing_bracket(end, key)
            if self.text.startswith((",", ")", "]", "}"), end):
                return start, end

    def phrase(self, start: int, key: int) -> Span:
        """A word and, unless that is quoted, the words after it up to the next setting, as in YAML and INI files."""
        first, end = self.word(start, key)
        is_closed = self.is_quoted(start) or self.text.startswith(("(", "[", "{"), start)
        return first, end if is_closed else _end_of(_FURTHER_WORDS, self.text, end)

    def header(self, start: int, key: int) -> Span:
        """An HTTP header's value, which has spaces, semicolons and quotes of its own."""
        before = self.text[max(0, key - 8) : key]
        if before.endswith(("'", '"')) and before[-1] not in self.text[key:start]:
            backslashes = before[len(before[:-1].rstrip("\\")) : -1]
            return start, self.closing_quote(start, backslashes, before[-1])[0]
        return start, _end_of(_REST_OF_LINE if ":" in self.text[key:start] else _REST_OF_SETTING, self.text, start)

    def block(self, start: int, key: int) -> Span | None:
        """The lines under a YAML key that has no value on its own line."""
        opening = _BLOCK_START.match(self.text, start)
        if not opening:
            return None
        end = self.nested_lines(opening.end(), key)
        return (opening.end(), end) if end > opening.end() else None

    def nested_lines(self, end: int, key: int) -> int:
        """If a line ends at `end`, the end of the lines after it that are indented under `key`."""
        if not self.text.startswith(("\n", "\r\n"), end):
            return end
        margins = self._margins(key)
        while (line := _NEXT_LINE.match(self.text, end + self.text.startswith("\r", end))) and _starts_with(
            line[1], margins, (" ", "\t", "- ")
        ):
            end = line.end()
        return end

    def closing_quote(self, start: int, backslashes: str, quote: str) -> Span:
        """Where the closing quote stands. JSON inside a JSON string has backslashes before each of its quotes."""
        escapes = len(backslashes)
        for found in _QUOTE_OR_LINE_END.finditer(self.text, start):
            if found[2] == "\0" or (found[2] == "\n" and not self._quotes_span_lines and len(quote) == 1):
                return found.start(2), found.start(2)
            if self.text.startswith(quote, found.start(2)) and len(found[1]) % (2 * escapes + 2) == escapes:
                return found.start(2) - escapes, found.start(2) + len(quote)
        return len(self.text), len(self.text)

    def _closing_bracket(self, start: int, key: int) -> int:
        """A bracket that is never closed ends at the first line that cannot be inside it."""
        depth, end = 0, start
        while found := _BRACKET_OR_QUOTE.search(self.text, end):
            token, end = found[0], found.end()
            if token[-1] in "\"'":
                end = self.closing_quote(end, token[:-1], token[-1])[1]
            elif token in "\n\0":
                line = self.text[end : end + _MAX_KEY_COLUMN + 1]
                if token == "\0" or not _starts_with(line, ("", *self._margins(key)), (*" \t\"']})",)):
                    return found.start()
            elif (depth := depth + (1 if token in "([{" else -1)) == 0:
                return end
        return len(self.text)

    def _margins(self, key: int) -> tuple[str, ...]:
        """How a line may start that is level with the key: with the same log prefix, or with the same indentation."""
        lead = self.text[max(0, key - _MAX_KEY_COLUMN) : key].rpartition("\n")[2].translate(_WITHOUT_DIGITS)
        lead = lead.rstrip("\"'{")
        if lead.endswith("- "):  # the key opens an item of a YAML list
            return lead, lead[:-2] + "  "
        return lead, lead[: len(lead) - len(lead.lstrip())]


def _starts_with(line: str, margins: tuple[str, ...], marks: tuple[str, ...]) -> bool:
    shape = line[: _MAX_KEY_COLUMN + 2].translate(_WITHOUT_DIGITS)
    return any(shape.startswith(margin) and shape.startswith(marks, len(margin)) for margin in margins)


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start
