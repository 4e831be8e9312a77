"""One split of a data set: tensors in memory, or rows of a torch `Dataset` read on demand."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

from raynas.errors import InputError
from raynas.fingerprint import digest
from raynas.scoped import seeded

MOST_RESIDENT_BYTES = 2 << 30  # A larger `Dataset` is streamed.
PROBED_ROWS = 64  # Of a `Dataset`, so many go into its fingerprint.

Batch = tuple[Tensor, Tensor]
Level = float | tuple[float, ...]  # A pixel value for all channels, or one for each.
Scale = tuple[Level, Level]  # Images stay bytes, and become (x - a) / b on use.


class Split(Dataset[Batch], ABC):
    """It is a `Dataset` itself, of inputs as the network takes them."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def rows(self, indices: Tensor) -> "Split": ...

    @abstractmethod
    def batches(self, indices: Sequence[Tensor], device: torch.device) -> Iterator[Batch]: ...

    @abstractmethod
    def targets(self) -> Tensor: ...

    @abstractmethod
    def fixed(self) -> "Split":
        """For scoring: the same values on every reading, in memory if they fit."""

    @abstractmethod
    def digest(self) -> str: ...

    def plain(self) -> "Split":
        """Without the augmentation that raynas adds. Unlike `fixed`, it reads nothing."""
        return self

    def settings(self) -> dict[str, str]:
        """The parts of `digest` that a message can name."""
        return {}

    def preparation(self) -> str:
        """How pixels become inputs, for whoever deploys a network. Empty if they come as given."""
        return ""

    def to(self, device: torch.device) -> "Split":
        return self

    def in_order(self, size: int, device: torch.device) -> Iterator[Batch]:
        return self.batches(torch.arange(len(self)).split(size), device)

    def __getitem__(self, index: int) -> Batch:
        inputs, targets = next(self.batches([torch.tensor([range(len(self))[index]])], CPU))
        return inputs[0], targets[0]


CPU = torch.device("cpu")


@dataclass(eq=False)
class Tensors(Split):
    inputs: Tensor
    labels: Tensor
    scale: Scale | None = None

    def __len__(self) -> int:
        return len(self.inputs)

    def rows(self, indices: Tensor) -> Split:
        return replace(self, inputs=self.inputs[indices], labels=self.labels[indices])

    def batches(self, indices: Sequence[Tensor], device: torch.device) -> Iterator[Batch]:
        for batch in indices:
            batch = batch.to(self.inputs.device, non_blocking=True)  # Or the host would wait.
            inputs = self.inputs[batch].to(device).float()  # A copy: a stage may work in place.
            if self.scale:
                inputs = normalise(inputs, self.scale)
            yield laid_out(inputs), self.labels[batch].to(device)

    def targets(self) -> Tensor:
        return self.labels

    def fixed(self) -> Split:
        return self

    def preparation(self) -> str:
        return formula(self.scale) if self.scale else ""

    def to(self, device: torch.device) -> Split:
        if device.type == "cuda" and self.inputs.nbytes > torch.cuda.mem_get_info(device)[0] / 4:
            return self
        return replace(self, inputs=self.inputs.to(device), labels=self.labels.to(device))

    def digest(self) -> str:
        return digest([self.inputs, self.labels, self.scale])


@dataclass(eq=False)
class Streamed(Split):
    dataset: Any
    indices: Tensor
    seeded: bool = False

    def __len__(self) -> int:
        return len(self.indices)

    def rows(self, indices: Tensor) -> Split:
        return replace(self, indices=self.indices[indices])

    def batches(self, indices: Sequence[Tensor], device: torch.device) -> Iterator[Batch]:
        rows = [self.indices[batch].tolist() for batch in indices]
        dataset = _Seeded(self.dataset) if self.seeded else self.dataset
        for batch in DataLoader(dataset, batch_sampler=rows, collate_fn=_collate):
            yield laid_out(batch[0].to(device).float()), _as_targets(batch[1]).to(device)

    def targets(self) -> Tensor:
        dataset, indices = self.dataset, self.indices
        while isinstance(dataset, Subset):
            indices = torch.as_tensor(dataset.indices)[indices]
            dataset = dataset.dataset
        listed = getattr(dataset, "targets", None)
        if listed is not None and getattr(dataset, "target_transform", None) is None:
            return _as_targets(_as_tensor(listed, "targets"))[indices]
        return torch.cat([targets for _, targets in self._seeded().in_order(256, CPU)])

    def _seeded(self) -> "Streamed":
        return replace(self, seeded=True)

    def fixed(self) -> Split:
        if self._seeded()[0][0].nbytes * len(self) > MOST_RESIDENT_BYTES:
            return self._seeded()
        inputs, targets = zip(*self._seeded().in_order(256, CPU), strict=True)
        return Tensors(torch.cat(inputs), torch.cat(targets))

    def digest(self) -> str:
        probed = torch.linspace(0, len(self) - 1, min(len(self), PROBED_ROWS), dtype=torch.long)
        return digest([self.indices, next(self._seeded().batches([probed], CPU))])


class _Seeded(Dataset[Any]):
    """Gives a row the same random augmentation every time."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, index: int) -> Any:
        with seeded(index):
            return self.dataset[index]


def _collate(rows: list[Any]) -> Any:
    try:
        inputs, targets = zip(*rows, strict=True)
        return tuple(torch.stack([torch.as_tensor(x) for x in part]) for part in (inputs, targets))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            "a Dataset must give (input, target) pairs of tensors or numbers, all of one shape. "
            f"Images need a transform such as ToTensor(). ({error})"
        ) from None


def normalise(images: Tensor, scale: Scale) -> Tensor:
    """In place."""
    mean, deviation = (
        torch.tensor(level).view(-1, 1, 1).to(images, non_blocking=True)
        if isinstance(level, tuple)
        else level
        for level in scale
    )
    return images.sub_(mean).div_(deviation)


def formula(scale: Scale) -> str:
    def written(level: Level) -> str:
        if isinstance(level, tuple):
            return f"[{', '.join(map(written, level))}]"
        return f"{level:g}"

    by_channel = any(isinstance(level, tuple) for level in scale)
    return "(pixel - {}) / {}".format(*map(written, scale)) + " for R, G, B" * by_channel


def laid_out(tensor: Tensor) -> Tensor:
    # `.contiguous(...)` would leave a one-channel tensor as it is, at twice the time.
    return tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _as_targets(targets: Tensor) -> Tensor:
    return targets.float() if targets.is_floating_point() else targets.long()


def _as_tensor(values: Any, name: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu()
    try:
        return torch.from_numpy(np.require(values, requirements=["C", "W"]))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must hold numbers, in rows of one shape ({error})") from None


def as_split(given: Any, name: str) -> Split:
    if isinstance(given, Split):
        return given
    if type(given) is TensorDataset:
        given = given.tensors
    split: Split
    if isinstance(given, tuple | list) and len(given) == 2:
        inputs, targets = (_as_tensor(part, name) for part in given)
        if inputs.ndim < 2 or targets.ndim < 1 or len(inputs) != len(targets):
            raise InputError(
                f"{name}: inputs of shape {list(inputs.shape)} and targets of shape "
                f"{list(targets.shape)} do not give each example its features and a target",
                argument=name,
            )
        if not (inputs.isfinite().all() and targets.isfinite().all()):
            raise InputError(f"{name} holds NaN or infinite values", argument=name)
        split = Tensors(
            inputs.float() if inputs.is_floating_point() else inputs, _as_targets(targets)
        )
    elif hasattr(given, "__getitem__") and hasattr(given, "__len__") and not _is_raw(given):
        split = Streamed(given, torch.arange(len(given)))
    else:
        raise InputError(
            f"{name}: {type(given).__name__} is neither a torch Dataset with a length nor a pair "
            "(inputs, targets) of tensors or arrays",
            argument=name,
        )
    if not len(split):
        raise InputError(f"{name} is empty", argument=name)
    return split


def _is_raw(given: Any) -> bool:
    return isinstance(given, str | dict | tuple | Tensor | np.ndarray)
