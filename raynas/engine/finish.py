"""The second trial of a search: choosing finalists, and the plan that trains them."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from raynas.engine.plan import Plan
from raynas.goal import Goal
from raynas.storage.history import Event, row_of
from raynas.strategies.strategy import Strategy
from raynas.trainables.trial import as_trial


def finalists(results: Sequence[Event], goal: Goal, count: int) -> list[Event]:
    """Members spread along the front, the best first. With one objective, the best few."""
    distinct: dict[str, Event] = {}
    ok = (result for result in results if row_of(result, goal)["status"] == "ok")
    for result in sorted(ok, key=lambda result: goal.losses(result["metrics"])):
        distinct.setdefault(repr(result["choices"]), result)
    if len(goal.objectives) == 1 or not distinct:
        return list(distinct.values())[:count]
    on_front = set(map(id, goal.front([result["metrics"] for result in distinct.values()])))
    front = [result for result in distinct.values() if id(result["metrics"]) in on_front]
    points = np.array([goal.losses(result["metrics"]) for result in front], dtype=float)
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


class Finish(Plan):
    """A search of its own, over given candidates, within the journal of the first."""

    def __init__(self, plan: Plan, results: Sequence[Event] = (), name: str = "finish") -> None:
        search, goal = plan.search, plan.goal
        given = (
            plan.trial.alone(plan.space)
            if search.finish is None
            else as_trial(search.finish, "finish")
        )
        trial = given.after(plan.trial)
        measured, known = trial.metrics, set(plan.known) - set(trial.metrics or ())
        maximize, minimize = list(goal.maximize), list(goal.minimize)
        if measured is not None:
            # What this trial cannot measure, such as a proxy's score, does not rank finalists.
            own = {*measured, "seconds", *(search.costs or ()), *plan.counted}
            maximize, minimize = ([k for k in side if k in own] for side in (maximize, minimize))
            if not {*maximize, *minimize} & set(measured):
                side, lead = (
                    (maximize, "accuracy") if "accuracy" in measured else (minimize, "loss")
                )
                side.insert(0, lead)
        # A finalist has met the limits on known costs, and any other network is asked for by name.
        at_most, at_least = (
            {k: x for k, x in side.items() if k not in known and k in (measured or side)}
            for side in (goal.at_most, goal.at_least)
        )
        second = dataclasses.replace(
            search,
            space=search.space if trial.keeps_weights else plan.space,
            trial=trial,
            strategy=_NoMore(),
            maximize=maximize,
            minimize=minimize,
            at_most=at_most,
            at_least=at_least,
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
        job = plan.job
        super().__init__(second, job.folder, job.seed, job.team, final=True, config=job.config)
        # It keeps the search's goal, as a super-net may depend on its limits.
        self.job = dataclasses.replace(
            self.job, goal=goal, finishing=search.finish is not None, finish=name
        )
        self.finish, self.samples = name, None
        self.first = [self.space.candidate(result["choices"]) for result in results]
        shown = set(goal.metrics) - set(measured or ())
        self.carried = {
            candidate.key: {k: x for k, x in result["metrics"].items() if k in shown}
            for candidate, result in zip(self.first, results, strict=True)
        }

    @property
    def size(self) -> float:
        return len(self.first)
