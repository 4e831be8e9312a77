"""DARTS's space of cells, and PaddleSlim's space of widths for fixed cells."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from raynas import InputError, Stage, space
from raynas.errors import listing, require_number
from raynas.spaces.relaxed import Factor, LogChances, RelaxedSpace
from searchspaces.blocks import Choose, Shape
from searchspaces.darts_cells import layers
from searchspaces.darts_cells.genotype import OPS, SEARCHED, Cell, Genotype, read
from searchspaces.darts_cells.published import cell
from searchspaces.tokens import Fields, format_tokens, parse_tokens

NODES = (2, 3, 4, 5)
# Published pairs are in no order, and a text form keeps the one it has.
INPUTS = {node: [f"{a}+{b}" for a, b in itertools.permutations(range(node), 2)] for node in NODES}
MIRRORED = -1000  # The log probability of a descending pair, which repeats a network.

FIXED = Genotype(
    cell("d3:0 s3:1  s3:0 s3:1  s3:0 s3:1  id:0 s3:1"),
    cell("mx:0 id:1  mx:1 id:2  id:2 d5:3  id:2 mx:1"),
)
WIDTHS = [4, 8, 12, 16, 20, 36, 54, 72, 90, 108, 144, 180, 216, 252]


def evaluated(
    genotype: Genotype,
    shape: Shape,
    classes: int | None = None,
    width: int | None = None,
    cells: int | None = None,
) -> Iterator[Stage]:
    """By default, the network that the paper trains on CIFAR-10 or on ImageNet."""
    imagenet = layers.is_imagenet(shape)
    usual = (1000, 48, 14) if imagenet else (10, 36, 20)
    classes, width, cells = (
        default if given is None else given
        for given, default in zip((classes, width, cells), usual, strict=True)
    )
    require_number("width", width, 2, whole=True)
    require_number("cells", cells, 3, whole=True)
    if imagenet and width % 2:
        raise InputError(
            f"width: {width} is odd, and the ImageNet stem halves it", argument="width"
        )
    first, second = layers.reductions(cells)
    widths = [width * 2 ** ((index >= first) + (index >= second)) for index in range(cells)]
    return layers.stages(genotype, shape, classes, width if imagenet else 3 * width, widths)


def _genotype(choose: Choose, ops: Sequence[str]) -> Genotype:
    def edges(kind: str) -> Iterator[tuple[str, int]]:
        for node in NODES:
            inputs = choose(f"{kind}{node}_inputs", INPUTS[node])
            yield choose(f"{kind}{node}_first", ops), int(inputs[0])
            yield choose(f"{kind}{node}_second", ops), int(inputs[2])

    return Genotype(Cell(list(edges("normal"))), Cell(list(edges("reduce"))))


def _parse(text: str, ops: Sequence[str]) -> dict[str, str]:
    arch: dict[str, str] = {}
    beyond = "network(text) builds a genotype from outside the space"
    for kind, (edges, concat) in read(text)._asdict().items():
        if len(edges) != 2 * len(NODES):
            raise InputError(f"{kind} has {len(edges)} edges, not 8. {beyond}")
        if concat != NODES:
            raise InputError(f"{kind}_concat: {list(concat)} is not {list(NODES)}. {beyond}")
        for index, (op, _) in enumerate(edges):
            if op not in ops:
                where = f"{kind}, edge {index} (into node {2 + index // 2})"
                raise InputError(f"{where}: {op} is not one of {listing(ops)}. {beyond}")
        for node, (first, a), (second, b) in zip(NODES, edges[::2], edges[1::2], strict=True):
            name = f"{kind}{node}"
            if a == b:
                raise InputError(
                    f"{kind}, node {node}: it reads {a} twice, not two of "
                    f"{listing(range(node))}. {beyond}"
                )
            arch |= {f"{name}_inputs": f"{a}+{b}", f"{name}_first": first, f"{name}_second": second}
    return arch


@space(parse=_parse, format=lambda arch: str(_genotype(lambda name, _: arch[name], OPS)))
def darts(
    choose: Choose,
    shape: Shape = (3, 32, 32),
    classes: int | None = None,
    width: int | None = None,
    cells: int | None = None,
    ops: Sequence[str] = SEARCHED,
) -> Iterator[Stage]:
    """DARTS: inputs and ops of a normal and a reducing cell."""
    if ops is not SEARCHED and (isinstance(ops, str) or not set(ops) <= set(OPS)):
        raise InputError(f"ops: {ops!r} is not a list from {listing(OPS)}", argument="ops")
    yield from evaluated(_genotype(choose, ops), shape, classes, width, cells)


def darts_edges(
    choose: Choose,
    shape: Shape = (3, 32, 32),
    classes: int | None = None,
    width: int | None = None,
    cells: int | None = None,
    ops: Sequence[str] = SEARCHED,
) -> Iterator[Stage]:
    """The network that DARTS searches in: 14 edges a cell, by default 8 cells of width 16."""

    def dense(kind: str) -> Cell:
        ends = [(source, node) for node in NODES for source in range(node)]
        return layers.DenseCell([(choose(f"{kind}{a}to{b}", ["none", *ops]), a) for a, b in ends])

    genotype = Genotype(dense("normal"), dense("reduce"))
    yield from evaluated(genotype, shape, classes, width or 16, cells or 8)


def _node_factors(logs: LogChances) -> list[Factor]:
    """A node's most likely setting is the paper's: its two strongest edges, `none` left out."""

    def ways(kind: str, node: int) -> Iterator[tuple[float, dict[str, Any]]]:
        name = f"{kind}{node}"
        for a, b in itertools.permutations(range(node), 2):
            edges = (logs[f"{kind}{source}to{node}"].items() for source in (a, b))
            for (first, one), (second, other) in itertools.product(*edges):
                if "none" not in (first, second):
                    ops = {f"{name}_first": first, f"{name}_second": second}
                    mirrored = MIRRORED if a > b else 0
                    yield one + other + mirrored, {f"{name}_inputs": f"{a}+{b}", **ops}

    return [list(ways(kind, node)) for kind in Genotype._fields for node in NODES]


darts.__wrapped__.relaxed = RelaxedSpace(darts_edges, _node_factors)


def _fields(cells: int) -> Fields:
    require_number("cells", cells, 3, whole=True)
    return {f"width{index}": WIDTHS for index in range(cells)}


@space(
    parse=lambda text, cells: parse_tokens(text, _fields(cells)),
    format=lambda arch, cells: format_tokens(arch, _fields(cells)),
)
def darts_widths(
    choose: Choose, shape: Shape = (3, 32, 32), classes: int = 10, cells: int = 20
) -> Iterator[Stage]:
    """PaddleSlim's DartsSpace: a width for each of twenty fixed cells."""
    widths = [choose(name, WIDTHS) for name in _fields(cells)]
    yield from layers.stages(FIXED, shape, classes, 108, widths, elastic=True)
