"""Cutting a traced model into a chain of blocks, wherever one tensor is all that passes."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._python_dispatch import TorchDispatchMode

from searchspaces.shrinking.block import Block, Call, Result
from searchspaces.shrinking.sizes import MOST_LAYERS
from searchspaces.shrinking.tracing import owners, path_of, trace


@dataclass
class _Segment:
    """Consecutive nodes of the graph with one tensor as their input."""

    start: fx.Node  # Its input.
    nodes: list[fx.Node]
    is_residual: bool = False
    overwrites: bool = False  # Whether it changes its input in place.

    @property
    def owners(self) -> list[str]:
        return _common(map(owners, self.nodes)) or [""]


def blocks_of(model: nn.Module, example: Tensor) -> list[Block]:
    cutter = _Cutter(model, *trace(model, example))
    joined: list[_Segment] = []
    for segment in cutter.segments():
        if joined and cutter.belong_together(joined[-1], segment):
            # A view of the input may be overwritten later in the block.
            last = joined[-1]
            if segment.overwrites:
                last.overwrites |= _share(cutter.values[last.start], cutter.values[segment.start])
            last.nodes += segment.nodes
        else:
            joined.append(segment)
    blocks = [cutter.block(segment) for segment in joined]
    paths, taken = [block.name.split(".") for block in blocks], set(dir(nn.Sequential))
    for block, path in zip(blocks, paths, strict=True):
        # It is named after the outermost module that it has to itself.
        shared = max((len(_common([path, p])) for p in paths if p is not path), default=0)
        block.name = unused(".".join(path[: shared + 1]), taken)
        taken.add(block.name)
        block.parts = block.copied_parts({})  # A layer that two blocks use becomes two.
    return blocks


def unused(path: str, taken: Any) -> str:
    """A name like that path which can be a keyword, and is not taken."""
    name = re.sub(r"\W+", "_", path).strip("_") or "block"
    name = f"layer{name}" if name[0].isdigit() else name
    numbered = (f"{name}_{number}" for number in range(2, len(taken) + 3))
    return next(option for option in (name, *numbered) if option not in taken)


class _Cutter:
    """Splits a traced graph into segments, and makes a `Block` of each."""

    def __init__(self, model: nn.Module, graph: fx.Graph, values: dict[fx.Node, Any]) -> None:
        self.model, self.graph, self.values = model, graph, values

    def segments(self) -> Iterator[_Segment]:
        """The shortest runs of nodes from one tensor to the next."""
        start, *nodes, output = (node for node in self.graph.nodes if node.op != "get_attr")
        places = {node: place for place, node in enumerate([*nodes, output])}

        def last_use(node: fx.Node) -> int:
            return max((places[user] for user in node.users), default=-1)

        reach, run = last_use(start), []
        for place, node in enumerate(nodes):
            run.append(node)
            is_cut = reach <= place and isinstance(self.values[node], Tensor)
            if is_cut or node is nodes[-1]:
                yield self._classified(_Segment(start, run))
                start, run = node, []
            reach = max(reach, last_use(node))

    def _classified(self, segment: _Segment) -> _Segment:
        given, module = self.values[segment.start].clone(), self.block(segment).module()
        # Without gradients, torch fuses whole blocks.
        with torch.enable_grad(), _ShortcutFinder(given) as shortcuts:
            output = module(given)
        keeps_shape = getattr(output, "shape", None) == given.shape
        segment.is_residual = shortcuts.found and keeps_shape and self._has_layers(segment)
        segment.overwrites = given._version > 0
        return segment

    def belong_together(self, first: _Segment, second: _Segment) -> bool:
        owner = first.owners[-1]
        if first.is_residual and second.is_residual:  # The halves of a transformer's block.
            return owner == second.owners[-1] == self._small_owner(first)
        if first.is_residual:  # Only what can be skipped with it may join it.
            shapes = (getattr(self.values[n], "shape", 0) for n in (second.start, second.nodes[-1]))
            is_inside = owner in second.owners if owner else not self._parameters(second)
            return is_inside and len(set(shapes)) == 1 and not self._has_layers(second)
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

    def block(self, segment: _Segment) -> Block:
        named = self._named(segment)
        paths = {node: path_of(node.target) for node in named}
        layers = [
            paths[node]
            for node, part in named.items()
            if isinstance(part, nn.Module) and any(p.ndim > 1 for p in part.parameters())
        ]
        prefix = _common(path.split(".")[:-1] for path in paths.values())
        inner = {node: ".".join(path.split(".")[len(prefix) :]) for node, path in paths.items()}
        for node, path in inner.items():  # A GraphModule has a `graph` and a `code` of its own.
            if path.split(".")[0] in ("meta", *dir(fx.GraphModule)):
                inner[node] = f"own_{path}"
        calls: list[Call] = [("placeholder", "x", (), {})]
        if segment.overwrites:  # The input may be a cached activation.
            calls.append(("call_method", "clone", (Result(0),), {}))
        results = {segment.start: Result(len(calls) - 1)}
        for node in (*(node for node in named if node.op == "get_attr"), *segment.nodes):
            args, kwargs = fx.map_arg((node.args, node.kwargs), results.__getitem__)  # type: ignore[arg-type]
            results[node] = Result(len(calls))
            calls.append((node.op, inner.get(node, node.target), args, kwargs))
        result = self.graph.output_node().all_input_nodes[0]
        calls.append(("output", "output", (results.get(result, results[segment.nodes[-1]]),), {}))
        common = ".".join(_common(path.split(".") for path in layers))
        return Block(
            common or next(iter([*layers, *paths.values()]), segment.nodes[0].name),
            calls,
            {inner[node]: part for node, part in named.items()},
            {inner[node]: path for node, path in paths.items()},
            segment.is_residual,
        )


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


def _share(one: Tensor, other: Tensor) -> bool:
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()
