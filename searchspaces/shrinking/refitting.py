"""Refitting a whole model: passes over the examples, and the super-net that results."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from raynas.networks.batch import Inputs, tensors_in
from raynas.networks.divergence import Divergence
from raynas.spaces.tensors import parse_correction
from raynas.system.progress import Bar
from raynas.system.scoped import seeded
from searchspaces.shrinking.covariances import LayerStatistics, readings
from searchspaces.shrinking.elastic import Elastic
from searchspaces.shrinking.elimination import refit_group
from searchspaces.shrinking.groups import reordered
from searchspaces.shrinking.layer_calls import layer_calls, with_gradients

PASS_BYTES = 1 << 30  # Groups whose statistics would take more wait for a further pass.


@dataclass
class Refit:
    """For each group: its units in order of importance, and what its readers get at each size."""

    orders: dict[str, Tensor] = field(default_factory=dict)
    corrections: dict[str, Tensor] = field(default_factory=dict)
    errors: dict[str, dict[int, float]] = field(default_factory=dict)  # See `GroupRefit`.

    def applied(self, elastic: Elastic, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The model's weights in the new order, with the corrections. A new head gets none."""
        axes, shapes = elastic.axes, elastic.shapes
        found = {name: self._in_order(x, axes.get(name, {})) for name, x in weights.items()}
        for key, correction in self.corrections.items():
            name, _ = parse_correction(key)
            if weights[name].shape == shapes[name]:
                found[key] = correction
        return found

    def _in_order(self, tensor: Tensor, axes: Mapping[int, tuple]) -> Tensor:
        for axis, spans in axes.items():
            if any(name in self.orders for name, *_ in spans):
                tensor = reordered(tensor, axis, spans, self.orders)
        return tensor

    def sort_outputs(self, elastic: Elastic) -> None:
        """Put the corrections' other axes in the new order, once all groups have theirs."""
        every = elastic.axes
        for key, correction in self.corrections.items():
            name, read = parse_correction(key)
            axes = {axis: spans for axis, spans in every.get(name, {}).items() if axis != read}
            self.corrections[key] = self._in_order(correction, axes)


@torch.no_grad()
def refit(elastic: Elastic, batches: Sequence[Inputs], divergence: Divergence) -> Refit:
    network, result = elastic.whole(), Refit()
    passes = list(_passes(elastic, batches[0]))
    counts = [len(tensors_in(batch)[0]) for batch in batches]
    for number, (groups, layers) in enumerate(passes, 1):
        which = f" (pass {number} of {len(passes)})" if len(passes) > 1 else ""
        with Bar(f"Collecting activations{which}") as bar, seeded(0):
            for done, batch in enumerate(batches):
                bar.show(done / len(batches), f"{sum(counts[:done]):,}/{sum(counts):,} examples")
                for call in with_gradients(network, batch, divergence):
                    if call.weight in layers:
                        layers[call.weight].add(call, counts[done] / sum(counts))
        with Bar(f"Refitting{which}") as bar:
            for done, group in enumerate(groups):
                bar.show(done / len(groups), f"{done}/{len(groups)} groups of channels")
                sizes = set(elastic.sizes[group].values())
                found = refit_group(group, elastic.units[group], sizes, list(layers.values()))
                result.orders[group], result.errors[group] = found.order, found.errors
                result.corrections |= found.corrections
        layers.clear()
    result.sort_outputs(elastic)
    return result


def _passes(
    elastic: Elastic, example: Inputs
) -> Iterator[tuple[list[str], dict[str, LayerStatistics]]]:
    """Groups whose statistics fit in memory together, and the layers that read them."""
    network, axes = elastic.whole(), elastic.axes
    tensors = network.state_dict()
    readers = {}
    for call in layer_calls(network, example):
        if spans := axes.get(call.weight, {}).get(call.axis):
            matrix = call.matrix(tensors[call.weight])
            call.input = torch.empty(0)
            readers[call] = matrix, list(readings(call, spans, matrix.shape[1], elastic.units))

    def statistics(groups: list[str]) -> dict[str, LayerStatistics]:
        return {
            call.weight: LayerStatistics(call, matrix, own)
            for call, (matrix, parts) in readers.items()
            if (own := [part for part in parts if part.group in groups])
        }

    groups: list[str] = []
    for group in dict.fromkeys(part.group for _, parts in readers.values() for part in parts):
        if groups and sum(x.nbytes for x in statistics([*groups, group]).values()) > PASS_BYTES:
            yield groups, statistics(groups)
            groups = []
        groups.append(group)
    if groups:
        yield groups, statistics(groups)
