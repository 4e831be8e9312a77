"""`raynas show`"""

import argparse
import json
import sys
from collections import Counter
from typing import Any, TextIO

from raynas.cli.flags import plot_path
from raynas.errors import figure
from raynas.goal import Row, measured
from raynas.latency.notes import notes
from raynas.plain import to_text
from raynas.storage.agreement import verdicts
from raynas.storage.comparison import FILE_MB, Comparison, Drop, comparison
from raynas.storage.run import Run
from raynas.system.columns import aligned, printable
from raynas.system.progress import say

MOST_TIES = 20


def main(arguments: argparse.Namespace) -> None:
    plot = None if arguments.plot is None else plot_path(arguments.plot)
    results = Run.open(arguments.run)
    if arguments.json:
        print(json.dumps(results.front, indent=2))
        results.pick()  # An empty front is explained.
        for note in notes(results.history):
            say(note)
    else:
        print_front(results, sys.stdout)
    if plot:
        from raynas.report import picture, view

        picture.save(picture.draw(view.view(results.directory)), plot)
        say(f"Wrote {plot}")


def print_front(results: Run, file: TextIO) -> None:
    front = results.front
    best = front[0] if front else results.pick()
    shown = front[:MOST_TIES] if len(results.goal.objectives) == 1 else front
    if compared := comparison(results.history):
        print_comparison(compared, file)
    else:
        print_rows(results, shown, file)
    counts = Counter(row["status"] for row in results.rows)
    others = ", ".join(f"{count:,} {status}" for status, count in counts.items() if status != "ok")
    summary = f"{len(front):,} on the front, of {len(results.rows):,} evaluated"
    if others:
        summary += f" ({others})"
    print(summary + ("; --json lists all" if len(shown) < len(front) else ""), file=file)
    if not compared and (original := results.original):
        print("\nThe original:", file=file)
        print_rows(results, [original], file)
    for note in notes(results.history):
        print(printable(note), file=file)
    if any(result.schedule for result in results.history.results[:1]):
        schedule = results.schedule(best)
        print("\nThe best was trained with, from each step on:", file=file)
        changing = [key for key in results.choices if len({repr(s.get(key)) for s in schedule}) > 1]
        print_table(schedule, ["step", "trial"], changing, file)
    unshown = [row for row in results.final if not compared or row["status"] == "failed"]
    if unshown:
        print("\nThe finalists:", file=file)
        print_rows(results, unshown, file)
    for line in verdicts(results.history):
        print(line, file=file)


def print_comparison(compared: Comparison, file: TextIO) -> None:
    score, members = compared.score, compared.members
    is_share = score == "accuracy"

    def values(name: str) -> list[str]:
        found = [member.entry.row.get(name) for member in members]
        return _numbers(found) if any(x is not None for x in found) else []

    def drop(found: Drop | None) -> str:
        if found is None or not is_share:
            return "" if found is None else figure(found.value)
        interval = "" if found.margin is None else f" +-{100 * found.margin:.1f}"
        return f"{100 * found.value:.1f}{interval}"

    rows = [member.entry.row for member in members]
    gains = [f"{member.gain:.1f}" if member.gain else "" for member in members]
    numbers = {
        "speed-up" if compared.is_time else "times fewer": gains,
        score: values(score),
        "drop": [drop(member.drop) for member in members],
        f"test_{score}": values(f"test_{score}"),
        "test drop": [drop(member.test_drop) for member in members],
        compared.cost: [figure(row[compared.cost]) if compared.cost in row else "" for row in rows],
        FILE_MB: [figure(float(f"{row[FILE_MB]:.3g}")) if FILE_MB in row else "" for row in rows],
    }
    numbers = {name: cells for name, cells in numbers.items() if any(cells)}
    if FILE_MB not in numbers:
        numbers["params"] = values("params")
    kinds = ("network", [member.kind for member in members])
    print(aligned([*numbers.items(), kinds], list(numbers)), file=file)
    unit = "in points, with a 95% interval" if is_share else f"in {score}"
    chosen = "The validation split chose these networks, so its drops are on the low side"
    print(f"A drop is from the original, {unit}. {chosen}.", file=file)


def print_rows(results: Run, rows: list[Row], file: TextIO) -> None:
    present = {key: None for row in rows for key in row}
    tested = [key for key in ("accuracy", "loss") if key in present and f"test_{key}" in present]
    wanted = [*tested[:1], *results.goal.metrics, *results.history.latencies, "macs", "params"]
    pairs = (name for key in wanted for name in (key, f"test_{key}", measured(key)))
    metrics = [name for name in dict.fromkeys(pairs) if name in present]
    in_arch = results.history.network_choices if "arch" in present else set()
    names = [key for key in ("arch", *results.choices) if key in present and key not in in_arch]
    if any(row["status"] != "ok" for row in rows):
        names.append("status")
    metrics = metrics or [key for key in present if key not in names and key != "status"]
    print_table(rows, metrics, names, file)


def print_table(rows: list[Row], numbers: list[str], texts: list[str], file: TextIO) -> None:
    columns = [(name, _numbers([row.get(name) for row in rows])) for name in numbers]
    columns += [(name, [_choice(row.get(name, "")) for row in rows]) for name in texts]
    print(aligned(columns, numbers), file=file)


def _numbers(values: list[Any]) -> list[str]:
    """One format down a column, so that its digits line up."""
    if all(isinstance(value, float) and 0.001 <= abs(value) < 100 for value in values):
        return [f"{value:.4f}" for value in values]
    return [figure(value) if isinstance(value, int | float) else "" for value in values]


def _choice(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else to_text(value)
