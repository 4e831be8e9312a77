"""Making `Columns` of several inputs or of ragged rows, and finding their mask."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raynas.errors import InputError
from trials.data.columns import IGNORED, Column, Columns
from trials.data.rows import Fields, called, has_axes, mixed_shapes, stacked_array
from trials.data.split import as_inputs, as_targets


def is_ragged(rows: Any) -> bool:
    if not isinstance(rows, list | tuple) and getattr(rows, "dtype", None) != np.dtype(object):
        return False
    return len({len(row) if has_axes(row) else None for row in rows}) > 1


def _is_flat(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return not any(map(has_axes, value[:1]))
    return getattr(value, "ndim", 0) < 2


def has_sequences(examples: Sequence[Fields]) -> bool:
    """Whether some input is ragged, or there are several and all are plain lists of numbers."""
    columns = [[example.get(key) for example in examples] for key in examples[0]]
    is_flat = all(map(_is_flat, examples[0].values()))
    return any(map(is_ragged, columns)) or (is_flat and list(examples[0]) != [0])


def columns_of(fields: Fields, targets: Any, split: str, always_ragged: bool = False) -> Columns:
    """With `always_ragged`, inputs count as sequences even if all happen to have one length."""
    if not fields:
        raise InputError(f"{split} has no input that holds numbers. For sentences, use texts(...)")
    columns = []
    for key, rows in fields.items():
        what = f"{split}: {called(key, len(fields))}"
        columns.append(_column(key if isinstance(key, str) else None, rows, what, always_ragged))
        if len(rows) != len(targets):
            raise InputError(
                f"{what} has {len(rows):,} examples, and there are {len(targets):,} targets"
            )
    labels = _column(None, targets, f"{split}: the target")
    dense = labels.values
    if labels.is_ragged:
        if columns[0].lengths is None or not columns[0].lengths.equal(labels.lengths):  # type: ignore[arg-type]
            raise InputError(
                f"{split}: targets whose lengths vary must have one label for each token"
            )
        dense = replace(labels, fill=IGNORED).batch(torch.arange(len(targets)), trims=True)
    mask = next((place for place, x in enumerate(columns) if _is_mask(x, place)), None)
    if mask is not None and not columns[mask].is_ragged:
        columns = _with_lengths(columns, columns[mask].values)
    return Columns(columns, as_targets(dense), mask)


def _column(name: str | None, rows: Any, what: str, always_ragged: bool = False) -> Column:
    lengths = None
    try:
        if always_ragged or is_ragged(rows):
            lengths = torch.tensor([len(row) for row in rows])
            values = _joined(rows, what)
        else:
            values = stacked_array(rows)
    except InputError:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{what} must hold numbers for each example ({error})") from None
    if not values.isfinite().all():
        raise InputError(f"{what} holds NaN or infinite values")
    if lengths is not None and not lengths.all():
        raise InputError(f"{what} is empty in example {int(lengths.argmin())}")
    return Column(name, as_inputs(values), lengths, is_ragged=lengths is not None)


def _joined(rows: Any, what: str) -> Tensor:
    if all(isinstance(row, list) for row in rows):  # Far quicker than a tensor for each.
        return stacked_array(list(itertools.chain.from_iterable(rows)))
    tensors = list(map(stacked_array, rows))
    if len({x.shape[1:] for x in tensors}) > 1:
        raise mixed_shapes(what, list(dict.fromkeys(str(list(x.shape)) for x in tensors)))
    return torch.cat(tensors)


def _is_mask(column: Column, place: int) -> bool:
    """Ones and then zeros. A network is tried before anything relies on this."""
    values = column.values
    if not place or values.ndim != (1 if column.is_ragged else 2):
        return False
    if column.is_ragged:
        return bool((values == 1).all())
    if not ((values == 0) | (values == 1)).all() or not values.any(1).all():
        return False
    return column.name == "attention_mask" or bool((values.long().diff(dim=1) <= 0).all())


def _with_lengths(columns: list[Column], mask: Tensor) -> list[Column]:
    """Those that are as long as the mask end where it does."""
    lengths = ((mask != 0) * torch.arange(1, mask.shape[1] + 1)).amax(1)
    return [
        replace(x, lengths=lengths)
        if x.values.shape[1:2] == mask.shape[1:] and not x.is_ragged
        else x
        for x in columns
    ]
