import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import register_flop_formula

from raynas import InputError, Stage, space, stats
from raynas.networks import macs


class Does(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def cost(make, shape):
    @space
    def alone(choose):
        yield Stage("only", make)

    return alone(shape=shape).cost({})["macs"]


def weighted(function, *shape):
    return lambda: Does(lambda m, x: function(x, m.w), w=nn.Parameter(torch.ones(shape)))


def encoder():
    return nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).requires_grad_(False)


@pytest.mark.parametrize(
    ("make", "shape", "expected"),
    [
        (lambda: nn.Conv2d(3, 8, 3, padding=1), (3, 32, 32), 221_184),
        (lambda: nn.Conv2d(8, 8, 3, 2, 1, groups=4), (8, 32, 32), 16 * 16 * 8 * 2 * 9),
        (lambda: nn.ConvTranspose2d(4, 8, 2, 2, groups=2), (4, 16, 16), 16 * 16 * 4 * 4 * 4),
        (lambda: nn.Conv3d(1, 2, 3), (1, 4, 4, 4), 8 * 2 * 27),
        (encoder, (10, 16), 4 * 10 * 16 * 16 + 2 * 10 * 10 * 16 + 2 * 10 * 16 * 32),
        (lambda: Does(lambda m, x: F.scaled_dot_product_attention(x, x, x)), (2, 5, 8), 800),
        (lambda: nn.LSTM(4, 6, 2, batch_first=True), (7, 4), 7 * 4 * 6 * (4 + 6 + 6 + 6)),
        (lambda: nn.GRU(4, 6, batch_first=True, bidirectional=True), (7, 4), 2 * 7 * 3 * 6 * 10),
        (weighted(F.conv2d, 5, 3, 2, 2), (3, 4, 4), 9 * 5 * 12),
        (weighted(lambda x, w: w @ x[0], 3, 4), (4,), 12),
        (weighted(lambda x, w: x[0] @ w, 4), (4,), 4),
        (weighted(lambda x, w: torch.einsum("bij,jk->bik", x, w), 4, 5), (3, 4), 60),
    ],
)
def test_stats_and_cost_count_the_same_multiply_adds(make, shape, expected, capsys):
    with torch.inference_mode():
        assert cost(make, shape) == expected
    found = stats(make(), shape)
    assert (found.macs, found.uncounted, capsys.readouterr().err) == (expected, {}, "")


def test_a_layer_used_twice_and_tied_weights():
    def forward(m, x):
        return m.tied(m.twice(F.relu(m.twice(x))) + x)

    network = Does(forward, twice=nn.Linear(4, 4), tied=nn.Linear(4, 4), idle=nn.Linear(1, 1))
    network.tied.weight = network.twice.weight
    found = stats(network, (4,))
    assert (found.params, found.macs) == (16 + 4 + 4 + 2, 3 * 16)
    assert [(row["name"], row["macs"], row["reads"]) for row in found.operations] == [
        ("twice", 16, ["input"]),
        ("relu", 0, ["twice"]),
        ("twice#2", 16, ["relu"]),
        ("add", 0, ["input", "twice#2"]),
        ("tied", 16, ["add"]),
    ]


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.fft.rfft(x).abs()


class CountedSpectrum(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(8, 8)

    def forward(self, x):
        return torch.fft.rfft(self.mix(x)).abs()

    def count_macs(self, inputs, outputs):
        return 100 * inputs[0][-1] + outputs[0][-1]


def test_what_cannot_be_counted_is_listed_and_cost_warns_once(capsys):
    found = stats(nn.Sequential(nn.Linear(8, 8), Spectrum(), Spectrum()), (8,))
    assert (found.macs, found.uncounted) == (64, {"fft_r2c": 2})
    assert "64 + ?" in str(found) and "fft_r2c (2 calls)" in str(found)
    macs._warn_once.cache_clear()
    assert cost(Spectrum, (8,)) == cost(Spectrum, (16,)) == 0
    assert capsys.readouterr().err.count("leaves out the operation fft_r2c") == 1


def test_a_user_gives_the_count_of_a_layer(capsys):
    macs._warn_once.cache_clear()
    assert cost(CountedSpectrum, (8,)) == 805
    found = stats(nn.Sequential(CountedSpectrum(), nn.Linear(5, 2)), (8,))
    assert ([row["macs"] for row in found.operations], found.uncounted) == ([805, 10], {})
    assert capsys.readouterr().err == ""
    for key in (Spectrum, "Spectrum", "fft_r2c"):
        found = stats(nn.Sequential(Spectrum()), (8,), counts={key: lambda i, o: 3 * i[0][1]})
        assert (found.macs, found.uncounted) == (24, {})
    for wrong in (lambda i, o: None, lambda i, o: -1, lambda i: 1):
        with pytest.raises(InputError, match="the count for Spectrum"):
            stats(Spectrum(), (8,), counts={Spectrum: wrong})


def test_a_user_gives_the_count_of_a_custom_operation():
    @torch.library.custom_op("raynas_tests::max_pool", mutates_args=())
    def mine(x: torch.Tensor) -> torch.Tensor:
        return x.flip(-1)

    def make():
        return Does(lambda m, x: mine(x))

    assert stats(make(), (8,)).uncounted == {"raynas_tests.max_pool": 1}
    register_flop_formula(torch.ops.raynas_tests.max_pool)(lambda x, out_shape: 2 * 5 * x[1])
    assert stats(make(), (8,)).macs == cost(make, (8,)) == 40


def test_real_inputs_give_the_moments_of_them_all_and_counts_for_one():
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True)).train()
    images = np.random.default_rng(0).normal(3, 2, (37, 3, 8, 8))
    images[20:] += 5
    found = stats(network, inputs=images)
    assert network.training and network[1].num_batches_tracked == 0
    assert not any(layer._forward_hooks for layer in network.modules())
    assert found.macs == stats(network, inputs=images[0]).macs == 6 * 6 * 4 * 27
    for depth, row in enumerate(found.activations, 1):
        y = network.eval()[:depth](torch.tensor(images).float()).detach().numpy()
        assert (row["mean"], row["std"]) == pytest.approx((y.mean(), y.std()), 1e-4)
        assert (row["count"], row["bytes"]) == (144, 576)
    assert found.parameters[0]["mean"] == pytest.approx(network[0].weight.mean().item(), 1e-4)
    assert stats(network, (3, 8, 8)).activations[0]["mean"] is None


def test_tokens_several_inputs_and_other_kinds_of_module():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.mix = nn.Embedding(9, 4), nn.LazyLinear(2)

        def forward(self, tokens, extra):
            return self.mix(self.words(tokens) + extra)

    found = stats(Pair(), inputs={"extra": torch.ones(3, 5, 4), "tokens": np.ones((3, 5), "i4")})
    assert (found.params, found.macs) == (36 + 10, 40)
    assert stats(nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2)), (5,)).macs == 40
    assert stats(nn.Linear(4, 2).bfloat16()).as_dict()["param_bytes"] == 20
    exported = torch.export.export(nn.Linear(4, 2), (torch.ones(1, 4),)).module()
    assert stats(exported, (4,)).macs == 8
