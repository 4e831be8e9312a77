"""The size space of NATS-Bench (Dong et al., 2021): five widths around one fixed cell."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from raynas import Stage, space
from searchspaces.blocks import Choose, Shape, conv, require_image, unit
from searchspaces.nas_bench_201 import Reduction, head
from searchspaces.tokens import by_name, words

WIDTHS = list(range(8, 65, 8))
NAMES = [f"width{layer}" for layer in range(5)]


class Cell(nn.Module):
    """A 3x3 convolution on each edge, but a skip from the first node to the last."""

    def __init__(self, w_in: int, w_out: int) -> None:
        super().__init__()
        self.edge01, self.edge02 = unit(w_in, w_out, 3), unit(w_in, w_out, 3)
        self.edge12, self.edge13, self.edge23 = (unit(w_out, w_out, 3) for _ in range(3))
        self.edge03 = nn.Identity() if w_in == w_out else unit(w_in, w_out, 1)

    def forward(self, x: Tensor) -> Tensor:
        one = self.edge01(x)
        two = self.edge02(x) + self.edge12(one)
        return self.edge03(x) + self.edge13(one) + self.edge23(two)


def _parse(text: str) -> dict[str, str]:
    return by_name(words(text.replace(":", " ")), NAMES, "widths, as in 8:16:24:32:64")


def _format(arch: Mapping[str, Any]) -> str:
    return ":".join(str(arch[name]) for name in NAMES)


@space(parse=_parse, format=_format)
def nats_size(choose: Choose, shape: Shape = (3, 32, 32), classes: int = 10) -> Iterator[Stage]:
    """NATS-Bench's size space: 32,768 choices of five widths."""
    require_image(shape, halvings=2)
    widths = [choose(name, WIDTHS) for name in NAMES]
    yield Stage("stem", conv, shape[0], widths[0], 3, activation=None)
    for layer, (w_in, w_out) in enumerate(zip([widths[0], *widths], widths, strict=False)):
        yield Stage(f"layer{layer}", Reduction if layer % 2 else Cell, w_in, w_out)
    yield Stage("head", head, widths[-1], classes)
