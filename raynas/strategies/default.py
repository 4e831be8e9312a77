"""Starting the strategy that a search names, or else the default one."""

import copy

from raynas.problem import Problem
from raynas.strategies.allocate import Allocate, budgeted
from raynas.strategies.strategy import Strategy


def started(strategy: Strategy | None, problem: Problem) -> Strategy:
    """A copy of the strategy, ready for its first proposal."""
    # The defaults are imported late, as their libraries are slow to load.
    if strategy is not None:
        strategy = copy.deepcopy(strategy)
    elif budgeted(problem) and not problem.space.hyper:
        strategy = Allocate()
    elif len(problem.goal.objectives) <= 3:
        from raynas.strategies.bayes.strategy import Bayes

        strategy = Bayes()
    else:
        from raynas.strategies.nsga2 import NSGA2

        strategy = NSGA2()
    strategy.problem = problem
    strategy.start()
    return strategy
