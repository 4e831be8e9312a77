"""`raynas stats`"""

import argparse
import contextlib
import json
import sys
from typing import Any

from raynas.cli.configured import load_run
from raynas.cli.flags import input_shape, limit
from raynas.errors import InputError, listing, require_number
from raynas.statistics import tables
from raynas.statistics.stats import stats
from raynas.system.progress import say


def main(arguments: argparse.Namespace) -> None:
    require_number("--bar-length", arguments.bar_length, 0, most=200)
    at_most = dict(map(limit, arguments.at_most or ()))
    counts: Any = dict(map(_count, arguments.count or ()))
    shape = None if arguments.shape is None else input_shape(arguments.shape)
    with contextlib.redirect_stdout(sys.stderr):  # What the user's code prints is not a result.
        model = load_run(arguments.model, arguments.config) if arguments.config else arguments.model
        found = stats(
            model,
            shape,
            classes=arguments.classes,
            inputs=arguments.input,
            arch=arguments.arch,
            at_most=at_most,
            counts=counts,
        )
    if arguments.tensorboard or arguments.all:
        folder = arguments.tensorboard or "log"
        found.write_graph(folder)
        say(f"Wrote the graph. To see it: tensorboard --logdir {folder}")
    if arguments.json:
        print(json.dumps(found.as_dict(), indent=2))
    else:
        which = [name for name in tables.TABLES if getattr(arguments, name) or arguments.all]
        print(tables.text(found, which or tables.TABLES, arguments.bar_length))
    if found.uncounted:
        say(
            f"Warning: the MACs leave out {listing(map(ascii, found.uncounted))}. "
            "Give the count of one call with --count NAME=MACS"
        )


def _count(text: str) -> tuple[str, Any]:
    try:
        name, macs = limit(text)
    except InputError:
        message = f"--count: {text!r} is not of the form fft_r2c=2500 or MyLayer=2.5M"
        raise InputError(message) from None
    return name, lambda inputs, outputs: macs
