"""MACs and parameters of a network, summed from stages that are each counted once."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from raynas.errors import InputError
from raynas.networks.batch import InputSpec
from raynas.networks.macs import MacCounter, count_macs
from raynas.spaces.dataflow import FlowRecorder
from raynas.spaces.meta_device import MetaDeviceMode
from raynas.spaces.stage import Stage
from raynas.spaces.structure import Flow

MOST_CACHED = 100_000

# What passes between two stages, as indices into `Counter._parts`: its nesting, then each leaf.
Shapes = tuple[int, ...]


class StageCount(NamedTuple):
    macs: int
    params: int
    made: Shapes  # All that the stage returned when it was counted.
    outputs: Callable[[Shapes], Shapes]  # Picks them from the inputs followed by `made`.
    flow: Flow


class Counter:
    """Counts a network's MACs and parameters stage by stage, and caches each stage's count.

    The cache key has the shapes that a stage reads, but not those that it only passes through.
    Otherwise a cell would be counted again for every width of the cells before it.
    """

    def __init__(self, inputs: InputSpec, batch: int = 1) -> None:
        self._inputs, self._batch = inputs, batch
        self.uncounted: set[str] = set()  # Operations that some count has left out.
        self._forget()

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Counter, (self._inputs, self._batch)

    def _forget(self) -> None:
        self._stages: dict[Hashable, dict[Shapes, tuple[Any, dict[Any, StageCount]]]] = {}
        self._parts: list[Any] = []
        self._indices: dict[str, int] = {}
        self._size = 0
        tensors = [
            torch.empty(self._batch, *spec.shape, dtype=getattr(torch, spec.dtype), device="meta")
            for spec in self._inputs
        ]
        leaves, nesting = pytree.tree_flatten(self._inputs.packed(tensors))
        self.input_shapes: Shapes = self._index(nesting), *map(self._index, leaves)

    def _index(self, part: Any) -> int:
        text = repr((part.shape, part.dtype) if isinstance(part, torch.Tensor) else part)
        if text not in self._indices:
            self._indices[text] = len(self._parts)
            self._parts.append(_zeros_like(part, "meta"))
        return self._indices[text]

    def examples(self, shapes: Shapes) -> list[Any]:
        """What `shapes` stands for: the nesting, then the leaves, with meta tensors for tensors."""
        return [self._parts[index] for index in shapes]

    def count(self, stages: Iterable[Stage]) -> dict[str, int]:
        if self._size > MOST_CACHED:
            self._forget()
        macs = params = 0
        shapes = self.input_shapes
        for stage in stages:
            more_macs, more_params, made, outputs, _ = self.counted(stage, shapes)
            macs += more_macs
            params += more_params
            shapes = outputs(shapes + made)
        return {"macs": macs, "params": params}

    def flows(self, stages: Iterable[Stage]) -> Iterator[Flow]:
        shapes = self.input_shapes
        for stage in stages:
            _, _, made, outputs, flow = self.counted(stage, shapes)
            shapes = outputs(shapes + made)
            yield flow

    def counted(self, stage: Stage, shapes: Shapes) -> StageCount:
        try:  # A DARTS network has 222 stages, and their `recipe`s would take a third of the time.
            cached = None if stage.kwargs else self._stages.get((stage.make, stage.args, ()))
        except TypeError:
            cached = None
        for places, (read, known) in (cached or self._stages.get(stage.recipe) or {}).items():
            if places[-1] < len(shapes) and (counted := known.get(read(shapes))):
                return counted
        return self._count(stage, shapes)

    def _count(self, stage: Stage, shapes: Shapes) -> StageCount:
        try:
            return self._run(stage, shapes, "meta")
        except Exception:
            pass  # Code that looks at values needs real ones; a real error is raised again below.
        try:
            with torch.random.fork_rng(devices=[]):
                return self._run(stage, shapes, "cpu")
        except RuntimeError as error:
            with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]):
                return self._run(stage, shapes, "cpu", torch.long)  # It may take token ids.
            nesting, *leaves = self.examples(shapes)
            given = nesting.unflatten([list(getattr(leaf, "shape", ())) for leaf in leaves])
            raise InputError(f"{stage} cannot take an input of shape {given}: {error}") from error

    def _run(
        self, stage: Stage, shapes: Shapes, device: str, dtype: torch.dtype | None = None
    ) -> StageCount:
        with torch.device(device), MetaDeviceMode():
            module = stage.build()
            module.eval()
        structure, *examples = self.examples(shapes)
        given = [_zeros_like(example, device, dtype) for example in examples]
        inputs = structure.unflatten(given)
        counter = MacCounter()
        with FlowRecorder(module, given, counter) as mode:
            outputs, macs, uncounted = count_macs(module, inputs, counter)
        self.uncounted |= uncounted
        params = sum(parameter.numel() for parameter in module.parameters())

        leaves, nesting = pytree.tree_flatten(outputs)
        unread = {id(x) for x in leaves if isinstance(x, torch.Tensor)} - mode.read
        passed = {id(x): place for place, x in enumerate(given, 1) if id(x) in unread}
        made = self._index(nesting), *map(self._index, leaves)
        picks = [passed.get(id(x), at) for at, x in enumerate([nesting, *leaves], len(shapes))]
        flow = mode.flow(leaves, stage.recipe, reads_values=device != "meta")
        counted = StageCount(macs, params, made, itemgetter(*picks), flow)
        places = tuple(place for place in range(len(shapes)) if place not in passed.values())
        cached = self._stages.setdefault(stage.recipe, {})
        read, known = cached.setdefault(places, (itemgetter(*places), {}))
        known[read(shapes)] = counted
        self._size += 1
        return counted


def _zeros_like(part: Any, device: str, dtype: torch.dtype | None = None) -> Any:
    if not isinstance(part, torch.Tensor):
        return part
    return torch.zeros(part.shape, dtype=dtype or part.dtype, device=device)
