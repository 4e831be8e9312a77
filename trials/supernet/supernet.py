"""`Supernet`: how to train one set of weights for every network of a space."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path

from torch import Tensor

from raynas.errors import InputError, one_of, require_number
from raynas.spaces.family import Family
from trials.supernet.given_weights import fitted, loaded
from trials.supernet.methods import METHODS
from trials.training.recipe import OPTIMIZERS, fine_tuning_rate


@dataclass(frozen=True)
class Supernet:
    """How to train the weights that all networks of a space share.

    From scratch, the defaults are `method="uniform"` and SGD. From trained weights, which are
    `start` or else those of a space from `shrink`, they are `"sandwich"` and AdamW. `seed`
    defaults to the search's. `within_limits` trains only networks that the search's limits admit.
    """

    epochs: int
    _: KW_ONLY
    method: str | None = None
    start: Path | str | Mapping[str, Tensor] | None = field(default=None, repr=False, compare=False)
    within_limits: bool = False
    workers: int = 1
    batch: int = 64
    optimizer: str | None = None
    lr: float | None = None
    weight_decay: float = 5e-5
    seed: int | None = None

    def __post_init__(self) -> None:
        require_number("epochs", self.epochs, 0, whole=True)
        require_number("workers", self.workers, 1, whole=True)
        require_number("batch", self.batch, 2 * self.workers, whole=True)
        if self.lr is not None:
            require_number("lr", self.lr, 0)
        require_number("weight_decay", self.weight_decay, 0)
        if self.seed is not None:
            require_number("seed", self.seed, 0, whole=True)
        for name, options in (("method", METHODS), ("optimizer", OPTIMIZERS)):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, one_of(name, value, options))
        if self.within_limits and self.method == "fair":
            raise InputError(
                'method="fair" trains all options equally often, which limits rule out. With '
                'within_limits, use "uniform" or "sandwich"',
                argument="within_limits",
            )
        if self.start is not None:
            object.__setattr__(self, "start", loaded(self.start, "start, which is not a path,"))

    def fine_tunes(self, family: Family) -> bool:
        return self.start is not None or family.pretrained is not None

    def settled(self, family: Family) -> "Supernet":
        """With the defaults that suit that family."""
        method, optimizer = ("sandwich", "adamw") if self.fine_tunes(family) else ("uniform", "sgd")
        optimizer = self.optimizer or optimizer
        lr = OPTIMIZERS[optimizer][0]
        if self.fine_tunes(family):
            lr = fine_tuning_rate(optimizer, has_batch_norm(family))
        lr = lr if self.lr is None else self.lr
        return replace(self, method=self.method or method, optimizer=optimizer, lr=lr)

    def trained(self, family: Family, announce: bool = False) -> dict[str, Tensor] | None:
        """The trained weights to begin from, if there are any, with a head for the family."""
        if isinstance(self.start, Mapping):
            return fitted(self.start, family, "start", self.epochs > 0, announce)
        if family.pretrained:
            return fitted(family.pretrained.weights, family, "the model", self.epochs > 0, announce)
        return None


def has_batch_norm(family: Family) -> bool:
    return any(name.endswith(".running_var") for name in family.trace.layout.slots)
