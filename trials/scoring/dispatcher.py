"""What `Subnet` does on the driver: routing candidates to warm caches, and setting up races."""

import base64

from raynas.problem import Problem
from raynas.spaces.candidate import Candidate
from raynas.trial_result import Event, TrialResult
from trials.scoring.affinity import MOST_WAITING, CacheAffinity
from trials.scoring.incumbents import Incumbents, check_goal
from trials.scoring.race import CORRECT


class SubnetDispatcher(CacheAffinity):
    """With `caches`, a worker gets the candidate that shares most stages with its last ones.

    With `races`, each candidate is sent with the examples that its incumbent got right: that is
    the most accurate member of the front that costs no more.
    """

    def __init__(self, problem: Problem, caches: bool, races: bool) -> None:
        super().__init__()
        if races:
            check_goal(problem.goal, problem.known)
        self._problem, self._races, self.allows_batches = problem, races, not races
        self._incumbents = Incumbents(problem.goal)
        self.most_waiting = MOST_WAITING if caches else 1

    def hint(self, candidate: Candidate) -> bytes | None:
        incumbent = self._incumbents.best(self._problem.costs(candidate)) if self._races else None
        return base64.b64decode(incumbent.correct) if incumbent else None

    def to_record(self, result: TrialResult) -> Event:
        """Only a new member of the front needs its per-example correctness recorded."""
        if CORRECT in result.extra and self._incumbents.would_join(result.row(self._problem.goal)):
            return {CORRECT: base64.b64encode(result.extra[CORRECT]).decode()}
        return {}

    def observe(self, result: TrialResult) -> None:
        if self._races and CORRECT in result.extra:
            self._incumbents.add(result.row(self._problem.goal), result.extra[CORRECT])

    def must_repeat(self, candidate: Candidate, result: TrialResult) -> bool:
        """Whether a pruned candidate could be on the front under the current goal."""
        if not result.pruned or self._problem.violation(candidate):
            return False
        return self._incumbents.would_join(result.metrics | {"status": "ok"})
