"""The mathematics of `Bayes`, against other libraries."""

import moocore
import numpy as np
import pytest
from ray import tune
from scipy import optimize
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from raynas import Bayes
from raynas.goal import Goal
from raynas.problem import Problem
from raynas.spaces.space import as_space
from raynas.strategies.bayes.ehvi import EHVIBoxes
from raynas.strategies.bayes.gaussian_process import (
    PESSIMISM,
    GaussianProcess,
    KnownValue,
    Posterior,
)
from raynas.strategies.default import started
from raynas.strategies.strategy import propose
from raynas.trial_result import TrialResult


def volume(points, reference):
    if len(reference) == 1:
        return max(reference[0] - points.min(), 0)
    return moocore.hypervolume(points, ref=reference)


@pytest.mark.parametrize("objectives", [1, 2, 3])
@pytest.mark.parametrize("seed", range(3))
def test_a_certain_gain_is_the_gain_in_hypervolume(objectives, seed):
    random, reference = np.random.default_rng(seed), np.full(objectives, 0.9)
    front, new = random.random((12, objectives)).round(1), random.uniform(-0.2, 1, (50, objectives))
    expected = [volume(np.vstack([front, p]), reference) - volume(front, reference) for p in new]
    gains = EHVIBoxes(front, reference).expected_gain([KnownValue(column) for column in new.T])
    assert gains == pytest.approx(expected, abs=1e-12)


def test_an_uncertain_gain_is_the_mean_over_draws():
    random = np.random.default_rng(0)
    region = EHVIBoxes(random.random((8, 2)), np.array([1.2, 1.2]))
    beliefs = [Posterior(-0.3, np.array([mean]), np.array([0.6])) for mean in (-0.5, -1)]
    draws = [KnownValue(-0.3 + random.lognormal(mean, 0.6, 200_000)) for mean in (-0.5, -1)]
    assert region.expected_gain(beliefs)[0] == pytest.approx(
        region.expected_gain(draws).mean(), rel=0.01
    )


@pytest.fixture
def observations():
    random = np.random.default_rng(0)
    x = random.random((30, 4)).astype(np.float32)
    return x, np.sin(4 * x[:, 0], dtype=float) + x[:, 1] + 0.05 * random.normal(size=30)


def test_the_gradient_of_the_settings(observations):
    process = GaussianProcess(np.array([0, 0, 1, 2]), doubts=[0, 0])
    x, y, rng = observations[0].astype(float), observations[1], np.random.default_rng(1)
    free = rng.normal(size=len(process._prior)) / 2
    given = x, y, rng.normal(size=(len(y), 2)), rng.random(len(y)) / 10
    numeric = optimize.approx_fprime(free, lambda at: process._misfit(at, *given)[0], 1e-6)
    assert process._misfit(free, *given)[1] == pytest.approx(numeric, abs=0.01)


def test_predictions_equal_scikit_learns(observations):
    x, y = observations
    process = GaussianProcess(np.arange(4))
    process.tune(x[:25], y[:25])
    process.fit(x[:25], y[:25], x[:0])
    belief = process.predict(x[25:])
    size, slope, noise = np.exp(process._settings[:3])
    scaled = (x - x[:25].mean(0)) * np.sqrt(process._weights(process._settings))
    kernel = size * kernels.Matern(nu=2.5) + slope * kernels.DotProduct(sigma_0=1e-9)
    logs = np.log(y[:25] - belief.floor)
    level, scale = logs.mean() + PESSIMISM * logs.std(), logs.std()
    theirs = GaussianProcessRegressor(kernel, alpha=noise, optimizer=None)
    mean, deviation = theirs.fit(scaled[:25], (logs - level) / scale).predict(scaled[25:], True)
    assert belief.mean == pytest.approx(level + scale * mean, abs=3e-3)
    assert belief.deviation == pytest.approx(scale * deviation, abs=3e-3)


def bayes_after(count, space, loss, seed=0):
    bayes = started(Bayes(), Problem(as_space(space), Goal(minimize=["loss"]), {}, seed))
    for _ in range(count):
        candidate = bayes.problem.draw()
        bayes.problem.take(candidate)
        bayes.tell(candidate, bayes.problem.judged(TrialResult({"loss": loss(candidate.config)})))
    return bayes


def test_pending_candidates_push_the_next_ones_away():
    def closest_pair(seed, forget):
        space = {name: tune.uniform(0, 1) for name in "xy"}
        bayes = bayes_after(12, space, lambda c: np.sin(9 * c["x"]) + np.sin(9 * c["y"]), seed)
        points = []
        for _ in range(4):
            points.append(list(propose(bayes).config.values()))
            if forget:
                bayes._pending.clear()
        return min(np.hypot(*np.subtract(a, b)) for a in points for b in points if a != b)

    ratios = [closest_pair(seed, False) / closest_pair(seed, True) for seed in range(7)]
    assert np.median(ratios) > 3


def test_it_learns_from_thousands_of_results_in_a_space_of_1e20():
    space = {f"x{i}": tune.choice(list("abcdefghij")) for i in range(20)}
    bayes = bayes_after(2000, space, lambda config: -list(config.values()).count("c"))
    assert max(list(propose(bayes).config.values()).count("c") for _ in range(10)) >= 10


def test_the_scale_of_values_does_not_matter():
    def proposal(scale):
        space = {"x": tune.uniform(0, 1)}
        bayes = bayes_after(15, space, lambda config: scale * (config["x"] - 0.3) ** 2)
        with np.errstate(invalid="raise", over="raise", divide="raise"):
            return propose(bayes).config["x"]

    assert [proposal(1e-12), proposal(1e30)] == pytest.approx([proposal(1)] * 2, abs=1e-3)
    assert 0 <= proposal(0) <= 1
