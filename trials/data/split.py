"""One split of a data set: tensors in memory, or rows of a torch `Dataset` read on demand."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from raynas.errors import InputError
from raynas.networks.input_type import input_type
from raynas.system.scoped import seeded
from raynas.tracking.fingerprint import digest
from raynas.tracking.reads import unwatched
from trials.data.dataset_parts import Part, parts_of

MOST_RESIDENT_BYTES = 2 << 30  # A larger `Dataset` is streamed.
PROBED_ROWS = 64  # Of a `Dataset`, so many are always read: to digest, and to find randomness.
KEYED_VALUES = 1 << 20  # At a time.

Batch = tuple[Tensor, Tensor]
Level = float | tuple[float, ...]  # A pixel value for all channels, or one for each.
Scale = tuple[Level, Level]  # Images stay bytes, and become (x - a) / b on use.


class Split(Dataset[Batch], ABC):
    """Examples that are read in batches of row indices. It is also a torch `Dataset`."""

    is_random = False  # Whether a user's `Dataset` gives other values at each reading.
    is_of_files = False  # Whether each example is a file.
    has_whole_inputs = False  # Whether a network may take them as indices.
    definition = ""  # A digest of the user's `Dataset` object.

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

    def input_keys(self) -> Tensor | None:
        """A number for each example, equal for equal inputs. None where that is not known."""
        return None

    def parts(self) -> list[Part]:
        """The user's `Dataset`s that it reads."""
        return []

    def typed(self, dtype: torch.dtype) -> "Split":
        """With inputs of that type, if they are whole numbers."""
        return replace(self, dtype=dtype) if self.has_whole_inputs else self  # type: ignore[type-var]

    def suited(self, forward: Callable[[Tensor], Any], device: torch.device) -> "Split":
        """With inputs of the type that `forward` takes."""
        if not self.has_whole_inputs:
            return self
        return self.typed(input_type(forward, self.typed(torch.long).example().to(device)))

    def example(self) -> Tensor:
        """Two inputs."""
        with seeded(0):
            return next(self.plain().batches([torch.arange(2) % len(self)], CPU))[0]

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
    """A split in memory. With `scale`, inputs are bytes that each batch normalises."""

    inputs: Tensor
    labels: Tensor
    scale: Scale | None = None
    dtype: torch.dtype = field(default=torch.float32, kw_only=True)  # Of the inputs in a batch.

    def __post_init__(self) -> None:
        self.has_whole_inputs = not (self.scale or self.inputs.is_floating_point())

    def __len__(self) -> int:
        return len(self.inputs)

    def rows(self, indices: Tensor) -> Split:
        return replace(self, inputs=self.inputs[indices], labels=self.labels[indices])

    def batches(self, indices: Sequence[Tensor], device: torch.device) -> Iterator[Batch]:
        for batch in indices:
            batch = batch.to(self.inputs.device, non_blocking=True)  # Or the host would wait.
            inputs = self.inputs[batch].to(device).to(self.dtype)  # A copy, to change in place.
            if self.scale:
                inputs = normalise(inputs, self.scale)
            yield laid_out(inputs), self.labels[batch].to(device)

    def targets(self) -> Tensor:
        return self.labels

    def fixed(self) -> Split:
        return self.plain()

    def input_keys(self) -> Tensor | None:
        """Only the built-in data sets have a `scale`, and they are split as they are published."""
        return None if self.scale else row_keys(self.inputs)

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
    """The rows `indices` of a user's `Dataset`, read on demand."""

    dataset: Any
    indices: Tensor
    seeded: bool = False
    labels: Tensor | None = None
    row_keys: Tensor | None = None
    is_random: bool = False
    is_of_files: bool = False
    has_whole_inputs: bool = False
    definition: str = ""
    dtype: torch.dtype = torch.float32  # Of the inputs in a batch.

    def __len__(self) -> int:
        return len(self.indices)

    def __getstate__(self) -> dict[str, Any]:
        """Masks may be as large as the images, and workers read their own."""
        is_large = self.labels is not None and self.labels.ndim > 1
        return vars(self) | ({"labels": None} if is_large else {})

    def rows(self, indices: Tensor) -> Split:
        labels, keys = (None if x is None else x[indices] for x in (self.labels, self.row_keys))
        return replace(self, indices=self.indices[indices], labels=labels, row_keys=keys)

    def read(self, indices: Sequence[Tensor], seed: int | None) -> Iterator[Batch]:
        """Inputs of the type that the `Dataset` gives. With a seed, each row has a fixed draw."""
        rows = [self.indices[batch].tolist() for batch in indices]
        dataset = self.dataset if seed is None else _Seeded(self.dataset, seed)
        batches = iter(DataLoader(dataset, batch_sampler=rows, collate_fn=_collate))
        for _ in rows:
            # The files of an `ImageFolder` have digests, so the run need not record each of them.
            with unwatched() if self.is_of_files else contextlib.nullcontext():
                inputs, targets = next(batches)
            yield inputs.float() if inputs.is_floating_point() else inputs, as_targets(targets)

    def batches(self, indices: Sequence[Tensor], device: torch.device) -> Iterator[Batch]:
        for inputs, targets in self.read(indices, 0 if self.seeded else None):
            yield laid_out(inputs.to(device).to(self.dtype)), targets.to(device)

    def _whole(self) -> Iterator[Batch]:
        return self.read(torch.arange(len(self)).split(256), 0)

    def targets(self) -> Tensor:
        if self.labels is None:
            self.labels = torch.cat([targets for _, targets in self._whole()])
        return self.labels

    def input_keys(self) -> Tensor | None:
        return self.row_keys

    def parts(self) -> list[Part]:
        return parts_of(self.dataset, self.indices)

    def fixed(self) -> Split:
        if self.example()[0].nbytes * len(self) > MOST_RESIDENT_BYTES:
            return replace(self, seeded=True)
        inputs, targets = zip(*self._whole(), strict=True)
        return Tensors(torch.cat(inputs), torch.cat(targets), dtype=self.dtype)

    def probed(self) -> Tensor:
        count = min(len(self), PROBED_ROWS)
        return torch.arange(count) * (len(self) - 1) // max(count - 1, 1)

    def digest(self) -> str:
        probed = next(self.read([self.probed()], 0))
        return digest([self.indices, self.targets(), self.row_keys, probed])


class _Seeded(Dataset[Any]):
    """Gives a row the same random augmentation every time."""

    def __init__(self, dataset: Any, seed: int) -> None:
        self.dataset, self.seed = dataset, seed

    def __getitem__(self, index: int) -> Any:
        with seeded(self.seed + index):
            return self.dataset[index]


def row_keys(inputs: Tensor) -> Tensor:
    """A 64-bit hash of each row: the sum of its numbers' bits, each times a random odd number."""
    size = inputs[0].numel()
    factors = np.random.RandomState(0).randint(2**64, size=size, dtype=np.uint64) | np.uint64(1)
    keys = []
    for rows in inputs.detach().split(max(1, KEYED_VALUES // max(size, 1))):
        if rows.is_floating_point():
            rows = (rows.float() + 0.0).view(torch.int32)  # The sum turns -0.0 into 0.0.
        keys.append(rows.cpu().reshape(len(rows), size).long().numpy().view(np.uint64) @ factors)
    return torch.from_numpy(np.concatenate(keys).view(np.int64))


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
    text = f"(pixel - {written(scale[0])}) / {written(scale[1])}"
    return f"{text} for R, G, B" if by_channel else text


def laid_out(tensor: Tensor) -> Tensor:
    """Channels-last. `.contiguous(...)` would leave one channel as it is, at twice the time."""
    return tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def as_targets(targets: Tensor) -> Tensor:
    return targets.float() if targets.is_floating_point() else targets.long()
