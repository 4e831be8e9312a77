"""Ordering a group's units by backward elimination, and refitting the layers that read them.

With the covariance C of a layer's inputs and the kept features S, the least-squares weights are
W C[:, S] C[S, S]^-1. They are found step by step from the inverse H of C, as in Optimal Brain
Surgeon (Hassibi and Stork, 1993): dropping the features D costs W_D H_DD^-1 W_D^T.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from raynas.spaces.tensors import correction_name
from searchspaces.shrinking.covariances import LayerStatistics, Reading

# The largest share of the remaining units that goes in one round. Two units that can each stand in
# for the other may both go in a round, so it is small.
DROPPED = 0.05
# The ridge pulls towards the original weights, and more so where there are few rows for a feature.
LEAST_RIDGE, RIDGE = 0.01, 0.1


@dataclass
class GroupRefit:
    order: Tensor  # The units, the most important first.
    corrections: dict[str, Tensor]  # Their kept features are in that order.
    errors: dict[int, float]  # By size: a quadratic estimate of the divergence, up to a factor.


def refit_group(
    group: str, units: int, sizes: Collection[int], layers: Sequence[LayerStatistics]
) -> GroupRefit:
    """`sizes` are the numbers of channels that the group can have, its whole size among them."""
    regressions = [
        _Regression(layer, part)
        for layer in layers
        for part in layer.readings
        if part.group == group and layer.has_rows
    ]
    kept, dropped, error = torch.arange(units), list[Tensor](), 0.0
    errors = {max(sizes): 0.0}
    changes: dict[int, list[tuple[Tensor, Tensor]]] = {}
    for size in sorted(sizes, reverse=True)[1:]:
        wanted = units * size // max(sizes)
        while len(kept) > wanted:
            kept = _by_importance(kept, units, regressions)
            count = max(wanted, min(len(kept) - 1, math.ceil(len(kept) * (1 - DROPPED))))
            error += sum(regression.drop(kept[count:]) for regression in regressions)
            dropped.insert(0, kept[count:])
            kept = kept[:count]
        errors[size] = error
        changes[size] = [regression.change() for regression in regressions]
    order = torch.cat([_by_importance(kept, units, regressions), *dropped])
    corrections: dict[str, Tensor] = {}
    for size, found in changes.items():
        corrections |= _corrections(group, size, order, dict(zip(regressions, found, strict=True)))
    return GroupRefit(order, corrections, errors)


def _by_importance(kept: Tensor, units: int, regressions: Sequence["_Regression"]) -> Tensor:
    """Ties, as among dead units, keep the order that they had."""
    losses = torch.zeros(units, dtype=torch.double)
    for regression in regressions:
        losses[regression.units] += regression.losses()
    return kept[losses[kept].argsort(descending=True, stable=True)]


class _Regression:
    """One layer's weights for some units of a group, refitted as units are dropped.

    Features are scaled to unit variance, which keeps single precision accurate.
    """

    def __init__(self, layer: LayerStatistics, reading: Reading) -> None:
        self.layer, self.reading = layer, reading
        self.units = torch.tensor(reading.units)
        self.width = reading.size // len(reading.units)  # Features in a unit.
        covariance = layer.take_covariance(reading)
        variances = covariance.diagonal().clamp(min=0)
        scales = (variances + 1e-3 * variances.mean() + 1e-20).sqrt()  # A unit may be dead.
        covariance.div_(scales).div_(scales[:, None])
        covariance.diagonal().add_(LEAST_RIDGE + RIDGE * reading.size / layer.rows)
        self._inverse = torch.cholesky_inverse(_cholesky(covariance))
        self._scales, self._weights = scales, layer.matrix[:, reading.features] * scales
        self._whitening = layer.whitening()

    def _whitened(self, weights: Tensor) -> Tensor:
        is_diagonal = self._whitening.ndim == 1
        return self._whitening[:, None] * weights if is_diagonal else self._whitening @ weights

    def losses(self) -> Tensor:
        """For each unit, the error if it alone were dropped and the others refitted."""
        count, width = len(self.units), self.width
        weights = self._whitened(self._weights).T.reshape(count, width, len(self._weights)).double()
        blocks = self._inverse.reshape(count, width, count, width).diagonal(dim1=0, dim2=2)
        solved = torch.linalg.solve(blocks.movedim(-1, 0).double(), weights @ weights.mT)
        return solved.diagonal(dim1=1, dim2=2).sum(1)

    def drop(self, units: Tensor) -> float:
        """Drop those of the units that it has, refit the rest, and return the added error."""
        goes = torch.isin(self.units, units)
        if not goes.any():
            return 0.0
        is_gone = goes.repeat_interleave(self.width)
        gone, stay = is_gone.nonzero()[:, 0], (~is_gone).nonzero()[:, 0]
        rows = self._inverse[gone]
        factor = _cholesky(rows[:, gone])
        both = torch.cat([rows[:, stay], self._weights[:, gone].T], 1)
        both = torch.linalg.solve_triangular(factor, both, upper=False)
        coupling, lost = both[:, : len(stay)], both[:, len(stay) :].T
        self._weights = self._weights[:, stay].addmm_(lost, coupling, alpha=-1)
        self._inverse = self._inverse[stay][:, stay].addmm_(coupling.T, coupling, alpha=-1)
        self._scales, self.units = self._scales[stay], self.units[~goes]
        return float(self._whitened(lost).double().square().sum())

    def change(self) -> tuple[Tensor, Tensor]:
        """The kept units, and their refitted weights by output, unit and feature."""
        weights = self._weights / self._scales
        return self.units, weights.reshape(len(weights), len(self.units), self.width)


def _cholesky(matrix: Tensor) -> Tensor:
    """Rounding can leave a nearly singular matrix indefinite. Then its diagonal is raised."""
    jitter = 1e-5 * float(matrix.diagonal().abs().mean())
    while (found := torch.linalg.cholesky_ex(matrix)).info and 0 < jitter < math.inf:
        matrix.diagonal().add_(jitter := 10 * jitter)
    return found.L


def _corrections(
    group: str, size: int, order: Tensor, changes: Mapping[_Regression, tuple[Tensor, Tensor]]
) -> dict[str, Tensor]:
    """What is added to slices of the original tensors to give the refitted ones at that size."""
    ranks = order.argsort()
    columns: dict[tuple[LayerStatistics, int], list[tuple[Tensor, Tensor]]] = defaultdict(list)
    found: dict[str, Tensor] = {}
    for regression, (units, weights) in changes.items():
        layer, reading = regression.layer, regression.reading
        places = units - reading.units.start
        original = layer.matrix[:, reading.features].unflatten(1, (-1, regression.width))
        columns[layer, reading.place].append((ranks[units], weights - original[:, places]))
        if layer.has_offset:  # The outputs keep their means.
            means = layer.mean[reading.features].view(-1, regression.width)
            shift = original.flatten(1) @ means.flatten()
            shift -= weights.flatten(1) @ means[places].flatten()
            name = correction_name(str(layer.call.bias or layer.call.running_mean), group, size)
            found[name] = found.get(name, 0) + (shift if layer.call.bias else -shift)
    for (layer, place), parts in columns.items():
        in_order = torch.cat([ranks for ranks, _ in parts]).argsort()
        matrix, call = torch.cat([x for _, x in parts], 1)[:, in_order].flatten(1), layer.call
        if call.axis:
            tensor = matrix.reshape(len(matrix), -1, *call.kernel)
        else:
            tensor = matrix.T.reshape(matrix.shape[1], -1, *call.kernel)
        found[correction_name(call.weight, group, size, (call.axis, place))] = _compact(tensor)
    return found


def _compact(tensor: Tensor) -> Tensor:
    """Half precision, where its range holds the values."""
    fits = 1e-3 < float(tensor.abs().max()) < 1e4
    return (tensor.half() if fits else tensor).contiguous()
