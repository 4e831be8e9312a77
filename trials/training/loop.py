"""The one training loop, which single networks, super-nets and `Differentiable` all run."""

import contextlib
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raynas.errors import SearchError
from raynas.networks.batch import tensors_in
from raynas.system.memory import keep_freed_blocks
from raynas.system.scoped import seeded, threads
from raynas.tracking.fingerprint import digest
from trials.data.split import Split
from trials.training import parallel

UNSCALED = torch.amp.GradScaler(enabled=False)  # It has no state, so loops can share it.
# In a step. Threads gain nothing on less, and beside a busy process they wait for each other at
# every layer. It does not depend on the load, as the number of threads changes the rounding.
MOST_MACS_ON_ONE_THREAD = 2e8


class Step(NamedTuple):
    number: int  # From 0, over all epochs.
    loss: Tensor  # Left on the device: reading it makes a GPU wait.
    weight: float  # 1, unless data-parallel processes have unequal shares of the batch.


EpochSteps = Generator[Step, None, None]


@dataclass
class TrainingLoop:
    """Steps an optimiser over batches, in one process or in a data-parallel group.

    The caller gives the forward and backward pass. `steps` does the rest of each step: the
    learning rate, gradient averaging, clipping and the update. `mean_losses` consumes those steps
    and checks for divergence. In between, a caller can add work of its own after each step.
    """

    subject: str  # What is trained, for messages.
    parameters: Mapping[str, Tensor]
    optimizer: torch.optim.Optimizer
    device: torch.device
    rate: Callable[[int, int], float]  # From a step's number and the steps in an epoch.
    clip: float | None  # The largest gradient norm.
    prefixes: Mapping[str, str]  # For each key of the optimiser's state, its checkpoint prefix.
    scaler: torch.amp.GradScaler = UNSCALED

    def steps(
        self,
        train: Split,
        batches: Sequence[Tensor],
        epoch: int,
        seed: int,
        backward: Callable[[Any, Tensor], Tensor],
    ) -> EpochSteps:
        """One step for each batch of indices. `backward(inputs, targets)` returns the loss."""
        keep_freed_blocks()
        rank, processes = parallel.rank(), parallel.size()
        own = [batch.tensor_split(processes)[rank] for batch in batches]
        parameters = list(self.parameters.values())
        is_small = _most_macs(parameters, train) * len(own[0]) < MOST_MACS_ON_ONE_THREAD
        with seeded(seed + rank), threads(1 if is_small else torch.get_num_threads()):
            for place, (inputs, targets) in enumerate(train.batches(own, self.device)):
                number = epoch * len(batches) + place
                share = len(own[place]) / len(batches[place])
                for group in self.optimizer.param_groups:
                    group["lr"] = self.rate(number, len(batches))
                # Tensors that this step does not use get no gradient, and so no weight decay.
                self.optimizer.zero_grad()
                loss = backward(inputs, targets)
                if any(parameter.grad is not None for parameter in parameters):
                    parallel.average((parameter.grad for parameter in parameters), share)
                    if self.clip:
                        self.scaler.unscale_(self.optimizer)
                        nn.utils.clip_grad_norm_(parameters, self.clip)
                    self.scaler.step(self.optimizer)
                    self.scaler.update()
                yield Step(number, loss.detach(), share * processes)

    def mean_losses(
        self, steps: EpochSteps, count: int, epoch: int, every: int, buffers: Iterable[Tensor]
    ) -> Iterator[tuple[float, float]]:
        """The share of an epoch's `count` steps that is done, and the mean loss so far.

        They come after `every` steps, and at the end, when `buffers` are averaged over processes.
        """
        total = torch.zeros((), device=self.device)
        with contextlib.closing(steps):  # After an error, that restores the random state at once.
            for done, step in enumerate(steps, 1):
                total.add_(step.loss, alpha=step.weight)
                if done % every == 0 and done < count:
                    yield done / count, self._finite(float(total) / done, epoch)
        parallel.average([total, *buffers])
        yield 1, self._finite(float(total) / count, epoch)

    def _finite(self, loss: float, epoch: int) -> float:
        if not math.isfinite(loss):
            raise SearchError(
                f"{self.subject} diverged in epoch {epoch + 1}: its loss is {loss}. Lower `lr`, "
                "and check that the inputs are normalised"
            )
        return loss

    def optimizer_state(self) -> dict[str, Tensor]:
        """Tensors only: a saved setting would overwrite what PBT has changed."""
        return {
            self.prefixes[key] + name: value
            for name, parameter in self.parameters.items()
            for key, value in self.optimizer.state.get(parameter, {}).items()
            if value is not None
        }

    def load_optimizer_state(self, state: Mapping[str, Tensor]) -> None:
        # Only a fused optimiser keeps its step counts on the device.
        step_device = self.device if self.optimizer.defaults.get("fused") else "cpu"
        for name, parameter in self.parameters.items():
            for key, prefix in self.prefixes.items():
                if (value := state.get(prefix + name)) is not None:
                    like = value.to(step_device) if key == "step" else parameter
                    self.optimizer.state[parameter][key] = torch.empty_like(like).copy_(value)


def _most_macs(parameters: Sequence[Tensor], train: Split) -> int:
    """For one example, if every weight met every pixel or token."""
    first = tensors_in(train.example(1))[0][0]
    positions = first.numel()
    if first.is_floating_point() and first.ndim:
        positions //= first.shape[0] if first.ndim != 2 else min(first.shape)
    return positions * sum(parameter.numel() for parameter in parameters)


def parameter_groups(parameters: Mapping[str, Tensor]) -> list[dict[str, Any]]:
    """Biases and the scales of norms get no weight decay."""
    return [
        {"params": [p for p in parameters.values() if p.ndim > 1]},
        {"params": [p for p in parameters.values() if p.ndim <= 1], "weight_decay": 0},
    ]


def epoch_seed(seed: int, epoch: int) -> int:
    """Each epoch has its own seed, so a resumed training gives the same weights."""
    return int(digest([seed, epoch])[:8], 16)
