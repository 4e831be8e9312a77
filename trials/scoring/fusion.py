"""A convolution, its batch norm and its activation as one operation.

Small networks spend their time moving activations through memory, once for each layer.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

# Each as oneDNN names it, with its settings there, and as a function.
ACTIVATIONS: dict[type, tuple[str, list[float], Callable[..., Tensor]]] = {
    nn.ReLU: ("relu", [], functional.relu),
    nn.ReLU6: ("hardtanh", [0.0, 6.0], functional.relu6),
    nn.Hardswish: ("hardswish", [], functional.hardswish),
    nn.SiLU: ("swish", [], functional.silu),
}
LARGE_MATRIX = 1 << 15  # For smaller ones, a call of oneDNN costs more than it saves.
WIDENING = 2  # From this factor on, the statistics of a 1x1 convolution come from its input.


class Chain(NamedTuple):
    """The paths of layers that each feed the next, and nothing else."""

    conv: str
    norm: str | None
    activation: str | None


class Fused:
    """Replaces a chain's `forward` methods. The layers stay, with their attributes."""

    def __init__(self, module: nn.Module, chain: Chain) -> None:
        layers: list[Any] = [None if at is None else module.get_submodule(at) for at in chain]
        self._conv, self._norm, self._activation = layers
        self._layers = [layer for layer in layers if layer is not None]
        conv, sides = self._conv, self._conv._reversed_padding_repeated_twice
        self._window = list(sides[::-2]), conv.stride, conv.dilation, conv.groups
        self._has_plain_padding = conv.padding_mode == "zeros" and sides[::2] == sides[1::2]

    def validate(self) -> None:
        """Fold the batch norm's present statistics into the weights."""
        weight, bias = self._conv.weight, self._conv.bias
        if self._norm is not None:
            weight, bias = self._folded(self._norm.running_mean, self._norm.running_var)
        self._replace(partial(self._convolve, self._packed(weight), bias, self._activation))

    def calibrate(self) -> None:
        conv = self._conv
        is_pointwise = conv.kernel_size == conv.stride == (1, 1) and self._window[0] == [0, 0]
        if self._norm is None or not self._norm.training:
            self.validate()
        elif not conv.weight.is_cpu:  # On a GPU, torch's own layers take fewer kernels.
            for layer in self._layers:
                vars(layer).pop("forward", None)
        elif is_pointwise and conv.groups == 1 and conv.out_channels >= WIDENING * conv.in_channels:
            self._replace(self._normalise_by_input)
        else:
            self._replace(partial(self._normalise_in_place, self._packed(conv.weight)))

    @property
    def is_plain(self) -> bool:
        """Whether its layers run as they are."""
        return "forward" not in vars(self._conv)

    def _replace(self, forward: Callable[[Tensor], Tensor]) -> None:
        for layer in self._layers:
            layer.forward = forward if layer is self._conv else _unchanged

    def _normalise_by_input(self, x: Tensor) -> Tensor:
        """A linear map's mean and variance follow from its input's mean and covariance."""
        matrix, pixels = self._conv.weight.flatten(1), x.permute(0, 2, 3, 1).flatten(0, 2)
        count, centre = len(pixels), pixels.mean(0)
        centred = pixels - centre
        variance = ((matrix @ (centred.T @ centred)) * matrix).sum(1).clamp_min(0) / count
        mean = matrix @ centre if self._conv.bias is None else matrix @ centre + self._conv.bias
        self._record(mean, variance, count)
        return self._convolve(*self._folded(mean, variance), self._activation, x)

    def _normalise_in_place(self, weight: Tensor, x: Tensor) -> Tensor:
        """Batch norm by rows of pixels. torch's goes pixel by pixel, slowly for few channels."""
        y = self._convolve(weight, self._conv.bias, None, x).permute(0, 2, 3, 1).contiguous()
        rows = y.flatten(0, 1)
        by_column = torch.batch_norm_update_stats(rows.flatten(1), None, None, 0)
        means, variances = (values.view(rows.shape[1:]) for values in by_column)
        mean = means.mean(0)
        variance = (variances + (means - mean).square()).mean(0)
        self._record(mean, variance, y.shape[:3].numel())
        scale, shift = (v.expand_as(means).contiguous() for v in self._affine(mean, variance))
        torch.addcmul(shift, rows, scale, out=rows)
        return _activated(y.permute(0, 3, 1, 2), self._activation)

    def _record(self, mean: Tensor, variance: Tensor, count: int) -> None:
        share = 1 / int(self._norm.num_batches_tracked.add_(1))
        self._norm.running_mean.lerp_(mean, share)
        self._norm.running_var.lerp_(variance * (count / (count - 1)), share)

    def _affine(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        norm, scale = self._norm, torch.rsqrt(variance + self._norm.eps)
        scale = scale if norm.weight is None else scale * norm.weight
        return scale, -mean * scale if norm.bias is None else norm.bias.addcmul(
            mean, scale, value=-1
        )

    def _folded(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        conv = self._conv
        scale, shift = self._affine(mean if conv.bias is None else mean - conv.bias, variance)
        return conv.weight * scale.view(-1, 1, 1, 1), shift

    def _has_one_dnn(self, weight: Tensor) -> bool:
        is_exact = weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        is_there = weight.is_cpu and torch.backends.mkldnn.is_available()
        return self._has_plain_padding and is_exact and is_there

    def _packed(self, weight: Tensor) -> Tensor:
        """The weight in oneDNN's own layout, which each call would otherwise convert it to."""
        pack = torch.ops.mkldnn._reorder_convolution_weight
        return pack(weight, *self._window) if self._has_one_dnn(weight) else weight

    def _convolve(self, weight: Tensor, bias: Tensor | None, activation: Any, x: Tensor) -> Tensor:
        if not (weight.is_mkldnn or self._has_one_dnn(weight)):
            return _activated(self._conv._conv_forward(x, weight, bias), activation)
        name, settings, _ = ACTIVATIONS.get(type(activation), ("none", [], None))
        fused = torch.ops.mkldnn._convolution_pointwise.default
        return fused(x, weight, bias, *self._window, name, settings, "")


def _activated(y: Tensor, activation: nn.Module | None) -> Tensor:
    return y if activation is None else ACTIVATIONS[type(activation)][2](y, inplace=True)


def _unchanged(x: Tensor) -> Tensor:
    return x


def _pool(pool: Any, x: Tensor) -> Tensor:
    """As a convolution, which on a CPU is up to ten times as fast."""
    if not (x.is_cpu and x.ndim == 4 and x.dtype == torch.float32):
        return nn.AvgPool2d.forward(pool, x)
    kernel = torch.ones(x.shape[1], 1, *nn.modules.utils._pair(pool.kernel_size))
    sums = partial(functional.conv2d, stride=pool.stride, padding=pool.padding, groups=x.shape[1])
    ones = torch.ones_like(x[:1])
    return sums(x, kernel).mul_(nn.AvgPool2d.forward(pool, ones) / sums(ones, kernel))


def _linear(layer: Any, x: Tensor) -> Tensor:
    """Tokens go through oneDNN. On AMD's processors, torch's default takes twice as long."""
    is_exact = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (x.ndim == 3 and x.is_cpu and is_exact and torch.backends.mkldnn.is_available()):
        return nn.Linear.forward(layer, x)
    return torch.ops.mkldnn._linear_pointwise(x, layer.weight, layer.bias, "none", [], "")


def fuse(module: nn.Module, chains: Iterable[Chain]) -> list[Fused]:
    for layer in module.modules():
        if type(layer) is nn.AvgPool2d and not layer.ceil_mode:
            layer.forward = partial(_pool, layer)  # type: ignore[method-assign]
        if type(layer) is nn.Linear and layer.weight.numel() >= LARGE_MATRIX:
            layer.forward = vars(layer).get("forward") or partial(_linear, layer)  # type: ignore[method-assign]
    return [Fused(module, chain) for chain in chains]
