"""A super-net is a dict of tensors, each at its largest size. Networks take slices of them.

That of a refitted model also holds *corrections*: constants that are added to a layer's slices when
the channels that it reads are cut to a certain size.
"""

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from raynas.errors import InputError
from raynas.spaces.meta_device import MetaDeviceMode
from raynas.spaces.stage import Stage

_GATES = {"LSTM": 4, "GRU": 3}

Runs = tuple[tuple[int, int], ...]  # The start and length of each run of channels.
# For each axis that is not a leading slice of the shared tensor's: its place, its size, and runs.
Scattered = tuple[tuple[int, int, Runs], ...]
# For each correction that a tensor may have: the ending of its name and, unless it covers the whole
# tensor, the axis and the start of the channels that it is for.
Corrections = tuple[tuple[str, int | None, int], ...]


@dataclass(frozen=True)
class Slot:
    """The shape and kind of one shared tensor, which say how it is sliced from a larger one."""

    shape: tuple[int, ...]
    layer: str
    is_kernel: bool
    is_trained: bool
    parts: tuple[int, ...] = ()  # Of a fused tensor: the number of equal parts along each axis.
    scattered: Scattered = ()  # Of one that reads concatenated channels.
    corrections: Corrections = ()

    def cut_from(self, whole: Tensor) -> Tensor:
        """This slot's part of a larger tensor: leading channels, and the centre of a kernel.

        It is a view or, if the tensor is fused or scattered, a copy that passes gradients on.
        """
        if self.scattered:
            return gathered(whole, self.scattered, self.shape)
        if not self.parts:
            index = []
            for axis, size in enumerate(self.shape):
                start = (whole.shape[axis] - size) // 2 if self.is_kernel and axis >= 2 else 0
                index.append(slice(start, start + size))
            return whole[tuple(index)]
        for axis, (count, size) in enumerate(zip(self.parts, self.shape, strict=True)):
            leading = whole.unflatten(axis, (count, -1)).narrow(axis + 1, 0, size // count)
            whole = leading.flatten(axis, axis + 1)
        # Never a view: for cuDNN, a recurrent layer moves its tensors to other memory in place.
        return whole.clone()

    def corrected(self, part: Tensor, weights: Mapping[str, Tensor], name: str) -> Tensor:
        """The part, or a copy with the corrections that `weights` has for it."""
        found = [entry for entry in self.corrections if name + entry[0] in weights]
        part = part.clone() if found else part
        for ending, axis, start in found:
            correction = weights[name + ending]
            shape = [correction.shape[at] if at == axis else n for at, n in enumerate(self.shape)]
            scattered = tuple(entry for entry in self.scattered if entry[0] != axis)
            target = part if axis is None else part.narrow(axis, start, shape[axis])
            target += gathered(correction, scattered, shape).to(part)
        return part

    def write_back(self, part: Tensor, whole: Tensor) -> None:
        """Pass on a change to the copy of a scattered vector, such as a running mean."""
        ((_, _, runs),) = self.scattered
        for (start, size), values in zip(runs, part.split([n for _, n in runs]), strict=True):
            whole[start : start + size] = values

    def fits_in(self, whole: tuple[int, ...]) -> bool:
        if any(size % count for size, count in zip(whole, self.parts, strict=False)):
            return False
        return len(whole) == len(self.shape) and all(map(int.__le__, self.shape, whole))

    def joined(self, other: "Slot") -> "Slot":
        """The smallest slot that holds both. It is trained if any network trains it."""
        shape, parts = tuple(map(max, self.shape, other.shape)), self.parts or other.parts
        if self.parts and other.parts:  # A layer of one direction takes the forward half.
            parts = tuple(map(max, self.parts, other.parts))
            each = (map(int.__floordiv__, slot.shape, slot.parts) for slot in (self, other))
            shape = tuple(map(int.__mul__, parts, map(max, *each)))
        sizes = {axis: size for axis, size, _ in other.scattered}
        shape = tuple(sizes.get(axis, size) for axis, size in enumerate(shape))
        is_trained = self.is_trained or other.is_trained
        return replace(other, shape=shape, parts=parts, is_trained=is_trained)


def gathered(whole: Tensor, scattered: Scattered, shape: Sequence[int]) -> Tensor:
    """The runs of the scattered axes, and the leading channels of all others."""
    for axis, _, runs in scattered:
        whole = torch.cat([whole.narrow(axis, *run) for run in runs], axis)
    return whole[tuple(map(slice, shape))]


def correction_name(tensor: str, group: str, size: int, span: tuple[int, int] | None = None) -> str:
    """`span` is the weight's axis that reads the group, and the group's place on that axis."""
    return f"{tensor}@{group}={size}" + ("" if span is None else f":{span[0]}:{span[1]}")


def is_correction(name: str) -> bool:
    return "@" in name


def parse_correction(name: str) -> tuple[str, int | None]:
    """The tensor that it corrects, and the axis that reads the cut channels."""
    tensor, _, ending = name.rpartition("@")
    return tensor, int(ending.split(":")[1]) if ":" in ending else None


def declare(module: nn.Module, path: str, scattered: Scattered, corrections: Corrections) -> None:
    """Record how a module's tensor is taken from the shared one."""
    place, _, name = path.rpartition(".")
    vars(module.get_submodule(place)).setdefault("_declared", {})[name] = scattered, corrections


def slots(module: nn.Module) -> Iterator[tuple[str, Slot, Tensor]]:
    """A module's saved tensors by path, a tied one once."""
    seen = set()
    for path, tensor in module.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor) and id(tensor) not in seen:
            seen.add(id(tensor))
            yield path, _slot(module, path, tensor), tensor


def _slot(module: nn.Module, path: str, tensor: Tensor) -> Slot:
    place, _, name = path.rpartition(".")
    layer = module.get_submodule(place)
    declared = vars(layer).get("_declared", {}).get(name, ((), ()))
    if isinstance(layer, ParametrizationList):  # At `layer.parametrizations.weight.original`.
        *above, _, name = place.split(".")
        layer = module.get_submodule(".".join(above))
    shape, parts = tuple(tensor.shape), _fused_parts(layer, name)
    if len(parts) == len(shape):  # Weight norm's scale has axes of size 1.
        parts = tuple(
            1 if size % count else count for size, count in zip(shape, parts, strict=True)
        )
    else:
        parts = ()
    is_kernel = isinstance(layer, nn.modules.conv._ConvNd)
    return Slot(shape, type(layer).__name__, is_kernel, tensor.requires_grad, parts, *declared)


def _fused_parts(layer: Any, name: str) -> tuple[int, ...]:
    """The equal parts along each axis, as attention and recurrent layers fuse them, or else ()."""
    # Pruning and weight norm keep a tensor under its name and one of these endings.
    name = re.sub(r"_(orig|mask|g|v)$", "", name)
    if isinstance(layer, nn.MultiheadAttention):  # Query, key and value.
        return {"in_proj_weight": (3, 1), "in_proj_bias": (3,)}.get(name, ())
    if isinstance(layer, nn.RNNBase):
        gates = _GATES.get(layer.mode, 1)
    elif isinstance(layer, nn.RNNCellBase):
        gates = 4 if isinstance(layer, nn.LSTMCell) else 3 if isinstance(layer, nn.GRUCell) else 1
    else:
        return ()
    found = re.fullmatch(r"(weight|bias)_(ih|hh|hr)(?:_l(\d+))?(?:_reverse)?", name)
    if found is None:
        return ()
    kind, role, level = found.groups()
    if kind == "bias":
        return (gates,)
    # An upper layer reads the forward outputs of the one below, and then the backward ones.
    reads_both = role == "ih" and int(level or 0) > 0 and layer.bidirectional
    return 1 if role == "hr" else gates, 2 if reads_both else 1


def part_of(weights: Mapping[str, Tensor], name: str, slot: Slot) -> Tensor:
    """The part of a shared tensor that one network uses."""
    whole = weights.get(name)
    if whole is not None and whole.shape == slot.shape:
        return slot.corrected(whole, weights, name)
    if whole is None or not slot.fits_in(whole.shape):
        raise InputError(
            f"the tensor {name} of shape {list(slot.shape)} was missed when the space was "
            "explored. Show it a network that has it, with @space(examples=[...])"
        )
    return slot.corrected(slot.cut_from(whole), weights, name)


def load_slices(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    with torch.no_grad():
        for name, slot, tensor in slots(network):
            tensor.copy_(part_of(weights, name, slot))


class Layout:
    """The tensors of a family of networks, each at the largest size seen."""

    def __init__(self) -> None:
        self.slots: dict[str, Slot] = {}
        # For each recipe: the names that it has had, and its tensors.
        self._seen: dict[Hashable, tuple[set[str], list[tuple[str, Slot]]]] = {}

    def __getstate__(self) -> dict[str, object]:
        return {"slots": self.slots, "_seen": {}}

    def add(self, stage: Stage) -> bool:
        """Make room for a stage's tensors, and say whether any is new or has grown."""
        recipe = stage.recipe
        if (seen := self._seen.get(recipe)) is None:
            module = outline(stage)
            module.train()  # An overriding `train` may freeze parameters.
            seen = self._seen[recipe] = set(), [found[:2] for found in slots(module)]
        names, tensors = seen
        if stage.name in names:
            return False
        names.add(stage.name)
        grew = False
        for path, slot in tensors:
            name = f"{stage.name}.{path}"
            old = self.slots.get(name, slot)
            if (old.layer, len(old.shape)) != (slot.layer, len(slot.shape)):
                raise InputError(
                    f"{name} belongs to a {old.layer} in one network and a {slot.layer} in "
                    "another, so it cannot be shared. Put the choice into the stage's name, or "
                    "keep an optional layer's place with nn.Identity()"
                )
            joined = old.joined(slot)
            grew = grew or name not in self.slots or joined.shape != old.shape
            self.slots[name] = joined
        return grew

    def check(self, weights: Mapping[str, Tensor], widest: "Layout", source: str) -> None:
        """Refuse weights that are not for this family, or for the wider one it was cut from."""
        other = f"{source} is not a super-net of this space"
        for name, slot in self.slots.items():
            if name not in weights:
                raise InputError(f"{other}: the tensor {name} is missing", argument="weights")
            shape, most = tuple(weights[name].shape), widest.slots.get(name, slot).shape
            if not (slot.fits_in(shape) and all(map(int.__le__, shape, most))):
                raise InputError(
                    f"{other}: {name} has shape {list(shape)}, not {list(most)}", argument="weights"
                )
        for name in weights:
            if not (name in self.slots or name in widest.slots or is_correction(name)):
                raise InputError(f"{other}: no network has its tensor {name}", argument="weights")


def outline(stage: Stage) -> nn.Module:
    """The stage's module, on the meta device if it can be built there."""
    try:
        with torch.device("meta"), MetaDeviceMode():
            return stage.build()
    except Exception:
        with torch.random.fork_rng(devices=[]):  # A real error is raised again here.
            return stage.build()
