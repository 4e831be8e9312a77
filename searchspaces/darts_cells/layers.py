"""The network of a genotype.

Each edge is a stage, so that it is counted and shared on its own. Stages pass tuples: between
cells, the outputs of the last two; inside a cell, the last cell's output, then the nodes so far.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from raynas import Stage
from searchspaces.blocks import Shape, classifier, conv, require_image, unit
from searchspaces.darts_cells.genotype import Cell, Genotype

IMAGENET_SIDE = 128  # From this size on, a network is the ImageNet variant.

Tensors = tuple[Tensor, ...]


def is_imagenet(shape: Shape) -> bool:
    return len(shape) == 3 and min(shape[1:]) >= IMAGENET_SIDE


def reductions(cells: int) -> tuple[int, int]:
    return cells // 3, 2 * cells // 3


def _joined(parts: Sequence[Tensor], elastic: bool) -> Tensor:
    """Where widths vary, channels alternate, so that the leading ones are each part's leading."""
    return torch.stack(list(parts), 2).flatten(1, 2) if elastic else torch.cat(list(parts), 1)


class FactorizedReduce(nn.Module):
    def __init__(self, w_in: int, w_out: int, elastic: bool) -> None:
        super().__init__()
        self.even = nn.Conv2d(w_in, w_out // 2, 1, 2, bias=False)
        self.odd = nn.Conv2d(w_in, w_out // 2, 1, 2, bias=False)
        self.norm, self.elastic = nn.BatchNorm2d(w_out), elastic

    def forward(self, x: Tensor) -> Tensor:
        x = x.relu()
        shifted = nn.functional.pad(x[..., 1:, 1:], (0, 1, 0, 1))  # For odd sizes.
        return self.norm(_joined([self.even(x), self.odd(shifted)], self.elastic))


class Zero(nn.Module):
    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        return torch.zeros_like(x[..., :: self.stride, :: self.stride])


class DenseCell(Cell):
    """Each node reads every earlier one, as while DARTS searches. An op may be `none`."""


def _separable(width: int, kernel: int, stride: int, dilation: int = 1) -> list[nn.Module]:
    padding = dilation * (kernel // 2)
    depthwise = nn.Conv2d(width, width, kernel, stride, padding, dilation, width, bias=False)
    return [nn.ReLU(), depthwise, *conv(width, width, activation=None)]


def _op(name: str, width: int, stride: int, elastic: bool) -> nn.Module:
    kernel = int(name[-1]) if name[-1].isdigit() else 1
    match name.split("_")[0]:
        case "none":
            return Zero(stride)
        case "skip":
            return nn.Identity() if stride == 1 else FactorizedReduce(width, width, elastic)
        case "max":
            return nn.MaxPool2d(3, stride, 1)
        case "avg":
            return nn.AvgPool2d(3, stride, 1, count_include_pad=False)
        case "sep":
            return nn.Sequential(*_separable(width, kernel, stride), *_separable(width, kernel, 1))
        case "dil":
            return nn.Sequential(*_separable(width, kernel, stride, dilation=2))
    across = nn.Conv2d(width, width, (1, 7), (1, stride), (0, 3), bias=False)
    down = nn.Conv2d(width, width, (7, 1), (stride, 1), (3, 0), bias=False)
    return nn.Sequential(nn.ReLU(), across, down, nn.BatchNorm2d(width))


class Stem(nn.Module):
    def __init__(self, w_in: int, w_out: int, imagenet: bool) -> None:
        super().__init__()
        self.first: nn.Module = conv(w_in, w_out, 3, activation=None)
        self.second: nn.Module = nn.Identity()
        if imagenet:
            half = conv(w_in, w_out // 2, 3, 2)
            self.first = nn.Sequential(half, conv(w_out // 2, w_out, 3, 2, activation=None))
            self.second = unit(w_out, w_out, 3, 2)

    def forward(self, x: Tensor) -> Tensors:
        older = self.first(x)
        return older, self.second(older)


class Older(nn.Module):
    """Makes node 0, of the cell before last."""

    def __init__(self, w_in: int, w_out: int, halves: bool, elastic: bool) -> None:
        super().__init__()
        self.op = FactorizedReduce(w_in, w_out, elastic) if halves else unit(w_in, w_out, 1)

    def forward(self, x: Tensors) -> Tensors:
        return x[1], self.op(x[0])


class Newer(nn.Module):
    """Makes node 1, of the last cell."""

    def __init__(self, w_in: int, w_out: int) -> None:
        super().__init__()
        self.op = unit(w_in, w_out, 1)

    def forward(self, x: Tensors) -> Tensors:
        return *x, self.op(x[0])


class Edge(nn.Module):
    """Opens a node, or adds to the last one."""

    def __init__(
        self, op: str, source: int, opens: bool, width: int, stride: int, elastic: bool
    ) -> None:
        super().__init__()
        self.op, self.source, self.opens = _op(op, width, stride, elastic), source, opens
        self.drop_path = 0.0  # `Train` raises it.

    def forward(self, x: Tensors) -> Tensors:
        y = self.op(x[1 + self.source])
        if self.training and self.drop_path and not isinstance(self.op, nn.Identity):
            y = y * nn.functional.dropout(y.new_ones(len(y), 1, 1, 1), self.drop_path)
        return (*x, y) if self.opens else (*x[:-1], x[-1] + y)


class Concat(nn.Module):
    def __init__(self, nodes: Sequence[int], elastic: bool) -> None:
        super().__init__()
        self.nodes, self.elastic = nodes, elastic

    def forward(self, x: Tensors) -> Tensors:
        return x[0], _joined([x[1 + node] for node in self.nodes], self.elastic)


class TappedConcat(Concat):
    """Where `Train` attaches the auxiliary head, which is no part of the network."""

    def __init__(self, nodes: Sequence[int], elastic: bool, width: int, classes: int) -> None:
        super().__init__(nodes, elastic)
        self.width, self.classes = width, classes

    def auxiliary_head(self) -> nn.Module:
        wide = nn.Conv2d(128, 768, 2, bias=False), nn.BatchNorm2d(768), nn.ReLU()
        linear = nn.Linear(768, self.classes)
        return Head(nn.ReLU(), Quarters(), conv(self.width, 128), *wide, nn.Flatten(), linear)


class Quarters(nn.Module):
    """Pools to 2x2: by 5x5 windows at the published 7 and 8 px, and in proportion at others."""

    def forward(self, x: Tensor) -> Tensor:
        strides = [max(1, side * 3 // 8) for side in x.shape[2:]]
        windows = [max(1, side - stride) for side, stride in zip(x.shape[2:], strides, strict=True)]
        return nn.functional.avg_pool2d(x, windows, strides).expand(-1, -1, 2, 2)


class Head(nn.Sequential):
    def forward(self, x: Tensors) -> Tensor:
        return super().forward(x[1])


def _head(width: int, classes: int) -> nn.Module:
    return Head(*classifier(width, classes))


def stages(
    genotype: Genotype,
    shape: Shape,
    classes: int,
    stem: int,
    widths: Sequence[int],
    elastic: bool = False,
) -> Iterator[Stage]:
    """One cell for each of `widths`."""
    require_image(shape, halvings=2)
    halved, reducing = is_imagenet(shape), reductions(len(widths))
    yield Stage("stem", Stem, shape[0], stem, halved)
    older = newer = stem
    plans = [list(_edges(genotype.normal, 1)), list(_edges(genotype.reduce, 2))]
    for index, width in enumerate(widths):
        name, reduces = f"cell{index}_", index in reducing
        yield Stage(name + "older", Older, older, width, halved, elastic)
        yield Stage(name + "newer", Newer, newer, width)
        for label, op, source, opens, stride in plans[reduces]:
            yield Stage(name + label, Edge, op, source, opens, width, stride, elastic)
        concat = genotype[reduces].concat
        older, newer, halved = newer, width * len(concat), reduces
        if index == reducing[1]:
            yield Stage(name + "concat", TappedConcat, concat, elastic, newer, classes)
        else:
            yield Stage(name + "concat", Concat, concat, elastic)
    yield Stage("head", _head, newer, classes)


def _edges(cell: Cell, stride: int) -> Iterator[tuple[str, str, int, bool, int]]:
    """By their inputs, so that the order of a pair does not make another network."""
    edges, node = cell.edges, 1
    if isinstance(cell, DenseCell):
        for op, source in edges:
            node += source == 0
            yield f"{source}to{node}_{op}", op, source, source == 0, stride if source < 2 else 1
        return
    for node in range(2, 2 + len(edges) // 2):
        first, second = sorted(edges[2 * node - 4 : 2 * node - 2], key=lambda edge: edge[1])
        for opens, (op, source) in ((True, first), (False, second)):
            again = "_again" if first == second and not opens else ""
            yield f"{source}to{node}_{op}{again}", op, source, opens, stride if source < 2 else 1
