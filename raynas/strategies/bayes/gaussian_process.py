"""A Gaussian process for one metric, of which lower is better.

It models `log(value - floor)`, with the floor a little below the best value seen. That spreads
out the good results and compresses the bad ones, and makes the posterior log-normal.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg, optimize, special

# Priors on the logarithms of the kernel's settings, as (mean, deviation). Values are standardised.
SIZE, SLOPE, NOISE = (0, 1), (-3, 1.5), (-4, 1.5)
MARGIN = (0, 0.3)  # From the best value down to the floor, in median gaps to the best.
WEIGHT_DEVIATIONS = (1, 1.1, 0.7)  # For all features, for those of one choice, and for one.
# Far from all results, a value is expected so many deviations worse than their mean: the results
# are mostly those of promising candidates, and the rest of the space is not like them.
PESSIMISM = 1.5
TRUST = (0.3, 0.4)  # The prior on the weight of a guide, which is standardised.
# The most for a forecast's deviation. Forecasts share much of their error, and if each counted for
# little, the search would return to where trials are stopped.
MOST_UNSURE = 0.3


@dataclass
class Posterior:
    """A metric's distribution for each candidate: `floor + exp(normal(mean, deviation))`."""

    floor: float
    mean: np.ndarray
    deviation: np.ndarray

    @property
    def median(self) -> np.ndarray:
        return self.floor + np.exp(self.mean)

    def _standard(self, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        room = np.maximum(bounds - self.floor, 1e-300)
        return room, (np.log(room) - self.mean[:, None]) / self.deviation[:, None]

    def chance_below(self, bounds: np.ndarray) -> np.ndarray:
        return special.ndtr(self._standard(bounds)[1])

    def lead_over(self, bounds: np.ndarray) -> np.ndarray:
        """The expectation of `max(bound - value, 0)`, by candidate and bound."""
        room, z = self._standard(bounds)
        expected = np.exp(self.mean + self.deviation**2 / 2)[:, None]
        return room * special.ndtr(z) - expected * special.ndtr(z - self.deviation[:, None])


@dataclass
class KnownValue:
    """Has the methods of `Posterior`, for a cost that is known exactly."""

    median: np.ndarray

    def chance_below(self, bounds: np.ndarray) -> np.ndarray:
        return (self.median[:, None] <= bounds).astype(float)

    def lead_over(self, bounds: np.ndarray) -> np.ndarray:
        return np.maximum(bounds - self.median[:, None], 0)


Prediction = Posterior | KnownValue


class GaussianProcess:
    """A Matern-5/2 kernel with a weight for each feature, plus a linear kernel and noise.

    `owners` gives each feature's choice. The weights of one choice's features share a prior.

    Two optional arrays have a row for each value. `bounds` are one deviation to each side of a
    forecast. `guides` are what cheaper trials predict, and the mean is their weighted sum.
    A guide gets a weight only if that raises the log posterior by more than its entry in `doubts`.
    """

    def __init__(self, owners: np.ndarray, doubts: Sequence[float] = ()) -> None:
        self._doubts = doubts
        self._owners = np.unique(owners, return_inverse=True)[1]
        self._groups = int(self._owners.max()) + 1
        shared, by_owner, by_feature = WEIGHT_DEVIATIONS
        priors = [SIZE, SLOPE, NOISE, MARGIN, (-np.log(self._groups), shared)]
        priors += [(0, by_owner)] * self._groups + [(0, by_feature)] * len(owners)
        self._trust = slice(len(priors), None)
        priors += [TRUST] * len(doubts)
        self._prior, self._spread = np.array(priors).T
        self._settings = self._prior.copy()

    def _weights(self, settings: np.ndarray) -> np.ndarray:
        own = settings[5 + self._groups : self._trust.start]
        return np.exp(settings[4] + settings[5:][self._owners] + own)

    def _extras(
        self, values: np.ndarray, guides: np.ndarray | None, bounds: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The standardised guides, and each value's own variance."""
        guides = np.zeros((len(values), 0)) if guides is None else guides
        self._guide_centre, self._guide_scale = guides.mean(0), np.maximum(guides.std(0), 0.1)
        variances = np.zeros(len(values))
        if bounds is not None:
            floor, logs = _logs(values, np.exp(self._settings[3]))
            low, high = np.log(bounds.clip(values.min(), values.max()) - floor).T
            variances = np.minimum((high - low) / 2 / (logs.std() or 1), MOST_UNSURE) ** 2
        return (guides - self._guide_centre) / self._guide_scale, variances

    def tune(
        self,
        features: np.ndarray,
        values: np.ndarray,
        guides: np.ndarray | None = None,
        bounds: np.ndarray | None = None,
    ) -> None:
        """Fit the kernel's settings (maximum a posteriori), starting from the last ones."""
        centred = (features - features.mean(0)).astype(float)
        given = centred, values, *self._extras(values, guides, bounds)
        is_early = len(values) < 100  # Later, settings move little and a step costs much.

        def optimised(start: np.ndarray, used: list[int]) -> optimize.OptimizeResult:
            zero = -TRUST[0] / TRUST[1]
            trusts = [(zero, 6 if place in used else zero) for place in range(len(self._doubts))]
            return optimize.minimize(
                self._misfit,
                start,
                args=given,
                jac=True,
                method="L-BFGS-B",
                bounds=[(-6, 6)] * self._trust.start + trusts,
                options={"maxiter": 20 if is_early else 8, "maxfun": 25, "ftol": 1e-5},
            )

        start = (0.7 if is_early else 1) * (self._settings - self._prior) / self._spread
        found, used = optimised(start, []), list[int]()
        for place in reversed(range(len(self._doubts))):
            if (other := optimised(start, [*used, place])).fun < found.fun - self._doubts[place]:
                found, used = other, [*used, place]
        self._settings = self._prior + found.x * self._spread

    def _misfit(
        self,
        free: np.ndarray,
        x: np.ndarray,
        values: np.ndarray,
        guides: np.ndarray,
        variances: np.ndarray,
    ) -> tuple[float, np.ndarray]:
        """The negative log posterior, and its gradient (Rasmussen and Williams, 2006, 5.4)."""
        settings = self._prior + free * self._spread
        size, slope, noise, margin = np.exp(settings[:4])
        weights = self._weights(settings)
        scaled = x * np.sqrt(weights)
        products, distances = _geometry(scaled, scaled)
        decay = size * np.exp(-distances)
        matern = decay * (1 + distances + distances**2 / 3)
        factor = _cholesky(matern + slope * products + np.diag(variances), noise)
        inverse = linalg.lapack.dpotri(factor, lower=True)[0]
        inverse += np.tril(inverse, -1).T

        def data_term(margin: float) -> tuple[float, np.ndarray]:
            _, logs = _logs(values, margin)
            scale = logs.std() or 1
            z = (logs - logs.mean()) / scale - PESSIMISM - guides @ settings[self._trust]
            pull = inverse @ z
            return z @ pull / 2 + logs.sum() + len(z) * np.log(scale), pull

        fit, pull = data_term(margin)
        excess = (inverse - np.outer(pull, pull)) / 2
        by_square = excess * decay * (1 + distances) * (-5 / 6)
        cross_terms = (x * ((slope * excess - 2 * by_square) @ x)).sum(0)
        by_weight = (2 * by_square.sum(1) @ x**2 + cross_terms) * weights
        gradient = [
            np.vdot(excess, matern),
            slope * np.vdot(excess, products),
            noise * excess.trace(),
            (data_term(margin * np.exp(1e-5))[0] - fit) / 1e-5,
            by_weight.sum(),
            *np.bincount(self._owners, by_weight),
            *by_weight,
            *(-pull @ guides),
        ]
        total = fit + np.log(factor.diagonal()).sum() + free @ free / 2
        return total, gradient * self._spread + free

    def fit(
        self,
        features: np.ndarray,
        values: np.ndarray,
        pending: np.ndarray,
        guides: np.ndarray | None = None,
        bounds: np.ndarray | None = None,
    ) -> None:
        """Pending candidates count as seen, at the values that are predicted for them."""
        self._size, self._slope, noise, margin = np.exp(self._settings[:4]).tolist()
        self._floor, logs = _logs(values, margin)
        self._level, self._scale = logs.mean() + PESSIMISM * logs.std(), logs.std() or 1
        self._centre = features.mean(0)
        self._roots = np.sqrt(self._weights(self._settings)).astype(np.float32)
        self._seen = (np.vstack([features, pending]) - self._centre) * self._roots
        guides, variances = self._extras(values, guides, bounds)
        logs = logs - self._scale * guides @ self._settings[self._trust]
        own = np.diag(np.append(variances, np.zeros(len(pending))))
        factor = _cholesky(self._kernel(self._seen, self._seen) + own, noise)
        whitening = linalg.lapack.dtrtri(factor, lower=True)[0]
        count = len(values)
        self._whitened = (whitening[:count, :count] @ (logs - self._level)).astype(np.float32)
        self._whitening = whitening.T.astype(np.float32)

    def _kernel(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        products, distances = _geometry(a, b)
        kernel = (distances / 3 + 1) * distances + 1
        kernel *= np.exp(-distances, out=distances)
        return self._size * kernel + self._slope * products

    def predict(self, features: np.ndarray, guides: np.ndarray | None = None) -> Posterior:
        scaled = (features - self._centre) * self._roots
        explained = self._kernel(scaled, self._seen) @ self._whitening
        mean = self._level + explained[:, : len(self._whitened)] @ self._whitened
        if guides is not None:
            guides = (guides - self._guide_centre) / self._guide_scale
            mean = mean + self._scale * guides @ self._settings[self._trust]
        variance = self._size + self._slope * _squares(scaled) - _squares(explained)
        deviation = self._scale * np.sqrt(np.maximum(variance, 1e-6), dtype=float)
        return Posterior(self._floor, mean.astype(float), np.minimum(deviation, 10))


def _logs(values: np.ndarray, margin: float) -> tuple[float, np.ndarray]:
    gaps = values - values.min()
    # One diverged training, at a loss of 1e30, must not flatten all other differences.
    upper_quartile = np.sort(gaps)[len(gaps) * 3 // 4]
    gaps = np.minimum(gaps, 100 * upper_quartile or np.inf)
    room = margin * (np.median(gaps) or gaps.mean() or 1)
    return values.min() - room, np.log(gaps + room)


def _squares(rows: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", rows, rows)


def _geometry(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Inner products, and distances times the root of 5."""
    products = a @ b.T
    squares = -10 * products
    squares += 5 * _squares(a)[:, None]
    squares += 5 * _squares(b)
    return products, np.sqrt(np.maximum(squares, 0, out=squares), out=squares)


def _cholesky(kernel: np.ndarray, noise: float) -> np.ndarray:
    """Rounding to single precision can leave a kernel indefinite, which more noise mends."""
    identity = np.eye(len(kernel))
    for jitter in kernel.diagonal().mean() * np.logspace(-5, 0, 6):
        factor, failed = linalg.lapack.dpotrf(kernel + (noise + jitter) * identity, lower=True)
        if not failed:
            break
    return factor
