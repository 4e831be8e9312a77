"""Racing: stopping a network's validation once it is significantly worse than an incumbent."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

FIRST_LOOK = 200  # Examples before the first test.
SURE = 2.5  # The gap that loses a race, in standard errors.
CORRECT = "marks"  # The key in a result, and so in the journal, of its per-example correctness.


def packed(right: Tensor) -> bytes:
    """A bit for each example: whether the network got it right."""
    return np.packbits(right.numpy()).tobytes()


@dataclass
class Race:
    """A paired (McNemar) test, in which only the examples where two networks differ count."""

    incumbent: Tensor  # For each example, in the order of the race: whether it got that right.

    @classmethod
    def against(cls, correct: bytes, count: int) -> "Race":
        return cls(torch.from_numpy(np.unpackbits(np.frombuffer(correct, np.uint8))[:count]).bool())

    def is_lost(self, right: Tensor) -> bool:
        seen, count = len(right), len(self.incumbent)
        if not FIRST_LOOK <= seen < count:
            return False
        incumbent = self.incumbent[:seen]
        wins, losses = int((right & ~incumbent).sum()), int((incumbent & ~right).sum())
        # One more disagreement keeps the error above zero. What counts is the score on this very
        # split, so the variance falls to zero as its examples run out.
        variance = (wins + losses + 1 - (wins - losses) ** 2 / seen) * (1 - seen / count)
        return losses - wins > SURE * math.sqrt(variance)

    def estimate(self, right: Tensor) -> float:
        """The incumbent's full accuracy, less the gap so far."""
        gap = self.incumbent[: len(right)].double().mean() - right.double().mean()
        return max(0.0, float(self.incumbent.double().mean() - gap))
