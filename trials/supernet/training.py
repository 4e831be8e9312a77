"""The training of a super-net, which goes on after a kill and is done only once."""

import contextlib
import copy
import json
import math
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from raynas.errors import InputError
from raynas.networks.weight_files import from_bytes, to_bytes, write_weights
from raynas.spaces.candidate import Candidate
from raynas.spaces.family import Family
from raynas.system.progress import Bar, duration, say
from raynas.system.scoped import seeded
from raynas.tracking.fingerprint import digest
from raynas.tracking.reads import Watcher
from raynas.trial import Job, ResumePoint, StepEvaluator, Steps
from raynas.trial_result import TrialResult
from trials.data.data import Data, shuffled
from trials.supernet.methods import METHODS, Method
from trials.supernet.shared_weights import SharedWeights, device_for, initial_weights
from trials.supernet.store import SupernetStore
from trials.supernet.supernet import FILE, Supernet
from trials.supernet.within_limits import Within, limits_of
from trials.training import parallel
from trials.training.loop import decayed_and_not, finite, randomness

WARM_UP = 0.03  # The share of all steps over which the learning rate rises.
MOMENTUM = 0.9
CLIP = 5.0
# What the optimisers remember of each tensor, by its prefix in a checkpoint.
_MEMORY = {
    "momentum_buffer": "momentum/",
    "exp_avg": "mean/",
    "exp_avg_sq": "square/",
    "step": "step/",
}


class Training:
    """A recipe applied to one space and data set."""

    file = FILE
    extras: tuple[str, ...] = ()  # Tensors that the file holds beside the family's.

    def __init__(self, recipe: Supernet, data: Data, job: Job) -> None:
        self.family: Family = job.space.network
        self.recipe, self.job = recipe.settled(self.family), job
        self.data = data.for_family(self.family)
        self.seed = int(job.seed if recipe.seed is None else recipe.seed)
        self.path = job.folder / self.file
        self.steps = max(1, len(data.train) // recipe.batch)  # In one epoch.

    @cached_property
    def _method(self) -> Method:
        return METHODS[str(self.recipe.method)](self.family, self.data, self._within)

    @cached_property
    def _within(self) -> Within | None:
        return Within(self.job) if self.recipe.within_limits else None

    @cached_property
    def settings(self) -> dict[str, str]:
        numbers = ("epochs", "batch", "lr", "weight_decay")
        settings = {name: f"{getattr(self.recipe, name):g}" for name in numbers}
        if self.recipe.optimizer != "sgd":
            settings["optimizer"] = str(self.recipe.optimizer)
        if self.recipe.start is not None:
            settings["start"] = digest(self.recipe.start)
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

    def find(self) -> Path | None:
        return self.store.find()

    def ensure(self) -> Path:
        """Leave the finished weights in the run directory, training them only if need be."""
        if not self.store.fetch():
            self._train()
        self.store.repeat_reads()
        return self.path

    def dry_run(self) -> tuple[dict[str, Tensor], float]:
        """Untrained weights, and the seconds that training would take, timed on a few steps."""
        shared, optimizer = self._start()
        times = []
        for _ in self._epoch(shared, optimizer, 0):
            times.append(time.perf_counter())
            if len(times) > 40 or (len(times) > 5 and times[-1] - times[0] > 3):
                break
        times = times[len(times) // 2 - 1 :]  # The first steps build modules.
        step = (times[-1] - times[0]) / max(len(times) - 1, 1)
        weights = {name: tensor.detach().cpu() for name, tensor in shared.tensors.items()}
        return weights, max(step, 1e-6) * self.steps * self.recipe.epochs

    def _start(
        self, saved: dict[str, Tensor] | None = None
    ) -> tuple[SharedWeights, torch.optim.Optimizer]:
        with seeded(self.seed):
            weights = saved or self.recipe.trained(self.family) or initial_weights(self.family)
        own = {name: weights[name].clone() for name in self.family.trace.layout.slots}
        shared = SharedWeights(self.family, own, device_for(self.job.gpu))
        if not shared.parameters:
            raise InputError(
                "the space's networks have no weights to train. If they are frozen, call "
                "requires_grad_(True) on the layers to train",
                argument="space",
            )
        groups, decay = decayed_and_not(shared.parameters), self.recipe.weight_decay
        optimizer = (
            torch.optim.SGD(groups, 0, MOMENTUM, weight_decay=decay, nesterov=True)
            if self.recipe.optimizer == "sgd"
            else torch.optim.AdamW(groups, 0, weight_decay=decay, fused=True)
        )
        for name, parameter in shared.parameters.items():
            for key, prefix in _MEMORY.items():
                if (value := weights.get(prefix + name)) is not None:
                    like = value.to(shared.device) if key == "step" else parameter
                    optimizer.state[parameter][key] = torch.empty_like(like).copy_(value)
        return shared, optimizer

    def _train(self) -> None:
        epochs, store = self.recipe.epochs, self.store
        done, saved = store.resume()
        state = to_bytes(saved) if done else None
        going_on = f", going on after epoch {done}" if done else ""
        say(f"Training the super-net for {epochs} epoch{'s' * (epochs != 1)}{going_on}")
        if not done:
            self.recipe.trained(self.family, announce=True)
        started, loss = time.monotonic(), math.nan
        with Bar("Training") as bar, Watcher() as watcher:
            for step in self._steps(ResumePoint(step=done, state=state)) if done < epochs else ():
                epoch, share, loss = (step.metrics[key] for key in ("epoch", "share", "loss"))
                position = f"epoch {epoch + 1}/{epochs}"
                bar.show((epoch + share) / epochs, position, f"loss {loss:.3f}")
                if step.state:
                    state = step.state
                    store.inputs.add(watcher.take())
                    write_weights(store.checkpoint, from_bytes(state), store.notes(epoch + 1))
        tensors = from_bytes(state) if state else self._start()[0].tensors
        weights = {name: tensors[name] for name in (*self.family.trace.layout.slots, *self.extras)}
        write_weights(self.path, weights, store.notes(epochs))
        store.checkpoint.unlink(missing_ok=True)
        if done < epochs:
            say(f"Trained in {duration(time.monotonic() - started)}, to a loss of {loss:.3f}")

    def _steps(self, origin: ResumePoint) -> Steps:
        job, member = self.job, _Member(copy.copy(self))
        member.training._within = self._within  # Its costs may need files that only the driver has.
        member.training.job = replace(job, launch_group=None, costs={})
        del member.training.store
        here = contextlib.nullcontext(member)
        with (
            job.launch_group(job, member, self.recipe.workers) if job.launch_group else here as team
        ):
            yield from team.steps(job.space.sample(random.Random(0)), origin)

    def epochs(self, origin: ResumePoint) -> Steps:
        """The mean loss now and then and, after each epoch, all that it takes to go on."""
        shared, optimizer = self._start(from_bytes(origin.state) if origin.state else None)
        every = max(10, self.steps // 100)  # Reading the loss makes a GPU wait.
        for epoch in range(origin.step, self.recipe.epochs):
            total = torch.zeros((), device=shared.device)
            for step, last in enumerate(self._epoch(shared, optimizer, epoch), 1):
                total += last
                if step % every == 0:
                    loss = finite(float(total) / step, "the super-net", epoch)
                    yield TrialResult({"epoch": epoch, "share": step / self.steps, "loss": loss})
            statistics = (x for name, x in shared.tensors.items() if name not in shared.parameters)
            parallel.average([total, *statistics])
            loss = finite(float(total) / self.steps, "the super-net", epoch)
            memory = {
                _MEMORY[key] + name: value
                for name, parameter in shared.parameters.items()
                for key, value in optimizer.state.get(parameter, {}).items()
            }
            state = None if parallel.rank() else to_bytes(shared.tensors | memory)
            yield TrialResult({"epoch": epoch, "share": 1, "loss": loss}, state)

    def _epoch(
        self, shared: SharedWeights, optimizer: torch.optim.Optimizer, epoch: int
    ) -> Iterator[Tensor]:
        """Yield each step's loss."""
        seed = int(digest([self.seed, epoch])[:8], 16)
        rng, train = random.Random(seed), self.data.train.to(shared.device)
        batches, weights = parallel.shares(shuffled(len(train), seed).tensor_split(self.steps))
        with randomness(seed, shared.device):
            for step, (inputs, targets) in enumerate(train.batches(batches, shared.device)):
                for group in optimizer.param_groups:
                    group["lr"] = self._rate(epoch * self.steps + step)
                # Tensors that no network of this step uses get no gradient, and so no decay.
                optimizer.zero_grad()
                loss = self._method.backward(shared, inputs, targets, rng)
                if any(parameter.grad is not None for parameter in shared.parameters.values()):
                    parallel.average((p.grad for p in shared.parameters.values()), weights[step])
                    torch.nn.utils.clip_grad_norm_(shared.parameters.values(), CLIP)
                    optimizer.step()
                yield loss.detach()

    def _rate(self, step: int) -> float:
        share = (step + 0.5) / (self.steps * max(self.recipe.epochs, 1))
        assert self.recipe.lr is not None
        return self.recipe.lr * min(share / WARM_UP, 1) * (1 + math.cos(math.pi * share)) / 2


@dataclass
class _Member(StepEvaluator):
    """One of the processes that train together. It draws its own networks, not the candidate."""

    training: Training

    def start(self, gpu: bool) -> None:
        self.training.job = replace(self.training.job, gpu=gpu)

    def steps(self, candidate: Candidate, origin: ResumePoint) -> Steps:
        return self.training.epochs(origin)
