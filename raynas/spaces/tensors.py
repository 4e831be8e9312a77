"""A super-net is a dict of tensors, each at its largest size. Networks take slices of them."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from raynas.errors import InputError
from raynas.spaces.hollow import Hollow
from raynas.spaces.stage import Stage


@dataclass(frozen=True)
class Slot:
    """What is known of one shared tensor."""

    shape: tuple[int, ...]
    layer: str
    is_kernel: bool
    is_trained: bool

    def index(self, whole: tuple[int, ...]) -> tuple[slice, ...]:
        """This slot's part of a larger tensor: leading channels, and the centre of a kernel."""
        starts = [
            (whole[axis] - size) // 2 if self.is_kernel and axis >= 2 else 0
            for axis, size in enumerate(self.shape)
        ]
        return tuple(slice(at, at + size) for at, size in zip(starts, self.shape, strict=True))

    def fits_in(self, whole: tuple[int, ...]) -> bool:
        return len(whole) == len(self.shape) and all(map(int.__le__, self.shape, whole))


def slots(module: nn.Module) -> Iterator[tuple[str, Slot, Tensor]]:
    """A module's saved tensors by path, a tied one once."""
    seen = set()
    for path, tensor in module.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor) and id(tensor) not in seen:
            seen.add(id(tensor))
            owner = module.get_submodule(path.rpartition(".")[0])
            is_kernel = isinstance(owner, nn.modules.conv._ConvNd)
            is_trained = tensor.requires_grad
            slot = Slot(tuple(tensor.shape), type(owner).__name__, is_kernel, is_trained)
            yield path, slot, tensor


def part_of(weights: Mapping[str, Tensor], name: str, slot: Slot) -> Tensor:
    """A view of the part of a shared tensor that one network uses."""
    whole = weights.get(name)
    if whole is not None and whole.shape == slot.shape:
        return whole
    if whole is None or not slot.fits_in(whole.shape):
        raise InputError(
            f"the tensor {name} of shape {list(slot.shape)} was missed when the space was "
            "explored. Show it a network that has it, with @space(examples=[...])"
        )
    return whole[slot.index(whole.shape)]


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
        if (seen := self._seen.get(recipe := stage.recipe)) is None:
            seen = self._seen[recipe] = set(), [found[:2] for found in slots(outline(stage))]
        if stage.name in seen[0]:
            return False
        seen[0].add(stage.name)
        grew = False
        for path, slot in seen[1]:
            name = f"{stage.name}.{path}"
            old = self.slots.get(name, slot)
            if (old.layer, len(old.shape)) != (slot.layer, len(slot.shape)):
                raise InputError(
                    f"{name} belongs to a {old.layer} in one network and a {slot.layer} in "
                    "another, so it cannot be shared. Put the choice into the stage's name, or "
                    "keep an optional layer's place with nn.Identity()"
                )
            shape = tuple(map(max, old.shape, slot.shape))
            grew = grew or name not in self.slots or shape != old.shape
            self.slots[name] = Slot(shape, slot.layer, slot.is_kernel, slot.is_trained)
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
            if name not in self.slots and name not in widest.slots:
                raise InputError(f"{other}: no network has its tensor {name}", argument="weights")


def outline(stage: Stage) -> nn.Module:
    """The stage's module, without the cost of its weights where it can be built so."""
    try:
        with torch.device("meta"), Hollow():
            return stage.build()
    except Exception:
        with torch.random.fork_rng(devices=[]):  # A true fault shows again here.
            return stage.build()
