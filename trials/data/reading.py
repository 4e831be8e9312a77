"""Making a `Split` of what a user gives: a pair of tensors or arrays, or a torch `Dataset`."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from raynas.errors import InputError
from raynas.tracking.fingerprint import digest
from trials.data import split as splits
from trials.data.dataset_parts import Part
from trials.data.images.streamed import ImageFiles
from trials.data.split import Split, Streamed, Tensors, as_targets, row_keys


def as_split(given: Any, name: str) -> Split:
    if isinstance(given, Split):
        return given
    if type(given) is TensorDataset:
        given = given.tensors
    is_pair = isinstance(given, tuple | list) and len(given) == 2
    is_raw = isinstance(given, str | dict | tuple | Tensor | np.ndarray)
    if not is_pair and (
        is_raw or not (hasattr(given, "__getitem__") and hasattr(given, "__len__"))
    ):
        raise InputError(
            f"{name}: {type(given).__name__} is neither a torch Dataset with a length nor a pair "
            "(inputs, targets) of tensors or arrays",
            argument=name,
        )
    split = _of_pair(given, name) if is_pair else Streamed(given, torch.arange(len(given)))
    if not len(split):
        raise InputError(f"{name} is empty", argument=name)
    if isinstance(split, Streamed):
        split = _inspected(split)
    if not split.targets().isfinite().all():
        raise InputError(f"{name} holds NaN or infinite values", argument=name)
    return split


def _of_pair(given: Any, name: str) -> Split:
    inputs, targets = (_as_tensor(part, name) for part in given)
    if inputs.ndim < 2 or targets.ndim < 1 or len(inputs) != len(targets):
        raise InputError(
            f"{name}: inputs of shape {list(inputs.shape)} and targets of shape "
            f"{list(targets.shape)} do not give each example its features and a target",
            argument=name,
        )
    if not inputs.isfinite().all():
        raise InputError(f"{name} holds NaN or infinite values", argument=name)
    return Tensors(inputs.float() if inputs.is_floating_point() else inputs, as_targets(targets))


def reread(split: Split) -> Split:
    """The split with the digests that its `Dataset` or files have now."""
    if isinstance(split, Streamed):
        return _inspected(split)
    if isinstance(split, ImageFiles):
        return split.reread()
    return split


def _as_tensor(values: Any, name: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu()
    try:
        return torch.from_numpy(np.require(values, requirements=["C", "W"]))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must hold numbers, in rows of one shape ({error})") from None


def _inspected(split: Streamed) -> Streamed:
    """Fill in labels, row hashes and flags. A large split that lists targets is only probed."""
    parts, probed = split.parts(), split.probed()
    (inputs, targets), again = (next(split.read([probed], seed)) for seed in (0, len(split)))
    is_random = not all(
        torch.equal(one.nan_to_num(), other.nan_to_num())
        for one, other in zip((inputs, targets), again, strict=True)
    )
    is_of_files = all(part.is_folder for part in parts)
    is_large = inputs[0].numel() * 4 * len(split) > splits.MOST_RESIDENT_BYTES
    labels = _listed(parts) if is_of_files or is_large else None
    keys = _in_order(parts, [part.file_digests() for part in parts]) if is_of_files else None
    if labels is None or not torch.equal(labels[probed], targets):
        batches = split.read(torch.arange(len(split)).split(64), 0 if is_random else None)
        of_inputs, of_targets = zip(*((row_keys(x), y) for x, y in batches), strict=True)
        if len({tensor.shape[1:] for tensor in of_targets}) > 1:
            raise InputError("a Dataset must give targets that are all of one shape")
        labels, keys = torch.cat(of_targets), torch.cat(of_inputs) if keys is None else keys
    return replace(
        split,
        labels=labels,
        row_keys=keys,
        is_random=is_random,
        is_of_files=is_of_files,
        has_whole_inputs=not inputs.is_floating_point(),
        # Now, as training may change the object, for instance by counting what it reads.
        definition=digest([part.definition() for part in parts]),
    )


def _listed(parts: list[Part]) -> Tensor | None:
    listed = [part.listed_targets() for part in parts]
    try:
        found = [as_targets(torch.from_numpy(np.array(targets))) for targets in listed]
        return _in_order(parts, found)
    except (TypeError, ValueError, RuntimeError):  # There is no list, or not one of numbers.
        return None


def _in_order(parts: list[Part], values: list[Tensor]) -> Tensor:
    return torch.cat(values)[torch.cat([part.places for part in parts]).argsort()]
