"""Lists that start empty and that trials append to, as in `seen = []`.

Each trial finds such a list empty. Between trials and afterwards it has the items of all of them.
"""

import contextlib
import operator
import sys
from collections.abc import Iterator
from typing import Any

# By id: the list, and what trials have put there.
_collected: dict[int, tuple[list[Any], list[Any]]] = {}
is_collecting = True  # Not on a worker, where nobody would read the items.


def is_collector(value: Any) -> bool:
    """Whether it is a list that was empty, and holds exactly what trials have put there."""
    if id(value) not in _collected:
        return False
    items = _collected[id(value)][1]
    return len(value) == len(items) and all(map(operator.is_, value, items))


class Collector:
    def __init__(self, value: list[Any]) -> None:
        self._list = value
        self._earlier: list[Any] | None = None  # Its items, while a trial has the list.

    def lend(self) -> None:
        self._earlier = list(self._list)
        self._list.clear()

    def restore(self) -> None:
        if self._earlier is not None:
            items = self._earlier + self._list if is_collecting else []
            self._earlier = None
            self._list[:] = items
            if items:
                _collected[id(self._list)] = self._list, items


@contextlib.contextmanager
def emptied() -> Iterator[None]:
    """All collectors as a trial should find them, for sending to workers."""
    full = [pair for pair in _collected.values() if is_collector(pair[0])]
    try:
        for value, _ in full:
            value.clear()
        yield
    finally:
        for value, items in full:
            value[:] = items


def forget_unused() -> None:
    """A list cannot be referred to weakly, so those that only this module holds are dropped."""
    for key in list(_collected):
        if sys.getrefcount(_collected[key][0]) <= 2:
            del _collected[key]
