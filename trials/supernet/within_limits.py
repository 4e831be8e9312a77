"""Drawing networks that are within a search's limits on known costs."""

import random

from raynas.errors import InputError
from raynas.goal import Goal
from raynas.problem import COUNTS, Problem
from raynas.spaces.candidate import Candidate
from raynas.spaces.space import Space
from raynas.trial import Job

TRIES = 50
MOST_FALLBACKS = 200


def limits_of(job: Job) -> Goal:
    at_most, at_least = (
        {name: bound for name, bound in side.items() if name in (*COUNTS, *job.costs)}
        for side in (job.goal.at_most, job.goal.at_least)
    )
    if not (at_most or at_least):
        raise InputError(
            "within_limits: the search has no limit on macs, params or one of its `costs`",
            argument="within_limits",
        )
    return Goal(at_most=at_most, at_least=at_least)


class LimitedSampler:
    """Draws by rejection sampling or, if that fails, from `fallbacks` found by a local search."""

    def __init__(self, job: Job) -> None:
        self.space, goal = Space(job.space.network), limits_of(job)
        costs = {name: cost for name, cost in job.costs.items() if name in goal.limited}
        self._problem, finder = (Problem(self.space, goal, costs, 0) for _ in range(2))
        self.fallbacks: list[Candidate] = []
        found: Candidate | None = finder.example()
        while found and len(self.fallbacks) < MOST_FALLBACKS:
            finder.take(found)
            self.fallbacks.append(found)
            found = finder.draw() if len(self.fallbacks) < 10 else finder.near(found)

    def draw(self, rng: random.Random) -> Candidate:
        drawn = (self.space.sample(rng) for _ in range(TRIES))
        return next(filter(self._problem.admits, drawn), None) or rng.choice(self.fallbacks)
