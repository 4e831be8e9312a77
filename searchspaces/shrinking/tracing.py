"""A model's forward pass as a graph, with the value that each node takes on an example."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from raynas.errors import InputError, gist
from raynas.networks.macs import tensors_in
from searchspaces.shrinking.sizes import localise_sizes

# Their subclasses are leaves too, or a trace would fix them in `eval` mode.
LAYERS = (nn.modules.conv._ConvNd, nn.Linear, nn.modules.batchnorm._NormBase, nn.LayerNorm)


def trace(model: nn.Module, example: Tensor) -> tuple[fx.Graph, dict[fx.Node, Any]]:
    """A class of module that cannot be traced into becomes a leaf, and tracing starts again."""
    leaves: set[type] = set()
    while True:
        tracer = _Tracer(example, leaves)
        try:
            with torch.no_grad(), tracer.following_len(model):
                graph = tracer.trace(_Root(model, takes_tokens=not example.is_floating_point()))
            break
        except Exception as error:
            culprit = tracer.culprit
            if culprit is None or culprit is model or type(culprit) in leaves:
                raise untraceable("", model, gist(error)) from error
            leaves.add(type(culprit))
    localise_sizes(tracer.root, graph, tracer.values)
    for node in reversed(graph.nodes):
        if node.target == "view" and node.op == "call_method" and not _casts(node):
            node.target = "reshape"  # It does the same, and also in the channels-last layout.
        if _flattens(node, tracer.values):
            node.target, node.args = "flatten", (node.args[0], 1)
        # Assertions about sizes would fix those sizes.
        is_plain = not tensors_in(tracer.values.get(node))
        is_pure = node.op == "call_function" and node.target is not operator.setitem
        if is_plain and not node.users and (is_pure or node.op == "call_method"):
            graph.erase_node(node)
    return graph, tracer.values


def _casts(node: fx.Node) -> bool:
    return any(isinstance(argument, torch.dtype) for argument in node.args) or bool(node.kwargs)


def _flattens(node: fx.Node, values: dict[Any, Any]) -> bool:
    """As `x.view(-1, 1024)` does, whose constant would fix the last convolution's width."""
    if node.target != "reshape" or node.op != "call_method" or node.args[1:-1] != (-1,):
        return False
    given = values[node.args[0]]
    return given.ndim > 1 and len(given) == len(values[node])


def untraceable(path: str, layer: nn.Module, reason: str) -> InputError:
    where = f"{path} ({type(layer).__name__})" if path else f"{type(layer).__name__}.forward"
    return InputError(f"shrink cannot trace {where}: {reason}", argument="space")


def path_of(target: Any) -> str:
    """The name in the user's model of a module or tensor of the graph."""
    return str(target).removeprefix("model").removeprefix(".")


def owners(node: fx.Node) -> list[str]:
    """The modules that were running when a node was made, from the model inwards."""
    return [path_of(path) for path, _ in node.meta.get("nn_module_stack", {}).values()]


class _Root(nn.Module):
    """Leaves the model's further arguments at their defaults, where fx would make them inputs."""

    def __init__(self, model: nn.Module, takes_tokens: bool) -> None:
        super().__init__()
        self.model, self.takes_tokens = model, takes_tokens

    def forward(self, x: Tensor) -> Any:
        return self.model(x.long() if self.takes_tokens else x)  # Costs are counted on floats.


class _Tracer(fx.Tracer):
    """Computes each node as it is made, so that code may branch and loop on sizes."""

    proxy_buffer_attributes = True

    def __init__(self, example: Tensor, leaves: set[type]) -> None:
        super().__init__()
        self.example, self.leaves = example, leaves
        self.values: dict[fx.Node, Any] = {}
        self.culprit: nn.Module | None = None  # The innermost module that an error came from.
        self._computing = False

    @contextlib.contextmanager
    def following_len(self, model: nn.Module) -> Iterator[None]:
        """`len(x)` cannot return a proxy, so it is shadowed in the model's modules meanwhile."""

        def length(x: Any) -> Any:
            if not isinstance(x, fx.Proxy):
                return len(x)
            value = self.values[x.node]
            return x.size(0) if isinstance(value, Tensor) else len(value)

        files = [getattr(type(m).forward, "__globals__", {}) for m in model.modules()]
        changed = [names for names in files if names.setdefault("len", length) is length]
        try:
            yield
        finally:
            for names in changed:
                names.pop("len", None)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        if module_qualified_name == "model":
            return False
        has_hooks = m._forward_hooks or m._forward_pre_hooks
        if isinstance(m, LAYERS) or type(m) in self.leaves or has_hooks:
            return True
        if isinstance(m, nn.TransformerEncoder):  # So that its layers can be skipped one by one.
            return False
        is_bare = next(m.parameters(), None) is None and next(m.children(), None) is None
        return is_bare or super().is_leaf_module(m, module_qualified_name)

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._computing or m not in (self.submodule_paths or ()):  # As in `nn.ReLU()(x)`.
            return forward(*args, **kwargs)
        try:
            return super().call_module(m, forward, args, kwargs)
        except Exception:
            if self.culprit is None and type(m) not in self.leaves:
                self.culprit = m
            raise

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: dict[str, Any]) -> Any:
        if self._computing:
            return attr_val
        return super().getattr(attr, attr_val, parameter_proxy_cache)

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        self._computing = True
        try:
            self.values[node] = self._compute(node)
        finally:
            self._computing = False
        return node

    def _compute(self, node: fx.Node) -> Any:
        args: Any
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.values.__getitem__)
        if node.op == "placeholder":
            return self.example.clone()
        if node.op == "output":
            return args[0]
        if callable(node.target):
            return node.target(*args, **kwargs)
        if node.op == "call_method":
            return getattr(args[0], node.target)(*args[1:], **kwargs)
        found = operator.attrgetter(node.target)(self.root)
        return found if node.op == "get_attr" else found(*args, **kwargs)

    def to_bool(self, obj: fx.Proxy) -> bool:
        if isinstance(value := self.values[obj.node], Tensor):
            raise TypeError("it branches on the values of a tensor")
        return bool(value)

    def iter(self, obj: fx.Proxy) -> Iterator[Any]:
        return (obj[place] for place in range(len(self.values[obj.node])))  # type: ignore[index]
