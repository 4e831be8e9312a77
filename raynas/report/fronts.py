"""A front's progress, and thinning points to draw. In `losses`, lower is better."""

import itertools

import numpy as np

from raynas.pareto import MOST_EXACT, REFERENCE, hypervolume, nondominated
from raynas.report.follower import ColumnarHistory
from raynas.trial_result import Event


def of(losses: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Those of the rows that no other dominates, the best on the first objective first."""
    front = rows[nondominated(losses[rows])]
    return front[np.lexsort(losses[front].T[::-1])] if len(front) else front


def progress(
    history: ColumnarHistory, ok: np.ndarray, losses: np.ndarray, true_front: np.ndarray
) -> Event | None:
    """The best score or the hypervolume so far, over those rows of `losses`."""
    if not (history.goal and len(ok)):
        return None
    if losses.shape[1] == 1:
        places, values = best_so_far(losses[ok])
        values = [-value if history.goal.maximize else value for value in values]
    else:
        places, values = hypervolumes(losses[ok], losses[of(losses, ok)], true_front)
    rows = [*ok[places].tolist(), len(history.results) - 1]
    return {
        "evaluations": history.evaluations_so_far()[rows].tolist(),
        "seconds": list(itertools.accumulate((history.results[r].elapsed or 0 for r in rows), max)),
        "values": [*values, values[-1]],
    }


def best_so_far(losses: np.ndarray) -> tuple[list[int], list[float]]:
    """With one objective: the rows that improved on it, and the last row."""
    best = np.minimum.accumulate(losses[:, 0])
    gains = np.flatnonzero(np.diff(best, prepend=np.inf) < 0)
    rows = np.unique([*gains[:: len(gains) // 1000 + 1], gains[-1], len(best) - 1])
    return rows.tolist(), best[rows].tolist()


def hypervolumes(
    losses: np.ndarray, front: np.ndarray, true_front: np.ndarray
) -> tuple[list[int], list[float]]:
    """The hypervolume after sampled rows, as a share of the true front's or the bounding box's."""
    count, objectives = losses.shape
    if len(true_front):
        low, high = true_front.min(0), true_front.max(0)
    else:  # The worst of all rows may be a diverged loss, beside which no gain would show.
        low, high = front.min(0), np.maximum(front.max(0), np.median(losses, axis=0))
    span = np.where(high > low, high - low, np.where(low == 0, 1, abs(low)))
    whole = hypervolume((true_front - low) / span) if len(true_front) else REFERENCE**objectives
    samples = 100 if objectives <= MOST_EXACT else 12
    ends = np.unique(np.round([np.linspace(1, count, samples), np.geomspace(1, count, samples)]))
    rows, volumes, kept, start = [], [], np.empty((0, objectives)), 0
    for end in map(int, ends):
        kept = np.concatenate([kept, losses[start:end]])
        kept, start = kept[nondominated(kept, ties=False)], end
        rows.append(end - 1)
        volumes.append(hypervolume((kept - low) / span) / whole)
    return rows, volumes


def thinned(rows: np.ndarray, losses: np.ndarray, most: int) -> list[int]:
    """At most `most` of those rows, one in each cell of a grid, so that outliers stay."""
    if len(rows) <= most:
        return rows.tolist()
    points = losses[rows, :3] if losses.shape[1] > 1 else np.column_stack([rows, losses[rows]])
    # Half by value and half by rank, which suits a linear axis and a logarithmic one.
    ranks = np.stack([np.unique(column, return_inverse=True)[1] for column in points.T], axis=1)
    units = sum((x - x.min(0)) / np.maximum(np.ptp(x, axis=0), 1e-300) for x in (points, ranks)) / 2
    side = min(most, int(4e6 ** (1 / points.shape[1])))
    places = np.arange(len(points))
    while len(places) > most:
        cells = np.asarray(units)[places] * (side - 1)
        keys = cells.astype(int) @ side ** np.arange(points.shape[1])
        places = places[np.sort(np.unique(keys, return_index=True)[1])]
        side = int(side * min(0.9, max(0.5, (most / len(places)) ** 0.5)))
    return rows[places].tolist()
