"""Settings that turn usage into cost."""

import math
import re
from typing import Annotated

import msgspec

from gpuwatch.config.values import Section, about

_ANY_MODEL = "*"


class PriceSettings(Section, frozen=True, kw_only=True):
    """What usage costs. Reports apply today's prices to every period."""

    gpu_hour: Annotated[
        dict[str, float],
        about('The price of a held GPU-hour, by words of its model: { H100 = 2.5, "A100 80GB" = 1.4, "*" = 1 }.'),
    ] = msgspec.field(default_factory=dict)
    kwh: Annotated[float | None, about("The price of a kWh that the GPUs draw, which is added to that.")] = None
    currency: Annotated[str, about("The unit that is written after a cost.")] = "USD"

    def __post_init__(self) -> None:
        for model, price in self.gpu_hour.items():
            if model != _ANY_MODEL and not _words(model):
                raise ValueError(f'gpu_hour: {model!r} names no model; write a name such as H100, or "*" for the rest')
            if not 0 <= price < math.inf:
                raise ValueError(f"gpu_hour: the price of {model} must be a number from 0 up")
        if self.kwh is not None and not 0 <= self.kwh < math.inf:
            raise ValueError("kwh must be a number from 0 up")

    @property
    def any_set(self) -> bool:
        return bool(self.gpu_hour) or self.kwh is not None

    def gpu_hour_price(self, model: str | None) -> float | None:
        """Of the keys that fit the model, the one with the most words wins."""
        fitting = [key for key in self.gpu_hour if names_model(key, model or "")]
        return self.gpu_hour[max(fitting, key=lambda key: len(_words(key)))] if fitting else None


def names_model(words: str, model: str) -> bool:
    """Whole words are compared, so that `L4` does not name an L40S. `*` has no words, and names every model."""
    return _words(words) <= _words(model)


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", text.lower()))
