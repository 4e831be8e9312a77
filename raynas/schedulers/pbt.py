"""Population based training (Jaderberg et al., 2017), on Tune's barriers and exploits."""

import math
import random
from collections.abc import Sequence
from typing import Any

from ray.tune.schedulers import PopulationBasedTraining

from raynas.errors import InputError, require_number
from raynas.problem import Problem
from raynas.schedulers.ranking import ranks, standing
from raynas.spaces.candidate import Candidate
from raynas.spaces.choices import Choice, Options, Range

TRIES = 20  # To find a mutation within the limits on known costs.


class PBT(PopulationBasedTraining):
    """Trains a population, whose worst quarter copies and mutates its best every few steps.

    `mutate` names the choices that change; by default, all but the architecture's.
    """

    problem: Problem
    mutated: Sequence[str]
    _trial_state: dict[Any, Any]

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
            custom_explore_fn=dict,  # Tune insists on one, and `_get_new_config` replaces it.
            log_config=False,
            synch=True,
        )
        self.population, self.steps, self.every = int(population), int(steps), int(every)
        self.mutate = None if names is None else sorted(names)

    def __repr__(self) -> str:
        return f"PBT(population={self.population}, steps={self.steps}, every={self.every})"

    def go_on(self) -> None:
        """Find the last barrier that the members, as a journal has them, are through."""
        trial_states = [trial.trial_state for trial in self._trial_state]
        behind = [(trial_state.step - 1) // self.every * self.every for trial_state in trial_states]
        barrier = max(
            [0, *behind, *(trial_state.schedule[-1]["step"] for trial_state in trial_states)]
        )
        self._next_perturbation_sync = barrier + self.every
        for state in self._trial_state.values():
            state.last_perturbation_time = state.last_train_time = barrier

    def _quantiles(self) -> tuple[list[Any], list[Any]]:
        """The worst and the best. No member of the front is replaced, and none by its equal."""
        members = [t for t, s in self._trial_state.items() if s.last_result and not t.is_finished()]
        standings = [standing(self.problem.goal, self._trial_state[t].last_result) for t in members]
        places = ranks(standings)
        order = sorted(range(len(members)), key=lambda i: (places[i], standings[i]))
        count = min(math.ceil(len(members) * self._quantile_fraction), len(members) // 2)
        best = order[: max(count, (places == 0).sum())]
        worst = [i for i in order[len(order) - count :] if i not in best]
        best = [i for i in best if all(places[i] < places[other] for other in worst)]
        return [members[i] for i in worst], [members[i] for i in best]

    def _get_new_config(self, trial: Any, trial_to_clone: Any) -> tuple[Any, dict[str, str]]:
        parent: Candidate = trial_to_clone.candidate

        def pick(choice: Choice) -> Any:
            gene = parent.genes[choice.name]
            return self._mutation(choice, gene) if choice.key in self.mutated else gene

        children = (self.problem.space.walk(pick) for _ in range(TRIES))
        trial.successor = next((c for c in children if not self.problem.violation(c)), parent)
        return trial.successor.config, {}

    def _mutation(self, choice: Choice, gene: Any) -> Any:
        if random.random() < self._resample_probability:
            return choice.gene(random.random())
        factor = random.choice(self._perturbation_factors)
        if isinstance(choice, Range) and (moved := choice.snap(gene * factor)) != gene:
            return moved
        if choice.ordered and choice.size:  # A neighbour, as a fifth may be less than a step.
            unit = choice.unit(gene)
            neighbours = (
                unit + math.copysign(k / choice.size / 4, factor - 1) for k in range(1, 9)
            )
            genes = (choice.gene(min(max(unit, 0), 1)) for unit in neighbours)
            return next((other for other in genes if other != gene), gene)
        return gene


def is_mutable(choice: Choice) -> bool:
    """Another branch would have other choices, and a computed value has no range."""
    return isinstance(choice, Range) or type(choice) is Options
