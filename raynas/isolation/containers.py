"""Restoring the items of dicts, lists, sets and deques in place."""

import collections
import itertools
import operator
from collections.abc import Iterable
from typing import Any

KINDS: tuple[type, ...] = collections.OrderedDict, dict, list, set, collections.deque


class Containers:
    """All of one built-in type. They are checked in one pass, as there may be a million.

    Only that type's own methods are used, since a subclass may forbid or log changes.
    """

    def __init__(self, kind: Any) -> None:
        self._kind, self._is_dict = kind, issubclass(kind, dict)
        self._containers: list[Any] = []
        self._lengths: list[int] = []
        self._items: list[Any] = []  # Of all containers in a row. For dicts, the keys.
        self._values: list[Any] = []

    def add(self, container: Any) -> list[Any]:
        """Record the container, and give what it holds."""
        items = list(self._kind.__iter__(container))
        values = list(self._kind.values(container)) if self._is_dict else []
        self._containers.append(container)
        self._lengths.append(len(items))
        self._items += items
        self._values += values
        return values if self._is_dict else items

    def restore(self) -> None:
        if self._hold(self._containers, self._lengths, self._items, self._values):
            return
        kind, end = self._kind, 0
        for container, length in zip(self._containers, self._lengths, strict=True):
            start, end = end, end + length
            items, values = self._items[start:end], self._values[start:end]
            if self._hold([container], [length], items, values):
                continue
            kind.clear(container)
            if self._is_dict:
                for key, value in zip(items, values, strict=True):
                    kind.__setitem__(container, key, value)
            else:
                (kind.update if kind is set else kind.extend)(container, items)

    def _hold(
        self, containers: list[Any], lengths: list[int], items: list[Any], values: list[Any]
    ) -> bool:
        kind = self._kind
        return (
            list(map(kind.__len__, containers)) == lengths
            and _same(map(kind.__iter__, containers), items)
            and (not self._is_dict or _same(map(kind.values, containers), values))
        )


def _same(parts: Iterable[Iterable[Any]], saved: list[Any]) -> bool:
    return all(map(operator.is_, itertools.chain.from_iterable(parts), saved))
