"""A trial's own copy of its config."""

import copy
from collections.abc import Callable, Container
from typing import Any

from raynas.isolation.libraries import is_left_alone

PLAIN = frozenset({int, float, complex, bool, str, bytes, range, type(None)})


def copied(
    config: Any,
    restored: Container[int] = (),
    shared: Callable[[Any], None] = lambda value: None,
) -> Any:
    """A deep copy, in which functions, classes and what cannot be copied stay as they are.

    So do the objects whose ids are in `restored`. `shared` is told of all that stay, and of the
    classes of those that are copied.
    """
    memo: dict[int, Any] = {}

    def duplicate(value: Any) -> Any:
        kind = type(value)
        if kind in PLAIN:
            return value
        if id(value) in memo:
            return memo[id(value)]
        if kind is dict:
            memo[id(value)] = {}
            memo[id(value)].update({key: duplicate(item) for key, item in value.items()})
        elif kind is list:
            memo[id(value)] = []
            memo[id(value)].extend(map(duplicate, value))
        elif kind is tuple:
            return tuple(map(duplicate, value))
        else:
            memo[id(value)] = deep(value)
        return memo[id(value)]

    def deep(value: Any) -> Any:
        if type(value) is object or id(value) in restored or is_left_alone(value):
            return value
        attempt = {key: item for key, item in memo.items() if key != id(memo)}
        try:
            result = copy.deepcopy(value, attempt)
        except Exception:
            result = value
        if result is value:
            shared(value)
            return value
        originals = attempt.pop(id(attempt), [])  # `deepcopy` lists there all that it has copied.
        for original in originals:
            shared(type(original))
            if type(original) in (dict, list, tuple):
                for item in original.values() if type(original) is dict else original:
                    if callable(item) and id(item) not in attempt:
                        shared(item)
        memo.update(attempt)
        memo.setdefault(id(memo), []).append(originals)  # Their ids must not be used again.
        return result

    return duplicate(config)
