"""`Data`: training, validation and test examples, with their loss and metrics."""

import copy
import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from numbers import Real
from typing import Any, Self

import torch
from torch import Tensor, nn

from raynas.errors import InputError, listing, require_number
from raynas.networks.batch import InputSpec, check_call
from raynas.networks.outputs import class_names_of
from raynas.spaces.family import Family
from raynas.system.progress import say
from raynas.system.scoped import seeded
from raynas.tracking.fingerprint import digest
from trials.data.alignment import Aligned, Measure
from trials.data.columns import Columns
from trials.data.dataset_parts import check_class_names
from trials.data.devices import OnAnyDevice
from trials.data.hold_out import copies_in, hold_out
from trials.data.inputs import (
    check_shrunk_inputs,
    has_lengths,
    input_shape,
    pad_token_labels,
    token_loss,
)
from trials.data.reading import as_split, reread
from trials.data.split import CPU, Split
from trials.data.split import shuffled as shuffled
from trials.data.task import Binary, Classes, Classification, Regression, Task, squeezed
from trials.data.task_detection import detect

UNAUGMENTED = (
    "Make the Dataset twice, with and without its augmentation, and give other rows of each: "
    "Data(Subset(augmented, train_rows), valid=Subset(plain, valid_rows))"
)


class Data:
    """Your own examples, as torch Datasets or as pairs of tensors or arrays.

    `valid` may be a fraction, which is taken from `train`, class by class. Without `loss`, the
    task is classification; with one, it follows from the targets and from what the loss does.
    Each of `metrics` sees the outputs and targets of a whole split. `class_names`, in the order of
    the labels, go into exported files.

    Inputs may be a tuple or dict of tensors, and their lengths may vary. Costs are then for
    `length`, by default the median.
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
        length: int | None = None,
    ) -> None:
        if length is not None:
            require_number("length", length, 1, whole=True)
        self.length = length and int(length)
        _check_arguments(loss, metrics, class_names)
        splits = {"train": as_split(train, "train")}
        if not isinstance(valid, Real):
            splits["valid"] = as_split(valid, "valid").plain()
        if test is not None:
            splits["test"] = as_split(test, "test").plain()
        self.shape = input_shape(splits)
        if length is not None and not has_lengths(splits):
            raise InputError(
                "length is for inputs whose lengths vary: ragged rows, or padded ones with a mask",
                argument="length",
            )
        by_token = pad_token_labels(splits, self.shape)
        targets = _targets(splits)
        check_class_names({name: (splits[name].parts(), y) for name, y in targets.items()})
        _check_randomness(splits)

        searched = torch.cat([y for name, y in targets.items() if name != "test"])
        named = 0 if class_names is None else len(class_names)
        probed = OnAnyDevice(loss) if loss is not None else token_loss if by_token else None
        self.task = detect(searched, probed, self.shape, named)
        if isinstance(self.task, Classes):
            self.task.is_by_token = by_token and self.task.axis == -1
        listed = _listed_names(splits["train"])
        _check_labels(self.task, targets, named or len(listed))
        self.class_names = _class_names(self.task, class_names, listed, targets)
        if isinstance(self.task, Classes) and not self.task.soft:  # A class may have no example.
            self.task.outputs = len(self.class_names) or self.task.outputs
        self.classes = self.task.outputs

        self._given = loss, metrics
        self.train, self.test = splits["train"], splits.get("test")
        if isinstance(valid, Real):
            self.train, held = self.held_out(float(valid))
            self.valid = held.plain()
        else:
            self.valid = splits["valid"]
        for name, split in (("validation", self.valid), ("test", self.test)):
            if split is not None and (copies := copies_in(split, self.train)):
                say(
                    f"warning: {copies:,} of the {len(split):,} {name} examples are copies of "
                    "training examples, so their scores will be too good. Remove them from "
                    "one split"
                )

        self.loss: Measure = self.cross_entropy if loss is None else Aligned(None, loss, self.task)
        usual = {}
        if isinstance(self.task, Classification) and (loss is None or not metrics):
            usual["accuracy"] = self.task.accuracy
        if isinstance(self.task, Classification) and self.task.is_segmentation:
            usual["mean_iou"] = self.task.mean_iou
        own = {name: Aligned(name, metric, self.task) for name, metric in (metrics or {}).items()}
        self.metrics: dict[str, Measure] = {**usual, "loss": self.loss, **own}

    @cached_property
    def identity(self) -> dict[str, str]:
        """The test split is left out: no score of a search depends on it."""
        parts = {
            "training examples": self.train.digest(),
            "validation examples": self.valid.digest(),
            "training Dataset": self.train.definition,
            "validation Dataset": self.valid.definition,
        }
        measures = {"loss": digest(self._given[0]), "metrics": digest(self._given[1])}
        return self.train.settings() | {name: x for name, x in parts.items() if x} | measures

    @cached_property
    def test_identity(self) -> str:
        return "" if self.test is None else self.test.digest() + self.test.definition

    def forget_identity(self) -> None:
        """Its arrays or files may have been edited since the last search of this process."""
        if vars(self).pop("identity", None):
            vars(self).pop("test_identity", None)
            self.train, self.valid = reread(self.train), reread(self.valid)
            self.test = None if self.test is None else reread(self.test)

    @property
    def has_default_loss(self) -> bool:
        return self._given[0] is None

    @property
    def cross_entropy(self) -> Callable[..., Tensor]:
        """The default loss, which also takes `label_smoothing`."""
        assert isinstance(self.task, Classes)
        return self.task.cross_entropy

    @property
    def classification(self) -> Classification | None:
        """The task, if the metric `accuracy` is the built-in one."""
        task = self.task
        if isinstance(task, Classification) and self.metrics.get("accuracy") == task.accuracy:
            return task
        return None

    @property
    def class_axis(self) -> int | None:
        """That of a network's outputs, if they are scores of classes."""
        return self.task.axis if isinstance(self.task, Classes) else None

    def held_out(self, share: float) -> tuple[Split, Split]:
        """The training examples in two parts, of which the second has that share."""
        targets = self.train.targets()
        is_labelled = targets.ndim == 1 and not targets.is_floating_point()
        by_class = self.has_default_loss and targets.numel() == len(targets)
        by_class |= is_labelled and not isinstance(self.task, Regression)
        return hold_out(self.train, share, targets.flatten() if by_class else None)

    @property
    def inputs(self) -> InputSpec:
        """The description of a batch. Lengths are those of the validation split."""
        spec = self.valid.spec()
        return spec.at_length(self.length) if self.length else spec

    @property
    def vocabulary(self) -> int:
        """The number of token ids, if the first input holds such."""
        splits = [split for split in (self.train, self.valid, self.test) if split is not None]
        return max(split.vocabulary for split in splits)

    def fitted(self, family: Family) -> Family:
        """The family for these inputs and this task."""
        if family.pretrained:
            data = self.for_family(family)
            check_shrunk_inputs(family.input_spec, data.inputs)
            shape = family.arguments["shape"] if data.inputs.length else self.shape
            return family.fitted(shape, data.classes)
        if family.wants_vocabulary:
            family = family.given_vocabulary(self.vocabulary)
        family = family.fitted(self.shape, self.classes)
        if not (self.train.has_whole_inputs or isinstance(self.train, Columns)):
            return family if self.inputs.is_single else family.taking(self.inputs)
        with seeded(0):
            network = family.taking(self.inputs).build(lambda choice: choice.options[0]).eval()
        return family.taking(self.for_network(network).inputs)

    def for_family(self, family: Family) -> Self:
        """As the networks of a fitted family take it, and with their labels."""
        names = family.pretrained.class_names if family.pretrained else ()
        return self._like(family.inputs, names) if family.inputs else self

    def for_network(self, network: nn.Module) -> Self:
        """The same for one network in `eval` mode, which is tried on a few examples."""
        check_call(network, self.valid.example())
        return self._like(self.valid.suited(network, CPU).spec(), class_names_of(network))

    def _like(self, spec: InputSpec, class_names: Sequence[str]) -> Self:
        data = copy.copy(self)
        data.train, data.valid = (x.like(spec, class_names) for x in (self.train, self.valid))
        data.test = self.test and self.test.like(spec, class_names)
        if class_names and data.valid.label_names == class_names:
            data.class_names, data.classes = list(class_names), len(class_names)
        return data

    def check_labels(self, family: Family) -> None:
        """Refuse to score a model as it is on words that it has no label for."""
        known = family.pretrained.class_names if family.pretrained else []
        names = self.for_family(family).valid.label_names
        if known and names != known and not all(name.lstrip("-").isdecimal() for name in names):
            raise InputError(
                f"the data has the labels {listing(names)}, and the model {listing(known)}. Write "
                "the model's words or their numbers, or train it with weights=Supernet(epochs)",
                argument="weights",
            )

    def input_notes(self) -> dict[str, str]:
        """What the user of an exported file must know of its inputs and outputs."""
        names = json.dumps(self.class_names) if self.class_names else ""
        notes = {"input": self.valid.preparation(), "classes": names}
        if preprocessing := self.valid.preprocessing():
            notes["preprocessing"] = json.dumps(preprocessing)
        return {key: note for key, note in notes.items() if note}


def _check_arguments(loss: Any, metrics: Any, class_names: Any) -> None:
    if loss is not None and (isinstance(loss, type) or not callable(loss)):
        raise InputError(
            "loss: give a function of outputs and targets, such as torch.nn.MSELoss()",
            argument="loss",
        )
    if not isinstance(metrics or {}, Mapping) or not all(map(callable, (metrics or {}).values())):
        raise InputError("metrics: write {name: function of outputs and targets}")
    if class_names is not None and (
        isinstance(class_names, str) or not hasattr(class_names, "__len__")
    ):
        raise InputError("class_names: give a list of names", argument="class_names")


def _targets(splits: Mapping[str, Split]) -> dict[str, Tensor]:
    """Those of each split, in the shape of the training split's."""
    targets = {name: split.targets() for name, split in splits.items()}
    shape = tuple(targets["train"].shape[1:])
    for name, found in targets.items():
        if squeezed(found.shape[1:]) != squeezed(shape):
            raise InputError(
                f"{name} has targets of shape {tuple(found.shape[1:])}, and train of {shape}",
                argument=name,
            )
    return {name: found.reshape(len(found), *shape) for name, found in targets.items()}


def _check_randomness(splits: Mapping[str, Split]) -> None:
    """Refuse to score on examples that carry the training split's augmentation."""
    trained = {id(part.dataset) for part in splits["train"].parts()}
    if splits["train"].is_random and "valid" not in splits:
        raise InputError(
            "train gives other values each time a row is read, so a share of it would be scored "
            f"with its augmentation. {UNAUGMENTED}",
            argument="valid",
        )
    for name, split in splits.items():
        if name == "train" or not split.is_random:
            continue
        if any(id(part.dataset) in trained for part in split.parts()):
            raise InputError(
                f"{name} is cut from the same Dataset as train, which gives other values each time "
                f"a row is read, so it would be scored with its augmentation. {UNAUGMENTED}",
                argument=name,
            )
        say(f"{name} gives other values each time a row is read. It is scored on one fixed draw")


def _listed_names(train: Split) -> list[str]:
    """torchvision's data sets list their classes, which hold unless labels are mapped."""
    parts = train.parts()
    if not parts or any(part.maps_labels for part in parts):
        return []
    longest = max((part.classes for part in parts), key=len)
    numbered = {name: {label} for label, name in enumerate(longest)}.items()
    agree = all(part.labels_by_name(train.targets()).items() <= numbered for part in parts)
    return longest if agree else []


def _check_labels(task: Task, targets: Mapping[str, Tensor], named: int) -> None:
    """Refuse a label that train lacks, unless it is one of the `named` classes."""
    if not isinstance(task, Classification) or (isinstance(task, Classes) and task.soft):
        return
    known = {*targets["train"].unique().tolist(), *range(named)}
    if isinstance(task, Classes):
        known |= set(task.ignored)
    elif known <= {0, 1}:
        known |= {0, 1}
    for name, found in targets.items():
        if unknown := [f"{x:g}" for x in found.unique().tolist() if x not in known]:
            raise InputError(
                f"{name} has labels that train lacks: {listing(unknown)}. Number the classes alike "
                "in all splits. If they are classes without a training example, list all classes "
                "in class_names",
                argument=name,
            )


def _class_names(
    task: Task, given: Sequence[str] | None, listed: list[str], targets: Mapping[str, Tensor]
) -> list[str]:
    count = 2 if isinstance(task, Binary) and task.outputs == 1 else task.outputs
    if given is None:
        is_open = isinstance(task, Classes) and not task.soft and "test" in targets
        needs_more = is_open and count <= targets["test"].max() < len(listed)
        return listed if len(listed) == count or needs_more else []
    if len(given) < (count if isinstance(task, Classes) else task.outputs):
        hint = task.hint if isinstance(task, Classes) else ""
        raise InputError(
            f"class_names: give a list with a name for each of the {count} classes{hint}",
            argument="class_names",
        )
    names = list(map(str, given))
    if names != listed and sorted(names) == sorted(listed):
        raise InputError(
            f"class_names: the data set numbers these classes in another order: {listing(listed)}",
            argument="class_names",
        )
    return names


def top5(outputs: Tensor, targets: Tensor) -> float:
    if not outputs.isfinite().all():
        return float("nan")
    # Stable, so that ties fall as they do for `accuracy`.
    best = outputs.argsort(dim=1, descending=True, stable=True)[:, :5]
    return int((best == targets[:, None]).sum()) / len(targets)
