"""The forms in which a `Dataset` may give one example, and stacking them into a batch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raynas.errors import InputError, listing

LABEL_KEYS = ("labels", "label")
ROW_NUMBERS = ("idx", "__index_level_0__")  # As in GLUE, and in a data set made from pandas.

Fields = dict[str | int, Any]  # An example's inputs, by name or by position.


def fields_and_target(row: Any) -> tuple[Fields, Any]:
    """From `(inputs, target)`, `(input, input, ..., target)`, or a dict with `labels`."""
    if isinstance(row, Mapping):
        key = next((key for key in LABEL_KEYS if key in row), None)
        if key is None:
            raise InputError(
                f"an example that is a dict needs the key labels, and this has {listing(row)}"
            )
        others = (key, *ROW_NUMBERS)
        fields = {k: x for k, x in row.items() if not (k in others or _is_text(x))}
        return _ids_first(fields), row[key]
    if not isinstance(row, tuple | list) or len(row) < 2:
        raise InputError(
            f"a Dataset must give (input, target) pairs or dicts with the key labels, not a "
            f"{type(row).__name__}"
        )
    inputs = row[0] if len(row) == 2 else tuple(row[:-1])
    if isinstance(inputs, Mapping):
        return _ids_first(inputs), row[-1]
    is_several = isinstance(inputs, tuple) and (len(row) > 2 or any(map(has_axes, inputs)))
    return dict(enumerate(inputs if is_several else [inputs])), row[-1]


def _ids_first(inputs: Mapping[Any, Any]) -> Fields:
    """The first input gives a space its shape and vocabulary, and is never taken for a mask."""
    return {key: inputs[key] for key in sorted(inputs, key=lambda key: key != "input_ids")}


def _is_text(value: Any) -> bool:
    """As the sentences that a tokenized data set still holds."""
    if isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, str)


def has_axes(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def called(key: str | int, count: int) -> str:
    """An input, for a message."""
    if isinstance(key, str):
        return f"the input {key}"
    return "the input" if count == 1 else f"input {key + 1} of {count}"


def as_tensor(value: Any, what: str) -> Tensor:
    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        advice = "Images need a transform such as ToTensor()"
        if _is_text(value):
            advice = "For sentences, use texts(...), or tokenize them"
        elif not hasattr(value, "getbands"):
            advice = "Give a tensor, an array or a list of numbers"
        raise InputError(
            "a Dataset must give (input, target) pairs of tensors or numbers, and "
            f"{what} is a {type(value).__name__}. {advice} ({error})"
        ) from None


def stacked_array(values: Any) -> Tensor:
    """Of a tensor, array or list, or of a pandas column that holds a list in each cell."""
    if isinstance(values, Tensor):
        return values.detach().cpu()
    array = np.asarray(values)
    if array.dtype == object:
        array = np.array(array.tolist())
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))


def collate(rows: list[Any]) -> tuple[Any, Tensor]:
    fields, targets = zip(*map(fields_and_target, rows), strict=True)
    keys = list(fields[0])
    inputs = {k: _stacked([row[k] for row in fields], called(k, len(keys))) for k in keys}
    stacked = _stacked(list(targets), "the target")
    if isinstance(keys[0], str):
        return inputs, stacked
    return tuple(inputs.values()) if len(keys) > 1 else inputs[0], stacked


def _stacked(values: list[Any], what: str) -> Tensor:
    tensors = [as_tensor(value, what) for value in values]
    if len(shapes := dict.fromkeys(str(list(x.shape)) for x in tensors)) > 1:
        raise mixed_shapes(what, list(shapes))
    return torch.stack(tensors)


def mixed_shapes(what: str, shapes: list[str]) -> InputError:
    return InputError(
        f"{what} has the shapes {listing(shapes, 3)}, and must be all of one shape. Images need a "
        "transform such as Resize(). Sequences may differ in their first axis; if few do, give "
        "them as lists: Data((rows, targets))"
    )
