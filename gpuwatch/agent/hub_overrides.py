"""The overrides that the hub has passed on. They are kept on disk, to hold through a restart while the hub is away."""

import logging
from pathlib import Path
from typing import Any

import msgspec
from msgspec import structs

from gpuwatch.config.load import decode_value
from gpuwatch.config.overrides import Override, OverrideSettings
from gpuwatch.config.settings import Settings
from gpuwatch.files import replace_file
from gpuwatch.model.kinds import LIVE_KINDS

log = logging.getLogger(__name__)

_Tables = tuple[dict[str, Any], ...]


class HubOverrides:
    def __init__(self, data_dir: Path) -> None:
        self._path = data_dir / "overrides.json"
        try:
            self._tables: _Tables = msgspec.json.decode(self._path.read_bytes(), type=_Tables)
        except (OSError, ValueError, msgspec.DecodeError):
            self._tables = ()  # the hub's next receipt brings them
        self.rules = _read_rules(self._tables)

    def take(self, tables: _Tables) -> None:
        """Replaces `rules` if they have changed."""
        if tables == self._tables:
            return
        self._tables, self.rules = tables, _read_rules(tables)
        log.info("the hub's overrides have changed; rules now in force: %d", len(self.rules))
        try:
            replace_file(self._path, msgspec.json.encode(tables))
        except OSError as error:
            log.warning("cannot keep the hub's overrides in %s: %s", self._path, error.strerror)


def with_hub_rules(settings: Settings, rules: tuple[Override, ...]) -> Settings:
    """The hub's rules go before the agent's own, so their thresholds win."""
    return structs.replace(settings, overrides=OverrideSettings(rules=rules + settings.overrides.rules))


def _read_rules(tables: _Tables) -> tuple[Override, ...]:
    rules = []
    for table in tables:
        try:
            # A newer hub may name a kind that this agent never raises.
            off = [kind for kind in table.get("off", ()) if kind in LIVE_KINDS]
            rules.append(msgspec.convert(table | {"off": off}, Override, dec_hook=decode_value))
        except (TypeError, msgspec.ValidationError) as error:
            log.warning("one of the hub's overrides is left out, since this agent cannot apply it: %s", error)
    return tuple(rules)
