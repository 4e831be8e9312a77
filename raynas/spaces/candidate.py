"""One point of a space."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from raynas.spaces.text_form import format_text

Arch = Mapping[str, Any] | str


@dataclass(eq=False)
class Candidate:
    """One architecture or set of hyper-parameters, with only the choices that are active in it.

    A *gene* is a choice's exact setting: an option's index, or the number itself for a range.
    Strategies mostly work on *units* instead: each gene as a position in 0..1 (see `Space.point`).
    """

    genes: dict[str, Any]  # By choice name. `Space.from_genes` makes the candidate again.
    values: dict[str, Any]  # Flat JSON data, as in a row.
    config: dict[str, Any]  # Nested, as a trial receives it.
    arch: str | None  # The network's text form, if the space has a network.
    repeat: int = 0  # Which of its evaluations this is. Each has its own seed.
    costs: dict[str, float] | None = field(default=None, repr=False)  # Cached by `Problem.costs`.
    hint: Any = field(default=None, repr=False)  # From the trial's `Dispatcher` to its evaluator.

    @cached_property
    def key(self) -> str:
        return key_of(self.values)

    def __str__(self) -> str:
        return format_text(self.values, None) if self.arch is None else self.arch


def key_of(values: Mapping[str, Any]) -> str:
    return repr(sorted(values.items()))
