"""What `Subnet` does on the driver: routing candidates to warm caches, and setting up races."""

import base64
import operator
from collections.abc import Mapping

from raynas.errors import InputError, listing
from raynas.goal import Goal, Row
from raynas.problem import Problem
from raynas.spaces.candidate import Candidate
from raynas.trial_result import Event, TrialResult
from trials.scoring.affinity import MOST_WAITING, CacheAffinity
from trials.scoring.race import CORRECT

RACED = "accuracy"


class SubnetDispatcher(CacheAffinity):
    """With `caches`, a worker gets the candidate that shares most stages with its last ones.

    With `races`, each candidate is sent with the examples that its incumbent got right: that is
    the most accurate member of the front that costs no more.
    """

    def __init__(self, problem: Problem, caches: bool, races: bool) -> None:
        super().__init__()
        if races:
            _check_goal(problem.goal, problem.known)
        self._problem, self._races, self.allows_batches = problem, races, not races
        # Of the networks scored on all examples. Each row has its `CORRECT`, as in the journal.
        self._front: list[Row] = []
        self.most_waiting = MOST_WAITING if caches else 1

    def hint(self, candidate: Candidate) -> bytes | None:
        incumbent = self._incumbent(self._problem.costs(candidate)) if self._races else None
        return base64.b64decode(incumbent[CORRECT]) if incumbent else None

    def to_record(self, result: TrialResult) -> Event:
        """Only a new member of the front needs its per-example correctness recorded."""
        if CORRECT in result.extra and self._would_join(result.row(self._problem.goal)):
            return {CORRECT: base64.b64encode(result.extra[CORRECT]).decode()}
        return {}

    def observe(self, result: TrialResult) -> None:
        if not (self._races and CORRECT in result.extra):
            return
        row = {**result.row(self._problem.goal), CORRECT: result.extra[CORRECT]}
        if self._would_join(row):
            kept = set(map(id, self._problem.goal.front([row, *self._front])))
            self._front = [member for member in (*self._front, row) if id(member) in kept]

    def must_repeat(self, candidate: Candidate, result: TrialResult) -> bool:
        """Whether a pruned candidate could be on the front under the current goal."""
        if not result.pruned or self._problem.violation(candidate):
            return False
        return self._would_join(result.metrics | {"status": "ok"})

    def _would_join(self, row: Row) -> bool:
        """Whether the row is more accurate than every member of the front that costs no more."""
        if row["status"] != "ok":
            return False
        incumbent = self._incumbent(row)
        return incumbent is None or incumbent[RACED] < row[RACED]

    def _incumbent(self, costs: Mapping[str, float]) -> Row | None:
        losses = self._problem.goal.losses
        most = losses({**costs, RACED: 0.0})
        cheaper = [row for row in self._front if all(map(operator.le, losses(row), most))]
        return max(cheaper, key=lambda row: row[RACED], default=None)


def _check_goal(goal: Goal, known: list[str]) -> None:
    """Pruning by accuracy is safe only if every other objective is known without a trial."""
    measured = [name for name in goal.objectives if name not in known]
    if measured != [RACED] or RACED not in goal.maximize:
        raise InputError(
            f"race=True needs maximize={RACED!r}, with costs such as macs as any other objectives. "
            f"This search measures {listing(measured) or 'no objective'}",
            argument="trial",
        )
