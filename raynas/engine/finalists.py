"""Choosing a few finalists at once, from the results of the trial before."""

import math
from collections.abc import Sequence

import numpy as np

from raynas import pareto
from raynas.engine.plan import Plan
from raynas.goal import Goal
from raynas.storage.history import History
from raynas.trial_result import TrialResult

AS_GOOD = 0.01  # A member within this share of the original's score has little to gain.
STEP = math.sqrt(2)  # Between the costs of a refitted model's finalists.


def finalists(results: Sequence[TrialResult], goal: Goal, count: int) -> list[TrialResult]:
    """Members spread along the front, the best first. Those behind it make up the number.

    Results that tie with another on every objective come last.
    """
    distinct: dict[str, TrialResult] = {}
    ok = (result for result in results if result.status(goal) == "ok")
    for result in sorted(ok, key=lambda result: goal.losses(result.metrics)):
        distinct.setdefault(repr(result.choices), result)
    firsts: dict[tuple[float, ...], TrialResult] = {}
    for result in distinct.values():
        firsts.setdefault(goal.losses(result.metrics), result)
    chosen: list[TrialResult] = []
    while firsts and len(chosen) < count:
        losses = list(firsts)
        front = [losses[place] for place in pareto.front(losses)]
        chosen += [firsts.pop(front[place]) for place in _spread(front, count - len(chosen))]
    return chosen + [r for r in distinct.values() if r not in chosen][: count - len(chosen)]


def _spread(front: list[tuple[float, ...]], count: int) -> list[int]:
    """The first, and then each time the farthest from all that are chosen."""
    points = np.array(front, dtype=float)
    points /= np.where(np.ptp(points, axis=0) > 0, np.ptp(points, axis=0), 1)
    chosen, gaps = [0], np.full(len(front), np.inf)
    while len(chosen) < min(count, len(front)):
        gaps = np.minimum(gaps, np.linalg.norm(points - points[chosen[-1]], axis=1))
        gaps[chosen] = -1
        chosen.append(int(gaps.argmax()))
    return sorted(chosen)


def finalists_of(plan: Plan, history: History, count: int) -> list[TrialResult]:
    """The search's. Of a refitted model, members that training may bring to the original's score.

    Their costs go down in steps from that of the cheapest member which is as good already.
    """
    goal = plan.goal
    spread = finalists(history.results, goal, count)
    costs = [name for name in goal.minimize if name in plan.known]
    scores = [place for place, name in enumerate(goal.objectives) if name not in plan.known]
    scored = (r for r in history.results if r.status(goal) in ("ok", "infeasible"))
    original = next((r for r in scored if r.arch == history.original), None)
    if not (history.baselines and plan.trial.estimates and original and costs and scores):
        return spread

    def cost(result: TrialResult) -> float:
        return max(float(result.metrics[costs[0]]), 1e-9)

    ranked = finalists(history.results, goal, len(history.results))
    front = [ranked[place] for place in pareto.front([goal.losses(r.metrics) for r in ranked])]
    if len(front) <= count:
        return spread
    bar = goal.losses(original.metrics)[scores[0]]
    most = bar + AS_GOOD * abs(bar)
    good = [cost(result) for result in front if goal.losses(result.metrics)[scores[0]] <= most]
    budget = min(good) / STEP if good else max(map(cost, front))
    chosen: list[TrialResult] = []
    for _ in range(count):
        left = (result for result in front if result not in chosen)
        chosen.append(min(left, key=lambda result: abs(math.log(cost(result) / budget))))
        budget /= STEP
    return [result for result in front if result in chosen]
