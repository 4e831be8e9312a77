"""The flag `--shape`."""

import re

from raynas.errors import InputError

MOST_NUMBERS = 2**28  # In one input: a 3-channel image of 9,000 px has fewer.


def parsed(text: str) -> tuple[int, ...]:
    """`3,224,224`, also as `3x224x224` or `(3, 224, 224)`."""
    sizes, product = re.split(r"[\s,x\u00d7]+", text.lower().strip("()[], \t")), 1
    for size in sizes:
        if not re.fullmatch(r"[1-9][0-9]{0,9}", size):
            raise InputError(f"--shape: {text[:60]!r} is not one input's sizes, like 3,224,224")
        if (product := product * int(size)) > MOST_NUMBERS:
            raise InputError(f"--shape: an input has at most {MOST_NUMBERS:,} numbers")
    return tuple(map(int, sizes))
