"""The space that `Differentiable` trains in place of one whose options cannot be mixed."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from raynas.spaces.stage import Stage

LogChances = Mapping[str, Mapping[Any, float]]  # By a choice's name, then by its option.
Factor = list[tuple[float, dict[str, Any]]]  # Ways to set some choices, with their log chances.


class RelaxedSpace(NamedTuple):
    """Such as DARTS's cell with all 14 edges. It is attribute `relaxed` of a space's generator."""

    generator: Callable[..., Iterator[Stage]]  # It takes the space's own arguments.
    factors: Callable[[LogChances], list[Factor]]  # From its choices back to the space's.
