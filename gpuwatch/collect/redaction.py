"""Takes secrets out of command lines and variables, before anything stores or sends them.

A secret is known by its name (`--password X`, `HF_TOKEN=X`, `"api_key": "X"`), by its place (a URL's credentials,
`curl -u`), or by its shape (`hf_...`). Any local user writes this text, so every pattern runs in linear time.
"""

# ruff: noqa: SIM905 - these word lists read better as text

import functools
import re
from collections.abc import Sequence

REDACTED = "<redacted>"

_ALWAYS_SECRET = tuple(
    "password passwd passphrase passcode secret apikey accesskey secretkey privatekey authkey".split()
)
_SECRET_WORDS = {"authorization", "cookie", "credential", "credentials", "creds", "webhook", "bearer", "jwt"}
# These also name ordinary things (`--pass 2`, `--auth none`), so a small number or a switch is left as it is.
_DOUBTFUL_WORDS = {"pass", "pw", "pwd", "auth", "pat", "sig", "signature"}
_HARMLESS_VALUE = re.compile(r"-?\d{1,4}(\.\d{1,4})?(e-?\d\d?)?|true|false|none|null|yes|no|on|off", re.IGNORECASE)
# Under any other name with one of these words, a value is redacted only if it looks randomly generated.
_HINTS = ("key", "keys", "token", "tokens", "login", "ngrok")
_GENERATED = r"(?=[\w-]{0,64}?[A-Za-z0-9]{16})(?=[A-Za-z_-]{0,64}+\d)(?![\d-]++(?![\w-]))\w[\w+/=-]*+(?![^\s\"';&|])"
_IS_GENERATED = re.compile(_GENERATED)
_FURTHER_VALUE = re.compile(rf"[ ]({_GENERATED})")  # `--api-key A B`
# A name that ends in one of these says where a secret is, or how long.
_ABOUT_A_SECRET = set("file files path dir name id env var stdin length len size type mode manager".split())
# After one of these words, `token` means a language model's token, as in `--eos-token` or `--max-token`.
_MODEL_TOKENS = set(
    "eos bos eot eod pad padding unk sep cls mask start end stop special placeholder initializer instance class image"
    " video audio blank max min num n per first last next new single multi add append prepend think patch by"
    " unique trigger modifier prefix suffix batch chunk total target".split()
)
# `--label-key` and `--cache-key` are ordinary, so a key is a secret only beside one of these, or alone.
_SECRET_KEYS = set(
    "api access private auth account license licence encryption signing master admin client app service session"
    " subscription storage sas ssh wandb openai anthropic hf aws azure ngc comet".split()
)

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_NAME = re.compile(r"""(?<![\w.-])([\w.-]{2,100}+)(?:\\?["']\]?)?(?:[ \t]{0,4}[=:][ \t]{0,4}|(?P<space>[ \t]++))""")
_VALUE = re.compile(
    r"""(?:(?i:bearer|basic|token)[ ]+)?(?:\\?"(?P<double>[^"]*?)(?:\\?"|$)|'(?P<single>[^']*)|"""
    r"""(?P<bare>(?:\\[ ]|[^\s"';&|])++))"""
)
_FLAG = re.compile(r"--?[A-Za-z][\w.-]{0,100}")
_BARE_NAME = re.compile(r"[\w.-]{2,100}")  # `aws configure set aws_secret_access_key X`
_NEXT_FLAG = re.compile(r"--[A-Za-z]|-[A-Za-z]$")
_ASSIGNMENT = re.compile(r"[+-]{0,2}([\w.-]{2,100})=(.+)", re.DOTALL)
_SCRIPT_FLAG = re.compile(r"-[a-z]*c|--wrap|--command")

# In each of these, the last group that matched is the secret.
_PLACES = re.compile(
    r"""
      ://[^\s/:@"']{0,256}+:(?!\d+/)([^\s/"']{1,512}|[^\s@"']{1,128}+)@(?!sha256:)
    | (?<![^\s="'])[\w.-]{1,64}+:([^\s/:@"']{1,128}+)@(?!sha256:)[\w-]
    | (?:https?|git)://([^\s/:@"']{16,512}+)@
    | hooks\.slack\.com/\w{1,20}/([\w/-]+) | /api/webhooks/([\w/-]+) | webhook\.office\.com/([\w/@-]+)
    | api\.telegram\.org/bot([\w:-]+)
    | \b[Bb]earer[ ]([\w.~+/=-]{16,})
    | (-----BEGIN[ A-Z]{0,20}PRIVATE[ ]KEY-----[\w\s+/=\\-]*)
    | (?<![\w-])(
        hf_[A-Za-z0-9]{30,} | sk-(?=[\w-]{0,40}?[A-Za-z0-9]{16})[\w-]{20,} | gh[pousr]_[A-Za-z0-9]{30,}
      | github_pat_\w{20,} | glpat-[\w-]{20,} | xox[abeprs]-[\w-]{10,} | A[KS]IA[A-Z0-9]{16}\b | AIza[\w-]{35}
      | nvapi-[\w-]{20,} | wandb_v1_\w{20,} | gsk_\w{30,} | pypi-AgE[\w-]{20,} | eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*
    )
    """,
    re.VERBOSE,
)
# Programs that take a secret by position or behind a short flag. The words are set apart by spaces or NULs.
_PROGRAMS = re.compile(
    r"""
    \b(?: (?:sshpass|(?:docker|podman|helm[ \0]registry)[ \0]login)[ \0](?:[^;&|\n]{0,200}?[ \0])??-p[ \0]?
        | (?:mysql|mysqldump|mariadb)[ \0](?:[^;&|\n]{0,200}?[ \0])??-p
        | redis-cli[ \0](?:[^;&|\n]{0,200}?[ \0])??-a[ \0]
        | curl[ \0](?:[^;&|\n]{0,200}?[ \0])??(?:-u[ \0]?|--user[ \0=])["']?[^\s\0:]{0,100}:
        | wandb[ \0]login[ \0](?:--\w+[ \0]){0,3}(?!-)
    )("[^"\0]*"|'[^'\0]*'|[^\s\0;&|"']+)
    """,
    re.VERBOSE,
)


@functools.lru_cache(maxsize=512)
def _secrecy(name: str) -> str | None:
    """How strongly a name suggests that its value is a secret: `certain`, `doubtful`, `possible` or None."""
    *others, last = [word.lower() for word in _WORD.findall(name)] or [""]
    before = others[-1] if others else ""
    if last in _ABOUT_A_SECRET or others[:1] == ["no"] or name in ("PWD", "OLDPWD"):
        return None
    if any(word.endswith(_ALWAYS_SECRET) for word in (*others, last)) or last in _SECRET_WORDS:
        return "certain"
    if last in ("key", "keys") and (before in _SECRET_KEYS or (name.isupper() and last == "key")):
        return "certain"
    if last.endswith("token") and before not in _MODEL_TOKENS and last.removesuffix("token") not in _MODEL_TOKENS:
        return "doubtful"
    if last in _DOUBTFUL_WORDS or (last, before) in (("key", ""), ("url", "webhook")):
        return "doubtful"
    return "possible" if any(word.endswith(_HINTS) for word in (*others, last)) else None


def _is_secret(name: str, value: str) -> bool:
    secrecy = _secrecy(name)
    if secrecy == "possible":
        return bool(_IS_GENERATED.fullmatch(value))
    if secrecy == "doubtful":
        return bool(value) and not _HARMLESS_VALUE.fullmatch(value)
    return bool(value) and secrecy == "certain"


def _blank_last_group(match: re.Match[str]) -> str:
    start, end = match.span(match.lastindex or 0)
    return match.string[match.start() : start] + REDACTED + match.string[end : match.end()]


def _redact_named(text: str) -> str:
    pieces, done = [], 0
    for name in _NAME.finditer(text):
        if name.start() < done or not _secrecy(name[1]):
            continue
        value = _VALUE.match(text, name.end())
        if value is None or (name["space"] and _NEXT_FLAG.match(value[0])):
            continue
        group = value.lastgroup or 0
        is_prose = name["space"] and not name[1].startswith("-") and not _IS_GENERATED.fullmatch(value[group])
        if not is_prose and _is_secret(name[1], value[group]):
            pieces += [text[done : value.start(group)], REDACTED]
            done = value.end(group)
            while name["space"] and (more := _FURTHER_VALUE.match(text, done)):
                pieces += [" ", REDACTED]
                done = more.end()
    return "".join(pieces) + text[done:]


def redact_text(text: str) -> str:
    """For text that may hold several words: a shell script, JSON, a URL or a process's title."""
    return _redact_named(_PLACES.sub(_blank_last_group, text))


def redact_log(text: str) -> str:
    """Works a line at a time, so that an unclosed quote hides no more than its line. A shell may echo commands."""
    return "\n".join(redact_text(_PROGRAMS.sub(_blank_last_group, line)) for line in text.split("\n"))


def redact_variable(name: str, value: str) -> str:
    return REDACTED if _is_secret(name, value) else redact_text(value)


def redact_command(command: Sequence[str]) -> tuple[str, ...]:
    """Returns as many arguments as it was given, in the same order."""
    arguments = _PROGRAMS.sub(_blank_last_group, "\0".join(command)).split("\0") if command else []
    redacted: list[str] = []
    for argument in arguments:
        redacted.append(_redact_argument(redacted[-1] if redacted else None, argument))
    return tuple(redacted)


def _redact_argument(previous: str | None, argument: str) -> str:
    """A secret that is a whole argument, or the rest of one, is redacted to its end, including any spaces."""
    if previous is not None and not _SCRIPT_FLAG.fullmatch(previous):
        if _FLAG.fullmatch(previous) and not _NEXT_FLAG.match(argument) and _is_secret(previous, argument):
            return REDACTED
        expects_secret = previous == REDACTED or (_BARE_NAME.fullmatch(previous) and _secrecy(previous))
        if expects_secret and _IS_GENERATED.fullmatch(argument):
            return REDACTED
        if (assignment := _ASSIGNMENT.fullmatch(argument)) and _is_secret(*assignment.groups()):
            return argument[: assignment.start(2)] + REDACTED
    return redact_text(argument)
