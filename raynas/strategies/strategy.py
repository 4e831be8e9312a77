"""The ask-and-tell interface of every strategy."""

from abc import ABC, abstractmethod
from typing import Any

from raynas.errors import InputError, listing
from raynas.plain import plain
from raynas.problem import Problem
from raynas.spaces.candidate import Arch, Candidate
from raynas.trial_result import TrialResult

PATIENCE = 100  # After so many proposals in a row that are not admitted, chance makes one.


class Strategy(ABC):
    """Proposes candidates. Each run works on its own copy, so state may live on `self`."""

    problem: Problem

    def start(self) -> None:  # noqa: B027
        """Called once `problem` is set. Raise `InputError` here for a problem out of reach."""

    @abstractmethod
    def ask(self) -> Candidate | Arch | None:
        """The next candidate, at once, even while results are pending. None: there is no more."""

    def tell(self, candidate: Candidate, outcome: TrialResult) -> None:  # noqa: B027
        """A result, in any order. It may be one not asked for: from `first`, or the journal."""

    def can_run_ahead(self, pending: int) -> bool:
        """Whether the next proposal would be the same once the pending results are in.

        Only then do several candidates go to a worker together.
        """
        return False

    def dry_run(self) -> float:
        """For `raynas check`: the seconds that it will train before its first proposal."""
        return 0.0


def checked_strategy(value: Any) -> Strategy | None:
    if value is None or isinstance(value, Strategy):
        return value
    example = value.__name__ if isinstance(value, type) else "Bayes"
    raise InputError(
        f"strategy: {plain(value)} is not a strategy; make one, as in {example}(). "
        "`raynas list` shows them",
        argument="strategy",
    )


def propose(strategy: Strategy) -> Candidate | None:
    """The strategy's next candidate that is admitted, which is then taken."""
    problem = strategy.problem
    for _ in range(PATIENCE):
        asked = strategy.ask()
        if asked is not None and not isinstance(asked, Candidate):
            asked = problem.space.candidate(asked, problem.rng)
        if asked is None or problem.admits(asked):
            break
    else:
        asked = problem.draw()
    if asked is not None:
        problem.costs(asked)  # If a cost fails, it does so before a trial is spent.
        problem.take(asked)
    return asked


def require_objectives(name: str, problem: Problem, most: int) -> None:
    objectives = problem.goal.objectives
    if len(objectives) > most:
        able = "Bayes() or NSGA2()" if len(objectives) <= 3 else "NSGA2()"
        raise InputError(
            f"{name} takes {'one objective' if most == 1 else f'up to {most} objectives'}, and "
            f"this search has {listing(objectives)}. Use {able}, or make one a limit with at_most",
            argument="strategy",
        )
