"""Fitting a user's weights to a family of networks, with a new head for other classes."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from raynas.errors import InputError, listing
from raynas.networks.weight_files import as_weights, read_weights
from raynas.spaces.family import Family
from raynas.system.progress import say
from raynas.system.scoped import seeded
from trials.supernet.shared_weights import initial_weights

FILE = "supernet.safetensors"


def loaded(given: object, described: str) -> dict[str, Tensor]:
    """The tensors of a file, a run directory or a dict."""
    if not isinstance(given, Path | str):
        return as_weights(given, described)
    path = Path(given).expanduser()
    return read_weights(path / FILE if path.is_dir() else path)


def fitted(
    given: Mapping[str, Tensor], family: Family, source: str, trains: bool, announce: bool
) -> dict[str, Tensor]:
    """The weights as a super-net of the family. A new head is allowed only if it `trains`."""
    weights = family.pretrained.translated(given) if family.pretrained else dict(given)
    weights = {
        name: x.float() if x.dtype in (torch.half, torch.bfloat16) else x
        for name, x in weights.items()
    }
    layout, widest = family.trace.layout, family.widest.trace.layout
    for name in layout.slots:  # Old files lack these counters, which nothing reads.
        if name.endswith(".num_batches_tracked"):
            weights.setdefault(name, torch.tensor(0))
    if head := _other_head(weights, family.widest):
        old, new = len(weights[head[0]]), widest.slots[head[0]].shape[0]
        if not trains:
            raise InputError(
                f"{source}: {head[0]} has shape {list(weights[head[0]].shape)}, for {old:,} "
                f"classes, and the data has {new:,}. To train a new head, give "
                "weights=Supernet(epochs, start=...) with an epoch or more",
                argument="weights",
            )
        with seeded(0):
            weights |= initial_weights(family.widest, head)
        if announce:
            say(
                f"The weights have {old:,} classes and the data {new:,}, so the head is made "
                f"anew: {listing(head)}"
            )
    layout.check(weights, widest, source)
    if family.calibration:
        family.calibration.check(weights, source)
    return weights


def refitted(
    weights: dict[str, Tensor], family: Family, may_wait: bool = True
) -> dict[str, Tensor]:
    """What `fitted` gave, with the family's refit if it has one. Making that takes minutes."""
    if family.calibration and (may_wait or family.calibration.is_ready):
        return family.calibration.refitted(weights)
    return weights


def _other_head(weights: Mapping[str, Tensor], family: Family) -> list[str]:
    """The tensors with a row for each class, if only the number of classes differs."""
    wanted = {name: slot.shape for name, slot in family.trace.layout.slots.items()}
    wrong = [n for n, shape in wanted.items() if n in weights and weights[n].shape != shape]
    found = {tuple(weights[name].shape[:1]) for name in wrong}
    is_head = all(
        wanted[name] == (family.arguments.get("classes"), *weights[name].shape[1:])
        for name in wrong
    )
    return wrong if is_head and len(found) == 1 and () not in found else []
