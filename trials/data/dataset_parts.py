"""The data sets under a `Subset` or `ConcatDataset`, with their files and class names."""

import os
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from raynas.errors import InputError, suggestion
from trials.data.file_digests import digests_of


@dataclass(eq=False)
class Part:
    """Some rows of a data set that is not made of others."""

    dataset: Any
    rows: Tensor  # In `dataset`.
    places: Tensor  # Of those rows, in the whole.

    @property
    def is_folder(self) -> bool:
        """Whether it reads each row from a file, exactly as torchvision's `ImageFolder` does."""
        folder = sys.modules.get("torchvision.datasets.folder")
        reader = getattr(type(self.dataset), "__getitem__", None)
        return folder is not None and reader is folder.DatasetFolder.__getitem__

    @property
    def maps_labels(self) -> bool:
        return getattr(self.dataset, "target_transform", None) is not None

    @property
    def classes(self) -> list[str]:
        listed = getattr(self.dataset, "classes", None)
        return list(map(str, listed)) if isinstance(listed, list | tuple) else []

    def listed_targets(self) -> list[Any] | None:
        """The targets that it lists, which need not be those that it gives."""
        dataset, rows = self.dataset, self.rows.tolist()
        if self.is_folder:
            labels = [dataset.samples[row][1] for row in rows]
            return list(map(dataset.target_transform, labels)) if self.maps_labels else labels
        listed = getattr(dataset, "targets", None)
        is_list = isinstance(listed, list | tuple | np.ndarray | Tensor)
        if self.maps_labels or not is_list or len(listed) != len(dataset):  # type: ignore[arg-type]
            return None
        return [listed[row] for row in rows]  # type: ignore[index]

    def file_digests(self) -> Tensor:
        paths = [os.fspath(path) for path, _ in self.dataset.samples]
        return digests_of(os.fspath(self.dataset.root), paths)[self.rows]

    def definition(self) -> Any:
        """All that its rows depend on. A folder's files count by content, so that it may move."""
        if self.is_folder:
            return [
                getattr(self.dataset, key) for key in ("loader", "transform", "target_transform")
            ]
        return self.dataset

    def labels_by_name(self, targets: Tensor) -> dict[str, set[float]]:
        """The labels that it gives to each class, where `targets` are those of the whole."""
        classes, found = self.classes, defaultdict(set)
        if not classes or targets[0].numel() != 1:
            return {}
        labels = targets[self.places].flatten().tolist()
        if self.is_folder:
            root = os.path.join(self.dataset.root, "")
            paths = (os.fspath(self.dataset.samples[row][0]) for row in self.rows.tolist())
            names = [path.removeprefix(root).partition(os.sep)[0] for path in paths]
        elif self.maps_labels:
            return {}
        else:
            by_label: dict[Any, str] = dict(enumerate(classes))
            names = [by_label.get(label, "") for label in labels]
        for name, label in zip(names, labels, strict=True):
            found[name].add(label)
        return {name: found[name] for name in classes if name in found}


def parts_of(dataset: Any, rows: Tensor, places: Tensor | None = None) -> list[Part]:
    places = torch.arange(len(rows)) if places is None else places
    reader = getattr(type(dataset), "__getitem__", None)
    if reader is Subset.__getitem__:
        return parts_of(dataset.dataset, torch.as_tensor(dataset.indices).long()[rows], places)
    if reader is not ConcatDataset.__getitem__:
        return [Part(dataset, rows, places)]
    found, start, rows = [], 0, rows % len(dataset)
    for inner, end in zip(dataset.datasets, dataset.cumulative_sizes, strict=True):
        if (inside := (start <= rows) & (rows < end)).any():
            found += parts_of(inner, rows[inside] - start, places[inside])
        start = end
    return found


def check_class_names(splits: Mapping[str, tuple[Sequence[Part], Tensor]]) -> None:
    """Refuse data sets that number their classes differently. Each split comes with its targets."""
    trained = [name for part in splits["train"][0] for name in part.classes]
    known = set(map(folded, trained))
    first: dict[str, tuple[str, set[float]]] = {}
    owners: dict[float, tuple[str, str]] = {}
    advice = (
        "Give every split the same class folders, or map its labels with a target_transform. "
        "trials.image_folder matches classes by name"
    )
    for split, (parts, targets) in splits.items():
        for part in parts:
            where = split if len(parts) == 1 else f"a part of {split}"
            for name, labels in part.labels_by_name(targets).items():
                if known and folded(name) not in known and not part.maps_labels:
                    raise InputError(
                        f"{split} has the class {name!r}, which train lacks."
                        + suggestion(name, trained),
                        argument=split,
                    )
                other, theirs = first.setdefault(folded(name), (where, labels))
                if labels.isdisjoint(theirs):
                    raise InputError(
                        f"the class {name!r} has the label {min(labels):g} in {where}, and "
                        f"{min(theirs):g} in {other}{_lacking(part, trained, where)}. {advice}",
                        argument=split,
                    )
                if not part.maps_labels and labels == {part.classes.index(name)}:
                    other, owner = owners.setdefault(min(labels), (where, name))
                    if folded(owner) != folded(name):
                        raise InputError(
                            f"the label {min(labels):g} is the class {name!r} in {where}, and "
                            f"{owner!r} in {other}. {advice}",
                            argument=split,
                        )


def _lacking(part: Part, trained: Sequence[str], where: str) -> str:
    own = set(map(folded, part.classes))
    lacking = [name for name in trained if folded(name) not in own]
    return f", as {where} lacks the class {lacking[0]!r}" if lacking else ""


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
