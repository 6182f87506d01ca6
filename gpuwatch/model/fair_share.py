"""Orders a list so that, when it is cut short, one user's many items do not push out another's few."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

T = TypeVar("T")


def round_robin(items: Iterable[T], owner_of: Callable[[T], Hashable]) -> list[T]:
    """Returns every owner's first item, then every owner's second, and so on, and otherwise keeps the order."""
    seen: Counter[Hashable] = Counter()

    def round_of(item: T) -> int:
        seen[owner := owner_of(item)] += 1
        return seen[owner]

    return sorted(items, key=round_of)  # `sorted` calls the key once for each item, in order
