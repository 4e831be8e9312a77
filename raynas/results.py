"""`Results`: the rows of a run, its front, and the networks behind them."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from raynas import journal
from raynas.config import Config
from raynas.errors import InputError, SearchError, listing, suggestion
from raynas.goal import Goal, Row
from raynas.plain import to_text
from raynas.run_directory import RunDirectory

if TYPE_CHECKING:
    from torch import nn

    from raynas.search import Search
    from raynas.spaces.space import Space
    from raynas.trial import NetworkEvaluator


class Results:
    """What `Search.run` returns, and `Results.load` reads from a run directory."""

    def __init__(self, run: RunDirectory, history: journal.History, search: Search | None) -> None:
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
            raise SearchError(self._nearest_miss(further, [r for r in ok if not further.flaw(r)]))
        return min(within, key=self._goal.losses)

    def model(self, row: Row | str) -> nn.Module:
        """The network with the weights and batch-norm statistics that earned the row's score."""
        space, evaluator = self._restored
        return evaluator.model(space.format(row))

    @cached_property
    def _restored(self) -> tuple[Space, NetworkEvaluator]:
        search, about = self._search, self._run.about()
        if search is None:
            if not about.get("config"):
                raise InputError(
                    f"{self._run.name} was made by search.run(), so it holds no config. Give one: "
                    "--config FILE on the command line, or Results.load(path, search=search)"
                )
            cwd = Path(about["config"]["cwd"])
            config = Config(Path(about["config"]["path"]), self._run.config.read_bytes(), cwd)
            with contextlib.chdir(cwd if cwd.is_dir() else "."):
                search = config.load()
        from raynas.plan import Plan

        plan = Plan(search, self.path, seed=about["seed"])
        self._run.verify(plan.fingerprint())
        evaluator = plan.trial.restore(plan.job)
        self._run.verify(evaluator.fingerprint())
        return plan.job.space, evaluator

    def _why_none(self) -> str:
        if not self.rows:
            return f"{self._run.name} has no results yet"
        if judged := [row for row in self.rows if row["status"] == "infeasible"]:
            return self._nearest_miss(self._goal, judged)
        return f"all {len(self.rows)} trials failed. The first: {self.rows[0]['error']}"

    def _nearest_miss(self, limits: Goal, rows: list[Row]) -> str:
        if not rows:
            return f"no row has all of {listing(limits.limited)}"
        nearest = min(rows, key=limits.violation)
        return (
            f"no result is within the limits. The nearest, {self._name(nearest)}, "
            f"has {limits.broken(nearest)}"
        )

    @cached_property
    def _choices(self) -> list[str]:
        return list({key: None for result in self._history.results for key in result["choices"]})

    def _name(self, row: Row) -> str:
        pairs = (f"{key}={to_text(row[key])}" for key in self._choices if key in row)
        return str(row.get("arch") or ",".join(pairs))
