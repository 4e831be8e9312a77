"""Removing long-lived sizes from a graph. They would join all layers between into one block."""

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn

from raynas.networks.batch import Inputs, each, tensors_in

MOST_LAYERS = 5  # A module with more is not one block. An MBConv with squeeze-excite has five.


def localise_sizes(
    root: nn.Module,
    graph: fx.Graph,
    values: dict[fx.Node, Any],
    other_length: Inputs | None,
    coarse: bool,
) -> None:
    """Read the batch size and length from the nearest tensor, and make other far sizes constant.

    The graph is run again on twice the batch, and on `other_length`, to see which sizes those are.
    If a constant is a number of channels, the later test of that width fails and fixes it.
    """
    nodes = list(graph.nodes)
    example = values[nodes[0]]
    doubled = run(root, graph, each(lambda x: torch.cat([x, x]), example))
    stretched = dict(values) if other_length is None else run(root, graph, other_length)
    batch, layers = len(tensors_in(example)[0]), 0
    # How many layers ran before each value, or before the tensor it measures.
    born: dict[fx.Node, int] = {}
    latest = nodes[0]  # The newest tensor with a row for each example.
    lengths: dict[tuple[int, int], tuple[fx.Node, int]] = {}  # The newest axis of each length.

    def add(value: Any, kind: str, target: Any, *args: Any) -> fx.Node:
        values[added := graph.create_node(kind, target, args)] = value
        added.meta = added.next.meta  # It belongs to the module that uses it.
        return added

    def is_known(value: int, of_double: int, of_stretched: int) -> bool:
        if value == of_stretched:
            return of_double in (value, 2 * value)
        return value == of_double and (value, of_stretched) in lengths

    def size(value: int, of_double: int, of_stretched: int) -> Any:
        if value != of_stretched:
            return add(value, "call_method", "size", *lengths[value, of_stretched])
        if value == of_double:
            return value
        count = add(batch, "call_method", "size", latest, 0)
        return add(value, "call_function", operator.mul, count, value // batch)

    def local(given: fx.Node) -> Any:
        value, others = values[given], (doubled[given], stretched[given])
        if isinstance(value, torch.device) and not coarse:
            # A weight that is named only for its device would be copied into this block.
            is_of_weight = any(x.op == "get_attr" for x in given.all_input_nodes)
            if layers > born[given] or (is_of_weight and isinstance(values[latest], Tensor)):
                return add(value, "call_function", getattr, latest, "device")
        if not _is_size(value):
            return given
        if layers - born[given] <= (MOST_LAYERS if others == (value, value) else 0):
            return given
        if isinstance(value, int):
            return size(value, *others) if is_known(value, *others) else given
        return tuple(map(size, value, *others)) if all(map(is_known, value, *others)) else given

    for node in nodes:
        value = values[node]
        if not tensors_in(value):
            born[node] = min((born[given] for given in node.all_input_nodes), default=layers)
            continue
        with graph.inserting_before(node):
            node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), local)
        layers += layers_in(root, node, values, coarse)
        born[node] = layers
        if isinstance(value, Tensor) and value.shape[:1] == (batch,):
            latest = node if len(doubled[node]) == 2 * batch else latest
            for axis, pair in enumerate(zip(value.shape, stretched[node].shape, strict=True)):
                lengths[pair] = node, axis


def layers_in(root: nn.Module, node: fx.Node, values: dict[fx.Node, Any], coarse: bool) -> int:
    """The number of weight matrices and kernels that a node uses."""
    if node.op == "call_module":
        used = list(root.get_submodule(str(node.target)).parameters())
    else:
        used = [] if coarse else [values[x] for x in node.all_input_nodes if x.op == "get_attr"]
    return sum(isinstance(x, nn.Parameter) and x.ndim > 1 for x in used)


def run(root: nn.Module, graph: fx.Graph, inputs: Any, grad: bool = False) -> dict[fx.Node, Any]:
    """The value of each node."""
    interpreter = fx.Interpreter(root, garbage_collect_values=False, graph=graph)
    interpreter.extra_traceback = False
    with torch.set_grad_enabled(grad):
        interpreter.run(inputs)
    return interpreter.env


def _is_size(value: Any) -> bool:
    return all(type(x) is int for x in (value if isinstance(value, tuple) and value else [value]))
