"""A search's `prior`: the results of other runs, tables and Optuna studies, as stale rows."""

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raynas.engine.plan import Plan
from raynas.engine.spec import priors_of
from raynas.errors import InputError, counted, listing
from raynas.goal import Goal
from raynas.plain import flatten, is_finite
from raynas.spaces.candidate import key_of
from raynas.storage.history import History
from raynas.storage.run import Run
from raynas.system.progress import say
from raynas.tables.candidates import candidates, table_for
from raynas.trial_result import Event, TrialResult

if TYPE_CHECKING:
    from optuna import Study

Scored = tuple[Event, Event]  # A row's choices and metrics.


def new_results(plan: Plan, history: History) -> list[TrialResult]:
    """Those of the prior that the journal does not have yet."""
    known = {(r.prior, key_of(r.choices)) for r in history.results if r.prior}
    found = []
    for place, source in enumerate(priors_of(plan.search), 1):
        is_path = isinstance(source, str | os.PathLike)
        name = os.path.normpath(source) if is_path else _name_of(source, place)
        try:
            rows = (
                _of_path(Path(source).expanduser(), plan)
                if is_path
                else _of_study(source, plan.goal)
            )
            results = _within(plan, name, list(rows))
        except InputError as error:
            raise InputError(f"prior: {error}", argument="prior") from None
        found += [result for result in results if (name, key_of(result.choices)) not in known]
    return found


def _within(plan: Plan, name: str, rows: Sequence[Scored]) -> list[TrialResult]:
    """The rows that lie in the space and have the goal's metrics. Of equal ones, the last."""
    problem, results = plan.problem(), {}
    outside: list[str] = []
    unscored: list[str] = []
    for choices, metrics in rows:
        try:
            candidate = plan.space.candidate(choices)
            if not problem.can_score(candidate):
                raise InputError("the trial's table lacks it")
        except InputError as error:
            outside.append(str(error))
            continue
        costs = problem.costs(candidate)
        metrics = {k: x for k, x in metrics.items() if is_finite(x) and k not in candidate.values}
        if reason := plan.goal.invalid_reason(metrics | costs):
            unscored.append(reason.replace("the trial gave", "it has"))
            continue
        results[candidate.key] = TrialResult(
            metrics | costs, choices=candidate.values, arch=candidate.arch, prior=name, stale=True
        )
    reasons = (outside, "outside the space"), (unscored, "without a score")
    left = "; ".join(f"{len(x):,} {why} (in the first, {x[0]})" for x, why in reasons if x)
    if not results:
        raise InputError(f"{name} has no result to use" + (f": {left}" if left else ""))
    say(
        f"Prior: {counted(len(results), 'result')} from {name}"
        + (f". Left out: {left}" if left else "")
    )
    return list(results.values())


def _of_path(path: Path, plan: Plan) -> Iterator[Scored]:
    if path.resolve() == plan.job.folder.resolve():
        raise InputError(f"{path} is this run itself. Give the search another --out")
    if path.is_dir():
        for result in Run.open(path).history.results:
            if not (result.stale or result.pruned or result.error):
                yield result.choices, result.metrics
        return
    if path.suffix in (".db", ".sqlite", ".sqlite3"):
        raise InputError(f"give the study in {path.name} itself, from optuna.load_study(...)")
    if not path.exists():
        raise InputError(f"there is no run directory or table {path}")
    table = table_for(plan.space, path, plan.goal.metrics)
    names = [name for name in plan.goal.metrics if name in table.columns or name not in plan.known]
    scores = {name: table.scores(table.column(name)) for name in names}
    # A run's own results.csv, or the table of an Optuna study, has rows that are no whole scores.
    states = table.columns.get("status") or table.columns.get("state")
    for row, genes, _ in candidates(table, plan.space):
        is_whole = not states or states[row].lower() not in ("pruned", "unfinished", "stale")
        metrics = {name: column[row] for name, column in scores.items() if is_whole}
        yield plan.space.from_genes(genes).values, metrics


def _name_of(study: "Study", place: int) -> str:
    """Optuna gives a study without a name a random one, which would differ at each start."""
    name = study.study_name
    return f"study {place}" if name.startswith("no-name-") else f"the study {name}"


def _of_study(study: "Study", goal: Goal) -> Iterator[Scored]:
    names = _objectives_of(study, goal)
    complete = sys.modules["optuna"].trial.TrialState.COMPLETE
    for trial in study.get_trials(deepcopy=False, states=[complete]):
        metrics: dict[str, Any] = flatten(trial.user_attrs)
        yield trial.params, metrics | dict(zip(names, trial.values, strict=True))


def _objectives_of(study: "Study", goal: Goal) -> list[str]:
    """The study's own names, or else the search's objectives of each direction, in their order."""
    if set(study.metric_names or ()) & set(goal.metrics):
        return list(study.metric_names or ())
    left = {"MAXIMIZE": list(goal.maximize), "MINIMIZE": list(goal.minimize)}
    directions = [direction.name for direction in study.directions]
    if any(directions.count(name) > len(names) for name, names in left.items()):
        raise InputError(
            f"the study's directions are {listing(directions).lower()}, and the search is to "
            f"{goal.aims}. Give the search the study's objectives, or name them with "
            "study.set_metric_names([...])"
        )
    return [left[direction].pop(0) for direction in directions]
