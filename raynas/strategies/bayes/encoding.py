"""Points of a space as arrays: their features for a model, and variations on many at once."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from raynas.spaces.choices import Choice, Options

MOST_STEPS = 12  # An ordered choice with no more settings also gets a feature for each step.
MOST_COUNTS = 200
STEP_SIZES = (0.01, 0.03, 0.1, 0.3)


class Encoding:
    """Turns points of the unit cube into features for the Gaussian process, and mutates them.

    Unordered options are one-hot, and ordered ones a position and a thermometer code.
    Among choices with the same options, how often each occurs is a feature too: three skipped
    layers mean much the same wherever they are.
    """

    def __init__(self, choices: Sequence[Choice], conditional: bool) -> None:
        self.sizes = np.array([choice.size or np.inf for choice in choices], dtype=float)
        self.ordered = np.array([choice.ordered for choice in choices], dtype=bool)
        self._positions = np.flatnonzero(self.ordered & (self.sizes > 1))
        spans: list[tuple[int, float, float, float]] = []  # Indicators: choice, from, to, height.
        alike: defaultdict[str, list[range]] = defaultdict(list)
        for place, choice in enumerate(choices):
            size, start = choice.size or 0, len(spans)
            if not choice.ordered and size > 1:
                # One indicator is enough for two options, unless the choice may be inactive.
                kept = range(1 if size == 2 and not conditional else 0, size)
                height = 1.0 if len(kept) == 1 else 0.5**0.5
                spans += [(place, i / size, (i + 1) / size, height) for i in kept]
            elif 2 < size <= MOST_STEPS:
                spans += [(place, i / size, 2, (size - 1) ** -0.5) for i in range(1, size)]
            if len(spans) > start and type(choice) is Options:
                alike[repr(choice.labels)].append(range(start, len(spans)))
            if conditional and choice.ordered:
                spans.append((place, -1, 2, 0.5))
        table = np.array(spans, dtype=np.float32).reshape(-1, 4)
        self._places, self._from, self._to, self._heights = table[:, 0].astype(int), *table[:, 1:].T
        groups = [
            list(column)
            for group in alike.values()
            if len(group) > 2
            for column in zip(*group, strict=True)
        ][:MOST_COUNTS]
        self._counts = np.zeros((len(spans), len(groups)), dtype=np.float32)
        for index, members in enumerate(groups):
            self._counts[members, index] = len(members) ** -0.5
        # The features of one choice share a prior on their weights. Each count stands alone.
        own = len(choices) + np.arange(len(groups))
        self.owners = np.concatenate([self._positions, self._places, own])

    def features(self, points: np.ndarray) -> np.ndarray:
        units = points.astype(np.float32)[:, self._places]
        indicators = ((units >= self._from) & (units < self._to)) * self._heights
        positions = 1.5 * np.nan_to_num(points[:, self._positions], nan=0.5).astype(np.float32)
        return np.hstack([positions, indicators, indicators @ self._counts])

    def vary(
        self, parents: np.ndarray, mates: np.ndarray, random: np.random.Generator
    ) -> np.ndarray:
        """A child of each parent: a few choices changed, swapped, or taken from its mate."""
        count, width = parents.shape
        free = ~np.isnan(parents) & (self.sizes > 1)
        changes = random.choice([1, 1, 1, 2, 2, 3, width], count)
        lots = np.where(free, random.random(parents.shape), 2)
        cutoff = np.sort(lots)[np.arange(count), np.minimum(changes, width) - 1, None]
        changed = free & (lots <= cutoff)

        sizes = np.where(np.isfinite(self.sizes), self.sizes, 1e9)
        step = random.normal(size=parents.shape) * random.choice(STEP_SIZES, (count, 1))
        step = np.copysign(np.maximum(abs(step), 1 / sizes), step)
        leap = np.ceil(random.random(parents.shape) * (sizes - 1)) / sizes
        stepping = self.ordered & (random.random(parents.shape) < 0.8)
        moved = np.where(stepping, np.clip(parents + step, 0, 1 - 1e-12), (parents + leap) % 1)
        children = np.where(changed, moved, parents)

        kind = random.random((count,))
        crossed = (kind[:, None] < 0.15) & free & ~np.isnan(mates)
        children = np.where(crossed, np.where(lots < 0.5, mates, parents), children)
        rows = np.flatnonzero(kind > 0.85)
        a, b = random.integers(width, size=(2, len(rows)))
        fit = (self.sizes[a] == self.sizes[b]) & free[rows, a] & free[rows, b] & (a != b)
        rows, a, b = rows[fit], a[fit], b[fit]
        children[rows] = parents[rows]
        children[rows, a], children[rows, b] = parents[rows, b], parents[rows, a]
        snapped = (np.floor(children * sizes) + 0.5) / sizes
        return np.where(np.isfinite(self.sizes), snapped, children)
