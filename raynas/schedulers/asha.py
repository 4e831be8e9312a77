"""Asynchronous successive halving (Li et al., 2020), on any number of objectives."""

from typing import Any

from ray.tune.schedulers import FIFOScheduler

from raynas.errors import require_number
from raynas.problem import Problem
from raynas.schedulers.ranking import Standing, ranks, standing
from raynas.system.progress import say

GOLDEN_RATIO = (1 + 5**0.5) / 2


class ASHA(FIFOScheduler):
    """Stops trials that are behind at steps `grace`, `grace * factor`, ...; all end at `steps`.

    A trial goes on if fewer than one in `factor` of those that have come as far are ahead of it.
    Trials with equal results are put in order by lot.
    """

    def __init__(self, steps: int, grace: int = 1, factor: float = 3) -> None:
        require_number("steps", steps, 1, whole=True)
        require_number("grace", grace, 1, most=steps, whole=True)
        require_number("factor", factor, 1.1)
        super().__init__()
        self.steps, self.grace, self.factor = int(steps), int(grace), factor
        self.rungs: dict[int, dict[str, Standing]] = {}
        self._warned: set[int] = set()  # The rungs at which a tie has stopped a trial.
        rung = float(grace)
        while round(rung) < steps:
            self.rungs[round(rung)] = {}
            rung *= factor

    def __repr__(self) -> str:
        return f"ASHA(steps={self.steps}, grace={self.grace}, factor={self.factor:g})"

    def start(self, problem: Problem) -> None:
        self.problem = problem

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        passed = [step for step in self.rungs if step <= trial.state.step]
        if not passed or trial.trial_id in (rung := self.rungs[passed[-1]]):
            return self.CONTINUE
        rung[trial.trial_id] = own = standing(self.problem.goal, result)
        places = ranks(list(rung.values()))
        better = [x for x, place in zip(rung.values(), places, strict=True) if place < places[-1]]
        # Equal trials are spread, in the order of their lots, over the places that their front has.
        lots = [_lot(name) for name, other in rung.items() if other == own]
        share = sum(lot < _lot(trial.trial_id) for lot in lots) / len(lots)
        ahead = len(better) + round(share * (places == places[-1]).sum())
        if ahead * self.factor < len(rung):
            return self.CONTINUE
        self._warn_of_tie(passed[-1], own, better)
        return self.STOP

    def _warn_of_tie(self, step: int, own: Standing, better: list[Standing]) -> None:
        """Warn once for each rung, if a trial is stopped though its score is among the best."""
        objectives = self.problem.goal.objectives
        score = next((name for name in objectives if name not in self.problem.known), None)
        if score is None or step in self._warned:
            return
        at = 1 + objectives.index(score)
        ahead = sum((other[0], other[at]) != (own[0], own[at]) for other in better)
        if ahead * self.factor < len(self.rungs[step]):
            self._warned.add(step)
            means = "by lot" if len(objectives) == 1 else "by the other objectives, then by lot"
            say(
                f"warning: trials tie on {score} at step {step}, so ASHA chooses among them "
                f"{means}, and may stop the best. If {score} tells trials apart only later, raise "
                f"ASHA's `grace` above {step} and give another --out"
            )


def _lot(trial_id: str) -> float:
    """A number in 0..1 that depends on the trial's number alone, so a resumed run has the same.

    Multiples of the golden ratio spread evenly over any run of trials, and over any axis of a grid.
    """
    return (int(trial_id) - 1) * GOLDEN_RATIO % 1
