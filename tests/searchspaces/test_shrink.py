"""`shrink` on real families of models. The expected values come from the models themselves."""

import copy
import random
import re
import types

import pytest
import timm
import torch
from torch import nn
from torch.nn.utils import prune
from torchvision import models

from raynas import InputError, Search
from raynas.tracking.fingerprint import digest
from searchspaces import macro, shrink
from trials import Data, Subnet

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
    "torchvision's transformer": (lambda: models.VisionTransformer(32, 8, 2, 2, 32, 64), 4),
    "timm's transformer": (lambda: timm.create_model("test_vit", img_size=32, depth=2), 4),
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
@pytest.mark.slow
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


@pytest.mark.slow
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


class Detector(nn.Linear):
    def forward(self, x):
        return [{"boxes": row} for row in super().forward(x)]


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (nn.Sequential(nn.Linear(4, 32), Gate()), {}, r"trace 1 \(Gate\).*values of its input"),
        (nn.Linear(4, 3), {}, "Linear has nothing to shrink"),
        (nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 3)), {}, "channels of 0:.*multiple=8"),
        (nn.Sequential(nn.Linear(5, 32)), {}, r"0 \(Linear\) fails on inputs of shape \(4,\)"),
        (Detector(4, 3), {}, "Detector returns a dict of boxes for each example"),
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


def test_a_pruned_model_shrinks_by_what_its_masks_leave():
    model = nn.Sequential(nn.Linear(4, 32, bias=False), nn.ReLU(), nn.Linear(32, 3))
    used = (torch.arange(32) % 4 == 3).float()
    prune.custom_from_mask(model[0], "weight", used[:, None].expand(32, 4))
    prune.custom_from_mask(model[2], "weight", used.expand(3, 32))
    space, x = shrink(model, shape=(4,)), torch.randn(9, 4)
    assert space.cost(smallest(space))["macs"] == 4 * 8 + 8 * 3
    assert torch.allclose(space.build(smallest(space))(x), model(x), atol=1e-6)


def test_a_frozen_transformer_shrinks_as_one_that_is_not():
    model = models.VisionTransformer(32, 8, 1, 2, 32, 64)
    expected = smallest(shrink(as_if_trained(model), shape=SHAPE))
    assert smallest(shrink(model.requires_grad_(False), shape=SHAPE)) == expected


class Masked(nn.Module):
    """As the encoders of `transformers`: it leaves a full mask out, unless it is being exported."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 32, batch_first=True)
        self.config = types.SimpleNamespace(scale=1.0, owner=self, activation=nn.functional.gelu)

    def forward(self, ids, mask):
        is_full = not torch.compiler.is_exporting() and mask.all()
        hidden = self.embed(ids) * self.config.scale
        return self.layer(hidden, src_key_padding_mask=None if is_full else ~mask)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = Masked(), nn.Linear(8, 2)

    def forward(self, ids):
        return self.head(self.encoder(ids, ids != 0)[:, 0])


def test_a_model_of_tokens_that_is_given_a_mask_is_searched():
    model, ids = Classifier().eval(), torch.randint(1, 20, (40, 6))
    ids[::2, 3:], labels = 0, torch.arange(40) % 2
    space = shrink(model, shape=(6,))
    data = Data((ids.flip(0) // 2 + 1, labels), valid=(ids, labels))
    search = Search(space, Subnet(data, weights=space.weights), minimize="loss", samples=2)
    original, other = search.run("run", inline=True).rows
    loss = nn.functional.cross_entropy(model(ids), labels).item()
    assert original["loss"] == pytest.approx(loss, rel=1e-4)
    assert other["params"] < original["params"]


def identity(change=lambda model: None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 32), nn.BatchNorm1d(32), nn.ELU(), nn.Linear(32, 3))
    model[2].register_forward_hook(lambda *_: None)
    change(model)
    return shrink(model, shape=(4,)).family.arguments["model"].identity


def test_the_identity_follows_the_model_and_names_nothing_of_raynas():
    def hold(model):
        model[1].train = lambda mode=True: nn.Module.train(model[1], False)

    changes = [
        lambda model: model[0].requires_grad_(False),
        lambda model: model[3].bias.data.add_(1),
        lambda model: setattr(model[2], "alpha", 2.0),
        lambda model: model.append(nn.Tanh()),
        hold,
    ]
    assert digest(identity()) == digest(identity())
    assert len({digest(identity(change)) for change in [lambda _: None, *changes]}) == 6
    assert not re.search("raynas|searchspaces\\.|Result|Block|Elastic", repr(identity()))
