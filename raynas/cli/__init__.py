"""The command line. Each command's module is imported only when that command runs."""

import importlib
import io
import os
import sys
from collections.abc import Sequence

from raynas.cli.arguments import parser
from raynas.errors import InputError, SearchError
from raynas.system.memory import collect_less_often
from raynas.system.progress import ticking
from raynas.system.signals import interruptible


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A choice may be text that the terminal lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    if arguments.version:
        from importlib.metadata import version

        print(version("raynas"))
        return 0
    if arguments.command is None:
        parser().print_help(sys.stderr)
        return 2
    try:
        with interruptible(), ticking(arguments.command != "watch"):
            importlib.import_module(f"raynas.cli.{arguments.command}").main(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        if arguments.command == "watch":
            return _fail("stopped watching", 130)
        return _fail("interrupted. The same command goes on from what is recorded", 130)
    except InputError as error:
        return _fail(f"error: {error}", 2)
    except SearchError as error:
        return _fail(f"error: {error}", 1)
    except BrokenPipeError:  # The reader, such as `head`, has all it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        return _fail(f"error: {where}{error.strerror or error}", 1)
    return 0


def run() -> int:
    """`main` as a whole process."""
    collect_less_often()
    return main()


def _fail(message: str, status: int) -> int:
    try:
        print(f"raynas: {message}", file=sys.stderr, flush=True)
    except OSError:  # The reader, such as `tee`, got the same signal, or the log's disk is full.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    return status
