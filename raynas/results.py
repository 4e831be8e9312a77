"""`Results`: the rows of a run, its front, and the networks behind them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from raynas.errors import InputError, SearchError, listing, suggestion
from raynas.goal import Goal, Row
from raynas.plain import to_text
from raynas.storage import journal, selection
from raynas.storage.checkpoints import Checkpoints
from raynas.storage.directory import RunDirectory
from raynas.storage.history import Event, History
from raynas.system.progress import say

if TYPE_CHECKING:
    from torch import nn

    from raynas.search import Search
    from raynas.trained.loader import NetworkLoader


class Results:
    """What `Search.run` returns, and `Results.load` reads from a run directory."""

    def __init__(self, run: RunDirectory, history: History, search: Search | None) -> None:
        self._run, self._history, self._search = run, history, search
        self._goal = history.goal or Goal()

    @classmethod
    def load(cls, path: Path | str, *, search: Search | None = None) -> Results:
        """Open a run directory. No code from it runs until `model` is called without `search`."""
        run = RunDirectory(path)
        run.about()
        return cls(run, journal.read(run.journal)[0], search)

    def __repr__(self) -> str:
        return (
            f"<Results of {self._run.name}: {len(self.rows)} rows, {len(self.front)} on the front>"
        )

    @property
    def path(self) -> Path:
        return self._run.path

    @cached_property
    def rows(self) -> list[Row]:
        """Every evaluation, in the order recorded."""
        return self._history.rows()

    @cached_property
    def front(self) -> list[Row]:
        """The `ok` rows that no other dominates, best on the first objective first."""
        return self._goal.front([row for row in self.rows if row["status"] == "ok"])

    @property
    def _original(self) -> Row | None:
        """The row of the model that `shrink` was given."""
        arch = self._history.original
        rows = (row for row in self.rows if row["status"] != "stale")
        return next((row for row in rows if arch and row.get("arch") == arch), None)

    @cached_property
    def final(self) -> list[Row]:
        """The finalists' rows, as `finish` scored them, the best first."""
        return [row for _, row in self._history.final()]

    @property
    def best(self) -> Row:
        return self.front[0] if self.front else self.pick()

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
        return min(within, key=self._goal.losses)

    def model(self, row: Row | str) -> nn.Module:
        """The network with the weights and batch-norm statistics that earned the row's score."""
        return self._trained.find(row).module

    def checkpoint(self, row: Row) -> Path:
        """The file with a stepwise trial's state at the row's step."""
        finish, result = self._result(row)
        if path := Checkpoints(self.path, finish).path(result.get("checkpoint")):
            return path
        cause = "was deleted to save disk" if "checkpoint" in result else "was never saved"
        raise InputError(f"the checkpoint of {self._name(row)} {cause}")

    def folder(self, row: Row) -> Path:
        """The folder with the files that the row's trial wrote."""
        if name := self._result(row)[1].get("folder"):
            return self.path / name
        raise InputError(f"the trial of {self._name(row)} left no files in {self._run.name}")

    def schedule(self, row: Row) -> list[Row]:
        """Under PBT, the choices that the row's weights were trained with, from each `step` on."""
        result = self._result(row)[1]
        unchanged = [{"step": 0, "trial": result.get("trial"), "choices": result["choices"]}]
        changes = result.get("schedule", unchanged)
        return [{"step": c["step"], "trial": c["trial"]} | c["choices"] for c in changes]

    def _wanted(self, at_most: Mapping[str, float]) -> Row:
        """The best network within the limits, be it a finalist or a row of the search."""
        if self._search is not None:  # A config that is given may have tighter limits.
            given = self._search.at_most or {}
            at_most = {**given, **{k: min(x, given.get(k, x)) for k, x in at_most.items()}}
        if best := selection.best_network(self._run, self._history, at_most):
            if best.finish is None:
                say("The search has a better network than any finalist within the limits")
            elif best.row not in self.final and self.final:
                say("An earlier training in this run gave a better network than today's finalists")
            return best.row
        limits = replace(self._goal, at_most={**self._goal.at_most, **at_most})
        cut_off = [row for row in self.rows if row["status"] == "unfinished" and limits.met_by(row)]
        if cut_off and not self.front:
            row = min(cut_off, key=self._goal.losses)
            say(f"No trial has finished. This is the best so far, at step {row['step']}")
            return row
        row = self.pick(at_most=at_most)
        if self.final:
            say("No finalist is within the limits, so this is the search's best network that is")
        return row

    def _result(self, row: Row) -> tuple[str | None, Event]:
        for finish, result, other in selection.entries(self._history):
            if other == row:
                return finish, result
        raise InputError(f"that is not a row of {self._run.name}")

    @cached_property
    def _trained(self) -> NetworkLoader:
        from raynas.trained.loader import NetworkLoader

        return NetworkLoader(self._run, self._history, self._search)

    def _why_none(self) -> str:
        if not self.rows:
            return f"{self._run.name} has no results yet"
        if judged := [row for row in self.rows if row["status"] == "infeasible"]:
            return self._nearest_miss(self._goal, judged)
        if cut_off := [row for row in self.rows if row["status"] == "unfinished"]:
            return (
                f"no trial has finished: the search stopped with the furthest at step "
                f"{max(row['step'] for row in cut_off)}. Raise `seconds`, and the same command "
                "goes on with them"
            )
        if all(row["status"] in ("stale", "outside") for row in self.rows):
            return (
                f"all {len(self.rows)} rows are stale or outside the space. Raise `samples`, and "
                "run the search again"
            )
        if all(row["status"] != "failed" for row in self.rows):
            return f"all {len(self.rows)} trials were pruned, and none ran to its end"
        first = next(row["error"] for row in self.rows if row["status"] == "failed")
        if any(row["status"] == "pruned" for row in self.rows):
            return f"every trial that was not pruned failed. The first: {first}"
        return f"all {len(self.rows)} trials failed. The first: {first}"

    def _nearest_miss(self, limits: Goal, rows: list[Row]) -> str:
        if not rows:
            return f"no row has all of {listing(limits.limited)}"
        nearest = min(rows, key=limits.violation)
        return (
            f"no result is within the limits. The nearest, {self._name(nearest)}, "
            f"has {limits.broken(nearest)}. Loosen the limit, or search further"
        )

    @cached_property
    def _choices(self) -> list[str]:
        results = (result for part in self._history.parts for result in part.evaluations)
        return list({key: None for result in results for key in result["choices"]})

    def _name(self, row: Row) -> str:
        pairs = (f"{key}={to_text(row[key])}" for key in self._choices if key in row)
        return str(row.get("arch") or ",".join(pairs))
