"""The statistics that a refit needs: of what each layer reads, and of how its outputs matter."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from searchspaces.shrinking.block import CLASSES, Spans
from searchspaces.shrinking.layer_calls import LayerCall

MOST_FEATURES = 4608  # In one covariance matrix. A wider layer is refitted in separate parts.
MOST_OUTPUTS = 1024  # For a layer with more, only the diagonal of the Fisher matrix is kept.
ROWS_PER_FEATURE, LEAST_ROWS = 12, 8192  # Where the examples give more rows, they are sampled.
WAITING_ROWS = 1024  # So many are multiplied together. Fewer would take nearly as long.
DAMPING = 0.1  # This share of the Fisher matrix's mean diagonal is added to that diagonal.


@dataclass(frozen=True, eq=False)
class Reading:
    """Some units of one group of channels, as one layer reads them."""

    group: str
    place: int  # Of the group among the spans of the layer's input.
    units: range
    features: slice  # The layer's features that those units give.

    @property
    def size(self) -> int:
        return int(self.features.stop - self.features.start)


def readings(
    call: LayerCall, spans: Spans, features: int, units: Mapping[str, int]
) -> Iterator[Reading]:
    taps = features // sum(size for *_, size in spans)
    starts = itertools.accumulate((size * taps for *_, size in spans), initial=0)
    for place, ((group, _, size), start) in enumerate(zip(spans, starts, strict=False)):
        if group is None or group == CLASSES or call.groups > 1:
            continue
        width = size * taps // units[group]
        if width <= MOST_FEATURES:
            parts = -(-units[group] // (MOST_FEATURES // width))
            ends = [units[group] * part // parts for part in range(parts + 1)]
            for first, end in itertools.pairwise(ends):
                columns = slice(start + first * width, start + end * width)
                yield Reading(group, place, range(first, end), columns)


class LayerStatistics:
    """Running sums for one layer: the moments of its features, and its outputs' Fisher matrix.

    A row counts in proportion to the norm of its gradient. So in a transformer's last layers,
    where only the class token matters, the refit is for that token.
    """

    def __init__(self, call: LayerCall, matrix: Tensor, parts: Sequence[Reading]) -> None:
        self.call, self.matrix, self.readings = call, matrix, parts
        self.has_offset = bool(call.bias or call.running_mean) and not call.is_transposed
        self._is_full = len(matrix) <= MOST_OUTPUTS and not call.is_transposed
        self._products: dict[Reading, Tensor] = {}
        self._waiting: list[Tensor] = []
        self._weight = self._squared_weights = 0.0
        self._sums = self._fisher = self._origin = torch.zeros(())

    @property
    def nbytes(self) -> int:
        return 4 * (sum(part.size**2 for part in self.readings) + MOST_OUTPUTS**2 * self._is_full)

    def add(self, call: LayerCall, share: float) -> None:
        """Add one batch, which is that share of all examples."""
        assert call.gradient is not None
        gradients = call.as_rows(call.gradient)
        norms = gradients.norm(dim=1)
        wanted = share * max(LEAST_ROWS, ROWS_PER_FEATURE * max(x.size for x in self.readings))
        if call.is_transposed:
            norms = norms.mean().expand(len(call.as_rows(call.input)))
        # Importance sampling: a row is taken with a probability in proportion to its weight.
        chances = (wanted * norms / norms.sum().clamp(min=1e-30)).clamp(max=1)
        rows = (torch.rand(len(norms)) < chances).nonzero()[:, 0]
        if not len(rows):
            return
        weights, features = norms[rows] / chances[rows], call.features(rows)
        if self.has_offset and not self._weight:  # Sums around a rough mean lose fewer digits.
            self._origin = features.mean(0)
        features = features - self._origin
        self._weight += float(weights.sum())
        self._squared_weights += float(weights.double().square().sum())
        self._sums = self._sums + weights @ features
        self._waiting.append(features.mul_(weights.sqrt()[:, None]))
        if sum(map(len, self._waiting)) >= WAITING_ROWS:
            self._multiply()
        if call.is_transposed:
            self._fisher = self._fisher + gradients.square().sum(0).mean().expand(len(self.matrix))
        else:
            sampled = gradients[rows] / chances[rows, None].sqrt()
            term = sampled.T @ sampled if self._is_full else sampled.square().sum(0)
            self._fisher = self._fisher + term

    def _multiply(self) -> None:
        features, self._waiting = torch.cat(self._waiting), []
        for part in self.readings:
            array = features[:, part.features].contiguous().numpy()
            product = torch.from_numpy(array.T @ array)  # numpy does only half, as it is symmetric.
            self._products[part] = product.add_(self._products.get(part, 0))

    @property
    def has_rows(self) -> bool:
        return self._weight > 0

    @property
    def rows(self) -> float:
        """The effective number of rows (Kish)."""
        return self._weight**2 / self._squared_weights

    @property
    def mean(self) -> Tensor:
        return self._origin + self._sums / self._weight

    def take_covariance(self, part: Reading) -> Tensor:
        """Without a bias or batch norm to take up the mean, it is the uncentred second moment."""
        if self._waiting:
            self._multiply()
        moment = self._products.pop(part).div_(self._weight)
        mean = self._sums[part.features] / self._weight
        return moment.addr_(mean, mean, alpha=-1) if self.has_offset else moment

    def whitening(self) -> Tensor:
        """A matrix or vector that scales errors of the outputs by how much they matter."""
        fisher = self._fisher.double()
        if not self._is_full:
            return (fisher + DAMPING * fisher.mean()).sqrt().float()
        damping = DAMPING * fisher.diagonal().mean().clamp(min=1e-60)
        return torch.linalg.cholesky(fisher + damping * torch.eye(len(fisher))).T.float()
