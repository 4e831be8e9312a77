"""The values of flags that several commands have, as people type them."""

import math
import re
from pathlib import Path

from raynas.errors import InputError, listing
from raynas.input_limits import checked_shape

PLOT_SUFFIXES = (".png", ".pdf", ".svg")
_SCALES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9}


def input_shape(text: str) -> tuple[int, ...]:
    """`3,224,224`, also as `3x224x224` or `(3, 224, 224)`."""
    sizes = re.split(r"[\s,x\u00d7]+", text.lower().strip("()[], \t"))
    if not all(re.fullmatch(r"[1-9][0-9]{0,9}", size) for size in sizes):
        raise InputError(f"--shape: {text[:60]!r} is not one input's sizes, like 3,224,224")
    return checked_shape(list(map(int, sizes)))


def limit(text: str, flag: str = "--at-most") -> tuple[str, float]:
    """`macs=2500000`, also as `2.5e6`, `2.5M` or, as tables print it, `2,500,000`."""
    name, _, number = (part.strip() for part in text.partition("="))
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", number):
        number = number.replace(",", "")
    scale = number[-1:].lower() if number[-1:].lower() in _SCALES else ""
    try:
        value = float(number[: len(number) - len(scale)]) * _SCALES[scale]
    except ValueError:
        value = math.nan
    if not name or not math.isfinite(value):
        raise InputError(f"{flag}: {text!r} is not of the form macs=2500000 or macs=2.5M")
    return name, value


def plot_path(text: str) -> Path:
    path = Path(text).expanduser()
    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise InputError(f"--plot: {text!r} does not end in one of {listing(PLOT_SUFFIXES)}")
    if path.is_dir():
        raise InputError(f"--plot: {text} is a folder")
    if not path.parent.is_dir():
        raise InputError(f"--plot: there is no folder {path.parent}")
    return path
