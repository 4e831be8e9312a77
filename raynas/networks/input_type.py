"""Finds out whether a network takes floats or integer indices, by running it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from raynas.system.scoped import seeded


def input_type(forward: Callable[[Tensor], Any], example: Tensor) -> torch.dtype:
    """float32, unless the network needs int64, as `nn.Embedding` does. It must be in eval mode."""
    errors = []
    for dtype in (torch.float32, torch.long):
        try:
            with seeded(0), torch.no_grad():
                forward(example.to(dtype, memory_format=torch.contiguous_format, copy=True))
        except Exception as error:
            errors.append(str(error))
        else:
            return dtype
    # Both failed. Return the type with which the caller's own call will show the real error.
    return torch.long if "indices" in errors[0] else torch.float32
