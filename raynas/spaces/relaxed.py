"""For a space whose choices cannot be mixed as they are: a twin whose choices can."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from raynas.spaces.stage import Stage

LogChances = Mapping[str, Mapping[Any, float]]  # By a choice's name, then by its option.
Factor = list[tuple[float, dict[str, Any]]]  # Ways to set some choices, with their log chances.


class RelaxedSpace(NamedTuple):
    """A space offers it as the attribute `twin` of its generator."""

    generator: Callable[..., Iterator[Stage]]  # It takes the space's own arguments.
    factors: Callable[[LogChances], list[Factor]]  # From its choices back to the space's.
