"""Training a super-net, with a checkpoint after each epoch. Finished weights are reused."""

import copy
import json
import math
import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from raynas.errors import InputError, counted
from raynas.networks.batch import Inputs
from raynas.networks.weight_files import from_bytes, to_bytes, write_weights
from raynas.spaces.candidate import Candidate
from raynas.spaces.family import Family
from raynas.spaces.tensors import is_correction
from raynas.system.progress import Bar, duration, say
from raynas.system.scoped import seeded
from raynas.tracking.fingerprint import digest
from raynas.tracking.reads import Watcher
from raynas.trial import Job, ResumePoint, StepEvaluator, Steps
from raynas.trial_result import TrialResult
from trials.data.data import Data, shuffled
from trials.data.split import Split
from trials.supernet.device_check import has_same_gradients
from trials.supernet.given_weights import FILE, refitted
from trials.supernet.methods import METHODS, Uniform
from trials.supernet.shared_weights import SharedWeights, initial_weights
from trials.supernet.store import SupernetStore
from trials.supernet.supernet import Supernet
from trials.supernet.within_limits import LimitedSampler, limits_of
from trials.training import parallel
from trials.training.loop import EpochSteps, TrainingLoop, epoch_seed, parameter_groups

WARM_UP = 0.03  # The share of all steps over which the learning rate rises.
MOMENTUM = 0.9
CLIP = 5.0
# For each key of an optimiser's state, its prefix in a checkpoint.
PREFIXES = {
    "momentum_buffer": "momentum/",
    "exp_avg": "mean/",
    "exp_avg_sq": "square/",
    "step": "step/",
}


class Training:
    """The training of a `Supernet` recipe on one space and data set.

    `ensure` runs on the driver: it finds finished weights, or else starts the workers and writes
    their checkpoints. `epochs` runs on each worker.
    """

    file = FILE
    extras: tuple[str, ...] = ()  # Tensors that the file holds beside the family's.

    def __init__(self, recipe: Supernet, data: Data, job: Job) -> None:
        self.family: Family = job.space.network
        self.recipe, self.job = recipe.settled(self.family), job
        self.data = data.for_family(self.family)
        self.seed = int(job.seed if recipe.seed is None else recipe.seed)
        self.path = job.folder / self.file
        self.steps = len(self._batches(self.data.train, 0))  # In one epoch.

    def _batches(self, train: Split, seed: int) -> Sequence[Tensor]:
        count = max(1, len(train) // self.recipe.batch)
        return train.training_batches(shuffled(len(train), seed), count, 2 * self.recipe.workers)

    @cached_property
    def _method(self) -> Uniform:
        return METHODS[str(self.recipe.method)](self.family, self.data, self._within)

    @cached_property
    def _within(self) -> LimitedSampler | None:
        return LimitedSampler(self.job) if self.recipe.within_limits else None

    @cached_property
    def settings(self) -> dict[str, str]:
        numbers = ("epochs", "batch", "lr", "weight_decay")
        settings = {name: f"{getattr(self.recipe, name):g}" for name in numbers}
        if self.recipe.optimizer != "sgd":
            settings["optimizer"] = str(self.recipe.optimizer)
        if isinstance(start := self.recipe.start, Mapping):
            pretrained = self.family.pretrained
            settings["start"] = digest(pretrained.as_first_given(start) if pretrained else start)
        if self.recipe.within_limits:
            goal = limits_of(self.job)
            sides = (sorted(side.items()) for side in (goal.at_most, goal.at_least))
            settings["the limits that it is trained within"] = digest(list(sides))
        return settings | {"method": str(self.recipe.method), "seed": str(self.seed)}

    @property
    def narrowed(self) -> dict[str, str]:
        """The options that `only` has left, of each choice that it names."""
        choices = self.family.trace.choices
        return {k: json.dumps(choices[k].labels) for k in self.family.masks if k in choices}

    @cached_property
    def store(self) -> SupernetStore:
        # Validation examples and metrics play no part in training.
        unused = ("validation", "metrics")
        data = {k: x for k, x in self.data.identity.items() if not k.startswith(unused)}
        parts = {"weights": self.settings, "space": self.family.widest.identity, "data": data}
        return SupernetStore(self.path, parts | {"only": self.narrowed}, self.job)

    def ensure(self) -> Path:
        """Leave the finished weights in the run directory, training them only if need be."""
        if not self.store.fetch():
            self._train()
        self.store.repeat_reads()
        return self.path

    def dry_run(self) -> tuple[dict[str, Tensor], float]:
        """Untrained weights, and the seconds that training would take, timed on a few steps."""
        shared, loop = self._start(may_wait=False)
        times = []
        for _ in self._epoch(shared, loop, 0):
            times.append(time.perf_counter())
            if len(times) > 40 or (len(times) > 5 and times[-1] - times[0] > 3):
                break
        times = times[len(times) // 2 - 1 :]  # The first steps build modules.
        step = (times[-1] - times[0]) / max(len(times) - 1, 1)
        weights = {name: tensor.detach().cpu() for name, tensor in shared.tensors.items()}
        return weights, max(step, 1e-6) * self.steps * self.recipe.epochs

    def _first_weights(self, may_wait: bool = True) -> dict[str, Tensor]:
        with seeded(self.seed):
            weights = self.recipe.trained(self.family) or initial_weights(self.family)
        return refitted(weights, self.family, may_wait)

    def _corrections(self, may_wait: bool = True) -> dict[str, Tensor]:
        """Those of a refit stay as they are, while the weights that they are added to learn."""
        weights = self._first_weights(may_wait) if self.family.calibration else {}
        return {name: tensor for name, tensor in weights.items() if is_correction(name)}

    def _start(
        self, saved: dict[str, Tensor] | None = None, may_wait: bool = True
    ) -> tuple[SharedWeights, TrainingLoop]:
        weights = saved or self._first_weights(may_wait)
        own = {name: weights[name].clone() for name in self.family.trace.layout.slots}
        own |= self._corrections(may_wait)
        shared = SharedWeights(self.family, own, self._device(own))
        if not shared.parameters:
            raise InputError(
                "the space's networks have no weights to train. If they are frozen, call "
                "requires_grad_(True) on the layers to train",
                argument="space",
            )
        groups, decay = parameter_groups(shared.parameters), self.recipe.weight_decay
        optimizer = (
            torch.optim.SGD(groups, 0, MOMENTUM, weight_decay=decay, nesterov=True)
            if self.recipe.optimizer == "sgd"
            else torch.optim.AdamW(groups, 0, weight_decay=decay, fused=True)
        )
        loop = TrainingLoop(
            "the super-net", shared.parameters, optimizer, shared.device, self._rate, CLIP, PREFIXES
        )
        loop.load_optimizer_state(weights)
        return shared, loop

    def _device(self, weights: dict[str, Tensor]) -> torch.device:
        """Apple's GPU trains only a super-net, and only one whose gradients there are the CPU's."""
        device, other = parallel.device_for(self.job.gpu), parallel.apples_gpu()
        if not (other and self.job.gpu and device.type == "cpu" and parallel.size() == 1):
            return device
        return other if has_same_gradients(self.family, weights, self.data, other) else device

    def _train(self) -> None:
        epochs, store = self.recipe.epochs, self.store
        done, saved = store.resume()
        state = to_bytes(saved) if done else None
        going_on = f", going on after epoch {done}" if done else ""
        say(f"Training the super-net for {counted(epochs, 'epoch')}{going_on}")
        if not done:
            self.recipe.trained(self.family, announce=True)
        started, loss = time.monotonic(), math.nan
        with Bar("Training") as bar, Watcher() as watcher:
            for step in self._steps(ResumePoint(step=done, state=state)):
                epoch, share, loss = (step.metrics[key] for key in ("epoch", "share", "loss"))
                position = f"epoch {epoch + 1}/{epochs}"
                bar.show((epoch + share) / epochs, position, f"loss {loss:.3f}")
                if step.state:
                    state = step.state
                    store.inputs.add(watcher.take())
                    write_weights(store.checkpoint, from_bytes(state), store.notes(epoch + 1))
        tensors = from_bytes(state) if state else self._start()[0].tensors
        weights = {name: tensors[name] for name in (*self.family.trace.layout.slots, *self.extras)}
        write_weights(self.path, weights | self._corrections(), store.notes(epochs))
        store.checkpoint.unlink(missing_ok=True)
        if done < epochs:
            say(f"Trained in {duration(time.monotonic() - started)}, to a loss of {loss:.3f}")

    def _steps(self, origin: ResumePoint) -> Steps:
        """The results of the remaining epochs, from workers or from this process."""
        if origin.step >= self.recipe.epochs:
            return
        job, training = self.job, copy.copy(self)
        training._within = self._within  # Its costs may need files that only the driver has.
        training.job = replace(job, launch_group=None, costs={})
        del training.store
        if job.launch_group is None:
            yield from training.epochs(origin)
            return
        with job.launch_group(job, _Worker(training), self.recipe.workers) as group:
            yield from group.steps(job.space.sample(random.Random(0)), origin)

    def epochs(self, origin: ResumePoint) -> Steps:
        """The mean loss at intervals. The last result of each epoch also has the checkpoint."""
        shared, loop = self._start(from_bytes(origin.state) if origin.state else None)
        every = max(10, self.steps // 100)
        buffers = [x for name, x in shared.tensors.items() if name not in shared.parameters]
        for epoch in range(origin.step, self.recipe.epochs):
            steps = self._epoch(shared, loop, epoch)
            for share, loss in loop.mean_losses(steps, self.steps, epoch, every, buffers):
                saves = share == 1 and parallel.rank() == 0
                state = to_bytes(shared.tensors | loop.optimizer_state()) if saves else None
                yield TrialResult({"epoch": epoch, "share": share, "loss": loss}, state)

    def _epoch(self, shared: SharedWeights, loop: TrainingLoop, epoch: int) -> EpochSteps:
        seed, train = epoch_seed(self.seed, epoch), self.data.train.to(shared.device)
        batches = self._batches(train, seed)
        backward = partial(self._backward, shared, rng=random.Random(seed))
        return loop.steps(train, batches, epoch, seed, backward)

    def _backward(
        self, shared: SharedWeights, inputs: Inputs, targets: Tensor, rng: random.Random
    ) -> Tensor:
        return self._method.backward(shared, inputs, targets, rng)

    def _rate(self, step: int, steps: int) -> float:
        """A linear warm-up times a cosine decay."""
        share = (step + 0.5) / (steps * max(self.recipe.epochs, 1))
        assert self.recipe.lr is not None
        return self.recipe.lr * min(share / WARM_UP, 1) * (1 + math.cos(math.pi * share)) / 2


@dataclass
class _Worker(StepEvaluator):
    """One process of the data-parallel group. It draws networks, and ignores the candidate."""

    training: Training

    def start(self, gpu: bool) -> None:
        self.training.job = replace(self.training.job, gpu=gpu)

    def steps(self, candidate: Candidate, origin: ResumePoint) -> Steps:
        return self.training.epochs(origin)
