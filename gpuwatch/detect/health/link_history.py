"""What a link's readings are compared with: its own best, and how its error counters have risen."""

from msgspec import Struct

WINDOW_SECONDS = 600
# Counters are read every 30 s. Rises closer together than this are taken as one, which also bounds the list.
_MIN_SECONDS_BETWEEN_RISES = 20
# A link that stays below its best this long was changed on purpose.
_ACCEPTED_AFTER_SECONDS = 7 * 24 * 3600


class ErrorCounter(Struct, omit_defaults=True):
    last: int | None = None
    rises: list[tuple[float, int]] = []  # when, and by how much
    fell_from: int = 0  # until the count is back there

    def update(self, count: int | None, now: float, after_gap: bool) -> None:
        """A count that falls has wrapped or been reset, and only gives a new start. So does one after a gap.

        A sum also falls while one of its counters cannot be read, so a jump back to where it was is no rise.
        """
        if self.rises and now - self.rises[0][0] >= WINDOW_SECONDS:
            self.rises = [rise for rise in self.rises if now - rise[0] < WINDOW_SECONDS]
        if after_gap:
            self.last = None
        if count is None:
            return
        if self.last is not None and count < self.last:
            self.fell_from = max(self.fell_from, self.last)
        elif self.last is not None and self.last < self.fell_from <= count:
            self.last, self.fell_from = self.fell_from, 0
        if self.last is not None and count > self.last:
            is_recent = self.rises and now - self.rises[-1][0] < _MIN_SECONDS_BETWEEN_RISES
            since, earlier = self.rises.pop() if is_recent else (now, 0)
            self.rises.append((since, earlier + count - self.last))
        self.last = count

    def increase(self, limit: float) -> int:
        """How far the count rose within the window if that reaches `limit`, and otherwise 0.

        The largest rise does not count towards the limit, since a sound link has one burst when it retrains.
        """
        if not self.rises:
            return 0
        sizes = [size for _, size in self.rises]
        total = sum(sizes)
        return total if total - max(sizes) >= limit else 0


class Level(Struct, omit_defaults=True):
    """A width, speed or number of links. It keeps its last known value, so that an unknown resolves nothing."""

    latest: float | None = None
    best: float = 0
    below_best_for: float = 0

    def update(self, value: float | None, seconds: float) -> None:
        if value is None:
            return
        self.latest = value
        self.below_best_for = self.below_best_for + seconds if value < self.best else 0
        if value > self.best or self.below_best_for > _ACCEPTED_AFTER_SECONDS:
            self.best, self.below_best_for = value, 0

    @property
    def has_fallen(self) -> bool:
        return self.latest is not None and self.latest < self.best
