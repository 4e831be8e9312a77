"""A search in pymoo's terms: points of the unit cube, with the limits as one constraint."""

from typing import Any

import numpy as np
from pymoo.core.mutation import Mutation
from pymoo.core.problem import Problem as PymooProblem

from raynas.problem import Problem


def pymoo_problem(problem: Problem, constrained: bool = True) -> PymooProblem:
    width, objectives = len(problem.space.choices), len(problem.goal.objectives)
    return PymooProblem(n_var=width, n_obj=objectives, n_ieq_constr=int(constrained), xl=0, xu=1)


class Nudge(Mutation):
    """Mutation by `Choice.nudge`. pymoo's own assume ordered numbers, which ops are not."""

    def __init__(self, problem: Problem, chance: float) -> None:
        super().__init__()
        self.choices, self.rng, self.chance = problem.space.choices, problem.rng, chance

    def _do(self, problem: Any, X: np.ndarray, *_: Any, random_state: Any = None, **__: Any) -> Any:
        changed = X.copy()
        mutates = (random_state.random(X.shape) < self.chance) & ~np.isnan(X)
        for child, place in np.argwhere(mutates):
            changed[child, place] = self.choices[place].nudge(X[child, place], self.rng)
        return changed
