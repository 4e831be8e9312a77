"""Pareto fronts and ranks. `losses` has a row for each result, and lower is better.

numpy and moocore are imported late, as `raynas show` often needs neither.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np

REFERENCE = 1.1  # In objectives scaled to 0..1, so that the ends of a front count too.
MOST_EXACT = 3  # Objectives. With more, an exact hypervolume of a large front takes minutes.


def front(losses: Sequence[tuple[float, ...]]) -> list[int]:
    """The indices of the rows that no other dominates, the best on the first objective first."""
    if len(losses) and len(losses[0]) > 1:
        return sorted(nondominated(losses).nonzero()[0].tolist(), key=losses.__getitem__)
    best = min(losses, default=None)
    return [index for index, loss in enumerate(losses) if loss == best]


def nondominated(losses: Any, ties: bool = True) -> np.ndarray:
    """A mask of the rows that no other dominates. Without `ties`, equal rows count once."""
    import moocore
    import numpy as np

    losses = np.asarray(losses, dtype=float)
    if len(losses) == 0:
        return np.zeros(0, dtype=bool)
    if losses.shape[1] == 1:
        return losses[:, 0] == losses.min() if ties else np.arange(len(losses)) == losses.argmin()
    return moocore.is_nondominated(losses, keep_weakly=ties)


def ranks(losses: np.ndarray, violations: np.ndarray) -> np.ndarray:
    """Each row's rank, where 0 is best: by violation of the limits, then by front (Deb, 2002)."""
    import moocore
    import numpy as np

    within, fronts = violations == 0, np.zeros(len(losses))
    if losses.shape[1] == 1:
        fronts = np.nan_to_num(losses[:, 0])  # Failed results have none.
    elif within.any():
        fronts[within] = moocore.pareto_rank(losses[within])
    order = np.lexsort((fronts, violations))
    keys = np.stack([violations, fronts])[:, order]
    result = np.empty(len(losses), dtype=int)
    result[order] = np.r_[0, (keys[:, 1:] != keys[:, :-1]).any(axis=0).cumsum()]
    return result


def hypervolume(points: np.ndarray) -> float:
    """The volume that the points dominate, whose objectives are scaled to 0..1."""
    import moocore

    points = points[(points < REFERENCE).all(1)]
    if len(points) == 0:
        return 0.0
    if points.shape[1] <= MOST_EXACT:
        return float(moocore.hypervolume(points, ref=REFERENCE))
    return float(moocore.hv_approx(points, ref=REFERENCE, nsamples=1024))
