"""`raynas show`"""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

from raynas.cli.flags import plot_path
from raynas.errors import counted, figure
from raynas.goal import Row, measured
from raynas.latency.notes import notes
from raynas.plain import to_text
from raynas.storage.agreement import verdicts
from raynas.storage.comparison import FILE_MB, Comparison, Drop, comparison
from raynas.storage.directory import RunDirectory
from raynas.storage.repeats import REPEATS, sem
from raynas.storage.run import Run
from raynas.system.columns import aligned, printable
from raynas.system.progress import duration, say

MOST_TIES = 20


def main(arguments: argparse.Namespace) -> None:
    plot = None if arguments.plot is None else plot_path(arguments.plot)
    first, *others = names = list(dict.fromkeys(arguments.runs))
    if others:
        _compare(names, arguments.json, plot)
        return
    results = Run.open(first)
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


def _compare(names: list[str], as_json: bool, plot: Path | None) -> None:
    from raynas.report.follower import Follower
    from raynas.report.runs import compared

    folders = list(map(RunDirectory, names))
    for folder in folders:
        folder.about()
    histories = {folder.name: Follower(folder.journal).read() for folder in folders}
    found = compared(histories)
    if as_json:
        print(json.dumps({x.name: Run(x, histories[x.name]).front for x in folders}, indent=2))
    else:
        _print_runs(found)
    if plot:
        from raynas.report import picture

        picture.save(picture.of_runs(found), plot)
        say(f"Wrote {plot}")


def _print_runs(found: dict[str, Any]) -> None:
    runs, (first, *others), fewest = found["runs"], found["objectives"], found["fewest"]
    measure = "hypervolume" if others else f"best {first}"
    numbers = {
        "evaluated": [figure(run["evaluated"]) for run in runs],
        "time": [duration(run["seconds"]) for run in runs],
        measure: _numbers([run["value"] for run in runs]),
        f"after {fewest:,}": _numbers([run["early"] for run in runs]),
        f"best {first}": _numbers([run["front"][0][0] if run["front"] else None for run in runs]),
        "best finalist": _numbers([run["finalist"] for run in runs]),
        "row": [str(run["row"] or "") for run in runs],
    }
    numbers = {name: cells for name, cells in numbers.items() if any(cells)}
    names, labels = ([run[key] or "" for run in runs] for key in ("name", "label"))
    print(aligned([("run", names), *numbers.items(), ("its best", labels)], numbers))
    scale = "The hypervolume is a share of that of the runs' joint front. " if others else ""
    print(f"{scale}The shortest run has {counted(fewest, 'evaluation')}.")


def print_front(results: Run, file: TextIO) -> None:
    front = results.front
    best = front[0] if front else results.pick()
    shown = front[:MOST_TIES] if len(results.goal.objectives) == 1 else front
    if compared := comparison(results.history):
        print_comparison(results, compared, file)
    else:
        print_rows(results, shown, file)
    counts = Counter(row["status"] for row in results.rows)
    others = ", ".join(f"{count:,} {status}" for status, count in counts.items() if status != "ok")
    summary = f"{len(front):,} on the front, of {len(results.rows):,} evaluated"
    if results.history.repeats > 1:
        total = sum(result.evaluations for result in results.history.results if not result.stale)
        summary += f" in {total:,} trials"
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
    if results.history.lacks_finalists:
        print(
            "The finalists are not all trained. The search's command goes on with them", file=file
        )
    for line in verdicts(results.history):
        print(line, file=file)


def print_comparison(results: Run, compared: Comparison, file: TextIO) -> None:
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
        "row": [
            next((results.number(x) for x in (*results.rows, *results.final) if x == row), "")
            for row in rows
        ],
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
    pairs = (name for key in wanted for name in (key, sem(key), f"test_{key}", measured(key)))
    metrics = [name for name in dict.fromkeys(pairs) if name in present]
    metrics += [REPEATS] if results.history.repeats > 1 and REPEATS in present else []
    in_arch = results.history.network_choices if "arch" in present else set()
    names = [key for key in ("arch", *results.choices) if key in present and key not in in_arch]
    if any(row["status"] != "ok" for row in rows):
        names.append("status")
    metrics = metrics or [key for key in present if key not in names and key != "status"]
    print_table(rows, metrics, names, file, list(map(results.number, rows)))


def print_table(
    rows: list[Row], numbers: list[str], texts: list[str], file: TextIO, places: Sequence[str] = ()
) -> None:
    columns = [("row", places)] if any(places) else []
    columns += [(name, _numbers([row.get(name) for row in rows])) for name in numbers]
    columns += [(name, [_choice(row.get(name, "")) for row in rows]) for name in texts]
    print(aligned(columns, ["row", *numbers]), file=file)


def _numbers(values: list[Any]) -> list[str]:
    """One format down a column, so that its digits line up."""
    if all(isinstance(value, float) and 0.001 <= abs(value) < 100 for value in values):
        return [f"{value:.4f}" for value in values]
    return [figure(value) if isinstance(value, int | float) else "" for value in values]


def _choice(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else to_text(value)
