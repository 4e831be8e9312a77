"""Attention and recurrent layers of a searched width. torch's own layers give the right values."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from raynas import Grid, Search, Stage, space
from raynas.spaces.tensors import load_slices
from trials import Data, Subnet, Train
from trials.supernet.shared_weights import SharedWeights, initial_weights

CPU = torch.device("cpu")
RECURRENT = {
    "lstm": lambda width: nn.LSTM(3, width, 2, bidirectional=True),
    "projected": lambda width: nn.LSTM(3, width, 2, bidirectional=True, proj_size=width // 2),
    "gru": lambda width: nn.GRU(3, width, 3, bidirectional=True),
    "rnn": lambda width: nn.RNN(3, width, 2, bidirectional=True),
    "lstm cell": lambda width: nn.LSTMCell(3, width),
    "gru cell": lambda width: nn.GRUCell(3, width),
}


def family_of(make):
    @space
    def layers(choose):
        yield Stage("layer", make, choose("width", [4, 8]))

    return layers().family


@pytest.mark.parametrize("name", RECURRENT)
def test_a_narrow_recurrent_layer_is_the_wide_one_with_its_other_units_silent(name):
    shared = SharedWeights(family := family_of(RECURRENT[name]), initial_weights(family), CPU)
    x = torch.randn(5, 3)
    narrow = shared.forward(lambda _: 4, x)
    narrow = narrow[0] if isinstance(narrow, tuple) else narrow
    narrow.sum().backward()
    wide = RECURRENT[name](8)
    # A unit whose weights are all zero stays at zero. Those in use are those with a gradient.
    wide.load_state_dict({k[6:]: x * (x.grad != 0) for k, x in shared.tensors.items()})
    if "cell" in name:  # From a state of zeros, these have no gradient and no effect.
        assert not wide.weight_hh.any()
    expected = wide(x)[0] if name != "gru cell" else wide(x)
    halves = expected.chunk(1 if "cell" in name else 2, 1)
    used = torch.cat([half.chunk(2, 1)[0] for half in halves], 1)
    assert torch.allclose(narrow, used, atol=1e-6)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer,
        lambda layer: prune.identity(layer, "in_proj_weight"),
        lambda layer: parametrizations.weight_norm(layer, "in_proj_weight"),
    ],
)
def test_query_key_and_value_each_come_from_their_own(change):
    wide, narrow = (change(nn.MultiheadAttention(width, 2)) for width in (8, 4))
    nn.init.normal_(wide.in_proj_bias)
    load_slices(narrow, weights := wide.state_dict())
    fused = [name for name in weights if "in_proj" in name]
    for name in fused:
        for part, whole in zip(
            narrow.state_dict()[name].chunk(3), weights[name].chunk(3), strict=True
        ):
            assert torch.equal(part, whole[:4, :4] if part.ndim == 2 else whole[:4])
    assert len(fused) >= 2


def test_one_direction_takes_the_forward_half_of_two():
    @space
    def either(choose):
        both = choose("both", [False, True])
        yield Stage("rnn", nn.GRU, 3, 4 if both else 6, 2, bidirectional=both)

    weights = initial_weights(either().family)
    whole = weights["rnn.weight_ih_l1"].view(3, 6, 2, 6)
    for both, expected in ((False, whole[:, :, 0]), (True, whole[:, :4, :, :4])):
        load_slices(network := either().build({"both": both}), weights)
        assert torch.equal(network.rnn.weight_ih_l1.flatten(), expected.flatten())


@space
def encoders(choose, shape, classes):
    width = choose("width", [4, 8])
    yield Stage("embed", nn.Linear, shape[1], width)
    yield Stage("encoder", nn.TransformerEncoderLayer, width, 2, 8, 0.0, batch_first=True)
    yield Stage("pool", nn.AdaptiveAvgPool2d, (1, None))
    yield Stage("flatten", nn.Flatten)
    yield Stage("head", nn.Linear, width, classes)


@pytest.mark.parametrize("path", ["by stages", "whole", "inherit"])
@pytest.mark.slow
def test_scores_and_networks_are_those_of_the_parts(path):
    x, y = torch.randn(60, 5, 3), torch.arange(60) % 2
    data, networks = Data((x, y), valid=(x + 1, y)), encoders(shape=(5, 3), classes=2)
    weights = {k: torch.randn_like(w) for k, w in initial_weights(networks.family).items()}
    expected = networks.build({"width": 4}).eval()
    for name, tensor in expected.state_dict().items():
        parts = weights[name].chunk(3 if "in_proj" in name else 1)
        sizes = tensor.chunk(len(parts))[0].shape
        tensor.copy_(torch.cat([part[tuple(map(slice, sizes))] for part in parts]))
    trial = Subnet(data, weights=weights, finetune=int(path == "whole"), finetune_lr=0)
    if path == "inherit":
        trial = Train(data, 1, inherit=weights, lr=0)
    search = Search(networks, trial, minimize=["loss", "macs"], strategy=Grid())
    results = search.run("run", inline=True)
    row = results.rows[0]
    with torch.no_grad():
        loss = nn.functional.cross_entropy(expected(x + 1), y)
        assert row["loss"] == pytest.approx(float(loss), rel=1e-4)
        assert torch.allclose(results.model(row)(x), expected(x), atol=1e-4)
