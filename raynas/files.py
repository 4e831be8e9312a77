"""Writing a file whole or not at all."""

import contextlib
import csv
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a draft to write, which takes the place of `path` only if all goes well."""
    draft = path.with_name(f".{path.stem}.draft{path.suffix.lower()}")
    try:
        yield draft
        draft.replace(path)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    columns = list({key: None for row in rows for key in row})
    columns.sort(key=lambda key: (key == "error", key == "status"))
    with replacing(path) as draft, draft.open("w", -1, "utf-8", "replace", "") as file:
        writer = csv.writer(file)
        writer.writerow(map(_cell, columns))
        writer.writerows([_cell(row.get(key, "")) for key in columns] for row in rows)


def _cell(value: Any) -> Any:
    """Spreadsheets run text that starts like a formula; an apostrophe keeps it text."""
    if isinstance(value, str):
        return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
    return json.dumps(value) if isinstance(value, list | dict) else value
