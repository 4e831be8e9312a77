"""`Bayes`, the default strategy."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from raynas import pareto
from raynas.errors import require_number
from raynas.problem import Problem
from raynas.spaces.candidate import Candidate
from raynas.strategies.bayes.ehvi import EHVIBoxes
from raynas.strategies.bayes.encoding import Encoding
from raynas.strategies.bayes.gaussian_process import GaussianProcess, KnownValue, Prediction
from raynas.strategies.bayes.pool import SIZE, Acquisition, Pool
from raynas.strategies.bayes.stopped import StoppedTrials
from raynas.strategies.strategy import Strategy, require_objectives
from raynas.trial_result import TrialResult

MOST_MODELLED = 300  # Past so many results, the models see the best, the newest and a sample.
# How far the reference point lies past the front, in spans of the front. Proposals cycle through
# the values: a near point fills the front in, and a far one extends its ends.
REACHES: dict[int, list[float]] = {1: [1], 2: [2, 2, 0.3], 3: [1, 0.1, 0.1, 0.1]}
MOST_ON_FRONT = {1: 1, 2: 40, 3: 24}  # A larger front is thinned to compute the EHVI.
FEWEST_TO_GUIDE = 3  # Results.
GUIDED_INITIAL = 5

_Predictions = dict[tuple[str, int], Prediction]  # By a metric and its sign.


@dataclass
class Bayes(Strategy):
    """Bayesian optimisation, with a Gaussian process for each measured objective or limit.

    It proposes the candidate with the greatest expected hypervolume improvement (EHVI) times its
    chance to be within the limits. The first `initial` candidates are random: by default 6 to 12.
    """

    initial: int | None = None

    def __post_init__(self) -> None:
        if self.initial is not None:
            require_number("initial", self.initial, 2, whole=True)

    def start(self) -> None:
        problem = self.problem
        require_objectives("Bayes", problem, 3)
        goal = problem.goal
        problem.skip_twins()
        self._initial = self.initial or _usual_initial(problem)
        self._random = np.random.default_rng(problem.rng.getrandbits(64))
        self._encoding = Encoding(problem.space.choices, problem.space.conditional)
        self._pool = Pool(problem, self._encoding, self._random)
        # Each objective and each limit is a metric with a sign that makes lower better.
        self._objectives = [(name, goal.sign(name)) for name in goal.objectives]
        self._limits = {(name, 1): bound for name, bound in goal.at_most.items()}
        self._limits |= {(name, -1): -bound for name, bound in goal.at_least.items()}
        self._signed = list(dict.fromkeys([*self._objectives, *self._limits]))
        self._models: dict[tuple[str, int], GaussianProcess] = {}
        self._points: list[list[float]] = []
        self._traits: list[list[float]] = []
        self._values: list[list[float]] = []  # NaN where a trial failed.
        self._violations: list[float] = []
        self._stopped = StoppedTrials(self._signed, problem.known)
        self._successes = self._tuned_at = 0
        self._pending: dict[str, Candidate] = {}
        self._stale: list[list[tuple[Candidate, TrialResult]]] = []  # By source, the best first.
        self._guides: dict[str, list[GaussianProcess]] = {}  # By metric.
        self._threads = ThreadpoolController()

    def tell(self, candidate: Candidate, outcome: TrialResult) -> None:
        self._pending.pop(candidate.key, None)
        failed = outcome.losses is None
        self._successes += not failed
        if outcome.curve and not failed:
            self._stopped.add(len(self._points), outcome)
        self._points.append(self.problem.point(candidate))
        self._traits.append(self._pool.traits(candidate))
        self._values.append(
            [np.nan if failed else sign * outcome.metrics[name] for name, sign in self._signed]
        )
        self._violations.append(np.inf if failed else outcome.violation)

    def guide(self, stale: Sequence[tuple[Candidate, TrialResult]]) -> None:
        """Each source gets models of its own, as its scores may be on any scale, or mislead."""
        for source in dict.fromkeys(outcome.prior for _, outcome in stale):
            pairs = [(c, r) for c, r in stale if r.prior == source and not r.pruned]
            if len(pairs) >= FEWEST_TO_GUIDE:
                losses = np.array([outcome.losses for _, outcome in pairs], dtype=float)
                order, _ = _ranked(losses, np.array([outcome.violation for _, outcome in pairs]))
                self._stale.append([pairs[place] for place in order])
        if self._stale and self.initial is None:
            self._initial = GUIDED_INITIAL

    def expect(self, candidates: Sequence[Candidate]) -> None:
        """Say which candidates are pending, where this strategy has not proposed them all."""
        self._pending = {candidate.key: candidate for candidate in candidates}

    def can_run_ahead(self, pending: int) -> bool:
        return len(self._points) + pending < self._initial

    def ask(self) -> Candidate | None:
        candidate = None
        if (
            len(self._points) >= self._initial
            and self._successes > 1
            and len(self._encoding.owners)
        ):
            # The matrices are small, and the other cores belong to the workers.
            with self._threads.limit(limits=1, user_api="blas"):
                candidate = self._most_promising()
        candidate = candidate or self._without_model()
        if candidate:
            self._pending[candidate.key] = candidate
        return candidate

    def _without_model(self) -> Candidate | None:
        candidate = self.problem.draw()
        if candidate and not self._pool.has_path(candidate):
            candidate = self.problem.draw() or candidate
        return candidate and self.problem.leanest(candidate)

    def _best(
        self, acquire: Acquisition, points: np.ndarray, traits: np.ndarray
    ) -> Candidate | None:
        candidate = self._pool.best(acquire, points, traits)
        return candidate and self.problem.leanest(candidate)

    def _guidance(self, metric: str, features: np.ndarray) -> np.ndarray:
        """A column for each guide, with what it predicts."""
        if metric not in self._guides:
            self._guides[metric] = list(filter(None, self._guides_of(metric)))
        columns = [model.predict(features).mean for model in self._guides[metric]]
        return np.array(columns).reshape(len(columns), len(features)).T

    def _guides_of(self, metric: str) -> Iterator[GaussianProcess | None]:
        for pairs in self._stale:
            scores = [(c, r.metrics[metric]) for c, r in sampled(pairs, MOST_MODELLED)]
            yield self._fitted_guide(scores, self.problem.goal.sign(metric))

    def _fitted_guide(
        self, scores: Sequence[tuple[Candidate, float]], sign: int
    ) -> GaussianProcess | None:
        """A model of other scores than this search's. They come best first."""
        if len(scores) < FEWEST_TO_GUIDE:
            return None
        candidates, values = zip(*scores, strict=True)
        self._pool.admit(candidates[: SIZE // 2])
        features = self._pool.features(*self._pool.arrays(candidates))
        losses = np.array(values, dtype=float).clip(-1e100, 1e100) * sign
        model = GaussianProcess(self._pool.owners)
        for _ in range(2):
            model.tune(features, losses)
        model.fit(features, losses, features[:0])
        return model

    def _doubts(self, guides: int) -> list[float]:
        """The evidence that each guide needs, to be given a weight."""
        return [0.0] * guides

    def _most_promising(self) -> Candidate | None:
        values, bounds = self._stopped.completed(np.array(self._values, float))
        violations = np.array(self._violations, float)
        violations[self._stopped.rows] += 1e-12  # A stopped trial is never on the front.
        losses = values[:, : len(self._objectives)]
        order, on_front = _ranked(losses, violations)
        kept = self._modelled(order)
        points = np.array([self._points[row] for row in kept])
        traits = np.array([self._traits[row] for row in kept])
        pending = self._pool.arrays(list(self._pending.values())[-MOST_MODELLED:])
        self._pool.replenish()
        features = self._pool.features(points, traits)
        self._fit(features, values[kept], bounds[kept], self._pool.features(*pending))

        front = losses[order[:on_front]]
        if self._pending:
            predicted = self._predict(*pending)
            expected = np.column_stack([predicted[key].median for key in self._objectives])
            front = np.vstack([front, expected[self._chance_within_limits(predicted) > 0.5]])
        reference = self._reference(front, losses[np.isfinite(violations)])
        region = EHVIBoxes(_thinned(front), reference)

        def acquisition(points: np.ndarray, traits: np.ndarray) -> np.ndarray:
            predicted = self._predict(points, traits)
            chance = self._chance_within_limits(predicted)
            if not len(front):  # Then anything within the limits is a gain.
                return chance
            return chance * region.expected_gain([predicted[key] for key in self._objectives])

        leaders = min(max(2 * on_front, 8), len(kept) // 2)
        return self._best(acquisition, points[:leaders], traits[:leaders])

    def _modelled(self, order: np.ndarray) -> np.ndarray:
        """The results that the models see, the best first."""
        if len(order) <= MOST_MODELLED:
            return order
        best, newest = order[: MOST_MODELLED // 2], np.arange(len(order))[-MOST_MODELLED // 4 :]
        spread = np.linspace(0, len(order) - 1, MOST_MODELLED // 4, dtype=int)
        return order[np.isin(order, np.concatenate([best, newest, spread]))]

    def _fit(
        self, features: np.ndarray, values: np.ndarray, bounds: np.ndarray, pending: np.ndarray
    ) -> None:
        told = len(self._points)
        if is_due := told >= min(1.2 * self._tuned_at, self._tuned_at + MOST_MODELLED / 2):
            self._tuned_at = told
        for key, column, ends in zip(self._signed, values.T, bounds.swapaxes(0, 1), strict=True):
            if key[0] not in self.problem.known:
                # A failure counts as the worst result, which steers the search away from it.
                column = np.nan_to_num(column, nan=np.nanmax(column))
                given = np.nan_to_num(ends) if self._stopped.rows else None
                guides = self._guidance(key[0], features)
                if key not in self._models:
                    self._models[key] = GaussianProcess(
                        self._pool.owners, self._doubts(guides.shape[1])
                    )
                if is_due:
                    self._models[key].tune(features, column, guides, given)
                self._models[key].fit(features, column, pending, guides, given)

    def _predict(self, points: np.ndarray, traits: np.ndarray) -> _Predictions:
        features, known = self._pool.features(points, traits), self.problem.known
        return {
            (name, sign): KnownValue(sign * traits[:, known.index(name)])
            if name in known
            else self._models[name, sign].predict(features, self._guidance(name, features))
            for name, sign in self._signed
        }

    def _chance_within_limits(self, predicted: _Predictions) -> np.ndarray:
        chance = np.ones_like(predicted[self._objectives[0]].median)
        for key, bound in self._limits.items():
            chance = chance * predicted[key].chance_below(np.array([bound]))[:, 0]
        return chance

    def _reference(self, front: np.ndarray, losses: np.ndarray) -> np.ndarray:
        turns = REACHES[losses.shape[1]]
        reach = turns[(len(self._points) + len(self._pending)) % len(turns)]
        ends = front if len(front) else losses
        span = np.where(np.ptp(ends, axis=0) > 0, np.ptp(ends, axis=0), np.ptp(losses, axis=0))
        return ends.max(0) + reach * np.where(span > 0, span, np.maximum(abs(ends.max(0)), 1))


def _usual_initial(problem: Problem) -> int:
    """Options without an order say nothing of each other, so a few draws would miss some."""
    choices = [choice for choice in problem.space.choices if choice.size != 1]
    if problem.twins:
        return 6
    return min(max(len(choices), 6), 12) if all(choice.ordered for choice in choices) else 12


def _ranked(losses: np.ndarray, violations: np.ndarray) -> tuple[np.ndarray, int]:
    """The results from best to worst, and how many are on the front."""
    # Outside the limits, only the distance from them counts.
    ranks = pareto.ranks(np.where((violations == 0)[:, None], losses, 0), violations)
    return ranks.argsort(kind="stable"), int(((violations == 0) & (ranks == 0)).sum())


def sampled(ranked: list[Any], most: int) -> list[Any]:
    """The best, and an even sample of the others."""
    half = most // 2
    return ranked if len(ranked) <= most else ranked[:half] + ranked[half :: len(ranked) // half]


def _thinned(front: np.ndarray) -> np.ndarray:
    most = MOST_ON_FRONT[front.shape[1]]
    front = front[front[:, 0].argsort()]
    return front[np.linspace(0, len(front) - 1, most, dtype=int)] if len(front) > most else front
