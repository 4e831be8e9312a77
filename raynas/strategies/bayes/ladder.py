"""`LadderBayes`: choosing finalists one by one, with the scores of cheaper trials as a guide."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from raynas import pareto
from raynas.goal import Goal
from raynas.spaces.candidate import Candidate
from raynas.strategies.bayes.gaussian_process import GaussianProcess
from raynas.strategies.bayes.pool import SIZE, Acquisition
from raynas.strategies.bayes.strategy import MOST_MODELLED, Bayes, sampled
from raynas.trial_result import TrialResult

FEW = 12  # Finalists.
FOLLOWED, TESTED, RANDOM = 5, 1, 5  # The leaders that come first among few, and among more.
EVIDENCE = 4.0  # The logarithm of a Bayes factor.


@dataclass(frozen=True)
class Level:
    """The results of the search, or of an earlier trial of its `finish`."""

    goal: Goal
    results: Sequence[TrialResult]

    def __deepcopy__(self, memo: object) -> "Level":
        return self

    @cached_property
    def ranked(self) -> list[TrialResult]:
        """Those that have all their scores, the best first."""
        scored = [r for r in self.results if r.status(self.goal) in ("ok", "infeasible")]
        losses = np.array([self.goal.losses(result.metrics) for result in scored], dtype=float)
        violations = np.array([self.goal.violation(result.metrics) for result in scored])
        ranks = pareto.ranks(losses, violations) if scored else violations
        return [scored[place] for place in ranks.argsort(kind="stable")]


@dataclass
class LadderBayes(Bayes):
    """Each metric's model has as its mean a weighted sum of what the earlier levels predict.

    A level may rank most candidates well and the best ones wrongly. So it gets a weight only on
    strong evidence, and most of the first finalists are random, to test it. With few finalists
    there is no room for that: the first are all `leaders`, and the last level needs no evidence.
    """

    levels: Sequence[Level] = ()  # From cheap to dear. The first is the search.
    leaders: Sequence[dict[str, object]] = ()  # The choices of the last level's best.
    finalists: int = 0

    def start(self) -> None:
        super().start()
        self._has_room = self.finalists > FEW
        self._initial = TESTED + RANDOM if self._has_room else FOLLOWED
        goal, searched = self.problem.goal, self.levels[0].goal
        # What only the search can measure is known only of its own candidates.
        self._is_confined = bool({*searched.limited} - {*goal.metrics})

    def tell(self, candidate: Candidate, outcome: TrialResult) -> None:
        super().tell(candidate, outcome)
        self._is_confined |= not {*self.problem.goal.metrics}.isdisjoint(outcome.carried or ())

    def _candidates(self, choices: Sequence[dict[str, object]]) -> list[Candidate]:
        found = map(self.problem.space.recorded, choices)
        return [x for x in found if x is not None and self.problem.can_score(x)]

    @cached_property
    def _searched(self) -> list[Candidate]:
        """The candidates that the search has found within the limits, the best first."""
        search = self.levels[0]
        found = [result.choices for result in search.ranked if result.status(search.goal) == "ok"]
        return self._candidates(sampled(found, 4 * SIZE))

    def _without_model(self) -> Candidate | None:
        admits = self.problem.admits
        if self._has_room and len(self._points) + len(self._pending) >= TESTED:
            found = self._random_scored()
        else:
            found = next(filter(admits, self._candidates(self.leaders)), None)
        found = found or next(filter(admits, self._searched), None)
        return found if found or self._is_confined else super()._without_model()

    def _random_scored(self) -> Candidate | None:
        """A random candidate that has a cheap score to compare with.

        Where a level has scored few of all, only its earliest results are random.
        """
        level, drawn = self.levels[-1], self.problem.draw()
        scored = [result.choices for result in level.results if result.status(level.goal) == "ok"]
        if drawn and drawn.values in scored:
            return drawn
        return next(filter(self.problem.admits, self._candidates(scored[:SIZE])), None)

    def _best(
        self, acquire: Acquisition, points: np.ndarray, traits: np.ndarray
    ) -> Candidate | None:
        if not self._is_confined:
            return super()._best(acquire, points, traits)
        left = list(filter(self.problem.admits, self._searched))
        return left[acquire(*self._pool.arrays(left)).argmax()] if left else None

    def _doubts(self, guides: int) -> list[float]:
        return [*[EVIDENCE] * (guides - 1), EVIDENCE if self._has_room else 0][:guides]

    def _guides_of(self, metric: str) -> Iterator[GaussianProcess | None]:
        return (self._guide(level, metric) for level in self.levels)

    def _guide(self, level: Level, metric: str) -> GaussianProcess | None:
        """A model of that metric at an earlier level or, for a score that it lacks, of its own."""
        goal, own = level.goal, self.problem.goal
        if metric not in goal.metrics:
            others = [name for name in goal.objectives if name not in own.metrics]
            if not (others and metric in own.objectives):
                return None
            metric = others[0]
        results = sampled(level.ranked, MOST_MODELLED)
        pairs = [(c, r.metrics[metric]) for r in results for c in self._candidates([r.choices])]
        return self._fitted_guide(pairs, goal.sign(metric))
