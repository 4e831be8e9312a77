"""MACs and parameters of a network, summed from stages that are each counted once."""

import contextlib
from collections.abc import Callable, Hashable, Iterable
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from raynas.errors import InputError
from raynas.networks.macs import count_macs
from raynas.spaces.meta_device import MetaDeviceMode
from raynas.spaces.stage import Stage

MOST_CACHED = 100_000

# What passes between two stages, as indices into `Counter._parts`: its nesting, then each leaf.
_Shapes = tuple[int, ...]


class _Counted(NamedTuple):
    macs: int
    params: int
    made: _Shapes
    outputs: Callable[[_Shapes], _Shapes]  # Picks them from the inputs followed by `made`.


class Counter:
    """A count is kept by the shapes that its stage reads, not by those that it only hands on.

    Otherwise a cell would be counted anew for every width of the cells before it.
    """

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> None:
        self._shape, self._dtype = shape, dtype
        self.uncounted: set[str] = set()  # Operations that some count has left out.
        self._forget()

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Counter, (self._shape, self._dtype)

    def _forget(self) -> None:
        self._stages: dict[Hashable, dict[_Shapes, tuple[Any, dict[Any, _Counted]]]] = {}
        self._parts: list[Any] = []
        self._indices: dict[str, int] = {}
        self._size = 0
        example = torch.empty(1, *self._shape, dtype=self._dtype, device="meta")
        (leaf,), nesting = pytree.tree_flatten(example)
        self._input = self._index(nesting), self._index(leaf)

    def _index(self, part: Any) -> int:
        text = repr((part.shape, part.dtype) if isinstance(part, torch.Tensor) else part)
        if text not in self._indices:
            self._indices[text] = len(self._parts)
            self._parts.append(_zeros_like(part, "meta"))
        return self._indices[text]

    def count(self, stages: Iterable[Stage]) -> dict[str, int]:
        if self._size > MOST_CACHED:
            self._forget()
        macs = params = 0
        shapes: _Shapes = self._input
        for stage in stages:
            more_macs, more_params, made, outputs = self.counted(stage, shapes)
            macs += more_macs
            params += more_params
            shapes = outputs(shapes + made)
        return {"macs": macs, "params": params}

    def counted(self, stage: Stage, shapes: _Shapes) -> _Counted:
        try:  # A DARTS network has 222 stages, and their `recipe`s would take a third of the time.
            ways = None if stage.kwargs else self._stages.get((stage.make, stage.args, ()))
        except TypeError:
            ways = None
        for places, (read, known) in (ways or self._stages.get(stage.recipe) or {}).items():
            if places[-1] < len(shapes) and (counted := known.get(read(shapes))):
                return counted
        return self._count(stage, shapes)

    def _count(self, stage: Stage, shapes: _Shapes) -> _Counted:
        try:
            return self._run(stage, shapes, "meta")
        except Exception:
            pass  # Code that looks at values needs real ones; a true fault shows again below.
        try:
            with torch.random.fork_rng(devices=[]):
                return self._run(stage, shapes, "cpu")
        except RuntimeError as error:
            with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]):
                return self._run(stage, shapes, "cpu", torch.long)  # It may take token ids.
            nesting, *leaves = (self._parts[index] for index in shapes)
            given = nesting.unflatten([list(getattr(leaf, "shape", ())) for leaf in leaves])
            raise InputError(f"{stage} cannot take an input of shape {given}: {error}") from error

    def _run(
        self, stage: Stage, shapes: _Shapes, device: str, dtype: torch.dtype | None = None
    ) -> _Counted:
        with torch.device(device), MetaDeviceMode():
            module = stage.build()
            module.eval()
        given = [_zeros_like(self._parts[index], device, dtype) for index in shapes[1:]]
        inputs = self._parts[shapes[0]].unflatten(given)
        with MetaDeviceMode() as hollow:
            outputs, macs, uncounted = count_macs(module, inputs)
        self.uncounted |= uncounted
        params = sum(parameter.numel() for parameter in module.parameters())

        leaves, nesting = pytree.tree_flatten(outputs)
        unread = {id(x) for x in leaves if isinstance(x, torch.Tensor)} - hollow.read
        handed_on = {id(x): place for place, x in enumerate(given, 1) if id(x) in unread}
        made = self._index(nesting), *map(self._index, leaves)
        picks = [handed_on.get(id(x), at) for at, x in enumerate([nesting, *leaves], len(shapes))]
        counted = _Counted(macs, params, made, itemgetter(*picks))
        places = tuple(place for place in range(len(shapes)) if place not in handed_on.values())
        ways = self._stages.setdefault(stage.recipe, {})
        read, known = ways.setdefault(places, (itemgetter(*places), {}))
        known[read(shapes)] = counted
        self._size += 1
        return counted


def _zeros_like(part: Any, device: str, dtype: torch.dtype | None = None) -> Any:
    if not isinstance(part, torch.Tensor):
        return part
    return torch.zeros(part.shape, dtype=dtype or part.dtype, device=device)
