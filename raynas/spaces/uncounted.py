"""Refusing to rank or limit networks by MACs that leave an operation out."""

import contextlib

from raynas.errors import InputError, listing
from raynas.spaces.family import Family

MOST_NETWORKS = 40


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
