"""Ranking running trials on any number of objectives."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from raynas import pareto
from raynas.goal import Goal

Standing = tuple[float, ...]  # How far it is outside the limits, then its losses.


def standing(goal: Goal, metrics: Mapping[str, Any]) -> Standing:
    return goal.violation(metrics), *goal.losses(metrics)


def ranks(standings: Sequence[Standing]) -> np.ndarray:
    """From 0, the best: by front within the limits, then by distance from them (Deb, 2002)."""
    table = np.array(standings, dtype=float)
    return pareto.ranks(table[:, 1:], table[:, 0])
