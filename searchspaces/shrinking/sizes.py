"""Removing long-lived sizes from a graph. They would join all layers between into one block."""

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn

from raynas.networks.macs import tensors_in

MOST_LAYERS = 5  # A module with more is not one block. An MBConv with squeeze-excite has five.


def localise_sizes(root: nn.Module, graph: fx.Graph, values: dict[fx.Node, Any]) -> None:
    """Read the batch size from the nearest tensor, and make other far sizes constants.

    If such a constant is a number of channels, the later test of that width fails and fixes it.
    """
    nodes = list(graph.nodes)
    batch, latest = len(values[nodes[0]]), nodes[0]
    doubled = fx.Interpreter(root, garbage_collect_values=False, graph=graph)
    with torch.no_grad():
        doubled.run(torch.cat([values[nodes[0]]] * 2))
    layers = 0
    # How many layers ran before each value, or before the tensor it measures.
    born: dict[fx.Node, int] = {}

    def add(value: int, kind: str, target: Any, *args: Any) -> fx.Node:
        values[added := graph.create_node(kind, target, args)] = value
        added.meta = added.next.meta  # It belongs to the module that uses it.
        return added

    def size(value: int, of_double: int) -> Any:
        if value == of_double:
            return value
        count = add(batch, "call_method", "size", latest, 0)
        return add(value, "call_function", operator.mul, count, value // batch)

    def local(given: fx.Node) -> Any:
        value, other = values[given], doubled.env[given]
        if not _is_size(value):
            return given
        if layers - born[given] <= (MOST_LAYERS if value == other else 0):
            return given
        if isinstance(value, int):
            return size(value, other) if other in (value, 2 * value) else given
        is_shape = value[1:] == other[1:] and other[0] in (value[0], 2 * value[0])
        return tuple(map(size, value, other)) if is_shape else given

    for node in nodes:
        value = values[node]
        if not tensors_in(value):
            born[node] = min((born[given] for given in node.all_input_nodes), default=layers)
            continue
        with graph.inserting_before(node):
            node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), local)
        if node.op == "call_module":
            layers += sum(p.ndim > 1 for p in root.get_submodule(str(node.target)).parameters())
        born[node] = layers
        if isinstance(value, Tensor) and value.shape[:1] == (batch,):
            latest = node if len(doubled.env[node]) == 2 * batch else latest


def _is_size(value: Any) -> bool:
    return all(type(x) is int for x in (value if isinstance(value, tuple) and value else [value]))
