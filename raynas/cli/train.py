"""`raynas train`"""

import argparse
import sys
from functools import partial

from raynas import runner
from raynas.cli.configured import configured
from raynas.cli.search import print_outcome
from raynas.cli.show import print_rows
from raynas.results import Results
from raynas.spaces.space import as_space


def main(arguments: argparse.Namespace) -> None:
    stdout = sys.stdout
    with configured(arguments) as (config, search, out):
        space = as_space(search.space)
        if arguments.arch is not None:
            row = runner.train_alone(search, out, config, arguments.arch, arguments.changed)
            results = Results.load(out)
            print_rows(results, [row], stdout)
            print(out / results.checkpoint(row).relative_to(results.path), file=stdout)
        elif space.family or space.choices:
            print(out / runner.train(search, out, config, arguments.changed).name, file=stdout)
        else:  # There is one network, so training it is the whole search.
            finished = partial(print_outcome, search, stdout)
            runner.run(search, out, None, False, config, finished, arguments.changed)
