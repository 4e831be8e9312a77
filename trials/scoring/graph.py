"""A network as a graph of stage calls, each keyed by a hash of all that its outputs depend on.

Networks share the outputs of calls with equal keys. An input that a stage only passes through is
not in the key, so cells that differ only in an unused edge have the same keys.
"""

import hashlib
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from torch.utils import _pytree as pytree

from raynas.errors import gist
from raynas.networks.batch import Inputs
from raynas.spaces.stage import Stage
from trials.scoring.stage_trace import Form, StageTrace, Uncacheable, examine

Key = bytes
Value = tuple[Key, int]  # One output of a call.

DATA: Key = b""


@dataclass(frozen=True)
class Call:
    """One stage, applied to particular inputs."""

    key: Key
    place: int  # Of its stage in the network.
    name: str
    unit: Hashable  # Equal for calls that can use one module.
    trace: StageTrace
    nesting: Any  # Of its inputs.
    inputs: list[Value | None]  # None: it is not read.

    @property
    def sources(self) -> list[Key]:
        return [value[0] for value in self.inputs if value]


@dataclass(frozen=True)
class Graph:
    calls: list[Call]
    outputs: tuple[Value, ...]
    nesting: Any  # Of the outputs.

    def needed(self, wanted: Iterable[Key], is_cached: Callable[[Key], bool]) -> list[Call]:
        """The wanted calls and those that make their uncached inputs, in running order."""
        missing, found = set(wanted), []
        for call in reversed(self.calls):
            if call.key in missing:
                found.append(call)
                missing.update(key for key in call.sources if not is_cached(key))
        return found[::-1]


class Tracer:
    """Makes the graphs of networks. It traces each kind of stage only once."""

    def __init__(self, example: Inputs) -> None:
        tensors, self._nesting = pytree.tree_flatten(example)
        self._forms = [(x.shape, x.dtype) for x in tensors]
        # By recipe and inputs: a serial number, and the trace or why the stage has none.
        self._known: dict[Hashable, tuple[int, StageTrace | str]] = {}

    def __len__(self) -> int:
        return len(self._known)

    def graph(self, stages: Iterable[Stage]) -> Graph:
        nesting, forms = self._nesting, self._forms
        values: list[Value] = [(DATA, place) for place in range(len(forms))]
        calls: dict[Key, Call] = {}
        for place, stage in enumerate(stages):
            number, trace = self._examined(stage, nesting, forms)
            inputs = [None if at in trace.unread else value for at, value in enumerate(values)]
            unit = number, stage.name if trace.has_weights else None
            key = hashlib.blake2b(repr((unit, inputs)).encode(), digest_size=16).digest()
            calls.setdefault(key, Call(key, place, stage.name, unit, trace, nesting, inputs))
            values = [
                values[trace.passed_through[at]] if at in trace.passed_through else (key, at)
                for at in range(len(trace.forms))
            ]
            nesting, forms = trace.nesting, trace.forms
        if any(key == DATA for key, _ in values):
            raise Uncacheable("the network returns an input")
        return Graph(list(calls.values()), tuple(values), nesting)

    def _examined(self, stage: Stage, nesting: Any, forms: list[Form]) -> tuple[int, StageTrace]:
        case = stage.recipe, nesting, tuple(forms)
        if case not in self._known:
            try:
                self._known[case] = len(self._known), examine(stage, nesting, forms)
            except Uncacheable as reason:
                self._known[case] = len(self._known), str(reason)
            except Exception as error:  # A true fault shows again when the whole network runs.
                self._known[case] = len(self._known), f"it fails on made-up inputs ({gist(error)})"
        number, trace = self._known[case]
        if isinstance(trace, str):
            raise Uncacheable(f"as for the stage {stage.name}, {trace}")
        return number, trace
