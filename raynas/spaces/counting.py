"""MACs and parameters of a network, summed from stages that are each counted once."""

from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from raynas.errors import InputError
from raynas.macs import count_macs
from raynas.spaces.stage import Stage

MOST_CACHED = 100_000

_Shapes = int  # What passes between two stages, as an index into `Counter._inputs`.


class Counter:
    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self._forget()

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Counter, (self._shape,)

    def _forget(self) -> None:
        self._stages: dict[tuple[Hashable, _Shapes], tuple[int, int, _Shapes]] = {}
        self._inputs: list[Any] = []
        self._indices: dict[str, _Shapes] = {}
        self._index(torch.empty(1, *self._shape, device="meta"))

    def _index(self, value: Any) -> _Shapes:
        text = repr(pytree.tree_map_only(torch.Tensor, lambda x: (x.shape, x.dtype), value))
        if text not in self._indices:
            self._indices[text] = len(self._inputs)
            self._inputs.append(_zeros_like(value, "meta"))
        return self._indices[text]

    def count(self, stages: Iterable[Stage]) -> dict[str, int]:
        if len(self._stages) > MOST_CACHED:
            self._forget()
        macs = params = shapes = 0
        for stage in stages:
            key = (stage.recipe, shapes)
            counted = self._stages.get(key)
            if counted is None:
                counted = self._stages[key] = self._count(stage, self._inputs[shapes])
            macs, params, shapes = macs + counted[0], params + counted[1], counted[2]
        return {"macs": macs, "params": params}

    def _count(self, stage: Stage, inputs: Any) -> tuple[int, int, _Shapes]:
        try:
            return self._run(stage, inputs, "meta")
        except Exception:
            pass  # Code that looks at values needs real ones; a true fault shows again below.
        try:
            with torch.random.fork_rng(devices=[]):
                return self._run(stage, inputs, "cpu")
        except RuntimeError as error:
            shapes = pytree.tree_map_only(torch.Tensor, lambda x: list(x.shape), inputs)
            raise InputError(f"{stage} cannot take an input of shape {shapes}: {error}") from error

    def _run(self, stage: Stage, inputs: Any, device: str) -> tuple[int, int, _Shapes]:
        with torch.device(device):
            module = stage.build().eval()
        outputs, macs = count_macs(module, _zeros_like(inputs, device))
        params = sum(parameter.numel() for parameter in module.parameters())
        return macs, params, self._index(outputs)


def _zeros_like(value: Any, device: str) -> Any:
    return pytree.tree_map_only(
        torch.Tensor, lambda x: torch.zeros(x.shape, dtype=x.dtype, device=device), value
    )
