"""Asynchronous successive halving (Li et al., 2020), on any number of objectives."""

from typing import Any

from ray.tune.schedulers import FIFOScheduler

from raynas.errors import require_number
from raynas.problem import Problem
from raynas.schedulers.ranking import Standing, ranks, standing


class ASHA(FIFOScheduler):
    """Stops trials that are behind at steps `grace`, `grace * factor`, ...; all end at `steps`.

    A trial goes on if fewer than one in `factor` of those that have come as far are ahead of it.
    """

    problem: Problem

    def __init__(self, steps: int, grace: int = 1, factor: float = 3) -> None:
        require_number("steps", steps, 1, whole=True)
        require_number("grace", grace, 1, most=steps, whole=True)
        require_number("factor", factor, 1.1)
        super().__init__()
        self.steps, self.grace, self.factor = int(steps), int(grace), factor
        self.rungs: dict[int, dict[str, Standing]] = {}
        rung = float(grace)
        while round(rung) < steps:
            self.rungs[round(rung)] = {}
            rung *= factor

    def __repr__(self) -> str:
        return f"ASHA(steps={self.steps}, grace={self.grace}, factor={self.factor:g})"

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        passed = [step for step in self.rungs if step <= trial.course.step]
        if not passed or trial.trial_id in (rung := self.rungs[passed[-1]]):
            return self.CONTINUE
        rung[trial.trial_id] = standing(self.problem.goal, result)
        places = ranks(list(rung.values()))
        ahead = (places < places[-1]).sum()
        return self.CONTINUE if ahead * self.factor < len(rung) else self.STOP
