"""Settings for ranks that hold a distributed job back."""

from typing import Annotated

from gpuwatch.config.values import Duration, Section, about


class StragglerSettings(Section, frozen=True, kw_only=True):
    """When a rank is a `straggler`. The hub reads it, or an agent that has no hub."""

    after: Annotated[Duration, about("How long a rank must differ from its peers.")] = Duration(600)
    # Among real runs whose ranks hold equal memory, the slowest clock was 89% of the median over ten minutes.
    clock_percent: Annotated[float, about("A busy rank's clock is low under this share of its peers'.")] = 75
    # Healthy ranks of real eight-GPU runs dip to 56% for ten minutes while their peers are at 100%.
    utilization_percent: Annotated[float, about("A rank idles under this share of its peers' utilization.")] = 50

    def __post_init__(self) -> None:
        if self.after < 1:
            raise ValueError("after must be at least 1s")
        for key in ("clock_percent", "utilization_percent"):
            if not 0 <= getattr(self, key) < 100:
                raise ValueError(f"{key} must be at least 0 and under 100")
