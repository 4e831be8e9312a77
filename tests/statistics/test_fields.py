"""Receptive fields, against the pixels that gradients reach and against published figures."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchvision import models

from raynas import stats

pytestmark = pytest.mark.filterwarnings("ignore")


class Both(nn.Module):
    def __init__(self, left, right, join):
        super().__init__()
        self.left, self.right, self.join = left, right, join

    def forward(self, x):
        return self.join(self.left(x), self.right(x))


class Does(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def conv(*args, **kwargs):
    return nn.Conv2d(2, 2, *args, **kwargs)


def block(rng):
    k, d = rng.choice([1, 3, 5]), rng.choice([1, 2])
    shifted = Does(lambda x: F.pad(x, (0, 1, 0, 1))[:, :, 1:, 1:])
    joined = Both(conv(1, 2), nn.Sequential(shifted, conv(1, 2)), lambda a, b: torch.cat([a, b], 1))
    last = Does(lambda x: x.permute(0, 2, 3, 1)), nn.Linear(2, 2)
    return rng.choice(
        [
            conv((k, 3), padding=(d * (k // 2), d), dilation=d),
            conv(k, 2, k // 2, groups=2),
            nn.AvgPool2d(3, 2, 1),
            Both(nn.Identity(), conv(k, padding=k // 2), torch.add),
            Both(conv((1, 7), padding=(0, 3)), conv((5, 1), padding=(2, 0)), torch.mul),
            nn.Sequential(joined, nn.Conv2d(4, 2, 1)),
            nn.Upsample(scale_factor=2, mode=rng.choice(["nearest", "bilinear"])),
            nn.ConvTranspose2d(2, 2, 4, 2, 1),
            nn.Sequential(*last, Does(lambda x: x.permute(0, 3, 1, 2))),
            Does(lambda x: x[:, :, ::2, 1::2]),
        ]
    )


def by_gradients(network, size):
    """The widest reach among a run of central outputs, and the stride, along each axis."""
    x = torch.rand(1, 2, size, size, requires_grad=True)
    y = network(x)[0].sum(0)
    widths = []
    for step in range(-4, 4):
        (gradient,) = torch.autograd.grad(y[len(y) // 2 + step, len(y) // 2 + step], x, None, True)
        seen = gradient[0].abs().sum(0).nonzero()
        widths.append(seen.amax(0) - seen.amin(0) + 1)
    return torch.stack(widths).amax(0).tolist(), [size / len(y)] * 2


@pytest.mark.parametrize("seed", range(25))
def test_a_field_is_what_gradients_reach_in_a_module_and_in_its_file(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    network = nn.Sequential(*(block(rng) for _ in range(3)), conv(3, padding=1)).eval()
    size = 128 if network(torch.zeros(1, 2, 16, 16)).shape[-1] < 16 else 48
    torch.onnx.export(network, (torch.zeros(1, 2, size, size),), "net.onnx", dynamo=False)
    field, stride = by_gradients(network, size)
    for found in (stats(network, (2, size, size)), stats("net.onnx")):
        last = found.operations[-1]
        assert (last["receptive_field"], last["stride"]) == (field, stride)


def test_published_fields():
    """Araujo, Norris and Sim (2019) give 195 for AlexNet and 212 for VGG-16, at stride 32."""
    vgg = models.vgg.make_layers([x if x == "M" else 2 for x in models.vgg.cfgs["D"]])
    with torch.device("meta"):
        alexnet = models.alexnet()
    for network, field in ((alexnet.features, 195), (vgg, 212)):
        last = stats(network).operations[-1]
        assert (last["receptive_field"], last["stride"]) == ([field] * 2, [32, 32])


def test_a_global_pool_brings_in_the_whole_input_and_a_gate_keeps_the_stride():
    gate = Both(nn.Identity(), nn.Sequential(nn.AdaptiveAvgPool2d(1), conv(1)), torch.mul)
    network = nn.Sequential(conv(3, 2, 1), gate, conv(3, 2, 1), nn.Flatten(), nn.Linear(32, 3))
    rows = [(r["receptive_field"], r["stride"]) for r in stats(network, (2, 16, 16)).operations]
    whole = ["all", "all"]
    assert rows[0] == ([3, 3], [2, 2])
    assert rows[1:] == [(whole, stride) for stride in (None, None, [2, 2], [4, 4], None)]


def test_a_field_that_cannot_be_followed_is_left_blank():
    network = nn.Sequential(conv(3), Does(lambda x: x.cumsum(-1)), conv(3))
    fields = [row["receptive_field"] for row in stats(network, (2, 9, 9)).operations]
    assert fields == [[3, 3], None, None]
