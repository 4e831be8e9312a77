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
class _Piece:
    start: fx.Node  # Its input.
    nodes: list[fx.Node]
    is_residual: bool = False
    overwrites: bool = False  # Whether it changes its input in place.

    @property
    def owners(self) -> list[str]:
        return _common(map(owners, self.nodes)) or [""]


def blocks_of(model: nn.Module, example: Tensor) -> list[Block]:
    cutter = _Cutter(model, *trace(model, example))
    joined: list[_Piece] = []
    for piece in cutter.pieces():
        if joined and cutter.belong_together(joined[-1], piece):
            # A view of the input may be overwritten later in the block.
            last = joined[-1]
            last.overwrites |= piece.overwrites and _share(
                cutter.values[last.start], cutter.values[piece.start]
            )
            last.nodes += piece.nodes
        else:
            joined.append(piece)
    blocks = [cutter.block(piece) for piece in joined]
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
    def __init__(self, model: nn.Module, graph: fx.Graph, values: dict[fx.Node, Any]) -> None:
        self.model, self.graph, self.values = model, graph, values

    def pieces(self) -> Iterator[_Piece]:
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
                yield self._examined(_Piece(start, run))
                start, run = node, []
            reach = max(reach, last_use(node))

    def _examined(self, piece: _Piece) -> _Piece:
        given, module = self.values[piece.start].clone(), self.block(piece).module()
        with torch.enable_grad(), _Shortcuts(given) as shortcuts:  # Else torch fuses whole blocks.
            output = module(given)
        keeps_shape = getattr(output, "shape", None) == given.shape
        piece.is_residual = shortcuts.found and keeps_shape and self._has_layers(piece)
        piece.overwrites = given._version > 0
        return piece

    def belong_together(self, first: _Piece, second: _Piece) -> bool:
        owner = first.owners[-1]
        if first.is_residual and second.is_residual:  # The halves of a transformer's block.
            return owner == second.owners[-1] == self._small_owner(first)
        if first.is_residual:  # It takes along no more than may be skipped with it.
            shapes = (getattr(self.values[n], "shape", 0) for n in (second.start, second.nodes[-1]))
            is_inside = owner in second.owners if owner else not self._parameters(second)
            return is_inside and len(set(shapes)) == 1 and not self._has_layers(second)
        if second.is_residual:
            return False
        if not (self._has_layers(first) and self._has_layers(second)):
            return True
        block = self._small_owner(second)
        return block is not None and any(block in owners(node) for node in first.nodes)

    def _small_owner(self, piece: _Piece) -> str | None:
        """The outermost module around it that is like one block."""
        for path in piece.owners[1:]:
            module = self.model.get_submodule(path)
            layers = sum(parameter.ndim > 1 for parameter in module.parameters())
            if layers <= MOST_LAYERS and not isinstance(module, nn.Sequential):
                return path
        return None

    def _named(self, piece: _Piece) -> dict[fx.Node, Any]:
        """The modules and tensors that it uses."""
        found: dict[fx.Node, Any] = {}
        for node in piece.nodes:
            found |= {n: self.values[n] for n in node.all_input_nodes if n.op == "get_attr"}
            if node.op == "call_module":
                found[node] = self.model.get_submodule(path_of(node.target))
        return found

    def _parameters(self, piece: _Piece) -> list[nn.Parameter]:
        parts = self._named(piece).values()
        held = [p for part in parts if isinstance(part, nn.Module) for p in part.parameters()]
        return held + [part for part in parts if isinstance(part, nn.Parameter)]

    def _has_layers(self, piece: _Piece) -> bool:
        return any(parameter.ndim > 1 for parameter in self._parameters(piece))

    def block(self, piece: _Piece) -> Block:
        named = self._named(piece)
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
        if piece.overwrites:  # The input may be a cached activation.
            calls.append(("call_method", "clone", (Result(0),), {}))
        results = {piece.start: Result(len(calls) - 1)}
        for node in (*(node for node in named if node.op == "get_attr"), *piece.nodes):
            args, kwargs = fx.map_arg((node.args, node.kwargs), results.__getitem__)  # type: ignore[arg-type]
            results[node] = Result(len(calls))
            calls.append((node.op, inner.get(node, node.target), args, kwargs))
        result = self.graph.output_node().all_input_nodes[0]
        calls.append(("output", "output", (results.get(result, results[piece.nodes[-1]]),), {}))
        common = ".".join(_common(path.split(".") for path in layers))
        return Block(
            common or next(iter([*layers, *paths.values()]), piece.nodes[0].name),
            calls,
            {inner[node]: part for node, part in named.items()},
            {inner[node]: path for node, path in paths.items()},
            piece.is_residual,
        )


class _Shortcuts(TorchDispatchMode):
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
    """The names that all begin with."""
    places = zip(*paths, strict=False)
    return [names[0] for names in takewhile(lambda names: len(set(names)) == 1, places)]


def _share(one: Tensor, other: Tensor) -> bool:
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()
