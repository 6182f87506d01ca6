"""Takes secrets out of command lines, variables and logs, before anything stores or sends them.

A secret is known by its name (`--password X`, `HF_TOKEN=X`, `"api_keys": [X]`), by its place (a URL's credentials,
`curl -u`), or by its shape (`hf_...`). Any local user writes this text, so every pattern runs in linear time.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

from gpuwatch.collect.secret_names import MODEL_PASSES, Secrecy, secrecy_of
from gpuwatch.collect.secret_values import Span, ValueScanner

REDACTED = "<redacted>"

_VALUE_END = r"""(?![^\s"'\\;&|,)\]}])"""
_HARMLESS = r"(?i:-?\d{1,4}(?:\.\d{1,4})?(?:e-?\d\d?)?|true|false|none|null|yes|no|on|off)"
_IS_HARMLESS = re.compile(_HARMLESS)
_HARMLESS_VALUE = re.compile(rf"""{_HARMLESS}(?=[,;)\]}}"']*+(?:\s|$)|,"|&\w+=)|(\\?["']){_HARMLESS}\1""")
_GENERATED = (
    r"(?=[\w-]{0,64}?[A-Za-z0-9]{16})(?=[A-Za-z_-]{0,64}+\d)(?![\d-]{1,512}+(?![\w-]))"
    rf"\w(?:[\w+/=-]{{512,}}+|[\w+/=-]*+{_VALUE_END})"
)
_IS_GENERATED = re.compile(_GENERATED)
_GENERATED_VALUE = re.compile(rf"""(?:b?\\?["'])?{_GENERATED}""")
_GENERATED_ITEM = re.compile(rf"(?<![\w+/=.-]){_GENERATED}")
_FURTHER_VALUE = re.compile(rf"[ ]({_GENERATED})")  # `--api-key A B`

_NAME = re.compile(
    r"""
    (?<![\w.-]) (?P<name>[\w.-]{2,100}+) (?:\[\w{0,20}\])?
    (?: (?P<listed> \\{0,7}["']?,?\s{1,200}+\\{0,7}["']?value\\{0,7}["']?[ ]?[=:][ ]?   # name: HF_TOKEN, value: X
                  | \\{0,7}["'],\\{0,7}["']value\\{0,7}["']: )
      | (?P<pair> \\{0,7}["'],\s{0,200}+(?=b?\\{0,7}["'](?!-)(?![\w.-]{1,100}+\\{0,7}["']:)) )   # ("Cookie", "X")
      | (?:\\{0,7}["']\]?)? [ \t]*+ (?P<sign>=>|:=|[=:]) [ \t]*+
      | (?P<dots> [ ]\.{3,}+[ ] )   # Megatron's table of arguments
      | (?P<space> [ \t]++(?:\\\n[ \t]*+)? )
      | (?P<call> (?=\() )
      | (?P<tag> >(?=[^<\n]{1,512}+</) )
    )
    """,
    re.VERBOSE,
)
_HEADER = re.compile(r"(?i)(?:authorization|cookies?|^x-[\w-]*(?:auth|token))$")
# A first word that is not known to be a scheme may be the secret itself.
_SCHEMES = r"(?i:bearer|basic|token|digest|negotiate|ntlm|api-?key|oauth|aws4-hmac-sha256)"
_SCHEME = re.compile(rf"{_SCHEMES}[ ]++(?=\S)")
# An argument such as `Cookie:` or `--header=Authorization:Bearer`, whose secret is in the arguments after it.
_UNFINISHED_HEADER = re.compile(rf"(?:--[\w-]{{1,100}}=|-H)?(?P<name>[\w-]{{1,100}}):[ ]?{_SCHEMES}?")
_URL = re.compile(r"https?://")
_SEVERAL = re.compile(r"(?i)(?:keys|tokens|secrets|passwords|cookies?|authorization)$")
_BEFORE_MODEL_PASS = re.compile(rf"(?i)(?:{'|'.join(MODEL_PASSES)})[ ]$")
_FLAG = re.compile(r"--?[A-Za-z][\w.-]{0,100}")
_BARE_NAME = re.compile(r"[\w.-]{2,100}")  # `aws configure set aws_secret_access_key X`
_NEXT_FLAG = re.compile(r"--[A-Za-z]|-[A-Za-z](?!\S)")
_ASSIGNMENT = re.compile(r"[+-]{0,2}([\w.-]{2,100})=(.+)", re.DOTALL)
_SCRIPT_FLAG = re.compile(r"-[a-z]*c|--wrap|--command")
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]{0,40}m")
_LINE = re.compile(r"[^\r\n]+")

# In each of these, the last group that matched is the secret.
_PLACES = re.compile(
    r"""
      ://[^\s/:@"']{0,256}+:(?!\d+/)([^\s/"']{1,512}|[^\s@"']{1,128}+)@(?!sha256:)
    | (?<![^\s="'])[\w.-]{1,64}+:([^\s/:@"']{1,128}+)@(?!sha256:)[\w-]
    | (?:https?|git)://([^\s/:@"']{16,512}+)@
    | hooks\.slack\.com/\w{1,20}/([\w/-]+) | /api/webhooks/([\w/-]+) | webhook\.office\.com/([\w/@-]+)
    | api\.telegram\.org/bot([\w:-]+)
    | \b[Bb]earer[ ]([\w.~+/=-]{16,})
    | (-----BEGIN[ A-Z]{0,20}PRIVATE[ ]KEY[ A-Z]{0,6}-----
       (?: (?:[^-]|-(?!----)){0,16384}+-----END[ A-Z]{0,40}----- | (?:[\w+/=\\ \r]|\n(?=[\w+/=]{16}))*+ ))
    | <(?:\w{0,20}Cookie|Morsel):?[ ]([^>\n]++)
    | (?<![\w-])(
        hf_[A-Za-z0-9]{30,} | sk-(?=[\w-]{0,40}?[A-Za-z0-9]{16})[\w-]{20,} | gh[pousr]_[A-Za-z0-9]{30,}
      | github_pat_\w{20,} | glpat-[\w-]{20,} | xox[abeprs]-[\w-]{10,} | A[KS]IA[A-Z0-9]{16}\b | AIza[\w-]{35}
      | nvapi-[\w-]{20,} | wandb_v1_\w{20,} | gsk_\w{30,} | pypi-AgE[\w-]{20,} | eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*
    )
    """,
    re.VERBOSE,
)
# Programs that take a secret by position or behind a short flag. The words are set apart by spaces or NULs, and the
# secret starts where a match ends.
_CURL = r"\bcurl[ \0](?:(?:(?!curl[ \0]).)*?[ \0])??"
_PROGRAMS = (
    re.compile(
        r"""
        \b(?: (?:sshpass|(?:docker|podman|helm[ \0]registry)[ \0]login)[ \0](?:[^;&|\n]{0,200}?[ \0])??-p[ \0]?
            | (?:mysql|mysqldump|mariadb)[ \0](?:[^;&|\n]{0,200}?[ \0])??-p
            | redis-cli[ \0](?:[^;&|\n]{0,200}?[ \0])??-a[ \0]
            | wandb[ \0]login[ \0](?:--\w+[ \0]){0,3}(?!-)
        )(?![\s\0])
        """,
        re.VERBOSE,
    ),
    re.compile(_CURL + r"""(?:-[A-Za-z]{0,5}[uU][ \0]?|--(?:proxy-)?user[ \0=])(?P<quote>["']?)[^\s\0:]{0,100}:"""),
    re.compile(_CURL + r"""-[A-Za-z]{0,5}b[ \0]?(?=["']?[\w.-]{1,100}=)"""),
)


def _is_secret(name: str, value: str) -> bool:
    secrecy = secrecy_of(name)
    if secrecy == "possible":
        return bool(_IS_GENERATED.fullmatch(value))
    if secrecy == "doubtful":
        return bool(value) and not _IS_HARMLESS.fullmatch(value)
    return bool(value) and secrecy == "certain"


def _blanked(text: str, spans: Iterable[Span]) -> str:
    """The lines keep their numbers."""
    pieces, done = [], 0
    for start, end in sorted(spans):
        if start < done:  # it overlaps the one before, whose marker stands for both
            pieces.append("\n" * text.count("\n", done, end))
        else:
            pieces += [text[done:start], _LINE.sub(REDACTED, text[start:end])]
        done = max(done, end)
    return "".join(pieces) + text[done:]


def _named_secrets(values: ValueScanner) -> Iterator[Span]:
    text, done, searched = values.text, 0, 0
    while name := _NAME.search(text, done):
        # The name after `name:` or before `value:` may itself be followed by a secret, so matches may overlap.
        done, secrecy = name.end("name"), _secrecy_in_place(name)
        if secrecy == "possible" and name["sign"] and name.end() >= searched:
            collection = values.block(name.end(), name.start())
            if not collection and text.startswith(("[", "{", "("), name.end()):
                collection = values.word(name.end(), name.start())
            if collection:
                yield from (item.span() for item in _GENERATED_ITEM.finditer(text, *collection))
                searched = collection[1]
        if secrecy and (span := _secret_after(name, secrecy, values)):
            yield span
            done = span[1]
            while name["space"] and (more := _FURTHER_VALUE.match(text, done)):
                yield more.span(1)
                done = more.end()


def _secrecy_in_place(name: re.Match[str]) -> Secrecy | None:
    word = name["name"]
    secrecy = secrecy_of(word)
    if secrecy != "certain" and word[0] in "nrt" and name.string.endswith("\\", 0, name.start()):
        secrecy = secrecy_of(word[1:]) or secrecy  # the name follows `\n` in a repr
    if name["call"] is not None:  # Credentials(...) holds values, and get_password(...) is code
        return secrecy if secrecy != "possible" and word[0].isupper() else None
    is_prose = name["space"] and not word.startswith("-")
    if word.lower() == "pass" and _BEFORE_MODEL_PASS.search(name.string, max(0, name.start() - 20), name.start()):
        is_prose = True
    is_list_of_words = name["pair"] and secrecy == "doubtful" and word.isalpha() and word.islower()
    return secrecy and ("possible" if is_prose or is_list_of_words else secrecy)


def _secret_after(name: re.Match[str], secrecy: Secrecy, values: ValueScanner) -> Span | None:
    text, key, start = values.text, name.start(), name.end()
    if secrecy == "possible":
        return values.word(start, key) if _GENERATED_VALUE.match(text, start) else None
    if (name["space"] and _NEXT_FLAG.match(text, start)) or (
        secrecy == "doubtful" and _HARMLESS_VALUE.match(text, start)
    ):
        return None
    if name["listed"]:
        key = text.rindex("value", key, start)
    if name["tag"]:
        return start, text.index("<", start)
    if (name["sign"] == ":" or name["listed"]) and (block := values.block(start, key)):
        return block
    if scheme := _SCHEME.match(text, start):
        start = scheme.end()
    is_setting = bool(name["sign"] == ":" or name["listed"] or (name["sign"] and text[name.end() - 1] in " \t"))
    if _HEADER.search(name["name"]) and not values.is_quoted(start) and text[start : start + 1] not in "[{(":
        first, end = values.header(start, key)
    elif (secrecy == "certain" and is_setting) or (name["name"].startswith("-") and _takes_several(name["name"])):
        first, end = values.phrase(start, key)
    else:
        first, end = values.word(start, key)
    return first, values.nested_lines(end, key) if is_setting and secrecy == "certain" else end


def _takes_several(flag: str) -> bool:
    """Such as `--api-keys A B`, and `--authorization SCHEME KEY`."""
    return bool(_SEVERAL.search(flag)) and secrecy_of(flag) in ("certain", "doubtful")


def _redact_programs(text: str, quotes_span_lines: bool) -> str:
    for program in _PROGRAMS:
        text = _blanked(text, _program_secrets(program, ValueScanner(text, quotes_span_lines)))
    return text


def _program_secrets(program: re.Pattern[str], values: ValueScanner) -> Iterator[Span]:
    text, done = values.text, 0
    while match := program.search(text, done):
        start = match.end()
        if "\0" in match[0]:  # the secret is the rest of its argument
            span = start, end if (end := text.find("\0", start)) >= 0 else len(text)
        elif quote := match.groupdict().get("quote"):
            span = start, values.closing_quote(start, "", quote)[0]
        else:
            span = values.word(start, match.start())
        yield span
        done = span[1]


def _redact(text: str, quotes_span_lines: bool) -> str:
    by_place = (match.span(match.lastindex or 0) for match in _PLACES.finditer(text))
    return _blanked(text, [*by_place, *_named_secrets(ValueScanner(text, quotes_span_lines))])


def redact_text(text: str) -> str:
    """For text that may hold several words: a shell script, JSON, a URL or a process's title."""
    return _redact(text, quotes_span_lines=True)


def redact_log(text: str) -> str:
    """An unclosed quote hides no more than its line. A shell may echo commands, and a colour may split a setting."""
    text = _redact_programs(_COLOUR_CODE.sub("", text).replace("\0", ""), quotes_span_lines=False)
    return _redact(text, quotes_span_lines=False)


def redact_variable(name: str, value: str) -> str:
    return REDACTED if _is_secret(name, value) else redact_text(value)


def redact_command(command: Sequence[str]) -> tuple[str, ...]:
    """Returns as many arguments as it was given, in the same order."""
    arguments = _redact_programs("\0".join(command), quotes_span_lines=True).split("\0") if command else []
    redacted: list[str] = []
    name = ""  # of the latest flag, or of a header that was given without quotes
    for argument in arguments:
        header = _UNFINISHED_HEADER.fullmatch(argument)
        if header and _HEADER.search(header["name"]):
            name, is_listed = header["name"], False
        elif argument == "--" or _NEXT_FLAG.match(argument):
            name, is_listed = argument.partition("=")[0][:100], False
        else:
            # A URL after the first value is the program's operand, as in `curl --cookie a=b URL`.
            is_operand = bool(name and _URL.match(argument) and redacted[-1].endswith(REDACTED))
            is_listed = not is_operand and _takes_several(name) and _is_secret(name, argument)
        redacted.append(REDACTED if is_listed else _redact_argument(redacted[-1] if redacted else None, argument))
    return tuple(redacted)


def _redact_argument(previous: str | None, argument: str) -> str:
    """A secret that is a whole argument, or the rest of one, is redacted to its end, including any spaces."""
    if previous is not None and not _SCRIPT_FLAG.fullmatch(previous):
        if _FLAG.fullmatch(previous) and not _NEXT_FLAG.match(argument) and _is_secret(previous, argument):
            return REDACTED
        expects_secret = previous == REDACTED or (_BARE_NAME.fullmatch(previous) and secrecy_of(previous))
        if expects_secret and _IS_GENERATED.fullmatch(argument):
            return REDACTED
        if (assignment := _ASSIGNMENT.fullmatch(argument)) and _is_secret(*assignment.groups()):
            return argument[: assignment.start(2)] + REDACTED
    return redact_text(argument)
