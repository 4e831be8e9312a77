"""Where a traced model can be cut: wherever one tensor is all that the next layers work on.

Other tensors may be carried past a cut: those that no weight has touched, such as a mask; those
that many layers share and that hold no features of the input, such as a learned bias of positions;
and those that are next read many layers later, such as a U-Net's skip connections.
"""

import bisect
import itertools
import operator
from collections.abc import Iterator

import torch
from torch import Tensor, fx

from raynas.networks.batch import InputSpec, cloned, tensors_in
from searchspaces.shrinking.sizes import MOST_LAYERS, layers_in, run
from searchspaces.shrinking.tracing import Trace

MOST_RESIDUAL_LAYERS = 16  # A shortcut over more is carried, and the layers within are cut apart.
_ADDS = (operator.add, operator.iadd, torch.add, "add", "add_")


def cuts(trace: Trace, spec: InputSpec, coarse: bool) -> Iterator[tuple[list[fx.Node], ...]]:
    """The shortest runs of nodes between cuts, each with what passes on: the main tensor first.

    With `coarse`, nothing is carried.
    """
    values = trace.values
    nodes = [node for node in trace.graph.nodes if node.op != "get_attr"]
    places = {node: place for place, node in enumerate(nodes)}
    uses = {node: sorted([places[node], *(places[user] for user in node.users)]) for node in nodes}
    layers = list(itertools.accumulate(layers_in(trace.root, x, values, coarse) for x in nodes))
    aside: set[fx.Node] = set()
    if not coarse:
        lasting = {x for x in nodes if layers[uses[x][-1]] - layers[places[x]] > MOST_LAYERS}
        aside = _weightless(trace, spec) | (lasting - _features(trace))

    def is_carried(node: fx.Node, place: int) -> bool:
        after = bisect.bisect_right(uses[node], place)
        last_use, next_use = uses[node][after - 1 : after + 1]
        most = MOST_RESIDUAL_LAYERS if _is_shortcut(nodes[next_use]) else MOST_LAYERS
        is_far = layers[next_use - 1] - layers[last_use] > most
        return node in aside or (is_far and not coarse)

    live, since = nodes[:1], []
    for place, node in enumerate(nodes[1:-1], 1):
        since.append(node)
        live = [x for x in (*live, node) if uses[x][-1] > place]
        main = [x for x in live if not is_carried(x, place)] or [node]
        is_cut = node in live and len(main) == 1
        if (is_cut and all(isinstance(values[x], Tensor) for x in live)) or node is nodes[-2]:
            yield since, list(dict.fromkeys([*main, *live]))
            since = []


def _is_shortcut(user: fx.Node) -> bool:
    """Whether the node adds its input to something, at once or after a projection."""
    return any(node.target in _ADDS for node in (user, *user.users))


def _weightless(trace: Trace, spec: InputSpec) -> set[fx.Node]:
    """The tensors that depend on no parameter, nor on the first input if that holds floats."""
    first, *others = tensors_in(cloned(trace.values[next(iter(trace.graph.nodes))]))
    if first.is_floating_point():
        first = first.requires_grad_().clone()
    values = run(trace.root, trace.graph, spec.packed([first, *others]), grad=True)
    return {node for node, x in values.items() if isinstance(x, Tensor) and not x.requires_grad}


def _features(trace: Trace) -> set[fx.Node]:
    """The input's floats, what a layer makes of any input, and all that follows from those."""
    start = next(iter(trace.graph.nodes))
    first, derived = tensors_in(trace.values[start])[0], {start}
    features: set[fx.Node] = set()
    for node in trace.graph.nodes:
        tensors = tensors_in(trace.values[node])
        if not tensors or derived.isdisjoint([node, *node.all_input_nodes]):
            continue
        derived.add(node)
        is_input = first.is_floating_point() and any(x is first for x in tensors)
        is_layer = layers_in(trace.root, node, trace.values, False)
        if is_input or is_layer or features.intersection(node.all_input_nodes):
            features.add(node)
    return features
