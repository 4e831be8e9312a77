"""`page.json`: what the page needs from a search's code, recorded so that it need not run any."""

from __future__ import annotations

import dataclasses
import json
from typing import TYPE_CHECKING

from raynas.goal import Goal, Row
from raynas.storage.directory import RunDirectory
from raynas.system.files import replacing

if TYPE_CHECKING:
    from raynas.problem import Problem
    from raynas.trial import Trial


@dataclasses.dataclass(frozen=True)
class Facts:
    rows_have_weights: bool = False
    finalists_have_weights: bool = False
    true_front: list[Row] = dataclasses.field(default_factory=list)  # `choices`, `arch`, `metrics`.
    can_audit: bool = False  # Its networks are scored without being trained to the end.


def record(folder: RunDirectory, problem: Problem, trial: Trial, finish: Trial) -> None:
    facts = Facts(trial.keeps_weights, finish.keeps_weights, _true_front(problem), trial.estimates)
    with replacing(folder.facts) as draft:
        draft.write_text(json.dumps({"goal": dataclasses.asdict(problem.goal), **vars(facts)}))


def recorded(folder: RunDirectory, goal: Goal) -> Facts:
    """The page does without a file that is missing, damaged or of another goal."""
    try:
        fields = json.loads(folder.facts.read_bytes())
        return Facts(**fields) if Goal(**fields.pop("goal")) == goal else Facts()
    except (OSError, ValueError, TypeError, LookupError, AttributeError):
        return Facts()


def _true_front(problem: Problem) -> list[Row]:
    """The front of a whole table, within the limits."""
    table, goal, space = problem.benchmark, problem.goal, problem.space
    if table is None:
        return []
    rows = table.metrics
    computed = {*problem.known} - {*table.known} | {*problem.cost_functions}
    if computed & {*goal.metrics}:
        costs = map(problem.costs, map(space.from_genes, table.genes))
        rows = [row | more for row, more in zip(rows, costs, strict=True)]
    genes = {id(row): entry for row, entry in zip(rows, table.genes, strict=True)}
    front = []
    is_plain = not goal.limited and {*goal.metrics} <= {*table.known, *table.measured}
    within = rows if is_plain else [*filter(goal.met_by, rows)]
    for row in {goal.losses(r): r for r in goal.front(within)}.values():
        candidate = space.from_genes(genes[id(row)])
        front.append({"choices": candidate.values, "arch": candidate.arch, "metrics": row})
    return front
