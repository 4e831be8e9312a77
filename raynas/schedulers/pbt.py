"""Population based training (Jaderberg et al., 2017), built on Tune's synchronous PBT."""

import math
import random
from collections.abc import Sequence
from typing import Any

from ray.tune.schedulers import PopulationBasedTraining

from raynas.errors import InputError, require_number
from raynas.problem import Problem
from raynas.schedulers.ranking import ranks, standing
from raynas.spaces.candidate import Candidate
from raynas.spaces.choices import Choice, Range
from raynas.system.tune_internals import PBTHooks

TRIES = 20  # To find a mutation within the limits on known costs.
# These three are Tune's defaults.
REPLACED_FRACTION = 0.25
RESAMPLE_PROBABILITY = 0.25
FACTORS = 1.2, 0.8


class PBT(PBTHooks, PopulationBasedTraining):
    """Trains a population, whose worst quarter copies and mutates its best every few steps.

    `mutate` names the choices that change; by default, all but the architecture's.
    """

    problem: Problem
    mutated: Sequence[str]

    def __init__(
        self, population: int, steps: int, every: int = 1, mutate: str | Sequence[str] | None = None
    ) -> None:
        require_number("population", population, 2, whole=True)
        require_number("steps", steps, 1, whole=True)
        require_number("every", every, 1, most=steps, whole=True)
        names = [mutate] if isinstance(mutate, str) else mutate
        if names is not None and not (
            isinstance(names, list | tuple | set) and all(isinstance(name, str) for name in names)
        ):
            raise InputError(
                "mutate: give a list of choices' names; their ranges are the space's",
                argument="mutate",
            )
        super().__init__(
            time_attr="step",
            perturbation_interval=every,
            custom_explore_fn=dict,  # Tune insists on one, and `explore` replaces it.
            log_config=False,
            synch=True,
        )
        self.population, self.steps, self.every = int(population), int(steps), int(every)
        self.mutate = None if names is None else sorted(names)

    def __repr__(self) -> str:
        return f"PBT(population={self.population}, steps={self.steps}, every={self.every})"

    def resume(self) -> None:
        """Continue after the last barrier that the members have passed, by the journal."""
        barrier = 0
        for member in self.members:
            passed = (member.state.step - 1) // self.every * self.every
            barrier = max(barrier, passed, member.state.schedule[-1]["step"])
        self.set_barriers(barrier, barrier + self.every)

    def worst_and_best(self, results: dict[Any, Any]) -> tuple[list[Any], list[Any]]:
        """Who is replaced, and by whom: never a member of the front, and none by its equal."""
        members = [trial for trial, result in results.items() if result and not trial.is_finished()]
        standings = [standing(self.problem.goal, results[trial]) for trial in members]
        places = ranks(standings)
        order = sorted(range(len(members)), key=lambda i: (places[i], standings[i]))
        count = min(math.ceil(len(members) * REPLACED_FRACTION), len(members) // 2)
        best = order[: max(count, (places == 0).sum())]
        worst = [i for i in order[len(order) - count :] if i not in best]
        best = [i for i in best if all(places[i] < places[other] for other in worst)]
        return [members[i] for i in worst], [members[i] for i in best]

    def explore(self, trial: Any, trial_to_clone: Any) -> Any:
        """The config of `trial` from here on: a mutation of that of `trial_to_clone`."""
        parent: Candidate = trial_to_clone.candidate

        def pick(choice: Choice) -> Any:
            gene = parent.genes[choice.name]
            return self._mutation(choice, gene) if choice.key in self.mutated else gene

        children = (self.problem.space.walk(pick) for _ in range(TRIES))
        trial.successor = next((c for c in children if not self.problem.violation(c)), parent)
        return trial.successor.config

    def _mutation(self, choice: Choice, gene: Any) -> Any:
        if random.random() < RESAMPLE_PROBABILITY:
            return choice.gene(random.random())
        factor = random.choice(FACTORS)
        if isinstance(choice, Range) and (moved := choice.snap(gene * factor)) != gene:
            return moved
        if choice.ordered and choice.size:  # The next value, as 20% may not reach it.
            unit = choice.unit(gene)
            neighbours = (
                unit + math.copysign(k / choice.size / 4, factor - 1) for k in range(1, 9)
            )
            genes = (choice.gene(min(max(unit, 0), 1)) for unit in neighbours)
            return next((other for other in genes if other != gene), gene)
        return gene
