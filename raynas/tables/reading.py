"""Reading tables of results: CSV as spreadsheets save it, NAS-Bench-Macro's JSON, or a run."""

import contextlib
import csv
import io
import json
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raynas.errors import InputError, listing, suggestion
from raynas.goal import Row
from raynas.plain import to_text
from raynas.results import Results

MOST_BYTES = 1 << 30
MOST_TITLE_LINES = 300
MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "-"}

_GROUPING = re.compile(r"(?<=\d)[ _'\u2019\u00a0\u202f](?=\d{3})")
_PLAIN = re.compile(r"[-+.,0-9eEnul]*")
_NOTATIONS = {
    mark: re.compile(rf"[+-]?(\d+|[1-9]\d{{0,2}}(\{group}\d{{3}})+)?(\{mark}\d*)?(e[+-]?\d+)?")
    for mark, group in (".,", ",.")
}


@dataclass
class Table:
    """Cells stay text until someone asks for numbers, so that `00000000` keeps its zeros."""

    name: str
    columns: dict[str, list[str]]
    places: list[str]  # Where each row is in the file, for messages.
    decimal: str | None = "."  # None: the cells must tell.
    choices: Collection[str] = ()  # Of a run: the columns that are no results.

    def column(self, name: str) -> str:
        """The table's own spelling of a column's name."""
        for column in (name, *self.columns):
            if column in self.columns and loose(column) == loose(name):
                return column
        raise InputError(
            f"{self.name} has no column {name!r}, only {listing(self.columns, 30)}."
            + suggestion(name, self.columns)
        )

    def scores(self, column: str) -> list[Any]:
        """As `numbers`, for a column that may hold no text."""
        values = self.numbers(column)
        if text := next((value for value in values if isinstance(value, str)), None):
            place = self.places[values.index(text)]
            raise InputError(f"{self.name}, {place}: {column} is {text!r}, not a number")
        return values

    def is_numeric(self, column: str) -> bool:
        return any(isinstance(value, int | float) for value in self.numbers(column))

    def rows(self, wanted: Sequence[int]) -> list[Row]:
        """Those rows, with numbers as numbers."""
        cells = {name: [column[row] for row in wanted] for name, column in self.columns.items()}
        part = Table(self.name, cells, [self.places[row] for row in wanted], self._mark(()))
        values = {
            "arch" if loose(name) == "arch" else name: (
                cells[name] if loose(name) in ("arch", "tuple") else part.numbers(name)
            )
            for name in cells
        }
        return [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]

    def _mark(self, cells: Iterable[str]) -> str | None:
        everything = (cell for other in self.columns.values() for cell in other)
        return self.decimal or _decimal_mark(cells) or _decimal_mark(everything)

    def numbers(self, column: str) -> list[Any]:
        """A column's cells as numbers, None where missing, and text where they are neither."""
        cells = self.columns[column]
        if (mark := self._mark(cells)) == "." and (simple := _plain_numbers(cells)):
            return simple
        for cell, place in zip(cells, self.places, strict=True) if mark is None else ():
            if "," in cell and _number(cell, ".") is not None:
                raise InputError(
                    f"{self.name}, {place}: the comma of {cell} in {column} may mark decimals or "
                    "thousands. Save the table with decimal points and no thousands separator"
                )
        values = {cell: _number(cell, mark or ".") for cell in set(cells)}
        return [
            (None if cell.lower() in MISSING else cell) if values[cell] is None else values[cell]
            for cell in cells
        ]


def _plain_numbers(cells: list[str]) -> list[Any] | None:
    """Most columns are numbers as programs write them, which JSON reads ten times as fast."""
    text = ",".join(cell or "null" for cell in cells)
    with contextlib.suppress(ValueError):
        if _PLAIN.fullmatch(text) and len(values := json.loads(f"[{text}]")) == len(cells):
            return None if math.inf in values or -math.inf in values else values
    return None


def _number(cell: str, mark: str) -> float | None:
    text = _GROUPING.sub("", cell.lower().replace("\u2212", "-")).removesuffix("%").strip()
    if len(text) > 100 or not _NOTATIONS[mark].fullmatch(text):
        return None
    text = text.replace("," if mark == "." else ".", "").replace(",", ".")
    try:
        if cell.endswith("%"):
            return float(f"{float(text) / 100:.15g}")
        value = int(text) if text.lstrip("+-").isdigit() else float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def _decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark of the first cell that is a number in one notation only."""
    for cell in cells:
        if "," in cell or "." in cell:
            marks = [mark for mark in _NOTATIONS if _number(cell, mark) is not None]
            if len(marks) == 1:
                return marks[0]
    return None


def loose(name: str) -> str:
    """Column names match whatever their letter case and spacing."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def read_table(path: Path, keys: Collection[str]) -> Table:
    """`keys` are names, one of which the header must have."""
    if path.is_dir():
        return _from_run(path)
    if not path.is_file():
        raise InputError(f"there is no table {path}")
    if path.stat().st_size > MOST_BYTES:
        raise InputError(f"{path} is larger than a table may be, {MOST_BYTES >> 20:,} MiB")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'") from None
    if path.suffix.lower() == ".json":
        return _from_macro(str(path), text)
    return _from_csv(str(path), text, keys)


def _from_csv(name: str, text: str, keys: Collection[str]) -> Table:
    wanted, headers = set(map(loose, keys)), []
    top = text.split("\n", MOST_TITLE_LINES)[:MOST_TITLE_LINES]
    try:
        for separator in ",;\t|":
            for index, line in enumerate(top):
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                if found := len(wanted.intersection(map(loose, cells))):
                    headers.append((found, sum(map(bool, cells)), -index, separator))
        if not headers:
            raise InputError(f"{name} has no header with a column named {listing(keys)}")
        *_, index, separator = max(headers)
        reader = csv.reader(
            io.StringIO(text.split("\n", -index)[-1]), delimiter=separator, skipinitialspace=True
        )
        clean = _text if "'" in text or '="' in text else str.strip
        # Tuples of text cost the garbage collector nothing, and lists would take most of the time.
        rows = [(reader.line_num - index, tuple(map(clean, row))) for row in reader]
    except csv.Error as error:
        raise InputError(f"{name} is not a CSV file: {error}") from None
    header = rows[0][1]
    for column, count in Counter(map(loose, filter(None, header))).items():
        if count > 1:
            raise InputError(f"{name} has {count} columns named {column}")
    rows = [(line, row) for line, row in rows[1:] if any(row) and row != header]
    for number, row in rows:
        if any(row[len(header) :]):
            raise InputError(
                f"{name}, line {number}: {len(row)} cells under a header of {len(header)}. "
                f"A cell that holds {separator!r} needs quotes"
            )
    full = [row + ("",) * (len(header) - len(row)) for _, row in rows]
    columns = {column: [row[at] for row in full] for at, column in enumerate(header) if column}
    return Table(name, columns, [f"line {line}" for line, _ in rows], decimal=None)


def _text(cell: str) -> str:
    """Without the marks by which spreadsheets keep a cell text: `'=1` and `="007"`."""
    cell = cell.strip()
    if cell.startswith('="') and cell.endswith('"'):
        return cell[2:-1]
    return cell[1:] if cell.startswith("'") and not cell.endswith("'") else cell


def _from_macro(name: str, text: str) -> Table:
    try:
        entries = json.loads(text, object_pairs_hook=list)  # A dict would hide a duplicate.
        rows = [(arch, dict(fields)) for arch, fields in entries]
        columns = {
            "arch": [str(arch) for arch, _ in rows],
            "accuracy": [repr(row["mean_acc"] / 100) for _, row in rows],
            "macs": [repr(row["flops"]) for _, row in rows],
            "params": [repr(row["params"]) for _, row in rows],
        }
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(
            f"{name} is not NAS-Bench-Macro's JSON, which gives each architecture its mean_acc, "
            f"flops and params ({type(error).__name__}: {error})"
        ) from None
    return Table(name, columns, [f"entry {number}" for number in range(1, len(rows) + 1)])


def _from_run(path: Path) -> Table:
    results = Results.load(path)
    numbered = enumerate(results.rows, 1)
    rows = {
        f"row {number}": row for number, row in numbered if row["status"] in ("ok", "infeasible")
    }
    names = {name: None for row in rows.values() for name in row if name != "status"}
    columns = {
        name: ["" if row.get(name) is None else to_text(row[name]) for row in rows.values()]
        for name in names
    }
    return Table(str(path), columns, list(rows), choices=results._choices)
