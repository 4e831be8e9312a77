"""`Lookup`: scores read from a table of published or earlier results."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from raynas.errors import InputError, listing, suggestion
from raynas.goal import RESERVED
from raynas.plain import is_number
from raynas.problem import COUNTS
from raynas.spaces.candidate import Candidate
from raynas.spaces.space import Space
from raynas.spaces.tabular import TabularBenchmark
from raynas.system.progress import say
from raynas.tables.candidates import candidates, table_for
from raynas.tracking.fingerprint import digest
from raynas.trial import Evaluator, Fingerprint, Job, Trial


class Lookup(Trial):
    """Reads scores from a CSV file, NAS-Bench-Macro's JSON or a run directory.

    Rows are keyed by a column `arch`, or by one column for each choice. Every other numeric
    column is a metric, and those in `costs` are known without a trial.
    """

    def __init__(self, path: Path | str, *, costs: str | Sequence[str] = COUNTS) -> None:
        self.path = Path(path).expanduser().absolute()
        self.costs = [costs] if isinstance(costs, str) else list(costs)
        if not self.path.exists():
            raise InputError(f"there is no table {path}")
        self._last: tuple[Any, TabularBenchmark] | None = None
        self._digest = ""

    def benchmark(self, space: Space, wanted: Sequence[str]) -> TabularBenchmark:
        choices = [
            (choice.name, str(choice), getattr(choice, "labels", None)) for choice in space.choices
        ]
        request = space.identity, choices, set(wanted), self.path.stat().st_mtime_ns
        if self._last is None or self._last[0] != request or self.path.is_dir():
            self._last = request, self._read(space, wanted)
        return self._last[1]

    def fingerprint(self, job: Job) -> Fingerprint:
        return {"data": {"the table": self._digest}}

    def prepare(self, job: Job) -> Evaluator:
        assert job.benchmark is not None
        return _Reader(job.benchmark.places, job.benchmark.metrics)

    def _read(self, space: Space, wanted: Sequence[str]) -> TabularBenchmark:
        keys = space.row_keys
        table = table_for(space, self.path, [*COUNTS, *self.costs, *wanted])
        others = [name for name in table.columns if name not in (*RESERVED, *keys)]
        numbers = {name: table.numbers(name) for name in others}
        numbers = {name: values for name, values in numbers.items() if any(map(is_number, values))}
        # The whole table counts, so that another part of it may be searched next.
        cells = {name: "\n".join(table.columns[name]).encode() for name in table.columns}
        scores = {
            k: np.array([x if type(x) in (int, float) else None for x in xs], float)
            for k, xs in numbers.items()
        }
        self._digest = digest(
            {k: memoryview(x) for k, x in cells.items() if k in ("arch", *keys)} | scores
        )
        if absent := [name for name in self.costs if name not in (*numbers, *COUNTS)]:
            raise InputError(
                f"costs: {table.name} has no numbers in a column {absent[0]!r}."
                + suggestion(absent[0], numbers)
            )
        known = [name for name in self.costs if name in numbers]
        benchmark = TabularBenchmark(
            space, {}, [], [], known, [n for n in numbers if n not in known]
        )
        rows: list[int] = []
        found = candidates(table, space)
        needed = [name for name in numbers if name in (*known, *wanted)]
        for row, genes, key in found:
            if (earlier := benchmark.places.get(key)) is not None:
                raise InputError(
                    f"{table.name}, {table.places[row]}: {space.from_genes(genes)} is also on "
                    f"{table.places[rows[earlier]]}"
                )
            metrics = {k: x[row] for k, x in numbers.items() if isinstance(x[row], int | float)}
            lacking = [name for name in needed if name not in metrics]
            for name in lacking:
                if name in known or numbers[name][row] is not None:
                    raise InputError(
                        f"{table.name}, {table.places[row]}: {name} is "
                        f"{table.columns[name][row]!r}, not a number"
                    )
            if not lacking:
                benchmark.places[key] = len(rows)
                benchmark.genes.append(genes)
                benchmark.metrics.append(metrics)
                rows.append(row)
        if not rows:
            raise InputError(f"{table.name} has no row with {listing(wanted)}")
        if left := len(found) - len(rows):
            say(f"{left:,} rows of {table.name} have an empty cell among {listing(wanted)}")
        return benchmark


@dataclass
class _Reader(Evaluator):
    places: dict[str, int]
    metrics: list[dict[str, Any]]

    def __call__(self, candidate: Candidate) -> dict[str, Any]:
        return self.metrics[self.places[candidate.key]]
