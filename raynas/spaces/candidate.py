"""One point of a space."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from raynas.spaces.text_form import format_text

Arch = Mapping[str, Any] | str


@dataclass(eq=False)
class Candidate:
    """One point of a space. It holds only the choices that were read."""

    genes: dict[str, Any]
    values: dict[str, Any]  # Flat and plain, as in a row.
    config: dict[str, Any]  # Nested, as a trial receives it.
    arch: str | None
    costs: dict[str, float] | None = field(default=None, repr=False)
    hint: Any = field(default=None, repr=False)  # From the trial's `Dispatcher` to its evaluator.

    @cached_property
    def key(self) -> str:
        return key_of(self.values)

    def __str__(self) -> str:
        return format_text(self.values, None) if self.arch is None else self.arch


def key_of(values: Mapping[str, Any]) -> str:
    return repr(sorted(values.items()))
