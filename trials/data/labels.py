"""Numbering classes that have names as the model numbers them."""

from collections.abc import Sequence


def model_labels(names: Sequence[str], class_names: Sequence[str]) -> list[int] | None:
    """The model's label for each of the data's classes, or None if it lacks any of them."""
    known = {name.casefold(): label for label, name in enumerate(class_names)}
    if names and all(name.casefold() in known for name in names):
        return [known[name.casefold()] for name in names]
    names = [name.upper().removeprefix("LABEL_") for name in names]  # As a pipeline writes them.
    # Numbers are the model's own labels, unless they count from 1 or leave gaps in all its classes.
    if names and all(name.isdecimal() and int(name) < len(class_names) for name in names):
        return list(map(int, names))
    return None
