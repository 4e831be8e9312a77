"""The second trial of a search: choosing finalists, and the plan that trains them."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from raynas import pareto
from raynas.engine.plan import Finalists, Plan
from raynas.goal import Goal
from raynas.storage.history import History
from raynas.strategies.strategy import Strategy
from raynas.trainables.trial import as_trial
from raynas.trial import Trial
from raynas.trial_result import TrialResult

AS_GOOD = 0.01  # A member within this share of the original's score has little to gain.
STEP = math.sqrt(2)  # Between the costs of a refitted model's finalists.


def finalists_of(plan: Plan, history: History) -> list[TrialResult]:
    """Of a refitted model, members that training may bring back to the original's score.

    Their costs go down in steps from that of the cheapest member which is as good already.
    """
    goal, count = plan.goal, plan.search.finalists
    spread = finalists(history.results, goal, count)
    costs = [name for name in goal.minimize if name in plan.known]
    scores = [place for place, name in enumerate(goal.objectives) if name not in plan.known]
    scored = (r for r in history.results if r.status(goal) in ("ok", "infeasible"))
    original = next((r for r in scored if r.arch == history.original), None)
    if not (
        history.baselines and plan.trial.estimates and original and costs and scores and spread
    ):
        return spread

    def cost(result: TrialResult) -> float:
        return max(float(result.metrics[costs[0]]), 1e-9)

    front, bar = (
        finalists(history.results, goal, len(history.results)),
        goal.losses(original.metrics),
    )
    most = bar[scores[0]] + AS_GOOD * abs(bar[scores[0]])
    good = [cost(result) for result in front if goal.losses(result.metrics)[scores[0]] <= most]
    budget = min(good) / STEP if good else max(map(cost, front))
    chosen: list[TrialResult] = []
    for _ in range(min(count, len(front))):
        left = (result for result in front if result not in chosen)
        chosen.append(min(left, key=lambda result: abs(math.log(cost(result) / budget))))
        budget /= STEP
    return [result for result in front if result in chosen]


def finalists(results: Sequence[TrialResult], goal: Goal, count: int) -> list[TrialResult]:
    """Members spread along the front, the best first. With one objective, the best few."""
    distinct: dict[str, TrialResult] = {}
    ok = (result for result in results if result.status(goal) == "ok")
    for result in sorted(ok, key=lambda result: goal.losses(result.metrics)):
        distinct.setdefault(repr(result.choices), result)
    ranked = list(distinct.values())
    if len(goal.objectives) == 1 or not ranked:
        return ranked[:count]
    front = [ranked[index] for index in pareto.front([goal.losses(r.metrics) for r in ranked])]
    points = np.array([goal.losses(result.metrics) for result in front], dtype=float)
    points /= np.where(np.ptp(points, axis=0) > 0, np.ptp(points, axis=0), 1)
    chosen, gaps = [0], np.full(len(front), np.inf)
    while len(chosen) < min(count, len(front)):  # Each time, the farthest from all chosen.
        gaps = np.minimum(gaps, np.linalg.norm(points - points[chosen[-1]], axis=1))
        gaps[chosen] = -1
        chosen.append(int(gaps.argmax()))
    return [front[place] for place in sorted(chosen)]


class _NoMore(Strategy):
    def ask(self) -> None:
        return None


def finish_plan(plan: Plan, results: Sequence[TrialResult] = (), name: str = "finish") -> Plan:
    """A second search, over the candidates of those results, within the journal of the first.

    Without a `finish`, its trial is the one that trains a network of the search alone.
    """
    search, job = plan.search, plan.job
    if search.finish is None:
        trial = plan.trial.alone(plan.space).after(plan.trial)
    else:
        trial = as_trial(search.finish, "finish").after(plan.trial)
    second = dataclasses.replace(
        search,
        **dataclasses.asdict(_goal_for(trial, plan)),
        space=search.space if trial.keeps_weights else plan.space,
        trial=trial,
        strategy=_NoMore(),
        require=search.require if search.finish else None,
        costs=plan.costs,
        first=(),
        finish=None,
        scheduler=None,
        samples=None,
        seconds=None,
        until=None,
        trial_seconds=None,
    )
    given = Finalists(name, results, plan.goal, search.finish is not None)
    return Plan(second, job.folder, job.seed, job.launch_group, job.config, given)


def _goal_for(trial: Trial, plan: Plan) -> Goal:
    """The search's goal, in the metrics that the finalists' trial has."""
    goal, measured = plan.goal, trial.metrics
    maximize, minimize = list(goal.maximize), list(goal.minimize)
    if measured is not None:
        # What this trial cannot measure, such as a proxy's score, does not rank finalists.
        own = {*measured, "seconds", *plan.costs, *plan.counted}
        maximize, minimize = ([k for k in side if k in own] for side in (maximize, minimize))
        has_score = not {*maximize, *minimize}.isdisjoint(measured)
        if not has_score and "accuracy" in measured:
            maximize.insert(0, "accuracy")
        elif not has_score:
            minimize.insert(0, "loss")
    # A finalist has met the limits on known costs, and any other network is asked for by name.
    known = set(plan.known) - set(measured or ())
    at_most, at_least = (
        {k: x for k, x in side.items() if k not in known and (measured is None or k in measured)}
        for side in (goal.at_most, goal.at_least)
    )
    return Goal(maximize, minimize, at_most, at_least)
