"""How one network is trained: the optimiser's settings, and the learning rate at each step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from raynas.errors import InputError, one_of, require_number

# The learning rate and weight decay that each has by default.
OPTIMIZERS = {"sgd": (0.1, 5e-4), "adamw": (1e-3, 0.01)}
SCHEDULES = ("cosine", "step", "constant")
LR_WITHOUT_BATCH_NORM = 1e-4  # At AdamW's usual rate, a trained transformer forgets what it knew.
DISTILLATION_LR_WITHOUT_BATCH_NORM = 3e-5  # A refitted transformer starts close to the original.


def fine_tuning_rate(optimizer: str, has_batch_norm: bool) -> float:
    """The default learning rate for weights that are trained already."""
    if optimizer == "sgd":
        return OPTIMIZERS[optimizer][0] / 10
    return OPTIMIZERS[optimizer][0] if has_batch_norm else LR_WITHOUT_BATCH_NORM


@dataclass(frozen=True)
class Recipe:
    """The arguments of `Train` that a choice of the same name can replace."""

    epochs: int
    optimizer: str = "sgd"
    lr: float | None = None
    batch: int = 64
    momentum: float = 0.9
    weight_decay: float | None = None
    schedule: str | None = None
    milestones: Sequence[float] = ()
    warmup: float = 0.0
    label_smoothing: float = 0.0
    clip: float | None = None
    ema: float = 0.0
    auxiliary: float = 0.0
    drop_path: float = 0.0
    mixed_precision: bool = False
    seed: int | None = None

    def __post_init__(self) -> None:
        require_number("epochs", self.epochs, 1, whole=True)
        require_number("batch", self.batch, 2, whole=True)
        require_number("warmup", self.warmup, 0)
        require_number("auxiliary", self.auxiliary, 0)
        for name in ("momentum", "label_smoothing", "ema", "drop_path"):
            require_number(name, getattr(self, name), 0, most=1)
        for name in ("lr", "weight_decay", "clip", "seed"):
            if (value := getattr(self, name)) is not None:
                require_number(name, value, 0, whole=name == "seed")
        object.__setattr__(self, "optimizer", one_of("optimizer", self.optimizer, OPTIMIZERS))
        if self.schedule is not None:
            object.__setattr__(self, "schedule", one_of("schedule", self.schedule, SCHEDULES))
        if not isinstance(self.milestones, list | tuple):
            raise InputError(
                "milestones: give a list of epochs, like [30, 60]", argument="milestones"
            )
        for epoch in self.milestones:
            require_number("milestones", epoch, 0)

    @property
    def decay(self) -> float:
        return OPTIMIZERS[self.optimizer][1] if self.weight_decay is None else self.weight_decay

    def rate(self, step: int, steps: int) -> float:
        """The learning rate at that step, counted from 0, where an epoch has `steps`."""
        peak = OPTIMIZERS[self.optimizer][0] if self.lr is None else self.lr
        epoch, schedule = step / steps, self.schedule or ("step" if self.milestones else "cosine")
        if epoch < self.warmup:
            return peak * min((step + 1) / steps / self.warmup, 1)
        if schedule == "cosine":
            share = (epoch - self.warmup) / (self.epochs - self.warmup)
            return peak * (1 + math.cos(math.pi * share)) / 2
        milestones = self.milestones or (self.epochs / 2, self.epochs * 3 / 4)
        return peak / 10 ** sum(epoch >= m for m in milestones) if schedule == "step" else peak
