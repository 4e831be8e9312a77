"""A model as blocks of changeable width, with each change tested before it is offered."""

import functools
import random
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from raynas.errors import InputError, gist, listing
from raynas.networks.batch import Inputs, InputSpec, call, cloned, rows_of
from raynas.networks.outputs import class_names_of, main_output, top_level
from raynas.spaces.stage import Stage
from searchspaces.shrinking.block import CLASSES, Block, Bypass, Spans
from searchspaces.shrinking.cutting import blocks_of, unused
from searchspaces.shrinking.groups import Channels, Group, reordered
from searchspaces.shrinking.tracing import untraceable

TOLERANCE = 1e-4  # Of the largest output. Sums in another order round differently.
SKIP = 0  # The option that leaves a block out.


@dataclass(frozen=True)
class Settings:
    """The arguments of `shrink`."""

    shares: Sequence[float]
    multiple: int
    depth: bool
    keep: Sequence[str]
    # Those of channels that leave a block. Each multiplies the stages that are counted and timed.
    outer_shares: Sequence[float]
    # For a run that was begun in format 1, whose rows and weights are of this analysis: one tensor
    # between blocks, a transformer's layer as one block, and no heads or concatenated channels.
    coarse: bool = False


class Elastic:
    """A user's trained model as a chain of blocks, with choices of their widths and of skipping.

    It traces the model, finds the groups of channels that must change together, tests that each
    can shrink, and sorts their channels by importance, so that a narrower block keeps the leading
    ones. `example` has three rows.
    """

    def __init__(
        self, model: nn.Module, spec: InputSpec, example: Inputs, settings: Settings
    ) -> None:
        shares, multiple, depth = settings.shares, settings.multiple, settings.depth
        outer_shares = self._outer_shares = settings.outer_shares
        self._name, self._example = type(model).__name__, example
        with torch.no_grad():
            outputs = call(model, cloned(example))
        self._expected, self.returns_tensor = top_level(outputs), isinstance(outputs, Tensor)
        # Traced on another size of batch than it is checked on.
        fewer = rows_of(example, slice(1, None))
        self.blocks = blocks_of(model, spec, fewer, settings.coarse)
        self._class_names = class_names_of(model)  # They decide which label a word gets.
        self._saved = set(model.state_dict())
        self._orders: dict[str, Tensor] = {}
        for inputs in (example, *(spec.stretched(fewer, n) for n in spec.other_lengths)):
            if error := self._error_of(functools.partial(self._check_trace, model, inputs)):
                raise untraceable("", model, f"its trace does not act like it: {error}")
        self._channels = Channels(self.blocks, fewer, settings.coarse)
        groups = self._channels.groups
        self.sizes = {
            g.name: {s: g.sized(s, multiple) for s in (shares if g.is_inner else outer_shares)}
            for g in groups
        }

        def is_kept(path: str) -> bool:
            return any(f"{path}.".startswith(f"{name}.") for name in settings.keep)

        head = next((group for group in groups if group.name == CLASSES), None)
        groups = [group for group in groups if group is not head]
        for group in groups:
            if any(is_kept(member.layer) for member in group.members if member.writes):
                group.fixed = "`keep` names them"
            elif not group.fixed and len(set(self.sizes[group.name].values())) == 1:
                group.fixed = f"`widths` and multiple={multiple} leave no smaller size"
        free = self._resizable([], [group for group in groups if not group.fixed])
        self._fit_head(head, free)
        self._sort(free)
        skippable = [
            block
            for block in self.blocks
            if depth and block.is_residual and not any(map(is_kept, block.sources.values()))
        ]
        self._make_choices(free, skippable)
        fixed: dict[str, list[str]] = {}
        for group in groups:
            if group.fixed:
                # Without the block's name, equal reasons make one line.
                reason = group.fixed.removesuffix(f" in {group.writer.block.name}")
                fixed.setdefault(reason, []).append(group.writer.layer)
        stay = [f"the channels of {listing(layers, 6)}: {why}" for why, layers in fixed.items()]
        if not self.options:
            why = "; ".join(stay) or "it has no hidden channels, and no residual block to skip"
            raise InputError(f"{self._name} has nothing to shrink: {why}", argument="space")
        self.notes = self._describe(free, stay, depth)
        self.inner = {group.name: group.size // group.units for group in free if group.is_inner}
        self.units = {group.name: group.units for group in free}
        del self._channels  # It holds views of every tensor.

    def __repr__(self) -> str:
        return self._name

    @property
    def identity(self) -> list[Any]:
        """The model's graph, settings and weights, and how it may shrink."""
        blocks = [block.description for block in self.blocks]
        return [blocks, self.sizes, self.options, self.choices, self._class_names]

    def freeze(self, paths: Collection[str]) -> None:
        """Keep the parameters at those paths of the user's model from being trained."""
        for block in self.blocks:
            for path, tensor in block.tensors().items():
                if block.source(path) in paths:
                    tensor.requires_grad_(False)

    @property
    def classes(self) -> int | None:
        """The model's own number of them, if it gives one row of scores for each example."""
        scores = main_output(self._expected)
        return scores.shape[1] if scores is not None and scores.ndim == 2 else None

    @property
    def largest(self) -> dict[str, Any]:
        return {name: options[-1] for name, options in self.options.items()}

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The blocks' own, which must not be changed."""
        return {f"{b.name}.{k}": x.detach() for b in self.blocks for k, x in b.tensors().items()}

    @property
    def weights(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self.tensors.items()}

    @property
    def shapes(self) -> dict[str, torch.Size]:
        return {name: tensor.shape for name, tensor in self.tensors.items()}

    @property
    def axes(self) -> dict[str, dict[int, Spans]]:
        """Of each tensor that has an axis which can change."""
        return {f"{b.name}.{path}": axes for b in self.blocks for path, axes in b.axes.items()}

    @property
    def head(self) -> set[str]:
        """The tensors that have a row for each class."""
        return {
            k for k, axes in self.axes.items() if any(x[0][0] == CLASSES for x in axes.values())
        }

    def whole(self) -> nn.Sequential:
        """The uncut model in `eval` mode, on the blocks' own tensors."""
        return nn.Sequential(OrderedDict((b.name, b.module()) for b in self.blocks)).eval()

    @property
    def sources(self) -> dict[str, str]:
        """What the user's model calls each of the `weights`."""
        return {f"{b.name}.{path}": b.source(path) for b in self.blocks for path in b.tensors()}

    def translated(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A `state_dict` of the user's model as the space names and orders it. Others stay."""
        own, found = self.tensors, {}
        if own.keys() <= weights.keys():
            return dict(weights)
        for block in self.blocks:
            for path in block.tensors():
                name, tensor = f"{block.name}.{path}", weights.get(block.source(path))
                if block.source(path) not in self._saved:  # A constant, such as positions.
                    found[name] = own[name].clone()
                if tensor is None:
                    continue
                for axis, spans in block.axes.get(path, {}).items():
                    if tensor.shape[axis : axis + 1] == own[name].shape[axis : axis + 1]:
                        tensor = reordered(tensor, axis, spans, self._orders)
                found[name] = tensor
        given = sum(source in weights for source in self.sources.values())
        return found if given > len(own.keys() & weights.keys()) else dict(weights)

    def stages(self, choose: Callable[[str, Any], Any], classes: int | None) -> Iterator[Stage]:
        if classes is None or self.classes is None:
            classes = self.classes
        elif classes != self.classes and self._why_head_is_fixed:
            raise InputError(
                f"{self._name} has {self.classes:,} outputs and the data needs "
                f"{classes:,}, but they cannot change: {self._why_head_is_fixed}. Give the model "
                "a new head before shrink",
                argument="space",
            )
        chosen = {name: choose(name, options) for name, options in self.options.items()}
        widths = self.widths(chosen) | {CLASSES: classes}
        for block in self.blocks:
            if chosen.get(block.name) != SKIP:
                yield Stage(block.name, block.resized, **{k: widths[k] for k in block.widths})
            elif block.bypass and block.bypass[0] != tuple(range(block.bypass[1])):
                yield Stage(block.name, Bypass, *block.bypass)

    def widths(self, chosen: Mapping[str, Any]) -> dict[str, int]:
        """The size of each group, but for those inside skipped blocks."""
        shares = {group: chosen[choice] for group, choice in self.choices.items()}
        return {group: self.sizes[group][x] for group, x in shares.items() if x != SKIP}

    def _resizable(self, accepted: list[Group], groups: list[Group]) -> list[Group]:
        """The accepted groups, plus those of `groups` that pass `_test_groups`, by bisection."""
        error = self._error_of(lambda: self._test_groups([*accepted, *groups])) if groups else None
        if error is None:
            return [*accepted, *groups]
        if len(groups) == 1:
            groups[0].fixed = f"the model's code depends on their number or order ({error})"
            return accepted
        half = len(groups) // 2
        return self._resizable(self._resizable(accepted, groups[:half]), groups[half:])

    def _test_groups(self, groups: Sequence[Group]) -> None:
        """Raise unless their channels can be permuted, and each can shrink without the others."""
        self._channels.assign(groups)
        rng = random.Random(0)
        orders = {g.name: torch.tensor(rng.sample(range(g.units), g.units)) for g in groups}
        self._check_outputs(orders)
        least = {group.name: min(self.sizes[group.name].values()) for group in groups}
        names = list(least)
        for part in (names, names[::2], rng.sample(names, len(names) // 2)):
            self._check_runs({name: least[name] for name in part})

    def _fit_head(self, head: Group | None, free: list[Group]) -> None:
        self._why_head_is_fixed = head.fixed if head else "no layer's weights give them"
        if head and not self._why_head_is_fixed:
            self._channels.assign([*free, head])
            self._why_head_is_fixed = self._error_of(
                lambda: self._check_runs({CLASSES: head.size + 1})
            )
        self._channels.assign([*free, head] if head and not self._why_head_is_fixed else free)

    def _sort(self, groups: Sequence[Group]) -> None:
        self._orders = {group.name: group.order() for group in groups}
        for block in self.blocks:
            _reorder(block, block.module(), self._orders)

    def _make_choices(self, groups: Sequence[Group], skippable: Sequence[Block]) -> None:
        """All widths inside a block share one choice, and so do those that it concatenates.

        That keeps a table of its latency short.
        """
        self.choices: dict[str, str] = {}  # By group.
        self.options: dict[str, list[float]] = {}
        taken = {block.name for block in self.blocks}
        for block in self.blocks:
            own = [group for group in groups if group.writer.block is block]
            sets = {block.name: [group for group in own if group.is_inner]}
            outer = [group for group in own if not group.is_inner]
            joint = [group for group in outer if group.is_concatenated]
            for members in filter(None, [joint, *([g] for g in outer if g not in joint)]):
                sets[unused(f"{block.name}_out", {*taken, *sets})] = members
            for name, members in sets.items():
                self.choices |= {group.name: name for group in members}
                shares = self.sizes[members[0].name] if members else [1.0]
                sizes = {s: tuple(self.sizes[g.name][s] for g in members) for s in shares}
                by_sizes = {size: s for s, size in sizes.items()}
                # Of a fine and a coarse share with the same sizes, the coarse one names them.
                by_sizes |= {size: s for s, size in sizes.items() if s in self._outer_shares}
                can_skip = name == block.name and block in skippable
                if can_skip:
                    self.options[name] = [SKIP, *by_sizes.values()]
                elif members:
                    self.options[name] = list(by_sizes.values())

    def _describe(self, groups: Sequence[Group], stay: list[str], depth: bool) -> list[str]:
        lines = ["Will shrink, to these shares of the channels (0 skips the block):"]
        for name, options in self.options.items():
            own = [group for group in groups if self.choices[group.name] == name]
            parts = [
                f"{g.writer.layer} {self.sizes[g.name][min(filter(None, options))]} to {g.size}"
                for g in own
            ]
            parts = [listing(parts, 6)] if parts else []
            if SKIP in options:
                parts.append("can be skipped")
            lines.append(f"  {name}: {listing(options)} ({', '.join(parts)})")
        needed = [b for b in self.blocks if SKIP not in self.options.get(b.name, ())]
        unasked = "`keep` names them" if depth else "depth=False"
        for is_residual, why in ((True, unasked), (False, "they have no identity shortcut")):
            if names := [block.name for block in needed if block.is_residual == is_residual]:
                stay.append(f"the blocks {listing(names, 6)} stay: {why}")
        return [*lines, "Will not shrink:", *(f"  {line}" for line in stay)] if stay else lines

    # The checks call `forward`, as a GraphModule that is called prints its errors.

    @staticmethod
    def _error_of(check: Callable[[], Any]) -> str | None:
        try:
            with torch.no_grad():
                check()
        except Exception as error:  # The model's code may raise anything.
            return gist(error)
        return None

    def _check_trace(self, model: nn.Module, inputs: Inputs) -> None:
        x = cloned(inputs)
        for block in self.blocks:
            x = block.module().forward(x)
        check_agreement(x, call(model, cloned(inputs)))

    def _check_outputs(self, orders: Mapping[str, Tensor]) -> None:
        x = cloned(self._example)
        for block in self.blocks:
            x = _reorder(block, block.resized().eval(), orders).forward(x)
        check_agreement(x, self._expected)

    def _check_runs(self, widths: Mapping[str, int]) -> None:
        x = cloned(self._example)
        for block in self.blocks:
            x = block.resized(**widths).eval().forward(x)
        for found, expected in zip(top_level(x).values(), self._expected.values(), strict=True):
            wanted = list(expected.shape)
            if expected is main_output(self._expected):
                wanted[-1] = widths.get(CLASSES, wanted[-1])
            if list(found.shape) != wanted:
                raise ValueError(f"its output gets the shape {list(found.shape)}")


def check_agreement(outputs: Any, expected: Any) -> None:
    for found, wanted in zip(
        top_level(outputs).values(), top_level(expected).values(), strict=True
    ):
        if found.shape != wanted.shape:
            raise ValueError(f"its output gets the shape {list(found.shape)}")
        gap = float((found.float() - wanted.float()).abs().max())
        if not gap <= TOLERANCE * float(wanted.float().abs().max()):
            raise ValueError(f"its outputs move by {gap:.2g}")


@torch.no_grad()
def _reorder(block: Block, module: nn.Module, orders: Mapping[str, Tensor]) -> nn.Module:
    tensors = module.state_dict()
    for path, axes in block.axes.items():
        for axis, spans in axes.items():
            tensors[path].copy_(reordered(tensors[path], axis, spans, orders))
    return module
