"""Single Path One-Shot (Guo et al., 2020): twenty ShuffleNetV2 units, each of four kinds."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from raynas import Stage, space
from searchspaces.blocks import Choose, Shape, classifier, conv, require_image
from searchspaces.tokens import format_digits, parse_digits

OPS = ["shuffle3", "shuffle5", "shuffle7", "xception"]  # In the order of the text form's digits.
WIDTHS = [64] * 4 + [160] * 4 + [320] * 8 + [640] * 4
FIELDS = {f"layer{layer}": OPS for layer in range(len(WIDTHS))}
NETWORKS = {"SPOS": "21012020202300003233"}


def _depthwise(width: int, kernel: int, stride: int = 1) -> nn.Module:
    return conv(width, width, kernel, stride, groups=width, activation=None)


class ShuffleUnit(nn.Module):
    """Half of the channels pass untouched or, at stride 2, all pass through a side branch."""

    def __init__(self, op: str, w_in: int, w_out: int, stride: int) -> None:
        super().__init__()
        taken, middle = w_in if stride == 2 else w_in // 2, w_out // 2
        kernel = 3 if op == "xception" else int(op[-1])
        if op == "xception":
            layers = [_depthwise(taken, 3, stride), conv(taken, middle), _depthwise(middle, 3)]
            layers += [conv(middle, middle), _depthwise(middle, 3)]
        else:
            layers = [conv(taken, middle), _depthwise(middle, kernel, stride)]
        self.main = nn.Sequential(*layers, conv(middle, w_out - taken))
        self.side: nn.Module | None = None
        if stride == 2:
            self.side = nn.Sequential(_depthwise(taken, kernel, 2), conv(taken, taken))

    def forward(self, x: Tensor) -> Tensor:
        if self.side is None:  # Taking every other channel shuffles and splits at once.
            return torch.cat([x[:, 0::2], self.main(x[:, 1::2])], 1)
        return torch.cat([self.side(x), self.main(x)], 1)


@space(parse=partial(parse_digits, fields=FIELDS), format=partial(format_digits, fields=FIELDS))
def spos(choose: Choose, shape: Shape = (3, 224, 224), classes: int = 1000) -> Iterator[Stage]:
    """Single Path One-Shot: twenty ShuffleNetV2 units of four kinds."""
    require_image(shape, halvings=5)
    w_in = 16
    yield Stage("stem", conv, shape[0], w_in, 3, 2)
    for name, w_out in zip(FIELDS, WIDTHS, strict=True):
        op = choose(name, OPS)
        yield Stage(f"{name}_{op}", ShuffleUnit, op, w_in, w_out, 1 if w_in == w_out else 2)
        w_in = w_out
    yield Stage("expand", conv, w_in, 1024)
    yield Stage("head", classifier, 1024, classes, bias=False)
