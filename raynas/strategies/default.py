"""Starting the strategy that a search names, or else the default one."""

import copy

from raynas.problem import Problem
from raynas.strategies.strategy import Strategy


def started(strategy: Strategy | None, problem: Problem) -> Strategy:
    """A copy of the strategy, ready for its first proposal."""
    if strategy is None:
        strategy = _default(len(problem.goal.objectives))
    strategy = copy.deepcopy(strategy)
    strategy.problem = problem
    strategy.start()
    return strategy


def _default(objectives: int) -> Strategy:
    """Each is imported late, as their libraries are slow to load."""
    if objectives <= 3:
        from raynas.strategies.bayes.strategy import Bayes

        return Bayes()
    from raynas.strategies.nsga2 import NSGA2

    return NSGA2()
