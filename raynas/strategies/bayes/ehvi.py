"""The hypervolume that a candidate is expected to add to a front, in closed form."""

from collections.abc import Sequence

import numpy as np

from raynas import pareto
from raynas.strategies.bayes.gaussian_process import Prediction


class EHVIBoxes:
    """For expected hypervolume improvement: the region that a front does not dominate, as boxes.

    The objectives' posteriors are independent, so the expected volume that a candidate
    dominates in a box is a product over the box's sides.
    """

    def __init__(self, points: np.ndarray, reference: np.ndarray) -> None:
        boxes = np.array(_boxes(points[(points < reference).all(1)], reference))
        self._sides = [
            np.unique(boxes[:, axis], return_inverse=True) for axis in range(len(reference))
        ]

    def expected_gain(self, predictions: Sequence[Prediction]) -> np.ndarray:
        volumes: np.ndarray | float = 1.0
        for prediction, (bounds, ends) in zip(predictions, self._sides, strict=True):
            lead = prediction.lead_over(bounds)
            volumes = volumes * np.maximum(lead[:, ends[:, 1]] - lead[:, ends[:, 0]], 0)
        return np.sum(volumes, axis=1)


_Box = tuple[tuple[float, float], ...]


def _boxes(points: np.ndarray, reference: np.ndarray) -> list[_Box]:
    """Sweep along the last axis. A box of the cross-section lasts until a point cuts into it."""
    if len(reference) == 1:
        return [((-np.inf, points.min(initial=reference[0])),)]
    points = points[pareto.nondominated(points, ties=False)]
    points = points[points[:, -1].argsort()]
    done: list[_Box] = []
    since = dict.fromkeys(_boxes(points[:0, :-1], reference[:-1]), -np.inf)
    for count, level in enumerate(points[:, -1], 1):
        section = _boxes(points[:count, :-1], reference[:-1])
        kept = {box: since.pop(box, level) for box in section}
        done += [(*box, (start, level)) for box, start in since.items()]
        since = kept
    return done + [(*box, (start, reference[-1])) for box, start in since.items()]
