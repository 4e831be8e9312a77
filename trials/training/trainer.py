"""`Train` on its worker: one network, an epoch at a time."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from raynas.errors import InputError
from raynas.goal import Goal
from raynas.isolation import copied
from raynas.networks.batch import call, cloned
from raynas.networks.divergence import Divergence
from raynas.networks.modules import copy_module
from raynas.networks.outputs import class_names_of, top_level
from raynas.networks.weight_files import from_bytes, to_bytes
from raynas.spaces.candidate import Arch, Candidate
from raynas.spaces.space import Space
from raynas.spaces.tensors import load_slices
from raynas.system.scoped import seeded
from raynas.trainables.isolated import Isolation
from raynas.trial import Job, ResumePoint, StepEvaluator, Steps
from raynas.trial_result import TrialResult
from trials.data.data import Data, shuffled
from trials.data.split import Split
from trials.training import parallel
from trials.training.channels_last import lay_out, standalone
from trials.training.distillation import Teacher
from trials.training.loop import epoch_seed
from trials.training.network import NetworkTraining, load_weights
from trials.training.quantising import quantised
from trials.training.recipe import Recipe
from trials.training.validation import Validator

SETTINGS = [field.name for field in dataclasses.fields(Recipe)]
DRY_RUN_BATCHES = 10

Batches = Sequence[Tensor]  # The rows of each.
Model = Callable[[dict[str, Any]], nn.Module]  # A user's function from a config to a network.


def recipe_of(recipe: Recipe, space: Space, candidate: Candidate) -> Recipe:
    chosen = {name: candidate.config[name] for name in SETTINGS if name in space.hyper}
    return dataclasses.replace(recipe, **chosen)


def built(model: Model, candidate: Candidate) -> nn.Module:
    """The candidate's network. Any change that `model` makes to global state is undone."""
    with contextlib.closing(Isolation(model)) as isolation, isolation.call(candidate.config) as own:
        return _own_network(model, own)


def _own_network(model: Model, config: dict[str, Any]) -> nn.Module:
    network = model(config)
    if not isinstance(network, nn.Module):
        raise InputError(f"`model` returned a {type(network).__name__}, not an nn.Module")
    return copy_module(network)  # It may be a pretrained network that is returned every time.


class Trainer(Validator, StepEvaluator):
    """Trains a candidate's network, and reports its validation metrics after each epoch.

    `build` makes the network where the space has none. Training starts from slices of
    `inherited`, if given, and ends early once the metrics meet `until`.
    """

    _refits = True  # Whether it may wait for a refit.

    def __init__(
        self,
        job: Job,
        data: Data,
        recipe: Recipe,
        build: Model | None,
        until: Goal | None,
        inherited: dict[str, Tensor] | None,
        distill: bool = False,
    ) -> None:
        family = job.space.family
        super().__init__(data := data.for_family(family) if family else data, family)
        self._distills, self._is_finalist = distill, bool(job.finish)
        self._any_step_counts = job.best_step
        self.space, self.seed, self.inherited = job.space, job.trial_seed, inherited
        self.data, self.train, self._given_valid = data, data.train, self.valid
        self.recipe, self.build, self.until = recipe, build, until
        if "lr" in job.mutated and not (self.recipe.schedule or self.recipe.milestones):
            self.recipe = dataclasses.replace(self.recipe, schedule="constant")  # PBT sets `lr`.
        self.test_split = data.test if job.final else None
        self._isolation = Isolation(self.build)

    def start(self, gpu: bool) -> None:
        super().start(gpu)
        self.train, self._given_valid = self.train.to(self.device), self.valid
        self._isolation.start()

    def close(self) -> None:
        self._isolation.close()

    def steps(self, candidate: Candidate, origin: ResumePoint) -> Steps:
        if self.build is None:
            return self._steps(candidate, candidate.config, origin)
        # The whole training is isolated, as `forward` may read a global that `model` has set.
        return self._isolation.steps(
            lambda config, _: self._steps(candidate, config, origin), candidate.config
        )

    def _steps(self, candidate: Candidate, config: dict[str, Any], origin: ResumePoint) -> Steps:
        recipe = recipe_of(self.recipe, self.space, candidate)
        seed = int(self.seed if recipe.seed is None else recipe.seed)
        seed += candidate.repeat * 7919
        with seeded(seed):
            network = self._network(candidate, config)
            teacher = self._teacher(network) if self._distills else None
            training = NetworkTraining(network, recipe, self.data, self.device, teacher)
        if origin.state:
            training.load(from_bytes(origin.state))
        steps, train = max(1, len(self.train) // recipe.batch), self._suited(self.train, network)
        for epoch in range(origin.step, recipe.epochs):
            shuffle = epoch_seed(seed, epoch)
            batches = train.training_batches(
                shuffled(len(train), shuffle), steps, 2 * parallel.size()
            )
            result = self._epoch(training, train, batches, epoch, shuffle)
            if parallel.rank():  # Only the first process validates and saves.
                yield TrialResult({})
                continue
            is_last = epoch + 1 == recipe.epochs
            result.last = is_last or bool(self.until and self.until.met_by(result.metrics))
            yield self._completed(result, training, candidate)

    def _completed(
        self, result: TrialResult, training: NetworkTraining, candidate: Candidate
    ) -> TrialResult:
        """With its state, its test scores and, in INT8, the scores of its file.

        Quantising is slow, and only a finalist is sure to reach its last epoch.
        """
        family, network = self.space.family, training.network
        state, forward = training.state(whole=not result.last), network
        may_count = result.last or self._any_step_counts
        is_int8 = family is not None and family.is_int8(candidate.config)
        if is_int8 and family and family.calibration and (may_count or not self._is_finalist):
            file, forward = quantised(network, family.calibration.quantiser, self)  # type: ignore[assignment]
            scored, state = self.scored(forward), state | file
            result.metrics, result.correct = result.metrics | scored.metrics, scored.correct
        if may_count and self.test_split is not None:
            tested = self.scored(forward, self._suited(self.test_split, network).fixed())
            result.metrics |= {f"test_{name}": value for name, value in tested.metrics.items()}
            result.correct |= {"test": tested.correct["valid"]} if tested.correct else {}
        return dataclasses.replace(result, state=to_bytes(state))

    def _suited(self, split: Split, network: nn.Module) -> Split:
        return split.like(self.valid.spec(), class_names_of(network))

    def _epoch(
        self, training: NetworkTraining, train: Split, batches: Batches, epoch: int, seed: int
    ) -> TrialResult:
        loss = training.epoch(train, batches, epoch, seed)
        result = TrialResult({}) if parallel.rank() else self.scored(training.network)
        rate = training.loop.optimizer.param_groups[0]["lr"]
        result.metrics |= {"train_loss": loss, "last_lr": rate}
        return result

    def _teacher(self, student: nn.Module) -> Teacher:
        """The uncut model, on the weights that the student starts from."""
        whole = Space(self.space.network.widest)
        original = self._built(whole, whole.largest).to(self.device)
        return Teacher(lay_out(original, self.probe), student, Divergence(self.data.class_axis))

    def _built(self, space: Space, arch: Arch) -> nn.Module:
        network = space.network.build(space.decide(arch))
        if self.inherited:
            load_slices(network, self.inherited)
        elif self._refits and space.network.calibration:
            space.network.calibration.fill(network, self.data.classes)
        return network

    def _network(self, candidate: Candidate, config: dict[str, Any]) -> nn.Module:
        if self.build:
            network = _own_network(self.build, config)
        else:
            network = self._built(self.space, candidate.values)
        network.to(self.device)
        if self.build:  # Each candidate's may have its own labels and treatment of padding.
            self.valid = self._given_valid
        return lay_out(network, self.probe_for(network))

    def model(self, arch: Arch, state: bytes | None = None) -> nn.Module:
        assert state is not None
        candidate = self.space.candidate(arch)

        def trained(config: dict[str, Any]) -> nn.Module:
            with seeded(0):
                network = self._network(candidate, config)
            load_weights(network, from_bytes(state))
            return network

        if self.build is None:
            return standalone(trained(candidate.config))
        with (
            contextlib.closing(Isolation(self.build)) as isolation,
            isolation.call(candidate.config) as config,
        ):
            network = trained(config)
            outputs = self._outputs(network)
        try:
            torch.testing.assert_close(self._outputs(network), outputs, equal_nan=True)
        except Exception:  # Its `forward` reads a global that `model` sets, so that must last.
            network = trained(copied(candidate.config))
        return standalone(network)

    def _outputs(self, network: nn.Module) -> Any:
        with seeded(0), torch.no_grad():
            return top_level(call(network, cloned(self.probe)))


class DryRunTrainer(Trainer):
    """Trains on a few batches, and gives as `seconds` what the whole epoch would take."""

    _refits = False

    def _epoch(
        self, training: NetworkTraining, train: Split, batches: Batches, epoch: int, seed: int
    ) -> TrialResult:
        few = batches[:DRY_RUN_BATCHES]
        some = self.valid.rows(torch.arange(min(len(self.valid), 500)))
        training.epoch(train, few[:2], epoch, seed)  # The first steps are slow.
        started = time.perf_counter()
        loss = training.epoch(train, few, epoch, seed)
        trained = time.perf_counter()
        metrics = self.measure(training.network, some)
        seconds = (trained - started) * len(batches) / len(few)
        seconds += (time.perf_counter() - trained) * len(self.valid) / len(some)
        self.test_split = None
        return TrialResult(metrics | {"train_loss": loss, "seconds": seconds})
