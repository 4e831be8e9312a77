"""Statistics as text: three tables and a summary."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from raynas.errors import counted
from raynas.system.columns import aligned, printable

if TYPE_CHECKING:
    from raynas.statistics.records import Row, Statistics

TABLES = ("params", "macs", "activations")
BAR_LENGTH = 20

_NUMBERS = ("mean", "std", "count", "bits", "size", "MACs", "cumulative", "%")


def text(found: Statistics, which: Collection[str] = TABLES, bar_length: int = BAR_LENGTH) -> str:
    parts = []
    if "params" in which:
        columns = _column(found.parameters, "name") | _tensors(found.parameters, bits=True)
        parts.append(_table("Parameters", columns, found.parameters, "bytes", bar_length))
    if "macs" in which:
        parts.append(_table("Operations", _operations(found), found.operations, "macs", bar_length))
    if "activations" in which:
        rows = found.activations
        columns = _column(rows, "name") | _column(rows, "class") | _tensors(rows, bits=False)
        parts.append(_table("Activations", columns, rows, "bytes", bar_length))
    return "\n\n".join([*parts, _summary(found)])


def total(rows: list[Row], key: str) -> int:
    return sum(row[key] or 0 for row in rows)


def size(count: float | None) -> str:
    if count is None:
        return "?"
    power = sum(count >= 1024**power for power in (1, 2, 3))
    return f"{count / 1024**power:.2f} {'KMG'[power - 1]}iB" if power else f"{count} B"


def _dims(values: list[Any] | None, unknown: str = "?") -> str:
    if values is None:
        return unknown
    return "all" if set(values) == {"all"} else "x".join(map(str, values)) or "scalar"


def _shapes(shapes: list[list[int] | None]) -> str:
    """Equal shapes in a row are written once, as a concatenation may have dozens."""
    runs = [(_dims(shape), len(list(run))) for shape, run in itertools.groupby(shapes)]
    texts = [f"{count}*{dims}" if count > 1 else dims for dims, count in runs]
    return " ".join(texts if len(texts) <= 3 else [*texts[:2], "..."])


def _column(rows: list[Row], key: str) -> dict[str, list[str]]:
    return {key: [*(row[key] for row in rows), "total" if key == "name" else ""]}


def _tensors(rows: list[Row], *, bits: bool) -> dict[str, list[str]]:
    columns = _column(rows, "dtype") | {"shape": [*(_dims(row["shape"]) for row in rows), ""]}
    if any(row["mean"] is not None for row in rows):
        for key in ("mean", "std"):
            columns[key] = [*("" if row[key] is None else f"{row[key]:.3g}" for row in rows), ""]
    counts = [*(row["count"] for row in rows), total(rows, "count")]
    columns["count"] = ["?" if count is None else f"{count:,}" for count in counts]
    if bits:
        columns["bits"] = [*(str(row["bits"]) for row in rows), ""]
    return columns | {"size": [*(size(row["bytes"]) for row in rows), size(total(rows, "bytes"))]}


def _macs(macs: int, is_partial: object) -> str:
    if not is_partial:
        return f"{macs:,}"
    return f"{macs:,} + ?" if macs else "?"


def _operations(found: Statistics) -> dict[str, list[str]]:
    rows = found.operations
    columns = _column(rows, "name") | _column(rows, "class")
    for key in ("inputs", "outputs"):
        columns[key] = [*(_shapes(row[key]) for row in rows), ""]
    if any(row["receptive_field"] for row in rows):
        columns["field"] = [*(_dims(row["receptive_field"], "") for row in rows), ""]
        columns["stride"] = [*(_dims(row["stride"], "") for row in rows), ""]
    macs = [_macs(row["macs"], row["uncounted"]) for row in rows]
    return columns | {"MACs": [*macs, _macs(found.macs, found.uncounted)]}


def _table(title: str, columns: dict[str, list[str]], rows: list[Row], key: str, bar: int) -> str:
    """The last cell of each column is its total. Shares and bars are those of `key`."""
    amounts = [row[key] or 0 for row in rows]
    whole, most = sum(amounts) or 1, max(amounts, default=0) or 1
    running = itertools.accumulate(amounts)
    columns = columns | {
        "cumulative": [*(size(x) if key == "bytes" else f"{x:,}" for x in running), ""],
        "%": [*(f"{100 * amount / whole:.1f}" for amount in amounts), ""],
        "": [*("#" * round(bar * amount / most) for amount in amounts), ""],
    }
    return f"{title}\n{aligned(columns.items(), _NUMBERS, totals=True)}"


def _summary(found: Statistics) -> str:
    activations = found.activations
    lines = {
        "input": ", ".join(map(_dims, found.inputs.values())),
        "parameters": f"{found.params:,} ({size(total(found.parameters, 'bytes'))})",
        "MACs": _macs(found.macs, found.uncounted),
        "activations": f"{total(activations, 'count'):,} ({size(total(activations, 'bytes'))})",
    }
    if found.uncounted:
        calls = (f"{printable(k)} ({counted(n, 'call')})" for k, n in found.uncounted.items())
        lines["not counted"] = ", ".join(calls)
    return "\n".join(["Summary", *(f"{name:<13}{value}" for name, value in lines.items())])
