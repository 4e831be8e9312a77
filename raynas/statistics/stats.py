"""`raynas.stats`: finds the network that a user names, and measures it."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raynas.errors import InputError, require_number
from raynas.input_limits import checked_shape
from raynas.results import Results
from raynas.statistics import arrays

if TYPE_CHECKING:
    from torch import nn

    from raynas.networks.macs import Counts
    from raynas.spaces.candidate import Arch
    from raynas.statistics.records import Statistics


def stats(
    model: nn.Module | Results | str | Path,
    shape: Sequence[int] | None = None,
    *,
    classes: int | None = None,
    inputs: Any = None,
    arch: Arch | None = None,
    at_most: Mapping[str, float] | None = None,
    counts: Counts | None = None,
) -> Statistics:
    """Parameters, MACs and activations of one network, layer by layer.

    `model` is a module, a network's name, `file.py:name`, an ONNX file or a run. `shape` is that of
    one input. `inputs` are real ones: a .npy or .npz file, an array, or a dict or tuple of arrays.
    `counts` gives the MACs of layers or operations, as functions of their input and output shapes.
    """
    shape = None if shape is None else checked_shape(shape)
    if shape is not None and inputs is not None:
        raise InputError("real inputs have a shape of their own, so leave the shape out")
    if classes is not None:
        require_number("classes", classes, 1, whole=True)
    real = None if inputs is None else arrays.read(inputs)
    model = _recognised(model)
    if not isinstance(model, Results) and (at_most or (arch is not None and not _is_space(model))):
        raise InputError("--arch is for a run or a space, and --at-most for a run; this is neither")
    if classes is not None and not isinstance(model, str):
        raise InputError("classes: this network is made already, so it has its own")
    if isinstance(model, Path):
        from raynas.statistics import of_onnx

        return of_onnx.measure(model, shape, real, counts or {})
    from raynas.statistics import of_module

    network, usual = _network(model, shape, real, classes, arch, at_most)
    if real:
        given = _with_batch(real, of_module.usual_shape(network) if usual is None else usual)
    elif shape is None and not _is_shape(usual):
        given = arrays.read(usual)
    else:
        given = of_module.blank_input(network, usual if shape is None else shape)
    return of_module.measure(network, given, real is not None, counts or {})


def _recognised(model: Any) -> Any:
    """An ONNX file as a path, a run as its results, and a name as text."""
    if not isinstance(model, str | Path):
        return model
    text = str(model)
    with contextlib.suppress(OSError):  # A genotype is too long for a file's name.
        path = Path(text).expanduser()
        if text.lower().endswith(".onnx") or (path.is_file() and path.suffix.lower() != ".py"):
            if path.suffix.lower() in (".pt", ".pt2", ".pth", ".safetensors", ".ckpt"):
                raise InputError(f"{text} is not an ONNX file. Name its network as file.py:name")
            return path
        if (path / "run.json").exists() or ("/" in text and not _in_file(text)):
            return Results.load(path)
    return text


def _is_space(model: Any) -> bool:
    from raynas.statistics.named_networks import SPACES

    return isinstance(model, str) and model.lower() in SPACES


def _in_file(text: str) -> re.Match[str] | None:
    return re.fullmatch(r"(.+\.py)(?::+(\w*))?", text.strip(), re.IGNORECASE)


def _network(
    model: Any, shape: Any, real: Any, classes: int | None, arch: Any, at_most: Any
) -> tuple[nn.Module, Any]:
    """The network, and the shape of its usual input or an example of that, if either is known."""
    import torch

    from raynas.statistics import find_model

    if isinstance(model, torch.nn.Module):
        return model, None
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # Fresh weights have the same statistics every time.
        if isinstance(model, Results):
            return find_model.of_run(model, arch, at_most)
        if not isinstance(model, str):
            raise InputError(f"model: a {type(model).__name__} is neither an nn.Module nor a name")
        first = next(iter(real.values())) if real else None
        if match := _in_file(model):
            shape = shape if first is None else first.shape[1:]
            return find_model.of_file(match[1], match[2] or "", shape, classes), None
        from raynas.statistics import named_networks

        usual = named_networks.shape_of(model, arch)
        if first is not None:
            shape = first.shape[-len(usual) :]
            if shape[0] > 4 >= shape[-1]:
                raise InputError(
                    f"an input of shape {list(first.shape)} has its channels last. Give NCHW, "
                    "as from array.transpose(0, 3, 1, 2)"
                )
        return named_networks.network(model, arch, shape, classes), usual


def _is_shape(usual: Any) -> bool:
    return usual is None or (isinstance(usual, tuple) and all(type(x) is int for x in usual))


def _with_batch(real: arrays.Arrays, usual: Any) -> arrays.Arrays:
    """One example may come without a batch."""
    if usual is None or len(real) > 1 or isinstance(usual, dict):
        return real
    rank = usual.ndim - 1 if hasattr(usual, "ndim") else len(usual)
    return {name: x[None] if x.ndim == rank else x for name, x in real.items()}
