"""Receptive fields: for each element of a tensor, the first and last input position that it sees.

Following positions, and not only sizes, keeps the result right where branches are shifted,
upsampled or rearranged. Padding counts as input, so a field may be larger than the image.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Reach:
    """A tensor's dependence on one spatial axis of the network's input."""

    size: int  # Of that axis.
    # [first, -last], so that a union is a minimum. It broadcasts to (2, *the tensor's shape).
    # Infinity stands for an element that sees no input, and None for no position at all.
    ends: np.ndarray | None
    stride: float = 1
    whole: bool = False  # Something, such as a global pool, has brought in the entire axis.

    def runs_along(self, dim: int) -> bool:
        """Whether moving along that dimension of the tensor is moving along the input's axis."""
        if self.ends is None or (length := self.ends.shape[dim + 1]) == 1:
            return False
        with np.errstate(invalid="ignore"):
            first, last = self.ends.take(0, dim + 1), self.ends.take(-1, dim + 1)
            moved = (last[0] - last[1] - first[0] + first[1]) / 2
        return bool((abs(moved) >= (length - 1) * self.stride / 2).any())

    @property
    def width(self) -> int | str:
        if self.whole or self.ends is None:
            return "all"
        return int(max(0, (1 - self.ends.sum(0)).max(initial=0)))


# One reach for each spatial axis. It is empty where an operation could not be followed, and
# `None` takes its place for a tensor that does not depend on the input.
Field = tuple[Reach, ...]
LOST: Field = ()


def of_input(shape: Shape) -> Field:
    def reach(dim: int) -> Reach:
        places = np.arange(shape[dim], dtype=np.float32)
        along = [size if other == dim else 1 for other, size in enumerate(shape)]
        return Reach(shape[dim], np.stack([places, -places]).reshape(2, *along))

    return tuple(reach(dim) for dim in range(2, len(shape)))


def summary(field: Field | None) -> tuple[list[int | str] | None, list[float] | None]:
    """The widest receptive field and the stride, along each axis."""
    if not field:
        return None, None
    strides = [int(r.stride) if r.stride % 1 == 0 else round(r.stride, 3) for r in field]
    return [r.width for r in field], None if any(r.ends is None for r in field) else strides


def _each(field: Field | None, change: Callable[[np.ndarray], np.ndarray]) -> Field | None:
    if not field:
        return field
    return tuple(r if r.ends is None else replace(r, ends=change(r.ends)) for r in field)


def _union(reaches: Sequence[Reach], ends: np.ndarray | None) -> Reach:
    stride = min((r.stride for r in reaches if r.ends is not None), default=1)
    return Reach(reaches[0].size, ends, stride, any(r.whole for r in reaches))


def joined(fields: Iterable[Field | None], rank: int) -> Field | None:
    """After an operation that combines tensors element by element, with broadcasting."""
    known = [field for field in fields if field is not None]
    if not known or not all(known):
        return LOST if known else None

    def join(reaches: Sequence[Reach]) -> Reach:
        parts = [
            r.ends.reshape(2, *[1] * (rank + 1 - r.ends.ndim), *r.ends.shape[1:])
            for r in reaches
            if r.ends is not None
        ]
        return _union(reaches, functools.reduce(np.minimum, parts) if parts else None)

    return tuple(map(join, zip(*known, strict=True)))


def mixed(field: Field | None, dims: Iterable[int], keep: bool = True) -> Field | None:
    """After every element along those dimensions has been combined, as by a mean."""
    axes = tuple(dim + 1 if dim >= 0 else dim for dim in dims)

    def mix(reach: Reach) -> Reach:
        if reach.ends is None:
            return reach
        ends = reach.ends.min(axes, keepdims=keep, initial=np.inf)
        left = replace(reach, ends=ends)
        covers = (ends[0] <= 0).all() and (1 - ends[1] >= reach.size).all()
        if not (covers and ends.size < reach.ends.size):
            return left
        is_placed = any(map(left.runs_along, range(ends.ndim - 1)))
        return replace(left, ends=ends if is_placed else None, whole=True)

    return tuple(map(mix, field)) if field else field


def product(left: Field | None, right: Field | None, ranks: Sequence[int]) -> Field | None:
    """After a matrix product of tensors of those ranks."""
    if min(ranks) < 2:
        return joined([mixed(left, [-1], False), None if right is None else LOST], ranks[0] - 1)
    return joined([mixed(left, [-1]), mixed(right, [-2])], max(ranks))


def attended(query: Field | None, others: Iterable[Field | None], rank: int) -> Field | None:
    return joined([mixed(query, [-1]), *(mixed(other, [-2, -1]) for other in others)], rank)


def moved(
    operands: Sequence[tuple[Field | None, Shape]],
    move: Callable[[list[np.ndarray]], Sequence[np.ndarray]],
) -> list[Field]:
    """After an operation that only copies elements. `move` does it to arrays, one an operand."""
    known = [field for field, _ in operands if field is not None]
    if not all(known):
        return []
    results = []
    for axis, reaches in enumerate(zip(*known, strict=True)):
        full = [
            np.broadcast_to(np.float32(np.inf) if ends is None else ends, (2, *shape))
            for ends, shape in ((field[axis].ends if field else None, s) for field, s in operands)
        ]
        pairs = zip(*(move([ends[side] for ends in full]) for side in (0, 1)), strict=True)
        placed = any(reach.ends is not None for reach in reaches)
        results.append([_union(reaches, _compact(np.stack(p)) if placed else None) for p in pairs])
    return list(zip(*results, strict=True))


def rearranged(field: Field | None, rank: int) -> Field | None:
    """After elements have moved in an unknown way, which is harmless if all see the same."""
    if any(reach.ends is not None and reach.ends.size > 2 for reach in field or ()):
        return LOST
    return _each(field, lambda ends: ends.reshape(2, *[1] * rank))


def _compact(ends: np.ndarray) -> np.ndarray:
    """With length 1 in each dimension that makes no difference."""
    for axis in range(1, ends.ndim):
        if ends.shape[axis] > 1 and (ends == (first := ends.take([0], axis))).all():
            ends = first
    return ends


def strided(field: Field | None, before: Field | None, dim: int, step: int) -> Field | None:
    """With the stride of a slice, which `moved` cannot tell."""
    if not (field and before):
        return field
    return tuple(
        replace(new, stride=new.stride * abs(step)) if old.runs_along(dim) else new
        for new, old in zip(field, before, strict=True)
    )


def _gathered(
    field: Field | None, dim: int, length: int, first: np.ndarray, last: np.ndarray, stride: float
) -> Field | None:
    """Each new element along `dim` sees the old ones from `first` to `last`, or their padding."""

    def gather(axis: int, reach: Reach) -> Reach:
        if reach.ends is None:
            return reach
        along = reach.runs_along(dim) or (length == 1 and dim - 2 == axis)
        if not along and reach.ends.shape[dim + 1] == 1:
            return reach
        sides = []
        for places in (first, last):
            # Padding continues the tensor periodically, since fields repeat after upsampling.
            inside = places % reach.ends.shape[dim + 1]
            beyond = ((places - inside) * reach.stride * along).astype(np.float32)
            shift = np.stack([beyond, -beyond])
            shift = shift.reshape(2, *[1] * dim, -1, *[1] * (reach.ends.ndim - dim - 2))
            sides.append(reach.ends.take(inside, dim + 1) + shift)
        return replace(
            reach, ends=np.minimum(*sides), stride=reach.stride * (stride if along else 1)
        )

    return tuple(gather(axis, reach) for axis, reach in enumerate(field)) if field else field


def windowed(
    field: Field | None,
    shapes: tuple[Shape, Shape],
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool = False,
) -> Field | None:
    """After a window has slid over the last dimensions. `padding` is that at the start."""
    before, after = shapes
    settings = zip(kernel, stride, padding, dilation, strict=True)
    for dim, (size, step, pad, gap) in enumerate(settings, len(before) - len(kernel)):
        places, span = np.arange(after[dim]), (size - 1) * gap
        if after[dim] == 1 < before[dim] == size and not (pad or transposed):
            field = mixed(field, [dim])  # A global pool, as some exporters write it.
        elif transposed:
            last = (places + pad) // step
            first = np.minimum(-((span - places - pad) // step), last)
            field = _gathered(field, dim, before[dim], first, last, 1 / step)
        else:
            first = places * step - pad
            field = _gathered(field, dim, before[dim], first, first + span, step)
    return field


def convolved(field: Field | None, *window: object) -> Field | None:
    """As `windowed`, after the channels have been combined."""
    return windowed(_each(field, lambda ends: ends.min(2, keepdims=True)), *window)  # type: ignore[arg-type]


def padded(field: Field | None, shapes: tuple[Shape, Shape], start: Sequence[int]) -> Field | None:
    for dim, (before, after, pad) in enumerate(zip(*shapes, start, strict=True)):
        if pad or before != after:
            places = np.arange(after) - pad
            field = _gathered(field, dim, before, places, places, 1)
    return field


def resized(
    field: Field | None, shapes: tuple[Shape, Shape], mode: str, corners: bool = False
) -> Field | None:
    """After `nearest`, `linear` or `cubic` interpolation, or an adaptive `pool`."""
    for dim, (before, after) in enumerate(zip(*shapes, strict=True)):
        places, scale = np.arange(after), before / after
        if before == after:
            continue
        if mode == "pool" and after == 1:
            field = mixed(field, [dim])
            continue
        if mode == "pool":
            first, last = places * before // after, -(-(places + 1) * before // after) - 1
        elif mode == "nearest":
            first = last = places * before // after
        else:
            exact = (places + 0.5) * scale - 0.5
            if corners:
                exact = places * (before - 1) / max(after - 1, 1)
            extra = int(mode == "cubic")
            first, last = np.floor(exact).astype(int) - extra, np.ceil(exact).astype(int) + extra
        field = _gathered(field, dim, before, first, last, scale)
    return field
