"""`raynas audit`"""

import argparse
import contextlib
import json
import sys

from raynas.audit.audit import FEWEST, Audit
from raynas.audit.findings import save
from raynas.cli.configured import load_run
from raynas.cli.show import print_table
from raynas.errors import InputError, require_number
from raynas.report.audit import worded
from raynas.report.page import write_report
from raynas.system.progress import say


def main(arguments: argparse.Namespace) -> None:
    _check(arguments)
    results = load_run(arguments.run, arguments.config)
    with contextlib.redirect_stdout(sys.stderr):  # What the user's code prints is not a result.
        found = Audit(results, arguments).make()
    save(found, results.directory)
    write_report(results.directory)
    if arguments.json:
        print(json.dumps(found, indent=2))
        return
    text = worded(found)
    print(text["heading"], end="\n\n")
    rows = [dict(zip(text["columns"], row, strict=True)) for row in text["rows"]]
    print_table(rows, [], list(text["columns"]), sys.stdout)
    print("", text["ceiling"], "", text["verdict"], *(f"- {x}" for x in text["next"]), sep="\n")
    say(f"Wrote audit.png, audit.json and report.html in {arguments.run}")


def _check(arguments: argparse.Namespace) -> None:
    for name, least in (("networks", FEWEST), ("repeats", 0), ("epochs", 1)):
        if (value := getattr(arguments, name)) is not None:
            require_number(f"--{name}", value, least, whole=True)
            if arguments.table and name != "networks":
                raise InputError(f"--{name} is for training, and with --table nothing is trained")
    if arguments.column and not arguments.table:
        raise InputError("--column names a column of --table")
