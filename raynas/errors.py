"""The two failures that raynas explains to its user, and wording that their messages share."""

import difflib
from collections.abc import Collection, Iterable
from numbers import Integral, Real
from typing import Any


class InputError(ValueError):
    """A config, argument or file is wrong. The command line exits with status 2."""

    def __init__(self, message: str, *, argument: str | None = None) -> None:
        super().__init__(message)
        self.argument = argument  # Lets the command line point at the config's line.


class SearchError(RuntimeError):
    """A run failed or has no result to give. The command line exits with status 1."""


def listing(items: Iterable[Any], most: int = 12) -> str:
    names = [str(item) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def counted(count: float, noun: str) -> str:
    """As in "1 epoch" and "3 epochs"."""
    return f"1 {noun}" if count == 1 else f"{count:,.0f} {noun}s"


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known name, or nothing if none is close."""
    by_case = {str(other).lower(): other for other in known}
    close = difflib.get_close_matches(str(name).lower(), by_case, n=1)
    return f" Did you mean {by_case[close[0]]!r}?" if close else ""


def figure(value: float) -> str:
    """A number as people read it."""
    if isinstance(value, Integral):
        return f"{value:,d}"
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"


def require_number(
    name: str, value: Any, least: float, *, most: float | None = None, whole: bool = False
) -> None:
    fits = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not (fits and value >= least and (most is None or value <= most)):
        kind = "whole number" if whole else "number"
        span = f"of {least} or more" if most is None else f"from {least} to {most}"
        raise InputError(f"{name}: {value!r} is not a {kind} {span}", argument=name)


def one_of(name: str, value: Any, options: Collection[str]) -> str:
    """The option that a user has named, in any letter case."""
    if not (isinstance(value, str) and value.lower() in options):
        message = f"{name}: {value!r} is not one of {listing(options)}"
        if hint := suggestion(value, options):
            message += f".{hint}"
        raise InputError(message, argument=name)
    return value.lower()


def gist(error: BaseException) -> str:
    """The first line of a library's error."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:400]
