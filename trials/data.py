"""`Data`: training, validation and test examples, with their loss and metrics."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from raynas.errors import InputError
from raynas.fingerprint import digest
from trials.split import Split, as_split

Measure = Callable[[Tensor, Tensor], Any]  # From outputs and targets to one number.


class Data:
    """Your own examples, as torch Datasets or as pairs of tensors or arrays.

    `valid` may be a fraction, which is taken from `train`, class by class. Without `loss`, the
    task is classification. Each of `metrics` sees the outputs and targets of a whole split.
    `class_names`, in the order of the labels, go into exported files.
    """

    def __init__(
        self,
        train: Any,
        valid: Any = 0.1,
        test: Any = None,
        *,
        loss: Measure | None = None,
        metrics: Mapping[str, Measure] | None = None,
        class_names: Sequence[str] | None = None,
    ) -> None:
        if not isinstance(metrics or {}, Mapping) or not all(
            map(callable, (metrics or {}).values())
        ):
            raise InputError("metrics: write {name: function of outputs and targets}")
        self.train = as_split(train, "train")
        self.test = None if test is None else as_split(test, "test").plain()
        targets = self.train.targets()
        self._labelled = not targets.is_floating_point() and targets.ndim == 1
        if loss is None and (not self._labelled or targets.min() < 0):
            raise InputError(
                "for classification, targets are whole numbers from 0, one for each example. "
                "For another task, pass loss=, such as torch.nn.functional.mse_loss"
            )
        if isinstance(valid, Real):
            self.train, self.valid = hold_out(self.train, float(valid), targets, self._labelled)
        else:
            self.valid = as_split(valid, "valid")
            targets = torch.cat([targets, self.valid.targets()])
        self.valid = self.valid.plain()
        self.shape = tuple(self.train[0][0].shape)
        for name, split in (("valid", self.valid), ("test", self.test)):
            if split is not None and split[0][0].shape != self.shape:
                found = tuple(split[0][0].shape)
                raise InputError(f"{name} has inputs of shape {found}, and train of {self.shape}")
        self.classes = int(targets.max()) + 1 if self._labelled else targets[0].numel()
        self.class_names = _class_names(class_names, train, self.classes)
        self.classes = len(self.class_names) or self.classes  # A class may have no example.
        self.loss: Measure = _Aligned(loss or functional.cross_entropy)
        usual = {"accuracy": accuracy} if self._labelled and (loss is None or not metrics) else {}
        own = {name: _Aligned(function) for name, function in (metrics or {}).items()}
        self.metrics: dict[str, Measure] = {**usual, "loss": self.loss, **own}
        self._given = loss, metrics

    @cached_property
    def identity(self) -> dict[str, str]:
        """The test split is left out: no score of a search depends on it."""
        parts = {
            "training examples": self.train.digest(),
            "validation examples": self.valid.digest(),
        }
        measures = {"loss": digest(self._given[0]), "metrics": digest(self._given[1])}
        return self.train.settings() | parts | measures

    @cached_property
    def test_identity(self) -> str:
        return "" if self.test is None else self.test.digest()

    @property
    def has_default_loss(self) -> bool:
        return self._given[0] is None

    def checked(self, outputs: Any) -> Any:
        """The outputs of a network, which is refused if they cannot be scores of the classes."""
        shape = list(getattr(outputs, "shape", ()))
        if self.has_default_loss and (len(shape) != 2 or shape[1] < self.classes):
            raise InputError(
                f"the network's output has shape {shape}, and the data needs "
                f"[batch, {self.classes}]: one score for each class",
                argument="space",
            )
        return outputs

    def input_notes(self) -> dict[str, str]:
        """What the user of an exported file must know of its inputs and outputs."""
        names = json.dumps(self.class_names) if self.class_names else ""
        notes = {"input": self.valid.preparation(), "classes": names}
        return {key: note for key, note in notes.items() if note}


def _class_names(given: Sequence[str] | None, train: Any, classes: int) -> list[str]:
    if given is None:  # torchvision's data sets list theirs, which hold unless labels are mapped.
        listed = getattr(train, "classes", None)
        mapped = getattr(train, "target_transform", None) is not None
        holds = isinstance(listed, list) and len(listed) == classes and not mapped
        return list(map(str, train.classes)) if holds else []
    if isinstance(given, str) or len(given) < classes:
        raise InputError(
            f"class_names: give a list with a name for each of the {classes} classes",
            argument="class_names",
        )
    return list(map(str, given))


class _Aligned:
    """A loss or metric that sees one output per example beside one target, not broadcast."""

    def __init__(self, function: Measure) -> None:
        self.function = function

    def __call__(self, outputs: Tensor, targets: Tensor) -> Any:
        if targets.is_floating_point() and outputs.shape == (*targets.shape, 1):
            outputs = outputs.squeeze(-1)
        return self.function(outputs, targets)


def accuracy(outputs: Tensor, targets: Tensor) -> float:
    if not outputs.isfinite().all():
        return float("nan")
    return int((outputs.argmax(1) == targets).sum()) / len(targets)


def top5(outputs: Tensor, targets: Tensor) -> float:
    if not outputs.isfinite().all():
        return float("nan")
    # Stable, so that ties fall as they do for `accuracy`.
    best = outputs.argsort(dim=1, descending=True, stable=True)[:, :5]
    return int((best == targets[:, None]).sum()) / len(targets)


def hold_out(split: Split, share: float, targets: Tensor, by_class: bool) -> tuple[Split, Split]:
    """The rest, and that share. Every search gets the same ones, whatever its seed."""
    count = round(share * len(split))
    if not (0 < share < 1 and 0 < count < len(split)):
        raise InputError(
            f"valid: {share:g} is not a fraction that leaves some of {len(split):,} examples "
            "on each side",
            argument="valid",
        )
    order = shuffled(len(split), 0)
    if by_class:
        order = order[targets[order].argsort(stable=True)]
    held = torch.zeros(len(split), dtype=torch.bool)
    held[order[((torch.arange(count).double() + 0.5) * len(split) / count).long()]] = True
    return split.rows((~held).nonzero()[:, 0]), split.rows(held.nonzero()[:, 0])


def shuffled(count: int, seed: int) -> Tensor:
    """numpy promises that `RandomState` never changes, and stored scores depend on this order."""
    return torch.from_numpy(np.random.RandomState(seed % 2**32).permutation(count))
