"""Gradient descent on one network, by a recipe."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from raynas.errors import InputError, SearchError
from raynas.system.scoped import seeded
from trials.data.data import Data
from trials.data.split import Split
from trials.training import parallel
from trials.training.channels_last import for_training
from trials.training.recipe import Recipe
from trials.training.regularisers import Auxiliary, droppable

WATCH_STEPS = 50  # Reading the loss makes a GPU wait.
PRIVATE = "training/"  # Before the names of tensors that only further training needs.


class TrainingLoop:
    """Trains a copy, and keeps `network` at the weights to score: the last, or their average."""

    def __init__(self, network: nn.Module, recipe: Recipe, data: Data, device: torch.device):
        self.network, self.recipe, self.data, self.device = network, recipe, data, device
        self.learner = for_training(network)
        self.parameters = {n: p for n, p in self.learner.named_parameters() if p.requires_grad}
        if not self.parameters:
            raise InputError("the network has no weights to train")
        self._heads = Auxiliary(self.learner).to(device) if recipe.auxiliary else None
        self._own = dict(self._heads.named_parameters(f"{PRIVATE}heads")) if self._heads else {}
        self.parameters |= self._own
        self._droppable = droppable(self.learner) if recipe.drop_path else []
        groups, decay = decayed_and_not(self.parameters), recipe.decay
        self.optimizer: torch.optim.Optimizer = (
            torch.optim.SGD(groups, 0, recipe.momentum, weight_decay=decay, foreach=True)
            if recipe.optimizer == "sgd"
            else torch.optim.AdamW(
                groups, 0, (float(recipe.momentum), 0.999), weight_decay=decay, foreach=True
            )
        )
        self.loss: Callable[[Tensor, Tensor], Tensor] = data.loss
        if recipe.label_smoothing:
            smoothing = recipe.label_smoothing
            self.loss = functools.partial(data.cross_entropy, label_smoothing=smoothing)
        # Only cards without bfloat16 take float16, whose gradients must be scaled.
        old = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
        self.dtype = torch.float16 if old else torch.bfloat16
        self.scaler = torch.amp.GradScaler(
            device.type, enabled=old and bool(recipe.mixed_precision)
        )
        self._pairs = list(
            zip(_tensors(network).values(), _tensors(self.learner).values(), strict=True)
        )

    def epoch(self, train: Split, batches: Sequence[Tensor], epoch: int, seed: int) -> float:
        """One step for each batch of indices. Returns the mean loss."""
        recipe, steps = self.recipe, len(batches)
        train = train.suited(self.network, self.device)
        own, weights = parallel.shares(batches)
        total = torch.zeros((), device=self.device)
        parameters = list(self.parameters.values())
        for layer in self._droppable:
            layer.drop_path = recipe.drop_path * epoch / recipe.epochs
        with randomness(seed, self.device):
            for place, (inputs, targets) in enumerate(train.batches(own, self.device)):
                step = epoch * steps + place
                for group in self.optimizer.param_groups:
                    group["lr"] = recipe.rate(step, steps)
                with torch.autocast(self.device.type, self.dtype, bool(recipe.mixed_precision)):
                    loss = self.loss(self.learner(inputs), targets)
                    extra = (
                        [self.loss(y, targets) for y in self._heads.take()] if self._heads else []
                    )
                self.optimizer.zero_grad()
                self.scaler.scale(
                    loss + recipe.auxiliary * sum(extra) if extra else loss
                ).backward()
                parallel.average((parameter.grad for parameter in parameters), weights[place])
                if recipe.clip:
                    self.scaler.unscale_(self.optimizer)
                    nn.utils.clip_grad_norm_(parameters, recipe.clip)
                self.scaler.step(self.optimizer)
                self.scaler.update()
                if recipe.ema:  # The first weights are noise, so the average starts short.
                    self._follow(1 - min(recipe.ema, (1 + step) / (10 + step)))
                total.add_(loss.detach(), alpha=weights[place] * parallel.size())
                if place % WATCH_STEPS == WATCH_STEPS - 1:
                    finite(float(total), "the network", epoch)
        parallel.average([total, *self.learner.buffers(), *self.network.buffers()])
        if not recipe.ema:
            self._follow(1.0)
        return finite(float(total) / steps, "the network", epoch)

    @torch.no_grad()
    def _follow(self, share: float) -> None:
        floats = [pair for pair in self._pairs if pair[0].is_floating_point() and share < 1]
        if floats:
            torch._foreach_lerp_([a for a, _ in floats], [b for _, b in floats], share)
        for scored, learned in self._pairs:
            if share == 1 or not scored.is_floating_point():
                scored.copy_(learned)

    def state(self, whole: bool) -> dict[str, Tensor]:
        """The network's `state_dict` and, if `whole`, all else that it takes to go on.

        No setting is saved, so none can overwrite what PBT has changed.
        """
        state = _tensors(self.network) | (self._own if whole else {})
        if whole and self.recipe.ema:
            state |= {f"{PRIVATE}last/{name}": x for name, x in _tensors(self.learner).items()}
        for name, parameter in self.parameters.items() if whole else ():
            for key, value in self.optimizer.state.get(parameter, {}).items():
                if value is not None:
                    state[f"{PRIVATE}{self.recipe.optimizer}/{key}/{name}"] = value
        return state

    @torch.no_grad()
    def load(self, state: Mapping[str, Tensor]) -> None:
        load_weights(self.network, state)
        for name, tensor in _tensors(self.learner).items():
            tensor.copy_(state.get(f"{PRIVATE}last/{name}", state[name]))
        for name in self._own.keys() & state.keys():
            self._own[name].copy_(state[name])
        prefix = f"{PRIVATE}{self.recipe.optimizer}/"
        for path, value in state.items():
            key, _, name = path.removeprefix(prefix).partition("/")
            if path.startswith(prefix) and (parameter := self.parameters.get(name)) is not None:
                like = value if key == "step" else parameter
                self.optimizer.state[parameter][key] = torch.empty_like(like).copy_(value)


def _tensors(network: nn.Module) -> dict[str, Tensor]:
    return {name: x for name, x in network.state_dict().items() if isinstance(x, Tensor)}


def load_weights(network: nn.Module, state: Mapping[str, Tensor]) -> None:
    for name, tensor in _tensors(network).items():
        if name not in state or state[name].shape != tensor.shape:
            raise InputError(
                f"the checkpoint is of another network: its {name} is missing or of another shape. "
                "Under PBT, leave choices that change the network out of `mutate`"
            )
        tensor.copy_(state[name])


def decayed_and_not(parameters: Mapping[str, Tensor]) -> list[dict[str, Any]]:
    """Biases and the scales of norms get no weight decay."""
    return [
        {"params": [p for p in parameters.values() if p.ndim > 1]},
        {"params": [p for p in parameters.values() if p.ndim <= 1], "weight_decay": 0},
    ]


@contextlib.contextmanager
def randomness(seed: int, device: torch.device) -> Iterator[None]:
    """An epoch has its own seed, so a resumed training is the same. So has each process."""
    with seeded(seed + parallel.rank()):
        if device.type == "cuda":
            torch.cuda.manual_seed(seed + parallel.rank())
        yield


def finite(loss: float, subject: str, epoch: int) -> float:
    if not math.isfinite(loss):
        raise SearchError(
            f"{subject} diverged in epoch {epoch + 1}: its loss is {loss}. Lower `lr`, and "
            "check that the inputs are normalised"
        )
    return loss
