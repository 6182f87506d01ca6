"""Reads the lines that show a job at work, since whatever it printed before them did not end it."""

import re
from bisect import bisect_left
from typing import NamedTuple

from gpuwatch.explain.document import Document

_COUNTER = re.compile(
    r"(?<![\w.-])(?:"
    r"(?P<done>\d{1,9})(?:/(?P<bar>\d{1,9}) (?:\[\d\d?:\d\d|\[[=>.]{5}|━)|it \[\d\d?:\d\d)"  # tqdm, Keras and Rich
    r"|(?P<unit>(?:global_|train_)?step|epoch|iter|iteration|batch|episode|round|update)['\"]?[ :=#\[(]{0,4}"
    r"(?P<count>\d{1,9}(?:\.\d{1,9})?)(?=[^\d\n][^\n]{0,80}\d)"
    r"|(?:\w{1,12}_)?loss['\"]?[ :=]{1,3}(?P<loss>-?\d{1,9}\.\d{1,20}))"
)
# A job that loads its files has not tried the GPU yet, and neither a summary nor a report of a failure is work.
_NOT_WORK = re.compile(r"load|fetch|\.safetensors|^map\b|^wandb:|slurmstepd|srun:|error|\"[^\"]*\", line \d")
_CHARS_BEFORE_COUNTER = 120
_FINISH = re.compile(
    r"'train_runtime'|`trainer\.fit` stopped|exits successfully|\nsuccessfully completed\."
    r"|training (?:is |has )?(?:complete|finished|done)|finished training"
)


class LoggedStep(NamedTuple):
    position: int
    counter: str  # `epoch`, `loss`, or the total of a progress bar
    value: str


class Progress:
    def __init__(self, document: Document) -> None:
        self.steps: list[LoggedStep] = []
        latest: dict[str, str] = {}
        for match in _COUNTER.finditer(document.lower):
            counter = match["unit"] or ("loss" if match["loss"] else f"/{match['bar']}")
            value = match["count"] or match["loss"] or match["done"]
            if latest.get(counter) == value:
                continue
            if not _NOT_WORK.search(document.around(*match.span(), _CHARS_BEFORE_COUNTER)[0].lower()):
                latest[counter] = value
                self.steps.append(LoggedStep(match.start(), counter, value))
        self.finished_at = max((match.start() for match in _FINISH.finditer(document.lower)), default=-1)

    def last_advance(self, before: int) -> int:
        """The last place before this from which a counter still moved, or 0.

        One reading is not enough, because a progress bar is drawn once more as its program dies.
        """
        seen = set()
        for step in reversed(self.steps[: self._count(before)]):
            if step.counter in seen:
                return step.position
            seen.add(step.counter)
        return 0

    def steps_after(self, position: int) -> int:
        return len(self.steps) - self._count(position)

    def _count(self, before: int) -> int:
        return bisect_left(self.steps, before, key=lambda step: step.position)
