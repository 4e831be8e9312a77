"""A Gaussian process for one metric, of which lower is better.

It models `log(value - floor)`, with the floor a little below the best value seen. That spreads
out the good results and compresses the bad ones, and makes the posterior log-normal.
"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg, optimize, special

# Priors on the logarithms of the kernel's settings, as (mean, deviation). Values are standardised.
SIZE, SLOPE, NOISE = (0, 1), (-4, 1.5), (-4, 1.5)
MARGIN = (0, 0.3)  # From the best value down to the floor, in median gaps to the best.
WEIGHT_DEVIATIONS = (1, 0.7, 0.7)  # For all features, for those of one choice, and for one.
# Far from all results, a value is expected so many deviations worse than their mean: the results
# are mostly those of promising candidates, and the rest of the space is not like them.
PESSIMISM = 1.5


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
    """

    def __init__(self, owners: np.ndarray) -> None:
        self._owners = np.unique(owners, return_inverse=True)[1]
        self._groups = int(self._owners.max()) + 1
        shared, by_owner, by_feature = WEIGHT_DEVIATIONS
        priors = [SIZE, SLOPE, NOISE, MARGIN, (-np.log(self._groups), shared)]
        priors += [(0, by_owner)] * self._groups + [(0, by_feature)] * len(owners)
        self._prior, self._spread = np.array(priors).T
        self._settings = self._prior.copy()

    def _weights(self, settings: np.ndarray) -> np.ndarray:
        return np.exp(settings[4] + settings[5:][self._owners] + settings[5 + self._groups :])

    def tune(self, features: np.ndarray, values: np.ndarray) -> None:
        """Fit the kernel's settings (maximum a posteriori), starting from the last ones."""
        centred = (features - features.mean(0)).astype(float)
        is_early = len(values) < 100  # Later, settings move little and a step costs much.
        found = optimize.minimize(
            self._misfit,
            (0.7 if is_early else 1) * (self._settings - self._prior) / self._spread,
            args=(centred, values),
            jac=True,
            method="L-BFGS-B",
            bounds=[(-6, 6)] * len(self._prior),
            options={"maxiter": 20 if is_early else 8, "maxfun": 25, "ftol": 1e-5},
        )
        self._settings = self._prior + found.x * self._spread

    def _misfit(
        self, free: np.ndarray, x: np.ndarray, values: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """The negative log posterior, and its gradient (Rasmussen and Williams, 2006, 5.4)."""
        settings = self._prior + free * self._spread
        size, slope, noise, margin = np.exp(settings[:4])
        weights = self._weights(settings)
        scaled = x * np.sqrt(weights)
        products, distances = _geometry(scaled, scaled)
        decay = size * np.exp(-distances)
        matern = decay * (1 + distances + distances**2 / 3)
        factor = _cholesky(matern + slope * products, noise)
        inverse = linalg.lapack.dpotri(factor, lower=True)[0]
        inverse += np.tril(inverse, -1).T

        def data_term(margin: float) -> tuple[float, np.ndarray]:
            _, logs = _logs(values, margin)
            scale = logs.std() or 1
            z = (logs - logs.mean()) / scale - PESSIMISM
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
        ]
        total = fit + np.log(factor.diagonal()).sum() + free @ free / 2
        return total, gradient * self._spread + free

    def fit(self, features: np.ndarray, values: np.ndarray, pending: np.ndarray) -> None:
        """Pending candidates count as seen, at the values that are predicted for them."""
        self._size, self._slope, noise, margin = np.exp(self._settings[:4]).tolist()
        self._floor, logs = _logs(values, margin)
        self._level, self._scale = logs.mean() + PESSIMISM * logs.std(), logs.std() or 1
        self._centre = features.mean(0)
        self._roots = np.sqrt(self._weights(self._settings)).astype(np.float32)
        self._seen = (np.vstack([features, pending]) - self._centre) * self._roots
        factor = _cholesky(self._kernel(self._seen, self._seen).astype(float), noise)
        whitening = linalg.lapack.dtrtri(factor, lower=True)[0]
        count = len(values)
        self._whitened = (whitening[:count, :count] @ (logs - self._level)).astype(np.float32)
        self._whitening = whitening.T.astype(np.float32)

    def _kernel(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        products, distances = _geometry(a, b)
        kernel = (distances / 3 + 1) * distances + 1
        kernel *= np.exp(-distances, out=distances)
        return self._size * kernel + self._slope * products

    def predict(self, features: np.ndarray) -> Posterior:
        scaled = (features - self._centre) * self._roots
        explained = self._kernel(scaled, self._seen) @ self._whitening
        mean = self._level + explained[:, : len(self._whitened)] @ self._whitened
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
