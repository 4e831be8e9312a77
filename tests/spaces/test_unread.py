"""Under trials that score the network alone, other choices would only repeat rows."""

import random

import pytest
import torch
from ray import tune
from torch import nn

from raynas import Grid, InputError, Search, Stage, space
from trials import Data, Proxy, Subnet, Supernet, Train


@space
def mlp(choose, shape, classes):
    yield Stage("hidden", nn.Linear, shape[0], width := choose("width", [2, 4]))
    yield Stage("head", nn.Linear, width, classes)


DATA = Data((torch.randn(60, 3), torch.arange(60) % 2))
TRIALS = {"loss": Subnet(DATA, weights=Supernet(1)), "snip": Proxy(DATA, "snip")}
BITS = {"bytes": lambda config: config["width"] * config["bits"]}


def run(hyper, metric="loss", **more):
    search = Search(mlp() | hyper, TRIALS[metric], minimize=metric, strategy=Grid(), **more)
    return search.run("run", inline=True)


@pytest.mark.parametrize("metric", TRIALS)
@pytest.mark.parametrize(
    ("hyper", "more"),
    [
        ({"lr": tune.loguniform(0.01, 1)}, {}),
        ({"lr": tune.choice([0.1, 0.2])}, {"finish": Train(DATA, 1)}),
        ({"bits": tune.choice([4, 8]), "lr": tune.choice([0.1, 0.2])}, {"costs": BITS}),
        ({"lr": tune.sample_from(lambda _: random.random())}, {}),
    ],
)
def test_a_choice_that_nothing_reads_is_refused(hyper, more, metric):
    with pytest.raises(InputError, match="nothing reads the choice lr"):
        run(hyper, metric, **more)


def test_a_choice_that_a_cost_reads_is_searched():
    rows = run({"bits": tune.choice([4, 6])}, costs=BITS).rows
    assert sorted(row["bytes"] for row in rows) == [8, 12, 16, 24]


@pytest.mark.slow
def test_values_that_follow_from_the_network_reach_the_finalists():
    hyper = {"lr": tune.sample_from(lambda config: config["width"] / 100), "schedule": "constant"}
    results = run(hyper, finish=Train(DATA, 1))
    assert len(results.rows) == 2
    assert {row["width"]: row["last_lr"] for row in results.final} == {2: 0.02, 4: 0.04}
