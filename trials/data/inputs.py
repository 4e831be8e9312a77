"""Checking that the splits of a `Data` have the same inputs, and padding their token labels."""

from collections.abc import Mapping

from torch import Tensor, nn

from raynas.errors import InputError
from raynas.networks.batch import InputSpec
from trials.data.columns import Columns
from trials.data.split import Split


def has_lengths(splits: Mapping[str, Split]) -> bool:
    columns = [x for split in splits.values() if isinstance(split, Columns) for x in split.columns]
    return any(column.lengths is not None for column in columns)


def input_shape(splits: Mapping[str, Split]) -> tuple[int, ...]:
    """That of the first input, at its longest."""
    shapes = {name: split.largest_shape for name, split in splits.items()}
    inputs = {name: InputSpec.of(split.example()) for name, split in splits.items()}
    fixed = slice(1 if has_lengths(splits) else 0, None)
    for name, shape in shapes.items():
        if shape[fixed] != shapes["train"][fixed]:
            raise InputError(f"{name} has inputs of shape {shape}, and train of {shapes['train']}")
        if _names(inputs[name]) != _names(inputs["train"]):
            raise InputError(f"{name} has {inputs[name]}; but train has {inputs['train']}")
    return max(shapes.values())


def pad_token_labels(splits: dict[str, Split], shape: tuple[int, ...]) -> bool:
    """If each token has a label, pad all splits' labels alike. Say whether that is so."""
    if not (isinstance(train := splits["train"], Columns) and train.has_token_labels):
        return False
    for name, split in splits.items():
        if isinstance(split, Columns) and split.labels.ndim == 2:
            splits[name] = split.with_labels_padded(shape[0])
    return True


def token_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(outputs.transpose(1, 2), targets)


def check_shrunk_inputs(traced: InputSpec, given: InputSpec) -> None:
    if _names(traced) != _names(given) or bool(traced.length) != bool(given.length):
        raise InputError(
            f"shrink traced the model on {traced}; but the data has {given}. Give shrink the same "
            "data, as in shrink(model, data=data)",
            argument="space",
        )


def _names(spec: InputSpec) -> list[str]:
    """An input that is passed by position has an empty one."""
    return sorted(tensor.name or "" for tensor in spec)
