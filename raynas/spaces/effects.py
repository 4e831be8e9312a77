"""Finds the choices of a network that have no effect on its layers."""

import random
from collections.abc import Hashable, Mapping

from raynas.spaces.choices import Options
from raynas.spaces.family import Family
from raynas.spaces.settings import layer_settings
from raynas.spaces.stage import hashable
from raynas.spaces.tensors import outline, slots

RANDOM_SETTINGS = 30  # A choice may matter only in combination with others.


def idle_choices(family: Family) -> list[str]:
    """The choices whose options all gave the same layers, in every network tried."""
    choices, rng = family.trace.choices, random.Random(0)
    settings = [dict.fromkeys(choices, 0) | genes for genes in family.trace.widening]
    for _ in range(RANDOM_SETTINGS):
        settings.append({name: rng.randrange(choice.size) for name, choice in choices.items()})
    described: dict[Hashable, int] = {}
    kinds: dict[Hashable, int] = {}  # A number for each different module.

    def layers(genes: Mapping[str, int]) -> tuple[int, ...]:
        found = []
        for stage in family.stages(lambda choice: choice.options[genes[choice.name]]):
            if stage.recipe not in described:
                module = outline(stage)
                shapes = [(path, slot.shape, slot.is_trained) for path, slot, _ in slots(module)]
                kind = hashable([shapes, layer_settings(module)], depth=16)
                described[stage.recipe] = kinds.setdefault(kind, len(kinds))
            found.append(described[stage.recipe])
        return tuple(found)

    def matters(choice: Options) -> bool:
        options = range(choice.size)
        return any(
            len({layers(genes | {choice.name: i}) for i in options}) > 1 for genes in settings
        )

    return [name for name, choice in choices.items() if choice.size > 1 and not matters(choice)]
