"""A convolution, its batch norm and its activation as one operation.

Small networks spend their time moving activations through memory, once for each layer.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# Each as oneDNN names it, with its settings.
ACTIVATIONS: dict[type, tuple[str, list[float]]] = {
    nn.ReLU: ("relu", []),
    nn.ReLU6: ("hardtanh", [0.0, 6.0]),
    nn.Hardswish: ("hardswish", []),
    nn.SiLU: ("swish", []),
}
WIDENING = 2  # From this factor on, the statistics of a 1x1 convolution come from its input.


class Chain(NamedTuple):
    """The paths of layers that each feed the next, and nothing else."""

    conv: str
    norm: str | None
    activation: str | None


class Fused:
    """Takes the place of a chain's `forward` methods. The layers stay, with their attributes."""

    def __init__(self, module: nn.Module, chain: Chain) -> None:
        layers: list[Any] = [None if at is None else module.get_submodule(at) for at in chain]
        self._conv, self._norm, self._activation = layers
        self._layers = [layer for layer in layers if layer is not None]

    def validate(self) -> None:
        """Fold the batch norm's present statistics into the weights."""
        weight, bias = self._conv.weight, self._conv.bias
        if self._norm is not None:
            weight, bias = self._folded(self._norm.running_mean, self._norm.running_var)
        if self._has_one_dnn(weight):
            weight = torch.ops.mkldnn._reorder_convolution_weight(weight, *self._window())
        self._replace(lambda x: self._convolve(x, weight, bias))

    def calibrate(self) -> None:
        conv = self._conv
        is_pointwise = conv.kernel_size == conv.stride == (1, 1) and self._window()[0] == [0, 0]
        widens = conv.groups == 1 and conv.out_channels >= WIDENING * conv.in_channels
        if self._norm is not None and is_pointwise and widens:
            self._replace(self._normalise_by_input)
        else:
            for layer in self._layers:
                vars(layer).pop("forward", None)

    def _replace(self, forward: Callable[[Tensor], Tensor]) -> None:
        for layer in self._layers:
            layer.forward = forward if layer is self._conv else _unchanged

    def _normalise_by_input(self, x: Tensor) -> Tensor:
        """A linear map's mean and variance follow from its input's mean and covariance."""
        norm, matrix = self._norm, self._conv.weight.flatten(1)
        pixels = x.permute(0, 2, 3, 1).flatten(0, 2)
        count, centre = len(pixels), pixels.mean(0)
        centred = pixels - centre
        variance = ((matrix @ (centred.T @ centred)) * matrix).sum(1).clamp_min(0) / count
        mean = matrix @ centre if self._conv.bias is None else matrix @ centre + self._conv.bias
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * (count / (count - 1)), norm.momentum)
        return self._convolve(x, *self._folded(mean, variance))

    def _folded(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        conv, norm = self._conv, self._norm
        scale = torch.rsqrt(variance + norm.eps)
        scale = scale if norm.weight is None else scale * norm.weight
        bias = (-mean if conv.bias is None else conv.bias - mean) * scale
        return conv.weight * scale.view(-1, 1, 1, 1), bias + (0 if norm.bias is None else norm.bias)

    def _window(self) -> tuple[list[int], Any, Any, int]:
        conv = self._conv
        padding = list(conv._reversed_padding_repeated_twice[::-2])
        return padding, conv.stride, conv.dilation, conv.groups

    def _has_one_dnn(self, weight: Tensor) -> bool:
        sides = self._conv._reversed_padding_repeated_twice
        is_plain = self._conv.padding_mode == "zeros" and sides[::2] == sides[1::2]
        is_exact = weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        return is_plain and is_exact and weight.is_cpu and torch.backends.mkldnn.is_available()

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        activation = self._activation
        if weight.is_mkldnn or self._has_one_dnn(weight):
            name, settings = ACTIVATIONS.get(type(activation), ("none", []))
            fused = torch.ops.mkldnn._convolution_pointwise.default
            y: Tensor = fused(x, weight, bias, *self._window(), name, settings, "")
            return y
        y = self._conv._conv_forward(x, weight, bias)
        return y if activation is None else type(activation).forward(activation, y)


def _unchanged(x: Tensor) -> Tensor:
    return x
