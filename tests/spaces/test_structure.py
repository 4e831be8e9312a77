"""Features of a network's graph, and networks that compute the same function."""

import json
import math
import random

import pytest
import torch
from ray import tune
from torch import nn

from raynas import Search, Stage, space
from raynas.spaces.structure import FEATURES
from raynas.spaces.twins import Twins
from searchspaces import macro, nasbench201
from trials import Subnet, Supernet, digits

CELLS = nasbench201(shape=(3, 8, 8), width=4, cells=1)
SHORT = {"-": "none", "s": "skip_connect", "1": "nor_conv_1x1", "3": "nor_conv_3x3"}
SHORT["p"] = "avg_pool_3x3"


def cell(text):
    """The edges in the order 01, 02, 12, 03, 13, 23."""
    return CELLS.candidate("|{}~0|+|{}~0|{}~1|+|{}~0|{}~1|{}~2|".format(*map(SHORT.get, text)))


def features(text):
    return dict(zip(FEATURES, Twins(CELLS).structure(cell(text)).features, strict=True))


def test_the_features_of_a_cell_worked_out_by_hand():
    """Around three cells are a stem, a head, and two reductions with paths of 1 and 2 layers."""
    found = features("3-1s-p")  # A skip beside 3x3, 1x1 and pooling.
    assert (found["shortest path"], found["longest path"]) == (2 + 2, 2 + 4 + 3 * 2)
    assert found["paths"] == pytest.approx(math.log(2**5))
    assert (found["fewest poolings"], found["live poolings"]) == (0, 3 + 2)
    assert found["live MACs"] == CELLS.cost(cell("3-1s-p").config)["macs"]
    assert found["bottleneck"] == 4
    growth = features("---3--")["receptive field"] - features("---1--")["receptive field"]
    assert growth == 2 / 8 + 2 / 4 + 2 / 2
    assert features("33-s--")["live MACs"] == CELLS.cost(cell("---s--").config)["macs"]
    assert Twins(CELLS).structure(cell("333---")).features is None


def test_live_macs_are_those_of_the_layers_that_autograd_connects():
    twins, rng = Twins(CELLS), random.Random(0)
    for _ in range(25):
        candidate = CELLS.sample(rng)
        network, calls = CELLS.build(candidate.config).eval(), []
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                layer.requires_grad_(False)
                layer.register_forward_hook(lambda *call, calls=calls: calls.append(call))
        output = network.requires_grad_(False)(torch.randn(1, 3, 8, 8, requires_grad=True))
        found = twins.structure(candidate).features
        if not output.requires_grad:
            assert found is None
            continue
        reached = [(layer, y) for layer, _, y in calls if y.requires_grad]
        slopes = torch.autograd.grad(output.sum(), [y for _, y in reached], allow_unused=True)
        live = [pair for pair, slope in zip(reached, slopes, strict=True) if slope is not None]
        macs = sum(y.numel() * layer.weight[0].numel() for layer, y in live)
        assert found[FEATURES.index("live MACs")] == macs


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("---3--", "s---3-", True),
        ("---3--", "-3---s", True),
        ("---3--", "1pp3--", True),  # Those edges lead nowhere.
        ("---3--", "--33-3", True),  # These read zeros.
        ("3--s1-", "-3-s-1", True),
        ("---3--", "---1--", False),
        ("3---1-", "1---3-", False),
        ("---s--", "s--ss-", False),  # x and x + x.
        ("3-s-11", "33--11", False),  # One layer with two readers, and two layers.
    ],
)
def test_which_cells_are_twins(one, other, same):
    assert Twins(CELLS).are_twins(cell(one), cell(other)) == same


def test_twins_are_the_rows_that_nas_bench_macro_trained_once(tables):
    """Su et al. trained 3,969 networks, and copied their results to the others."""
    table = json.loads((tables / "nas-bench-macro_cifar10.json").read_text())
    networks, groups = macro(), {}
    twins = Twins(networks)
    for candidate in networks.everything():
        scores = groups.setdefault(twins.function(candidate), set())
        scores.add(tuple(table[candidate.arch]["test_acc"]))
    assert (len(groups), max(map(len, groups.values()))) == (3969, 1)


@space
def stack(choose, shape=(64,), classes=10):
    yield Stage("flat", nn.Flatten)
    for layer in range(3):
        if choose(f"layer{layer}", [False, True]):
            yield Stage(f"fc{layer}", nn.Linear, 64, 64)
    yield Stage("head", nn.Linear, 64, classes)


def evaluated(networks, trial=lambda config: {"accuracy": 1}, **more):
    search = Search(networks, trial, maximize="accuracy", **more)
    return search.run(f"run{random.random()}", inline=True)


def test_the_default_search_trains_each_function_once():
    results = evaluated(stack())
    assert sorted(row["params"] // 4000 for row in results.rows) == [0, 1, 2, 3]
    assert results.history.reason.endswith("or computes the same as one that has")
    assert len(evaluated(stack() | {"lr": tune.choice([1, 2])}).rows) == 8
    named = [
        dict.fromkeys(["layer0", "layer1", "layer2"], False) | {f"layer{i}": True} for i in (0, 1)
    ]
    assert len(evaluated(stack(), first=named).rows) == 5


def test_with_shared_weights_twins_are_different_networks():
    trial = Subnet(digits(), weights=Supernet(1), calibrate=0)
    assert len(evaluated(stack(shape=(1, 8, 8)), trial).rows) == 8


def test_a_twin_that_costs_less_is_still_evaluated():
    costs = {"price": lambda config: config["layer0"] + config["layer1"]}
    first = [{"layer0": True, "layer1": False, "layer2": False}]
    rows = evaluated(stack(), costs=costs, minimize="price", first=first).rows
    assert any(row["layer2"] and not row["price"] for row in rows)


class Noisy(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.rate = rate

    def forward(self, x):
        return x + self.rate * torch.randn_like(x) if self.training else x


def scaled(gain):
    layer = nn.Linear(4, 4)
    nn.init.normal_(layer.weight, std=gain)
    return layer


class Through(nn.Module):
    """It changes its result through a view, where the recorder cannot follow."""

    def __init__(self, activation):
        super().__init__()
        self.activation = activation

    def forward(self, x):
        y = x.clone()
        y[:, :2].add_(self.activation(x[:, 2:]))
        return y


def test_what_the_graph_does_not_show_makes_no_twins():
    @space
    def hidden(choose, shape=(4,)):
        choose("for_the_trial", [0, 1])
        yield Stage("noise", Noisy, choose("rate", [0.1, 0.2]))
        yield Stage("fc", scaled, choose("gain", [1, 2]))
        yield Stage("view", Through, torch.tanh if choose("tanh", [0, 1]) else torch.sin)

    assert len(evaluated(hidden()).rows) == 16


def test_no_proposal_has_layers_that_lead_nowhere():
    rows = evaluated(CELLS, lambda config: {"accuracy": len(str(config))}, samples=20).rows
    twins = Twins(CELLS)
    structures = [twins.structure(CELLS.candidate(row)) for row in rows]
    assert len({found.function for found in structures}) == 20
    assert not any(found.dead for found in structures if found.features)
