"""`StoppedTrials`: forecasts in place of the last values of trials that a scheduler has stopped."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from raynas.curves import Curve, CurveModel, curve_of
from raynas.trial_result import TrialResult

MIDDLE_AND_BOUNDS = np.array([0.5, 0.16, 0.84])  # Quantiles: one deviation to each side.


class StoppedTrials:
    """`signed` has a metric and its sign for each column of the results' values."""

    def __init__(self, signed: Sequence[tuple[str, int]], known: Sequence[str]) -> None:
        self._measured = {at: key for at, key in enumerate(signed) if key[0] not in known}
        self._models = {column: CurveModel() for column in self._measured}
        self.rows: list[int] = []
        # By column and step, then by row.
        self._curves: defaultdict[tuple[int, int], dict[int, Curve]] = defaultdict(dict)

    def add(self, row: int, outcome: TrialResult) -> None:
        """Take the curve of any trial with steps, as the finished ones teach the models."""
        self.rows += [row] * outcome.pruned
        for column, key in self._measured.items():
            curve = curve_of(outcome.curve, *key)
            self._models[column].add(curve, is_finished=not outcome.pruned)
            if outcome.pruned:
                self._curves[column, len(curve)][row] = curve

    def completed(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values with forecasts filled in, and two bounds around each."""
        values = values.clip(-1e100, 1e100)
        bounds = np.stack([values, values], axis=2)
        bests = np.fmin.reduce(np.delete(values, self.rows, axis=0), initial=np.inf)
        for (column, _), curves in self._curves.items():
            if lasts := self._models[column].forecast(list(curves.values())):
                # A forecast must not stand in for the best result.
                found = np.maximum(lasts.quantiles(MIDDLE_AND_BOUNDS), bests[column])
                rows = list(curves)
                values[rows, column], bounds[rows, column] = found[:, 0], found[:, 1:]
        return values, bounds
