"""`Lookup`: scores read from a table of published or earlier results."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raynas.catalogue import Catalogue
from raynas.errors import InputError, listing, suggestion
from raynas.fingerprint import digest
from raynas.goal import RESERVED
from raynas.problem import COUNTS
from raynas.progress import say
from raynas.spaces.choices import Options, is_number
from raynas.spaces.space import Candidate, Space
from raynas.spaces.text_form import parse_text
from raynas.spaces.tune_dict import Branch
from raynas.tables import Table, loose, read_table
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

    def catalogue(self, space: Space, wanted: Sequence[str]) -> Catalogue:
        request = space.identity, set(wanted), self.path.stat().st_mtime_ns
        if self._last is None or self._last[0] != request or self.path.is_dir():
            self._last = request, self._read(space, wanted)
        return self._last[1]

    def fingerprint(self, job: Job) -> Fingerprint:
        assert job.catalogue is not None
        rows = [job.catalogue.metrics[at] for _, at in sorted(job.catalogue.places.items())]
        return {"data": {"the table": digest(repr([sorted(row.items()) for row in rows]))}}

    def prepare(self, job: Job) -> Evaluator:
        assert job.catalogue is not None
        return _Reader(job.catalogue.places, job.catalogue.metrics)

    def _read(self, space: Space, wanted: Sequence[str]) -> Catalogue:
        keys = space.row_keys
        table = read_table(self.path, ["arch", *keys] if space.family else keys)
        spelling = {loose(name): name for name in [*COUNTS, *self.costs, *wanted, "arch", *keys]}
        table.columns = {spelling.get(loose(k), k): cells for k, cells in table.columns.items()}
        others = [name for name in table.columns if name not in (*RESERVED, *keys)]
        numbers = {name: table.numbers(name) for name in others}
        numbers = {name: values for name, values in numbers.items() if any(map(is_number, values))}
        for name in set(self.costs) - {*numbers, *COUNTS}:
            raise InputError(
                f"costs: {table.name} has no numbers in a column {name!r}."
                + suggestion(name, numbers)
            )
        known = [name for name in self.costs if name in numbers]
        catalogue = Catalogue(space, {}, [], [], known, [n for n in numbers if n not in known])
        rows: list[int] = []
        candidates = _candidates(table, space)
        for row, candidate in candidates:
            where = f"{table.name}, {table.places[row]}"
            if (twin := catalogue.places.get(candidate.key)) is not None:
                raise InputError(f"{where}: {candidate} is also on {table.places[rows[twin]]}")
            metrics = {name: values[row] for name, values in numbers.items()}
            for name in {*known, *wanted} & metrics.keys():
                if isinstance(metrics[name], str) or (name in known and metrics[name] is None):
                    raise InputError(
                        f"{where}: {name} is {table.columns[name][row]!r}, not a number"
                    )
            if all(metrics.get(name, 0) is not None for name in wanted):
                catalogue.places[candidate.key] = len(rows)
                catalogue.genes.append(candidate.genes)
                catalogue.metrics.append({k: v for k, v in metrics.items() if is_number(v)})
                rows.append(row)
        if not rows:
            raise InputError(f"{table.name} has no row with {listing(wanted)}")
        if left := len(candidates) - len(rows):
            say(f"{left:,} rows of {table.name} have an empty cell among {listing(wanted)}")
        return catalogue


def _candidates(table: Table, space: Space) -> list[tuple[int, Candidate]]:
    """The rows that lie in the space, by their index."""
    by_arch = "arch" in table.columns and space.family is not None
    in_arch = space.network.widest.survey.choices if by_arch else {}
    for choice in space.choices:
        if choice.key not in {*table.columns, *in_arch} and not isinstance(choice, Branch):
            raise InputError(
                f"{table.name} has no column for the choice {choice.key}."
                + suggestion(choice.key, table.columns)
            )
    columns = {
        key: _values(table, key, space)
        for key in space.row_keys
        if key in table.columns and key not in in_arch
    }
    found, outside = [], None
    for row, place in enumerate(table.places):
        given = {key: cells[row] for key, cells in columns.items() if cells[row] not in (None, "")}
        try:
            if by_arch:
                given |= parse_text(table.columns["arch"][row], space.family)
            found.append((row, space.candidate(given)))
        except InputError as error:
            # A space may cover part of a table, but an architecture must be one of its family's.
            if flaw := _flaw(space, table.columns["arch"][row]) if by_arch else None:
                raise InputError(f"{table.name}, {place}: {flaw}") from None
            outside = outside or f"on {place}, {error}"
    if not found:
        raise InputError(f"no row of {table.name} lies in the space: {outside or 'it is empty'}")
    if outside:
        left = len(table.places) - len(found)
        say(f"{left:,} rows of {table.name} lie outside the space; {outside}")
    return found


def _values(table: Table, key: str, space: Space) -> list[Any]:
    """A choice's cells: numbers in the table's notation, unless an option is spelt just so."""
    options = [c for c in space.choices if c.key == key and isinstance(c, Options)]
    labels = [label for choice in options for label in choice.labels]
    cells, names = table.columns[key], {label for label in labels if isinstance(label, str)}
    if None in labels:  # CSV writers leave its cell empty.
        cells, names = [cell or "None" for cell in cells], names | {"None"}
    if labels and not any(map(is_number, labels)):
        return cells
    numbers = table.numbers(key)
    return [cell if cell in names else x for cell, x in zip(cells, numbers, strict=True)]


def _flaw(space: Space, arch: str) -> InputError | None:
    try:
        Space(space.network.widest).parse(arch)
    except InputError as error:
        return error
    return None


@dataclass
class _Reader(Evaluator):
    places: dict[str, int]
    metrics: list[dict[str, Any]]

    def __call__(self, candidate: Candidate) -> dict[str, Any]:
        return self.metrics[self.places[candidate.key]]
