"""Replaying a function's kernels as a CUDA graph, which takes one launch for all."""

import contextlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from raynas.system import gpu

Function = Callable[[list[Tensor]], list[Tensor]]

WARM_UP = 2  # Plain calls before a capture, which takes tens of milliseconds.


@dataclass
class _Captured:
    function: Function  # It keeps the weights alive, whose addresses the graph holds.
    graph: "torch.cuda.CUDAGraph"
    inputs: list[Tensor]
    outputs: list[Tensor]

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        torch._foreach_copy_(self.inputs, inputs)
        self.graph.replay()
        outputs = [torch.empty_like(x) for x in self.outputs]  # The next replay overwrites them.
        torch._foreach_copy_(outputs, self.outputs)
        return outputs


@dataclass
class Graphs:
    """Graphs of pure functions, whose own inputs and outputs take at most `room` bytes.

    A graph is used only if its first replay gives what the plain call does.
    """

    room: int
    _calls: dict[Hashable, int] = field(default_factory=dict)
    _captured: dict[Hashable, _Captured] = field(default_factory=dict)
    _pool: Any = None  # They run one at a time, and so share their scratch.

    def call(self, name: Hashable, function: Function, inputs: list[Tensor]) -> list[Tensor]:
        """One name must always stand for the same function, on inputs of the same shapes."""
        if name in self._captured:
            return self._captured[name](inputs)
        self._calls[name] = self._calls.get(name, 0) + 1
        outputs = function(inputs)
        size = sum(x.nbytes for x in (*inputs, *outputs))
        if self._calls[name] == WARM_UP + 1 and size <= self.room:
            if captured := self._capture(function, inputs, outputs):
                self._captured[name] = captured
                self.room -= size
            else:
                self.room = 0
        return outputs

    def _capture(
        self, function: Function, inputs: list[Tensor], expected: list[Tensor]
    ) -> _Captured | None:
        graph, own = torch.cuda.CUDAGraph(), [torch.zeros_like(x) for x in inputs]
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        with contextlib.suppress(RuntimeError):  # A layer waits for the card, or memory ran out.
            with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
                captured = _Captured(function, graph, own, function(own))
            pairs = zip(captured(inputs), expected, strict=True)
            if all(torch.allclose(a, b, 1e-4, 1e-5, equal_nan=True) for a, b in pairs):
                return captured
        return None

    def drop(self) -> None:
        """Free their memory, and capture no more."""
        self.room, self._captured = 0, {}
        gpu.release()
