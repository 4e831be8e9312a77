"""`Repeats`: choosing the candidates of a noisy trial that are worth another evaluation."""

import dataclasses
import itertools
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from raynas import pareto
from raynas.goal import Goal, Row
from raynas.problem import Problem
from raynas.spaces.candidate import Candidate
from raynas.storage.repeats import deviations, is_as_good, shifted
from raynas.strategies.bayes.encoding import Encoding
from raynas.strategies.bayes.gaussian_process import GaussianProcess
from raynas.trial_result import TrialResult

# So many candidates are confirmed for each place on the front. The best mean of more would owe
# more to luck, and be no better.
CONTENDERS = 2
MOST_SHARE = 0.3  # Of the budget.
OPTIMISM = 1.0  # In standard errors: a row further behind the confirmed front is left.
MOST_MODELLED = 300
FEWEST_MODELLED = 8


class _Scored(NamedTuple):
    candidate: Candidate
    result: TrialResult


class Repeats:
    """The most promising rows are evaluated again, until they have `most` evaluations or lag.

    A row is *confirmed* once it has them all. Repeats wait for the end of the budget, as an early
    leader is usually beaten later. Promise is judged with a model of all rows: the best single
    score is mostly luck, which would stay in that row's mean.
    """

    def __init__(self, problem: Problem, most: int) -> None:
        self._problem, self._goal, self.most = problem, problem.goal, most
        self.rows: dict[str, int] = {}  # By candidate: the index of its result.
        self._scored: dict[str, _Scored] = {}
        self._taken: defaultdict[str, set[int]] = defaultdict(set)  # Numbers, done or running.
        self._encoding = Encoding(problem.space.choices, problem.space.conditional)
        self._models: dict[str, GaussianProcess] = {}

    def take(self, candidate: Candidate) -> None:
        self._taken[candidate.key].add(candidate.repeat)

    def observe(self, candidate: Candidate, result: TrialResult, index: int) -> None:
        self.rows[candidate.key] = index
        self._taken[candidate.key].update(map(int, result.draws or ["0"]))
        self._scored.pop(candidate.key, None)
        if self._goal.status(result.metrics, result.error) != "failed" and not result.pruned:
            self._scored[candidate.key] = _Scored(candidate, result)
        if len(self._scored) > MOST_MODELLED:  # The best half stay, and all that were repeated.
            scored = list(self._scored.values())
            order = self._order([x.result.metrics for x in scored])
            best = set(order[: MOST_MODELLED // 2])
            kept = (x for at, x in enumerate(scored) if at in best or x.result.draws)
            self._scored = {x.candidate.key: x for x in kept}

    def is_due(self, left: float, budget: float) -> bool:
        """Whether the evaluations that are `left` of the budget are needed for repeats."""
        each = self.most - 1
        if left > max(MOST_SHARE * budget, each):
            return False
        places = len({self._goal.losses(row) for row in self._goal.front(self._within())})
        return left <= CONTENDERS * each * max(places, 1)

    def propose(self, target: Goal | None = None) -> Candidate | None:
        """The next evaluation of the best row that may still reach the front, and the `target`."""
        goal, scored = self._goal, list(self._scored.values())
        noise = deviations([x.result for x in scored], goal)
        front = list(map(goal.losses, goal.front(self._within(self.most))))

        def is_contender(candidate: Candidate, result: TrialResult) -> bool:
            hoped = shifted(result, goal, noise, -OPTIMISM)
            return (
                len(self._taken[candidate.key]) < self.most
                and (target is None or target.met_by(result.metrics))
                and (goal.met_by(hoped) or goal.met_by(result.metrics))
                and not any(is_as_good(other, goal.losses(hoped)) for other in front)
            )

        contenders = {at for at, x in enumerate(scored) if is_contender(*x)}
        # One that has begun goes on, so that some are sure to be confirmed.
        begun = {at for at in contenders if len(self._taken[scored[at].candidate.key]) > 1}
        if not contenders:
            return None
        order = self._order(self._estimates(scored, noise))
        candidate = scored[next(at for at in order if at in (begun or contenders))].candidate
        number = next(n for n in itertools.count() if n not in self._taken[candidate.key])
        self.take(again := dataclasses.replace(candidate, repeat=number))
        return again

    def leader(self) -> Row | None:
        """The best of the rows with the most evaluations."""
        most = max((x.result.evaluations for x in self._scored.values()), default=1)
        return min(self._within(most), key=self._goal.losses, default=None)

    def _within(self, evaluations: int = 1) -> list[Row]:
        """The metrics of the rows within the limits that have at least so many."""
        results = (x.result for x in self._scored.values() if x.result.evaluations >= evaluations)
        return [result.metrics for result in results if self._goal.met_by(result.metrics)]

    def _order(self, rows: list[Row]) -> list[int]:
        losses = np.array([self._goal.losses(row) for row in rows], dtype=float)
        ranks = pareto.ranks(losses, np.array([self._goal.violation(row) for row in rows]))
        return list(np.lexsort((losses[:, 0], ranks)).tolist())

    def _estimates(self, scored: list[_Scored], noise: dict[str, float]) -> list[Row]:
        """Each row's metrics, moved towards the model's by as much as noise explains the gap."""
        rows = [dict(x.result.metrics) for x in scored]
        if len(scored) < FEWEST_MODELLED or not len(self._encoding.owners):
            return rows
        points = np.array([self._problem.point(x.candidate) for x in scored])
        counts = np.array([x.result.evaluations for x in scored])
        for name in set(self._goal.metrics) - set(self._problem.known):
            sign = self._goal.sign(name)
            values = sign * np.array([row[name] for row in rows], dtype=float).clip(-1e100, 1e100)
            estimates = self._smoothed(name, self._encoding.features(points), values)
            if name in noise:
                gaps, luck = values - estimates, noise[name] ** 2 / counts
                good = estimates <= np.median(estimates)
                real = max(np.mean(gaps[good] ** 2 - luck[good]), 0) + 1e-300
                estimates = estimates + gaps * real / (real + luck)
            for row, estimate in zip(rows, estimates.tolist(), strict=True):
                row[name] = sign * estimate
        return rows

    def _smoothed(self, metric: str, features: np.ndarray, values: np.ndarray) -> np.ndarray:
        with threadpool_limits(1, "blas"):
            if metric not in self._models:
                self._models[metric] = GaussianProcess(self._encoding.owners)
            (model := self._models[metric]).tune(features, values)
            model.fit(features, values, features[:0])
            return model.predict(features).median
