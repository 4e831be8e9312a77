"""Any pymoo algorithm, through its own ask and tell."""

import copy
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
from pymoo.algorithms.base.genetic import GeneticAlgorithm
from pymoo.algorithms.moo.sms import SMSEMOA
from pymoo.core.algorithm import Algorithm
from pymoo.core.individual import Individual
from pymoo.core.population import Population
from pymoo.core.termination import NoTermination
from pymoo.operators.crossover.sbx import SBX
from pymoo.operators.crossover.ux import UniformCrossover
from pymoo.operators.mutation.pm import PM

from raynas import pareto
from raynas.errors import InputError
from raynas.plain import plain
from raynas.spaces.candidate import Candidate
from raynas.strategies.genetic import Nudge, pymoo_problem
from raynas.strategies.strategy import Strategy, require_objectives
from raynas.trial_result import TrialResult

MOST_REPEATS = 200  # After so many in a row, a neighbour of a good result is proposed.
FAILED = 1e9  # The violation of a failed trial.


@dataclass
class Pymoo(Strategy):
    """Any pymoo algorithm, such as NSGA-III, SMS-EMOA or GA. The search's seed is used.

    Where the space has unordered choices, operators for them replace SBX and polynomial mutation.
    """

    algorithm: Algorithm

    def __post_init__(self) -> None:
        if not isinstance(self.algorithm, Algorithm):
            raise InputError(
                f"{plain(self.algorithm)} is not an algorithm; make one, as in "
                "Pymoo(GA(pop_size=20))"
            )

    def start(self) -> None:
        problem = self.problem
        algorithm: Any = self.algorithm
        name, choices = type(algorithm).__name__, problem.space.choices
        if ".soo." in type(algorithm).__module__:
            require_objectives(name, problem, 1)
        self._shape = pymoo_problem(problem, constrained=bool(problem.goal.limited))
        seed = problem.rng.getrandbits(31)
        try:
            _dry_run(copy.deepcopy(self.algorithm), self._shape)
        except Exception as error:  # pymoo raises plain exceptions and assertions.
            raise InputError(
                f"{name} cannot run this search: {error}. NSGA2() can", argument="strategy"
            ) from None
        if hasattr(algorithm, "mating") and not all(choice.ordered for choice in choices):
            if isinstance(getattr(algorithm.mating, "crossover", None), SBX):
                algorithm.mating.crossover = UniformCrossover()
            if isinstance(getattr(algorithm.mating, "mutation", None), PM):
                algorithm.mating.mutation = Nudge(problem, min(0.5, 1 / len(choices)))
        algorithm.setup(self._shape, termination=NoTermination(), seed=seed)
        self._results: dict[str, TrialResult] = {}
        self._asked: Any = None
        self._members: list[tuple[Individual, Candidate]] = []  # Of the generation under way.
        self._unsent: deque[Candidate] = deque()
        self._awaited: set[str] = set()
        self._unasked: list[tuple[Candidate, TrialResult]] = []  # As from the journal.

    def tell(self, candidate: Candidate, outcome: TrialResult) -> None:
        self._results[candidate.key] = outcome
        if candidate.key in self._awaited:
            self._awaited.remove(candidate.key)
        elif outcome.losses is not None:
            self._unasked.append((candidate, outcome))

    def can_run_ahead(self, pending: int) -> bool:
        return any(map(self.problem.admits, self._unsent))

    def ask(self) -> Candidate | None:
        if self._shape.n_var == 0:
            return self.problem.draw()
        for _ in range(MOST_REPEATS):
            if self._unsent:
                candidate = self._unsent.popleft()
                if self.problem.admits(candidate):
                    self._awaited.add(candidate.key)
                    return candidate
                if candidate.key not in self._results and not self.problem.violation(candidate):
                    self._awaited.add(candidate.key)  # It is being evaluated already.
            elif self._awaited or not self._next_generation():
                break
        # No worker waits for a generation's last result.
        if not self.algorithm.is_initialized:
            return self.problem.draw()
        parent = self.problem.rng.choice(list(self.algorithm.opt))
        return self.problem.near(self.problem.at(parent.X.tolist()))

    def _next_generation(self) -> bool:
        algorithm: Any = self.algorithm
        if self._members:
            self._close_generation()
        elif self._unasked and hasattr(algorithm, "initialization"):
            self._warm_start()
        self._asked = algorithm.ask() if algorithm.has_next() else None
        asked = [self._asked] if isinstance(self._asked, Individual) else self._asked
        if asked is not None:
            self._members = [(member, self.problem.at(member.X.tolist())) for member in asked]
            self._unsent.extend(candidate for _, candidate in self._members)
        return bool(self._members)

    def _close_generation(self) -> None:
        told = self._asked
        # Only algorithms that pool parents and children can take children they did not breed.
        pools = type(self.algorithm)._advance in (GeneticAlgorithm._advance, SMSEMOA._advance)
        if pools and self._unasked and self.algorithm.is_initialized:
            extra = [(Individual(X=self._filled(c)), c) for c, _ in self._unasked]
            self._members += extra
            told = Population.merge(told, Population.create(*(member for member, _ in extra)))
        outcomes = [self._results.get(candidate.key) for _, candidate in self._members]
        losses = [outcome.losses for outcome in outcomes if outcome and outcome.losses]
        worst = np.max(losses, axis=0) if losses else np.zeros(self._shape.n_obj)
        for (member, candidate), outcome in zip(self._members, outcomes, strict=True):
            if outcome and outcome.losses:
                _score(member, outcome.losses, outcome.violation, self._shape)
            else:
                violation = self.problem.violation(candidate) or FAILED
                _score(member, worst + abs(worst) + 1, violation, self._shape)
        self.algorithm.evaluator.n_eval += len(self._members)
        self.algorithm.tell(infills=told)
        self._members, self._unasked = [], []

    def _warm_start(self) -> None:
        """Put the best results of the journal and of `first` into the first generation."""
        algorithm: Any = self.algorithm
        losses = np.array([outcome.losses for _, outcome in self._unasked], float)
        ranks = pareto.ranks(losses, np.zeros(len(losses)))  # Also of those outside the limits.
        violations = np.array([outcome.violation for _, outcome in self._unasked])
        order = np.lexsort((ranks, violations))
        size = getattr(algorithm, "pop_size", 1)
        points = algorithm.random_state.random((size, self._shape.n_var))
        for row, place in enumerate(order[:size]):
            points[row] = self._filled(self._unasked[place][0])
        algorithm.initialization.sampling, self._unasked = points, []

    def _filled(self, candidate: Candidate) -> np.ndarray:
        return np.nan_to_num(self.problem.point(candidate), nan=0.5)


def _dry_run(algorithm: Any, shape: Any) -> None:
    """A few generations on made-up scores show whether it can take this shape of problem."""
    algorithm.setup(shape, termination=NoTermination(), seed=0)
    if shape.n_var == 0:
        return
    for _ in range(3):
        asked = algorithm.ask()
        for member in [asked] if isinstance(asked, Individual) else asked:
            _score(member, algorithm.random_state.integers(3, size=shape.n_obj), 0, shape)
        algorithm.tell(infills=asked)


def _score(member: Individual, losses: Any, violation: float, shape: Any) -> None:
    member.F, member.G = np.array(losses, float), np.full(shape.n_ieq_constr, violation, float)
    member.evaluated.update(("F", "G", "H"))
