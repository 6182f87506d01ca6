"""Asks this machine's agent for what a command cannot find out from a few samples of its own."""

import contextlib
import threading
from pathlib import Path

import msgspec

from gpuwatch.cli.client import Refused, connect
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
        answers: list[AgentKnowledge] = []
        if self._responds:
            asking = threading.Thread(target=self._ask, args=[answers], daemon=True)
            asking.start()
            asking.join(_TIMEOUT_SECONDS)
            self._responds = bool(answers)
        return answers[0] if answers else None

    def _ask(self, answers: list[AgentKnowledge]) -> None:
        with contextlib.suppress(UserError, OSError, msgspec.DecodeError):
            agent = connect(None, config=self._config, roles=["agent"])
            bodies = [agent.get("/api/v1/alerts", kind=kind) for kind in HEALTH_KINDS]
            faults = [alert for body in bodies for alert in msgspec.json.decode(body, type=_Alerts).alerts]
            try:
                check = msgspec.json.decode(agent.get("/api/v1/check"), type=NodeCheck)
            except (Refused, msgspec.DecodeError):  # an agent of release 0.1.0
                answers.append(AgentKnowledge(faults))
                return
            if check.mode == "live":
                answers.append(AgentKnowledge(faults, check.maintenance, check.scheduler_drain))
