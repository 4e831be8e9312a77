"""A batch of inputs: its description, and how a network is called on it."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from raynas.errors import InputError, listing
from raynas.system.scoped import seeded

Inputs = Tensor | tuple[Tensor, ...] | dict[str, Tensor]


def call(network: Callable[..., Any], inputs: Inputs) -> Any:
    """A tuple is passed by position, and a dict by name."""
    if isinstance(inputs, dict):
        return network(**inputs)
    return network(*inputs) if isinstance(inputs, tuple) else network(inputs)


def parameter_names(network: Any) -> list[str]:
    """The names of a network's inputs, in the order that it takes them."""
    if names := getattr(network, "input_names", None):
        return list(names)
    try:
        parameters = inspect.signature(getattr(network, "forward", network)).parameters.values()
    except ValueError:  # Compiled code.
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def check_call(network: nn.Module, inputs: Inputs) -> None:
    """Refuse inputs that the network's `forward` has no parameters for."""
    try:
        signature = inspect.signature(network.forward)
    except ValueError:  # Compiled code.
        return
    try:
        call(signature.bind, inputs)
    except TypeError as error:
        raise InputError(
            f"{type(network).__name__} takes {listing(signature.parameters)}, and the data gives "
            f"{InputSpec.of(inputs)} ({error}). A dict of inputs is passed by name, and a tuple by "
            "position",
            argument="data",
        ) from None


def each(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """The same structure, with the function applied to each of its tensors."""
    if isinstance(value, Tensor):
        return function(value)
    return pytree.tree_map_only(Tensor, function, value)


def cloned(value: Any) -> Any:
    """A copy, for a network that may change its input in place."""
    return each(Tensor.clone, value)


def rows_of(inputs: Inputs, rows: slice) -> Any:
    return each(lambda x: x[rows].clone(), inputs)


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


@dataclass(frozen=True)
class TensorSpec:
    """One input of a network, for one example."""

    shape: tuple[int, ...]  # Where its length varies, at the length that costs are for.
    dtype: str = "float32"
    name: str | None = None  # The keyword that it is passed by.
    values: tuple[float, float] = (0, 0)  # The least and the greatest, padding aside.
    length: str | None = None  # If its first axis varies, that axis's name in exported files.
    lengths: tuple[int, int] = (0, 0)  # The shortest and the longest in the data.

    @classmethod
    def of(cls, examples: Tensor, name: str | None = None) -> TensorSpec:
        finite = examples.nan_to_num(0, 0, 0) if examples.is_floating_point() else examples
        values = float(finite.min()), float(finite.max())
        dtype = str(examples.dtype).removeprefix("torch.")
        return cls(tuple(examples.shape[1:]), dtype, name, values)

    def made_up(self, count: int) -> Tensor:
        """numpy promises that `RandomState` never changes, and stored outputs depend on that."""
        dtype, size = getattr(torch, self.dtype), (count, *self.shape)
        random = np.random.RandomState(0)
        if not dtype.is_floating_point:
            return torch.from_numpy(random.uniform(*self.values, size).round()).to(dtype)
        if self.values == (0, 0):  # As where the range is not known.
            return torch.from_numpy(random.standard_normal(size)).to(dtype)
        return torch.from_numpy(random.uniform(*self.values, size)).to(dtype)


@dataclass(frozen=True)
class InputSpec:
    """What a network takes: one tensor, several by position, or any number by name."""

    tensors: tuple[TensorSpec, ...]
    ignores_padding: bool = False  # Whether masked positions leave the outputs alone.

    @classmethod
    def of(cls, examples: Inputs) -> InputSpec:
        if isinstance(examples, dict):
            return cls(tuple(TensorSpec.of(x, name) for name, x in examples.items()))
        return cls(tuple(map(TensorSpec.of, tensors_in(examples))))

    @classmethod
    def single(cls, shape: Sequence[int], dtype: str = "float32") -> InputSpec:
        return cls((TensorSpec(tuple(shape), dtype),))

    @classmethod
    def from_json(cls, text: str) -> InputSpec:
        def field(value: Any) -> Any:
            return tuple(value) if isinstance(value, list) else value

        specs = [{key: field(value) for key, value in spec.items()} for spec in json.loads(text)]
        return cls(tuple(TensorSpec(**spec) for spec in specs))

    def to_json(self) -> str:
        return json.dumps([asdict(spec) for spec in self.tensors])

    def __iter__(self) -> Iterator[TensorSpec]:
        return iter(self.tensors)

    def __str__(self) -> str:
        def written(spec: TensorSpec) -> str:
            axes = ["N", spec.length, *spec.shape[1:]] if spec.length else ["N", *spec.shape]
            kind = "floats" if spec.dtype == "float32" else spec.dtype
            text = f"{kind} of shape ({', '.join(map(str, axes))})"
            return f"{spec.name} as {text}" if spec.name else text

        return ", and ".join(map(written, self))

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the first input, which a space is given."""
        return self.tensors[0].shape

    @property
    def is_single(self) -> bool:
        """Whether it is one tensor, passed by position."""
        return len(self.tensors) == 1 and self.tensors[0].name is None

    @property
    def length(self) -> int | None:
        """The length that costs are for, if lengths vary."""
        return next((spec.shape[0] for spec in self if spec.length), None)

    @property
    def other_lengths(self) -> list[int]:
        """The shortest and the longest in the data, to check a network at. They may be none."""
        return sorted({length for spec in self if spec.length for length in spec.lengths})

    def length_of(self, inputs: Inputs) -> int | None:
        """That of a batch, if lengths vary."""
        pairs = zip(self, tensors_in(inputs), strict=True)
        return next((x.shape[1] for spec, x in pairs if spec.length), None)

    def packed(self, tensors: Sequence[Tensor]) -> Inputs:
        """One tensor for each input, in the structure that `call` takes."""
        if self.tensors[0].name is not None:
            return {str(spec.name): x for spec, x in zip(self, tensors, strict=True)}
        return tensors[0] if len(tensors) == 1 else tuple(tensors)

    def made_up(self, count: int) -> Inputs:
        """Inputs with the range of real ones, which are the same at every call."""
        return self.packed([spec.made_up(count) for spec in self])

    def at_length(self, length: int) -> InputSpec:
        specs = (replace(x, shape=(length, *x.shape[1:])) if x.length else x for x in self)
        return replace(self, tensors=tuple(specs))

    def stretched(self, inputs: Inputs, length: int) -> Inputs:
        """The inputs at another length. Positions are repeated or dropped, and both ends stay."""
        tensors = []
        for spec, x in zip(self, tensors_in(inputs), strict=True):
            if spec.length:
                x = x[:, torch.linspace(0, x.shape[1] - 1, length).round().long()]
            tensors.append(x)
        return self.packed(tensors)


def takes_indices(forward: Callable[[Tensor], Any], example: Tensor) -> bool:
    """Whether a network in `eval` mode needs int64, as `nn.Embedding` does, and not floats."""
    errors = []
    for dtype in (torch.float32, torch.long):
        try:
            with seeded(0), torch.no_grad():
                forward(example.to(dtype, memory_format=torch.contiguous_format, copy=True))
        except Exception as error:
            errors.append(str(error))
        else:
            return dtype == torch.long
    # Both failed. Choose the type with which the caller's own call will show the real error.
    return "indices" in errors[0]
