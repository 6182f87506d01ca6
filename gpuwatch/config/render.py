"""Writes settings back as TOML, without their secrets."""

import json
import re
from collections.abc import Iterator

import msgspec

from gpuwatch.config.schema import keys_of
from gpuwatch.config.settings import Settings
from gpuwatch.config.values import AgentSection, Duration, Secret, Size

_URL_CREDENTIALS = re.compile(r"(?<=://)[^/?#]*@")


def toml_value(value: object) -> str:
    if isinstance(value, Duration | Size):
        value = value.text()
    if isinstance(value, Secret):
        value = "<secret>"
    if isinstance(value, str):
        value = _URL_CREDENTIALS.sub("<secret>@", value)
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(toml_value, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{toml_value(key)} = {toml_value(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def settings_as_toml(settings: Settings, explained: bool = False) -> str:
    """The output can be loaded again, and gives the same settings without the secrets."""
    tables = (
        _table(getattr(settings, key.attribute), f"[{name}]", explained) for name, key in keys_of(Settings).items()
    )
    return "\n\n".join("\n".join(lines) for lines in tables)


def _table(section: msgspec.Struct, heading: str, explained: bool) -> Iterator[str]:
    yield heading
    if isinstance(section, AgentSection) and not section.shared_keys:
        yield "# Only an agent reads this table; a hub ignores it."
    subtables: list[str] = []
    for key in keys_of(type(section)).values():
        value = getattr(section, key.attribute)
        if explained:
            yield f"# {key.description}"
        if value is None:
            yield f"# {key.name} is not set"
        elif isinstance(value, Secret):
            yield f"# {key.name} is set, and secret"
        elif key.table and value:
            for item in value:
                subtables += ["", *_table(item, f"[[{heading.strip('[]')}.{key.name}]]", explained)]
        else:
            yield f"{key.name} = {toml_value(value)}"
    yield from subtables
