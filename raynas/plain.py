"""Python values as the plain data that rows, text forms and the journal hold."""

import ast
import contextlib
import datetime
import enum
import math
import os
from collections.abc import Iterator, Mapping
from numbers import Number, Real
from typing import Any

_SPELT_IN_FULL = (str, Number, os.PathLike, datetime.date, datetime.timedelta, enum.Enum)


def plain(value: Any) -> Any:
    """The value as JSON data. Other objects go by a name that is the same in every process."""
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value), key=repr)
    if hasattr(value, "__name__"):
        return str(value.__name__)
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    name = str(value)
    return type(value).__name__ if " at 0x" in name else name


def metric_value(value: Any) -> Any:
    """As `plain`, with a one-element array as its number, and None for NaN and infinity."""
    if math.prod(getattr(value, "shape", (0,))) == 1:
        value = value.item()
    return None if isinstance(value, float) and not math.isfinite(value) else plain(value)


def is_metric(value: Any) -> bool:
    """Whether `plain` keeps its content, and not just a name for it."""
    if isinstance(value, Mapping | list | tuple | set | frozenset):
        return all(map(is_metric, value.values() if isinstance(value, Mapping) else value))
    if hasattr(value, "tolist") and not isinstance(value, type):
        return getattr(value, "dtype", None) != "O" or is_metric(value.tolist())
    return value is None or isinstance(value, _SPELT_IN_FULL)


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def is_finite(value: Any) -> bool:
    """Whether it is a number to compare and to draw. The bound leaves room to subtract any two."""
    return isinstance(value, int | float) and abs(value) < 1e300


def to_text(value: Any) -> str:
    """A plain value in a text form."""
    if isinstance(value, list):
        return f"[{','.join(map(to_text, value))}]"
    return str(value)


def from_text(text: str) -> Any:
    """The number, list or other literal that `text` spells, else the text. Nothing is run."""
    with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return plain(ast.literal_eval(text.strip()))
    return text.strip()


def flatten(nested: Mapping[Any, Any], *, lists: bool = False) -> dict[str, Any]:
    """Leaves keyed like `optimizer/lr`. With `lists`, their items are keyed like `widths/0`."""

    def leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
        if lists and isinstance(value, list | tuple) and value:
            value = dict(enumerate(value))
        if isinstance(value, Mapping) and value:
            for name, item in value.items():
                yield from leaves(f"{key}/{name}", item)
        else:
            yield key, value

    return dict(leaf for key, value in nested.items() for leaf in leaves(str(key), value))
