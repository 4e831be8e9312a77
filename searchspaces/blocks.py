"""Layers that several families share."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from raynas import InputError

Activation = Callable[..., nn.Module]
Choose = Callable[[str, Sequence[Any]], Any]  # From a choice's name and options, to one of them.
Shape = tuple[int, ...]  # Of one input.


def conv(
    w_in: int,
    w_out: int,
    kernel: int = 1,
    stride: int = 1,
    groups: int = 1,
    activation: Activation | None = nn.ReLU,
) -> nn.Sequential:
    """A convolution that keeps its size, batch norm and an activation."""
    return nn.Sequential(
        nn.Conv2d(w_in, w_out, kernel, stride, kernel // 2, groups=groups, bias=False),
        nn.BatchNorm2d(w_out),
        *([activation(inplace=True)] if activation else []),
    )


def unit(w_in: int, w_out: int, kernel: int, stride: int = 1) -> nn.Module:
    """The activation comes first, as in cell spaces."""
    return nn.Sequential(nn.ReLU(), *conv(w_in, w_out, kernel, stride, activation=None))


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def mobile_block(
    w_in: int,
    w_out: int,
    kernel: int,
    expansion: int,
    stride: int,
    activation: Activation = nn.ReLU,
) -> nn.Module:
    """The inverted bottleneck of MobileNetV2 (Sandler et al., 2018)."""
    hidden = w_in * expansion
    chain = Residual if stride == 1 and w_in == w_out else nn.Sequential
    return chain(
        conv(w_in, hidden, activation=activation),
        conv(hidden, hidden, kernel, stride, hidden, activation),
        conv(hidden, w_out, activation=None),
    )


def classifier(w_in: int, classes: int, bias: bool = True) -> nn.Sequential:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(w_in, classes, bias))


def require_image(shape: Shape, halvings: int) -> None:
    """Each stride must have two pixels or more to halve."""
    if len(shape) != 3 or not all(isinstance(size, int) and size > 0 for size in shape):
        raise InputError(
            f"shape: {shape} is not an image's channels, height and width, like (3, 32, 32)",
            argument="shape",
        )
    if min(shape[1:]) < (least := 2**halvings // 2 + 1):
        raise InputError(
            f"an input of {shape[1]}x{shape[2]} is too small for these networks: their strides "
            f"halve it {halvings} times, which takes {least}x{least} or more",
            argument="shape",
        )
