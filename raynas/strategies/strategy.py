"""The ask-and-tell interface of every strategy."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from raynas.errors import InputError, listing
from raynas.plain import plain
from raynas.problem import Problem
from raynas.spaces.candidate import Arch, Candidate
from raynas.trial_result import TrialResult

PATIENCE = 100  # After so many repeated or ruled-out proposals in a row, a random one is used.


class Strategy(ABC):
    """A search algorithm: `ask` proposes a candidate, and `tell` receives its result.

    `problem` has the space, the goal and a seeded random generator. Each run works on its own copy
    of the strategy, so state may live on `self`.
    """

    problem: Problem

    def start(self) -> None:  # noqa: B027
        """Called once `problem` is set. Raise `InputError` here if it cannot be searched."""

    @abstractmethod
    def ask(self) -> Candidate | Arch | None:
        """The next candidate, or None if there is none. It must not wait for pending results."""

    def tell(self, candidate: Candidate, outcome: TrialResult) -> None:  # noqa: B027
        """Receive a result, in any order. It may be one not asked for: from `first` or the journal.

        `outcome` is a `TrialResult`. If it is `pruned`, the trial was stopped early, after `step`
        steps, and its `losses` are not those of a whole trial.
        """

    def guide(self, stale: Sequence[tuple[Candidate, TrialResult]]) -> None:
        """Receive the results of a `prior`, or from before an edit. By default they are told."""
        for candidate, outcome in stale:
            if self.problem.is_open(candidate):
                self.tell(candidate, outcome)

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
    """Ask until a candidate is new and within the known limits, and mark it as taken."""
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
