"""`Forecast`: stopping trials whose predicted last step cannot reach the front."""

import itertools
import math
import statistics
from typing import Any

import numpy as np
from ray.tune.schedulers import FIFOScheduler

from raynas import pareto
from raynas.curves import CurveModel, curve_of
from raynas.errors import InputError, listing, require_number
from raynas.problem import Problem
from raynas.trial_result import record_step

# A trial is stopped when its chance to reach the front is under ODDS * sqrt(step) / trials so far.
# A new trial has about 1 / trials, and the later the step, the more it costs to learn anything new.
ODDS = 6
# It must also be under this share of the chance that the front's own members had at that step. So
# where a step says little about the last, few are stopped there.
SHARE, MOST_MEMBERS = 0.35, 5
UNJUDGED = 2  # So many trials end before any is stopped.
DRAWS = 200

Steps = list[dict[str, Any]]  # The metrics of each.


class Forecast(FIFOScheduler):
    """Stops a trial only when its predicted last step cannot reach the front; all end at `steps`.

    It learns from the finished trials what early steps say about the last. Where they say little,
    it stops few.
    """

    def __init__(self, steps: int) -> None:
        require_number("steps", steps, 1, whole=True)
        super().__init__()
        self.steps = int(steps)

    def __repr__(self) -> str:
        return f"Forecast(steps={self.steps})"

    def start(self, problem: Problem) -> None:
        goal = self._goal = problem.goal
        if len(goal.objectives) > 3:
            raise InputError(
                "Forecast takes up to 3 objectives, and this search has "
                f"{listing(goal.objectives)}. Use ASHA, or make one a limit with at_most",
                argument="scheduler",
            )
        self._models = {name: CurveModel() for name in goal.metrics if name not in problem.known}
        self._known = [name for name in goal.metrics if name in problem.known]
        # A Latin hypercube, so a decision depends on the results alone.
        random, shares = np.random.default_rng(0), (np.arange(DRAWS) + 0.5) / DRAWS
        self._shares = {name: random.permutation(shares) for name in self._models}
        self._running: dict[str, Steps] = {}
        self._front: list[Steps] = []
        self._ended = 0

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        steps = self._noted(trial, result)
        members = [other[: len(steps)] for other in self._front if len(other) > len(steps)]
        members = [other for other in members if other[-1]]
        if not members or self._ended < UNJUDGED or self._leads(steps, members):
            return self.CONTINUE
        own, *theirs = self._chances([steps, *members[-MOST_MEMBERS:]])
        least = min(ODDS * math.sqrt(len(steps)) / self._ended, SHARE * statistics.mean(theirs))
        return self.STOP if own < least else self.CONTINUE

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> None:
        steps = self._noted(trial, result)
        del self._running[trial.trial_id]
        self._ended += 1
        for name, model in self._models.items():
            model.add(curve_of(steps, name, self._goal.sign(name)), not trial.is_stopped)
        if not trial.is_stopped and self._goal.met_by(result):
            every = [*self._front, steps]
            kept = pareto.nondominated([self._goal.losses(x[-1]) for x in every], ties=False)
            self._front = list(itertools.compress(every, kept))

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        self._running.pop(trial.trial_id, None)

    def _noted(self, trial: Any, result: dict[str, Any]) -> Steps:
        steps = self._running.setdefault(trial.trial_id, [])
        record_step(steps, result["step"], {name: result[name] for name in self._goal.metrics})
        return steps

    def _leads(self, steps: Steps, members: list[Steps]) -> bool:
        """Whether it is within the limits, and no member was as good in all at this step."""
        own, *theirs = np.array([self._goal.losses(x[-1]) for x in (steps, *members)], dtype=float)
        return self._goal.met_by(steps[-1]) and not (np.array(theirs) <= own).all(1).any()

    def _chances(self, trials: list[Steps]) -> list[float]:
        """For each, that it ends within the limits, and that no member is as good in all."""
        lasts = {
            name: np.array([[steps[-1][name]] * DRAWS for steps in trials], dtype=float)
            for name in self._known
        }
        for name, model in self._models.items():
            sign = self._goal.sign(name)
            if not (found := model.forecast([curve_of(steps, name, sign) for steps in trials])):
                return [1.0] * len(trials)
            lasts[name] = sign * found.quantiles(self._shares[name])
        losses = np.stack(self._goal.losses(lasts), axis=2)
        front = np.array([self._goal.losses(steps[-1]) for steps in self._front], dtype=float)
        reaches = ~(front[:, None, None] <= losses).all(3).any(0)
        for name, bound in self._goal.at_most.items():
            reaches &= lasts[name] <= bound
        for name, bound in self._goal.at_least.items():
            reaches &= lasts[name] >= bound
        return reaches.mean(1).tolist()
