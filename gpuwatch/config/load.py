"""Builds the settings: a flag beats its GPUWATCH_* variable, which beats the config file."""

import codecs
import difflib
import logging
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_origin

import msgspec

from gpuwatch.config.limits import MAX_SECRET_BYTES, read_limited
from gpuwatch.config.schema import Key, keys_of
from gpuwatch.config.settings import Settings
from gpuwatch.config.values import UNREADABLE, AgentSection, Duration, Secret, Size
from gpuwatch.decode_errors import describe_mismatch
from gpuwatch.errors import UserError, reason_of
from gpuwatch.text import shortened

log = logging.getLogger(__name__)

SYSTEM_CONFIG = Path("/etc/gpuwatch/config.toml")

# Every setting has the variable GPUWATCH_SECTION_KEY, except these, which are named after their flags.
SHORT_VARIABLES = {
    "agent.listen": "GPUWATCH_LISTEN",
    "agent.node": "GPUWATCH_NODE",
    "agent.interval": "GPUWATCH_INTERVAL",
    "agent.hub": "GPUWATCH_HUB",
    "hub.listen": "GPUWATCH_LISTEN",
    "history.prometheus": "GPUWATCH_PROMETHEUS",
    "server.data_dir": "GPUWATCH_DATA_DIR",
    "server.external_url": "GPUWATCH_EXTERNAL_URL",
    "server.token": "GPUWATCH_TOKEN",
    "server.read_token": "GPUWATCH_READ_TOKEN",
    "server.ingest_token": "GPUWATCH_INGEST_TOKEN",
}

_OTHER_VARIABLES = ("GPUWATCH_CONFIG", "GPUWATCH_URL", "GPUWATCH_LEASE")
# Kubernetes sets variables such as GPUWATCH_HUB_PORT in every pod beside a Service called gpuwatch or gpuwatch-hub.
_SERVICE_LINK = re.compile(r"_(PORT|SERVICE)(_|$)")

# An empty variable counts as unset, except for these lists, which could otherwise not be emptied by a variable.
_CLEARED_BY_EMPTY_VARIABLE = ("email.skip_users",)

_MAX_FILE_BYTES = 1 << 20  # room for thousands of routes and reservations
# The deepest setting has 4 levels. tomllib recurses on brackets, and takes quadratic memory on dotted keys.
_MAX_NESTING = 16
_MAX_MESSAGE_CHARS = 600  # a message quotes the bad value, which may be of any length
_MAX_NAME_CHARS = 100
_MAX_DIGITS = 100  # Python refuses to read or print an integer of over 4,300
_LONG_NUMBER = re.compile(rf"\b[0-9]\w{{{_MAX_DIGITS}}}")
_STRING_OR_COMMENT = re.compile(
    r"""\#[^\n]*+|"{3}(?:\\.|[^"]|"(?!""))*+"{0,5}|'{3}(?:[^']|'(?!''))*+'{0,5}|"(?:\\.|[^"\n])*+"?|'[^'\n]*+'?""",
    re.DOTALL,
)

TomlTable = dict[str, Any]


def variable_for(setting: str) -> str:
    return SHORT_VARIABLES.get(setting) or _long_variable(setting)


def _long_variable(setting: str) -> str:
    return "GPUWATCH_" + setting.replace(".", "_").upper()


def _all_settings() -> list[tuple[str, Key]]:
    sections = keys_of(Settings).values()
    return [(f"{section.name}.{key.name}", key) for section in sections for key in keys_of(section.type).values()]


def warn_of_misspelt_variables(environ: Mapping[str, str] = os.environ) -> None:
    """A misspelt token variable could leave a server open. It only warns, since scripts may share the prefix."""
    meant = {name: name for name in _OTHER_VARIABLES}
    for setting, key in _all_settings():
        for suffix in ("", "_FILE") if key.is_secret else ("",):
            variable = variable_for(setting) + suffix
            meant[variable] = meant[_long_variable(setting) + suffix] = variable
    for name in sorted(environ.keys() - meant.values()):
        if name.startswith("GPUWATCH_") and not _SERVICE_LINK.search(name):
            for close in difflib.get_close_matches(name[:_MAX_NAME_CHARS], meant, n=1, cutoff=0.85):
                log.warning("%s is not a setting, and is ignored; did you mean %s?", name, meant[close])


def warn_of_agent_settings(settings: Settings) -> None:
    """For a hub's settings. It is no error, since one file may serve both a hub and its agents."""
    names = []
    for table in keys_of(Settings).values():
        if isinstance(section := getattr(settings, table.attribute), AgentSection):
            changed = [key for key in keys_of(table.type).values() if getattr(section, key.attribute) != key.default]
            names += [f"{table.name}.{key.name}" for key in changed if key.name not in section.shared_keys]
    if names:
        log.warning(
            "a hub ignores %s: detection, policy and sampling are set in each agent's config, and the hub passes "
            "on only [overrides]. If your agents read this same file, nothing needs to change",
            ", ".join(names),
        )


def warn_of_hub_settings(settings: Settings) -> None:
    """For an agent's settings. Nobody expects an agent to read [hub], but a lone one does read [straggler]."""
    if settings.agent.hub and settings.straggler != Settings().straggler:
        log.warning(
            "an agent with a hub ignores [straggler], which is set in the hub's config. If the hub reads this same "
            "file, nothing needs to change"
        )


def is_for_a_hub(path: Path | None, settings: Settings) -> bool:
    """Whether anything shows that a hub reads these settings. An agent has an ingest token only if it names a hub."""
    takes_batches = settings.server.ingest_token and not settings.agent.hub
    return bool(takes_batches or settings.history.prometheus or (path and "hub" in _read_toml(path)))


def config_path(given: Path | None, environ: Mapping[str, str] = os.environ, required: bool = True) -> Path | None:
    if given or environ.get("GPUWATCH_CONFIG"):
        return given or Path(environ["GPUWATCH_CONFIG"])
    try:
        SYSTEM_CONFIG.open("rb").close()
    except FileNotFoundError:
        return None
    except OSError:
        # A site's file may hold secrets and be closed to users, whose commands then work with the defaults.
        return SYSTEM_CONFIG if required else None
    return SYSTEM_CONFIG


def load_settings(
    config: Path | None = None,
    flags: Mapping[str, object] | None = None,
    environ: Mapping[str, str] = os.environ,
    *,
    need_secrets: bool = True,
) -> Settings:
    """`flags` maps `section.key` to a value, or to None if it was not given.

    Commands that any user runs pass `need_secrets=False`, and do without the secret files that they may not read.
    """
    path = config_path(config, environ, need_secrets)
    document = _read_toml(path) if path else {}
    origins: dict[str, str] = {}
    try:
        _check_keys(document, Settings)
    except ValueError as error:
        raise UserError(f"{path}: {error}") from None
    _apply_variables(document, environ, origins)
    for setting, value in (flags or {}).items():
        if value is not None:
            _override(document, setting, value)
            origins[setting] = "the command line"
    try:
        _read_secret_files(document, Settings, path.parent if path else Path(), need_secrets)
        return msgspec.convert(document, Settings, strict=False, dec_hook=decode_value)
    except (ValueError, msgspec.ValidationError) as error:
        setting, problem = _locate(describe_mismatch(error, Settings) or str(error))
        origin = origins.get(setting, path)
        if len(problem) > _MAX_MESSAGE_CHARS:  # the cause comes after the value
            problem = f"{shortened(problem, _MAX_MESSAGE_CHARS // 2)}{problem[-_MAX_MESSAGE_CHARS // 2 :]}"
        raise UserError(f"{origin}: {problem}" if origin else problem) from None


def _read_toml(path: Path) -> TomlTable:
    try:
        data = read_limited(path, _MAX_FILE_BYTES)
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = re.sub("\r\n?", "\n", data.decode("utf-16" if wide else "utf-8-sig"))
        _check_structure(text)
        return tomllib.loads(text)
    except OSError as error:
        raise UserError(f"cannot read the config file {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise UserError(f"{path}: line {line} is not UTF-8; save the file as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path}: not valid TOML: {error}{_syntax_hint(str(error), text)}") from None
    except ValueError as error:
        raise UserError(f"cannot read the config file {path}: {error}") from None


def _check_structure(text: str) -> None:
    structure = _STRING_OR_COMMENT.sub(lambda match: "\n" * match[0].count("\n"), text)
    if number := _LONG_NUMBER.search(structure):
        line = structure.count("\n", 0, number.start()) + 1
        raise ValueError(f"line {line} has a number with too many digits: over {_MAX_DIGITS}")
    brackets, dots, line = 0, 0, 1
    for mark in re.findall(r"[\[\]{}.=,\n]", structure):
        brackets = max(0, brackets + (mark in "[{") - (mark in "]}"))
        dots = dots + 1 if mark == "." else 0
        line += mark == "\n"
        if max(brackets, dots) > _MAX_NESTING:
            raise ValueError(f"line {line} is nested more than {_MAX_NESTING} levels deep")


def _syntax_hint(error: str, text: str) -> str:
    if text.lstrip().startswith("```"):
        return "; remove the lines with ```, which belong to the page that it was copied from"
    place = re.search(r"line (\d+), column (\d+)", error)
    character = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else None
    if character and not character.isascii() and not character.isprintable():
        return f"; an invisible character (U+{ord(character):04X}) stands there, as in text copied from a web page"
    if character != "" and ("Invalid value" in error or "Expected newline" in error):
        return '; text, durations and sizes need straight quotes, as in "30m"'
    return ""


def _names_in(section: type[msgspec.Struct]) -> list[str]:
    keys = keys_of(section)
    return [*keys, *(f"{key.name}_file" for key in keys.values() if key.is_secret)]


def _subtables(table: TomlTable, key: Key) -> list[TomlTable]:
    value = table.get(key.name) if key.table else None
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]


def _check_keys(table: TomlTable, section: type[msgspec.Struct], prefix: str = "") -> None:
    known = _names_in(section)
    for name in table:
        if name not in known:
            name = shortened(name, _MAX_NAME_CHARS)
            raise ValueError(f"unknown setting {prefix + name!r}; did you mean {_nearest(name, known, prefix)}?")
    for key in keys_of(section).values():
        for subtable in _subtables(table, key):
            _check_keys(subtable, key.table or section, f"{prefix}{key.name}.")


def _nearest(name: str, known: list[str], prefix: str) -> str:
    """A close name in the same table, else the same name in another section, else the least distant one."""
    name = name.lower().replace("-", "_")
    elsewhere = [f"{section.name}.{name}" for section in keys_of(Settings).values() if name in _names_in(section.type)]
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)
    return [*(prefix + match for match in close), *elsewhere, *(prefix + match for match in nearest)][0]


def _apply_variables(document: TomlTable, environ: Mapping[str, str], origins: dict[str, str]) -> None:
    for setting, key in _all_settings():
        variable = variable_for(setting)
        from_file = environ.get(f"{variable}_FILE") if key.is_secret else None
        if from_file and environ.get(variable):
            raise UserError(f"both {variable} and {variable}_FILE are set; keep one")
        if from_file:
            _override(document, f"{setting}_file", str(Path(from_file).absolute()))
            origins[f"{setting}_file"] = f"{variable}_FILE"
        elif (text := environ.get(variable)) and not key.table:
            is_list = get_origin(key.type) in (tuple, list)
            _override(document, setting, [item.strip() for item in text.split(",")] if is_list else text)
            origins[setting] = variable
        elif text == "" and setting in _CLEARED_BY_EMPTY_VARIABLE:
            _override(document, setting, [])


def _override(document: TomlTable, setting: str, value: object) -> None:
    section, name = setting.split(".")
    table = document.setdefault(section, {})
    if isinstance(table, dict):  # if it is not a table, msgspec reports that later
        table.pop(name.removesuffix("_file"), None)
        table.pop(f"{name}_file", None)
        table[name] = value


def _read_secret_files(
    table: TomlTable, section: type[msgspec.Struct], folder: Path, required: bool, prefix: str = ""
) -> None:
    for key in keys_of(section).values():
        for subtable in _subtables(table, key):
            _read_secret_files(subtable, key.table or section, folder, required, f"{prefix}{key.name}.")
        if key.is_secret and (name := table.pop(f"{key.name}_file", None)) is not None:
            setting = f"{prefix}{key.name}_file"
            if key.name in table:
                raise ValueError(f"{setting}: {key.name} is set too; keep one")
            try:
                table[key.name] = read_limited(folder / str(name), MAX_SECRET_BYTES).decode("utf-8-sig")
            except (OSError, ValueError) as error:
                if required:
                    cause = "it is not text" if isinstance(error, UnicodeError) else reason_of(error)
                    raise ValueError(f"{setting}: cannot read {name}: {cause}") from None
                table[key.name] = UNREADABLE + setting


def decode_value(kind: type, value: object) -> object:
    if kind is Secret:
        if not isinstance(value, str) or not value.strip():
            raise ValueError("a secret must be text, and not empty")
        if not value.strip().isprintable():
            raise ValueError("a secret must be a single line")
        return Secret(value.strip())
    if kind is Duration:
        return Duration.parse(value)
    if kind is Size:
        return Size.parse(value)
    raise NotImplementedError(kind)


def _locate(message: str) -> tuple[str, str]:
    """The setting that an error is about, and the error with that name first."""
    problem, _, where = message.partition(" - at `$.")
    where, first_word = where.rstrip("`"), re.split("[ :]", problem)[0]
    if not where:
        return first_word, problem
    if "." not in where and first_word in _names_in(keys_of(Settings)[where].type):
        return f"{where}.{first_word}", f"{where}.{problem}"
    return where, f"{where}: {problem[0].lower()}{problem[1:]}"
