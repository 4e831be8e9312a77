"""Refuses a space whose results would mislead: by MACs left uncounted, or choices left unread."""

import contextlib
import random
from collections.abc import Callable, Iterable
from typing import Any

from raynas.errors import InputError, listing
from raynas.spaces.candidate import Candidate
from raynas.spaces.choices import Choice, Computed
from raynas.spaces.family import Family
from raynas.spaces.space import Space

MOST_NETWORKS = 40
CANDIDATES = 30  # A choice may matter only in combination with others.
SETTINGS = 12  # Of one choice, from its first to its last.

Cost = Callable[[dict[str, Any]], Any]


def refuse_uncounted_macs(family: Family) -> None:
    """It counts the first option of every choice, then the second of each, and so on."""
    choices = family.trace.choices
    longest = max((choice.size for choice in choices.values()), default=1)
    settings = [dict.fromkeys(choices, place) for place in range(min(longest, MOST_NETWORKS))]
    if family.trace.conditional:  # Some stages are reached only by certain options together.
        settings += family.trace.widening[:MOST_NETWORKS]
    for genes in settings:
        config = {
            name: c.options[min(genes.get(name, 0), c.size - 1)] for name, c in choices.items()
        }
        with contextlib.suppress(InputError):  # The search reports a network that cannot run.
            family.counter.count(family.replay(lambda name, _, config=config: config[name]))  # type: ignore[misc]
    if uncounted := family.counter.uncounted:
        raise InputError(
            f"macs is an objective or a limit, and raynas cannot count the operation "
            f"{listing(sorted(uncounted))}, so networks that run it would look cheaper than they "
            "are. Give the layer that runs it a method count_macs(self, input_shapes, "
            "output_shapes), or use params or Latency()",
            argument="space",
        )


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
