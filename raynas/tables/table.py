"""A table of text cells, and the numbers that they spell in any notation."""

import contextlib
import json
import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from raynas.errors import InputError, listing, suggestion
from raynas.goal import Row
from raynas.plain import is_number

LONGEST_NUMBER = 100
MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "-"}
_GROUPING = re.compile(r"(?<=\d)[ _'\u2019\u00a0\u202f](?=\d{3})")
_PLAIN = re.compile(r"[-+.,0-9eEnul]*")
_NOTATIONS = {
    mark: re.compile(rf"[+-]?(\d+|[1-9]\d{{0,2}}(\{group}\d{{3}})+)?(\{mark}\d*)?(e[+-]?\d+)?")
    for mark, group in (".,", ",.")
}


@dataclass
class Table:
    """The columns of a CSV file, a JSON file or a run, by name.

    Cells stay text until they are asked for as numbers, so that `00000000` keeps its zeros.
    """

    name: str
    columns: dict[str, list[str]]
    places: list[str]  # Where each row is in the file, for messages.
    decimal: str | None = "."  # The decimal mark. None: it is inferred from the cells.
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

    def metrics(self) -> dict[str, str]:
        """The columns of numbers that are results, by their normalised names."""
        names = {loose(name): name for name in self.columns if name not in self.choices}
        return {
            key: name
            for key, name in names.items()
            if key not in ("arch", "index") and any(map(is_number, self.numbers(name)))
        }

    def by_arch(self) -> dict[str, int]:
        """Each architecture's row."""
        rows: dict[str, int] = {}
        for row, arch in enumerate(self.columns[self.column("arch")]):
            if arch and (first := rows.setdefault(arch_key(arch), row)) != row:
                raise InputError(
                    f"{self.name}, {self.places[row]}: {arch} is also on {self.places[first]}"
                )
        return rows

    def rows(self, wanted: Sequence[int]) -> list[Row]:
        """Those rows, with numbers as numbers."""
        cells = {name: [column[row] for row in wanted] for name, column in self.columns.items()}
        part = Table(self.name, cells, [self.places[row] for row in wanted], self._mark(()))
        values = {}
        for name in cells:
            is_text = loose(name) in ("arch", "tuple")
            key = "arch" if loose(name) == "arch" else name
            values[key] = cells[name] if is_text else part.numbers(name)
        return [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]

    def _mark(self, cells: Iterable[str]) -> str | None:
        return self.decimal or _decimal_mark(cells) or self._usual_mark

    @cached_property
    def _usual_mark(self) -> str | None:
        return _decimal_mark(cell for cells in self.columns.values() for cell in cells)

    def numbers(self, column: str) -> list[Any]:
        """A column's cells as numbers, None where missing, and text where they are neither."""
        cells = self.columns[column]
        if (mark := self._mark(cells)) == "." and (simple := _plain_numbers(cells)):
            return simple
        if mark is None:
            for cell, place in zip(cells, self.places, strict=True):
                if "," in cell and _number(cell, ".") is not None:
                    raise InputError(
                        f"{self.name}, {place}: the comma of {cell} in {column} may mark decimals "
                        "or thousands. Save the table with decimal points and no thousands "
                        "separator"
                    )
        values = {cell: _number(cell, mark or ".") for cell in set(cells)}
        return [
            (None if cell.lower() in MISSING else cell) if values[cell] is None else values[cell]
            for cell in cells
        ]


def _plain_numbers(cells: list[str]) -> list[Any] | None:
    """Most columns are numbers as programs write them, which JSON reads ten times as fast."""
    if max(map(len, cells), default=0) > LONGEST_NUMBER:
        return None
    text = ",".join(cell or "null" for cell in cells)
    with contextlib.suppress(ValueError):
        if _PLAIN.fullmatch(text) and len(values := json.loads(f"[{text}]")) == len(cells):
            return None if math.inf in values or -math.inf in values else values
    return None


def _number(cell: str, mark: str) -> float | None:
    text = _GROUPING.sub("", cell.lower().replace("\u2212", "-")).removesuffix("%").strip()
    if len(text) > LONGEST_NUMBER or not _NOTATIONS[mark].fullmatch(text):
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


def arch_key(text: str) -> str:
    """The same for a text form in any spacing and case, and without its leading zeros."""
    key = "".join(text.lower().split())
    return (key.lstrip("0") or "0") if key.isdigit() else key
