"""The ask-and-tell interface of every strategy."""

from abc import ABC, abstractmethod

from raynas.problem import Outcome, Problem
from raynas.spaces.space import Candidate


class Strategy(ABC):
    """Proposes candidates. Each run works on its own copy, so state may live on `self`."""

    problem: Problem

    def start(self, problem: Problem) -> None:
        """Called once, before all else. Raise `InputError` here for a problem out of reach."""
        self.problem = problem

    @abstractmethod
    def ask(self) -> Candidate | None:
        """The next candidate, at once, even while results are pending. None: there is no more."""

    def tell(self, candidate: Candidate, outcome: Outcome) -> None:  # noqa: B027
        """A result, in any order. It may be one not asked for: from `first`, or the journal."""

    def can_run_ahead(self, pending: int) -> bool:
        """Whether the next proposal would be the same once the pending results are in.

        Only then do several candidates go to a worker together.
        """
        return False
