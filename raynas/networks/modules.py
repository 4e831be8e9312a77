"""Copying a user's module, and keeping what it has frozen.

A module may override `train`, `eval` or `to` and return nothing, so never use what they return.
"""

import contextlib
import copy
import functools
from collections.abc import Iterable, Iterator
from types import CellType, FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import TorchFunctionMode

M = TypeVar("M", bound=nn.Module)


def copy_module(module: M, memo: dict[int, Any] | None = None) -> M:
    """Like `copy.deepcopy`, but it also copies computed tensors and closures.

    Pruning and weight norm keep a computed tensor as an attribute. A lambda or hook that refers to
    the module's own layers must refer to the copy's, or those would never be trained.
    """
    memo = {} if memo is None else memo
    own = {id(part) for part in (*module.modules(), *module.parameters(), *module.buffers())}
    unfilled: list[tuple[CellType, Any]] = []

    def cell_for(cell: CellType) -> CellType:
        with contextlib.suppress(ValueError):  # The variable has no value.
            if id(cell.cell_contents) in own:
                unfilled.append((new := CellType(), cell.cell_contents))
                return new
        return cell

    for function in _functions(module):
        before, cells = len(unfilled), tuple(map(cell_for, function.__closure__ or ()))
        if len(unfilled) > before and id(function) not in memo:
            memo[id(function)] = with_closure(function, cells)
    with _CopyingComputedTensors():
        copied = copy.deepcopy(module, memo)
        for cell, part in unfilled:
            cell.cell_contents = copy.deepcopy(part, memo)
    return copied


def with_closure(old: FunctionType, cells: Iterable[CellType]) -> FunctionType:
    """A copy of a function that reads its outer variables from `cells`."""
    new = FunctionType(old.__code__, old.__globals__, None, old.__defaults__, tuple(cells))
    new.__kwdefaults__ = old.__kwdefaults__
    return new


def _functions(module: nn.Module) -> Iterator[FunctionType]:
    """The functions that its layers hold, as attributes or in lists and dicts (hooks)."""
    for layer in module.modules():
        for value in vars(layer).values():
            items = value.values() if isinstance(value, dict) else value
            for item in items if isinstance(value, dict | list | tuple) else [value]:
                if isinstance(item, FunctionType):
                    yield item


class _CopyingComputedTensors(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__deepcopy__ or args[0].is_leaf:
            return func(*args, **(kwargs or {}))
        tensor, memo = args
        if isinstance(tensor._base, nn.Parameter):  # A view such as `weight.T` ties two layers.
            base = copy.deepcopy(tensor._base, memo)
            if (base.shape, base.stride()) == (tensor._base.shape, tensor._base.stride()):
                offset = tensor.storage_offset() - tensor._base.storage_offset()
                with torch.enable_grad():
                    return base.as_strided(tensor.shape, tensor.stride(), offset)
        return tensor.detach().clone()


def allow_pickling(module: nn.Module) -> None:
    """Replace the classes that `parametrize` makes, which refuse to be sent to a worker."""
    for layer in module.modules():
        if parametrize.is_parametrized(layer):
            kind, names = type(layer), layer._modules["parametrizations"]._modules  # type: ignore[union-attr]
            members = {"__module__": kind.__module__} | {name: _computed(name) for name in names}
            layer.__class__ = type(kind.__name__, kind.__bases__, members)


def _computed(name: str) -> property:
    return property(
        lambda layer: layer.parametrizations[name](),
        lambda layer, value: layer.parametrizations[name].right_inverse(value),
    )


@torch.no_grad()
def recompute_weights(module: nn.Module) -> None:
    """Update the `weight` that pruning and torch's older norms compute only in a forward pass."""
    for layer in module.modules():
        for hook in layer._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                setattr(layer, hook.name, hook.compute_weight(layer, do_power_iteration=False))
            elif isinstance(hook, BasePruningMethod | WeightNorm):
                hook(layer, None)


def held_in_eval(module: nn.Module) -> set[nn.Module]:
    """The layers that `module.train()` leaves in `eval` mode. All keep the mode that they had."""
    modes = {layer: layer.training for layer in module.modules()}
    module.train()
    held = {layer for layer in modes if not layer.training}
    module.train(modes[module])
    for layer, training in modes.items():
        layer.training = training
    return held


def hold_in_eval(layer: nn.Module) -> None:
    """Make a layer stay in `eval` mode when the network around it is set to train."""
    layer.train = functools.partial(_stay_in_eval, layer)  # type: ignore[method-assign]
    layer.train()


def _stay_in_eval(layer: nn.Module, mode: bool = True) -> nn.Module:
    type(layer).train(layer, False)
    return layer
