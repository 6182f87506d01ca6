"""Asks this machine's agent for what a command cannot find out from a few samples of its own."""

import contextlib
from pathlib import Path

import msgspec

from gpuwatch.cli.client import Refused, answer_within, connect
from gpuwatch.errors import UserError
from gpuwatch.model.check import AgentKnowledge, NodeCheck
from gpuwatch.model.finding import Finding
from gpuwatch.model.kinds import HEALTH_KINDS

_TIMEOUT_SECONDS = 2


class _Alerts(msgspec.Struct):
    alerts: list[Finding]


class LocalAgent:
    """An agent that is absent, slow or refuses is not asked again."""

    def __init__(self, config: Path | None) -> None:
        self._config = config
        self._responds = True

    def ask(self) -> AgentKnowledge | None:
        known = answer_within(_TIMEOUT_SECONDS, self._ask) if self._responds else None
        self._responds = known is not None
        return known

    def _ask(self) -> AgentKnowledge | None:
        with contextlib.suppress(UserError, OSError):
            agent = connect(None, config=self._config, roles=["agent"])
            pages = [agent.get_as("/api/v1/alerts", _Alerts, kind=kind) for kind in HEALTH_KINDS]
            faults = [alert for page in pages for alert in page.alerts]
            try:
                check = agent.get_as("/api/v1/check", NodeCheck)
            except Refused:  # an agent of release 0.1.0
                return AgentKnowledge(faults)
            if check.mode == "live":
                return AgentKnowledge(faults, check.maintenance, check.scheduler_drain)
        return None
