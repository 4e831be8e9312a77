"""`CurveModel`: what the first steps of a learning curve say about its last."""

import bisect
import functools
import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from raynas.plain import is_finite

MOST_EXAMPLES = 100  # The newest so many finished curves are used, and as many stopped ones.
# Two priors on the weights of a curve's value, its latest change and its rank: (mean, deviation).
ORDER_HOLDS, ORDER_UNKNOWN = [(1, 0.5), (0, 0.5), (2, 0.7)], [(0, 2), (0, 2), (0, 1)]
SURPRISE = 0.5  # The log evidence by which the second must lead, to be taken.
FARTHEST = 5  # A value further behind the best, in median gaps, counts as that far.
NOISE, NOISE_CURVES = 0.5, 2  # The prior's share of the variance, and how many curves it is worth.
PROGRESS = 0.3  # The variance is at least this share of the mean squared progress still to come.

Curve = Sequence[float]


class LastValues(NamedTuple):
    """Each curve ends at `floor + exp(mean + scale * t)`, with `t` from Student's distribution."""

    floor: float
    mean: np.ndarray
    scale: np.ndarray
    degrees: float

    def quantiles(self, shares: np.ndarray) -> np.ndarray:
        """By curve and share."""
        logs = self.mean[:, None] + self.scale[:, None] * _student(
            max(round(self.degrees), 1), shares.tobytes()
        )
        return self.floor + np.exp(np.minimum(logs, 200))


@functools.lru_cache(1000)
def _student(degrees: int, shares: bytes) -> np.ndarray:
    """These quantiles would take most of a forecast's time."""
    return special.stdtrit(degrees, np.frombuffer(shares))


def curve_of(steps: Sequence[Mapping[str, Any]], metric: str, sign: int) -> list[float]:
    """A metric at each step, signed. Where a step lacks it, the last value stands, or NaN."""
    values = [math.nan]
    for metrics in steps:
        value: Any = metrics.get(metric)
        values.append(min(max(sign * value, -1e100), 1e100) if is_finite(value) else values[-1])
    return values[1:]


class _Example(NamedTuple):
    curve: Curve
    last: float
    left: float  # Above 0, the curve was stopped with so much to go, and `last` is a forecast.


class CurveModel:
    """For each step, a Bayesian linear regression of a curve's last value. Lower is better.

    It reads a curve's value at that step, its change since half as many steps, and its rank there
    among all curves. The rank tells early values apart that differ very little.

    A stopped curve teaches the steps before its stop, with its forecast as its last value. Or else
    curves that start well and are stopped later would never show that a good start misleads.
    """

    def __init__(self) -> None:
        self._count = self._length = 0
        self._finished: deque[_Example] = deque(maxlen=MOST_EXAMPLES)
        self._stopped: deque[_Example] = deque(maxlen=MOST_EXAMPLES)
        self._sorted: defaultdict[int, list[float]] = defaultdict(list)  # All values, by step.

    def add(self, curve: Curve, is_finished: bool) -> None:
        if is_finished and not math.isnan(curve[-1]):
            self._finished.append(_Example(curve, curve[-1], 0))
            self._length = max(self._length, len(curve))
        elif len(curve) > 1 and (found := self.forecast([curve])):
            last = found.quantiles(np.array([0.5])).item()
            self._stopped.append(_Example(curve, last, self._left(len(curve))))
        self._count += 1
        for step, value in enumerate(curve, 1):
            if not math.isnan(value):
                bisect.insort(self._sorted[step], value)

    def _left(self, step: int) -> float:
        """The share of a curve's change that is to come, which goes by the logarithm of steps."""
        return 1 - math.log(step) / math.log(self._length)

    def forecast(self, curves: Sequence[Curve]) -> LastValues | None:
        """For curves of one length. None until a finished one has a value at that step."""
        step = len(curves[0])
        known = [x for x in (*self._finished, *self._stopped) if len(x.curve) > step]
        known = [x for x in known if not math.isnan(x.curve[step - 1])]
        if not known or known[0].left or any(math.isnan(curve[-1]) for curve in curves):
            return None
        count, left = len(known), self._left(step)
        lasts, lefts = np.array([example[1:] for example in known]).T
        every = [*(example.curve for example in known), *curves]
        now, before = np.array([(x[step - 1], x[(step - 1) // 2]) for x in every]).T
        whole = np.flatnonzero(lefts == 0)
        seen = np.concatenate([lasts[whole], now[whole], self._sorted[step][:1]])
        best = seen.min()
        room = np.quantile(seen - best, 0.5, method="higher") or (seen - best).mean() or 1
        room = max(room, np.median(lasts[whole]) - best)  # Curves may get worse as they go.
        y, values, earlier = (_warped((x - best) / room) for x in (lasts, now, before))
        progress = y[whole] - values[whole]
        spreads = y[whole].var(), values[whole].var(), progress.var()
        spread = max(*spreads, PROGRESS * np.mean(progress**2), 1e-6)
        ranks = self._ranks(step, now) * math.sqrt(spread) * left
        x = np.column_stack([values, np.nan_to_num(values - earlier), ranks])
        weights = (1 - lefts / left) ** 4  # A forecast teaches only the steps well before it.
        fits = [
            _regression(x[:count], y, weights, x[count:], NOISE * spread * left, prior)
            for prior in (ORDER_HOLDS, ORDER_UNKNOWN)
        ]
        _, mean, scale, degrees = fits[int(fits[1][0] > fits[0][0] + SURPRISE)]
        return LastValues(best - room, mean + math.log(room), scale, degrees)

    def _ranks(self, step: int, values: np.ndarray) -> np.ndarray:
        """As normal scores. A curve that was stopped before that step counts as worse."""
        others = self._sorted[step]
        ahead = [bisect.bisect_left(others, x) + bisect.bisect(others, x) for x in values.tolist()]
        return special.ndtri((np.array(ahead) + 1) / 2 / (self._count + 1))


def _warped(gaps: np.ndarray) -> np.ndarray:
    """It compresses the values far behind the best, and goes on as a line past it."""
    return np.where(gaps > 0, np.log1p(gaps.clip(0, FARTHEST)), np.maximum(gaps, -100))


def _regression(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray, new: np.ndarray, noise: float, prior: Any
) -> tuple[float, np.ndarray, np.ndarray, float]:
    """The log evidence and the predictive distribution, with a flat prior on the intercept."""
    count, (means, deviations) = weights.sum(), np.array(prior).T
    centre, level, roots = weights @ x / count, weights @ y / count, np.sqrt(weights)
    x, y, new = (x - centre) * roots[:, None], (y - level) * roots, new - centre
    ridge = np.diag(noise / deviations**2)
    covariance = np.linalg.inv(x.T @ x + ridge)
    slopes = covariance @ (x.T @ y + ridge @ means)
    errors, shift, degrees = y - x @ slopes, slopes - means, NOISE_CURVES + count - 1
    variance = (NOISE_CURVES * noise + errors @ errors + shift @ ridge @ shift) / degrees
    evidence = (np.linalg.slogdet(covariance @ ridge)[1] - degrees * math.log(variance)) / 2
    leverage = 1 / count + np.einsum("ij,jk,ik->i", new, covariance, new)
    return evidence, level + new @ slopes, np.sqrt(variance * (1 + leverage)), degrees
