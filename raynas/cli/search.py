"""`raynas search`"""

import argparse
import shlex
import sys
from functools import partial
from typing import TextIO

from raynas import runner
from raynas.cli.configured import configured
from raynas.cli.show import print_front
from raynas.engine.spec import SearchSpec, ladder_of
from raynas.storage.run import Run
from raynas.system.progress import say
from raynas.trainables.trial import as_trial


def main(arguments: argparse.Namespace) -> None:
    stdout = sys.stdout
    with configured(arguments) as (config, search, out):
        address, inline, changed = arguments.address, arguments.inline, arguments.changed
        finished = partial(print_outcome, search, stdout)
        runner.run(search, out, address, inline, config, finished, changed, arguments.retry_failed)


def print_outcome(search: SearchSpec, file: TextIO, results: Run) -> None:
    """Print a finished run's front, and how to export its best network."""
    print_front(results, file)
    has_failed = results.final and all(row["status"] == "failed" for row in results.final)
    last = [search.trial, *(rung.trial for rung in ladder_of(search))][-1]
    if as_trial(last).keeps_weights and not has_failed:
        name = shlex.quote(results.directory.name)
        if results.history.baselines and "accuracy" in results.goal.objectives:
            within = f"raynas export {name} --within accuracy=0.01 -o fast.onnx"
            say(f"To get the cheapest within a point of the original: {within}")
        else:
            say(f"To get the best as a file: raynas export {name} -o best.onnx")
