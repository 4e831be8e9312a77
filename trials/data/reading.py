"""Making a `Split` of what a user gives: a pair of tensors or arrays, or a torch `Dataset`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from raynas.errors import InputError
from raynas.networks.batch import tensors_in
from raynas.system.progress import say
from raynas.system.scoped import seeded
from raynas.tracking.fingerprint import digest
from raynas.tracking.reads import unwatched
from trials.data import split as splits
from trials.data.dataset_parts import Part
from trials.data.images.streamed import ImageFiles
from trials.data.rows import LABEL_KEYS, Fields, fields_and_target, stacked_array
from trials.data.sequences import columns_of, has_sequences, is_ragged
from trials.data.split import Split, Streamed, Tensors, as_inputs, as_targets, features, row_keys


def as_split(given: Any, name: str) -> Split:
    if isinstance(given, Split):
        return given
    if type(given) is TensorDataset:
        given = given.tensors
    is_pair = isinstance(given, list) and len(given) == 2 and not isinstance(given[0], Mapping)
    if is_pair or (isinstance(given, tuple) and len(given) > 1) or _has_labels(given):
        split = _of_arrays(given, name)
    elif isinstance(given, str | Mapping | tuple | Tensor | np.ndarray) or not (
        hasattr(given, "__getitem__") and hasattr(given, "__len__")
    ):
        raise InputError(
            f"{name}: {type(given).__name__} is neither a torch Dataset with a length nor a pair "
            "(inputs, targets) of tensors or arrays",
            argument=name,
        )
    else:
        split = _of_dataset(given, name)
    if not len(split):
        raise InputError(f"{name} is empty", argument=name)
    if isinstance(split, Streamed):
        split = _inspected(split)
    if not split.targets().isfinite().all():
        raise InputError(f"{name} holds NaN or infinite values", argument=name)
    return split


def _has_labels(given: Any) -> bool:
    return isinstance(given, Mapping) and not given.keys().isdisjoint(LABEL_KEYS)


def _of_arrays(given: Any, name: str) -> Split:
    """Inputs and targets that each hold all examples."""
    if not isinstance(given, Mapping) and isinstance(given[0], tuple):
        count = len(given[-1]) if hasattr(given[-1], "__len__") else None
        if len(given[0]) == count:  # They are rows, as from `zip(*examples)`.
            given = list(given[0]), given[-1]
    fields, targets = fields_and_target(given)
    if list(fields) == [0] and not is_ragged(fields[0]):
        return _of_pair((fields[0], targets), name)
    return columns_of(fields, targets, name)


def _of_dataset(dataset: Any, name: str) -> Split:
    """Sequences are read into memory. Other examples are read when they are needed."""
    split = Streamed(dataset, torch.arange(len(dataset)))

    def probe(seed: int) -> list[Fields]:
        with seeded(seed), unwatched():
            return [fields_and_target(dataset[row])[0] for row in split.probed().tolist()]

    probed = probe(0)
    if not probed or not has_sequences(probed):
        return split
    if digest(probed) != digest(probe(1)):
        say(
            f"warning: {name} gives other values each time a row is read, but sequences are read "
            "once. Every epoch and every score will see that one draw"
        )
    with seeded(0):
        rows, targets = zip(
            *(fields_and_target(dataset[i]) for i in range(len(split))), strict=True
        )
    return columns_of({key: [row[key] for row in rows] for key in rows[0]}, list(targets), name)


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
    return Tensors(as_inputs(inputs), as_targets(targets))


def reread(split: Split) -> Split:
    """The split with the digests that its `Dataset` or files have now."""
    if isinstance(split, Streamed):
        return _inspected(split)
    if isinstance(split, ImageFiles):
        return split.reread()
    return split


def _as_tensor(values: Any, name: str) -> Tensor:
    try:
        return stacked_array(values)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must hold numbers, in rows of one shape ({error})") from None


def _inspected(split: Streamed) -> Streamed:
    """Fill in labels, row hashes and flags. A large split that lists targets is only probed."""
    parts, probed = split.parts(), split.probed()
    (inputs, targets), again = (next(split.read([probed], seed)) for seed in (0, len(split)))
    is_random = not all(
        torch.equal(one.nan_to_num(), other.nan_to_num())
        for one, other in zip(tensors_in((inputs, targets)), tensors_in(again), strict=True)
    )
    is_of_files = all(part.is_folder for part in parts)
    is_large = features(inputs).shape[1] * 4 * len(split) > splits.MOST_RESIDENT_BYTES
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
        has_whole_inputs=isinstance(inputs, Tensor) and not inputs.is_floating_point(),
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
