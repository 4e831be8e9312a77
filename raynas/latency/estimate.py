"""Estimates the time of a stage instance that was not timed, from those that were."""

import re
from collections.abc import Sequence

import numpy as np
from scipy.optimize import nnls

from raynas.latency.stage_instances import Sizes

NEIGHBOURS = 3


class Estimate:
    """A linear model of time by size, corrected by its error on the nearest timed instances."""

    def __init__(self, rows: Sequence[tuple[str, Sizes, float]]) -> None:
        texts, sizes, times = zip(*rows, strict=True)
        self._kinds = np.array(list(map(_kind, texts)))
        features = np.array([[1, *size] for size in sizes], dtype=float)
        self._logs = np.log1p(features)
        # Errors count relative to the time, but the tiniest stages must not decide the fit.
        weights = 1 / np.maximum(times, np.median(times))
        scale = np.maximum(features.max(0), 1)
        self._slopes = nnls(features / scale * weights[:, None], times * weights)[0] / scale
        self._ratios = np.log(times / np.maximum(features @ self._slopes, 1e-6))

    def __call__(self, text: str, sizes: Sizes) -> float:
        features = np.array([1, *sizes], dtype=float)
        distances = abs(self._logs - np.log1p(features)).sum(1) + 3 * (self._kinds != _kind(text))
        nearest = np.argsort(distances, kind="stable")[:NEIGHBOURS]
        ratio = np.average(self._ratios[nearest], weights=1 / (distances[nearest] + 0.05))
        return float(max(features @ self._slopes, 1e-6) * np.exp(ratio))


def _kind(text: str) -> str:
    """The words of a stage's call, such as its class and its op, without its numbers."""
    return " ".join(re.findall(r"\b[a-z_]\w*", text.lower().partition("#")[0]))
