"""Genotypes: the two cells of a DARTS network, and their text form."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from raynas import InputError
from raynas.errors import listing
from searchspaces.tokens import QUOTES, words

SEARCHED = (
    "max_pool_3x3",
    "avg_pool_3x3",
    "skip_connect",
    "sep_conv_3x3",
    "sep_conv_5x5",
    "dil_conv_3x3",
    "dil_conv_5x5",
)
OPS = (*SEARCHED, "sep_conv_7x7", "conv_7x1_1x7")
MOST_NODES = 100

_SPELLINGS = {op.replace("_", ""): op for op in OPS}  # Text from a PDF may have lost its `_`.
_KEY = re.compile(r"(normal_?concat|reduce_?concat|normal|reduce)[=:]")
_CONCAT = re.compile(r"range\((\d{1,3}),(\d{1,3})\)|[\[(]([\d,]*)[\])]")


class Cell(NamedTuple):
    """Nodes 0 and 1 are the two cells before. Each further node sums two edges."""

    edges: Sequence[tuple[str, int]]  # An op, and the node that it reads.
    concat: Sequence[int] = (2, 3, 4, 5)  # The nodes that make the output.


class Genotype(NamedTuple):
    normal: Cell
    reduce: Cell

    def __str__(self) -> str:
        parts = [
            f"{kind}={list(cell.edges)}, {kind}_concat={list(cell.concat)}"
            for kind, cell in self._asdict().items()
        ]
        return f"Genotype({', '.join(parts)})"


def read(text: str) -> Genotype:
    """From flat or nested pairs, with `range(2, 6)` or a list for each concat."""
    bare = re.sub(rf"[\s\\{QUOTES}]", "", text.lower())
    _, *split = _KEY.split(bare)
    keys = [key.replace("_", "") for key in split[::2]]
    if len(set(keys)) < len(keys):
        raise InputError("the text holds more than one genotype")
    parts = dict(zip(keys, split[1::2], strict=True))
    return Genotype(*(_cell(kind, parts) for kind in Genotype._fields))


def _cell(kind: str, parts: dict[str, str]) -> Cell:
    if kind not in parts:
        raise InputError(
            f"the genotype has no `{kind}`. Write Genotype(normal=[('sep_conv_3x3', 0), ...], "
            "normal_concat=range(2, 6), reduce=[...], reduce_concat=range(2, 6))"
        )
    items = words(parts[kind].replace("}", ""))
    edges = [_edge(kind, at // 2, *items[at : at + 2]) for at in range(0, len(items), 2)]
    if len(edges) % 2 or not 0 < len(edges) <= 2 * MOST_NODES:
        raise InputError(
            f"{kind} has {len(edges)} edges, and a cell needs two for each of its 1 to "
            f"{MOST_NODES} nodes: 8 in DARTS"
        )
    nodes = range(2, 2 + len(edges) // 2)
    if (written := parts.get(f"{kind}concat")) is None:
        return Cell(edges, tuple(nodes))
    listed: Sequence[int | str] = ()
    if found := _CONCAT.match(re.sub(r"np\.int\d\d\((\d+)\)", r"\1", written)):
        listed = range(int(found[1]), int(found[2])) if found[1] else words(found[3])
    if not listed or not set(map(str, listed)) <= set(map(str, nodes)):
        raise InputError(
            f"{kind}_concat: {written[:40].rstrip(',')} is not a list of nodes from "
            f"{listing(nodes)}"
        )
    return Cell(edges, tuple(map(int, listed)))


def _edge(kind: str, index: int, op: str, source: str = "nothing") -> tuple[str, int]:
    node = 2 + index // 2
    where = f"{kind}, edge {index} (into node {node})"
    if (known := _SPELLINGS.get(op.replace("_", ""))) is None:
        raise InputError(f"{where}: {op[:40]} is not one of {listing(OPS)}")
    if source not in map(str, range(node)):
        raise InputError(f"{where}: its input {source[:40]} is not one of {listing(range(node))}")
    return known, int(source)
