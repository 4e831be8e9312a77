"""Other libraries' search spaces, and domains where they would not be searched."""

import argparse
import collections
import dataclasses
import functools
import random
import types

import numpy as np
import optuna
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from ray import tune
from scipy import stats

from raynas import InputError
from raynas.spaces.space import as_space


def ours(given, count):
    space, rng = as_space({"x": given}), random.Random(0)
    return [space.sample(rng).config["x"] for _ in range(count)]


def theirs(given, count):
    if hasattr(given, "rvs"):
        return given.rvs(count, random_state=0).tolist()
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    return [study.ask({"x": given}).params["x"] for _ in range(count)]


@pytest.mark.parametrize(
    "given",
    [
        FloatDistribution(-1, 3),
        FloatDistribution(1e-4, 1, log=True),
        IntDistribution(1, 1000, log=True),
        stats.uniform(2, 3),
        stats.loguniform(1e-3, 10),
        stats.norm(3, 2),
    ],
)
def test_a_range_is_drawn_as_its_library_draws_it(given):
    assert stats.ks_2samp(ours(given, 1000), theirs(given, 1000)).pvalue > 0.01


@pytest.mark.parametrize(
    "given",
    [
        IntDistribution(-1, 3),
        IntDistribution(1, 4, log=True),
        IntDistribution(4, 16, step=4),
        IntDistribution(3, 9, step=2),
        IntDistribution(5, 5),
        FloatDistribution(0, 0.3, step=0.1),
        FloatDistribution(1, 3, step=1),
        FloatDistribution(0.05, 0.45, step=0.1),
        CategoricalDistribution([2, 0.5, 7]),
        stats.randint(2, 6),
    ],
)
def test_steps_and_options_have_their_librarys_values(given):
    expected = sorted({round(value, 9) for value in theirs(given, 200)})
    listed = sorted(candidate.config["x"] for candidate in as_space({"x": given}).everything())
    assert listed == expected
    assert list(map(type, listed)) == list(map(type, expected))


def test_a_plain_tuner_gets_tunes_domains():
    params = as_space({"a": {"b": [IntDistribution(1, 2)]}}).params
    assert set(params["a"]["b"][0].sample(size=100)) == {1, 2}


def foreign(module):
    return type("Real", (), {"__module__": module})()


@pytest.mark.parametrize(
    ("given", "name"),
    [
        (stats.expon(), "expon from SciPy"),
        (stats.loguniform(1, 10, loc=5), "loguniform from SciPy"),
        (stats.Normal(), "from SciPy"),
        (foreign("hyperopt.pyll.base"), "Hyperopt"),
        (foreign("skopt.space.space"), "Real from scikit-optimize"),
        (foreign("ConfigSpace.hyperparameters.uniform_float"), "ConfigSpace"),
        ({"_type": "choice", "_value": [1, 2]}, "NNI"),
    ],
)
def test_other_distributions_are_refused_by_name(given, name):
    with pytest.raises(InputError, match=f"a/x: .*{name}"):
        as_space({"a": {"x": given}})


@dataclasses.dataclass(slots=True)
class Slotted:
    lr: object


HOLDERS = [
    Slotted,
    collections.namedtuple("Pair", "lr"),
    lambda x: argparse.Namespace(inner=types.SimpleNamespace(rates=[x])),
    lambda x: collections.deque([x]),
    lambda x: collections.UserDict(lr=x),
    lambda x: types.MappingProxyType({"lr": x}),
    lambda x: functools.partial(dict, lr=x),
    lambda x: np.array([x, None]),
]


@pytest.mark.parametrize("hold", HOLDERS)
def test_a_domain_inside_another_object_is_refused(hold):
    for domain in (tune.uniform(0, 1), tune.grid_search([1, 2]), FloatDistribution(0, 1)):
        for given in (hold(domain), tune.choice([hold(domain), None])):
            with pytest.raises(InputError, match=r"x: this \w+ holds a value to search"):
                as_space({"x": given})
    assert ours(constant := hold(0.1), 1)[0] is constant


def test_sets_are_refused_and_ordered_dicts_searched():
    with pytest.raises(InputError, match="this set holds"):
        as_space({"x": {tune.uniform(0, 1)}})
    assert {x["n"] for x in ours(collections.OrderedDict(n=tune.choice([1, 2])), 30)} == {1, 2}


@pytest.mark.parametrize("grid", [tune.grid_search([1, 2]), {"a": [tune.grid_search([1, 2])]}])
def test_a_grid_that_sample_from_returns_is_refused(grid):
    with pytest.raises(InputError, match=r"x: .*would not be swept"):
        ours(tune.sample_from(lambda _: grid), 1)
