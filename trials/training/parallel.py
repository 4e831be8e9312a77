"""Data-parallel training: each process takes a share of every batch, and all take the same step.

A super-net uses other tensors at each step, which `DistributedDataParallel` would have to search
for. One exchange after the backward pass serves it and single networks alike.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, distributed


def device_for(gpu: bool) -> torch.device:
    return torch.device("cuda" if gpu and torch.cuda.is_available() else "cpu")


def apples_gpu() -> torch.device | None:
    return torch.device("mps") if torch.backends.mps.is_available() else None


def rank() -> int:
    return distributed.get_rank() if size() > 1 else 0


def size() -> int:
    is_group = distributed.is_available() and distributed.is_initialized()
    return distributed.get_world_size() if is_group else 1


@torch.no_grad()
def average(tensors: Iterable[Tensor | None], weight: float | None = None) -> None:
    """Replace each float tensor by its mean over all processes."""
    floats = [t for t in tensors if t is not None and t.is_floating_point()] if size() > 1 else []
    if floats:
        flat = torch.cat([tensor.flatten() for tensor in floats]).mul_(weight or 1 / size())
        distributed.all_reduce(flat)
        for tensor, mean in zip(floats, flat.split([t.numel() for t in floats]), strict=True):
            tensor.copy_(mean.view(tensor.shape))
