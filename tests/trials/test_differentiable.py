import itertools
import math
import random
from pathlib import Path

import pytest
import torch
from ray import tune
from torch import nn

from raynas import InputError, Search, Stage, space
from raynas.networks.weight_files import read_weights
from searchspaces import darts, macro, nasbench201, nats_size, ofa
from searchspaces.darts_cells.families import darts_edges
from trials import Data, Differentiable, Lookup
from trials.data.split import CPU
from trials.differentiable.mixture import Mixture
from trials.differentiable.relaxation import Relaxation
from trials.differentiable.strategy import likeliest
from trials.supernet.shared_weights import SharedWeights, initial_weights

METHODS = pytest.mark.parametrize("method", ["darts", "gdas"])


def layer(kind):
    if kind == "blind":
        return nn.Dropout(1.0)
    hidden = 512 if kind == "large" else 32
    return nn.Sequential(nn.ReLU(inplace=True), nn.Linear(32, hidden), nn.Linear(hidden, 32))


@space
def chain(choose, shape, classes):
    yield Stage("flat", nn.Flatten)
    yield Stage("stem", nn.Linear, math.prod(shape), 32)
    for place in range(2):
        kind = choose(f"layer{place}", ["blind"] * place + ["large", "small"])
        yield Stage(f"layer{place}_{kind}", layer, kind)
    yield Stage("head", nn.Linear, 32, classes)


def proposed(family, strategy, samples=3, out="run", **more):
    search = Search(
        family, lambda c: {"x": 1}, strategy=strategy, maximize="x", samples=samples, **more
    )
    return [row["arch"] for row in search.run(out, inline=True).rows]


@pytest.fixture
def own(data):
    return chain(shape=data.shape, classes=10)


@pytest.fixture
def few(data):
    return Data(data.train.rows(torch.arange(128)), data.valid)


@METHODS
@pytest.mark.slow
def test_a_layer_that_loses_the_input_loses_its_weight(data, own, method):
    archs = proposed(own, Differentiable(data, 30, method, arch_lr=0.01), samples=20)
    assert len(set(archs)) == len(archs) == 6
    assert "blind" not in archs[0]
    assert (
        read_weights(Path("run/differentiable.safetensors"))["arch/logits"][2:].softmax(0)[0] < 0.2
    )


@METHODS
@pytest.mark.parametrize(("cost", "spared"), [("macs", "large"), ("price", "small")])
@pytest.mark.slow
def test_the_penalty_steers_from_what_costs(data, own, method, cost, spared):
    strategy = Differentiable(data, 5, method, penalty=2, cost=cost)
    costs = {"price": lambda config: 1 + 9 * [*config.values()].count("small")}
    narrowed = own.only(layer0=["large", "small"], layer1=["large", "small"])
    assert spared not in proposed(narrowed, strategy, costs=costs)[0]


@pytest.mark.slow
def test_it_goes_on_after_an_interruption_and_keeps_to_limits(data, own, monkeypatch, capsys):
    strategy, limit = Differentiable(data, 3, "gdas"), {"at_most": {"macs": 10_000}}
    whole = proposed(own, strategy, 9, "a/run", **limit)
    assert len(whole) == 2
    epoch = Relaxation._epoch

    def interrupted(self, shared, loop, number):
        if number == 2:
            raise KeyboardInterrupt
        return epoch(self, shared, loop, number)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Relaxation, "_epoch", interrupted)
        proposed(own, strategy, 1, "b/run", **limit)
    proposed(own, strategy, 1, "b/run", **limit)
    assert "going on after epoch 2" in capsys.readouterr().err
    assert proposed(own, strategy, 9, "b/run", **limit) == whole
    assert "Training" not in capsys.readouterr().err
    a, b = (read_weights(Path(top, "run/differentiable.safetensors")) for top in "ab")
    assert torch.equal(a["arch/logits"], b["arch/logits"])


@pytest.mark.parametrize(
    "make",
    [
        lambda: macro(width=4),
        lambda: nasbench201(width=4, cells=2),
        lambda: space(darts_edges)(width=4, cells=3),
    ],
    ids=["macro", "nasbench201", "darts"],
)
def test_a_mixture_with_all_weight_on_one_network_is_that_network(make):
    family, rng = make().family.fitted((3, 8, 8), 10), random.Random(0)
    mixture, shared = Mixture(family), SharedWeights(family, initial_weights(family), CPU)
    genes = {name: rng.randrange(c.size) for name, c in mixture.choices.items()}
    inputs = torch.randn(4, 3, 8, 8)
    wanted = shared.forward(lambda choice: choice.options[genes[choice.name]], inputs)
    weights = {name: torch.eye(c.size)[genes[name]] for name, c in mixture.choices.items()}
    gates = {name: (gene, torch.ones(())) for name, gene in genes.items()}
    torch.testing.assert_close(mixture.mixed(weights, inputs, shared.run), wanted)
    torch.testing.assert_close(mixture.sampled(gates, inputs, shared.run), wanted)


@METHODS
@pytest.mark.slow
def test_a_table_judges_the_result(few, tables, method):
    trial = Lookup(tables / "nas-bench-macro_cifar10.json")
    strategy = Differentiable(few, 1, method)
    search = Search(macro(width=4), trial, strategy=strategy, maximize="accuracy", samples=2)
    first, second = (row["arch"] for row in search.run("run", inline=True).rows)
    assert sum(a != b for a, b in zip(first, second, strict=True)) == 1


def test_darts_gives_each_nodes_two_strongest_edges(few):
    ops = ["skip_connect", "dil_conv_3x3"]
    family = darts(width=4, cells=3, ops=ops).only(reduce5_inputs=["3+2"])
    (arch,) = proposed(family | {"lr": tune.uniform(0, 1)}, Differentiable(few, 1), samples=1)
    logits = read_weights(Path("run/differentiable.safetensors"))["arch/logits"].view(28, 3)
    strength, op = logits.softmax(1)[9:14, 1:].max(1)  # The edges into the normal cell's node 5.
    a, b = sorted(strength.topk(2).indices.tolist())
    found = family.parse(arch)
    wanted = {"inputs": f"{a}+{b}", "first": ops[op[a]], "second": ops[op[b]]}
    assert {part: found[f"normal5_{part}"] for part in wanted} == wanted
    assert found["reduce5_inputs"] == "3+2"


def test_networks_come_once_each_from_the_most_likely_down():
    rng = random.Random(0)
    factors = [[(rng.random(), {name: at}) for at in range(rng.randint(1, 4))] for name in "abcde"]
    every = sorted(itertools.product(*factors), key=lambda ways: -sum(log for log, _ in ways))
    wanted = [{k: x for _, way in ways for k, x in way.items()} for ways in every]
    assert list(likeliest(factors)) == wanted


@space
def pooled(choose, shape, classes):
    yield Stage("pool", nn.MaxPool2d, choose("size", [1, 2]))
    yield Stage("mean", nn.AdaptiveAvgPool2d, 1)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (nats_size, "width0 and width1 both change the stage layer1"),
        (ofa, "some choices decide whether others exist"),
        (pooled, "the options of size give different shapes"),
        (lambda: {"x0": tune.uniform(0, 1)}, "needs a space of networks"),
    ],
)
def test_other_spaces_are_refused_with_the_reason(make, reason):
    data = Data((torch.zeros(20, 3, 32, 32), torch.arange(20) % 2))
    family = pooled(shape=data.shape, classes=2) if make is pooled else make()
    with pytest.raises(InputError, match=reason):
        proposed(family, Differentiable(data, 1))


def test_check_counts_its_training_and_writes_nothing(cli, write):
    write("""
        from raynas import Search
        from searchspaces import macro
        from trials import Differentiable, Proxy, digits
        strategy = Differentiable(digits(), 1, "gdas", batch=256)
        search = Search(macro(width=4), Proxy(digits()), strategy=strategy, maximize="nwot")
    """)
    assert "for the strategy's training, then" in cli("check", "config.py").out
    assert not Path("runs").exists()
