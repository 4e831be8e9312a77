"""`Train` on its worker: one network, an epoch at a time."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from raynas.errors import InputError
from raynas.isolation import copied
from raynas.networks.modules import copy_module
from raynas.networks.weight_files import from_bytes, to_bytes
from raynas.spaces.candidate import Arch, Candidate
from raynas.spaces.space import Space
from raynas.spaces.tensors import load_slices
from raynas.system.scoped import seeded
from raynas.tracking.fingerprint import digest
from raynas.trainables.isolated import Isolation
from raynas.trial import Job, ResumePoint, StepEvaluator, Steps
from raynas.trial_result import TrialResult
from trials.data.data import shuffled
from trials.training import parallel
from trials.training.channels_last import lay_out, standalone
from trials.training.loop import TrainingLoop, load_weights
from trials.training.recipe import Recipe
from trials.training.validation import Validator

if TYPE_CHECKING:
    from trials.train import Train

SETTINGS = [field.name for field in dataclasses.fields(Recipe)]
DRY_RUN_BATCHES = 10


def recipe_of(recipe: Recipe, space: Space, candidate: Candidate) -> Recipe:
    chosen = {name: candidate.config[name] for name in SETTINGS if name in space.hyper}
    return dataclasses.replace(recipe, **chosen)


def built(model: Callable[[dict[str, Any]], nn.Module], candidate: Candidate) -> nn.Module:
    """The candidate's network. Nothing else that `model` changes lasts."""
    with contextlib.closing(Isolation(model)) as isolation, isolation.call(candidate.config) as own:
        return _returned(model, own)


def _returned(model: Callable[[dict[str, Any]], nn.Module], config: dict[str, Any]) -> nn.Module:
    network = model(config)
    if not isinstance(network, nn.Module):
        raise InputError(f"`model` returned a {type(network).__name__}, not an nn.Module")
    return copy_module(network)  # It may be a pretrained network that is returned every time.


class Trainer(Validator, StepEvaluator):
    def __init__(self, trial: Train, job: Job, inherited: dict[str, Tensor] | None) -> None:
        super().__init__(trial.data)
        self.space, self.seed, self.inherited = job.space, job.trial_seed, inherited
        self.data, self.train = trial.data, trial.data.train
        self.recipe, self.build, self.until = trial.recipe, trial.model, trial.until
        if "lr" in job.mutated and not (self.recipe.schedule or self.recipe.milestones):
            self.recipe = dataclasses.replace(self.recipe, schedule="constant")  # PBT makes one.
        self.test = trial.data.test if job.final else None
        self._isolation = Isolation(self.build)

    def start(self, gpu: bool) -> None:
        super().start(gpu)
        self.train = self.train.to(self.device)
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
        with seeded(seed):
            descent = TrainingLoop(self._network(candidate, config), recipe, self.data, self.device)
        if origin.state:
            descent.load(from_bytes(origin.state))
        for epoch in range(origin.step, recipe.epochs):
            shuffle = int(digest([seed, epoch])[:8], 16)
            batches = shuffled(len(self.train), shuffle).tensor_split(
                max(1, len(self.train) // recipe.batch)
            )
            metrics = self._epoch(descent, batches, epoch, shuffle)
            if parallel.rank():  # The first process speaks for all.
                yield TrialResult({})
                continue
            last = epoch + 1 == recipe.epochs or bool(self.until and self.until.met_by(metrics))
            if last and self.test is not None:
                tested = self.measure(descent.network, self.test.fixed())
                metrics |= {f"test_{name}": value for name, value in tested.items()}
            yield TrialResult(metrics, to_bytes(descent.state(whole=not last)), last)

    def _epoch(
        self, descent: TrainingLoop, batches: Sequence[Tensor], epoch: int, seed: int
    ) -> dict[str, float]:
        loss = descent.epoch(self.train, batches, epoch, seed)
        metrics = {} if parallel.rank() else self.measure(descent.network)
        return metrics | {"train_loss": loss, "last_lr": descent.optimizer.param_groups[0]["lr"]}

    def _network(self, candidate: Candidate, config: dict[str, Any]) -> nn.Module:
        network = (
            _returned(self.build, config) if self.build else self.space.build(candidate.values)
        )
        if self.inherited:
            load_slices(network, self.inherited)
        network.to(self.device)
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
            return network(self.probe.clone())


class DryRunTrainer(Trainer):
    """Trains on a few batches, and gives as `seconds` what the whole epoch would take."""

    def _epoch(
        self, descent: TrainingLoop, batches: Sequence[Tensor], epoch: int, seed: int
    ) -> dict[str, float]:
        few, some = (
            batches[:DRY_RUN_BATCHES],
            self.valid.rows(torch.arange(min(len(self.valid), 500))),
        )
        descent.epoch(self.train, few[:2], epoch, seed)  # The first steps are slow.
        started = time.perf_counter()
        loss = descent.epoch(self.train, few, epoch, seed)
        trained = time.perf_counter()
        metrics = self.measure(descent.network, some)
        seconds = (trained - started) * len(batches) / len(few)
        seconds += (time.perf_counter() - trained) * len(self.valid) / len(some)
        self.test = None
        return metrics | {"train_loss": loss, "seconds": seconds}
