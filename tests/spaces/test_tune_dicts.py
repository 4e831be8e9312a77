import json
import random

import numpy as np
import pytest
from ray import tune
from scipy import stats

from raynas import InputError
from raynas.spaces.space import as_space

CONTINUOUS = [tune.uniform(-2, 5), tune.loguniform(1e-5, 1), tune.randn(3, 2)]
DISCRETE = [
    tune.quniform(0.1, 0.7, 0.1),
    tune.qloguniform(0.5, 4, 0.5),
    tune.randint(-2, 5),
    tune.qrandint(3, 20, 4),
    tune.qrandint(3, 9, 1),
    tune.lograndint(1, 9),
    tune.qlograndint(2, 16, 2),
    tune.choice([8, 2, 4.5]),
]
NESTED = {
    "optimizer": tune.choice(
        [
            {"name": "sgd", "lr": tune.uniform(1, 2), "momentum": tune.choice([0, 0.9])},
            {"name": "adam", "lr": tune.uniform(3, 4)},
            None,
        ]
    ),
    "widths": [tune.randint(1, 4), 7, tune.grid_search(["a", "b"])],
    "model": {"depth": tune.choice([tune.randint(1, 3), "auto"]), "kind": "mlp"},
    "double": tune.sample_from(lambda config: 2 * config["later"]),
    "later": tune.sample_from(lambda spec: spec.config.widths[0] + np.random.rand()),
    "below": tune.sample_from(lambda config: tune.uniform(0, config["widths"][0])),
    "noise": tune.qrandn(0, 1, 0.25),
    "constant": [1, 2],
}


def draws(space, count):
    space, rng = as_space(space), random.Random(0)
    return [space.sample(rng) for _ in range(count)]


def tunes(domain, count):
    return domain.sample(size=count, random_state=np.random.default_rng(0))


@pytest.mark.parametrize("domain", CONTINUOUS)
def test_continuous_domains_have_tunes_distribution(domain):
    ours = [candidate.config["x"] for candidate in draws({"x": domain}, 2000)]
    assert stats.ks_2samp(ours, tunes(domain, 2000)).pvalue > 0.01


@pytest.mark.parametrize("domain", DISCRETE)
def test_discrete_domains_have_tunes_values(domain):
    expected = {round(float(value), 9) for value in tunes(domain, 2000)}
    listed = [candidate.config["x"] for candidate in as_space({"x": domain}).everything()]
    assert sorted(listed) == sorted(expected)
    assert {candidate.config["x"] for candidate in draws({"x": domain}, 500)} == expected
    assert type(listed[0]) is type(domain.cast(listed[0]))


@pytest.mark.parametrize("domain", CONTINUOUS + DISCRETE)
def test_units_keep_order_and_lead_back_to_the_value(domain):
    space = as_space({"x": domain})
    (choice,) = space.choices
    genes = [choice.gene(unit) for unit in np.linspace(0, 1, 50).tolist()]
    values = [space.from_genes({"x": gene}).config["x"] for gene in genes]
    assert values == sorted(values)
    assert [choice.gene(choice.unit(gene)) for gene in genes] == pytest.approx(genes, rel=1e-6)


def test_nested_and_computed_values_are_plain():
    for candidate in draws(NESTED, 200):
        config, row = candidate.config, candidate.values
        assert json.loads(json.dumps(config)) == config
        assert config["double"] == 2 * config["later"]
        assert config["below"] <= config["widths"][0] <= config["later"]
        assert (config["constant"], config["model"]["kind"]) == ([1, 2], "mlp")
        assert row["widths/2"] == config["widths"][2]
        assert "constant" not in row
        if config["optimizer"] is None:
            assert row["optimizer"] is None
        else:
            sgd = row["optimizer/name"] == "sgd"
            assert (row["optimizer/lr"] <= 2) == sgd == ("optimizer/momentum" in row)


def test_a_row_a_config_and_genes_all_lead_back_to_the_candidate():
    space = as_space(NESTED)
    for candidate in draws(space, 200):
        row = json.loads(json.dumps(candidate.values))
        for again in (
            space.candidate(row),
            space.candidate(candidate.config),
            space.candidate(str(candidate)),
            space.from_genes(candidate.genes),
        ):
            assert (again.key, again.config) == (candidate.key, candidate.config)


def test_options_keep_their_identity_and_type():
    options = [lambda: 1, lambda: 2, True, 1, "1", None, (1, 2), float("inf"), np.int64(7)]
    space = as_space({"x": tune.choice([*options, 1])})
    candidates = list(space.everything())
    assert all(c.config["x"] is option for c, option in zip(candidates, options, strict=True))
    for candidate in candidates:
        row = json.loads(json.dumps(candidate.values, allow_nan=False))
        assert space.candidate(row).config["x"] is candidate.config["x"]


def test_only_numbers_are_ordered():
    space = as_space(
        {"n": tune.choice([4, 1]), "s": tune.choice([1, "a"]), "b": tune.choice([True, False])}
    )
    assert [choice.ordered for choice in space.choices] == [True, False, False]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"noise": 0.3}, r"noise: 0.3 is not in normal\(0, 1\) in steps of 0.25"),
        ({"widths/0": 4}, r"widths/0: 4 is not in 1..3"),
        ({"optimizer": {"name": "adam", "lr": 1.5}}, "optimizer: no option has.*not in 3..4"),
        ({"noice": 0}, "Did you mean 'noise'"),
    ],
)
def test_a_value_outside_the_dict_is_named(given, message):
    with pytest.raises(InputError, match=message):
        as_space(NESTED).candidate(given, random.Random(0))


def test_empty_and_circular_domains_are_refused():
    with pytest.raises(InputError, match="x: the range"):
        as_space({"x": tune.randint(3, 3)})
    with pytest.raises(InputError, match="x has no options"):
        as_space({"x": tune.choice([])})
    with pytest.raises(InputError, match="depends on its own value"):
        draws({"x": tune.sample_from(lambda config: config["x"])}, 1)
