"""Runs every detector over a snapshot of a node or of the cluster, and saves what they remember."""

import logging
from collections import Counter
from collections.abc import Iterable
from typing import Any, Generic

import msgspec

from gpuwatch.config.settings import Settings
from gpuwatch.detect.base import BaseDetector, Input
from gpuwatch.model.evaluation import Evaluation

log = logging.getLogger(__name__)

# A detector that keeps failing has its state reset, because bad state is saved and would outlive even a restart.
_RESET_STATE_AFTER_FAILURES = 10


class Engine(Generic[Input]):
    def __init__(self, settings: Settings, detectors: Iterable[type[BaseDetector[Input, Any]]]) -> None:
        self._detectors = [detector(settings) for detector in detectors]
        self._overrides = settings.overrides
        self.failures: Counter[str] = Counter()
        self._failures_in_a_row: Counter[str] = Counter()

    def observe(self, snapshot: Input) -> Evaluation:
        combined = Evaluation()
        for detector in self._detectors:
            try:
                evaluation = detector.observe(snapshot)
                del self._failures_in_a_row[detector.name]
            except Exception:
                # One detector's bug must neither silence the others nor resolve its own alerts.
                if not self.failures[detector.name]:
                    log.exception("the %s detector failed", detector.name)
                self.failures[detector.name] += 1
                self._failures_in_a_row[detector.name] += 1
                if self._failures_in_a_row[detector.name] == _RESET_STATE_AFTER_FAILURES:
                    detector.state = detector.state_type()
                evaluation = Evaluation(unknown={(kind, None) for kind in detector.kinds})
            combined.conditions += [one for one in evaluation.conditions if not self._overrides.turn_off(one.finding)]
            combined.unknown |= evaluation.unknown
        return combined

    def reconfigure(self, settings: Settings) -> None:
        remembered, self._overrides = self.save(), settings.overrides
        self._detectors = [type(detector)(settings) for detector in self._detectors]
        self.restore(remembered)

    def save(self) -> dict[str, bytes]:
        # The hook is for a Duration that a detector took from its settings.
        return {detector.name: msgspec.msgpack.encode(detector.state, enc_hook=float) for detector in self._detectors}

    def restore(self, saved: dict[str, bytes]) -> None:
        for detector in self._detectors:
            if detector.name in saved:
                try:
                    detector.state = msgspec.msgpack.decode(saved[detector.name], type=detector.state_type)
                except msgspec.DecodeError as error:
                    log.warning(
                        "the %s detector starts afresh: its saved state does not fit (%s)", detector.name, error
                    )
