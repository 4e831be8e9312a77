"""The search for the most promising candidate, which never goes through the whole space.

Making a real candidate means a walk of the space and its costs, so many cheap variations are
judged first, with estimated costs. The best become real and join a pool that lasts from one
proposal to the next, where they breed in turn.
"""

from collections.abc import Callable, Sequence

import numpy as np

from raynas.problem import Problem
from raynas.spaces.candidate import Candidate
from raynas.strategies.bayes.encoding import Encoding

SIZE = 250
VARIATIONS = 450  # For each proposal, of which
PROMOTED = 14  # so many become real,
IMMIGRANTS = 4  # beside so many random candidates.
BREEDERS = 30
MOST_REMEMBERED = 20_000

Promise = Callable[[np.ndarray, np.ndarray], np.ndarray]  # Of points with their known costs.


class Pool:
    def __init__(self, problem: Problem, encoding: Encoding, random: np.random.Generator) -> None:
        self._problem, self._encoding, self._random = problem, encoding, random
        self._members: list[Candidate] = []
        self._points, self._costs = self.arrays([])
        self._salt = random.random(len(problem.space.choices))
        self._closed: dict[float, None] = {}  # Tags of points that gave nothing new.
        self._slopes: np.ndarray | None = None
        costs = encoding.owners.max(initial=0) + 1 + np.arange(len(problem.known))
        self.owners = np.concatenate([encoding.owners, costs])

    def costs(self, candidate: Candidate) -> list[float]:
        costs = self._problem.costs(candidate)
        return [costs[name] for name in self._problem.known]

    def arrays(self, candidates: Sequence[Candidate]) -> tuple[np.ndarray, np.ndarray]:
        count, problem = len(candidates), self._problem
        points = np.reshape(
            [problem.point(c) for c in candidates], (count, len(problem.space.choices))
        )
        costs = np.array([self.costs(c) for c in candidates], dtype=float)
        return points, costs.reshape(count, len(problem.known))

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
            # Ridge regression, solved for each candidate: the features may be a hundred thousand.
            self._slopes = x.T @ np.linalg.solve(
                x @ x.T + 1e-2 * np.eye(len(x)), costs - costs.mean(0)
            )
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
        self._points, self._costs = (
            np.vstack([self._points, points]),
            np.vstack([self._costs, costs]),
        )

    def _tags(self, points: np.ndarray) -> np.ndarray:
        return (np.nan_to_num(points, nan=-1) @ self._salt).round(11)

    def best(self, promise: Promise, points: np.ndarray, costs: np.ndarray) -> Candidate | None:
        """Take out the most promising member, after breeding from the results given."""
        scores = promise(self._points, self._costs)
        breeders = np.argsort(-scores)[: min(BREEDERS, len(points))]
        points = np.vstack([points, self._points[breeders]])
        costs = np.vstack([costs, self._costs[breeders]])
        parents, mates = self._random.integers(len(points), size=(2, VARIATIONS))
        children = self._encoding.vary(points[parents], points[mates], self._random)
        tags, firsts = np.unique(self._tags(children), return_index=True)
        known = {*self._tags(self._points).tolist(), *self._tags(points).tolist()}
        fresh = firsts[[tag not in known and tag not in self._closed for tag in tags.tolist()]]
        children, parents = children[fresh], parents[fresh]

        offsets = costs - self._encoding.features(points) @ self._slopes
        estimates = offsets[parents] + self._encoding.features(children) @ self._slopes
        estimates = np.where(
            costs.min(0) > 0, np.maximum(estimates, costs[parents] / 10), estimates
        )
        promoted = children[np.argsort(-promise(children, estimates))[:PROMOTED]]
        candidates = [self._problem.at(point) for point in promoted.tolist()]
        for tag, candidate in zip(self._tags(promoted).tolist(), candidates, strict=True):
            if not self._problem.admits(candidate):
                self._close(tag)
        self._admit(candidates)
        scores = np.append(scores, promise(self._points[len(scores) :], self._costs[len(scores) :]))

        order, found = np.argsort(-scores, kind="stable").tolist(), None
        while order and found is None:
            place = order.pop(0)
            self._close(self._tags(self._points[place]).item())
            found = self._members[place] if self._problem.admits(self._members[place]) else None
        order = order[:SIZE]
        self._members = [self._members[place] for place in order]
        self._points, self._costs = self._points[order], self._costs[order]
        return found

    def _close(self, tag: float) -> None:
        self._closed[tag] = None
        if len(self._closed) > MOST_REMEMBERED:
            del self._closed[next(iter(self._closed))]
