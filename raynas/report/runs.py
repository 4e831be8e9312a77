"""Several runs side by side, on one scale."""

from collections.abc import Mapping

import numpy as np

from raynas import pareto
from raynas.errors import InputError
from raynas.goal import Goal
from raynas.report import fronts
from raynas.report.follower import ColumnarHistory
from raynas.report.naming import label
from raynas.trial_result import Event

MOST_ON_FRONT = 300


def compared(histories: Mapping[str, ColumnarHistory]) -> Event:
    """A run's `value` is its best score or, with several objectives, its share of the hypervolume
    of all runs' joint front. `early` is that after as many evaluations as the shortest run has."""
    goal = _common_goal(histories)
    scores = {name: history.scores() for name, history in histories.items() if history.goal}
    ok = np.vstack([losses[rows] for losses, rows in scores.values()])
    joint = ok[pareto.nondominated(ok)]
    counts = {name: histories[name].evaluations_so_far() for name in scores}
    fewest = min((int(x[-1]) for name, x in counts.items() if len(scores[name][1])), default=0)
    runs = []
    for name, (losses, rows) in scores.items():
        history = histories[name]
        front = fronts.of(losses, rows)
        whole = fronts.progress(history, rows, losses, joint)
        early = fronts.progress(history, rows[counts[name][rows] <= fewest], losses, joint)
        best = history.results[front[0]] if len(front) else None
        final = [row for _, row in history.final() if row["status"] == "ok"]
        runs.append(
            {
                "name": name,
                "evaluated": int(counts[name][-1]) if len(losses) else 0,
                "seconds": history.elapsed,
                "progress": whole,
                "value": whole and whole["values"][-1],
                "early": early and early["values"][-1],
                "front": [
                    [history.results[row].metrics[key] for key in goal.objectives]
                    for row in fronts.thinned(front, losses, MOST_ON_FRONT)
                ],
                "row": best and int(front[0]) + 1,
                "label": best and label(best, history.network_choices),
                "finalist": final[0].get(goal.objectives[0]) if final else None,
            }
        )
    return {"objectives": goal.objectives, "fewest": fewest, "runs": runs}


def _common_goal(histories: Mapping[str, ColumnarHistory]) -> Goal:
    goals = {
        name: Goal(x.goal.maximize, x.goal.minimize) for name, x in histories.items() if x.goal
    }
    if not goals:
        raise InputError("none of the runs has begun its search")
    first, *others = goals.values()
    if any(goal != first for goal in others):
        aims = [f"{name} is to {goal.aims}" for name, goal in goals.items()]
        raise InputError(f"runs with other objectives cannot be compared: {'; '.join(aims)}")
    return first
