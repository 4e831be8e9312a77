"""`OptunaSampler`: `Bayes` as the sampler of a user's own Optuna study."""

import random
import threading
from collections.abc import Sequence
from typing import Any

from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from raynas.errors import InputError
from raynas.goal import Goal
from raynas.plain import metric_value
from raynas.problem import Problem
from raynas.spaces.study_space import StudySpace, choice_of, gene_of, value_of
from raynas.strategies.bayes.strategy import Bayes
from raynas.strategies.strategy import propose
from raynas.trial_result import TrialResult


class OptunaSampler(BaseSampler):
    """`Bayes` as the `sampler` of an Optuna study, for one to three objectives.

    It learns the space and its conditions from the study's trials, those of other processes too.
    """

    def __init__(self, *, seed: int | None = None) -> None:
        self._rng = random.Random(seed)
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._bayes: Bayes | None = None
        self._made_for: object = None  # The study, space and goal of that strategy.
        self._told: set[int] = set()
        self._proposed: dict[int, dict[str, Any]] = {}  # The parameters, by running trial.

    def __getstate__(self) -> random.Random:
        return self._rng

    def __setstate__(self, rng: random.Random) -> None:
        self._rng = rng
        self._reset()

    def reseed_rng(self) -> None:
        self._rng.seed()

    def before_trial(self, study: Study, trial: FrozenTrial) -> None:
        """Propose here, as later hooks see only one bracket of a `HyperbandPruner`."""
        if len(study.directions) > 3:
            raise InputError("OptunaSampler takes up to 3 objectives. Use Optuna's NSGAIISampler")
        with self._lock:
            trials = study.get_trials(deepcopy=False)
            ended = [other for other in trials if other.state.is_finished() and other.params]
            if not ended:
                return
            space = StudySpace(ended)
            bayes = self._informed(study, space, ended)
            running = (
                self._proposed.get(other.number, {}) | other.params
                for other in trials
                if other.state == TrialState.RUNNING
            )
            bayes.expect([space.of_params(params) for params in running if params])
            if candidate := propose(bayes):
                self._proposed[trial.number] = space.params_of(candidate)

    def _informed(self, study: Study, space: StudySpace, ended: list[FrozenTrial]) -> Bayes:
        """The strategy, told all trials. It is made anew when they show more of the space."""
        goal = _goal_of(study, ended)
        if self._bayes is None or self._made_for != (study.study_name, space.form, goal):
            self._made_for, self._told = (study.study_name, space.form, goal), set()
            self._bayes = Bayes()
            self._bayes.problem = Problem(space, goal, {}, self._rng.getrandbits(64))
            self._bayes.start()
        problem = self._bayes.problem
        for trial in ended:
            if trial.number not in self._told:
                self._told.add(trial.number)
                candidate = space.of_params(trial.params)
                problem.take(candidate)
                self._bayes.tell(candidate, problem.judged(_result_of(trial, goal)))
        return self._bayes

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return {}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {}

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        """The proposed value, or a random one if the range is new or has changed."""
        choice = choice_of(param_name, param_distribution)
        proposed = self._proposed.get(trial.number, {})
        gene = choice.gene(self._rng.random())
        if param_name in proposed:
            wanted = gene_of(proposed[param_name], param_distribution)
            gene = choice.gene(choice.unit(wanted)) if 0 <= choice.unit(wanted) <= 1 else gene
        return value_of(gene, param_distribution)

    def after_trial(
        self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        self._proposed.pop(trial.number, None)


def _goal_of(study: Study, trials: Sequence[FrozenTrial]) -> Goal:
    """An objective is named by its place."""
    sides = (StudyDirection.MAXIMIZE, StudyDirection.MINIMIZE)
    maximize, minimize = (
        [str(at) for at, x in enumerate(study.directions) if x == side] for side in sides
    )
    limits = {f"constraint {name}": 0.0 for trial in trials for name in trial.constraints}
    return Goal(maximize, minimize, limits)


def _result_of(trial: FrozenTrial, goal: Goal) -> TrialResult:
    """A pruned trial comes with its curve, from which `Bayes` forecasts its value."""
    curve = [{"0": metric_value(x)} for _, x in sorted(trial.intermediate_values.items())]
    constraints = {f"constraint {name}": metric_value(x) for name, x in trial.constraints.items()}
    metrics = {**goal.at_most, **constraints}
    if trial.state == TrialState.COMPLETE:
        metrics |= {str(at): metric_value(value) for at, value in enumerate(trial.values)}
        return TrialResult(metrics, curve=[*curve[:-1], metrics] if curve else [])
    if trial.state == TrialState.PRUNED and curve:
        return TrialResult(metrics | curve[-1], pruned=True, curve=curve)
    return TrialResult({}, error="failed")
