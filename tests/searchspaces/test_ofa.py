import json
import random

import pytest
import torch

from raynas import InputError
from raynas.spaces.tensors import load_slices
from searchspaces import ofa, ofa_weights

SPACE = ofa()
SMALLEST = "224: " + " / ".join(["k3e3 k3e3"] * 5)


def test_the_extremes_have_the_authors_counts():
    largest = {"ks": [7] * 20, "e": [6] * 20, "d": [4] * 5, "r": [224]}
    assert SPACE.cost(largest) == {"params": 7_664_760, "macs": 566_170_656}
    assert SPACE.cost(SMALLEST) == {"params": 3_410_792, "macs": 121_278_672}
    assert SPACE.format(json.dumps({"wid": None, **largest}, indent=2)) == SPACE.format(largest)


def authors(width):
    """Their super-net with every tensor random, as its kernel transforms start as identities."""
    from ofa.imagenet_classification.elastic_nn.networks import OFAMobileNetV3

    torch.manual_seed(0)
    lists = {"ks_list": [3, 5, 7], "expand_ratio_list": [3, 4, 6], "depth_list": [2, 3, 4]}
    net = OFAMobileNetV3(width_mult=width, dropout_rate=0, **lists).eval()
    for name, tensor in net.state_dict().items():
        if tensor.ndim == 4:
            torch.nn.init.kaiming_normal_(tensor)
        elif tensor.is_floating_point():
            tensor += (
                (0.3 * torch.rand_like(tensor)) if "var" in name else 0.1 * torch.randn_like(tensor)
            )
    return net


@pytest.mark.parametrize("width", [1.0, 1.2])
@torch.no_grad()
@pytest.mark.slow
def test_logits_equal_the_authors_for_ten_subnets(width):
    theirs, space = authors(width), ofa(width=width, resolutions=[64])
    torch.save({"state_dict": theirs.state_dict()}, "ofa_mbv3")
    weights, x = ofa_weights("ofa_mbv3"), torch.randn(2, 3, 64, 64)
    layout = space.family.trace.layout
    layout.check(weights, layout, "the checkpoint")
    random.seed(0)
    for _ in range(10):
        ours = space.build(str(theirs.sample_active_subnet())).eval()
        load_slices(ours, weights)
        expected = theirs(x)
        assert (expected[0] - expected[1]).abs().max() > 1e-3  # The inputs do reach the logits.
        torch.testing.assert_close(ours(x), expected, atol=2e-5 * expected.abs().max(), rtol=0)


def test_older_checkpoints_load_and_others_are_refused():
    tensors = authors(1.0).state_dict()

    def older(name):
        parts = name.split(".")
        parts[2:3] = ["mobile_inverted_conv"] if parts[0] == "blocks" else parts[2:3]
        return ".".join(["module", *parts])

    torch.save(tensors, "new")
    torch.save({"state_dict": {older(k): x for k, x in tensors.items()}, "epoch": 3}, "old")
    torch.testing.assert_close(ofa_weights("old"), ofa_weights("new"))
    torch.save({"fc.weight": torch.ones(1)}, "other")
    with pytest.raises(InputError, match=r"not a Once-for-All super-net.*fc\.weight"):
        ofa_weights("other")
    torch.save({k: x for k, x in tensors.items() if not k.startswith("blocks.20")}, "short")
    with pytest.raises(InputError, match=r"blocks\.20\.conv has no 7x7 kernel"):
        ofa_weights("short")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SMALLEST.replace("224", "300"), "resolution: 300 is not one of 128, 132"),
        (SMALLEST + " / k3e3", "has 6, not 5 stages"),
        (SMALLEST + " k3e3 k3e3 k3e3", "depth5: 5 is not one of 2, 3, 4"),
        (SMALLEST + " k9e3", "kernel5_2: 9 is not one of 3, 5, 7"),
        (SMALLEST + " pool", "stage 5, block 2: pool is not like k3e4"),
        ('{"ks": [3, 3], "e": [3], "d": [2]}', "ks: it lists 2 numbers, not 20"),
    ],
)
def test_bad_text_names_its_position(text, message):
    with pytest.raises(InputError, match=message):
        SPACE.parse(text)
