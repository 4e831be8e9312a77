"""`raynas table`"""

import argparse
import contextlib
import heapq
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from raynas.cli.flags import limit, plot_path
from raynas.cli.show import print_table
from raynas.errors import InputError, SearchError, listing, require_number
from raynas.goal import Goal, Row
from raynas.storage.run import Run
from raynas.system.files import write_csv
from raynas.system.progress import say
from raynas.tables.reading import read_table
from raynas.tables.table import Table, arch_key, loose

MOST_PANELS = 30


def main(arguments: argparse.Namespace) -> None:
    {"top": _top, "get": _get, "import": _import, "correlate": _correlate}[arguments.job](arguments)


def _open(name: str, *keys: str) -> Table:
    return read_table(Path(name).expanduser(), ["arch", *keys])


def _top(arguments: argparse.Namespace) -> None:
    require_number("--rows", arguments.rows, 1, whole=True)
    name, is_lowest = arguments.maximize or arguments.minimize, bool(arguments.minimize)
    if name is None and Path(arguments.table).expanduser().is_dir():
        goal = Run.open(arguments.table).goal
        name, is_lowest = next(iter(goal.objectives), None), not goal.maximize
    table = _open(arguments.table, name or "accuracy")
    if name is None and "accuracy" not in map(loose, table.columns):
        raise InputError(
            f"name a column with --maximize or --minimize: {listing(table.columns, 30)}"
        )
    name = table.column(name or "accuracy")
    at_most = _limits(table, "--at-most", arguments.at_most)
    at_least = _limits(table, "--at-least", arguments.at_least)
    goal = Goal([name], at_most=at_most, at_least=at_least)
    scores = {column: table.scores(column) for column in goal.metrics}
    rows = [
        row for row, cells in enumerate(zip(*scores.values(), strict=True)) if None not in cells
    ]
    if left := len(table.places) - len(rows):
        say(f"Left out {left:,} of {len(table.places):,} rows, which lack {listing(scores)}")
    for texts, is_wanted in ((arguments.having, True), (arguments.without, False)):
        for text in texts or ():
            has = _having(table, text)
            rows = [row for row in rows if has[row] == is_wanted]
    if goal.limited:
        rows = [row for row in rows if not goal.violation({k: x[row] for k, x in scores.items()})]
    if not rows:
        raise SearchError(f"no row of {table.name} is left. Loosen the filters")
    best = heapq.nsmallest if is_lowest else heapq.nlargest
    found = table.rows(best(arguments.rows, rows, key=scores[name].__getitem__))
    if arguments.json:
        print(json.dumps(found, indent=2))
        return
    if "arch" not in found[0]:
        print_table(found, goal.metrics, [k for k in found[0] if k not in scores], sys.stdout)
        return
    counts = [key for key in found[0] if loose(key) in ("macs", "params")]
    names = [*(key for key in found[0] if loose(key) == "index"), "arch"]
    print_table(found, list(dict.fromkeys([*goal.metrics, *counts])), names, sys.stdout)


def _limits(table: Table, flag: str, texts: list[str] | None) -> dict[str, float]:
    limits = (limit(text, flag) for text in texts or ())
    return {table.column(column): bound for column, bound in limits}


def _having(table: Table, text: str) -> list[bool]:
    """Whether each row's text form holds that text, or one of its choices is called so."""
    wanted, archs = text.strip().lower(), table.columns[table.column("arch")]
    has = [wanted in arch.lower() for arch in archs]
    if not any(has):
        rows = zip(*table.columns.values(), strict=True)
        has = [wanted in map(str.lower, cells) for cells in rows]
    if not any(has):
        raise InputError(
            f"no architecture of {table.name} has {text!r}. One is {listing(archs[:1])}"
        )
    return has


def _get(arguments: argparse.Namespace) -> None:
    table = _open(arguments.table)
    (row,) = table.rows([_find(table, arguments.arch.strip())])
    if arguments.json:
        print(json.dumps(row, indent=2))
        return
    cells = [{"column": name, "value": "" if x is None else str(x)} for name, x in row.items()]
    print_table(cells, [], ["column", "value"], sys.stdout)


def _find(table: Table, text: str) -> int:
    archs, names = table.columns[table.column("arch")], {loose(k): k for k in table.columns}
    if text in archs:
        return archs.index(text)
    if re.fullmatch(r"0|[1-9][0-9]{0,9}", text):
        indices = table.numbers(names["index"]) if "index" in names else range(len(archs))
        if int(text) in indices:
            return indices.index(int(text))
    cells = [*archs, *table.columns.get(names.get("tuple", ""), ())]
    rows = {arch_key(cell): place % len(archs) for place, cell in enumerate(cells)}
    for spelling in _spellings(text):
        if arch_key(spelling) in rows:
            return rows[arch_key(spelling)]
    raise InputError(
        f"{table.name} has no architecture with the text, tuple or index {text[:100]}. "
        f"It has {len(archs):,}, such as {listing(archs[:1])}"
    )


def _spellings(text: str) -> Iterator[str]:
    """The text itself, as a tuple, and then as each built-in space would write it."""
    yield text
    yield f"({text.strip('[]() ')})"
    from raynas.statistics.named_networks import SPACES

    for make in SPACES.values():
        with contextlib.suppress(InputError):
            family = make().network
            yield family.informed(family.format, family.informed(family.parse, text))


def _import(arguments: argparse.Namespace) -> None:
    from raynas.tables.published import most_private, rows_of

    path = Path(arguments.output).expanduser()
    if path.suffix.lower() != ".csv" or path.is_dir() or not path.parent.is_dir():
        raise InputError(f"-o: {arguments.output} is not a .csv file in a folder that exists")
    source = Path(arguments.source).expanduser()
    if not (rows := rows_of(source)):
        raise InputError(f"{arguments.source} holds no results")
    write_csv(path, rows, like=most_private(source))
    columns = list({name: None for row in rows for name in row})
    if arguments.json:
        print(json.dumps({"path": str(path), "rows": len(rows), "columns": columns}, indent=2))
    else:
        print(f"Wrote {len(rows):,} architectures to {path}, with {listing(columns, 40)}")


def _correlate(arguments: argparse.Namespace) -> None:
    from raynas.tables.correlation import Pairs, shared_rows

    plot = None if arguments.plot is None else plot_path(arguments.plot)
    a, b = _open(arguments.a), _open(arguments.b)
    rows, is_named = shared_rows(a, b), bool(arguments.x or arguments.y)
    if is_named:
        names = [(a.column(arguments.x or arguments.y), b.column(arguments.y or arguments.x))]
    else:
        own, other = a.metrics(), b.metrics()
        names = [(name, other[key]) for key, name in own.items() if key in other]
        if not names:
            raise InputError(
                f"the tables share no column of numbers. Give --x, one of {listing(own.values())}; "
                f"and --y, one of {listing(other.values())}"
            )
    every = [Pairs(a, x, b, y, rows) for x, y in names]
    pairs = [pair for pair in every if not pair.invalid_reason()]
    reasons = [reason for pair in every if (reason := pair.invalid_reason())]
    if not pairs:
        raise InputError("; ".join(reasons))
    for reason in reasons:
        say(f"Left out: {reason}")
    figures: list[Row] = [pair.figures() for pair in pairs]
    if arguments.json:
        print(json.dumps(figures[0] if is_named else figures, indent=2))
    else:
        numbers = ["kendall", "spearman", "pearson", "compared", "missing"]
        print_table(figures, numbers, ["x", "y"], sys.stdout)
    if plot:
        from raynas.report import picture

        title = "Kendall {kendall:.2f}, Spearman {spearman:.2f}, Pearson {pearson:.2f}"
        panels = [
            picture.Panel(title.format(**row), _label(a, row["x"]), _label(b, row["y"]), p.x, p.y)
            for row, p in zip(figures[:MOST_PANELS], pairs, strict=False)
        ]
        picture.save(picture.scatter(panels), plot)
        say(f"Wrote {plot}")


def _label(table: Table, column: str) -> str:
    return f"{column} ({Path(table.name).name})"
