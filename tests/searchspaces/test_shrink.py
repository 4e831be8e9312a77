"""`shrink` on real families of models. The expected values come from the models themselves."""

import copy
import random

import pytest
import timm
import torch
from torch import nn
from torchvision import models

from raynas import InputError
from searchspaces import macro, shrink

SHAPE = (3, 32, 32)


def plain():
    """As VGG: the classifier reads a flattened map."""
    convs = [nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU(inplace=True)]
    return nn.Sequential(*convs, nn.Flatten(), nn.Linear(32 * 49, 32), nn.ReLU(), nn.Linear(32, 5))


def regnet():
    params = models.regnet.BlockParams([1, 2], [32, 64], [8, 8], [1, 1], [2, 2], se_ratio=0.25)
    return models.RegNet(params, num_classes=5)


# Each with its number of blocks that have an identity shortcut.
MODELS = {
    "plain": (plain, 0),
    "bottleneck": (lambda: timm.create_model("test_resnet", layers=(1, 2, 1, 1)), 2),
    "grouped": (regnet, 1),
    "depthwise": (lambda: models.mobilenet_v3_small(num_classes=5), 6),
    "convnext": (lambda: timm.create_model("test_convnext", depths=(1, 1, 2, 1)), 5),
    "shuffled": (lambda: models.ShuffleNetV2([2, 1, 1], [16, 32, 64, 64, 64]), 0),
    "torchvision's transformer": (lambda: models.VisionTransformer(32, 8, 2, 2, 32, 64), 2),
    "timm's transformer": (lambda: timm.create_model("test_vit", img_size=32, depth=2), 2),
}


@torch.no_grad()
def as_if_trained(model, shape=SHAPE):
    """Fresh models have zeros and ones, behind which a wrong order of channels would hide."""
    for parameter in model.parameters():
        if parameter.ndim == 1 or not parameter.any():
            parameter.add_(0.3 * torch.randn_like(parameter))
    for layer in model.modules():
        layer.momentum = 1.0
    model.train()(torch.randn(32, *shape))
    return model.eval()


def smallest(space):
    return {name: min(choice.categories) for name, choice in space.params.items()}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", MODELS)
def test_the_largest_is_the_model_and_the_others_run_and_train(name):
    make, shortcuts = MODELS[name]
    model, x = as_if_trained(make()), torch.randn(4, *SHAPE)
    space = shrink(model, shape=SHAPE)
    largest = space.build(space.largest).eval()
    assert torch.allclose(largest(x), model(x), atol=1e-4)
    assert not any("searchspaces" in type(layer).__module__ for layer in largest.modules())
    assert list(smallest(space).values()).count(0) == shortcuts
    whole = sum(parameter.numel() for parameter in model.parameters())
    assert space.cost(space.largest)["params"] == whole
    narrow = {k: min(filter(None, choice.categories)) for k, choice in space.params.items()}
    assert space.cost(narrow)["macs"] < 0.85 * space.cost(space.largest)["macs"]
    for arch in (smallest(space), narrow, space.sample(random.Random(0)).values):
        network = space.build(arch)
        (outputs := network(x)).square().sum().backward()
        assert outputs.shape == model(x).shape
        assert all(parameter.grad is not None for parameter in network.parameters())


def test_a_pretrained_resnet_keeps_its_logits_and_is_left_untouched(resnet18):
    model, x = copy.deepcopy(resnet18).train(), torch.randn(2, 3, 64, 64)
    random_state = torch.get_rng_state()
    space = shrink(nn.DataParallel(model), shape=(3, 64, 64))
    assert model.training and torch.equal(random_state, torch.get_rng_state())
    assert all(map(torch.equal, model.state_dict().values(), resnet18.state_dict().values()))
    assert torch.allclose(space.build(space.largest).eval()(x), resnet18(x), atol=1e-4)
    assert space.cost(space.largest)["params"] == 11_689_512  # As torchvision gives.
    assert space.size == 4**7 * 5**5  # Five of the eight blocks have an identity shortcut.


def test_the_channels_that_matter_are_the_ones_kept():
    model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 3))
    idle = torch.randperm(32)[:24]
    model[0].weight.data[idle] *= 1e-3
    model[2].weight.data[:, idle] *= 1e-6
    space, x = shrink(model, shape=(4,)), torch.randn(9, 4)
    assert space.cost(smallest(space))["macs"] == 4 * 8 + 8 * 3
    assert torch.allclose(space.build(smallest(space))(x), model(x), atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "sizes"),
    [
        ({}, [24, 48, 72, 100]),
        ({"multiple": 1}, [25, 50, 75, 100]),
        ({"multiple": 32, "widths": [0.1, 0.6]}, [32, 64, 100]),
    ],
)
def test_widths_are_rounded_to_a_multiple(arguments, sizes):
    model = nn.Sequential(nn.Linear(4, 100), nn.ReLU(), nn.Linear(100, 3))
    space = shrink(model, shape=(4,), **arguments)
    ((name, choice),) = space.params.items()
    assert [space.cost({name: share})["macs"] // 7 for share in choice.categories] == sizes


def test_keep_and_depth_hold_parts_fast():
    space = shrink(regnet(), shape=SHAPE, keep=["trunk_output.block2"])
    assert not any("block2" in name for name in space.largest)
    assert min(smallest(shrink(regnet(), shape=SHAPE, depth=False)).values()) == 0.25


class Gate(nn.Module):
    def forward(self, x):
        return x if x.mean() > 0 else -x


class Pair(nn.Linear):
    def forward(self, x):
        return super().forward(x), x


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (nn.Sequential(nn.Linear(4, 32), Gate()), {}, r"trace 1 \(Gate\).*values of its input"),
        (nn.Linear(4, 3), {}, "Linear has nothing to shrink"),
        (nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 3)), {}, "channels of 0:.*multiple=8"),
        (nn.Sequential(nn.Linear(5, 32)), {}, r"0 \(Linear\) fails on inputs of shape \(4,\)"),
        (Pair(4, 3), {}, "Pair returns a tuple"),
        ({"weight": torch.ones(3)}, {}, "as an nn.Module, not a dict"),
        (plain(), {"shape": 32}, "shape: 32 is not the shape of one input"),
        (plain(), {"widths": [50, 100]}, "widths: .* shares above 0 and up to 1"),
        (plain(), {"multiple": 0}, "multiple"),
        (plain(), {"shape": SHAPE, "keep": ["fc"]}, "keep: 'fc' is not a name"),
    ],
)
def test_bad_input_is_refused_with_the_layer_and_the_reason(model, arguments, message):
    with pytest.raises(InputError, match=message):
        shrink(model, **{"shape": (4,)} | arguments)


def test_channels_whose_place_matters_stay():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.summed, self.free = nn.Linear(4, 32), nn.Linear(32, 32)
            self.head = nn.Linear(32, 3)

        def forward(self, x):
            return self.head(self.free(self.summed(x).cumsum(1)).relu()).view(len(x), -1)

    space, x = shrink(model := Model(), shape=(4,)), torch.randn(5, 4)
    assert list(space.largest) == ["free_out"]
    assert torch.allclose(space.build(space.largest)(x), model(x), atol=1e-5)


def test_sizes_that_forward_notes_early_or_spells_out_hold_nothing_fast():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.head = nn.Conv2d(3, 16, 3), nn.Linear(16, 3)
            self.one, self.two = (models.resnet.BasicBlock(16, 16) for _ in range(2))

        def forward(self, x):
            count, _, _, _ = x.shape
            x = self.two(self.one(self.stem(x))).mean((2, 3), keepdim=True)
            return self.head(x.view(-1, 16)).view(count, -1)

    space = shrink(Model(), shape=SHAPE)
    assert smallest(space) == {"stem_out": 0.5, "one": 0, "two": 0}
    assert space.build(smallest(space))(torch.randn(7, *SHAPE)).shape == (7, 3)


def test_other_spaces_have_no_weights():
    with pytest.raises(AttributeError, match="only a space made by shrink"):
        _ = macro().weights
