"""What the graph of a whole network says about it: features for a model, and its function."""

import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

SUM, ZEROS = "sum", "zeros"  # Labels of operations. All others are hashes.

FEATURES = (
    "longest path",  # Paths go from input to output, and their lengths count layers.
    "shortest path",
    "mean path",
    "paths",  # This and the next are logarithms.
    "shortest paths",
    "receptive field",
    "fewest poolings",
    "mean poolings",
    "bottleneck",  # The fewest channels on the widest path.
    "live MACs",
    "live layers",
    "live poolings",
)


class Operation(NamedTuple):
    """One call of torch or, once they are merged, a chain of them."""

    label: Hashable  # Equal for the same function, settings and shapes.
    reads: tuple[int, ...]  # Places among the stage's inputs, followed by its operations.
    keeps_zeros: bool = False
    macs: int = 0
    layers: int = 0  # Convolutions and matrix products.
    poolings: int = 0  # Those with a window.
    field: float = 0  # What its convolutions add to the receptive field, as a share of the input.
    width: int = 0  # The channels that its first layer reads,
    narrowest: int = 0  # and the fewest that a later one does.


class Flow(NamedTuple):
    """The operations of one stage."""

    operations: tuple[Operation, ...]
    outputs: tuple[int, ...]  # Places, as in `reads`.


class Structure(NamedTuple):
    """An operation is live if the input reaches it, and it reaches the output."""

    features: tuple[float, ...] | None  # As in `FEATURES`. None if no operation is live.
    function: Hashable  # Equal for networks whose live operations form the same graph.
    dead: int  # The layers and poolings that are not live.


class _Paths(NamedTuple):
    """All the paths from the network's input to one tensor."""

    longest: int = 0
    shortest: int = 0
    mean: float = 0
    count_all: int = 1
    count_shortest: int = 1
    field: float = 0
    fewest_poolings: int = 0
    mean_poolings: float = 0
    bottleneck: float = math.inf


def structure_of(flows: Iterable[Flow], inputs: int) -> Structure:
    """`flows` are those of a network's stages, and it takes so many tensors."""
    nodes, outputs = _graph(flows, inputs)
    # A hash of the expression that makes a tensor. That of a sum does not depend on the order.
    hashes, paths = [hash((x,)) for x in range(inputs)], list[_Paths | None]([_Paths()] * inputs)
    for operation, reads in nodes[inputs:]:
        if operation.label is SUM:
            hashes.append(hashes[reads[0]] + hashes[reads[1]])
        else:
            hashes.append(hash((operation.label, *[hashes[x] if x >= 0 else 0 for x in reads])))
        paths.append(_after(operation, _joined([paths[x] for x in reads if x >= 0])))
    # Hashes from the output backwards tell one layer with two readers from two equal layers.
    uses = dict.fromkeys((x for x in outputs if x >= 0), 1)
    function = macs = layers = poolings = 0
    for place in range(len(nodes) - 1, inputs - 1, -1):
        if (use := uses.get(place)) is not None:
            operation, reads = nodes[place]
            if operation.label is not SUM:
                use = hash((use, hashes[place]))
                function += use
                macs += operation.macs
                layers += operation.layers
                poolings += operation.poolings
            for read in reads:
                uses[read] = uses.get(read, 0) + use
    found = _joined([paths[x] for x in outputs if x >= 0])
    dead = sum(operation.layers + operation.poolings for operation, _ in nodes) - layers - poolings
    if found is None:
        return Structure(None, 0, dead)
    counts = math.log(found.count_all), math.log(found.count_shortest)
    bottleneck = found.bottleneck if found.bottleneck < math.inf else 0
    features = (*found[:3], *counts, *found[5:8], bottleneck, macs, layers, poolings)
    return Structure(features, (function, *(hashes[x] for x in outputs if x >= 0)), dead)


_Node = tuple[Operation, list[int]]


def _graph(flows: Iterable[Flow], inputs: int) -> tuple[list[_Node], list[int]]:
    """The stages' operations in one list, and the places of the outputs. -1 stands for zeros."""
    nodes: list[_Node] = [(Operation(place, ()), []) for place in range(inputs)]
    outputs = list(range(inputs))
    for flow in flows:
        places = outputs
        for operation in flow.operations:
            reads = [places[x] for x in operation.reads]
            if operation.label is SUM and (len(reads) == 1 or min(reads) < 0):
                places.append(max(reads))
            elif operation.label is ZEROS:
                places.append(-1)
            else:
                gives_zeros = operation.keeps_zeros and max(reads, default=0) < 0
                places.append(-1 if gives_zeros else len(nodes))
                nodes.append((operation, reads))
        outputs = [places[x] for x in flow.outputs]
    return nodes, outputs


def _joined(parts: list[_Paths | None]) -> _Paths | None:
    a = parts[0] if parts else None
    for b in parts[1:]:
        if a is None or b is None:
            a = a or b
            continue
        count, shortest = a.count_all + b.count_all, min(a.shortest, b.shortest)
        share = b.count_all / count
        a = _Paths(
            max(a.longest, b.longest),
            shortest,
            a.mean + share * (b.mean - a.mean),
            count,
            a.count_shortest * (a.shortest == shortest)
            + b.count_shortest * (b.shortest == shortest),
            max(a.field, b.field),
            min(a.fewest_poolings, b.fewest_poolings),
            a.mean_poolings + share * (b.mean_poolings - a.mean_poolings),
            max(a.bottleneck, b.bottleneck),
        )
    return a


def _after(operation: Operation, before: _Paths | None) -> _Paths | None:
    layers, poolings = operation.layers, operation.poolings
    if before is None or not (layers or poolings):
        return before
    width = operation.width if before.longest else 0  # The input's own channels are no choice.
    return _Paths(
        before.longest + layers,
        before.shortest + layers,
        before.mean + layers,
        before.count_all,
        before.count_shortest,
        before.field + operation.field,
        before.fewest_poolings + poolings,
        before.mean_poolings + poolings,
        min(before.bottleneck, width or math.inf, operation.narrowest or math.inf),
    )
