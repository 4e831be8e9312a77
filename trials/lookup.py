"""`Lookup`: scores read from a table of published or earlier results."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from raynas.catalogue import Catalogue
from raynas.errors import InputError, listing, suggestion
from raynas.fingerprint import digest
from raynas.goal import RESERVED
from raynas.problem import COUNTS
from raynas.progress import say
from raynas.spaces.candidate import Candidate
from raynas.spaces.choices import is_number
from raynas.spaces.space import Space
from raynas.tables.candidates import candidates, table_for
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
        self._last: tuple[Any, Catalogue] | None = None
        self._digest = ""

    def catalogue(self, space: Space, wanted: Sequence[str]) -> Catalogue:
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
        assert job.catalogue is not None
        return _Reader(job.catalogue.places, job.catalogue.metrics)

    def _read(self, space: Space, wanted: Sequence[str]) -> Catalogue:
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
        for name in set(self.costs) - {*numbers, *COUNTS}:
            raise InputError(
                f"costs: {table.name} has no numbers in a column {name!r}."
                + suggestion(name, numbers)
            )
        known = [name for name in self.costs if name in numbers]
        catalogue = Catalogue(space, {}, [], [], known, [n for n in numbers if n not in known])
        rows: list[int] = []
        found = candidates(table, space)
        needed = [name for name in numbers if name in (*known, *wanted)]
        for row, genes, key in found:
            if (twin := catalogue.places.get(key)) is not None:
                raise InputError(
                    f"{table.name}, {table.places[row]}: {space.from_genes(genes)} is also on "
                    f"{table.places[rows[twin]]}"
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
                catalogue.places[key] = len(rows)
                catalogue.genes.append(genes)
                catalogue.metrics.append(metrics)
                rows.append(row)
        if not rows:
            raise InputError(f"{table.name} has no row with {listing(wanted)}")
        if left := len(found) - len(rows):
            say(f"{left:,} rows of {table.name} have an empty cell among {listing(wanted)}")
        return catalogue


@dataclass
class _Reader(Evaluator):
    places: dict[str, int]
    metrics: list[dict[str, Any]]

    def __call__(self, candidate: Candidate) -> dict[str, Any]:
        return self.metrics[self.places[candidate.key]]
