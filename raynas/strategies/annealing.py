"""Simulated annealing, as PaddleSlim's architecture search does it."""

import math
from dataclasses import KW_ONLY, dataclass

from raynas.errors import require_number
from raynas.spaces.candidate import Candidate
from raynas.strategies.strategy import Strategy, require_objectives
from raynas.trial_result import TrialResult


@dataclass
class Annealing(Strategy):
    """Changes one choice at a time, for one objective, and accepts ever fewer worse results.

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
        require_objectives("Annealing", self.problem, 1)
        self._current: Candidate | None = None
        self._violation = self._loss = math.inf
        self._temperature = self.temperature

    def ask(self) -> Candidate | None:
        return self.problem.near(self._current) if self._current else self.problem.draw()

    def tell(self, candidate: Candidate, outcome: TrialResult) -> None:
        if outcome.losses is not None:
            (loss,), slack = outcome.losses, self._temperature * self.problem.rng.expovariate(1)
            if (outcome.violation, loss) <= (self._violation, self._loss + slack):
                self._current, self._violation, self._loss = candidate, outcome.violation, loss
        self._temperature *= self.cooling
