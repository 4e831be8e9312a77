"""Rank correlations with the truth, with their intervals. In all arrays, higher is better."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import kendalltau

RESAMPLES = 300
BANDS = 4  # Networks are of like cost if they lie in the same quarter of the sample.


class Estimate(NamedTuple):
    value: float
    low: float  # The ends of a 95% interval.
    high: float


def kendall(x: np.ndarray, y: np.ndarray) -> float:
    """Tau-b, or 0 if either side is constant."""
    if len(x) < 2 or not (np.ptp(x) and np.ptp(y)):
        return 0.0
    return float(kendalltau(x, y, method="asymptotic" if len(x) > 2 else "exact").statistic)


def _taus(x: np.ndarray, truth: np.ndarray, bands: np.ndarray) -> tuple[float, float]:
    """Kendall's tau over all networks, and within bands of like cost weighted by their pairs."""
    masks = [bands == band for band in np.unique(bands)]
    pairs = [mask.sum() * (mask.sum() - 1) for mask in masks]
    within = np.dot([kendall(x[mask], truth[mask]) for mask in masks], pairs)
    return kendall(x, truth), within / max(sum(pairs), 1)


def agreement(
    predictors: Mapping[str, np.ndarray], truth: np.ndarray, macs: np.ndarray
) -> dict[str, dict[str, Estimate]]:
    """For each predictor `overall`, at `like_cost`, and the first one's `lead` over it.

    All are resampled together, so that the lead's interval is that of a paired comparison.
    """
    bands = np.searchsorted(np.quantile(macs, np.arange(1, BANDS) / BANDS), macs)

    def figures(rows: Any) -> np.ndarray:
        taus = np.array([_taus(x[rows], truth[rows], bands[rows]) for x in predictors.values()])
        return np.column_stack([taus, taus[0, 0] - taus[:, 0]])

    rng, count = np.random.default_rng(0), len(truth)
    resampled = [figures(rng.integers(count, size=count)) for _ in range(RESAMPLES)]
    found = np.stack([figures(slice(None)), *np.quantile(resampled, [0.025, 0.975], axis=0)], -1)
    return {
        name: dict(zip(("overall", "like_cost", "lead"), map(Estimate._make, own), strict=True))
        for name, own in zip(predictors, found.tolist(), strict=True)
    }


def ceiling(truth: np.ndarray, gaps: Sequence[float]) -> dict[str, float] | None:
    """What a perfect predictor would reach, given the gaps between two seeds of some networks."""
    if len(gaps) < 2:
        return None
    noise, rng = float(np.sqrt(np.mean(np.square(gaps)) / 2)), np.random.default_rng(0)
    taus = [kendall(truth, truth + rng.normal(0, noise, len(truth))) for _ in range(RESAMPLES)]
    return {"kendall": float(np.mean(taus)), "noise": noise, "repeats": len(gaps)}
