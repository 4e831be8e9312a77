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

from raynas.networks.batch import Inputs, InputSpec, each, rows_of, takes_indices, tensors_in
from raynas.system import gpu
from raynas.system.scoped import seeded
from raynas.tracking.fingerprint import digest
from raynas.tracking.reads import unwatched
from trials.data.dataset_parts import Part, parts_of
from trials.data.devices import sent
from trials.data.rows import collate

MOST_RESIDENT_BYTES = 2 << 30  # A larger `Dataset` is streamed.
PROBED_ROWS = 64  # Of a `Dataset`, so many are always read: to digest, and to find randomness.
RANGE_EXAMPLES = 32  # Made-up inputs have the range of so many real ones.
KEYED_VALUES = 1 << 20  # At a time.

Batch = tuple[Any, Tensor]  # `Inputs`, and their targets.
Level = float | tuple[float, ...]  # A pixel value for all channels, or one for each.
Scale = tuple[Level, Level]  # Images stay bytes, and become (x - a) / b on use.


class Split(Dataset[Batch], ABC):
    """Examples that are read in batches of row indices. It is also a torch `Dataset`."""

    is_random = False  # Whether a user's `Dataset` gives other values at each reading.
    is_of_files = False  # Whether each example is a file.
    has_whole_inputs = False  # Whether a network may take them as indices.
    definition = ""  # A digest of the user's `Dataset` object.
    label_names: Sequence[str] = ()  # Of labels that came as words.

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

    def spec(self) -> InputSpec:
        return InputSpec.of(self.example(RANGE_EXAMPLES))

    @property
    def largest_shape(self) -> tuple[int, ...]:
        """That of the first input, for one example."""
        return tuple(tensors_in(self.example())[0].shape[1:])

    @property
    def vocabulary(self) -> int:
        """One more than the greatest value of the first input."""
        batches = self.plain().in_order(256, CPU)
        return max(int(tensors_in(inputs)[0].max()) for inputs, _ in batches) + 1

    def like(self, spec: InputSpec, class_names: Sequence[str] = ()) -> "Split":
        """For a network that takes such inputs, and has those names for its outputs."""
        return self._typed(getattr(torch, spec.tensors[0].dtype))

    def suited(self, forward: Callable[..., Any], device: torch.device) -> "Split":
        """As `like`, for a network whose needs are found by running it."""
        if not self.has_whole_inputs:
            return self
        example: Any = self._typed(torch.long).example()
        return self._typed(
            torch.long if takes_indices(forward, example.to(device)) else torch.float
        )

    def _typed(self, dtype: torch.dtype) -> "Split":
        return replace(self, dtype=dtype) if self.has_whole_inputs else self  # type: ignore[type-var]

    def example(self, count: int = 2) -> Inputs:
        with seeded(0):
            inputs: Inputs = next(self.plain().batches([torch.arange(count) % len(self)], CPU))[0]
        return inputs

    def sample(self, count: int, like: "Split | None" = None) -> "Split":
        """Up to so many random rows, without the augmentation that raynas adds.

        Where lengths vary, they are distributed as in `like`, as far as the rows allow.
        """
        rows = self.rows(shuffled(len(self), 0)[:count]).plain()
        return replace(rows, seeded=True) if isinstance(rows, Streamed) else rows

    def plain(self) -> "Split":
        """Without the augmentation that raynas adds. Unlike `fixed`, it reads nothing."""
        return self

    def settings(self) -> dict[str, str]:
        """The parts of `digest` that a message can name."""
        return {}

    def preparation(self) -> str:
        """How pixels become inputs, for whoever deploys a network. Empty if they come as given."""
        return ""

    def preprocessing(self) -> dict[str, Any]:
        """The same as `preparation`, as JSON data."""
        return {}

    def to(self, device: torch.device) -> "Split":
        return self

    def scoring_batches(self, order: Tensor, size: int) -> Sequence[Tensor]:
        """Those rows in batches of up to that size. It may reorder them, to avoid padding."""
        return order.split(size)

    def training_batches(self, order: Tensor, count: int, least: int = 2) -> Sequence[Tensor]:
        """Those rows in `count` batches or, where lengths must be equal, more of `least` rows."""
        return order.tensor_split(count)

    def in_order(self, size: int, device: torch.device) -> Iterator[Batch]:
        return self.batches(torch.arange(len(self)).split(size), device)

    def __getitem__(self, index: int) -> Batch:
        inputs, targets = next(self.batches([torch.tensor([range(len(self))[index]])], CPU))
        return each(lambda x: x[0], inputs), targets[0]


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
            batch = sent(batch, self.inputs.device)
            inputs = sent(self.inputs[batch], device).to(self.dtype)  # A copy, to change in place.
            if self.scale:
                inputs = normalise(inputs, self.scale)
            yield laid_out(inputs), sent(self.labels[batch], device)

    def targets(self) -> Tensor:
        return self.labels

    def fixed(self) -> Split:
        return self.plain()

    def input_keys(self) -> Tensor | None:
        """Only the built-in data sets have a `scale`, and they are split as they are published."""
        return None if self.scale else row_keys(self.inputs)

    def preparation(self) -> str:
        return formula(self.scale) if self.scale else ""

    def preprocessing(self) -> dict[str, Any]:
        return {"mean": self.scale[0], "std": self.scale[1]} if self.scale else {}

    def to(self, device: torch.device) -> Split:
        if device.type == "cuda" and self.inputs.nbytes > gpu.quarter(device):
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
        batches = iter(DataLoader(dataset, batch_sampler=rows, collate_fn=collate))
        for _ in rows:
            # The files of an `ImageFolder` have digests, so the run need not record each of them.
            with unwatched() if self.is_of_files else contextlib.nullcontext():
                inputs, targets = next(batches)
            yield each(as_inputs, inputs), as_targets(targets)

    def batches(self, indices: Sequence[Tensor], device: torch.device) -> Iterator[Batch]:
        for inputs, targets in self.read(indices, 0 if self.seeded else None):
            if isinstance(inputs, Tensor):
                inputs = sent(inputs, device).to(self.dtype)
            yield each(lambda x: laid_out(sent(x, device)), inputs), sent(targets, device)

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
        example = rows_of(self.example(), slice(1))
        if not isinstance(example, Tensor) or example.nbytes * len(self) > MOST_RESIDENT_BYTES:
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


def shuffled(count: int, seed: int) -> Tensor:
    """numpy promises that `RandomState` never changes, and stored scores depend on this order."""
    return torch.from_numpy(np.random.RandomState(seed % 2**32).permutation(count))


def row_keys(inputs: Inputs) -> Tensor:
    """A 64-bit hash of each row: the sum of its numbers' bits, each times a random odd number."""
    if not isinstance(inputs, Tensor):
        inputs = features(inputs)
    size = inputs[0].numel()
    factors = np.random.RandomState(0).randint(2**64, size=size, dtype=np.uint64) | np.uint64(1)
    keys = []
    for rows in inputs.detach().split(max(1, KEYED_VALUES // max(size, 1))):
        if rows.is_floating_point():
            rows = (rows.float() + 0.0).view(torch.int32)  # The sum turns -0.0 into 0.0.
        keys.append(rows.cpu().reshape(len(rows), size).long().numpy().view(np.uint64) @ factors)
    return torch.from_numpy(np.concatenate(keys).view(np.int64))


def normalise(images: Tensor, scale: Scale) -> Tensor:
    """In place."""
    mean, deviation = (
        sent(torch.tensor(level, dtype=images.dtype).view(-1, 1, 1), images.device)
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


def features(inputs: Inputs) -> Tensor:
    """All numbers of each example in one row."""
    return torch.cat([x.reshape(len(x), -1) for x in tensors_in(inputs)], 1)


def as_inputs(inputs: Tensor) -> Tensor:
    return inputs.float() if inputs.is_floating_point() else inputs


def as_targets(targets: Tensor) -> Tensor:
    return targets.float() if targets.is_floating_point() else targets.long()
