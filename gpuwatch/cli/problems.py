"""Alerts as `status` and `top` list them."""

from collections.abc import Sequence

from gpuwatch.model.finding import Alert


class Problem(Alert, frozen=True, kw_only=True):
    """An alert as the API lists it."""

    stale: bool = False
    silenced: bool = False
    inhibited_by: str | None = None


def without_listed_symptoms(problems: Sequence[Problem]) -> list[Problem]:
    """A symptom is not shown beside its cause. A stale alert stays, as the last news of a node that is down."""
    ids = {problem.id for problem in problems}
    return [problem for problem in problems if problem.inhibited_by not in ids or problem.stale]
