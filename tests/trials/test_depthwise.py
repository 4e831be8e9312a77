"""Depthwise convolutions train with torch's own gradients."""

import copy
import random

import pytest
import torch
from torch import nn

from trials.training.depthwise import split_wide_kernel


@pytest.mark.parametrize("seed", range(40))
def test_the_gradients_are_those_of_a_plain_layer_in_double_precision(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    channels, side, stride = rng.choice([1, 3, 8, 20]), rng.choice([5, 7, 9]), rng.choice([1, 2, 3])
    layer = nn.Conv2d(channels, channels, side, stride, side // 2, groups=channels, bias=seed % 2)
    plain = copy.deepcopy(layer).double()
    split_wide_kernel(layer)
    x = torch.randn(3, channels, rng.randint(1, 12), rng.randint(1, 12))
    x = x.to(memory_format=rng.choice([torch.channels_last, torch.contiguous_format]))
    found, wanted = (
        torch.autograd.grad(module(given).sin().sum(), [given, *module.parameters()])
        for module, given in ((layer, x.requires_grad_()), (plain, x.double()))
    )
    assert "_conv_forward" in vars(layer)
    torch.testing.assert_close(found, wanted, check_dtype=False, atol=1e-4, rtol=1e-4)
