"""Reading tables of results: CSV as spreadsheets save it, NAS-Bench-Macro's JSON, or a run."""

import csv
import io
import json
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from raynas.errors import InputError, listing
from raynas.plain import to_text
from raynas.storage.run import Run
from raynas.system.progress import say
from raynas.tables.table import Table, loose

MOST_BYTES, MOST_CELLS = 512 << 20, 20_000_000
MOST_TITLE_LINES, MOST_TITLE_CHARACTERS = 300, 1 << 20  # With the header.
_TOTALS = ("total", "totals", "grand_total")  # Not "sum" or "mean", which may be options.
_CUT = "Leave out the columns or rows that you do not need"


def read_table(path: Path, keys: Collection[str]) -> Table:
    """`keys` are names, one of which the header must have."""
    if path.is_dir():
        return _from_run(path)
    if not path.is_file():
        raise InputError(f"there is no table {path}")
    if path.stat().st_size > MOST_BYTES:
        raise InputError(f"{path} is past the limit of {MOST_BYTES >> 20} MiB. {_CUT}")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'") from None
    if path.suffix.lower() == ".json":
        return _from_macro(str(path), text)
    return _from_csv(str(path), text, keys)


def _from_csv(name: str, text: str, keys: Collection[str]) -> Table:
    wanted, headers = set(map(loose, keys)), []
    top = text[:MOST_TITLE_CHARACTERS].split("\n", MOST_TITLE_LINES)[:MOST_TITLE_LINES]
    try:
        for separator in ",;\t|":
            for index, line in enumerate(top):
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                if found := len(wanted.intersection(map(loose, cells))):
                    headers.append((found, sum(map(bool, cells)), -index, separator))
        if not headers:
            raise InputError(f"{name} has no header with a column named {listing(keys)}")
        *_, index, separator = max(headers)
        lines, width = text.count("\n") + 1, top[-index].count(separator) + 1
        if max(lines * width, text.count(separator)) > MOST_CELLS:
            raise InputError(f"{name} is past the limit of {MOST_CELLS:,} cells. {_CUT}")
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
    if rows and loose(next(filter(None, rows[-1][1]))) in _TOTALS:
        say(f"Left out line {rows.pop()[0]} of {name}, a row of totals")
    if not rows:
        raise InputError(f"{name} has no rows under its header")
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
    """Without the quoting by which spreadsheets keep a cell as text: `'=1` and `="007"`."""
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
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise InputError(
            f"{name} is not NAS-Bench-Macro's JSON, which gives each architecture its mean_acc, "
            f"flops and params ({type(error).__name__}: {error})"
        ) from None
    return Table(name, columns, [f"entry {number}" for number in range(1, len(rows) + 1)])


def _from_run(path: Path) -> Table:
    results = Run.open(path)
    numbered, scored = enumerate(results.rows, 1), ("ok", "infeasible")
    rows = {f"row {number}": row for number, row in numbered if row["status"] in scored}
    names = {name: None for row in rows.values() for name in row if name != "status"}
    columns = {
        name: ["" if row.get(name) is None else to_text(row[name]) for row in rows.values()]
        for name in names
    }
    return Table(str(path), columns, list(rows), choices=results.choices)
