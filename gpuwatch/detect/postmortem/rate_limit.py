"""Decides which post-mortems a node writes, so that a job's ranks make one and a crash loop makes few."""

from collections import deque

from msgspec import Struct, structs

from gpuwatch.model.postmortem import PostMortem

# One failure also ends a job's other ranks, and often its restarts, so a job gets one post-mortem in this time.
_MIN_INTERVAL_SECONDS = 120
# One user's sweep of failing jobs must leave room for other users' failures.
_MAX_CONFIRMED_PER_HOUR, _MAX_CONFIRMED_PER_USER_PER_HOUR = 90, 30
_MAX_UNCONFIRMED_PER_HOUR, _MAX_UNCONFIRMED_PER_USER_PER_HOUR = 20, 15


class _Written(Struct):
    at: float
    place: tuple[str, str]  # the GPU's UUID, and the pool's label
    postmortem: PostMortem  # without its holders and findings


class RateLimiter:
    def __init__(self) -> None:
        self._written: deque[_Written] = deque()

    def admit(self, now: float, postmortem: PostMortem, place: str, was_forecast: bool) -> PostMortem | None:
        """Returns the post-mortem to store, if any. One that improves on an earlier one takes its id."""
        while self._written and now - self._written[0].at >= 3600:
            self._written.popleft()
        for written in self._written:
            earlier = written.postmortem
            is_same_job = (
                _user_and_job(earlier) == _user_and_job(postmortem) and now - written.at < _MIN_INTERVAL_SECONDS
            )
            if is_same_job or earlier.id == postmortem.id:
                if not postmortem.confirmed or postmortem.precedence >= earlier.precedence:
                    return None
                postmortem = structs.replace(postmortem, id=earlier.id, revision=earlier.revision + 1)
                written.postmortem = _without_details(postmortem)
                return postmortem
        entry = _Written(now, (postmortem.gpu_uuid, place), _without_details(postmortem))
        if not (
            self._admits_confirmed(postmortem)
            if postmortem.confirmed
            else self._admits_unconfirmed(entry, was_forecast)
        ):
            return None
        self._written.append(entry)
        return postmortem

    def _admits_confirmed(self, postmortem: PostMortem) -> bool:
        users = [written.postmortem.victim.user for written in self._written if written.postmortem.confirmed]
        own = users.count(postmortem.victim.user)
        return len(users) < _MAX_CONFIRMED_PER_HOUR and own < _MAX_CONFIRMED_PER_USER_PER_HOUR

    def _admits_unconfirmed(self, entry: _Written, was_forecast: bool) -> bool:
        new = entry.postmortem
        unknown = new.likely_cause == "unknown"
        for written in self._written:
            old = written.postmortem
            if written.place == entry.place or _user_and_job(old) == _user_and_job(new):
                # On a card that is always full, every normal exit looks like an OOM, so repeats are recorded hourly.
                repeat = not was_forecast and (old.likely_cause, old.victim.user) == (new.likely_cause, new.victim.user)
                if unknown or repeat or entry.at - written.at < _MIN_INTERVAL_SECONDS:
                    return False
        users = [written.postmortem.victim.user for written in self._written if not written.postmortem.confirmed]
        if users.count(new.victim.user) >= _MAX_UNCONFIRMED_PER_USER_PER_HOUR:
            return False
        # Those without a cause may use only half of the hour's allowance.
        return len(users) < (_MAX_UNCONFIRMED_PER_HOUR // 2 if unknown else _MAX_UNCONFIRMED_PER_HOUR)


def _user_and_job(postmortem: PostMortem) -> tuple[str | None, str | None]:
    """The user and the job's id. A job's other fields can arrive late, and several users can work in one container."""
    victim = postmortem.victim
    return victim.user, victim.job.id if victim.job else None


def _without_details(postmortem: PostMortem) -> PostMortem:
    return structs.replace(postmortem, holders=(), findings=(), evidence=())
