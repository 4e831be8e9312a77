"""Racing by agreement: giving up a network whose outputs are further from the original's than an
incumbent's are. That shows within a few dozen examples, where accuracy takes thousands."""

import base64
import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from raynas.goal import Row
from raynas.problem import Problem
from raynas.spaces.candidate import Candidate
from raynas.trial_result import Event, TrialResult
from trials.scoring.affinity import CacheAffinity

DIVERGENCE = "divergence"  # The metric: the mean over the race's examples.
EACH = "divergences"  # The key in a result, and so in the journal, of each example's.
MOST_EXAMPLES, FIRST_LOOK = 256, 32
SURE = 1.5  # The gap that loses a race, in standard errors.


def encoded(divergences: Tensor) -> str:
    return base64.b64encode(divergences.numpy().astype("<f4").tobytes()).decode()


def decoded(text: str) -> Tensor:
    return torch.tensor(np.frombuffer(base64.b64decode(text), "<f4"))


def is_lost(own: Tensor, incumbent: Tensor) -> bool:
    """A paired test. After the last example, the higher mean loses."""
    seen, count = len(own), len(incumbent)
    if seen < min(FIRST_LOOK, count):
        return False
    gaps = (own - incumbent[:seen]).double()
    error = float(gaps.std(correction=0)) * math.sqrt(max(1 - seen / count, 0) / seen)
    return float(gaps.mean()) > SURE * error


class AgreementDispatcher(CacheAffinity):
    """A candidate's incumbent is the network of least divergence among those that cost no more."""

    most_waiting, allows_batches = 1, False

    def __init__(self, problem: Problem) -> None:
        super().__init__()
        self._problem = problem
        self._scored: list[Row] = []  # Each has its `EACH`.

    def hint(self, candidate: Candidate) -> str | None:
        incumbent = self._incumbent(candidate)
        return incumbent and incumbent[EACH]  # type: ignore[return-value]

    def to_record(self, result: TrialResult) -> Event:
        return {EACH: result.extra[EACH]} if EACH in result.extra else {}

    def observe(self, result: TrialResult) -> None:
        if EACH in result.extra and result.status(self._problem.goal) == "ok":
            self._scored.append(result.metrics | {EACH: result.extra[EACH]})

    def must_repeat(self, candidate: Candidate, result: TrialResult) -> bool:
        """Whether a pruned candidate has no better incumbent under the current goal."""
        if not result.pruned or self._problem.violation(candidate):
            return False
        incumbent = self._incumbent(candidate)
        return incumbent is None or result.metrics.get(DIVERGENCE, 0) < incumbent[DIVERGENCE]

    def _incumbent(self, candidate: Candidate) -> Row | None:
        space, goal = self._problem.space, self._problem.goal
        if all(candidate.config[k] == x for k, x in space.largest.items() if x == 1):
            return None  # The baselines are always scored.
        costs = self._problem.costs(candidate)

        def costs_no_more(row: Mapping[str, float]) -> bool:
            lower = all(row[name] <= costs[name] for name in goal.minimize if name in costs)
            return lower and all(
                row[name] >= costs[name] for name in goal.maximize if name in costs
            )

        return min(filter(costs_no_more, self._scored), key=lambda x: x[DIVERGENCE], default=None)
