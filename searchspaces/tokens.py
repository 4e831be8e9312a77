"""Text forms that list one option's index for each choice, as digits or as tokens."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from raynas import InputError
from raynas.errors import listing

Fields = Mapping[str, Sequence[Any]]  # Each choice's options, in the order of the text form.

QUOTES = "'\"`\u2018\u2019\u201c\u201d"
_WRAPPERS = re.compile(r"\b(?:np\.int\d\d|array|tensor)(?=\()")  # As Python prints them into logs.
_SEPARATORS = re.compile(rf"[\s,;\[\]()\ufeff{QUOTES}]+")


def words(text: str) -> list[str]:
    """The items of a list as it was pasted, whatever its brackets, quotes and line breaks."""
    return [word for word in _SEPARATORS.split(_WRAPPERS.sub("", text.lower())) if word]


def by_name(items: Sequence[str], names: Sequence[str], kind: str) -> dict[str, str]:
    """The items by name, if there is one for each."""
    if len(items) != len(names):
        end = (
            f"{names[len(items)]} is the first that is missing"
            if len(items) < len(names)
            else f"the last is for {names[-1]}"
        )
        raise InputError(f"the text form has {len(items)}, not {len(names)} {kind}: {end}")
    return dict(zip(names, items, strict=True))


def _options(items: Sequence[str], fields: Fields, kind: str) -> dict[str, Any]:
    arch = {}
    for place, (name, item) in enumerate(by_name(items, list(fields), kind).items()):
        allowed = [str(index) for index in range(len(fields[name]))]
        if item not in allowed:
            raise InputError(
                f"{name}: {item[:40]} is not one of {listing(allowed, 20)} "
                f"(position {place}, counted from 0)"
            )
        arch[name] = fields[name][int(item)]
    return arch


def parse_tokens(text: str, fields: Fields) -> dict[str, Any]:
    return _options(words(text), fields, "tokens")


def parse_digits(text: str, fields: Fields) -> dict[str, Any]:
    return _options("".join(words(text)), fields, "digits (leading zeros count)")


def format_tokens(arch: Mapping[str, Any], fields: Fields) -> str:
    return str([options.index(arch[name]) for name, options in fields.items()])


def format_digits(arch: Mapping[str, Any], fields: Fields) -> str:
    return "".join(str(options.index(arch[name])) for name, options in fields.items())
