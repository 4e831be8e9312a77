"""`Divergence`: how far a network's outputs are from the original model's."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from raynas.networks.outputs import main_output, top_level

TEMPERATURE = 2.0  # It softens a confident model, whose probabilities would hide most changes.


@dataclass(frozen=True)
class Divergence:
    """The KL divergence of softened class scores or, for other outputs, the mean squared error."""

    class_axis: int | None  # Of the main output, if that holds class scores.

    def __call__(self, outputs: Any, original: Any) -> Tensor:
        """One number for each example."""
        terms = []
        for own, wanted in zip(_compared(outputs), _compared(original), strict=True):
            if self._are_scores(original):
                own, wanted = self._log_probabilities(own), self._log_probabilities(wanted)
                term = (wanted.exp() * (wanted - own)).nan_to_num(torch.nan, 0).sum(self.class_axis)
                term = term * TEMPERATURE**2
            else:
                term = (own - wanted).square()
            terms.append(term.reshape(len(term), -1).mean(1))
        return torch.stack(terms).mean(0)

    def random_projection(self, outputs: Any) -> Tensor:
        """A scalar such that the expected square of a small change in it is proportional to the
        divergence which that change causes. Its gradients sample the Fisher information."""
        total = torch.zeros(())
        for output in _compared(outputs):
            direction = torch.randn(output.shape).sign()
            if self._are_scores(outputs):
                probabilities = self._log_probabilities(output.detach()).exp()
                direction = direction * probabilities.sqrt()
                direction -= probabilities * direction.sum(self.class_axis, keepdim=True)
            total = total + (output * direction).sum()
        return total

    def _are_scores(self, outputs: Any) -> bool:
        scores = main_output(outputs)
        return self.class_axis is not None and scores is not None and scores.ndim > 1

    def _log_probabilities(self, scores: Tensor) -> Tensor:
        assert self.class_axis is not None
        return (scores / TEMPERATURE).log_softmax(self.class_axis)


def _compared(outputs: Any) -> list[Tensor]:
    scores = main_output(outputs)
    tensors = top_level(outputs).values() if scores is None else [scores]
    return [torch.atleast_1d(x).float() for x in tensors if x.is_floating_point()]
