"""`Subnet` on its worker: one network of a super-net, from its weights to its metrics."""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from raynas.networks.batch import call, each, tensors_in
from raynas.networks.weight_files import from_bytes, to_bytes
from raynas.spaces.candidate import Arch, Candidate
from raynas.spaces.space import Space
from raynas.system.gpu import quarter, without_tf32
from raynas.system.scoped import seeded
from raynas.tracking.fingerprint import digest
from raynas.trial import Fingerprint
from raynas.trial_result import TrialResult
from trials.data.data import Data, shuffled
from trials.data.split import Tensors
from trials.data.task import joined
from trials.scoring import joint_calibration
from trials.scoring.cache import Cache, default_bytes
from trials.scoring.graph import Tracer
from trials.scoring.passes import CALIBRATION, VALIDATION, Passes
from trials.scoring.race import CORRECT, Race, packed
from trials.scoring.stage_trace import Uncacheable
from trials.scoring.unit import built
from trials.training.batch_norm import norms_to_calibrate, start_averaging
from trials.training.channels_last import is_layout_fault, lay_out, standalone
from trials.training.network import NetworkTraining, load_weights
from trials.training.recipe import Recipe
from trials.training.validation import Validator, in_order_of, is_out_of_memory

CALIBRATION_BATCH = 100  # Part of the score: other batches give other statistics.
# On a GPU, batches grow up to so many examples, if so many bytes for each input value are free.
GPU_BATCH, GPU_BYTES_A_VALUE = 5000, 800
MOST_REMEMBERED = 20_000  # Scores, and kinds of stage.


@dataclass(frozen=True)
class Settings:
    """The arguments of `Subnet` that its workers need."""

    calibrate: int
    finetune: int
    finetune_lr: float
    race: bool
    cache_bytes: int | None
    mixed_precision: bool


class Scorer(Validator):
    """Scores a network on its slices of shared weights, after recalibrating its batch norm.

    Where it can, it runs stage by stage and reuses the activations of earlier networks. Even so, a
    score depends only on the network, the weights and the data, never on what ran before.
    """

    def __init__(
        self, space: Space, data: Data, settings: Settings, weights: dict[str, Tensor]
    ) -> None:
        super().__init__(data := data.for_family(space.network), space.network)
        self.space, self.settings, self.weights = space, settings, weights
        # Unless they fine-tune, workers get no more of the training split than this.
        chosen = shuffled(len(data.train), 0)[: settings.calibrate]
        self.calibration = data.train.rows(chosen).fixed() if settings.calibrate else None
        self._data = data if settings.finetune else None
        # A race must not see one class before the others.
        count = len(self.valid)
        order = shuffled(count, 0) if settings.race else torch.arange(count)
        self._order = torch.cat(list(self.valid.scoring_batches(order, count)))
        self._targets, self._classification = self.valid.targets(), data.classification
        self._reuse: tuple[Tracer, Passes, OrderedDict[Hashable, TrialResult]] | None = None
        self._why_whole = ""  # Why the latest network that could not run stage by stage did not.

    def notes(self) -> list[str]:
        if why := "`finetune` changes its weights" if self.settings.finetune else self._why_whole:
            return [f"It ran whole, without the cache of activations and fused layers: {why}"]
        return ["It ran stage by stage, with the cache of activations and fused layers"]

    def fingerprint(self) -> Fingerprint:
        return {"weights": {"their values": digest(self.weights)}}

    def shared_weights(self) -> dict[str, Tensor]:
        return self.weights

    def start(self, gpu: bool) -> None:
        super().start(gpu)
        self.weights = {name: tensor.to(self.device) for name, tensor in self.weights.items()}
        if self.calibration:
            self.calibration = self.calibration.to(self.device)
        self._reuse = None

    @without_tf32()
    def __call__(self, candidate: Candidate) -> TrialResult:
        race = Race.against(candidate.hint, len(self.valid)) if candidate.hint else None
        try:
            if not self.settings.finetune:
                return self._by_stages(candidate, race)
        except Uncacheable as reason:
            self._why_whole = str(reason)
        network = self._network(candidate.values)

        def outputs(batches: Sequence[Tensor]) -> Iterator[Any]:
            for inputs, _ in self.valid.batches(batches, self.device):
                with torch.autocast(self.device.type, enabled=self.settings.mixed_precision):
                    output = call(network, inputs)
                yield output

        def validate(size: int) -> TrialResult:
            batches = self.valid.scoring_batches(self._order, size)
            return self._validate(batches, outputs(batches), race)

        result = self.in_batches_that_fit(validate)
        return replace(result, state=to_bytes(network.state_dict())) if self._data else result

    def _by_stages(self, candidate: Candidate, race: Race | None) -> TrialResult:
        """Score with cached activations. Raises `Uncacheable` if the network must run whole."""
        if self._reuse is None or len(self._reuse[0]) > MOST_REMEMBERED:
            self._reuse = Tracer(self.probe), self._passes(), OrderedDict()
        tracer, passes, scores = self._reuse
        stages = partial(self.space.network.replay, lambda name, _: candidate.config[name])
        graph = tracer.graph(stages())
        if graph.outputs in scores:
            return scores[graph.outputs]
        try:
            batches = passes.splits[VALIDATION][1]
            result = self._validate(batches, passes.outputs(graph, stages), race, passes.join)
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                passes.free_memory()
            elif not is_layout_fault(error):
                raise
            raise Uncacheable(str(error)) from None
        if not result.pruned:
            scores[graph.outputs] = result
            if len(scores) > MOST_REMEMBERED:
                scores.popitem(last=False)
        return result

    def _passes(self) -> Passes:
        budget = self.settings.cache_bytes
        cache = Cache(default_bytes(self.device) if budget is None else budget)
        size, joint = self.batch, 0
        if self.device.type == "cuda":
            joint = min(quarter(self.device) // (GPU_BYTES_A_VALUE * self.input_values), GPU_BATCH)
            size = size if self.settings.race else max(size, joint)
        splits = {VALIDATION: (self.valid, self.valid.scoring_batches(self._order, size))}
        if self.calibration:
            batches = self._calibration_batches
            if joint and isinstance(self.calibration, Tensors):  # Others may differ in length.
                batches = joint_calibration.joined(batches, joint)
            splits[CALIBRATION] = self.calibration, batches
        return Passes(self.weights, self.device, cache, splits, self.settings.mixed_precision)

    @torch.no_grad()
    def _validate(
        self,
        batches: Sequence[Tensor],
        outputs_of_each: Iterator[Any],
        race: Race | None,
        join: Callable[[], None] = lambda: None,
    ) -> TrialResult:
        parts, right = [], torch.zeros(0, dtype=torch.bool)
        for output, rows in zip(outputs_of_each, batches, strict=True):
            parts.append(output)
            if race:
                join()
                right = torch.cat([right, self._right(each(Tensor.cpu, output), rows)])
                if race.is_lost(right):
                    break
        join()
        outputs = joined(parts, list(map(len, batches[: len(parts)])))
        outputs = each(Tensor.float, outputs) if self.settings.mixed_precision else outputs
        rows = torch.cat(list(batches[: len(parts)]))
        result = self.result(in_order_of(rows, outputs), self._targets[rows.sort().values])
        if not self.settings.race:
            return result
        metrics = result.metrics | {"images": len(rows)}
        if len(rows) == len(self._order):
            return TrialResult(metrics, extra={CORRECT: packed(self._right(outputs, self._order))})
        if race and all(x.isfinite().all() for x in tensors_in(outputs)):
            return TrialResult(metrics | {"accuracy": race.estimate(right)}, pruned=True)
        return TrialResult(metrics)  # Its accuracy is NaN, so it has failed.

    def _right(self, outputs: Any, rows: Tensor) -> Tensor:
        assert self._classification is not None
        return self._classification.right(outputs, self._targets[rows])

    def model(self, arch: Arch, state: bytes | None = None) -> nn.Module:
        if state is None:
            return standalone(self._network(arch))
        load_weights(network := self.space.build(arch).eval(), from_bytes(state))
        return standalone(network)

    @without_tf32()
    def _network(self, arch: Arch, space: Space | None = None) -> nn.Module:
        stages = (space or self.space).stages(arch)
        modules = OrderedDict((x.name, built(x, self.weights, self.device)) for x in stages)
        network = self.space.network.chained(modules)
        with seeded(0):
            lay_out(network, self.probe)
            if self._data:
                self._finetune(network, self._data)
            self._calibrate(network)
        return network

    def _finetune(self, network: nn.Module, data: Data) -> None:
        """Every candidate sees the same batches."""
        recipe = Recipe(1, lr=self.settings.finetune_lr, weight_decay=5e-5, clip=5)
        steps, count = self.settings.finetune, len(data.train)
        size = min(recipe.batch, count)
        passes = [shuffled(count, seed) for seed in range(math.ceil(steps * size / count))]
        batches = data.train.training_batches(torch.cat(passes)[: steps * size], steps)[:steps]
        NetworkTraining(network, recipe, data, self.device).epoch(data.train, batches, 0, 0)

    @cached_property
    def _calibration_batches(self) -> Sequence[Tensor]:
        assert self.calibration is not None
        rows = torch.arange(len(self.calibration))
        return self.calibration.training_batches(rows, math.ceil(len(rows) / CALIBRATION_BATCH))

    @torch.no_grad()
    def _calibrate(self, network: nn.Module) -> None:
        """Make the statistics an equal-weight mean over fixed batches. Dropout stays off."""
        norms = norms_to_calibrate(network)
        if self.calibration is None or not norms:
            return
        momenta = [norm.momentum for norm in norms]
        for norm in norms:
            start_averaging(norm)
        for inputs, _ in self.calibration.batches(self._calibration_batches, self.device):
            call(network, inputs)
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum
            norm.eval()
