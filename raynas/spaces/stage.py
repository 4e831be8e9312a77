"""A stage: one named step of a network, described without being built."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import TYPE_CHECKING, Any

from raynas.errors import InputError

if TYPE_CHECKING:
    from torch import nn


class Stage:
    """A name, a callable that returns an `nn.Module`, and its arguments.

    Tensors of the same stage name and parameter path are shared between networks.
    """

    __slots__ = ("args", "kwargs", "make", "name")

    def __init__(self, name: str, make: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self.name, self.make, self.args, self.kwargs = name, make, args, kwargs

    def build(self) -> nn.Module:
        from torch import nn

        from raynas.spaces.chain import spread_inputs

        if isinstance(self.make, nn.Module) or not callable(self.make):
            raise InputError(
                f"stage {self.name!r}: give a class or function and then its arguments, as in "
                f"Stage('fc', nn.Linear, 16, 10), not a ready {type(self.make).__name__}"
            )
        module = self.make(*self.args, **self.kwargs)
        if not isinstance(module, nn.Module):
            raise InputError(
                f"stage {self.name!r} made {type(module).__name__}, not an nn.Module. "
                "Have its function return the layer"
            )
        spread_inputs(module)
        return module

    @property
    def recipe(self) -> Hashable:
        """Equal for stages that build the same module, whatever their names."""
        recipe = (self.make, self.args, tuple(self.kwargs.items()))
        if not _is_fresh(self.make):
            try:
                hash(recipe)
                return recipe
            except TypeError:
                pass
        return hashable(recipe)

    def __repr__(self) -> str:
        parts = [repr(self.name), getattr(self.make, "__name__", repr(self.make))]
        parts += [*map(repr, self.args), *(f"{k}={v!r}" for k, v in self.kwargs.items())]
        return f"Stage({', '.join(parts)})"


def _is_fresh(value: Any) -> bool:
    """Whether each run of the generator may make a new but equivalent object, as of a lambda."""
    local = isinstance(value, FunctionType) and "<locals>" in value.__qualname__
    return local or isinstance(value, functools.partial)


class _ByIdentity:
    """Holds on to an unhashable argument, so that its id is not given to another."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value


def hashable(value: Any, depth: int = 8) -> Hashable:
    """Equal for equal containers, and for local functions of the same code and variables."""
    parts: Any
    if depth and isinstance(value, list | tuple):
        parts = value
    elif depth and isinstance(value, dict):
        parts = value.items()
    elif depth and isinstance(value, functools.partial):
        parts = value.func, value.args, value.keywords
    elif depth and _is_fresh(value):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        parts = value.__code__, cells, value.__defaults__, value.__kwdefaults__
    else:
        try:
            hash(value)
        except TypeError:
            return _ByIdentity(value)
        return value
    return tuple(hashable(part, depth - 1) for part in parts)
