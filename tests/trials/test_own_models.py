"""Frozen, pruned and reparametrised layers, through every way to train and to export."""

import cloudpickle
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from raynas import Grid, Search, Stage, space, stats
from raynas.networks.export import export
from searchspaces import shrink
from trials import Data, Proxy, Subnet, Supernet, Train
from trials.supernet.shared_weights import SharedWeights, initial_weights

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")

SHAPE = (1, 4, 4)
X = torch.randn(120, *SHAPE, generator=torch.Generator().manual_seed(0)) + 2
Y = (X[:, 0, 0, 0] > 2).long()
DATA = Data((X[:80], Y[:80]), valid=(X[80:], Y[80:]))


class Frozen(nn.Sequential):
    """As detection backbones freeze their stem. None of its methods returns the module."""

    def __init__(self):
        super().__init__(nn.Conv2d(1, 8, 1), nn.BatchNorm2d(8), nn.ReLU())
        with torch.no_grad():
            for tensor in self.state_dict().values():
                tensor.fill_(1)

    def train(self, mode=True):
        super().train(mode)
        self[1].eval()
        self.requires_grad_(False)

    def to(self, *args, **kwargs):
        super().to(*args, **kwargs)


def rest(width, classes=2):
    layers = nn.Conv2d(8, width, 1), nn.BatchNorm2d(width), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16 * width, classes))


@space
def networks(choose, shape, classes):
    yield Stage("stem", Frozen)
    yield Stage("rest", rest, choose("width", [8, 16]))


def assert_frozen_and_scored(results, row):
    network = results.model(row)
    conv, norm, _, other = (
        m for m in network.modules() if isinstance(m, nn.Conv2d | nn.BatchNorm2d)
    )
    assert all(x.eq(1).all() for m in (conv, norm) for x in m.state_dict().values())
    assert other.running_mean.any()
    with torch.no_grad():
        loss = nn.functional.cross_entropy(network(X[80:]), Y[80:])
    assert row["loss"] == pytest.approx(float(loss), rel=1e-3)
    network.train()
    assert (norm.training, other.training) == (False, True)


@pytest.mark.parametrize("finetune", [0, 2])
@pytest.mark.parametrize("kind", ["stages", "shrink"])
@pytest.mark.slow
def test_frozen_layers_stay_through_supernet_calibration_and_finalists(kind, finetune):
    model = nn.Sequential(Frozen(), rest(16))
    search = Search(
        networks() if kind == "stages" else shrink(model, shape=SHAPE),
        Subnet(DATA, weights=Supernet(2, batch=16), finetune=finetune),
        minimize=["loss", "macs"],
        strategy=Grid(),
        finish=Train(DATA, 1, inherit=True),
    )
    results = search.run("run", inline=True)
    assert results.final
    for row in results.final:
        assert_frozen_and_scored(results, row)
    searched = Search(search.space, search.trial, minimize=["loss", "macs"], strategy=Grid())
    results = searched.run("other", inline=True)
    for row in results.front:
        assert_frozen_and_scored(results, row)
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_a_model_whose_methods_return_nothing_is_trained_counted_and_scored():
    class Net(Frozen):
        def __init__(self, _):
            super().__init__()
            self.append(rest(8))

        def train(self, mode=True):
            super().train(mode)
            self[3].requires_grad_(True)

    results = Search({}, Train(DATA, 1, model=Net), minimize="loss").run("run", inline=True)
    assert_frozen_and_scored(results, results.best)
    assert stats(Net(None), shape=SHAPE).macs == 16 * 8 + 16 * 64 + 128 * 2
    rows = Search(networks(), Proxy(DATA), maximize="snip").run("proxy", inline=True).rows
    assert [row["status"] for row in rows] == ["ok", "ok"]


def test_a_layer_that_only_some_networks_freeze_learns_from_the_others():
    @space
    def either(choose):
        yield Stage(
            "fc", lambda on: nn.Linear(2, 2).requires_grad_(on), choose("on", [True, False])
        )

    shared = SharedWeights(family := either().family, initial_weights(family), torch.device("cpu"))
    for trains in (True, False):
        assert shared.forward(lambda _, on=trains: on, torch.ones(2)).requires_grad == trains


@pytest.mark.slow
def test_a_new_head_is_trained_in_place_of_a_frozen_and_pruned_one():
    model = nn.Sequential(nn.Conv2d(1, 8, 1), rest(16, classes=5))
    prune.l1_unstructured(model[1][-1], "weight", 0.5)
    search = Search(
        shrink(model.requires_grad_(False), shape=SHAPE),
        Subnet(DATA, weights=Supernet(1)),
        minimize="loss",
        samples=1,
    )
    results = search.run("run", inline=True)
    trained = [x for x in results.model(results.best).parameters() if x.requires_grad]
    assert sorted(tuple(x.shape) for x in trained) == [(2,), (2, 256)]
    head = [m for m in results.model(results.best).modules() if isinstance(m, nn.Linear)]
    assert head[0].weight.all()


CHANGES = {
    "prune": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
    "parametrize": parametrizations.weight_norm,
}


@pytest.mark.parametrize("kind", ["model", "shrink"])
@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.slow
def test_a_reparametrised_layer_is_trained_and_exported(name, kind, tmp_path):
    model = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), rest(16))
    CHANGES[name](model[0])
    before = model[0].weight.detach().clone()
    if kind == "model":
        search = Search({}, Train(DATA, 2, model=lambda _: model), minimize="loss")
    else:
        sent = cloudpickle.loads(cloudpickle.dumps(shrink(model, shape=SHAPE)))  # As to a worker.
        search = Search(sent, Subnet(DATA, weights=Supernet(2)), minimize="loss", samples=1)
    results = search.run("run", inline=True)
    network = results.model(results.best)
    weight = next(m for m in network.modules() if isinstance(m, nn.Conv2d)).weight.detach()
    assert not torch.equal(weight.flatten().sort()[0], before.flatten().sort()[0])
    assert int(weight.eq(0).sum()) == (36 if name == "prune" else 0)
    for suffix in (".pt", ".pt2", ".onnx")[: 3 if kind == "model" else 2]:
        forward, _ = export(network, X[:4], tmp_path / f"network{suffix}", {})
        with torch.no_grad():
            loss = nn.functional.cross_entropy(forward(X[80:]), Y[80:])
        assert results.best["loss"] == pytest.approx(float(loss), rel=1e-3)
