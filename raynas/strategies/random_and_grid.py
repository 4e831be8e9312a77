"""Random search and grid search, which ignore the results."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raynas.errors import InputError
from raynas.problem import MOST_LISTED
from raynas.spaces.candidate import Candidate
from raynas.spaces.space import Space
from raynas.strategies.strategy import Strategy


@dataclass
class Random(Strategy):
    """Draws each choice from its own distribution, and never the same candidate twice."""

    def ask(self) -> Candidate | None:
        return self.problem.draw()

    def can_run_ahead(self, pending: int) -> bool:
        return True


@dataclass
class Grid(Strategy):
    """Visits every candidate of a finite space, in the order written.

    Given a `table`, which may be a run directory, it visits just the candidates in that.
    """

    table: Path | str | None = None

    def __repr__(self) -> str:
        return "Grid()" if self.table is None else f"Grid(table={str(self.table)!r})"

    def start(self) -> None:
        self._rest = filter(self.problem.admits, self._candidates())

    def _candidates(self) -> Iterator[Candidate]:
        space, table = self.problem.space, self.problem.benchmark
        if self.table is not None:
            return map(space.from_genes, self.listed(space))
        if table and space.size > max(MOST_LISTED, 2 * len(table.genes)):  # Too many to enumerate.
            return map(space.from_genes, table.genes)
        for choice in space.choices:
            if choice.size is None:
                raise InputError(
                    f"Grid needs a finite space, and {choice.key} is continuous ({choice}). "
                    "List its values with tune.choice, or use Random() or Bayes()",
                    argument="strategy",
                )
        return space.everything()

    def listed(self, space: Space) -> list[dict[str, Any]]:
        from raynas.tables.candidates import candidates, table_for

        if not isinstance(self.table, Path | str):
            raise InputError("table: give the path of a table or of a run", argument="table")
        table = table_for(space, Path(self.table).expanduser())
        return [genes for _, genes, _ in candidates(table, space)]

    def ask(self) -> Candidate | None:
        return next(self._rest, None)

    def can_run_ahead(self, pending: int) -> bool:
        return True
