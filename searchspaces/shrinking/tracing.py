"""A model's forward pass as a graph, with the value that each node takes on an example."""

import contextlib
import inspect
import itertools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from raynas.errors import InputError, gist
from raynas.networks.batch import Inputs, InputSpec, call, cloned, tensors_in
from raynas.networks.outputs import shaped_like, top_level
from searchspaces.shrinking.sizes import localise_sizes

# Their subclasses are leaves too, or a trace would fix them in `eval` mode.
LAYERS = (nn.modules.conv._ConvNd, nn.Linear, nn.modules.batchnorm._NormBase, nn.LayerNorm)
_TRANSFORMERS = (nn.TransformerEncoder, nn.TransformerEncoderLayer)
_FACTORIES = ("ones", "zeros", "empty")
_SETTLED = ("dtype", "ndim", "is_nested", "is_sparse")  # The same for every batch and width.


@dataclass(frozen=True)
class Trace:
    """The graph has one input, which is the tuple or dict where the model takes several."""

    root: nn.Module
    graph: fx.Graph
    values: dict[fx.Node, Any]


def trace(model: nn.Module, spec: InputSpec, example: Inputs, coarse: bool) -> Trace:
    """A class of module that cannot be traced into becomes a leaf, and tracing starts again."""
    with torch.no_grad():
        root = _Root(model, spec, call(model, cloned(example)), coarse)
    leaves: set[type] = set()
    while True:
        tracer = _Tracer(example, leaves, coarse)
        try:
            with torch.no_grad(), tracer.following_builtins(model):
                graph = tracer.trace(root)
            break
        except Exception as error:
            culprit = tracer.culprit
            if culprit is None or culprit is model or type(culprit) in leaves:
                raise untraceable("", model, gist(error)) from error
            leaves.add(type(culprit))
    if not coarse:
        _unpack_at_once(graph, tracer.values)
    other = None
    if length := spec.length_of(example):
        other = spec.stretched(example, length + 1 if length < 4 else length - 1)
    localise_sizes(root, graph, tracer.values, other, coarse)
    inputs = set() if spec.is_single else set(next(iter(graph.nodes)).users)
    for node in reversed(graph.nodes):
        if node.target == "view" and node.op == "call_method" and not _casts(node):
            node.target = "reshape"  # It does the same, and also in the channels-last layout.
        if _flattens(node, tracer.values):
            node.target, node.args = "flatten", (node.args[0], 1)
        # Assertions about sizes would fix those sizes, and an unread input need not be given.
        is_plain = not tensors_in(tracer.values.get(node))
        is_pure = node.op == "call_function" and node.target is not operator.setitem
        is_needless = node in inputs or (is_plain and (is_pure or node.op == "call_method"))
        if is_needless and not node.users:
            graph.erase_node(node)
    return Trace(root, graph, tracer.values)


def _unpack_at_once(graph: fx.Graph, values: dict[fx.Node, Any]) -> None:
    """Take a tuple apart where it is made, so that only tensors pass from block to block."""
    for node in list(graph.nodes):
        if not (isinstance(values.get(node), tuple) and tensors_in(values[node])):
            continue
        items: dict[Any, fx.Node] = {}
        for user in list(node.users):
            if user.target is not operator.getitem or type(user.args[1]) is not int:
                continue
            if user.args[1] in items:
                user.replace_all_uses_with(items[user.args[1]])
                graph.erase_node(user)
            else:
                next(reversed(items.values()), node).append(user)
                items[user.args[1]], user.meta = user, node.meta


def _casts(node: fx.Node) -> bool:
    return any(isinstance(argument, torch.dtype) for argument in node.args) or bool(node.kwargs)


def _flattens(node: fx.Node, values: dict[Any, Any]) -> bool:
    """As `x.view(-1, 1024)` does, whose constant would fix the last convolution's width."""
    if node.target != "reshape" or node.op != "call_method" or node.args[1:-1] != (-1,):
        return False
    given = values[node.args[0]]
    return given.ndim > 1 and len(given) == len(values[node])


def _only_holds_layers(module: nn.Module) -> bool:
    return bool(module._modules) and not module._parameters


def _with_packed_sizes(factory: Callable[..., Any]) -> Callable[..., Any]:
    """torch takes proxies as in `ones((batch, length))`, but not as in `ones(batch, length)`."""

    def packed(*sizes: Any, **named: Any) -> Any:
        return factory(sizes, **named) if len(sizes) > 1 else factory(*sizes, **named)

    return packed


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

    def __init__(self, model: nn.Module, spec: InputSpec, outputs: Any, coarse: bool) -> None:
        super().__init__()
        self.model, self.spec, self.outputs = model, spec, [outputs]
        self.casts = coarse and spec.tensors[0].dtype == "int64"

    def forward(self, x: Any) -> Any:
        if not self.spec.is_single:
            x = self.spec.packed([x[spec.name or place] for place, spec in enumerate(self.spec)])
        outputs, (like,) = call(self.model, x.long() if self.casts else x), self.outputs
        if isinstance(like, Tensor):
            return outputs
        read = getattr if hasattr(like, "_asdict") else operator.getitem
        return shaped_like(like, [read(outputs, key) for key in top_level(like)])


class _Proxy(fx.Proxy):
    """Answers from the example's values where Python needs a real answer, as for `*x.shape`."""

    def __len__(self) -> int:
        if isinstance(value := self.tracer.values[self.node], Tensor):  # type: ignore[attr-defined]
            raise TypeError("it takes the length of a tensor where that cannot be followed")
        return len(value)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.tracer.create_proxy("call_function", operator.setitem, (self, key, value), {})

    def __getattr__(self, name: str) -> Any:
        value = self.tracer.values[self.node]  # type: ignore[attr-defined]
        if not hasattr(value, name):
            raise AttributeError(name)
        if isinstance(value, Tensor) and name in _SETTLED:
            return getattr(value, name)
        if isinstance(value, torch.device) and name == "type":
            return value.type
        if callable(getattr(value, name)):
            return super().__getattr__(name)
        return self.tracer.create_proxy("call_function", getattr, (self, name), {})


class _Tracer(fx.Tracer):
    """Computes each node as it is made, so that code may branch and loop on sizes."""

    proxy_buffer_attributes = True

    def __init__(self, example: Inputs, leaves: set[type], coarse: bool) -> None:
        super().__init__()
        self.example, self.leaves, self._coarse = example, leaves, coarse
        self.values: dict[fx.Node, Any] = {}
        self.culprit: nn.Module | None = None  # The innermost module that an error came from.
        self._computing = False

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return (fx.Proxy if self._coarse else _Proxy)(node, self)

    @contextlib.contextmanager
    def following_builtins(self, model: nn.Module) -> Iterator[None]:
        """A proxy cannot answer `len` or `isinstance`, so the model's modules get their own."""

        def length(x: Any) -> Any:
            if not isinstance(x, fx.Proxy):
                return len(x)
            value = self.values[x.node]
            return x.size(0) if isinstance(value, Tensor) else len(value)

        def is_instance(x: Any, kinds: Any) -> bool:
            is_proxy = isinstance(x, fx.Proxy)
            return isinstance(x, kinds) or (is_proxy and isinstance(self.values[x.node], kinds))

        own = {"len": length} if self._coarse else {"len": length, "isinstance": is_instance}
        files = [
            getattr(inspect.unwrap(type(m).forward), "__globals__", {}) for m in model.modules()
        ]
        with contextlib.ExitStack() as stack:
            for names, (name, function) in itertools.product(files, own.items()):
                if name not in names:
                    names[name] = function
                    stack.callback(names.pop, name)
            if not self._coarse:
                for name in _FACTORIES:
                    stack.callback(setattr, torch, name, getattr(torch, name))
                    setattr(torch, name, _with_packed_sizes(getattr(torch, name)))
            yield

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        if module_qualified_name == "model":
            return False
        has_hooks = m._forward_hooks or m._forward_pre_hooks
        if not self._coarse and _only_holds_layers(m):
            has_hooks = m._forward_pre_hooks  # The others may collect features for the model.
        if isinstance(m, LAYERS) or type(m) in self.leaves or has_hooks:
            return True
        if isinstance(m, nn.TransformerEncoder if self._coarse else _TRANSFORMERS):
            return False  # So that its parts can be skipped one by one.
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
            return cloned(self.example)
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
