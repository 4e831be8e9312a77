"""Whether a device can be trusted with a super-net. MPS lacks some kernels, and had wrong ones."""

import random

import torch
from torch import Tensor

from raynas.spaces.family import Family
from raynas.spaces.space import Space
from raynas.system.scoped import seeded
from trials.data.data import Data
from trials.data.split import CPU
from trials.supernet.shared_weights import SharedWeights, by_genes

NETWORKS, EXAMPLES = 8, 16
TOLERANCE = 1e-2  # Of a gradient's norm.


def has_same_gradients(
    family: Family, weights: dict[str, Tensor], data: Data, device: torch.device
) -> bool:
    """As the CPU, for a few random networks."""
    expected = _gradients(family, weights, data, CPU)
    try:
        found = _gradients(family, weights, data, device)
    except (RuntimeError, TypeError):  # An operation or a type that it does not have.
        return False
    floor = 1e-3 * max(
        float(x.norm()) for x in expected.values()
    )  # Some are zero but for rounding.
    return all(
        name in found and (found[name] - x).norm() <= TOLERANCE * max(float(x.norm()), floor)
        for name, x in expected.items()
    )


def _gradients(
    family: Family, weights: dict[str, Tensor], data: Data, device: torch.device
) -> dict[str, Tensor]:
    shared = SharedWeights(family, {name: x.clone() for name, x in weights.items()}, device)
    train, rng = data.train.plain(), random.Random(0)
    rows = train.training_batches(torch.arange(min(EXAMPLES, len(train))), 1)[:1]
    with seeded(0):
        inputs, targets = next(train.batches(rows, device))
        for _ in range(NETWORKS):
            outputs = shared.forward(by_genes(Space(family).sample(rng).genes), inputs)
            data.loss(outputs, targets).backward()
    return {name: x.grad.cpu() for name, x in shared.parameters.items() if x.grad is not None}
