"""The groups of channels of a chain of blocks: their possible sizes and their importance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from searchspaces.shrinking.block import CLASSES, Block
from searchspaces.shrinking.channels import Flow, Width
from searchspaces.shrinking.cutting import unused


class Member(NamedTuple):
    """One axis of one parameter or buffer, which belongs to a `Group`."""

    block: Block
    path: str
    axis: int
    tensor: Tensor

    @property
    def layer(self) -> str:
        return self.block.source(self.path).rpartition(".")[0] or self.path

    @property
    def is_weight(self) -> bool:
        return self.path.removesuffix("_orig").endswith("weight")  # As pruning renames it.

    @property
    def writes(self) -> bool:
        return self.axis == 0 and self.tensor.ndim > 1 and self.is_weight


@dataclass(eq=False)
class Group:
    """Channels that layers write and read. They come in `units` runs, such as a conv's groups."""

    units: int
    fixed: str | None  # Why it cannot change.
    members: list[Member] = field(default_factory=list)
    name: str = ""

    @property
    def writer(self) -> Member:
        return next(member for member in self.members if member.writes)

    @property
    def size(self) -> int:
        return len(self.writer.tensor)

    def sized(self, share: float, multiple: int) -> int:
        """The size nearest to that share at which each layer's width is such a multiple."""
        runs = math.gcd(*(m.tensor.shape[m.axis] // self.units for m in self.members))
        step = multiple // math.gcd(multiple, runs)
        steps = min(int(self.units * share / step + 0.5), self.units // step)
        units = self.units if share == 1 else min(max(steps, 1) * step, self.units)
        return units * self.size // self.units

    def order(self) -> Tensor:
        """Its units, sorted by the magnitude of all weights that write, scale or read them."""
        total = torch.zeros(self.units, dtype=torch.double)
        tensors = {(member.block, member.path): member.tensor for member in self.members}
        for member in self.members:
            if member.is_weight:
                mask = tensors.get((member.block, member.path.removesuffix("_orig") + "_mask"))
                weight = member.tensor if mask is None else member.tensor * mask
                runs = weight.detach().movedim(member.axis, 0).reshape(self.units, -1)
                energy = torch.linalg.vector_norm(runs, dim=1, dtype=torch.double).square()
                total += energy / energy.mean().clamp(min=1e-30)  # All layers weigh the same.
        return total.argsort(descending=True, stable=True)


def reordered(tensor: Tensor, axis: int, order: Tensor) -> Tensor:
    return tensor.unflatten(axis, (len(order), -1)).index_select(axis, order).reshape(tensor.shape)


def groups_of(blocks: Sequence[Block], example: Tensor) -> list[Group]:
    """Every group that some layer writes, in the order of the network."""
    flow, x = Flow(), example.clone()
    flow.declare(x, "they are as many as the input's")
    declared: list[tuple[Member, Width]] = []
    for block in blocks:
        for path, tensor in block.tensors().items():
            for axis, width in enumerate(flow.declare(tensor)):
                declared.append((Member(block, path, axis, tensor), width))
        flow.place, module = block.name, block.module()
        before = flow.axes(x)
        with torch.enable_grad(), flow:  # Without gradients, torch fuses whole transformer blocks.
            x = module(x)
        if block.is_residual:  # The next block must fit with it and without it.
            for width, other in zip(before, flow.axes(x), strict=True):
                width.join(other)
    outputs = [width.root for width in flow.axes(x)]
    groups: dict[Width, Group] = {}
    for member, width in declared:
        root = width.root
        groups.setdefault(root, Group(root.units, root.fixed)).members.append(member)
    found: dict[str, Group] = {}
    for root, group in groups.items():
        if any(member.writes for member in group.members):
            is_head = x.ndim == 2 and root is outputs[1]
            if root in outputs and not is_head:
                group.fixed = "they are the model's output"
            group.name = CLASSES if is_head else unused(group.writer.layer, {*found, CLASSES})
            found[group.name] = group
    return list(found.values())
