"""`Run`: a run directory's rows, front and finalists, read without running any of its code."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from raynas.errors import InputError, SearchError, listing, suggestion
from raynas.goal import Goal, Row
from raynas.plain import to_text
from raynas.storage import journal, selection
from raynas.storage.agreement import is_disproved
from raynas.storage.checkpoints import CheckpointStore
from raynas.storage.directory import RunDirectory
from raynas.storage.history import History
from raynas.system.progress import say


class Run:
    """A history as users see it: flat rows, each with a status. `Results` adds the networks."""

    def __init__(self, directory: RunDirectory, history: History) -> None:
        self.directory, self.history, self.goal = directory, history, history.goal or Goal()

    @staticmethod
    def open(path: Path | str) -> Run:
        directory = RunDirectory(path)
        directory.about()
        return Run(directory, journal.read(directory.journal)[0])

    @property
    def path(self) -> Path:
        return self.directory.path

    @cached_property
    def rows(self) -> list[Row]:
        """Every evaluation, in the order recorded."""
        return self.history.rows()

    @cached_property
    def front(self) -> list[Row]:
        """The `ok` rows that no other dominates, best on the first objective first."""
        return self.goal.front([row for row in self.rows if row["status"] == "ok"])

    @property
    def original(self) -> Row | None:
        """The row of the model that `shrink` was given."""
        arch = self.history.original
        rows = (row for row in self.rows if row["status"] != "stale")
        return next((row for row in rows if arch and row.get("arch") == arch), None)

    @cached_property
    def final(self) -> list[Row]:
        """The finalists' rows, as `finish` scored them, the best first."""
        return [row for _, row in self.history.final()]

    @property
    def best(self) -> Row:
        """The first of the front or, if it lost to another when both were trained, the winner."""
        if not self.front:
            return self.pick()
        is_beaten = self.final and is_disproved(
            self.history, self._result(self.front[0])[1].choices
        )
        return self.final[0] if is_beaten else self.front[0]

    def pick(
        self,
        *,
        at_most: Mapping[str, float] | None = None,
        at_least: Mapping[str, float] | None = None,
    ) -> Row:
        """The best row within further limits."""
        further = Goal(at_most=at_most or {}, at_least=at_least or {})
        ok = [row for row in self.rows if row["status"] == "ok"]
        if not ok:
            raise SearchError(self._why_none())
        numbers = {key for row in ok for key in row if isinstance(row[key], int | float)}
        for name in set(further.limited) - numbers:
            known = listing(sorted(numbers))
            raise InputError(f"no row has {name!r}; they have {known}.{suggestion(name, numbers)}")
        within = [row for row in ok if further.met_by(row)]
        if not within:
            raise SearchError(
                self._nearest_miss(further, [r for r in ok if not further.invalid_reason(r)])
            )
        return min(within, key=self.goal.losses)

    def number(self, row: Row) -> str:
        """Its place in `rows`, from 1. A finalist has an F and its place in `final`."""
        return self._numbers.get(id(row), "")

    @cached_property
    def _numbers(self) -> dict[int, str]:
        numbers = {id(row): str(at) for at, row in enumerate(self.rows, 1)}
        return numbers | {id(row): f"F{at}" for at, row in enumerate(self.final, 1)}

    def numbered(self, number: str) -> Row:
        """The row that has that `number`, if it has a score."""
        wanted = number.strip().upper().replace(",", "")
        row = next((row for row in (*self.rows, *self.final) if self.number(row) == wanted), None)
        if row is None:
            finalists = f", and finalists F1 to F{len(self.final)}" if self.final else ""
            raise InputError(
                f"there is no row {number[:20]}, only 1 to {len(self.rows)}{finalists}"
            )
        if row["status"] == "failed":
            raise InputError(f"row {wanted} failed: {row['error'].splitlines()[0]}")
        if "prior" in row and row["status"] == "stale":
            raise InputError(f"row {wanted} is from the prior {row['prior']}. Export it from there")
        return row

    def checkpoint(self, row: Row) -> Path:
        """The file with a stepwise trial's state at the row's step."""
        finish, result, _ = self._result(row)
        if path := CheckpointStore(self.path, finish).path(result.checkpoint):
            return path
        cause = "was deleted to save disk" if result.checkpoint else "was never saved"
        raise InputError(f"the checkpoint of {self._name(row)} {cause}")

    def folder(self, row: Row) -> Path:
        """The folder with the files that the row's trial wrote."""
        if name := self._result(row).result.folder:
            return self.path / name
        raise InputError(f"the trial of {self._name(row)} left no files in {self.directory.name}")

    def schedule(self, row: Row) -> list[Row]:
        """Under PBT, the choices that the row's weights were trained with, from each `step` on."""
        result = self._result(row).result
        unchanged: list[Row] = [{"step": 0, "trial": result.trial, "choices": result.choices}]
        changes = result.schedule or unchanged
        return [{"step": c["step"], "trial": c["trial"]} | c["choices"] for c in changes]

    def best_network(self, at_most: Mapping[str, float]) -> Row:
        """The row to export: the best within the limits, be it a finalist or of the search."""
        if best := selection.best_network(self.directory, self.history, at_most):
            if best.finish is None:
                say("The search has a better network than any finalist within the limits")
            elif best.row not in self.final and self.final:
                say("An earlier training in this run gave a better network than today's finalists")
            return best.row
        limits = replace(self.goal, at_most={**self.goal.at_most, **at_most})
        cut_off = [row for row in self.rows if row["status"] == "unfinished" and limits.met_by(row)]
        if cut_off and not self.front:
            row = min(cut_off, key=self.goal.losses)
            say(f"No trial has finished. This is the best so far, at step {row['step']}")
            return row
        row = self.pick(at_most=at_most)
        if self.final:
            say("No finalist is within the limits, so this is the search's best network that is")
        return row

    def _result(self, row: Row) -> selection.Entry:
        for entry in selection.entries(self.history):
            if entry.row == row:
                return entry
        raise InputError(f"that is not a row of {self.directory.name}")

    def _why_none(self) -> str:
        if not self.rows:
            return f"{self.directory.name} has no results yet"
        if judged := [row for row in self.rows if row["status"] == "infeasible"]:
            return self._nearest_miss(self.goal, judged)
        if cut_off := [row for row in self.rows if row["status"] == "unfinished"]:
            return (
                f"no trial has finished: the search stopped with the furthest at step "
                f"{max(row['step'] for row in cut_off)}. Raise `seconds`, and the same command "
                "goes on with them"
            )
        rows = [row for row in self.rows if row["status"] not in ("stale", "outside")]
        failed = [row["error"] for row in rows if row["status"] == "failed"]
        if not rows:
            return f"all {len(self.rows)} rows are stale or outside the space. Run the search again"
        if not failed:
            return f"all {len(rows)} trials were pruned, and none ran to its end"
        if len(failed) < len(rows):
            return f"every trial that was not pruned failed. The first: {failed[0]}"
        return f"all {len(rows)} trials failed. The first: {failed[0]}"

    def _nearest_miss(self, limits: Goal, rows: list[Row]) -> str:
        if not rows:
            return f"no row has all of {listing(limits.limited)}"
        nearest = min(rows, key=limits.violation)
        return (
            f"no result is within the limits. The nearest, {self._name(nearest)}, "
            f"has {limits.broken(nearest)}. Loosen the limit, or search further"
        )

    @cached_property
    def choices(self) -> list[str]:
        """The keys of rows that are choices, not metrics."""
        results = (result for part in self.history.parts for result in part.evaluations)
        return list({key: None for result in results for key in result.choices})

    def _name(self, row: Row) -> str:
        pairs = (f"{key}={to_text(row[key])}" for key in self.choices if key in row)
        return str(row.get("arch") or ",".join(pairs))
