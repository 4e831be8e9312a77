"""NAS-Bench-Macro (Su et al., 2021): eight layers, each skipped or one of two mobile blocks."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from raynas import InputError, Stage, space
from raynas.errors import require_number
from searchspaces.blocks import classifier, conv, mobile_block

OPS = ["skip", "k3e3", "k5e6"]  # In the order of the text form's digits.
KERNEL_AND_EXPANSION = {"k3e3": (3, 3), "k5e6": (5, 6)}
LAYERS = 8
OPENING = (0, 2, 5)  # These layers halve the resolution and double the width.


def _parse(text: str) -> dict[str, str]:
    digits = [character for character in text if character not in " \t\r\n,[]()'\""]
    if len(digits) != LAYERS:
        raise InputError(
            f"{text[:60]!r} is not {LAYERS} digits like 01201201 (leading zeros count)"
        )
    for layer, digit in enumerate(digits):
        if digit not in ("0", "1", "2"):
            raise InputError(f"layer{layer}: {digit} is not one of 0, 1, 2")
    return {f"layer{layer}": OPS[int(digit)] for layer, digit in enumerate(digits)}


def _format(arch: Mapping[str, Any]) -> str:
    return "".join(str(OPS.index(arch[f"layer{layer}"])) for layer in range(LAYERS))


@space(parse=_parse, format=_format)
def macro(
    choose: Callable[..., Any],
    shape: tuple[int, ...] = (3, 32, 32),
    classes: int = 10,
    width: int = 32,
) -> Iterator[Stage]:
    """NAS-Bench-Macro: 6,561 chains of mobile blocks."""
    require_number("width", width, 1, whole=True)
    yield Stage("stem", conv, shape[0], width, 3)
    w_in = width
    for layer in range(LAYERS):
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
