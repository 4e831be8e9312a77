"""`raynas search`"""

import argparse
import shlex
import sys

from raynas import runner
from raynas.cli.configured import configured
from raynas.cli.show import print_front
from raynas.progress import say
from raynas.results import Results


def main(arguments: argparse.Namespace) -> None:
    stdout = sys.stdout

    def finished(results: Results) -> None:
        print_front(results, stdout)
        if results.best.get("arch") is not None and not callable(search.trial):
            say(f"To get the best as a file: raynas export {shlex.quote(str(out))} -o best.onnx")

    with configured(arguments) as (config, search, out):
        runner.run(search, out, arguments.address, arguments.inline, config, finished)
