"""A table of precomputed results, which limits a search to the candidates in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from raynas.spaces.space import Space

UNLIKE = 0.25  # The squared distance between two unordered options, or to an unread choice.


@dataclass(eq=False)
class TabularBenchmark:
    """The candidates that a trial can score: `genes` and `metrics` have an item for each row."""

    space: Space
    places: dict[str, int]  # The row's index, by a candidate's key.
    genes: list[dict[str, Any]]
    metrics: list[dict[str, Any]]
    known: list[str]  # The metrics that may be read without a trial.
    measured: list[str]

    @cached_property
    def _points(self) -> np.ndarray:
        return np.array([self.space.point(genes) for genes in self.genes], dtype=np.float32)

    def nearest(self, point: Sequence[float], closed: np.ndarray) -> int:
        """The index of the row nearest to a point. Rows in the mask `closed` come last."""
        here = np.array(point, dtype=np.float32)
        gaps = np.square(self._points - here)
        unordered = [not choice.ordered for choice in self.space.choices]
        gaps[:, unordered] = UNLIKE * (gaps[:, unordered] > 1e-12)
        gaps = np.nan_to_num(gaps) + UNLIKE * (np.isnan(self._points) != np.isnan(here))
        return int((gaps.sum(1) + len(here) * closed).argmin())
