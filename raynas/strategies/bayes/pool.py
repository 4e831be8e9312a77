"""Maximises the acquisition function by evolution, without enumerating the space."""

from collections.abc import Callable, Sequence

import numpy as np

from raynas.problem import Problem
from raynas.spaces.candidate import Candidate
from raynas.spaces.structure import FEATURES
from raynas.strategies.bayes.encoding import Encoding

SIZE = 250
VARIATIONS = 450  # Points that are scored for each proposal.
PROMOTED = 14  # The best of those, which are made into candidates.
IMMIGRANTS = 4  # Random candidates that join for each proposal.
BREEDERS = 30
MOST_REMEMBERED = 20_000
NO_PATH = (0.0,) * len(FEATURES)
# Of a standardised trait, beside the 1 that parts two options.
COST_WEIGHT, STRUCTURE_WEIGHT = 0.7, 1.0

Acquisition = Callable[[np.ndarray, np.ndarray], np.ndarray]  # Of points and their traits.


class Pool:
    """The candidates with the best acquisition values, kept from one proposal to the next.

    A candidate's *traits* are its known costs, followed by the features of its network's structure.
    They are slow to make, so mutated points are first scored with estimated ones. Only the best
    become candidates and join the pool.
    """

    def __init__(self, problem: Problem, encoding: Encoding, random: np.random.Generator) -> None:
        self._problem, self._encoding, self._random = problem, encoding, random
        self._members: list[Candidate] = []
        self._salt = random.random(len(problem.space.choices))
        self._closed: dict[float, None] = {}  # Hashes of points that gave nothing new.
        self._slopes: np.ndarray | None = None
        self._count = len(problem.known) + (len(FEATURES) if problem.twins else 0)
        self._points, self._traits = self.arrays([])
        traits = encoding.owners.max(initial=0) + 1 + np.arange(self._count)
        self.owners = np.concatenate([encoding.owners, traits])

    def traits(self, candidate: Candidate) -> list[float]:
        costs, twins = self._problem.costs(candidate), self._problem.twins
        found = [costs[name] for name in self._problem.known]
        return [*found, *(twins.structure(candidate).features or NO_PATH)] if twins else found

    def has_path(self, candidate: Candidate) -> bool:
        """False for a network whose input does not reach its output."""
        twins = self._problem.twins
        return twins is None or twins.structure(candidate).function != 0

    def arrays(self, candidates: Sequence[Candidate]) -> tuple[np.ndarray, np.ndarray]:
        count, problem = len(candidates), self._problem
        points = np.array([problem.point(c) for c in candidates])
        traits = np.array([self.traits(c) for c in candidates], dtype=float)
        return points.reshape(count, len(problem.space.choices)), traits.reshape(count, self._count)

    def features(self, points: np.ndarray, traits: np.ndarray) -> np.ndarray:
        sizes = np.arcsinh(traits / self._units) * self._weights
        return np.hstack([self._encoding.features(points), sizes], dtype=np.float32)

    def replenish(self) -> None:
        problem, is_first = self._problem, self._slopes is None
        blank = [np.nan] * len(problem.space.choices)
        drawn = [problem.at(blank) for _ in range(SIZE if is_first else IMMIGRANTS)]
        if is_first:
            points, traits = self.arrays(drawn)
            x = self._encoding.features(points).astype(float)
            x -= x.mean(0)
            # Ridge regression, in its dual form: the features may be a hundred thousand.
            gram = x @ x.T + 1e-2 * np.eye(len(x))
            self._slopes = x.T @ np.linalg.solve(gram, traits - traits.mean(0))
            # Above its unit, a trait counts by its logarithm.
            is_cost = np.arange(self._count) < len(problem.known)
            self._units = np.where(is_cost, np.median(abs(traits), 0) / 10, abs(traits).mean(0) / 2)
            self._units[self._units == 0] = 1
            deviation = np.arcsinh(traits / self._units).std(0)
            weights = np.where(is_cost, COST_WEIGHT, STRUCTURE_WEIGHT)
            self._weights = weights / np.where(deviation > 1e-9, deviation, np.inf)
        self.admit(drawn)

    def admit(self, candidates: Sequence[Candidate]) -> None:
        keys = {member.key for member in self._members}
        new = {c.key: c for c in candidates if c.key not in keys and self._problem.admits(c)}
        new = {key: c for key, c in new.items() if self.has_path(c)}
        points, traits = self.arrays(list(new.values()))
        self._members += new.values()
        self._points = np.vstack([self._points, points])
        self._traits = np.vstack([self._traits, traits])

    def _hashes(self, points: np.ndarray) -> np.ndarray:
        return (np.nan_to_num(points, nan=-1) @ self._salt).round(11)

    def best(
        self, acquire: Acquisition, points: np.ndarray, traits: np.ndarray
    ) -> Candidate | None:
        """Mutate the given results and the best members, then remove and return the best member."""
        scores = acquire(self._points, self._traits)
        breeders = np.argsort(-scores)[: min(BREEDERS, len(points))]
        points = np.vstack([points, self._points[breeders]])
        traits = np.vstack([traits, self._traits[breeders]])
        parents, mates = self._random.integers(len(points), size=(2, VARIATIONS))
        children = self._encoding.vary(points[parents], points[mates], self._random)
        tags, firsts = np.unique(self._hashes(children), return_index=True)
        known = {*self._hashes(self._points).tolist(), *self._hashes(points).tolist()}
        fresh = firsts[[tag not in known and tag not in self._closed for tag in tags.tolist()]]
        children, parents = children[fresh], parents[fresh]

        offsets = traits - self._encoding.features(points) @ self._slopes
        estimates = offsets[parents] + self._encoding.features(children) @ self._slopes
        floors = np.where(traits.min(0) > 0, traits[parents] / 10, -np.inf)
        estimates = np.maximum(estimates, floors)
        promoted = children[np.argsort(-acquire(children, estimates))[:PROMOTED]]
        candidates = [self._problem.at(point) for point in promoted.tolist()]
        for tag, candidate in zip(self._hashes(promoted).tolist(), candidates, strict=True):
            if not self._problem.admits(candidate):
                self._close(tag)
        self.admit(candidates)
        scores = np.append(
            scores, acquire(self._points[len(scores) :], self._traits[len(scores) :])
        )

        order, found = np.argsort(-scores, kind="stable").tolist(), None
        while order and found is None:
            place = order.pop(0)
            self._close(self._hashes(self._points[place]).item())
            found = self._members[place] if self._problem.admits(self._members[place]) else None
        order = order[:SIZE]
        self._members = [self._members[place] for place in order]
        self._points, self._traits = self._points[order], self._traits[order]
        return found

    def _close(self, tag: float) -> None:
        self._closed[tag] = None
        if len(self._closed) > MOST_REMEMBERED:
            del self._closed[next(iter(self._closed))]
