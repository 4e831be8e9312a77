"""Copies of modules that `copy.deepcopy` refuses or gets wrong."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from raynas.networks.modules import copy_module, held_in_eval, hold_in_eval

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")


def keep_output(layer):
    layer.seen = {"last": [layer(torch.ones(1, 4))]}


CHANGES = {
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
    "prune": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "parametrize": parametrizations.spectral_norm,
    "kept output": keep_output,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_copy_computes_the_same_and_trains_alone(name):
    CHANGES[name](layer := nn.Linear(4, 4))
    x = torch.randn(3, 4)
    expected = layer.eval()(x)
    copied = copy_module(layer)
    assert torch.equal(copied(x), expected)
    copied(x).sum().backward()
    torch.optim.SGD(copied.parameters(), 0.1).step()
    assert not torch.equal(copied(x), expected)
    assert torch.equal(layer(x), expected)


def test_views_and_closures_follow_the_copy():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.encode, self.norm = nn.Linear(4, 2, bias=False), nn.LayerNorm(4)
            self.decoder = self.encode.weight.T
            self.finish = lambda x: self.norm(x)

        def forward(self, x):
            return self.finish(nn.functional.linear(self.encode(x), self.decoder))

    model, x = Tied(), torch.randn(3, 4)
    copied = copy_module(model)
    for network in (copied, model):
        for _ in range(2):
            network.zero_grad()
            (network(x) - x).square().sum().backward()
            torch.optim.SGD(network.parameters(), 0.1).step()
    assert all(map(torch.allclose, copied.parameters(), model.parameters()))


def test_a_layer_held_in_eval_is_found_also_in_a_copy():
    network = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2)).eval()
    hold_in_eval(network[1])
    copied = copy_module(network)
    assert held_in_eval(copied) == {copied[1]}
    assert not any(layer.training for layer in copied.modules())
