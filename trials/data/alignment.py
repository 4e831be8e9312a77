"""Finding the shapes in which a loss or metric pairs each output with its own target.

torch broadcasts outputs of shape (N, 1) against targets of shape (N,) to (N, N), mostly in silence.
So a function is called on a few examples in each shape, and what it does with them is observed.
"""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from raynas.errors import InputError
from raynas.networks.batch import each, tensors_in
from raynas.networks.outputs import as_outputs
from raynas.system.scoped import seeded
from trials.data.devices import OnAnyDevice
from trials.data.task import Shape, Task, batched, squeezed, written

Measure = Callable[[Tensor, Tensor], Any]  # From outputs and targets to one number.

WEIGHING = ("mul", "div", "where", "masked_fill")  # All outputs of an example may share a weight.


class Layout(NamedTuple):
    """How a function is given outputs and targets."""

    outputs: Shape
    targets: Shape
    dtype: torch.dtype  # Of the targets.

    def call(self, function: Measure, outputs: Tensor, targets: Tensor) -> Any:
        targets = _shaped(targets, self.targets).to(self.dtype)
        return function(_shaped(outputs, self.outputs), targets)

    def value(self, function: Measure, outputs: Tensor, targets: Tensor) -> float | None:
        """The function's value on trial inputs, or None if it fails on them."""
        with seeded(0), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            try:
                return float(self.call(function, outputs.clone(), targets.clone()))
            except Exception:  # It is the user's code, on shapes that it may not be written for.
                return None


class Aligned:
    """A user's loss or metric, given outputs and targets in shapes that it does not broadcast."""

    def __init__(self, metric: str | None, function: Measure, task: Task) -> None:
        """`metric` is its name, or None for the loss."""
        self.metric, self.function, self.task = metric, OnAnyDevice(function), task
        self._layouts: dict[tuple[Shape, Shape], Layout] = {}
        self._takes: dict[str, bool] = {}  # By the structure of the outputs.

    def __call__(self, outputs: Any, targets: Tensor) -> Any:
        if not isinstance(outputs, Tensor) and self._takes_whole(outputs, len(targets)):
            return self.function(as_outputs(outputs), targets)
        outputs = batched(self.task.scores(outputs), len(targets))
        shapes = tuple(outputs.shape[1:]), tuple(targets.shape[1:])
        if shapes not in self._layouts:
            self._layouts[shapes] = self._layout(*shapes)
        return self._layouts[shapes].call(self.function, outputs, targets)

    def _takes_whole(self, outputs: Any, count: int) -> bool:
        """Whether the function is written for the tuple or dict, and not for the scores in it."""
        structure = repr(pytree.tree_structure(outputs))
        if structure not in self._takes:
            targets = self.task.batch(*(n for x in tensors_in(outputs) for n in x.shape[1:]))
            rows, watcher = torch.arange(len(targets)) % count, _BroadcastWatcher(len(targets))
            some = each(lambda x: (x[rows] if x.shape[:1] == (count,) else x).detach(), outputs)
            try:
                with seeded(0), warnings.catch_warnings(action="ignore"):
                    watcher.call(
                        self.function, as_outputs(some), targets.to(tensors_in(some)[0].device)
                    )
                self._takes[structure] = True
            except Exception:  # It is the user's code.
                self._takes[structure] = False
            if watcher.mixes_examples:
                raise self._broadcasts(f"a {type(outputs).__name__}", self.task.shape)
        return self._takes[structure]

    def _layout(self, outputs: Shape, targets: Shape) -> Layout:
        task = self.task
        sample = task.batch(*outputs).reshape(-1, *targets)
        good = task.good_outputs(sample, outputs)
        try:
            found = find_layout(self.function, good, sample, task.types)
        except Broadcast:
            raise self._broadcasts(f"of shape {written(outputs)}", targets) from None
        if self.metric is None and (found is None or task.is_too_narrow(outputs)):
            task.check(outputs)
        return found or next(layouts(outputs, targets, task.types))

    def _broadcasts(self, outputs: str, targets: Shape) -> InputError:
        name = "the loss" if self.metric is None else f"the metric {self.metric}"
        return InputError(
            f"{name} broadcasts the network's outputs, {outputs}, against targets of shape "
            f"{written(targets)}, so it compares numbers that do not belong together. Give the "
            "network one output for each number of a target, or make the shapes equal in the "
            "function",
            argument="loss" if self.metric is None else "metrics",
        )


class Broadcast(Exception):
    """The function runs only by broadcasting outputs against targets."""


def differ(one: float | None, other: float | None) -> bool:
    if one is None or other is None or math.isnan(one) or math.isnan(other):
        return False
    return not math.isclose(one, other, rel_tol=1e-4)


def layouts(outputs: Shape, targets: Shape, types: Sequence[torch.dtype]) -> Iterator[Layout]:
    """With and without axes of size 1. Equal shapes come first, and the given ones last."""
    flat = squeezed(targets)
    pairs = [(outputs, flat)]
    if squeezed(outputs) == flat:
        shapes = (targets, outputs, flat, (1, *flat))
        pairs = [(shape, shape) for shape in shapes] + [((1, *flat), flat), (flat, (1, *flat))]
    for pair in dict.fromkeys([*pairs, (outputs, targets)]):
        for dtype in types:
            yield Layout(*pair, dtype)


def find_layout(
    function: Measure, outputs: Tensor, targets: Tensor, types: Sequence[torch.dtype]
) -> Layout | None:
    """The layout in which the function runs without broadcasting, or None if it runs in none.

    The targets must come from `Task.batch`.
    """
    given = tuple(outputs.shape[1:]), tuple(targets.shape[1:])
    candidates, sound, broadcasts = list(layouts(*given, types)), set(), False
    for layout in sorted(candidates, key=lambda layout: layout[:2] != given):
        value, watcher = layout.value(function, outputs, targets), _BroadcastWatcher(len(targets))
        if value is None:
            continue
        layout.value(partial(watcher.call, function), outputs, targets)
        if watcher.mixes_examples or (
            watcher.repeats and _is_symmetric(layout, function, outputs, targets)
        ):
            broadcasts = True
        # The watcher cannot see into numpy. There, a broadcast makes the targets' order irrelevant.
        elif differ(value, layout.value(function, outputs, targets.roll(1, 0))):
            return layout
        else:
            sound.add(layout)
    if broadcasts and not sound:
        raise Broadcast
    return next((layout for layout in candidates if layout in sound), None)


def _is_symmetric(layout: Layout, function: Measure, outputs: Tensor, targets: Tensor) -> bool:
    """Whether the order along the broadcast axis is irrelevant, unlike in a quantile loss."""
    if outputs.numel() == targets.numel():
        return False
    value = layout.value(function, outputs, targets)
    wider = outputs if outputs.numel() > targets.numel() else targets
    narrower = targets if wider is outputs else outputs
    sizes = enumerate(wider.shape[1:], 1)
    axis = next((at for at, size in sizes if size > 1 and size not in narrower.shape[1:]), None)
    axis = axis or next(at for at in range(1, wider.ndim) if wider.shape[at] > 1)
    turned = wider.roll(1, axis)
    pair = (turned, targets) if wider is outputs else (outputs, turned)
    return not differ(value, layout.value(function, *pair))


def _shaped(tensor: Tensor, shape: Shape) -> Tensor:
    return tensor if tensor.shape[1:] == shape else tensor.reshape(len(tensor), *shape)


class _BroadcastWatcher(TorchDispatchMode):
    """Notes each broadcast of a tensor computed from outputs against one computed from targets."""

    def __init__(self, batch: int) -> None:
        super().__init__()
        self.batch = batch
        self.mixes_examples = False  # An example's outputs met another's targets.
        self.repeats = False  # Within an example, one number met several.
        self._origins: dict[int, tuple[Tensor, set[str]]] = {}  # Holds tensors, to keep their ids.

    def call(self, function: Measure, outputs: Any, targets: Tensor) -> Any:
        self._origins |= {id(x): (x, {"outputs"}) for x in tensors_in(outputs)}
        self._origins[id(targets)] = targets, {"targets"}
        with self:
            return function(outputs, targets)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = pytree.tree_leaves((args, kwargs))
        known = [self._origins[id(x)] for x in leaves if id(x) in self._origins]
        for (one, first), (other, second) in itertools.permutations(known, 2):
            # torch's own losses expand their arguments first, and then have equal shapes.
            is_elementwise = torch.Tag.pointwise in func.tags or one.shape == other.shape
            if is_elementwise and (first, second) == ({"outputs"}, {"targets"}):
                self._compare(one, other, weighs=func.overloadpacket.__name__ in WEIGHING)
        result = func(*args, **(kwargs or {}))
        origins = {origin for _, some in known for origin in some}
        for leaf in pytree.tree_leaves(result):
            if origins and isinstance(leaf, Tensor):
                self._origins[id(leaf)] = leaf, origins
        return result

    def _compare(self, outputs: Tensor, targets: Tensor, weighs: bool) -> None:
        one, other = self._axes(outputs), self._axes(targets)
        batches = [{at for at, n in axes.items() if n % self.batch == 0} for axes in (one, other)]
        if all(batches):
            self.mixes_examples |= batches[0].isdisjoint(batches[1])
            self.repeats |= one != other and outputs.is_floating_point() and not weighs

    def _axes(self, tensor: Tensor) -> dict[int, int]:
        """The sizes of the axes along which its values vary, by their place from the right."""
        axes = range(-tensor.ndim, 0)
        return {at: tensor.size(at) for at in axes if tensor.size(at) > 1 and tensor.stride(at)}
