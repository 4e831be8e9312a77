"""NAS-Bench-Macro (Su et al., 2021): eight layers, each skipped or one of two mobile blocks."""

from collections.abc import Iterator
from functools import partial

from raynas import Stage, space
from raynas.errors import require_number
from searchspaces.blocks import Choose, Shape, classifier, conv, mobile_block, require_image
from searchspaces.tokens import format_digits, parse_digits

OPS = ["skip", "k3e3", "k5e6"]  # In the order of the text form's digits.
KERNEL_AND_EXPANSION = {"k3e3": (3, 3), "k5e6": (5, 6)}
FIELDS = {f"layer{layer}": OPS for layer in range(8)}
OPENING = (0, 2, 5)  # These layers halve the resolution and double the width.


@space(parse=partial(parse_digits, fields=FIELDS), format=partial(format_digits, fields=FIELDS))
def macro(
    choose: Choose, shape: Shape = (3, 32, 32), classes: int = 10, width: int = 32
) -> Iterator[Stage]:
    """NAS-Bench-Macro: 6,561 chains of mobile blocks."""
    require_number("width", width, 1, whole=True)
    require_image(shape, halvings=len(OPENING))
    yield Stage("stem", conv, shape[0], width, 3)
    w_in = width
    for layer in range(len(FIELDS)):
        op = choose(f"layer{layer}", OPS)
        stride = 2 if layer in OPENING else 1
        name, w_out = f"layer{layer}_{op}", w_in * stride
        if op != "skip":
            yield Stage(name, mobile_block, w_in, w_out, *KERNEL_AND_EXPANSION[op], stride)
        elif stride == 2:
            yield Stage(name, conv, w_in, w_out, stride=2, activation=None)
        w_in = w_out
    yield Stage("expand", conv, w_in, 40 * width)
    yield Stage("head", classifier, 40 * width, classes)
