"""Recomputing the statistics of batch norm."""

from typing import Any

import torch
from torch import nn

from raynas.networks.modules import held_in_eval


def norms_of(module: nn.Module) -> list[Any]:
    return [m for m in module.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]


def norms_to_calibrate(module: nn.Module) -> list[Any]:
    """Those whose statistics change in training. One that is held in `eval` mode is frozen."""
    norms = norms_of(module)
    held = held_in_eval(module) if norms else set()
    return [norm for norm in norms if norm not in held]


def start_averaging(norm: Any) -> None:
    """From now on, its statistics are an equal-weight mean over the batches that it sees."""
    if norm.track_running_stats:  # Reading the count off a GPU would make the host wait.
        norm.num_batches_tracked = torch.zeros((), dtype=torch.long)
    norm.reset_running_stats()
    norm.momentum = None
    norm.train()
