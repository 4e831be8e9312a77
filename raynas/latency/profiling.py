"""Makes a latency table: times each stage alone, then fits a correction to whole networks."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from raynas.errors import InputError, SearchError
from raynas.latency import timing
from raynas.latency.cost import Latency
from raynas.latency.stage_instances import Config, StageInstance, StageInstances
from raynas.latency.table import NETWORK, Entry, Table
from raynas.system.progress import Bar

STAGE_SECONDS = 0.4
FEW_STAGES, MANY_STAGES = 120, 1200  # Between these, more stages get less time each.
NETWORK_SECONDS = 0.5
RIDGE = 0.15  # In `fit`, a correction of 10% costs as much as an error of 1.5% on one network.


@dataclass(frozen=True)
class Effort:
    """The time budget of one profiling."""

    stage_seconds: float  # Stages that are not reached by then are estimated.
    networks: int
    network_seconds: float
    is_rough: bool  # Then the full exporter is not used, and each timing is brief.


FULL = Effort(stage_seconds=300, networks=20, network_seconds=90, is_rough=False)
ROUGH = Effort(stage_seconds=8, networks=3, network_seconds=4, is_rough=True)


def profile(instances: StageInstances, latency: Latency, effort: Effort = FULL) -> Table:
    device = timing.require_device(latency)
    with Bar("Profiling") as bar:
        # First, so that a network which the runtime cannot take is found at once.
        with _timing(f"a network of {instances.family.name}", latency):
            network = _typical(instances)
            reference = timing.quick_network(network, instances.spec, latency)
            watch = timing.Stopwatch(reference, latency)
            configs, times = _time_networks(instances, latency, effort, watch, bar)
        alone, is_sample = _time_stages(instances, latency, effort, watch, bar)
        # So far, times are multiples of the reference model's, through the quick exporter.
        ratio = 1.0
        if not effort.is_rough:
            bar.show(None, "an exported file")
            ratio = watch.ratio(timing.real(network, instances.spec, latency), 4 * NETWORK_SECONDS)
    watch.warn_if_busy()
    times = [x * ratio * watch.reference_ms for x in times]
    entries = [
        Entry(instance.text, instance.input, x * ratio * watch.reference_ms, instance.sizes)
        for instance, x in alone.items()
    ]
    table = Table("the table", entries, None, is_sample, device, latency.runtime, latency.threads)

    def features(instance: StageInstance) -> np.ndarray:
        _, params, numbers = instance.sizes
        ms = table.predict([instance])
        return np.array([ms, 1, numbers, params, 0] if ms else [0] * 5, dtype=float)

    sums = [sum(map(features, instances.of(config)), np.eye(5)[-1]) for config in configs]
    weights = fit(np.array(sums), np.array(times))
    # However the fit comes out, a stage that computes something is not free.
    corrected = [
        replace(entry, latency_ms=max(features(instance) @ weights, entry.latency_ms / 200))
        for instance, entry in zip(alone, entries, strict=True)
    ]
    return replace(table, entries=corrected, network=Entry(NETWORK, instances.input, weights[-1]))


def fit(sums: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Weights that turn each network's sums into its time, with the least relative error.

    The first sum is that of its stages' times. The others stand for what that one gets wrong: a
    stage alone pays for a call and for reordering its tensors, finds its weights in the cache, and
    is fused with no neighbour. There are few networks, so their weights get a ridge penalty.
    """
    relative = sums / times[:, None]
    scale = np.where(relative.any(0), relative.mean(0), 1)
    penalty = RIDGE * np.eye(len(scale))[1:]
    targets = np.concatenate([np.ones(len(times)), np.zeros(len(penalty))])
    return np.linalg.lstsq(np.vstack([relative / scale, penalty]), targets)[0] / scale


def reference_model(instances: StageInstances, latency: Latency) -> timing.Call:
    return timing.quick_network(_typical(instances), instances.spec, latency)


def _typical(instances: StageInstances) -> nn.Module:
    """The lightest of a few random networks, since it is run beside everything else."""
    drawn = itertools.islice(instances.configs(), 2, 6)
    config = min(drawn, key=lambda config: sum(stage.sizes[0] for stage in instances.of(config)))
    return timing.stand_in(partial(instances.build, config))


@contextlib.contextmanager
def _timing(what: object, latency: Latency) -> Iterator[None]:
    try:
        yield
    except SearchError as error:
        message = f"{what} cannot be timed in {latency.runtime}: {error}"
        raise InputError(message, argument="costs") from error


def _time_networks(
    instances: StageInstances, latency: Latency, effort: Effort, watch: timing.Stopwatch, bar: Bar
) -> tuple[list[Config], list[float]]:
    """Some whole networks, and their times."""
    drawn = itertools.islice(instances.configs(), effort.networks)
    configs = list({tuple(instances.of(config)): config for config in drawn}.values())
    end, times = monotonic() + effort.network_seconds, list[float]()
    for count, config in enumerate(configs):
        if count >= 2 and monotonic() > end:
            break
        bar.show(None, f"{count} of {len(configs)} whole networks")
        network = timing.stand_in(partial(instances.build, config))
        call = timing.quick_network(network, instances.spec, latency)
        times.append(watch.ratio(call, NETWORK_SECONDS))
    return configs[: len(times)], times


def _time_stages(
    instances: StageInstances, latency: Latency, effort: Effort, watch: timing.Stopwatch, bar: Bar
) -> tuple[dict[StageInstance, float], bool]:
    """The time of each stage instance alone, and whether some were left out."""
    end, trace = monotonic() + effort.stage_seconds, instances.trace()
    count = MANY_STAGES
    if not effort.is_rough:
        count = len(list(itertools.islice(instances.trace(), MANY_STAGES)))
    seconds = STAGE_SECONDS * min(1, FEW_STAGES / count)
    alone: dict[StageInstance, float] = {}
    for instance in trace:
        alone[instance], module = 0.0, _Alone(instance)
        if module.computed:
            with _timing(instance, latency):
                call = timing.quick(module, module.inputs, latency)
            alone[instance] = watch.ratio(call, seconds)
        bar.show(len(alone) / count if count < MANY_STAGES else None, f"{len(alone):,} stages")
        if monotonic() > end and any(alone.values()):
            break
    return alone, next(trace, None) is not None


class _Alone(nn.Module):
    """A stage as a function of tensors, which returns only those that it computes."""

    def __init__(self, instance: StageInstance) -> None:
        super().__init__()
        self.stage = timing.stand_in(instance.stage.build)
        self._leaves, self._nesting = pytree.tree_flatten(instance.inputs)
        self.inputs = [timing.noise(x.shape, x.dtype) for x in self._leaves if torch.is_tensor(x)]
        with torch.no_grad():
            outputs = self.eval()._outputs(self.inputs)
        passed = {id(x) for x in self.inputs if x._version == 0}  # Not written to in place.
        self.computed = [place for place, x in enumerate(outputs) if id(x) not in passed]

    def _outputs(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        given = iter(tensors)
        leaves = [next(given) if torch.is_tensor(leaf) else leaf for leaf in self._leaves]
        outputs = self.stage(self._nesting.unflatten(leaves))
        return [x for x in pytree.tree_leaves(outputs) if torch.is_tensor(x)]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = self._outputs(tensors)
        return tuple(outputs[place] for place in self.computed)
