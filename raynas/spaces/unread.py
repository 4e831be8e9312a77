"""Refuses hyper-parameters that nothing reads, for trials that score only the network."""

import random
from collections.abc import Callable, Iterable
from typing import Any

from raynas.errors import InputError
from raynas.spaces.candidate import Candidate
from raynas.spaces.choices import Choice, Computed
from raynas.spaces.space import Space

CANDIDATES = 30  # A choice may matter only in combination with others.
SETTINGS = 12  # Of one choice, from its first to its last.

Cost = Callable[[dict[str, Any]], Any]


def refuse_unread_choices(space: Space, trial: str, costs: Iterable[Cost]) -> None:
    """Each choice of the Tune dict must change a cost, or its settings would repeat one row."""
    costs, network = list(costs), space.network.trace.choices
    for choice in space.choices:
        if choice.name not in network and _repeats_rows(space, choice, costs):
            raise InputError(
                f"nothing reads the choice {choice.key}: {trial} scores the network alone, so all "
                "its settings would get the same score. Take it out of the space. To set it for "
                "the finalists, give it to `finish`, as in Train(data, epochs, lr=0.1); to search "
                "it, make Train the trial",
                argument="space",
            )


def _repeats_rows(space: Space, choice: Choice, costs: list[Cost]) -> bool:
    """Whether it makes different candidates, and those never differ in a cost."""
    count = SETTINGS if isinstance(choice, Computed) else min(choice.size or SETTINGS, SETTINGS)
    if count == 1:
        return False
    rng, repeats = random.Random(0), False
    for _ in range(CANDIDATES):
        units = {other.name: rng.random() for other in space.choices}
        between = [(place + rng.random()) / count for place in range(count)]
        varied = [_at(space, units | {choice.name: unit}) for unit in (0.0, 1.0, *between)]
        if len({repr([cost(candidate.config) for cost in costs]) for candidate in varied}) > 1:
            return False
        repeats = repeats or len({candidate.key for candidate in varied}) > 1
    return repeats


def _at(space: Space, units: dict[str, float]) -> Candidate:
    return space.walk(lambda choice: choice.gene(units[choice.name]))
