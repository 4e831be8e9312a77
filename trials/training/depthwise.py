"""A faster backward pass for depthwise convolutions of 5x5 and larger, on a CPU.

oneDNN's fast kernel for their weights' gradient is at most three taps wide. Its fallback takes ten
times as long as the forward pass.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

TAPS = 3
_backward = torch.ops.aten.convolution_backward


def split_wide_kernel(layer: nn.Module) -> None:
    """If it is such a convolution, compute its weights' gradient in strips of `TAPS` columns."""
    if type(layer) is not nn.Conv2d or not layer.groups == layer.in_channels == layer.out_channels:
        return
    side = layer.kernel_size[0]
    is_square = layer.kernel_size == (side, side) and layer.stride[0] == layer.stride[1]
    is_centred = side % 2 and layer.padding == (side // 2,) * 2 and layer.padding_mode == "zeros"
    if side > TAPS and is_square and is_centred and layer.dilation == (1, 1):
        layer._conv_forward = functools.partial(_convolve, layer)  # type: ignore[method-assign]


def _convolve(conv: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    is_plain = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (is_plain and x.ndim == 4 and weight.requires_grad and torch.is_grad_enabled()):
        return nn.Conv2d._conv_forward(conv, x, weight, bias)
    y: Tensor = _Depthwise.apply(x, weight, conv.stride[0])
    return y if bias is None else y + bias.view(-1, 1, 1)


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, stride: int) -> Tensor:
        context.save_for_backward(x, weight)
        context.stride = stride
        return functional.conv2d(x, weight, None, stride, weight.shape[-1] // 2, 1, len(weight))

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor | None, Tensor, None]:
        (x, weight), stride = context.saved_tensors, context.stride
        channels, side = len(weight), weight.shape[-1]
        half, width = side // 2, (outer.shape[-1] - 1) * stride + TAPS

        def gradients(x: Tensor, like: Tensor, padding: list[int], wanted: int) -> Tensor:
            settings = [stride] * 2, padding, [1, 1], False, [0, 0], channels
            mask = [place == wanted for place in range(3)]
            return _backward(outer, x, like, None, *settings, mask)[wanted]

        # The fast kernel must fit into its input, and a strip must not lie wholly outside it.
        margin = half if min(x.shape[-2:]) < side else 0
        wide = functional.pad(x, [margin] * 4) if margin else x
        kernel = weight[..., :TAPS].contiguous(memory_format=torch.channels_last)
        strips = []
        for start in range(0, side, TAPS):
            left = half - margin - start  # Below zero, padding crops.
            strip = functional.pad(wide, [left, width - left - wide.shape[-1]])
            strips.append(gradients(strip, kernel, [half - margin, 0], 1))
        by_weight = torch.cat(strips, -1)[..., :side]
        if not context.needs_input_grad[0]:
            return None, by_weight, None
        if stride > 1:
            return gradients(x, weight, [half, half], 0), by_weight, None
        return (
            functional.conv2d(outer, weight.flip(2, 3), None, 1, half, 1, channels),
            by_weight,
            None,
        )
