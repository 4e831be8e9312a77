"""Deciding the task from the targets, and from what the loss does on trial outputs."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from raynas.errors import InputError, listing
from trials.data.alignment import Broadcast, Measure, differ, find_layout
from trials.data.task import Binary, Classes, Regression, Shape, Task, squeezed, written

SAMPLE_ROWS = 5
MOST_SCORES = 1 << 26  # In one example's outputs. Past that, whole numbers are not labels.
QUICK_SCORES = 1 << 22
MOST_UNUSED_CLASSES = 1001  # A few images may be scored on all of ImageNet's classes.
UNLABELLED = 255  # How most masks mark a pixel that has no class.

Probe = Callable[[Tensor, Tensor], float]  # The loss, or NaN where it fails.


def detect(targets: Tensor, loss: Measure | None, inputs: Shape, named: int) -> Task:
    """`inputs` is the shape of one input, and `named` the number of class names."""
    is_whole = not targets.is_floating_point() or bool((targets == targets.round()).all())
    types = (targets.dtype, torch.float32, *([torch.long] if is_whole else []))
    task = Task(_channels(targets, inputs), _sample(targets), tuple(dict.fromkeys(types)))
    labels = [int(label) for label in targets.unique().tolist()] if is_whole else []
    if loss is None:
        return _default(task, labels, named, len(targets))
    is_binary = set(labels) <= {0, 1} or set(labels) <= {-1, 1}
    if found := _probabilities(task, targets, loss, bool(labels) and is_binary):
        return found
    regression = Regression(task.outputs, task.sample, _floats_first(task))
    if not labels or (not is_binary and _is_distance(task, loss)):
        return regression if _takes(task, loss, task.shape) else task
    if found := _classes(task, labels, loss, named):
        return found
    if is_binary and (binary := _binary(task, min(labels[0], 0), loss)):
        return binary
    if _takes(task, loss, task.shape) and (task.shape or not _takes(task, loss, (3,))):
        return regression
    if task.shape == () and not targets.is_floating_point():  # As for a loss on embeddings.
        return replace(task, outputs=max(labels[-1] + 1, named, 1))
    return task


def _channels(targets: Tensor, inputs: Shape) -> int:
    """The channels of a target that is an image, as the inputs are. Else all of its numbers."""
    shape = tuple(targets.shape[1:])
    if len(inputs) >= 3 and len(shape) == len(inputs):
        return shape[0]
    return 1 if len(inputs) >= 3 and shape == inputs[1:] else math.prod(shape)


def _sample(targets: Tensor) -> Tensor:
    """Rows from the least to the greatest, which differ if any do."""
    rows = targets.reshape(len(targets), -1)
    rows = rows[:, :: max(1, rows.shape[1] // 256)].double()
    sums, order = (rows @ torch.linspace(1, 2, rows.shape[1], dtype=torch.double)).sort()
    distinct = order[torch.cat([torch.tensor([True]), sums.diff() != 0])]
    places = torch.linspace(0, len(distinct) - 1, min(len(distinct), SAMPLE_ROWS)).double()
    return targets[distinct[places.round().long().clamp_max(len(distinct) - 1)]]


def _floats_first(task: Task) -> tuple[torch.dtype, ...]:
    """Some of torch's losses take whole numbers going forward, and then fail going backward."""
    return tuple(dict.fromkeys([torch.float32, *task.types]))


def _filled(like: Tensor, values: list[int]) -> Tensor:
    """Targets of that shape and type, which hold the values by turns."""
    places = torch.arange(like[0].numel()) + torch.arange(len(like))[:, None]
    return torch.tensor(values)[places % len(values)].reshape(like.shape).to(like.dtype)


def _probe(task: Task, loss: Measure, outputs: Tensor, targets: Tensor) -> Probe | None:
    """The loss on outputs of that shape, if it takes them without broadcasting."""
    try:
        layout = find_layout(loss, outputs, targets, task.types)
    except Broadcast:
        return None
    if layout is None:
        return None

    def probe(outputs: Tensor, targets: Tensor) -> float:
        value = layout.value(loss, outputs, targets)
        return math.nan if value is None else value

    return probe


def _takes(task: Task, loss: Measure, shape: Shape) -> bool:
    targets = task.batch(*shape)
    return _probe(task, loss, task.good_outputs(targets, shape), targets) is not None


def _below(low: float, high: float) -> bool:
    return low < high and differ(low, high)


def _default(task: Task, labels: list[int], named: int, examples: int) -> Classes:
    if squeezed(task.shape):
        raise InputError(
            f"targets of shape {written(task.shape)} can mean several tasks, so pass loss=: "
            "torch.nn.CrossEntropyLoss() for masks or one-hot labels, BCEWithLogitsLoss() for "
            "several labels, or MSELoss() for regression",
            argument="loss",
        )
    is_float = task.sample.is_floating_point()
    if not labels or labels[0] < 0 or (is_float and labels[-1] > 1):
        found = f"include {labels[0]}" if labels and labels[0] < 0 else "are floats"
        raise InputError(
            f"the targets {found}. For classification, give whole numbers from 0, of an integer "
            "type. For another task, pass loss=, such as torch.nn.functional.mse_loss",
            argument="loss",
        )
    if labels[-1] >= max(examples, named, MOST_UNUSED_CLASSES):
        raise InputError(
            f"the targets run to {labels[-1]:,}, which makes more classes than examples. For "
            "regression, pass loss=, such as torch.nn.functional.mse_loss. For classification, "
            "number the classes from 0 without gaps, or list them all in class_names",
            argument="loss",
        )
    return Classes(max(labels[-1] + 1, named), task.sample, task.types, hint=_hint(labels))


def _hint(labels: list[int]) -> str:
    if len(labels) == labels[-1] + 1:
        return ""
    return f". The labels are {listing(labels, 6)}; number them from 0, without gaps"


def _probabilities(task: Task, targets: Tensor, loss: Measure, is_binary: bool) -> Classes | None:
    """Targets that are one-hot, or are probabilities under a loss that takes a softmax."""
    if not task.shape or task.shape[0] < 2 or targets.min() < 0:
        return None
    if not ((targets.sum(1) - 1).abs() < 1e-3).all():
        return None
    found = Classes(task.shape[0], task.sample, _floats_first(task), soft=True)
    batch = task.batch()
    right = found.good_outputs(batch, task.shape)
    probe = _probe(task, loss, right, batch)
    if probe is None or not _below(value := probe(right, batch), probe(right.roll(1, 1), batch)):
        return None
    return found if is_binary or not differ(value, probe(right + 1, batch)) else None


def _is_distance(task: Task, loss: Measure) -> bool:
    """Whether the loss is least where outputs equal targets."""
    targets = task.batch()
    exact = targets.float()
    probe, step = _probe(task, loss, exact, targets), 1 + exact.abs() / 2
    return probe is not None and all(
        _below(probe(exact, targets), probe(exact + move, targets)) for move in (step, -step)
    )


def _classes(task: Task, labels: list[int], loss: Measure, named: int) -> Classes | None:
    """The fewest classes for which the loss takes scores, and ignores all other labels."""
    if task.sample.is_floating_point() and len(task.shape) == 1 and task.shape != (1,):
        task = replace(task, types=(torch.float32,))  # Rows of floats are no sequences of labels.
    counts = {max(label + 1, named, 2) for label in labels[-2:]}
    unusable: list[int] = []
    for count in sorted(counts):
        if count * math.prod(task.shape) > MOST_SCORES:
            break
        if not (scored := _scores(task, labels, loss, count)):
            continue
        found, probe = scored
        outside = [label for label in labels if not 0 <= label < count]
        # Where trying each label would be slow, only the ends are tried: ignored ones lie there.
        is_quick = len(labels) * count * math.prod(task.shape) <= QUICK_SCORES
        ends = {*outside[:SAMPLE_ROWS], *labels[:2], labels[-1]}
        suspects = labels if is_quick and len(labels) <= UNLABELLED else sorted(ends)
        ignored = tuple(label for label in suspects if _is_ignored(found, probe, label))
        unusable = [label for label in outside if label not in ignored]
        if not unusable:
            kept = [label for label in labels if label not in outside]
            return replace(found, ignored=ignored, hint=_hint(kept or [0]))
        if unusable == [UNLABELLED] and squeezed(task.shape) and count < UNLABELLED:
            break
    if unusable and (unusable[0] < 0 or unusable == [UNLABELLED]):
        raise InputError(
            f"the targets hold the label {unusable[0]}, which the loss does not ignore. If it "
            f"marks what has no class, pass loss=torch.nn.CrossEntropyLoss(ignore_index="
            f"{unusable[0]}). If it is a class, number the classes from 0, without gaps",
            argument="loss",
        )
    return None


def _scores(
    task: Task, labels: list[int], loss: Measure, count: int
) -> tuple[Classes, Probe] | None:
    """The task, if the loss is least where the labelled one of `count` scores is the highest."""
    inside = [label for label in labels if 0 <= label < count]
    targets = _filled(task.batch(count), inside[-3:] if len(inside) > 1 else [0, 1])
    found = []
    for axis in (1, -1) if squeezed(task.shape) else (1,):
        classes = Classes(count, task.sample, task.types, axis)
        right = classes.good_outputs(targets, classes.needed)
        if probe := _probe(task, loss, right, targets):
            value = probe(right, targets)
            if all(_below(value, probe(right.roll(by, axis), targets)) for by in (1, -1)):
                found.append((value, classes, probe))
    return min(found, key=lambda entry: entry[0])[1:] if found else None


def _is_ignored(task: Classes, probe: Probe, label: int) -> bool:
    """Whether the loss stays the same when the scores change wherever that label is."""
    targets = _filled(task.batch(task.outputs), [label, 0, 1])
    outputs = task.good_outputs(targets, task.needed)
    there = (task.labels(targets) == label).unsqueeze(task.axis)
    before = probe(outputs, targets)
    after = probe(torch.where(there, outputs.roll(1, task.axis), outputs), targets)
    return before == after


def _binary(task: Task, no: int, loss: Measure) -> Binary | None:
    """Targets of two values, `no` and 1, under a loss on probabilities or on logits."""
    targets = _filled(task.batch(), [no, 1])
    exact, signs = targets.float(), torch.where(targets > 0, 1.0, -1.0)
    probe = _probe(task, loss, 0.5 + 0.4 * signs, targets)
    if probe is None:
        return None
    wrong = probe(0.5 - 0.4 * signs, targets)
    if not differ(wrong, probe(0.55 - 0.4 * signs, targets)):
        return None  # Only the order of outputs matters, so there is no threshold.
    near = probe(exact.clamp(1e-5, 1 - 1e-5) if no == 0 else exact, targets)
    if abs(near) < wrong / 100:
        return Binary(task.outputs, task.sample, _floats_first(task), (no + 1) / 2)
    if 0 <= probe(2 * signs, targets) < near < probe(-2 * signs, targets):
        return Binary(task.outputs, task.sample, _floats_first(task), 0.0)
    return None
