"""Layers that several families share."""

from collections.abc import Callable

from torch import Tensor, nn

Activation = Callable[..., nn.Module]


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


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def mobile_block(w_in: int, w_out: int, kernel: int, expansion: int, stride: int) -> nn.Module:
    """The inverted bottleneck of MobileNetV2 (Sandler et al., 2018)."""
    hidden = w_in * expansion
    chain = Residual if stride == 1 and w_in == w_out else nn.Sequential
    return chain(
        conv(w_in, hidden),
        conv(hidden, hidden, kernel, stride, groups=hidden),
        conv(hidden, w_out, activation=None),
    )


def classifier(w_in: int, classes: int) -> nn.Module:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(w_in, classes))
