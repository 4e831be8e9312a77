"""Limits on the size of spaces and inputs. docs/limits.md lists them."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from raynas.errors import InputError

MOST_CHOICES = 1000
MOST_OPTIONS = 100_000  # Of all choices together.
MOST_NETWORK_OPTIONS = 1000  # Of one choice of a network: each is built when the space is explored.
MOST_STAGES = 10_000
MOST_DEPTH = 32
MOST_ELEMENTS = 2**26  # Of one input: a 4K video frame has 25 million.


def check_choices(choices: int, options: int) -> None:
    if choices > MOST_CHOICES:
        raise InputError(
            f"a space has at most {MOST_CHOICES:,} choices. Fix some, or let several layers "
            "read the same one",
            argument="space",
        )
    if options > MOST_OPTIONS:
        raise InputError(
            f"a space has at most {MOST_OPTIONS:,} options in all its lists. For a long run of "
            "numbers, use tune.randint or tune.uniform",
            argument="space",
        )


def check_depth(key: str, depth: int) -> None:
    if depth > MOST_DEPTH:
        raise InputError(
            f"{key[:60]}... is nested over {MOST_DEPTH} deep, or holds itself. Flatten it",
            argument="space",
        )


def checked_shape(shape: Any) -> tuple[int, ...]:
    is_whole = isinstance(shape, Sequence) and all(isinstance(x, Integral) for x in shape)
    if not (is_whole and min(shape, default=1) > 0):
        raise InputError(f"shape: {shape!r} is not a tuple of sizes, such as (3, 224, 224)")
    if math.prod(map(int, shape)) > MOST_ELEMENTS:
        raise InputError(
            f"an input of shape {list(shape)} has over {MOST_ELEMENTS:,} elements. Give a "
            "smaller shape"
        )
    return tuple(map(int, shape))
