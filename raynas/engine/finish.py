"""The plans of a search's `finish`: a further search for each of its trials."""

import dataclasses
from collections.abc import Sequence

from raynas.engine.finalists import finalists, finalists_of
from raynas.engine.plan import Finalists, Plan
from raynas.engine.spec import ladder_of
from raynas.goal import Goal
from raynas.storage.history import History
from raynas.strategies.strategy import Strategy
from raynas.trainables.trial import as_trial
from raynas.trial import Trial
from raynas.trial_result import TrialResult

MOST_LISTED = 5  # So few finalists are chosen at once. More are chosen one by one, by a model.


class _NoMore(Strategy):
    def ask(self) -> None:
        return None


def finish_plan(
    plan: Plan, results: Sequence[TrialResult] = (), name: str = "finish", rung: int = -1
) -> Plan:
    """A second search, over the candidates of those results, within the journal of the first.

    Without a `finish`, its trial is the one that trains a network of the search alone.
    """
    given = Finalists(name, rung, results, (), plan.goal, plan.search.finish is not None)
    return _plan(plan, given, _NoMore(), None)


def is_open(plan: Plan, rung: int) -> bool:
    """Whether that trial's finalists are chosen by a model, among all candidates."""
    is_refitted = plan.space.family is not None and plan.space.family.calibration is not None
    has_model = len(plan.goal.objectives) <= 3 and not (plan.mutated or is_refitted)
    return has_model and ladder_of(plan.search)[rung].finalists > MOST_LISTED


def rung_plan(plan: Plan, history: History, names: Sequence[str]) -> Plan | None:
    """The plan for the last of those trials. None if the one before has scored nothing."""
    rung, name = len(names) - 1, names[-1]
    count, limits = ladder_of(plan.search)[rung].finalists, _limits(plan.goal, plan.known)
    goal, results = plan.goal, finalists_of(plan, history, count)
    listed = results
    if rung:  # The journal's finalists are still those of the trial before.
        goal = history.part(names[-2]).goal or Goal()
        results = [r for r, row in history.final() if row["status"] in ("ok", "infeasible")]
        results = [result for result in results if not limits.violation(result.metrics)]
        best = finalists(results, goal, count)
        listed = [*best, *(r for r in listed if all(r.choices != x.choices for x in best))][:count]
    if not results:
        return None
    if not is_open(plan, rung):
        return finish_plan(plan, listed, name, rung)
    from raynas.strategies.bayes.ladder import LadderBayes, Level

    levels = [Level(x.goal or Goal(), x.results) for x in map(history.part, [None, *names[:-1]])]
    leaders = [result.choices for result in (*finalists(results, goal, MOST_LISTED), *listed)]
    strategy = LadderBayes(levels=levels, leaders=leaders, finalists=count)
    searched = [result for level in levels for result in level.ranked]
    # Finalists that today's limits rule out were trained, but do not count.
    ruled_out = sum(bool(limits.violation(r.metrics)) for r in history.part(name).results)
    given = Finalists(name, rung, None, searched, plan.goal, True)
    return _plan(plan, given, strategy, count + ruled_out)


def _plan(plan: Plan, given: Finalists, strategy: Strategy, samples: int | None) -> Plan:
    search, job, ladder = plan.search, plan.job, ladder_of(plan.search)
    trial = as_trial(ladder[given.rung].trial) if ladder else plan.trial.alone(plan.space)
    trial = trial.after(plan.trial)
    goal = _goal_for(trial, plan)
    if given.listed is None:
        known = _limits(plan.goal, plan.known)
        goal = dataclasses.replace(
            goal,
            at_most={**goal.at_most, **known.at_most},
            at_least={**goal.at_least, **known.at_least},
        )
    second = dataclasses.replace(
        search,
        **dataclasses.asdict(goal),
        space=search.space if trial.keeps_weights else plan.space,
        trial=trial,
        strategy=strategy,
        require=search.require if ladder and given.rung in (-1, len(ladder) - 1) else None,
        costs=plan.costs,
        first=(),
        prior=(),
        repeats=1,
        finish=None,
        finalists=1,
        scheduler=None,
        samples=samples,
        seconds=None,
        until=None,
        trial_seconds=None,
    )
    return Plan(second, job.folder, job.seed, job.launch_group, job.config, given)


def _limits(goal: Goal, names: Sequence[str]) -> Goal:
    """The goal with its limits on those metrics alone."""
    sides = (
        {k: x for k, x in side.items() if k in names} for side in (goal.at_most, goal.at_least)
    )
    return Goal(goal.maximize, goal.minimize, *sides)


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
