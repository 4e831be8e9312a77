"""`raynas train`"""

import argparse

from raynas import runner
from raynas.cli.configured import configured


def main(arguments: argparse.Namespace) -> None:
    with configured(arguments) as (config, search, out):
        weights = runner.train(search, out, config)
    print(out / weights.name)
