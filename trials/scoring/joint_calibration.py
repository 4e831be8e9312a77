"""Calibrating on many batches at once, each still normalised by its own statistics.

A batch of 100 leaves a GPU idle, and each layer would be launched once for each batch.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trials.scoring.stage_trace import Uncacheable
from trials.training.batch_norm import start_averaging

_PLAIN = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def joined(batches: Sequence[Tensor], most: int) -> list[Tensor]:
    """Those rows as matrices of up to `most` entries. Each row of a matrix is one batch."""
    sizes = sorted(set(map(len, batches)))
    alike = (torch.stack([rows for rows in batches if len(rows) == size]) for size in sizes)
    return [part for matrix in alike for part in matrix.split(max(most // matrix.shape[1], 1))]


@dataclass
class JointNorms:
    """Batch norms whose inputs hold so many `batches` of `size` examples each."""

    norms: Sequence[Any]
    batches: int
    size: int

    @contextlib.contextmanager
    def replaced(self) -> Iterator[list[Tensor]]:
        """Afterwards, the list has each tracked norm's means and variances, a row to a batch."""
        found: dict[Any, list[Tensor]] = {x: [] for x in self.norms if x.track_running_stats}
        moments: list[Tensor] = []
        for norm in self.norms:
            norm.forward = partial(self._normalise, norm, found.get(norm, []))
        try:
            yield moments
        finally:
            for norm in self.norms:
                del norm.forward
        if any(len(pair) != 2 for pair in found.values()):
            raise Uncacheable("a batch norm is not called exactly once")
        moments += [x for pair in found.values() for x in pair]

    def _normalise(self, norm: Any, moments: list[Tensor], x: Tensor) -> Tensor:
        if len(x) != self.batches * self.size:
            raise Uncacheable("a batch norm's first axis is not that of the examples")
        if type(norm) not in _PLAIN:
            return self._one_by_one(norm, moments, x)
        moved = x.movedim(1, -1)  # In the channels-last layout, no copy follows.
        rows = moved.reshape(self.batches, -1, x.shape[1])
        count = rows.shape[1]
        variance, mean = torch.var_mean(rows, 1, correction=0, keepdim=True)
        scale = (variance + norm.eps).rsqrt_()
        scale = scale if norm.weight is None else scale.mul_(norm.weight)
        shift = -mean * scale if norm.bias is None else norm.bias.addcmul(mean, scale, value=-1)
        moments += [mean[:, 0], variance[:, 0] * (count / (count - 1))]
        return torch.addcmul(shift, rows, scale).view(moved.shape).movedim(-1, 1)

    def _one_by_one(self, norm: Any, moments: list[Tensor], x: Tensor) -> Tensor:
        """A subclass may do anything, such as adding an activation."""
        start_averaging(norm)
        outputs = torch.cat([type(norm).forward(norm, part) for part in x.split(self.size)])
        if norm.track_running_stats:
            found = (norm.running_mean, norm.running_var)
            moments += [mean.repeat(self.batches, 1) for mean in found]
        return outputs
