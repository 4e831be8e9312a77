"""Faster shape inference on torch's meta device.

There, batch norm, activations and initialisers run through layers of Python, which takes ten times
as long as all else and changes no shape.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_FILLERS = {nn.init.kaiming_uniform_, nn.init.uniform_, nn.init.normal_, nn.init.constant_}
_FILLERS |= {Tensor.fill_, Tensor.zero_, Tensor.uniform_, Tensor.normal_}
_ACTIVATIONS = {Tensor.relu, functional.relu, functional.hardtanh, functional.hardswish}
_ACTIVATIONS |= {functional.hardsigmoid, functional.silu, functional.gelu}


class MetaDeviceMode(TorchFunctionMode):
    """Skips operations that keep a meta tensor's shape. `read` has the ids of all tensors used."""

    def __init__(self) -> None:
        super().__init__()
        self.read: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func != Tensor.requires_grad.__get__:  # type: ignore[attr-defined]
            self._note([*args, *kwargs.values()])
        x = args[0] if args else kwargs.get("tensor")
        if isinstance(x, Tensor) and x.is_meta:
            if func in _FILLERS:
                return x
            if _keeps_shape(func, args):
                return torch.empty(x.shape, dtype=x.dtype, device="meta")
        return func(*args, **kwargs)

    def _note(self, values: Any) -> None:
        for value in values:
            if isinstance(value, list | tuple):
                self._note(value)
            elif isinstance(value, Tensor):
                self.read.add(id(value))


def _keeps_shape(func: Any, args: Any) -> bool:
    if func is functional.batch_norm:  # With other channels it runs, and so fails.
        return args[1] is not None and args[1].shape == args[0].shape[1:2]
    if func is Tensor.add and len(args) == 2 and isinstance(args[1], Tensor):
        return (args[0].shape, args[0].dtype) == (args[1].shape, args[1].dtype)
    return func in _ACTIVATIONS
