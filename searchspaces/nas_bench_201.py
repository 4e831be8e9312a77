"""NAS-Bench-201 (Dong and Yang, 2020): one cell of four nodes and six edges, fifteen times."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from raynas import InputError, Stage, space
from raynas.errors import require_number
from searchspaces.blocks import Choose, Shape, classifier, conv, require_image, unit
from searchspaces.tokens import QUOTES, parse_tokens, words

OPS = ["none", "skip_connect", "nor_conv_1x1", "nor_conv_3x3", "avg_pool_3x3"]
EDGES = {f"edge{source}{node}": (source, node) for node in (1, 2, 3) for source in range(node)}


class Edge(nn.Module):
    """Adds an op of one node to another. As a stage, it is counted and shared on its own."""

    def __init__(self, op: str, source: int, node: int, width: int) -> None:
        super().__init__()
        self.source, self.node = source, node
        self.op: nn.Module | None = None
        if op == "skip_connect":
            self.op = nn.Identity()
        elif op == "avg_pool_3x3":
            self.op = nn.AvgPool2d(3, 1, 1, count_include_pad=False)
        elif op != "none":
            self.op = unit(width, width, kernel=int(op[-1]))

    def forward(self, given: Tensor | tuple[Tensor, ...]) -> Tensor | tuple[Tensor, ...]:
        nodes = list(given) if isinstance(given, tuple) else [given]
        if self.source == 0:
            nodes.append(torch.zeros_like(nodes[0]) if self.op is None else self.op(nodes[0]))
        elif self.op is not None:
            nodes[self.node] = nodes[self.node] + self.op(nodes[self.source])
        return nodes[3] if self.source == 2 else tuple(nodes)


class Reduction(nn.Module):
    def __init__(self, w_in: int, w_out: int) -> None:
        super().__init__()
        self.main = nn.Sequential(unit(w_in, w_out, 3, stride=2), unit(w_out, w_out, 3))
        # `ceil_mode` changes nothing at 32 px, and lets the two paths agree at odd sizes.
        pool = nn.AvgPool2d(2, ceil_mode=True)
        self.shortcut = nn.Sequential(pool, nn.Conv2d(w_in, w_out, 1, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        return self.main(x) + self.shortcut(x)


def head(width: int, classes: int) -> nn.Module:
    return nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(), classifier(width, classes))


def _parse(text: str) -> dict[str, str]:
    if "".join(words(text)).isdigit():  # The ops' indices, as in (4, 2, 1, 2, 1, 1).
        return parse_tokens(text, dict.fromkeys(EDGES, OPS))
    bare = "".join(text.lower().split()).strip(QUOTES)
    parts = [part for part in bare.split("|") if part.strip("+")]
    if len(parts) != len(EDGES):
        raise InputError(
            f"{text[:60]!r} is not six edges, as in |op~0|+|op~0|op~1|+|op~0|op~1|op~2|"
        )
    arch = {}
    for part, (name, (source, _)) in zip(parts, EDGES.items(), strict=True):
        arch[name], _, written = part.partition("~")
        if written != str(source):
            raise InputError(f"{name}: {part} must end in ~{source}")
    return arch


def _format(arch: Mapping[str, Any]) -> str:
    edges = [f"{arch[name]}~{source}" for name, (source, _) in EDGES.items()]
    return "|{}|+|{}|{}|+|{}|{}|{}|".format(*edges)


@space(parse=_parse, format=_format)
def nasbench201(
    choose: Choose, shape: Shape = (3, 32, 32), classes: int = 10, width: int = 16, cells: int = 5
) -> Iterator[Stage]:
    """NAS-Bench-201: 15,625 cells of six edges."""
    require_number("width", width, 1, whole=True)
    require_number("cells", cells, 1, whole=True)
    require_image(shape, halvings=2)
    edges = [(name, choose(name, OPS), *ends) for name, ends in EDGES.items()]
    yield Stage("stem", conv, shape[0], width, 3, activation=None)
    for level in range(3):
        if level:
            yield Stage(f"reduce{level}", Reduction, width, 2 * width)
            width *= 2
        for cell in range(level * cells, (level + 1) * cells):
            for name, op, source, node in edges:
                yield Stage(f"cell{cell}_{name}_{op}", Edge, op, source, node, width)
    yield Stage("head", head, width, classes)
