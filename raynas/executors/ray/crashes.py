"""The rule for work whose worker has died."""

from collections.abc import Hashable

from raynas.executors.attempt import overtime

DIED_TWICE = (
    "its worker died twice: it crashed, exited, ran out of memory or broke its GPU. See workers.log"
)


class Crashes:
    """A candidate, or a step of one, is tried again once after its worker's death."""

    def __init__(self, trial_seconds: float | None = None) -> None:
        self._limit = trial_seconds
        self._crashed: set[Hashable] = set()

    def error_for(self, work: Hashable, seconds: float = 0.0) -> str | None:
        """Why the work has failed, or None if it should be tried again.

        A worker that cannot interrupt its trial at `trial_seconds` ends itself, so a death after
        that many `seconds` is a time-out.
        """
        if self._limit is not None and seconds > self._limit:
            return overtime(self._limit)
        if work in self._crashed:
            return DIED_TWICE
        self._crashed.add(work)
        return None
