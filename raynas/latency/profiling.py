"""Makes a latency table: times each stage alone, then fits a correction to whole networks."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from raynas.errors import InputError, SearchError, counted
from raynas.latency import timing
from raynas.latency.cost import Latency
from raynas.latency.saved_timings import SavedTimings
from raynas.latency.stage_instances import Config, StageInstance, StageInstances
from raynas.latency.table import NETWORK, Entry, Table
from raynas.networks.int8 import Quantiser
from raynas.system.progress import Bar, say

STAGE_SECONDS = 0.4
FEW_STAGES, MANY_STAGES = 120, 1200  # Between these, more stages get less time each.
NETWORK_SECONDS = 0.5
SUMS = 4  # In `fit`, for each precision.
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


def profile(
    instances: StageInstances,
    latency: Latency,
    effort: Effort = FULL,
    *,
    partial_file: Path | None = None,
) -> Table:
    """`partial_file` gets each timing as it is made, so that an interrupted profiling goes on."""
    device = timing.require_device(latency)
    with Bar("Profiling") as bar:
        # First, so that a network which the runtime cannot take is found at once.
        with _timing(f"a network of {instances.family.name}", latency):
            network = _typical(instances)
            reference = timing.quick_network(network, instances.spec, latency)
            watch = timing.Stopwatch(reference, latency)
            about = device, latency.setting, _described(instances, _typical_config(instances))
            profiler = _Profiler(
                instances, latency, effort, watch, SavedTimings(partial_file, about), bar
            )
            configs, times = profiler.networks()
        alone, is_sample = profiler.stages()
        # So far, times are multiples of the reference model's, through the quick exporter.
        ratio = 1.0
        if not effort.is_rough:
            bar.show(None, "an exported file")
            call, _ = timing.real(network, instances.spec, latency)
            ratio = watch.ratio(call, 4 * NETWORK_SECONDS)
        if profiler.saved.reused:
            say(f"Went on from {counted(profiler.saved.reused, 'earlier timing')}")
            watch.wait(4 * NETWORK_SECONDS)
    watch.warn_if_busy()
    # A whole network in INT8 was timed as its real file.
    scales = [1 if instances.family.is_int8(config) else ratio for config in configs]
    times = [x * scale * watch.reference_ms for x, scale in zip(times, scales, strict=True)]
    entries = [
        Entry(instance.text, instance.input, x * ratio * watch.reference_ms, instance.sizes)
        for instance, x in alone.items()
    ]
    table = Table("the table", entries, None, is_sample, device, latency.runtime, latency.threads)
    precisions = sorted({instance.is_int8 for instance in alone})

    def features(instance: StageInstance) -> np.ndarray:
        """`SUMS` for each precision, and a last place for the network's own time."""
        _, params, numbers = instance.sizes
        found, at = np.zeros(SUMS * len(precisions) + 1), SUMS * precisions.index(instance.is_int8)
        if ms := table.predict([instance]):
            found[at : at + SUMS] = ms, 1, numbers, params
        return found

    sums = np.array([sum(map(features, instances.of(config))) for config in configs])
    sums[:, -1] = 1
    weights = fit(sums, np.array(times))
    # However the fit comes out, a stage that computes something is not free.
    corrected = [
        replace(entry, latency_ms=max(features(instance) @ weights, entry.latency_ms / 200))
        for instance, entry in zip(alone, entries, strict=True)
    ]
    return replace(table, entries=corrected, network=Entry(NETWORK, instances.input, weights[-1]))


def fit(sums: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Weights that turn each network's sums into its time, with the least relative error.

    A precision's first sum is that of its stages' times. The others stand for what that one gets
    wrong: a stage alone pays for a call and for reordering its tensors, finds its weights in the
    cache, and is fused with no neighbour. There are few networks, so those get a ridge penalty.
    """
    relative = sums / times[:, None]
    scale = relative.sum(0) / np.maximum(np.count_nonzero(relative, axis=0), 1)
    scale[scale == 0] = 1
    penalty = RIDGE * np.delete(np.eye(len(scale)), slice(0, -1, SUMS), axis=0)
    targets = np.concatenate([np.ones(len(times)), np.zeros(len(penalty))])
    return np.linalg.lstsq(np.vstack([relative / scale, penalty]), targets)[0] / scale


def reference_model(instances: StageInstances, latency: Latency) -> timing.Call:
    return timing.quick_network(_typical(instances), instances.spec, latency)


def _typical(instances: StageInstances) -> nn.Module:
    return timing.stand_in(partial(instances.build, _typical_config(instances)))


def _typical_config(instances: StageInstances) -> Config:
    """The lightest of a few random networks, since it is run beside everything else."""
    drawn = itertools.islice(instances.configs(), 2, 6)
    return min(drawn, key=lambda config: sum(stage.sizes[0] for stage in instances.of(config)))


def _described(instances: StageInstances, config: Config) -> list[Any]:
    return [(x.text, x.input, x.sizes) for x in instances.of(config)]


@contextlib.contextmanager
def _timing(what: object, latency: Latency) -> Iterator[None]:
    try:
        yield
    except SearchError as error:
        message = f"{what} cannot be timed in {latency.runtime}: {error}"
        raise InputError(message, argument="costs") from error


@dataclass
class _Profiler:
    """Times networks and stages, as multiples of the reference model's time."""

    instances: StageInstances
    latency: Latency
    effort: Effort
    watch: timing.Stopwatch
    saved: SavedTimings
    bar: Bar

    def networks(self) -> tuple[list[Config], list[float]]:
        """Some whole networks, and their times."""
        instances, effort = self.instances, self.effort
        drawn = itertools.islice(instances.configs(), effort.networks)
        configs = list({tuple(instances.of(config)): config for config in drawn}.values())
        least, times = 2 if effort.is_rough or not instances.family.has_int8 else 6, list[float]()
        for count, config in enumerate(configs):
            if count >= least and self.saved.seconds > effort.network_seconds:
                break
            self.bar.show(None, f"{count} of {len(configs)} whole networks")
            times.append(self.saved.of(_described(instances, config), partial(self._whole, config)))
        return configs[: len(times)], times

    def _whole(self, config: Config) -> float:
        spec, latency = self.instances.spec, self.latency
        network, call = timing.stand_in(partial(self.instances.build, config)), None
        if self.instances.family.is_int8(config):
            with contextlib.suppress(SearchError):  # The search says why it has no INT8 form.
                file = timing.file_of(network, spec, latency, self._quantiser)
                call = timing.of_file(file, spec, latency)
        call = call or timing.quick_network(network, spec, latency)
        return self.watch.ratio(call, NETWORK_SECONDS)

    @cached_property
    def _quantiser(self) -> Quantiser:
        """Ranges do not matter to time, so one batch gives them."""
        assert self.instances.family.calibration is not None
        quantiser = self.instances.family.calibration.quantiser
        return replace(quantiser, examples=[self.instances.spec.made_up(1)])

    def stages(self) -> tuple[dict[StageInstance, float], bool]:
        """The time of each stage instance alone, and whether some were left out."""
        end, trace = self.saved.seconds + self.effort.stage_seconds, self.instances.trace()
        count = kinds = MANY_STAGES
        if not self.effort.is_rough:
            listed = list(itertools.islice(self.instances.trace(), MANY_STAGES))
            count, kinds = len(listed), len(set(map(self._kind, listed)))
        seconds = STAGE_SECONDS * min(1, FEW_STAGES / kinds)
        alone: dict[StageInstance, float] = {}
        timed: set[bool] = set()  # The precisions that have a stage with a time.
        for instance in trace:
            measure = partial(self._stage, instance, seconds)
            alone[instance] = self.saved.of(self._kind(instance), measure)
            timed |= {instance.is_int8} if alone[instance] else set()
            share = max(
                len(alone) / count, 1 - (end - self.saved.seconds) / self.effort.stage_seconds
            )
            self.bar.show(min(share, 1), f"{len(alone):,} stages")
            if self.saved.seconds > end and timed >= self._precisions:
                break
        return alone, next(trace, None) is not None

    @cached_property
    def _precisions(self) -> set[bool]:
        return set(
            map(self.instances.family.is_int8, itertools.islice(self.instances.configs(), 2))
        )

    def _kind(self, instance: StageInstance) -> tuple[Any, ...]:
        """Instances of one kind take the same time."""
        return instance.layers, instance.input, instance.sizes, self._fp32_layers(instance)

    def _fp32_layers(self, instance: StageInstance) -> tuple[str, ...]:
        """As `_Alone` names them."""
        paths = (x.partition(".") for x in self._quantiser.fp32_layers) if instance.is_int8 else ()
        return tuple(
            f"stage{dot}{rest}" for name, dot, rest in paths if name == instance.stage.name
        )

    def _stage(self, instance: StageInstance, seconds: float) -> float:
        module, quantiser = _Alone(instance), None
        if not module.computed:
            return 0.0
        if instance.is_int8:
            quantiser = replace(self._quantiser, fp32_layers=self._fp32_layers(instance))
        with _timing(instance, self.latency):
            call = timing.quick(module, module.inputs, self.latency, quantiser)
        return self.watch.ratio(call, seconds)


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
