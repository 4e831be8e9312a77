"""Reading what a user gives to name a candidate: a dict, a row of results or a text form."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from raynas.errors import InputError
from raynas.input_limits import check_depth
from raynas.spaces.candidate import Arch
from raynas.spaces.choices import unknown_choice
from raynas.spaces.text_form import parse_text
from raynas.spaces.tune_dict import within

if TYPE_CHECKING:
    from raynas.spaces.space import Space


def values_of(space: Space, given: Arch) -> dict[str, Any]:
    """The given values under flat keys, not yet checked against the choices' options."""
    if space.family and space.family.parse and _is_unquoted_text(space, given):
        given = repr(given)
    if isinstance(given, str):
        values = parse_text(given, space.family, list(map(str, space.hyper)))
        refuse_unknown(space, values)
        return values
    if not isinstance(given, Mapping):
        raise InputError(f"{given!r} is neither a dict of choices nor a text form in quotes")
    return _flat(given)


def refuse_unknown(space: Space, values: Mapping[str, Any]) -> None:
    for name in values.keys() - space.known_keys:
        if not any(within(name, key) or within(key, name) for key in space.known_keys):
            raise unknown_choice(name, [choice.key for choice in space.choices])


def _is_unquoted_text(space: Space, given: Any) -> bool:
    """Some published text forms are Python literals: a list of tokens, or a dict of lists."""
    if isinstance(given, Mapping):
        has_lists = any(isinstance(value, list) for value in given.values())
        return has_lists and space.known_keys.isdisjoint(given)
    return isinstance(given, list | tuple)


def _flat(values: Mapping[str, Any], depth: int = 1) -> dict[str, Any]:
    """Each container appears both whole and item by item."""
    flat = {str(key): value for key, value in values.items()}
    for key, value in list(flat.items()):
        check_depth(key, depth)
        if isinstance(value, Mapping | list | tuple):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            flat |= _flat({f"{key}/{name}": item for name, item in items}, depth + 1)
    return flat
