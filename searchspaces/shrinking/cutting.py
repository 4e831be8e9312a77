"""Making a chain of blocks of a traced model."""

import operator
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._python_dispatch import TorchDispatchMode

from raynas.networks.batch import Inputs, InputSpec, cloned, tensors_in
from searchspaces.shrinking.block import Block, Call, Result
from searchspaces.shrinking.cuts import cuts
from searchspaces.shrinking.sizes import MOST_LAYERS, layers_in
from searchspaces.shrinking.tracing import Trace, owners, path_of, trace


@dataclass
class _Segment:
    """Consecutive nodes of the graph. The first of its inputs and outputs is the main one."""

    inputs: list[fx.Node]
    nodes: list[fx.Node]
    outputs: list[fx.Node]
    is_residual: bool = False
    overwritten: set[fx.Node] = field(default_factory=set)  # Inputs that it changes in place.

    @property
    def owners(self) -> list[str]:
        return _common(map(owners, self.nodes)) or [""]


def blocks_of(model: nn.Module, spec: InputSpec, example: Inputs, coarse: bool) -> list[Block]:
    cutter = _Cutter(model, trace(model, spec, example, coarse), coarse)
    joined: list[_Segment] = []
    for segment in cutter.segments(spec):
        if joined and cutter.belong_together(joined[-1], segment):
            last = joined[-1]
            for node in last.inputs:  # A view of an input may be overwritten later in the block.
                if any(_share(cutter.values[node], cutter.values[x]) for x in segment.overwritten):
                    last.overwritten.add(node)
            last.nodes, last.outputs = last.nodes + segment.nodes, segment.outputs
        else:
            joined.append(segment)
    blocks = [cutter.block(segment) for segment in joined]
    paths, taken = [block.name.split(".") for block in blocks], set(dir(nn.Sequential))
    # Models with named inputs or outputs nest their layers deeply, as in `bert.encoder.layer.0`.
    is_plain = spec.is_single and isinstance(cutter.trace.graph.output_node().args[0], fx.Node)
    outer = [] if is_plain else _outer_modules([b.name for b in blocks if b.is_residual])
    for block, path in zip(blocks, paths, strict=True):
        # It is named after the outermost module that it has to itself.
        shared = max((len(_common([path, p])) for p in paths if p is not path), default=0)
        halves = (p for b, p in zip(blocks, paths, strict=True) if b.is_residual and b is not block)
        if block.is_residual and not coarse and any(p[: len(path)] == path for p in halves):
            first = next(k for k, x in block.tensors().items() if x.ndim > 1)
            path = block.source(first).split(".")[:-1]
        name = ".".join(path[: shared + 1]).removeprefix("".join(f"{x}." for x in outer))
        block.name = unused(name, taken)
        taken.add(block.name)
        block.parts = block.copied_parts({})  # A layer that two blocks use becomes two.
    return blocks


def _outer_modules(paths: list[str]) -> list[str]:
    """Those around the list that holds all these blocks, which their names can do without."""
    common = _common(path.split(".") for path in paths)
    return list(takewhile(lambda name: not name.isdigit(), common))[:-1]


def unused(path: str, taken: Any) -> str:
    """A name like that path which can be a keyword, and is not taken."""
    name = re.sub(r"\W+", "_", path).strip("_") or "block"
    name = f"layer{name}" if name[0].isdigit() else name
    numbered = (f"{name}_{number}" for number in range(2, len(taken) + 3))
    return next(option for option in (name, *numbered) if option not in taken)


class _Cutter:
    """Splits a traced graph into segments, and makes a `Block` of each."""

    def __init__(self, model: nn.Module, trace: Trace, coarse: bool) -> None:
        self.model, self.trace, self.values, self._coarse = model, trace, trace.values, coarse

    def segments(self, spec: InputSpec) -> Iterator[_Segment]:
        inputs = [next(iter(self.trace.graph.nodes))]
        for nodes, outputs in cuts(self.trace, spec, self._coarse):
            yield self._classified(_Segment(inputs, nodes, outputs))
            inputs = outputs

    def _classified(self, segment: _Segment) -> _Segment:
        given = [cloned(self.values[node]) for node in segment.inputs]
        module, main = self.block(segment).module(), tensors_in(given)[0]
        # Without gradients, torch fuses whole blocks.
        with torch.enable_grad(), _ShortcutFinder(main) as shortcuts:
            module(given[0] if len(given) == 1 else tuple(given))
        keeps_shape = getattr(self.values[segment.outputs[0]], "shape", None) == main.shape
        # What it carries on must be there without it too.
        can_go = main is given[0] and {*segment.outputs[1:]} <= {*segment.inputs}
        is_residual = shortcuts.found and keeps_shape and can_go
        has_branch = self._has_layers(segment) if self._coarse else self._has_branch(segment)
        segment.is_residual = is_residual and has_branch
        for node, value in zip(segment.inputs, given, strict=True):
            if any(x._version > 0 for x in tensors_in(value)):
                segment.overwritten.add(node)
        return segment

    def belong_together(self, first: _Segment, second: _Segment) -> bool:
        owner = first.owners[-1]
        if first.is_residual and second.is_residual:  # The halves of a transformer's layer.
            return self._coarse and owner == second.owners[-1] == self._small_owner(first)
        if first.is_residual:  # Only what can be skipped with it may join it.
            ends = second.inputs[0], second.outputs[0]
            keeps_shape = len({getattr(self.values[node], "shape", 0) for node in ends}) == 1
            is_inside = owner in second.owners if owner else not self._parameters(second)
            # The layer norm after a shortcut stays when the branch goes.
            must_stay = self._has_layers(second) if self._coarse else self._parameters(second)
            adds_nothing = {*second.outputs[1:]} <= {*first.inputs}
            return is_inside and keeps_shape and adds_nothing and not must_stay
        if second.is_residual:
            return False
        if not (self._has_layers(first) and self._has_layers(second)):
            return True
        block = self._small_owner(second)
        return block is not None and any(block in owners(node) for node in first.nodes)

    def _small_owner(self, segment: _Segment) -> str | None:
        """The outermost enclosing module that is small enough to be one block."""
        for path in segment.owners[1:]:
            module = self.model.get_submodule(path)
            layers = sum(parameter.ndim > 1 for parameter in module.parameters())
            if layers <= MOST_LAYERS and not isinstance(module, nn.Sequential):
                return path
        return None

    def _named(self, segment: _Segment) -> dict[fx.Node, Any]:
        """The modules and tensors that it uses."""
        found: dict[fx.Node, Any] = {}
        for node in segment.nodes:
            found |= {n: self.values[n] for n in node.all_input_nodes if n.op == "get_attr"}
            if node.op == "call_module":
                found[node] = self.model.get_submodule(path_of(node.target))
        return found

    def _parameters(self, segment: _Segment) -> list[nn.Parameter]:
        parts = self._named(segment).values()
        held = [p for part in parts if isinstance(part, nn.Module) for p in part.parameters()]
        return held + [part for part in parts if isinstance(part, nn.Parameter)]

    def _has_layers(self, segment: _Segment) -> bool:
        return any(parameter.ndim > 1 for parameter in self._parameters(segment))

    def _has_branch(self, segment: _Segment) -> bool:
        """Whether a layer works on the main input. Adding an embedding is no residual block."""
        derived = {segment.inputs[0]}
        for node in segment.nodes:
            if tensors_in(self.values[node]) and derived.intersection(node.all_input_nodes):
                derived.add(node)
        derived.remove(segment.inputs[0])
        return any(layers_in(self.trace.root, node, self.values, False) for node in derived)

    def block(self, segment: _Segment) -> Block:
        named = self._named(segment)
        paths = {node: path_of(node.target) for node in named}
        layers = [
            paths[node]
            for node, part in named.items()
            if isinstance(part, nn.Module) and any(p.ndim > 1 for p in part.parameters())
        ]
        if not (layers or self._coarse):  # Its layers were traced into, and only weights are named.
            weights = (n for n, x in named.items() if isinstance(x, nn.Parameter) and x.ndim > 1)
            layers = [paths[node] for node in weights]
        prefix = _common(path.split(".")[:-1] for path in paths.values())
        inner = {node: ".".join(path.split(".")[len(prefix) :]) for node, path in paths.items()}
        for node, path in inner.items():  # A GraphModule has a `graph` and a `code` of its own.
            if path.split(".")[0] in ("meta", *dir(fx.GraphModule)):
                inner[node] = f"own_{path}"
        common = ".".join(_common(path.split(".") for path in layers))
        block = Block(
            common or next(iter([*layers, *paths.values()]), segment.nodes[0].name),
            self._calls(segment, inner),
            {inner[node]: part for node, part in named.items()},
            {inner[node]: path for node, path in paths.items()},
            segment.owners[-1],
        )
        is_last = segment.nodes[-1].next.op == "output"
        returns_tensor = isinstance(self.trace.graph.output_node().args[0], fx.Node)
        if segment.is_residual and (returns_tensor or not is_last):
            places = 0, *map(segment.inputs.index, segment.outputs[1:])
            block.bypass = places, len(segment.inputs)
        return block

    def _calls(self, segment: _Segment, inner: dict[fx.Node, str]) -> list[Call]:
        calls: list[Call] = [("placeholder", "x", (), {})]
        results: dict[fx.Node, Any] = {}

        def add(*call: Any) -> Result:
            calls.append(call)
            return Result(len(calls) - 1)

        for place, node in enumerate(segment.inputs):
            results[node] = Result(0)
            if len(segment.inputs) > 1:
                results[node] = add("call_function", operator.getitem, (Result(0), place), {})
            if node in segment.overwritten and isinstance(self.values[node], Tensor):
                results[node] = add(
                    "call_method", "clone", (results[node],), {}
                )  # It may be cached.
            elif node in segment.overwritten:
                results[node] = add("call_function", cloned, (results[node],), {})
        for node in (*(node for node in inner if node.op == "get_attr"), *segment.nodes):
            args, kwargs = fx.map_arg((node.args, node.kwargs), results.__getitem__)
            results[node] = add(node.op, inner.get(node, node.target), args, kwargs)
        returned: Any = segment.outputs[0] if len(segment.outputs) == 1 else tuple(segment.outputs)
        if segment.nodes[-1].next.op == "output":
            returned = self.trace.graph.output_node().args[0]
        add("output", "output", (fx.map_arg(returned, results.__getitem__),), {})
        return calls


class _ShortcutFinder(TorchDispatchMode):
    """Notices whether a tensor, or a view of all of it, is added to something."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self.tensor, self.found = tensor, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ in ("add", "add_"):
            terms = [x for x in args if isinstance(x, Tensor) and x.numel() == self.tensor.numel()]
            self.found |= len(terms) == 2 and any(_share(x, self.tensor) for x in terms)
        return func(*args, **(kwargs or {}))


def _common(paths: Iterable[list[str]]) -> list[str]:
    """The longest common prefix of the paths."""
    places = zip(*paths, strict=False)
    return [names[0] for names in takewhile(lambda names: len(set(names)) == 1, places)]


def _share(one: Any, other: Any) -> bool:
    """Whether tensors in the two have the same memory."""
    some, others = ({x.untyped_storage().data_ptr() for x in tensors_in(v)} for v in (one, other))
    return not some.isdisjoint(others)
