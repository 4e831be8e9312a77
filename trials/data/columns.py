"""`Columns`: a split in memory with several inputs, or with inputs whose lengths vary."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from raynas.networks.batch import Inputs, InputSpec, TensorSpec, call, each, tensors_in
from raynas.networks.outputs import class_names_of, top_level
from raynas.system.scoped import seeded
from raynas.tracking.fingerprint import digest
from trials.data.labels import model_labels
from trials.data.split import CPU, Batch, Split, laid_out, row_keys, shuffled

IGNORED = -100  # The label of a padded position, which torch's losses leave out.
POOL = 50  # So many batches' worth of shuffled examples are sorted by length together.
ROW_LENGTH = 40  # A batch of longer examples has fewer rows.
KEYED_ROWS = 1024
LENGTH_BINS = 10


@dataclass(frozen=True, eq=False)
class Column:
    """One input of every example."""

    name: str | None
    values: Tensor  # By example or, if `is_ragged`, their positions one after another.
    lengths: Tensor | None = None  # Of each example, without any padding that it came with.
    is_ragged: bool = False
    fill: int = 0  # What pads it.

    @cached_property
    def _starts(self) -> Tensor:
        assert self.lengths is not None
        return self.lengths.cumsum(0) - self.lengths

    def rows(self, indices: Tensor) -> Column:
        if self.lengths is None:
            return replace(self, values=self.values[indices])
        places, lengths = indices, self.lengths[indices]
        if self.is_ragged:
            shifts = self._starts[indices] - (lengths.cumsum(0) - lengths)
            places = shifts.repeat_interleave(lengths) + torch.arange(int(lengths.sum()))
        return replace(self, values=self.values[places], lengths=lengths)

    def batch(self, rows: Tensor, trims: bool) -> Tensor:
        """Padded to the longest of those rows. Unless it `trims`, given padding stays."""
        if self.lengths is None or not (trims or self.is_ragged):
            return self.values[rows]
        positions = torch.arange(int(self.lengths[rows].max()))
        if not self.is_ragged:
            return self.values[rows, : len(positions)]
        is_real = positions < self.lengths[rows, None]
        batch = self.values[(self._starts[rows, None] + positions) * is_real]
        batch[~is_real] = self.fill
        return batch


@dataclass(eq=False)
class Columns(Split):
    """Examples are scored in batches of one length, so no padding can change a score.

    Training batches are padded to a like length, but only for a network that has been seen to
    ignore its padding. Inputs that came padded stay so for any other.
    """

    columns: Sequence[Column]
    labels: Tensor
    mask: int | None = None  # The place of the column that is 0 where the others are padded.
    ignores_padding: bool | None = None  # Of the network. None: that has not been tried.
    label_names: Sequence[str] = ()  # Where labels came as words.
    tokenization: Mapping[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.labels)

    def rows(self, indices: Tensor) -> Split:
        columns = [column.rows(indices) for column in self.columns]
        return replace(self, columns=columns, labels=self.labels[indices])

    def batches(self, indices: Sequence[Tensor], device: torch.device) -> Iterator[Batch]:
        for rows in indices:
            inputs = self._inputs(rows, bool(self.ignores_padding))
            yield each(lambda x: laid_out(x.to(device)), inputs), self.labels[rows].to(device)

    def _inputs(self, rows: Tensor, trims: bool) -> Inputs:
        tensors = [column.batch(rows, trims) for column in self.columns]
        names = tuple(TensorSpec((), name=column.name) for column in self.columns)
        return InputSpec(names).packed(tensors)

    @property
    def _lengths(self) -> list[Tensor | None]:
        """Of each column, if they vary in its batches."""
        return [x.lengths if x.is_ragged or self.ignores_padding else None for x in self.columns]

    def _by_length(self, order: Tensor) -> list[Tensor]:
        """Groups of one length, in the order of their first rows."""
        lengths = torch.stack([x[order] for x in self._lengths if x is not None], 1)
        _, groups, sizes = lengths.unique(dim=0, return_inverse=True, return_counts=True)
        places = groups.argsort(stable=True).split(sizes.tolist())
        return [order[at] for at in sorted(places, key=lambda at: int(at[0]))]

    @property
    def _varying(self) -> Tensor | None:
        return next((lengths for lengths in self._lengths if lengths is not None), None)

    def scoring_batches(self, order: Tensor, size: int) -> Sequence[Tensor]:
        if (lengths := self._varying) is None:
            return super().scoring_batches(order, size)
        batches: list[Tensor] = []
        for rows in self._by_length(order):
            batches += rows.split(max(1, min(size, size * ROW_LENGTH // int(lengths[rows[0]]))))
        return batches

    def training_batches(self, order: Tensor, count: int, least: int = 2) -> Sequence[Tensor]:
        if (lengths := self._varying) is None:
            return super().training_batches(order, count)
        size = len(order) / count
        if self.ignores_padding:
            pools = order.split(math.ceil(POOL * size))
            rows = torch.cat([pool[lengths[pool].argsort(stable=True)] for pool in pools])
            batches = list(rows.tensor_split(count))
        else:
            groups = self._by_length(order)
            batches = [x for rows in groups for x in rows.tensor_split(math.ceil(len(rows) / size))]
            batches = [rows.repeat(math.ceil(least / len(rows))) for rows in batches]
        return [batches[place] for place in order[: len(batches)].argsort(stable=True)]

    def example(self, count: int = 2) -> Inputs:
        """Rows of about the typical length, which have padding if there is a mask."""
        if (lengths := self._varying) is None:
            return super().example(count)
        order = lengths.argsort(stable=True)
        typical = int(lengths[order[len(order) // 2]])
        rows = self._by_length((lengths == typical).nonzero()[:, 0])[0]
        rows = rows[torch.arange(count) % len(rows)]
        if self.mask is not None and count > 1:
            rows[1] = order[len(order) // 4]
        return next(self.batches([rows], CPU))[0]

    def sample(self, count: int, like: Split | None = None) -> Split:
        own, wanted = self._varying, like._varying if isinstance(like, Columns) else None
        if own is None or wanted is None:
            return super().sample(count)
        edges = wanted.double().quantile(torch.linspace(0, 1, LENGTH_BINS + 1).double()[1:-1])
        bins, wanted = torch.bucketize(own, edges), torch.bucketize(wanted, edges)
        weights = (wanted.bincount(minlength=LENGTH_BINS) + 1) / bins.bincount(
            minlength=LENGTH_BINS
        )
        # Weighted sampling without replacement (Efraimidis and Spirakis, 2006).
        uniform = (shuffled(len(self), 0).double() + 0.5) / len(self)
        rows = (uniform.log() / weights[bins]).argsort(descending=True, stable=True)[:count]
        return self.rows(rows)

    def spec(self) -> InputSpec:
        specs, axes = [], list[Tensor]()
        for place, (column, lengths) in enumerate(zip(self.columns, self._lengths, strict=True)):
            spec = TensorSpec.of(column.values, column.name)
            if lengths is not None:
                number = next((n for n, x in enumerate(axes) if x.equal(lengths)), len(axes))
                if number == len(axes):  # No earlier input has these lengths.
                    axes.append(lengths)
                rest = spec.shape if column.is_ragged else spec.shape[1:]
                spec = replace(
                    spec,
                    shape=(int(lengths.median()), *rest),
                    length=f"length_{number + 1}" if number else "length",
                    lengths=(int(lengths.min()), int(lengths.max())),
                )
            specs.append(replace(spec, values=(1, 1)) if place == self.mask else spec)
        return InputSpec(tuple(specs), bool(self.ignores_padding))

    @property
    def largest_shape(self) -> tuple[int, ...]:
        first = self.columns[0]
        if first.is_ragged and first.lengths is not None:
            return int(first.lengths.max()), *first.values.shape[1:]
        return tuple(first.values.shape[1:])

    @property
    def vocabulary(self) -> int:
        return int(self.tokenization.get("vocabulary") or self.columns[0].values.max() + 1)

    @property
    def has_token_labels(self) -> bool:
        """Whether each position has a label, and padding has `IGNORED`."""
        lengths = self.columns[0].lengths
        if lengths is None or self.labels.shape[1:2] != self.largest_shape[:1]:
            return False
        is_padding = torch.arange(self.labels.shape[1]) >= lengths[:, None]
        return bool((self.labels[is_padding] == IGNORED).all() and (self.labels == IGNORED).any())

    def with_labels_padded(self, length: int) -> Columns:
        labels = functional.pad(self.labels, (0, length - self.labels.shape[1]), value=IGNORED)
        return replace(self, labels=labels)

    def like(self, spec: InputSpec, class_names: Sequence[str] = ()) -> Split:
        split = replace(self, ignores_padding=spec.ignores_padding)
        return split._relabelled(class_names)

    def suited(self, forward: Callable[..., Any], device: torch.device) -> Split:
        split = self._relabelled(class_names_of(forward))
        if self.ignores_padding is not None or self.mask is None:
            return split
        return replace(split, ignores_padding=self._is_padding_ignored(forward, device))

    def _relabelled(self, class_names: Sequence[str]) -> Columns:
        if (labels := model_labels(self.label_names, class_names)) is None:
            return self
        return replace(self, labels=torch.tensor(labels)[self.labels], label_names=class_names)

    @torch.no_grad()
    def _is_padding_ignored(self, forward: Callable[..., Any], device: torch.device) -> bool:
        """Try the shortest row alone, and padded beside the longest."""
        assert self.mask is not None
        lengths = self.columns[self.mask].lengths
        assert lengths is not None
        rows = torch.stack([lengths.argmin(), lengths.argmax()])
        batches = self._inputs(rows, trims=False), self._inputs(rows[:1].repeat(2), trims=True)
        if tensors_in(batches[0])[self.mask].all():  # There is no padding to try.
            return False
        try:
            with seeded(0):
                outputs = [call(forward, each(lambda x: x.to(device), x)) for x in batches]
        except Exception:  # It takes one length only, or has a fault that will show in its use.
            return False
        for padded, alone in zip(*(top_level(x).values() for x in outputs), strict=True):
            if padded.shape != alone.shape and (self.labels == IGNORED).any():
                padded = padded[:, : alone.shape[1]]  # It has an output for each position.
            elif padded.shape != alone.shape and self.labels.ndim > 1:
                return False
            if padded.ndim and not _are_close(padded[0], alone[0]):
                return False
        return True

    def targets(self) -> Tensor:
        return self.labels

    def fixed(self) -> Split:
        return self

    def input_keys(self) -> Tensor:
        keys = torch.zeros(len(self), dtype=torch.long)
        for column in self.columns:
            unfilled = replace(column, fill=0)  # Zeros add nothing to a key.
            parts = torch.arange(len(self)).split(KEYED_ROWS)
            keys = keys * 1_000_003 + torch.cat([row_keys(unfilled.batch(x, False)) for x in parts])
        return keys

    def preprocessing(self) -> dict[str, Any]:
        return dict(self.tokenization)

    def preparation(self) -> str:
        if not self.tokenization:
            return ""
        name, most = self.tokenization["tokenizer"], self.tokenization["max_length"]
        return f"from the tokenizer {name or 'of the config'}, truncated to {most} tokens"

    def digest(self) -> str:
        columns = [(x.name, x.values, x.lengths, x.fill) for x in self.columns]
        return digest([columns, self.labels, list(self.label_names)])


def _are_close(padded: Tensor, alone: Tensor) -> bool:
    padded = padded[: len(alone)] if padded.ndim > 1 else padded
    if padded.shape != alone.shape:
        return False
    return bool((padded.float() - alone.float()).abs().max() <= 1e-4 * alone.float().abs().max())
