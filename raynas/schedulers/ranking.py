"""Ranking running trials on any number of objectives."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from raynas.goal import Goal

Standing = tuple[float, ...]  # How far it is outside the limits, then its losses.


def standing(goal: Goal, metrics: Mapping[str, Any]) -> Standing:
    return goal.violation(metrics), *goal.losses(metrics)


def ranks(standings: Sequence[Standing]) -> np.ndarray:
    """From 0, the best: by front within the limits, then by distance from them (Deb, 2002)."""
    table = np.array(standings, dtype=float)
    violations, losses = table[:, 0], table[:, 1:]
    within = violations == 0
    fronts = np.zeros(len(table))
    if losses.shape[1] == 1:
        fronts = losses[:, 0]
    elif within.any():
        import moocore

        fronts[within] = moocore.pareto_rank(losses[within])
    order = np.lexsort((fronts, violations))
    keys = np.stack([violations, fronts])[:, order]
    result = np.empty(len(table), dtype=int)
    result[order] = np.r_[0, np.diff(keys).any(axis=0).cumsum()]
    return result
