"""`raynas search`"""

import argparse
import shlex
import sys

from raynas import runner
from raynas.cli.configured import configured
from raynas.cli.show import print_front
from raynas.progress import say
from raynas.results import Results
from raynas.trial import as_trial


def main(arguments: argparse.Namespace) -> None:
    stdout = sys.stdout

    def finished(results: Results) -> None:
        print_front(results, stdout)
        if "arch" in results.best and as_trial(search.trial).keeps_weights:
            say(f"To get the best as a file: raynas export {shlex.quote(str(out))} -o best.onnx")

    with configured(arguments) as (config, search, out):
        runner.run(search, out, arguments.address, arguments.inline, config, finished)
