"""`shrink` of attention heads and concatenated channels, and the way back to the user's class."""

import copy
import random

import cloudpickle
import pytest
import timm
import torch
import transformers
from torch import nn
from torch.nn import functional
from torchvision import models

from raynas import InputError
from raynas.networks.batch import call
from raynas.networks.outputs import main_output, top_level
from raynas.spaces.space import Space
from raynas.spaces.tensors import load_slices
from searchspaces import shrink
from trials import Data
from trials.supernet.shared_weights import SharedWeights

pytestmark = pytest.mark.slow

TEXT = [
    "distilbert",
    "bert",
    "roberta",
    "gpt2",
    "electra",
    "llama",
    "gpt_neox",
    "opt",
    "modernbert",
]


def token_data():
    rng = random.Random(0)
    rows = [[rng.randrange(3, 97) for _ in range(rng.randint(3, 14))] for _ in range(60)]
    inputs = {"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]}
    return Data((inputs, [place % 2 for place in range(60)]), 0.5)


def padded(length=19):
    ids = torch.randint(3, 97, (4, length), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(length) < torch.tensor([[length], [5], [2], [length - 1]])
    return {"input_ids": ids * mask, "attention_mask": mask.long()}


@torch.no_grad()
def logits(network, inputs):
    return main_output(call(network.eval(), inputs))


def weights_in(model):
    return sum(parameter.numel() for parameter in model.parameters())


class Nano(nn.Module):
    """Attention as many write it: with the heads' size taken from the input's."""

    def __init__(self):
        super().__init__()
        self.heads, self.width = 4, 32
        self.embed, self.head = nn.Linear(5, 32), nn.Linear(32, 2)
        self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x):
        x = self.embed(x)
        n, length, width = x.shape
        parts = self.qkv(x).split(self.width, dim=2)
        q, k, v = (
            y.view(n, length, self.heads, width // self.heads).transpose(1, 2) for y in parts
        )
        mixed = (q @ k.transpose(-2, -1) / k.size(-1) ** 0.5).softmax(-1) @ v
        return self.head((x + self.out(mixed.transpose(1, 2).reshape(n, length, width))).mean(1))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(97, 32), nn.Linear(32, 2)
        layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)

    def forward(self, input_ids, attention_mask):
        x = self.encoder(self.embed(input_ids), src_key_padding_mask=attention_mask == 0)
        return self.head(x[:, 0])


def torchvision_vit():
    model = models.VisionTransformer(16, 4, 2, 4, 32, 64, num_classes=2)
    nn.init.normal_(model.heads.head.weight)
    return model


OTHERS = {
    "timm": lambda: timm.models.VisionTransformer(
        16, 4, num_classes=2, embed_dim=32, depth=2, num_heads=4
    ),
    "torchvision": torchvision_vit,
}


@pytest.fixture(scope="module", params=[*TEXT, "eager", "torch", "vit", "dinov2", *OTHERS])
def case(request, tiny):
    """A transformer of two layers, its space, and inputs."""
    kind, images = request.param, torch.randn(4, 3, 16, 16)
    torch.manual_seed(0)
    if kind in ("vit", "dinov2", *OTHERS):
        model = OTHERS[kind]().eval() if kind in OTHERS else tiny(kind, "Image")
        return model, shrink(model, shape=(3, 16, 16)), images
    if kind in ("eager", "torch"):
        model = Encoder().eval() if kind == "torch" else tiny("bert", attn_implementation="eager")
    else:
        model = tiny(kind)
    return model, shrink(model, data=token_data(), precisions=["fp32"]), padded()


def skippable(space):
    return [choice.name for choice in space.choices if 0 in choice.options]


def test_the_largest_is_the_model_at_any_length_and_padding(case):
    model, space, inputs = case
    found = logits(space.build(space.largest), inputs)
    assert torch.allclose(found, logits(model, inputs), atol=1e-4)


def test_each_sub_layer_shrinks_by_its_own_choice(case):
    model, space, inputs = case
    if type(model).__name__.startswith("GPTNeoX"):  # Its two branches run side by side.
        assert len(skippable(space)) == 2
    else:
        assert len(skippable(space)) == 4, space.family.pretrained.notes
    whole = space.cost(space.largest)["macs"]
    for name in skippable(space):
        half, none = (space.cost(space.largest | {name: x})["macs"] for x in (0.5, 0))
        assert whole - half == (whole - none) / 2 > 0, name
        for share in (0.5, 0):
            assert logits(space.build(space.largest | {name: share}), inputs).shape == (4, 2)


def test_a_subnet_is_the_same_from_the_model_the_super_net_and_the_own_class(case, capsys):
    model, space, inputs = case
    for seed in range(3):
        arch = space.sample(random.Random(seed)).config | {skippable(space)[0]: 0.5}
        expected = logits(network := space.build(arch), inputs)
        weights, refit = (
            space.family.pretrained.translated(model.state_dict()),
            space.family.calibration,
        )
        load_slices(network, refit.refitted(weights) if refit else weights)
        assert torch.allclose(logits(network, inputs), expected, atol=1e-5)
        own = space.own_model(arch)
        assert type(own) is type(model)
        assert own.state_dict().keys() == model.state_dict().keys()
        assert torch.allclose(logits(own, inputs), expected, atol=1e-4)
        assert weights_in(own) < weights_in(model)
    assert "stays in place as zeros" not in capsys.readouterr().err


def test_the_own_class_can_be_saved_loaded_and_trained(tiny):
    space, inputs = shrink(tiny("gpt2"), data=token_data(), precisions=["fp32"]), padded()
    arch = dict.fromkeys(space.largest, 0.5)
    model = space.own_model(arch).train()
    assert model.transformer.h[0].attn.c_attn.weight.shape == (32, 3 * 16)
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), copy.deepcopy(model.state_dict())
    model(**inputs, labels=torch.tensor([0, 1, 0, 1])).loss.backward()
    optimizer.step()
    assert not any(x.equal(before[name]) for name, x in model.state_dict().items())
    torch.save(model.state_dict(), "own.pt")
    (again := space.own_model(arch)).load_state_dict(torch.load("own.pt"))
    assert logits(again, inputs).equal(logits(model, inputs))


def test_cut_heads_are_whole_heads_and_the_least_important_go_first(tiny):
    """Heads of zeros add nothing, so cutting them must change nothing."""
    model = tiny("gpt2")
    with torch.no_grad():
        attention = model.transformer.h[1].attn
        attention.c_attn.weight.view(32, 3, 4, 8)[:, :, [0, 2]] = 0
        attention.c_proj.weight.view(4, 8, 32)[[0, 2]] = 0
    space, inputs = shrink(model, data=token_data(), precisions=["fp32"]), padded()
    cut = [logits(space.build(space.largest | {"h_1_attn": x}), inputs) for x in (0.5, 0.25)]
    assert torch.allclose(cut[0], logits(model, inputs), atol=1e-5)
    assert not torch.allclose(cut[1], logits(model, inputs), atol=1e-2)


def test_heads_that_the_code_sizes_by_the_embedding_shrink_and_return_as_zeros(capsys):
    model, x = Nano().eval(), torch.randn(4, 7, 5)
    space = shrink(model, shape=(7, 5))
    arch = space.largest | {skippable(space)[0]: 0.5}
    assert space.cost(arch)["params"] == weights_in(model) - 33 * 48 - 16 * 32
    assert torch.allclose(space.own_model(arch)(x), space.build(arch)(x), atol=1e-5)
    assert "stays in place as zeros" in capsys.readouterr().err


def made(kind, task="", **settings):
    config = transformers.AutoConfig.for_model(kind, **settings)
    return getattr(transformers, f"AutoModel{task}").from_config(config)


def halved_and_smallest(space):
    halved = {x.name: 0.5 if 0.5 in x.options else 1.0 for x in space.choices}
    return halved, {x.name: min(x.options) for x in space.choices}


# Each has a maker, the shape of an input unless it takes tokens, the number of blocks that can be
# skipped, and the most that half of every width may leave of the MACs.
FAMILIES = {
    "mpnet": (lambda tiny: tiny("mpnet"), None, 4, 0.8),
    "deberta": (
        lambda tiny: tiny(
            "deberta-v2",
            pooler_hidden_size=32,
            relative_attention=True,
            pos_att_type=["p2c", "c2p"],
            position_buckets=8,
            norm_rel_ebd="layer_norm",
        ),
        None,
        4,
        0.9,
    ),
    "bart": (
        lambda _: made(
            "bart",
            vocab_size=97,
            d_model=32,
            **{f"{side}coder_layers": 1 for side in ("en", "de")},
            **{f"{side}coder_ffn_dim": 64 for side in ("en", "de")},
            **{f"{side}coder_attention_heads": 4 for side in ("en", "de")},
        ),
        None,
        3,
        0.5,
    ),
    "swin": (
        lambda _: timm.models.SwinTransformer(
            8, 2, num_classes=2, embed_dim=32, depths=(2,), num_heads=(4,), window_size=2
        ),
        (3, 8, 8),
        2,
        0.52,
    ),
    "segformer": (
        lambda _: made(
            "segformer",
            "ForSemanticSegmentation",
            num_encoder_blocks=2,
            depths=[2, 1],
            hidden_sizes=[16, 32],
            sr_ratios=[1, 1],
            decoder_hidden_size=16,
        ),
        (3, 32, 32),
        2,
        0.5,
    ),
    "wav2vec2": (
        lambda tiny: made(
            "wav2vec2",
            "ForAudioClassification",
            hidden_size=32,
            num_hidden_layers=1,
            num_attention_heads=4,
            intermediate_size=64,
            conv_dim=[16],
            conv_stride=[5],
            conv_kernel=[10],
            num_conv_pos_embeddings=4,
        ),
        (100,),
        3,
        0.6,
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_families_with_shared_biases_hooks_and_assignments(family, tiny):
    make, shape, blocks, share = FAMILIES[family]
    torch.manual_seed(0)
    model, inputs = make(tiny).eval(), torch.randn(4, *shape) if shape else padded()
    space = (
        shrink(model, shape=shape)
        if shape
        else shrink(model, data=token_data(), precisions=["fp32"])
    )
    assert len(skippable(space)) == blocks, space.family.pretrained.notes
    halved, smallest = halved_and_smallest(space)
    assert space.cost(halved)["macs"] <= share * space.cost(space.largest)["macs"]
    pairs = [(space.largest, model), *((x, space.own_model(x)) for x in (halved, smallest))]
    for arch, own in pairs:
        found, expected = (top_level(call(x, inputs)) for x in (space.build(arch).eval(), own))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


def test_the_own_class_knows_the_classes_of_a_new_head(tiny):
    model = tiny("bert", id2label={0: "bad", 1: "good"})
    family = shrink(model, data=token_data(), precisions=["fp32"]).family
    space = Space(family.fitted(family.shape, 5))
    own = space.own_model(space.largest)
    assert own(**padded(), labels=torch.tensor([0, 4, 3, 1])).loss.isfinite()
    assert len(own.config.id2label) == 5
    assert "good" not in own.config.label2id
    assert model.config.id2label == {0: "bad", 1: "good"}


class Auxiliary(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.aux = nn.Linear(5, 32), nn.Linear(32, 2), nn.Linear(32, 2)

    def forward(self, x):
        x = self.body(x).relu()
        return (self.head(x), self.aux(x)) if self.training else self.head(x)


def test_an_auxiliary_head_that_no_longer_fits_is_named(capsys):
    space = shrink(Auxiliary(), shape=(5,))
    space.own_model(space.largest)
    assert capsys.readouterr().err == ""
    assert not space.own_model(dict.fromkeys(space.largest, 0.5)).training
    assert "The layers aux do not run in `eval` mode" in capsys.readouterr().err


def test_a_pickled_space_builds_networks_but_not_the_own_class():
    space, x = shrink(Auxiliary(), shape=(5,)), torch.randn(2, 5)
    again, arch = cloudpickle.loads(cloudpickle.dumps(space)), dict.fromkeys(space.largest, 0.5)
    assert again.build(arch)(x).equal(space.build(arch)(x))
    with pytest.raises(InputError, match="needs the space that shrink returned"):
        again.own_model(arch)


def test_stages_are_written_as_stored_latency_tables_have_them():
    layers = [nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 2)]
    space = shrink(nn.Sequential(*layers), shape=(5,))
    assert [list(stage.kwargs) for stage in space.stages(space.largest)] == [
        ["layer0"],
        ["layer0", "layer2"],
        ["layer2", "classes"],
    ]


def test_a_skipped_block_that_zeros_cannot_undo_returns_as_the_identity():
    block = models.resnet.BasicBlock(16, 16)  # Its last ReLU would change the stem's output.
    model = nn.Sequential(nn.Conv2d(3, 16, 1), block, nn.Conv2d(16, 2, 1))
    space = shrink(model, shape=(3, 4, 4))
    assert type(space.own_model(space.largest | {"layer1": 0})[1]) is nn.Identity


def double(inward, outward):
    layers = [nn.Conv2d(inward, outward, 3, padding=1), nn.BatchNorm2d(outward), nn.ReLU()]
    layers += [nn.Conv2d(outward, outward, 3, padding=1), nn.BatchNorm2d(outward), nn.ReLU()]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, widths=(32, 64, 96, 128)):
        super().__init__()
        self.down = nn.ModuleList(map(double, (3, *widths), widths))
        wide, narrow = widths[:0:-1], widths[-2::-1]
        self.grow = nn.ModuleList(
            nn.ConvTranspose2d(a, b, 2, 2) for a, b in zip(wide, narrow, strict=True)
        )
        self.up = nn.ModuleList(double(2 * width, width) for width in narrow)
        self.head = nn.Conv2d(widths[0], 3, 1)

    def forward(self, x):
        skips = []
        for down in self.down[:-1]:
            skips.append(down(x))
            x = functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for grow, up in zip(self.grow, self.up, strict=True):
            x = up(torch.cat([skips.pop(), grow(x)], 1))
        return self.head(x)


CONCATENATING = {
    "unet": UNet,
    "densenet": lambda: models.DenseNet(32, (2, 3), 32, 2, num_classes=3),
    "squeezenet": lambda: models.squeezenet1_1(num_classes=3),
}


@pytest.fixture(scope="module", params=CONCATENATING)
def concatenating(request):
    torch.manual_seed(0)
    model = CONCATENATING[request.param]()
    model(torch.randn(8, 3, 32, 32))  # Batch norm gets statistics that differ by channel.
    return model.eval(), shrink(model, shape=(3, 32, 32)), torch.randn(2, 3, 32, 32)


def test_concatenated_channels_shrink(concatenating):
    model, space, x = concatenating
    assert torch.allclose(logits(space.build(space.largest), x), model(x), atol=1e-4)
    smallest = {choice.name: min(choice.options) for choice in space.choices}
    assert space.cost(smallest)["macs"] < 0.15 * space.cost(space.largest)["macs"]
    for seed in range(2):
        arch = space.sample(random.Random(seed)).config
        own = space.own_model(arch)
        assert torch.allclose(own(x), logits(space.build(arch), x), atol=1e-5)
        assert weights_in(own) == space.cost(arch)["params"]


def test_a_super_net_trains_and_tracks_just_the_channels_of_each_part(concatenating):
    _, space, x = concatenating
    arch = space.sample(random.Random(3)).config
    shared, network = SharedWeights(space.family, space.weights, x.device), space.build(arch)
    for forward in (lambda: shared.forward(lambda c: arch[c.name], x), lambda: network(x)):
        torch.manual_seed(0)
        forward().square().mean().backward()
    with torch.no_grad():
        for parameter in (*shared.parameters.values(), *network.parameters()):
            parameter -= parameter.grad
    load_slices(sliced := space.build(arch), shared.tensors)
    torch.testing.assert_close(sliced.state_dict(), network.state_dict(), atol=1e-3, rtol=1e-3)


def test_dead_channels_of_each_concatenated_part_can_go_unnoticed():
    model, x = UNet((16, 16)).eval(), torch.randn(2, 3, 8, 8)
    with torch.no_grad():
        for layer in (model.down[0][4], model.grow[0]):
            (layer.weight if layer.weight.ndim == 1 else layer.weight.transpose(0, 1))[::2] = 0
            layer.bias[::2] = 0
        model.down[0][3].weight[::2] = model.up[0][0].weight[:, ::2] = 0
    space = shrink(model, shape=(3, 8, 8), widths=[0.5])
    same = [
        name
        for name in space.largest
        if torch.allclose(logits(space.build(space.largest | {name: 0.5}), x), model(x), atol=1e-5)
    ]
    assert same != []


def test_a_skipped_block_that_is_a_module_returns_as_the_identity():
    space = shrink(models.resnet18().eval(), shape=(3, 32, 32))
    own = space.own_model(space.largest | {"layer2_1": 0, "layer3_0": 0.5})
    assert (type(own.layer2[1]), own.layer3[0].conv1.out_channels) == (nn.Identity, 128)


def test_refusals_name_the_input_or_layer_and_what_would_work(tiny):
    detector = models.detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=2)
    with pytest.raises(InputError, match=r"a dict of boxes, scores, labels .* model\.backbone"):
        shrink(detector, shape=(3, 32, 32))
    with pytest.raises(InputError, match=r"attention_mask.* several inputs, give data="):
        shrink(Encoder(), shape=(8,))
    with pytest.raises(InputError, match=r"Nano takes x, and the data gives input_ids as int64"):
        shrink(Nano(), data=token_data(), precisions=["fp32"])
    with pytest.raises(InputError, match=r"embeddings \(BertEmbeddings\) fails on input_ids"):
        shrink(tiny("bert", max_position_embeddings=4), data=token_data(), precisions=["fp32"])
    with pytest.raises(InputError, match=r"shrink traced .* shrink\(model, data=data\)"):
        token_data().fitted(shrink(tiny("bert"), shape=(8,)).family)
