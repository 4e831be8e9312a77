"""`raynas show`"""

import argparse
import json
import sys
from collections import Counter
from typing import Any, TextIO

from raynas.errors import figure
from raynas.plain import to_text
from raynas.results import Results

MOST_TIES = 20


def main(arguments: argparse.Namespace) -> None:
    results = Results.load(arguments.run)
    if arguments.json:
        print(json.dumps(results.front, indent=2))
        results.pick()  # An empty front is explained.
    else:
        print_front(results, sys.stdout)


def print_front(results: Results, file: TextIO) -> None:
    best, goal, front = results.best, results._goal, results.front
    shown = front[:MOST_TIES] if len(goal.objectives) == 1 else front
    metrics = list(dict.fromkeys([*goal.metrics, *(k for k in ("macs", "params") if k in best)]))
    in_arch = results._history.in_arch
    choices = [
        key for key in results._choices if key not in in_arch and any(key in r for r in shown)
    ]
    names = ["arch", *choices] if "arch" in best else choices
    columns = [(name, _numbers([row.get(name) for row in shown])) for name in metrics]
    columns += [(name, [_choice(row.get(name, "")) for row in shown]) for name in names]
    padded = []
    for name, cells in columns:  # No cell is cut to fit the terminal: a text form must paste back.
        width, pad = max(map(len, [name, *cells])), str.rjust if name in metrics else str.ljust
        padded.append([pad(cell, width) for cell in (_printable(name), "-" * width, *cells)])
    for line in zip(*padded, strict=True):
        print("  ".join(line).rstrip(), file=file)
    counts = Counter(row["status"] for row in results.rows)
    others = ", ".join(f"{count:,} {status}" for status, count in counts.items() if status != "ok")
    summary = f"{len(front):,} on the front, of {len(results.rows):,} evaluated"
    summary += f" ({others})" if others else ""
    print(summary + ("; --json lists all" if len(shown) < len(front) else ""), file=file)


def _numbers(values: list[Any]) -> list[str]:
    """One format down a column, so that its digits line up."""
    if all(isinstance(value, float) and 0.001 <= abs(value) < 100 for value in values):
        return [f"{value:.4f}" for value in values]
    return [figure(value) if isinstance(value, int | float) else "" for value in values]


def _choice(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else _printable(to_text(value))


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)
