"""Runs every detector over a snapshot of a node or of the cluster, and saves what they remember."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar, TypeVarTuple

import msgspec

from gpuwatch.config.settings import Settings
from gpuwatch.decode_errors import describe_error
from gpuwatch.detect.base import BaseDetector, Input
from gpuwatch.model.evaluation import Evaluation

log = logging.getLogger(__name__)
Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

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
            evaluation = self.attempt(detector.name, detector.observe, snapshot)
            if evaluation is None:
                # One detector's bug must neither silence the others nor resolve its own alerts.
                if self._failures_in_a_row[detector.name] == _RESET_STATE_AFTER_FAILURES:
                    detector.state = detector.state_type()
                evaluation = Evaluation(unknown={(kind, None) for kind in detector.kinds})
            combined.conditions += [one for one in evaluation.conditions if not self._overrides.turn_off(one.finding)]
            combined.unknown |= evaluation.unknown
        return combined

    def attempt(self, name: str, step: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result | None:
        """Runs a detector, or a step that adds to the detectors' work. If it fails, this counts it and returns None."""
        try:
            result = step(*arguments)
        except Exception:
            if not self.failures[name]:
                log.exception("the %s detector failed", name)
            self.failures[name] += 1
            self._failures_in_a_row[name] += 1
            return None
        del self._failures_in_a_row[name]
        return result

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
                    cause = describe_error(error, detector.state_type)
                    log.warning(
                        "the %s detector starts afresh: its saved state does not fit (%s)", detector.name, cause
                    )
