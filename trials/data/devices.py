"""Moving tensors between the host and a GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from raynas.networks.batch import tensors_in
from raynas.system import gpu

_TRANSFERS = ("to", "type_as", "copy_")  # They take tensors on two devices.


def sent(values: Tensor, device: torch.device) -> Tensor:
    """On that device. The host does not wait for a card, which is safe in that direction alone."""
    return values.to(device, non_blocking=device.type == "cuda")


@dataclass(frozen=True)
class OnAnyDevice:
    """A user's loss or metric, whose own tensors, such as class weights, follow its arguments.

    A loss is called on the GPU in training and on the CPU for a score.
    """

    function: Callable[[Any, Tensor], Any]

    def __call__(self, outputs: Any, targets: Tensor) -> Any:
        if targets.is_cpu and not gpu.in_use():
            return self.function(outputs, targets)
        with _Gathering(tensors_in(outputs)[0].device):
            return self.function(outputs, targets)


class _Gathering(TorchFunctionMode):
    """An operation on tensors of several devices gets them all on one."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        devices = {x.device for x in pytree.tree_leaves(given) if isinstance(x, Tensor)}
        if len(devices) > 1 and getattr(func, "__name__", "") not in _TRANSFERS:
            given = pytree.tree_map_only(Tensor, lambda x: sent(x, self._device), given)
        return func(*given[0], **given[1])
