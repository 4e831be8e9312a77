"""Simulated annealing, as PaddleSlim's architecture search does it."""

import math
from dataclasses import KW_ONLY, dataclass

from raynas.errors import require_number
from raynas.spaces.candidate import Candidate
from raynas.strategies.strategy import Strategy, require_objectives
from raynas.trial_result import TrialResult


@dataclass
class Annealing(Strategy):
    """Changes one choice at a time, for one objective, and accepts ever fewer steps back.

    A result worse by `delta`, in the objective's units, is accepted with the chance
    `exp(-delta / T)`, where `T = temperature * cooling ** results`. `first` gives the start.
    """

    _: KW_ONLY
    temperature: float = 1.0
    cooling: float = 0.85

    def __post_init__(self) -> None:
        require_number("temperature", self.temperature, 0)
        require_number("cooling", self.cooling, 0, most=1)

    def start(self) -> None:
        problem = self.problem
        require_objectives("Annealing", problem, 1)
        self._here: Candidate | None = None
        self._violation = self._loss = math.inf
        self._heat = self.temperature

    def ask(self) -> Candidate | None:
        return self.problem.near(self._here) if self._here else self.problem.draw()

    def tell(self, candidate: Candidate, outcome: TrialResult) -> None:
        if outcome.losses is not None:
            (loss,), slack = outcome.losses, self._heat * self.problem.rng.expovariate(1)
            if (outcome.violation, loss) <= (self._violation, self._loss + slack):
                self._here, self._violation, self._loss = candidate, outcome.violation, loss
        self._heat *= self.cooling
