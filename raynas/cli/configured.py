"""What the commands that take a config share."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from raynas.config import Config
from raynas.engine.spec import SearchSpec, load_search
from raynas.errors import InputError, SearchError
from raynas.results import Results


@contextlib.contextmanager
def configured(arguments: argparse.Namespace) -> Iterator[tuple[Config, SearchSpec, Path]]:
    """Load the config, and trace later errors back to its lines."""
    config = Config.read(arguments.config)
    search = load_search(config)
    with explaining(config):
        yield config, search, Path(arguments.out or Path("runs", Path(arguments.config).stem))


@contextlib.contextmanager
def explaining(config: Config) -> Iterator[None]:
    try:
        # What the user's code prints is not a result.
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except SearchError:
        raise
    except Exception as error:
        if message := config.explain(error):
            raise InputError(message) from error
        raise


def load_run(path: str, config: str | None) -> Results:
    """A run, with the search of `--config` if that is given."""
    return Results.load(path, search=load_search(Config.read(config)) if config else None)
