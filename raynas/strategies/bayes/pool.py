"""Maximises the acquisition function by evolution, without enumerating the space."""

from collections.abc import Callable, Sequence

import numpy as np

from raynas.problem import Problem
from raynas.spaces.candidate import Candidate
from raynas.strategies.bayes.encoding import Encoding

SIZE = 250
VARIATIONS = 450  # Points that are scored for each proposal.
PROMOTED = 14  # The best of those, which are made into candidates.
IMMIGRANTS = 4  # Random candidates that join for each proposal.
BREEDERS = 30
MOST_REMEMBERED = 20_000

Acquisition = Callable[[np.ndarray, np.ndarray], np.ndarray]  # Of points and their known costs.


class Pool:
    """The candidates with the best acquisition values, kept from one proposal to the next.

    Making a candidate and its costs is slow, so mutated points are first scored with estimated
    costs. Only the best become candidates and join the pool.
    """

    def __init__(self, problem: Problem, encoding: Encoding, random: np.random.Generator) -> None:
        self._problem, self._encoding, self._random = problem, encoding, random
        self._members: list[Candidate] = []
        self._points, self._costs = self.arrays([])
        self._salt = random.random(len(problem.space.choices))
        self._closed: dict[float, None] = {}  # Hashes of points that gave nothing new.
        self._slopes: np.ndarray | None = None
        costs = encoding.owners.max(initial=0) + 1 + np.arange(len(problem.known))
        self.owners = np.concatenate([encoding.owners, costs])

    def costs(self, candidate: Candidate) -> list[float]:
        costs = self._problem.costs(candidate)
        return [costs[name] for name in self._problem.known]

    def arrays(self, candidates: Sequence[Candidate]) -> tuple[np.ndarray, np.ndarray]:
        count, problem = len(candidates), self._problem
        points = np.array([problem.point(c) for c in candidates])
        costs = np.array([self.costs(c) for c in candidates], dtype=float)
        return points.reshape(count, len(problem.space.choices)), costs.reshape(
            count, len(problem.known)
        )

    def features(self, points: np.ndarray, costs: np.ndarray) -> np.ndarray:
        """Known costs are features too: they say much about a network's score."""
        sizes = np.arcsinh(costs / self._cost_unit) * self._cost_weight
        return np.hstack([self._encoding.features(points), sizes], dtype=np.float32)

    def replenish(self) -> None:
        problem, is_first = self._problem, self._slopes is None
        blank = [np.nan] * len(problem.space.choices)
        drawn = [problem.at(blank) for _ in range(SIZE if is_first else IMMIGRANTS)]
        if is_first:
            points, costs = self.arrays(drawn)
            x = self._encoding.features(points).astype(float)
            x -= x.mean(0)
            # Ridge regression, in its dual form: the features may be a hundred thousand.
            gram = x @ x.T + 1e-2 * np.eye(len(x))
            self._slopes = x.T @ np.linalg.solve(gram, costs - costs.mean(0))
            self._cost_unit = np.median(abs(costs), axis=0) / 10
            self._cost_unit[self._cost_unit == 0] = 1
            deviation = np.arcsinh(costs / self._cost_unit).std(0)
            self._cost_weight = 0.5 / np.where(deviation > 1e-9, deviation, np.inf)
        self._admit(drawn)

    def _admit(self, candidates: list[Candidate]) -> None:
        keys = {member.key for member in self._members}
        new = {c.key: c for c in candidates if c.key not in keys and self._problem.admits(c)}
        points, costs = self.arrays(list(new.values()))
        self._members += new.values()
        self._points = np.vstack([self._points, points])
        self._costs = np.vstack([self._costs, costs])

    def _hashes(self, points: np.ndarray) -> np.ndarray:
        return (np.nan_to_num(points, nan=-1) @ self._salt).round(11)

    def best(self, acquire: Acquisition, points: np.ndarray, costs: np.ndarray) -> Candidate | None:
        """Mutate the given results and the best members, then remove and return the best member."""
        scores = acquire(self._points, self._costs)
        breeders = np.argsort(-scores)[: min(BREEDERS, len(points))]
        points = np.vstack([points, self._points[breeders]])
        costs = np.vstack([costs, self._costs[breeders]])
        parents, mates = self._random.integers(len(points), size=(2, VARIATIONS))
        children = self._encoding.vary(points[parents], points[mates], self._random)
        tags, firsts = np.unique(self._hashes(children), return_index=True)
        known = {*self._hashes(self._points).tolist(), *self._hashes(points).tolist()}
        fresh = firsts[[tag not in known and tag not in self._closed for tag in tags.tolist()]]
        children, parents = children[fresh], parents[fresh]

        offsets = costs - self._encoding.features(points) @ self._slopes
        estimates = offsets[parents] + self._encoding.features(children) @ self._slopes
        floors = np.where(costs.min(0) > 0, costs[parents] / 10, -np.inf)
        estimates = np.maximum(estimates, floors)
        promoted = children[np.argsort(-acquire(children, estimates))[:PROMOTED]]
        candidates = [self._problem.at(point) for point in promoted.tolist()]
        for tag, candidate in zip(self._hashes(promoted).tolist(), candidates, strict=True):
            if not self._problem.admits(candidate):
                self._close(tag)
        self._admit(candidates)
        scores = np.append(scores, acquire(self._points[len(scores) :], self._costs[len(scores) :]))

        order, found = np.argsort(-scores, kind="stable").tolist(), None
        while order and found is None:
            place = order.pop(0)
            self._close(self._hashes(self._points[place]).item())
            found = self._members[place] if self._problem.admits(self._members[place]) else None
        order = order[:SIZE]
        self._members = [self._members[place] for place in order]
        self._points, self._costs = self._points[order], self._costs[order]
        return found

    def _close(self, tag: float) -> None:
        self._closed[tag] = None
        if len(self._closed) > MOST_REMEMBERED:
            del self._closed[next(iter(self._closed))]
