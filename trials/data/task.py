"""The kinds of task: what a network's outputs mean, and when they are right."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils import _pytree as pytree

from raynas.errors import InputError, listing
from raynas.networks.outputs import main_output, top_level

Shape = tuple[int, ...]  # Of one example.


@dataclass(eq=False)
class Task:
    """A task that only its loss defines. It has no accuracy."""

    outputs: int  # What a space is given as `classes`.
    sample: Tensor = field(repr=False)  # A few distinct targets, to probe losses and metrics with.
    types: tuple[torch.dtype, ...]  # The dtypes that hold the targets exactly, their own first.

    @property
    def shape(self) -> Shape:
        """Of one example's target."""
        return tuple(self.sample.shape[1:])

    def batch(self, *sizes: int) -> Tensor:
        """Targets whose batch axis can be told from others: a prime that divides no other size."""
        primes = (n for n in itertools.count(5) if all(n % k for k in range(2, n)))
        count = next(n for n in primes if all(size % n for size in (*self.shape, *sizes) if size))
        return self.sample[torch.arange(count) % len(self.sample)]

    def check(self, shape: Shape) -> None:
        """Refuse a network whose outputs for one example have that shape, if they cannot fit."""

    @property
    def needed(self) -> Shape:
        """The shape of one example's outputs."""
        return self.shape

    def scores(self, outputs: Any) -> Tensor:
        """Of several outputs, the one that is named as the scores, or the only one that fits."""
        if (scores := main_output(outputs)) is not None:
            return scores
        tensors = top_level(outputs)
        fitting = [x for x in tensors.values() if squeezed(x.shape[1:]) == squeezed(self.needed)]
        if len(fitting) == 1:
            return fitting[0]
        found = listing(f"{key}: {written(tuple(x.shape[1:]))}" for key, x in tensors.items())
        raise InputError(
            f"the network returns a {type(outputs).__name__} ({found or 'no tensor'}), and the "
            f"data needs one tensor of shape {written(self.needed)}. Return a dict with that as "
            "`logits`, or give Data a loss and metrics that take what the network returns",
            argument="space",
        )

    def is_too_narrow(self, shape: Shape) -> bool:
        """Whether such outputs are wrong even if the loss takes them."""
        return False

    def good_outputs(self, targets: Tensor, shape: Shape) -> Tensor:
        """Outputs of that shape to try a function on, which suit the targets if they can."""
        size = len(targets), *shape
        if math.prod(size) == targets.numel():
            return torch.lerp(targets.float(), targets.float().mean(), 0.1).reshape(size)
        noise = torch.rand(size, generator=torch.Generator().manual_seed(0))
        return 0.05 + 0.9 * noise

    def _refuse(self, shape: Shape, needed: Shape, reason: str) -> InputError:
        return InputError(
            f"the network's output has shape {written(shape)}, and the data needs "
            f"{written(needed)}: {reason}",
            argument="space",
        )


class Regression(Task):
    """An output for each number of a target."""

    def good_outputs(self, targets: Tensor, shape: Shape) -> Tensor:
        outputs = super().good_outputs(targets, shape)
        if outputs.numel() == targets.numel():
            return outputs
        return targets.min() + outputs * (targets.max() - targets.min())

    def check(self, shape: Shape) -> None:
        if squeezed(shape) != squeezed(self.shape):
            raise self._refuse(shape, self.shape or (1,), "one output for each number of a target")


class Classification(Task):
    """A task with an accuracy."""

    def labels(self, targets: Tensor) -> Tensor:
        """The right answers: one for each example, or for each of its pixels or labels."""
        raise NotImplementedError

    def answers(self, outputs: Tensor) -> Tensor:
        raise NotImplementedError

    def counted(self, labels: Tensor) -> Tensor:
        """Which labels count towards the accuracy."""
        return torch.ones_like(labels, dtype=torch.bool)

    @property
    def has_one_answer(self) -> bool:
        """Whether each example is either right or wrong."""
        return self.labels(self.sample).ndim == 1

    @property
    def is_segmentation(self) -> bool:
        return self.labels(self.sample).ndim > 2

    def _answers_and_labels(self, outputs: Any, targets: Tensor) -> tuple[Tensor, Tensor]:
        scores, labels = batched(self.scores(outputs), len(targets)), self.labels(targets)
        self.check(tuple(scores.shape[1:]))
        counted = self.counted(labels)
        return self.answers(scores).reshape(labels.shape)[counted], labels[counted]

    def right(self, outputs: Any, targets: Tensor) -> Tensor:
        return torch.eq(*self._answers_and_labels(outputs, targets))

    def accuracy(self, outputs: Any, targets: Tensor) -> float:
        right = self.right(outputs, targets)
        if not (self.scores(outputs).isfinite().all() and len(right)):
            return math.nan
        return int(right.sum()) / len(right)

    def mean_iou(self, outputs: Any, targets: Tensor) -> float:
        """Over all pixels of a split, and the classes that its labels or the answers hold."""
        answers, labels = self._answers_and_labels(outputs, targets)
        if not (self.scores(outputs).isfinite().all() and len(labels)):
            return math.nan
        count = int(max(answers.max(), labels.max())) + 1
        both = labels[answers == labels].bincount(minlength=count)
        either = answers.bincount(minlength=count) + labels.bincount(minlength=count) - both
        is_scored = (either > 0) & self.counted(torch.arange(count))
        return float((both.double() / either)[is_scored].mean())

    def chance(self, targets: Tensor) -> tuple[float, int]:
        """The accuracy of always giving the commonest answer, and the number of answers."""
        labels = self.labels(targets)
        labels = labels[self.counted(labels)]
        return int(labels.bincount(minlength=1).max()) / max(len(labels), 1), len(labels)


@dataclass(eq=False)
class Classes(Classification):
    """A score for each class: for an example, or for each of its pixels or tokens."""

    axis: int = 1  # Of the scores.
    ignored: tuple[int, ...] = ()  # Labels that the loss leaves out.
    soft: bool = False  # Whether targets give a probability for each class, not a label.
    hint: str = ""  # For a network with too few outputs.
    is_by_token: bool = False  # Whether labels are padded to the longest example's length.

    def scores(self, outputs: Any) -> Tensor:
        scores = super().scores(outputs)
        if self.is_by_token and scores.ndim == 3 and scores.shape[1] < self.shape[0]:
            return functional.pad(scores, (0, 0, 0, self.shape[0] - scores.shape[1]))
        return scores

    def labels(self, targets: Tensor) -> Tensor:
        labels = targets.argmax(1) if self.soft else targets.long()
        return labels.reshape(len(labels), *squeezed(labels.shape[1:]))

    def answers(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(self.axis)

    def counted(self, labels: Tensor) -> Tensor:
        return ~torch.isin(labels, torch.tensor(self.ignored, dtype=torch.long))

    @property
    def has_one_answer(self) -> bool:
        return super().has_one_answer and not self.ignored

    @property
    def _places(self) -> Shape:
        return squeezed(self.shape[1:] if self.soft else self.shape)

    def _parts(self, shape: Shape) -> tuple[int, Shape]:
        """The number of scores in outputs of that shape, and the places that they are for."""
        if not shape:
            return 1, ()
        if self.axis == 1:
            return shape[0], squeezed(shape[1:])
        return shape[-1], squeezed(shape[:-1])

    @property
    def needed(self) -> Shape:
        return (self.outputs, *self._places) if self.axis == 1 else (*self._places, self.outputs)

    def is_too_narrow(self, shape: Shape) -> bool:
        scores, places = self._parts(shape)
        return places == self._places and scores < self.outputs

    def check(self, shape: Shape) -> None:
        scores, places = self._parts(shape)
        if places == self._places and scores >= self.outputs:
            return
        reason = "one score for each class" + (" at each place of a target" if self._places else "")
        if self.is_too_narrow(shape) and (scores, self.outputs) == (1, 2):
            reason += ". For one logit, give Data loss=torch.nn.BCEWithLogitsLoss()"
        elif self.is_too_narrow(shape):
            reason += self.hint
        raise self._refuse(shape, self.needed, reason)

    def good_outputs(self, targets: Tensor, shape: Shape) -> Tensor:
        scores, places = self._parts(shape)
        if not shape or places != self._places:
            return super().good_outputs(targets, shape)
        chosen = self.labels(targets).remainder(scores).unsqueeze(self.axis)
        size = list(chosen.shape)
        size[self.axis] = scores
        outputs = torch.full(size, 0.1 / max(scores - 1, 1)).scatter_(self.axis, chosen, 0.9)
        return outputs.reshape(len(targets), *shape)

    def _check_tokens(self, scores: Tensor, targets: Tensor) -> None:
        """Only padding may lack scores. Otherwise the axes are swapped, or tokens were pooled."""
        if scores.ndim == 3 and self.counted(targets[:, scores.shape[1] :].cpu()).any():
            reason = "scores for each token, with the classes on the last axis"
            raise self._refuse(tuple(scores.shape[1:]), self.needed, reason)

    def cross_entropy(self, outputs: Any, targets: Tensor, label_smoothing: float = 0.0) -> Tensor:
        """The default loss."""
        if self.is_by_token:
            self._check_tokens(super().scores(outputs), targets)
        outputs = batched(self.scores(outputs), len(targets))
        self.check(tuple(outputs.shape[1:]))
        scores = outputs.transpose(1, 2) if self.is_by_token else outputs.reshape(len(outputs), -1)
        return functional.cross_entropy(
            scores, self.labels(targets), label_smoothing=label_smoothing
        )


@dataclass(eq=False)
class Binary(Classification):
    """A yes or no for each number of a target: one logit, several labels, or a mask of two."""

    threshold: float = 0.0  # 0 for logits, and 0.5 for probabilities.

    def labels(self, targets: Tensor) -> Tensor:
        return (targets > 0).long().reshape(len(targets), *squeezed(self.shape))

    def answers(self, outputs: Tensor) -> Tensor:
        return (outputs > self.threshold).long()

    def check(self, shape: Shape) -> None:
        if squeezed(shape) not in (squeezed(self.shape), (math.prod(self.shape),)):
            reason = "its loss takes one output for each yes or no of a target"
            raise self._refuse(shape, self.shape or (1,), reason)

    def good_outputs(self, targets: Tensor, shape: Shape) -> Tensor:
        if math.prod(shape) != math.prod(self.shape):
            return super().good_outputs(targets, shape)
        return (self.threshold + torch.where(targets > 0, 0.4, -0.4)).reshape(len(targets), *shape)

    def chance(self, targets: Tensor) -> tuple[float, int]:
        labels = self.labels(targets)
        shares = labels.double().mean(0)  # Each of several labels has its own commonest answer.
        return float(torch.maximum(shares, 1 - shares).mean()), labels.numel()


def batched(outputs: Tensor, examples: int) -> Tensor:
    """The outputs of so many examples, which are refused unless they have a row for each."""
    if outputs.shape[:1] == (examples,):
        return outputs
    if examples == 1:  # The network's `squeeze()` took the batch axis too.
        return outputs.unsqueeze(0)
    raise InputError(
        f"for {examples} examples, the network's output has shape {list(outputs.shape)}. Its first "
        "axis must be the batch",
        argument="space",
    )


def joined(parts: Sequence[Any], counts: Sequence[int]) -> Any:
    """The outputs of several batches as those of one, on the CPU. Shorter ones get zeros.

    Any further output that has no row for each example, such as an LSTM's state, becomes None.
    """
    scores = main_output(parts[0])

    def join(*leaves: Any) -> Any:
        if not isinstance(leaves[0], Tensor):
            return None  # Such as a cache of keys and values.
        pairs = list(zip(leaves, counts, strict=True))
        if leaves[0] is not scores:
            if not any(x.ndim for x in leaves):  # Such as a further loss.
                return sum(x.cpu() * count for x, count in pairs) / sum(counts)
            if any(count > 1 and x.shape[:1] != (count,) for x, count in pairs):
                return None
        return torch.cat(_padded_alike(list(map(batched, leaves, counts)))).cpu()

    return pytree.tree_map(join, *parts)


def _padded_alike(batches: list[Tensor]) -> list[Tensor]:
    if len({x.shape[1:] for x in batches}) == 1:
        return batches
    shape = [max(sizes) for sizes in zip(*(x.shape[1:] for x in batches), strict=True)]
    padded = [x.new_zeros(len(x), *shape) for x in batches]
    for whole, batch in zip(padded, batches, strict=True):
        whole[tuple(map(slice, batch.shape))] = batch
    return padded


def squeezed(shape: Sequence[int]) -> Shape:
    return tuple(size for size in shape if size != 1)


def written(shape: Shape) -> str:
    return f"[{', '.join(map(str, ['batch', *shape]))}]"
