"""Holding out a share of a split, so that copies of an example stay on one side."""

import numpy as np
import torch
from torch import Tensor

from raynas.errors import InputError
from raynas.system.scoped import seeded
from trials.data.split import CPU, Split, features, shuffled

SAMPLED_ROWS, SAMPLED_VALUES = 1024, 1 << 22


def hold_out(split: Split, share: float, classes: Tensor | None) -> tuple[Split, Split]:
    """The rest, and that share: of each class, if given. Every search gets the same ones."""
    count = round(share * len(split))
    if not (0 < share < 1 and 0 < count < len(split)):
        raise InputError(
            f"valid: {share:g} is not a fraction that leaves some of {len(split):,} examples "
            "on each side",
            argument="valid",
        )
    held, keys = _spread(len(split), count, classes), split.input_keys()
    if keys is not None and torch.isin(keys[held], keys[~held]).any():
        _, firsts, sizes = np.unique(keys.numpy(), return_index=True, return_counts=True)
        # An input with more copies than the hold-out has room for stays in training.
        rows = torch.from_numpy(np.sort(firsts[sizes <= max(count, len(split) // len(sizes))]))
        if len(sizes) > 1 and not _has_few_inputs(keys) and not _repeats_by_chance(split, keys):
            count = min(max(round(share * len(rows)), 1), len(sizes) - 1)
            chosen = _spread(len(rows), count, None if classes is None else classes[rows])
            held = torch.isin(keys, keys[rows[chosen]])
    return split.rows((~held).nonzero()[:, 0]), split.rows(held.nonzero()[:, 0])


def copies_in(split: Split, train: Split) -> int:
    """How many of its examples are copies of training examples."""
    keys, trained = split.input_keys(), train.input_keys()
    if keys is None or trained is None or not (count := int(torch.isin(keys, trained).sum())):
        return 0
    if not train.is_of_files and (_has_few_inputs(trained) or _repeats_by_chance(train, trained)):
        return 0
    return count


def _spread(size: int, count: int, classes: Tensor | None) -> Tensor:
    order = shuffled(size, 0)
    if classes is not None:
        order = order[classes[order].argsort(stable=True)]
    held = torch.zeros(size, dtype=torch.bool)
    held[order[((torch.arange(count).double() + 0.5) * size / count).long()]] = True
    return held


def _has_few_inputs(keys: Tensor) -> bool:
    distinct = len(keys.unique())
    return distinct**2 <= 4 * len(keys) and 4 * distinct <= len(keys)


def _repeats_by_chance(split: Split, keys: Tensor) -> bool:
    """Whether its features take so few values that separate examples are often equal.

    New examples would then equal training examples too, and a hold-out should be like them.
    """
    if split.is_of_files:
        return False
    count = min(SAMPLED_ROWS, max(SAMPLED_VALUES // features(split.example()).shape[1], 16))
    with seeded(0):
        sample = next(split.batches([shuffled(len(split), 0)[:count]], CPU))[0]
    # As if one pair were equal, where none is.
    observed, expected = max(_equal_pairs(keys), 2 / len(keys) ** 2), 1.0
    for feature in features(sample).T:
        share = _equal_pairs(feature)
        expected *= share
        if share < 4 / len(split) or expected < observed / 4:
            return False
    return True


def _equal_pairs(values: Tensor) -> float:
    """The share of all pairs."""
    counts = values.unique(return_counts=True)[1]
    return int((counts * (counts - 1)).sum()) / max(len(values) * (len(values) - 1), 1)
