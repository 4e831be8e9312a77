"""A network as a graph of calls, each named by all that its outputs depend on.

Two networks share a call if they give it the same key. An input that a stage only hands on is no
part of the key, so an edge of a cell that leads nowhere drops out, and the rest is the same.
"""

import hashlib
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from raynas.spaces.stage import Stage
from trials.scoring.stage_trace import Form, StageTrace, Unfit, examine

Key = bytes
Value = tuple[Key, int]  # One output of a call.

DATA: Key = b""


@dataclass(frozen=True)
class Call:
    key: Key
    place: int  # Of its stage in the network.
    name: str
    unit: Hashable  # Equal for calls that can use one module.
    anatomy: StageTrace
    nesting: Any  # Of its inputs.
    inputs: list[Value | None]  # None: it is not read.

    @property
    def sources(self) -> list[Key]:
        return [value[0] for value in self.inputs if value]


@dataclass(frozen=True)
class Graph:
    calls: list[Call]
    output: Value

    def needed(self, wanted: Iterable[Key], is_at_hand: Callable[[Key], bool]) -> list[Call]:
        """The wanted calls, after those that make what they read and is not at hand."""
        missing, found = set(wanted), []
        for call in reversed(self.calls):
            if call.key in missing:
                found.append(call)
                missing.update(key for key in call.sources if not is_at_hand(key))
        return found[::-1]


class Tracer:
    def __init__(self, example: Tensor) -> None:
        self._input = pytree.tree_structure(example), (example.shape, example.dtype)
        # By recipe and inputs: a number for the two, and what the stage does.
        self._known: dict[Hashable, tuple[int, StageTrace | None]] = {}

    def __len__(self) -> int:
        return len(self._known)

    def graph(self, stages: Iterable[Stage]) -> Graph:
        nesting, forms = self._input[0], [self._input[1]]
        values: list[Value] = [(DATA, 0)]
        calls: dict[Key, Call] = {}
        for place, stage in enumerate(stages):
            number, anatomy = self._examined(stage, nesting, forms)
            inputs = [None if at in anatomy.unread else value for at, value in enumerate(values)]
            unit = number, stage.name if anatomy.has_weights else None
            key = hashlib.blake2b(repr((unit, inputs)).encode(), digest_size=16).digest()
            calls.setdefault(key, Call(key, place, stage.name, unit, anatomy, nesting, inputs))
            values = [
                values[anatomy.handed_on[at]] if at in anatomy.handed_on else (key, at)
                for at in range(len(anatomy.forms))
            ]
            nesting, forms = anatomy.nesting, anatomy.forms
        if not nesting.is_leaf() or values[0][0] == DATA:
            raise Unfit("the network does not make one tensor")
        return Graph(list(calls.values()), values[0])

    def _examined(self, stage: Stage, nesting: Any, forms: list[Form]) -> tuple[int, StageTrace]:
        case = stage.recipe, nesting, tuple(forms)
        if case not in self._known:
            try:
                self._known[case] = len(self._known), examine(stage, nesting, forms)
            except Exception:  # A true fault shows again when the whole network runs.
                self._known[case] = len(self._known), None
        number, anatomy = self._known[case]
        if anatomy is None:
            raise Unfit(f"{stage} needs real inputs or the whole network")
        return number, anatomy
