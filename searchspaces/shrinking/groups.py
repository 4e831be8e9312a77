"""The groups of channels of a chain of blocks: their possible sizes and their importance."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raynas.networks.batch import Inputs, cloned, tensors_in
from raynas.networks.outputs import main_output
from searchspaces.shrinking.block import CLASSES, Block, Spans
from searchspaces.shrinking.channels import Flow
from searchspaces.shrinking.cutting import unused
from searchspaces.shrinking.sizes import run
from searchspaces.shrinking.widths import FLATTENED, Sized, Width

_RESHAPES = ("reshape", "expand", "unflatten")


class Member(NamedTuple):
    """The channels of one axis of a parameter or buffer that belong to a `Group`."""

    block: Block
    path: str
    axis: int
    tensor: Tensor  # Narrowed to those channels.
    start: int
    writes: bool  # Whether they are the outputs of a layer's weights.
    is_rounded: bool  # Whether `multiple` is for them. It is not for a bias of each head.

    @property
    def layer(self) -> str:
        return self.block.source(self.path).rpartition(".")[0] or self.path

    @property
    def is_weight(self) -> bool:
        return self.path.removesuffix("_orig").endswith("weight")  # As pruning renames it.


@dataclass(eq=False)
class Group:
    """Channels that layers write and read. They come in `units` runs, such as a conv's groups."""

    units: int
    fixed: str | None  # Why it cannot change.
    members: list[Member] = field(default_factory=list)
    name: str = ""
    is_concatenated: bool = False

    @property
    def writer(self) -> Member:
        return next(member for member in self.members if member.writes)

    @property
    def size(self) -> int:
        return self.writer.tensor.shape[self.writer.axis]

    @property
    def is_inner(self) -> bool:
        """Whether one block has all its members."""
        return len({member.block for member in self.members}) == 1

    def sized(self, share: float, multiple: int) -> int:
        """The size nearest to that share at which each layer's width is such a multiple."""
        sizes = (m.tensor.shape[m.axis] for m in self.members if m.is_rounded)
        runs = math.gcd(*(size // self.units for size in sizes))
        step = multiple // math.gcd(multiple, runs)
        steps = min(int(self.units * share / step + 0.5), self.units // step)
        units = self.units if share == 1 else min(max(steps, 1) * step, self.units)
        return units * self.size // self.units

    def order(self) -> Tensor:
        """Its units, sorted by the magnitude of all weights that write, scale or read them."""
        total = torch.zeros(self.units, dtype=torch.double)
        tensors = {(m.block, m.path, m.start): m.tensor for m in self.members}
        for member in self.members:
            if member.is_weight:
                path = member.path.removesuffix("_orig") + "_mask"
                mask = tensors.get((member.block, path, member.start))
                weight = member.tensor if mask is None else member.tensor * mask
                runs = weight.detach().movedim(member.axis, 0).reshape(self.units, -1)
                energy = torch.linalg.vector_norm(runs, dim=1, dtype=torch.double).square()
                total += energy / energy.mean().clamp(min=1e-30)  # All layers weigh the same.
        return total.argsort(descending=True, stable=True)


def reordered(tensor: Tensor, axis: int, spans: Spans, orders: Mapping[str, Tensor]) -> Tensor:
    """The tensor, with the units of each span in the order that is given for its width."""
    pieces = list(tensor.split([size for *_, size in spans], axis))
    for place, (name, *_) in enumerate(spans):
        if name and name in orders:
            units = pieces[place].unflatten(axis, (len(orders[name]), -1))
            pieces[place] = units.index_select(axis, orders[name]).flatten(axis, axis + 1)
    return torch.cat(pieces, axis)


class Channels:
    """Finds the `groups` that some layer writes, in the order of the network."""

    def __init__(self, blocks: Sequence[Block], example: Inputs, coarse: bool) -> None:
        self._blocks, self._coarse = blocks, coarse
        outputs = self._follow(flow := Flow(coarse), example)
        if flow.stacks:
            outputs = self._follow(flow := Flow(coarse, flow.stacks), example)
        flow.align_parts()
        self._groups: dict[Width, Group] = {}
        for *_, width in self._tensor_axes:
            if width.root.factors:
                width.fix(FLATTENED)
        for block, path, axis, tensor, width in self._tensor_axes:
            is_first = axis == 0 and path.removesuffix("_orig").endswith("weight")
            is_observed = width in flow.written or (is_first and width not in flow.read)
            writes = tensor.ndim > 1 and (is_first if coarse else is_observed)
            is_rounded, start = coarse or writes or width in flow.read, 0
            for root, size in width.segments(tensor.shape[axis]):
                channels = tensor.narrow(axis, start, size)
                member = Member(block, path, axis, channels, start, writes, is_rounded)
                self._groups.setdefault(root, Group(root.units, root.fixed)).members.append(member)
                start += size
        self._groups = {k: g for k, g in self._groups.items() if any(m.writes for m in g.members)}
        self._name_groups(flow, outputs)
        self.groups = list(self._groups.values())

    def _follow(self, flow: Flow, example: Inputs) -> Any:
        """Run the blocks under the flow, and return their outputs."""
        self._tensor_axes: list[tuple[Block, str, int, Tensor, Width]] = []
        self._call_axes: list[tuple[Block, int, bool, list[Sized | None]]] = []
        x = cloned(example)
        for tensor in tensors_in(x):
            flow.declare(tensor, "they are as many as the input's")
        for block in self._blocks:
            for path, tensor in block.tensors().items():
                for axis, width in enumerate(flow.declare(tensor)):
                    self._tensor_axes.append((block, path, axis, tensor, width))
            flow.place, module = block.name, block.module()
            before = flow.axes(tensors_in(x)[0])
            with flow:  # Without gradients, torch fuses whole transformer layers.
                values = run(module, module.graph, x, grad=True)
            x = values[module.graph.output_node()]
            if block.is_residual:  # The next block must fit with it and without it.
                for width, other in zip(before, flow.axes(tensors_in(x)[0]), strict=True):
                    width.join(other)
            if not self._coarse:
                self._call_axes += _sized_calls(block, values, flow)
        return x

    def _name_groups(self, flow: Flow, outputs: Any) -> None:
        def roots(width: Width) -> list[Width]:
            return [root for root, _ in width.segments(0)]

        returned = {r for x in tensors_in(outputs) for width in flow.axes(x) for r in roots(width)}
        concatenated = {root for width in flow.concatenated for root in roots(width)}
        scores, names = main_output(outputs), {CLASSES}
        head = flow.axes(scores)[1].root if scores is not None and scores.ndim == 2 else None
        for root, group in self._groups.items():
            if root in returned and root is not head:
                group.fixed = "they are the model's output"
            group.name = CLASSES if root is head else unused(group.writer.layer, names)
            group.is_concatenated = root in concatenated
            names.add(group.name)

    def assign(self, free: Collection[Group]) -> None:
        """Set each block's `axes`, `widths` and `sizes`, so that it follows those groups."""
        groups = {root: group for root, group in self._groups.items() if group in free}

        def spans(width: Width, size: int) -> Spans:
            return tuple(
                (groups[root].name, groups[root].size, n) if root in groups else (None, n, n)
                for root, n in width.segments(size)
            )

        def is_inner(width: Width) -> bool:
            return any(root in groups and groups[root].is_inner for root, _ in width.segments(0))

        def size_of(axis: Sized | None) -> Spans | None:
            if axis and any(is_inner(factor) for factor, _ in axis[0].root.factors):
                return ()
            return spans(*axis) if axis and is_inner(axis[0]) else None

        for block in self._blocks:
            block.axes, block.sizes, block.widths = {}, {}, _width_names(block, free)
        for block, path, axis, tensor, width in self._tensor_axes:
            if any(name for name, *_ in spans(width, tensor.shape[axis])):
                block.axes.setdefault(path, {})[axis] = spans(width, tensor.shape[axis])
        for block, place, is_split, axes in self._call_axes:
            sizes = list(map(size_of, axes))
            if any(size is not None for size in sizes):
                block.sizes[place] = [spans(*x) for x in axes if x] if is_split else sizes


def _width_names(block: Block, groups: Collection[Group]) -> list[str]:
    """Their order must stay: it is in the text of a stage, which stored latency tables hold."""
    by_path: dict[str, list[str]] = {}
    for group in groups:
        for member in group.members:
            if member.block is block:
                by_path.setdefault(member.path, []).append(group.name)
    return list(dict.fromkeys(name for names in by_path.values() for name in names))


def _sized_calls(
    block: Block, values: Mapping[Any, Any], flow: Flow
) -> Iterator[tuple[Block, int, bool, list[Sized | None]]]:
    """Each call that is given sizes: its place, whether it splits, and the axis of each size."""
    for place, (node, value) in enumerate(values.items()):
        name = getattr(node.target, "__name__", node.target)
        if node.op == "call_module" or name not in (*_RESHAPES, "split") or len(node.args) < 2:
            continue
        args: Any = torch.fx.map_arg(node.args, values.__getitem__)
        if name == "split":
            dim = args[2] if len(args) > 2 else node.kwargs.get("dim", 0)
            yield block, place, True, [(flow.axes(x)[dim], x.shape[dim]) for x in value]
            continue
        axes: list[Sized | None] = list(zip(flow.axes(value), value.shape, strict=True))
        sizes = args[-1] if isinstance(args[-1], tuple | list) else args[1:]
        if name == "unflatten":
            axes = axes[args[1] % args[0].ndim :][: len(sizes)]
        yield (
            block,
            place,
            False,
            [None if n == -1 else x for n, x in zip(sizes, axes, strict=True)],
        )
