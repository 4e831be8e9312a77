"""A module's layers and their settings as nested tuples, equal in every process."""

import enum
import functools
import inspect
import logging
from collections.abc import Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from raynas.system.shadowing import PACKAGES
from raynas.tracking.fingerprint import digest
from raynas.tracking.user_code import is_users_function, is_users_module

_TORCHS_OWN = frozenset(vars(nn.Module()))
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def layer_settings(module: nn.Module) -> tuple[Any, ...]:
    """Each layer's path, class, attributes and hooks, without its parameters and buffers."""
    layers = []
    for path, layer in module.named_modules():
        # Pruning and weight norm compute `weight` from these, and it may be out of date.
        computed = {name.rpartition("_")[0] for name in layer._parameters}
        settings = {
            name: value
            for name, value in _attributes(layer).items()
            if name not in _TORCHS_OWN and not (name in computed and isinstance(value, Tensor))
        }
        hooks = [list(getattr(layer, name).values()) for name in _HOOKS]
        layers.append((path, _class(type(layer)), described(settings), described(hooks)))
    return tuple(layers)


def described(value: Any, above: tuple[int, ...] = ()) -> Any:
    """The value as numbers, text and tuples. The user's and our classes and functions stay."""
    if value is None or type(value) in (bool, int, float, complex, str, bytes):
        return value
    if isinstance(value, type):
        return _class(value)
    if isinstance(value, enum.Enum | range | torch.dtype | torch.device | torch.memory_format):
        return repr(value)
    if hasattr(type(value), "__array__"):
        has_values = not (getattr(value, "is_meta", False) or nn.parameter.is_lazy(value))
        return digest(value) if has_values else "tensor"
    if isinstance(value, ModuleType):
        return value.__name__
    # A module here is one that a hook refers back to, and a logger leads to all the others.
    if isinstance(value, nn.Module | logging.Logger) or id(value) in above:
        return _class(type(value))
    if is_users_function(value) or (isinstance(value, FunctionType) and _is_raynas(value)):
        return value
    return tuple(described(part, (*above, id(value))) for part in _parts(value))


def _parts(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Mapping):
        return [part for key in sorted(value, key=str) for part in (key, value[key])]
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, slice):
        return ["slice", value.start, value.stop, value.step]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if inspect.isroutine(value):
        enclosed = inspect.getclosurevars(value).nonlocals if inspect.isfunction(value) else {}
        return [value.__name__, enclosed]
    return [type(value), _attributes(value)]


def _attributes(value: Any) -> dict[str, Any]:
    """Of a library's object only the public ones: the others are caches, paths and versions."""
    is_users = is_users_module(type(value).__module__)
    attributes = getattr(value, "__dict__", {})
    return {name: x for name, x in attributes.items() if is_users or not name.startswith("_")}


def _class(kind: type) -> tuple[Any, ...]:
    """The nearest base that is the user's or ours (`parametrize` subclasses it), else a name."""
    own = [base for base in kind.__mro__ if is_users_module(base.__module__) or _is_raynas(base)]
    return tuple(own[:1]) or (kind.__module__.partition(".")[0], kind.__name__)


def _is_raynas(code: Any) -> bool:
    return str(code.__module__).partition(".")[0] in PACKAGES
