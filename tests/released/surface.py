"""Everything that outside programs may rely on, one name a line."""

import re
import tempfile
from pathlib import Path

import click

from gpuwatch.cli.main import main
from gpuwatch.config.load import variable_for
from gpuwatch.config.schema import keys_of
from gpuwatch.config.settings import Settings
from gpuwatch.model.kinds import KINDS
from scripts import reference
from tests.support.app import local_app


def commands(command, words):
    yield f"command {words}"
    for option in command.params:
        if isinstance(option, click.Option):
            yield from (f"command {words} {flag}" for flag in option.opts)
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from commands(command.get_command(context, name), f"{words} {name}")


def settings(section, prefix):
    for key in keys_of(section).values():
        setting = f"{prefix}.{key.name}"
        if key.table:
            yield from settings(key.table, setting)
            continue
        yield f"setting {setting}"
        if setting.count(".") == 1:
            yield f"variable {variable_for(setting)}"


def api():
    with tempfile.TemporaryDirectory() as folder, local_app(Path(folder), role="hub") as hub:
        document = hub.client.get("/api/v1/openapi.json").json
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"route {method.upper()} {path}"
            yield route
            yield from (f"{route}?{each['name']}" for each in operation["parameters"] if each["in"] == "query")
    for name, schema in document["components"]["schemas"].items():
        if not name.endswith(("Query", "Filter")):  # those are the parameters above
            yield from (f"field {name}.{field}" for field in schema.get("properties", ()))


def metrics():
    # A name opens an item of a list, or stands in the line of dcgm-exporter's names. A description may quote others.
    for text in reference.generated()["metrics.md"]:
        yield from (f"metric {name}" for name in re.findall(r"(?m)(?:^- `|`(?=DCGM_))(\w+)`", text))


def public_surface():
    names = {*commands(main, "gpuwatch"), *api(), *metrics(), *(f"kind {kind}" for kind in KINDS)}
    for name, section in keys_of(Settings).items():
        names.update(settings(section.type, name))
    return names
