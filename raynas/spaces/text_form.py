"""Candidates as text: a family's published form, or `name=value,...`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from raynas.errors import InputError
from raynas.plain import from_text, to_text

if TYPE_CHECKING:
    from raynas.spaces.family import Family

MOST_CHARACTERS = 100_000

# A separator counts only before the next `name=`, as values such as [3,5] hold commas too.
_SEPARATOR = re.compile(r"[,;\n](?=[^,;\n=()\[\]]+=)")


def parse_text(text: str, family: Family | None, others: Sequence[str] = ()) -> dict[str, Any]:
    """The values that a text names. They are checked against the choices later.

    After a published form may come `,name=value` for the `others`, which it does not cover.
    """
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"a text form has at most {MOST_CHARACTERS:,} characters")
    text = text.strip()
    if family and family.parse:
        names = "|".join(map(re.escape, others))
        first_pair = rf"[,;\s]({names})(/[^=,;\s]{{0,200}})?\s{{0,9}}="
        if others and (rest := re.search(first_pair, text)):
            arch, pairs = text[: rest.start()].rstrip(",; "), text[rest.start() + 1 :]
            return {**family.informed(family.parse, arch), **parse_text(pairs, None)}
        return dict(family.informed(family.parse, text))
    if not text:
        return {}
    values: dict[str, Any] = {}
    for pair in _SEPARATOR.split(text):
        name, equals, value = (part.strip(" \t\r\n,;") for part in pair.partition("="))
        if not equals:
            raise InputError(f"{pair[:60]!r} is not of the form name=value,name=value")
        if name in values:
            raise InputError(f"{name} is given twice")
        typed = from_text(value)
        values[name] = typed if to_text(typed) == value else value  # 007 may be an option's name.
    return values


def format_text(values: Mapping[str, Any], family: Family | None) -> str:
    if family and family.format:
        return str(family.informed(family.format, values))
    return ",".join(f"{name}={to_text(value)}" for name, value in values.items())
