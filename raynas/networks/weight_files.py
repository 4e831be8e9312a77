"""Files of tensors. Reading one never runs code."""

import pickle
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from raynas.errors import InputError
from raynas.system.files import replacing

HOLDERS = ("model", "net", "state_dict", "model_state_dict")
WRAPPERS = ("module.", "_orig_mod.")  # From DataParallel and torch.compile.


def read_weights(path: Path) -> dict[str, Tensor]:
    """A `.safetensors` file, or a dict of tensors that `torch.save` wrote."""
    import safetensors.torch

    if not path.is_file():
        raise InputError(f"weights: there is no file {path}", argument="weights")
    try:
        if path.suffix.lower() == ".safetensors":
            # Not mapped: the file may be replaced while the tensors are in use.
            return safetensors.torch.load(path.read_bytes())
        loaded = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is not a file of plain tensors. Save a state_dict(), not the model",
            argument="weights",
        ) from None
    except (safetensors.SafetensorError, RuntimeError, EOFError, LookupError, ValueError) as error:
        raise InputError(
            f"{path} is not a whole weights file: {error}", argument="weights"
        ) from None
    return as_weights(loaded, str(path))


def as_weights(given: object, source: str) -> dict[str, Tensor]:
    """The tensors, out of a training's checkpoint and without the prefixes of wrappers."""
    for key in HOLDERS:
        if isinstance(given, Mapping) and isinstance(given.get(key), Mapping):
            given = given[key]
    if not isinstance(given, Mapping) or not all(isinstance(x, Tensor) for x in given.values()):
        raise InputError(f"{source} is not a dict of tensors", argument="weights")
    weights = {str(name): tensor.detach().cpu() for name, tensor in given.items()}
    for prefix in WRAPPERS * 2:  # Either may wrap the other.
        if all(name.startswith(prefix) for name in weights):
            weights = {name.removeprefix(prefix): tensor for name, tensor in weights.items()}
    return weights


def read_notes(path: Path) -> dict[str, str]:
    """The text beside the tensors; none if the file is missing or damaged."""
    import safetensors

    try:
        with safetensors.safe_open(path, "pt") as file:
            return file.metadata() or {}
    except (OSError, safetensors.SafetensorError):
        return {}


def write_weights(path: Path, tensors: Mapping[str, Tensor], notes: dict[str, str]) -> None:
    with replacing(path) as draft:
        draft.write_bytes(to_bytes(tensors, notes))


def to_bytes(tensors: Mapping[str, Tensor], notes: dict[str, str] | None = None) -> bytes:
    import safetensors.torch

    # Copies, as the format has no place for tied tensors.
    plain = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
    return safetensors.torch.save(plain, notes)


def from_bytes(state: bytes) -> dict[str, Tensor]:
    import safetensors.torch

    try:
        return safetensors.torch.load(state)
    except safetensors.SafetensorError as error:
        raise InputError(f"a checkpoint of the run is damaged: {error}") from None
