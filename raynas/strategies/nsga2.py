"""NSGA-II (Deb et al., 2002) from pymoo's operators, with no barrier between generations."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from pymoo.core.individual import Individual
from pymoo.core.population import Population
from pymoo.operators.crossover.pntx import SinglePointCrossover
from pymoo.operators.crossover.ux import UniformCrossover
from pymoo.operators.selection.tournament import TournamentSelection
from pymoo.operators.survival.rank_and_crowding import RankAndCrowding

from raynas.errors import one_of, require_number
from raynas.spaces.candidate import Candidate
from raynas.strategies.genetic import Nudge, pymoo_problem
from raynas.strategies.strategy import Strategy
from raynas.trial_result import TrialResult

CROSSOVERS = {"uniform": UniformCrossover, "single_point": SinglePointCrossover}
MATINGS = 10  # After so many rounds of breeding without a new child, a random candidate is used.


@dataclass
class NSGA2(Strategy):
    """Evolves a population towards the front.

    Each `population` results make a generation, of which `survivors` (default: as many) breed.
    `mutation` is the chance that one choice of a child changes. A worker that is free before a
    generation is complete gets another child of the last survivors.
    """

    population: int = 32
    _: KW_ONLY
    survivors: int | None = None
    tournament: int = 2
    crossover: str = "uniform"
    mutation: float = 0.1

    def __post_init__(self) -> None:
        require_number("population", self.population, 2, whole=True)
        require_number("tournament", self.tournament, 1, whole=True)
        require_number("mutation", self.mutation, 0, most=1)
        if self.survivors is not None:
            require_number("survivors", self.survivors, 2, whole=True)
        self.crossover = one_of("crossover", self.crossover, CROSSOVERS)

    def start(self) -> None:
        self._shape = pymoo_problem(self.problem)
        self._random = np.random.default_rng(self.problem.rng.getrandbits(64))
        self._parents = Population.empty()
        self._generation: list[Individual] = []
        self._told = 0
        self._children: list[np.ndarray] = []

    def ask(self) -> Candidate | None:
        if len(self._parents) == 0 or self._shape.n_var == 0:
            return self.problem.draw()
        for _ in range(MATINGS):
            self._children = self._children or self._breed()
            while self._children:
                if self.problem.admits(child := self.problem.at(self._children.pop().tolist())):
                    return child
        return self.problem.draw()

    def tell(self, candidate: Candidate, outcome: TrialResult) -> None:
        self._told += 1
        if outcome.losses is not None:
            point, losses = np.array(self.problem.point(candidate)), np.array(outcome.losses, float)
            self._generation.append(Individual(X=point, F=losses, G=np.array([outcome.violation])))
        if self._told % self.population == 0 and self._generation:
            self._parents = RankAndCrowding().do(
                self._shape,
                Population.merge(self._parents, Population.create(*self._generation)),
                n_survive=self.survivors or self.population,
                random_state=self._random,
            )
            self._generation, self._children = [], []

    def can_run_ahead(self, pending: int) -> bool:
        return self._told % self.population + pending < self.population

    def _breed(self) -> list[np.ndarray]:
        shape, random = self._shape, self._random
        selection = TournamentSelection(_winners, pressure=self.tournament)
        couples = selection.do(shape, self._parents, self.population // 2, 2, random_state=random)
        children = CROSSOVERS[self.crossover]().do(shape, couples, random_state=random)
        children = Nudge(self.problem, self.mutation).do(shape, children, random_state=random)
        return list(children.get("X"))


def _winners(parents: Population, rounds: np.ndarray, **_: Any) -> np.ndarray:
    """Tournaments by violation, then rank, then crowding. pymoo's own take two entrants only."""
    order = [(p.CV[0], p.get("rank") or 0, -(p.get("crowding") or 0)) for p in parents]
    return np.array([min(entrants, key=order.__getitem__) for entrants in rounds])
