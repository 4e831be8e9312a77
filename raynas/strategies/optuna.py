"""Any Optuna sampler, through a study's own ask and tell."""

import contextlib
import copy
import logging
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import optuna
from optuna import distributions
from optuna.trial import TrialState

from raynas.errors import InputError
from raynas.plain import plain, to_text
from raynas.spaces.candidate import Candidate
from raynas.spaces.choices import Choice, Options, Range
from raynas.strategies.strategy import Strategy, require_objectives
from raynas.system.scoped import log_level
from raynas.trial_result import TrialResult

ATTEMPTS = 10
_LOCK = type(threading.Lock())


@dataclass
class Optuna(Strategy):
    """Any Optuna sampler. The default is TPE; one that you pass keeps its own seed."""

    sampler: optuna.samplers.BaseSampler | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.sampler, optuna.samplers.BaseSampler | None):
            raise InputError(
                f"{plain(self.sampler)} is not a sampler; make one, as in "
                "Optuna(optuna.samplers.TPESampler(seed=0))"
            )

    def __getstate__(self) -> dict[str, Any]:
        """Some samplers hold a lock, which can be neither copied nor saved."""
        sampler = copy.copy(self.sampler)
        attributes = getattr(sampler, "__dict__", {})
        locks = [name for name, item in attributes.items() if type(item) is _LOCK]
        for name in locks:
            delattr(sampler, name)
        return {"sampler": sampler, "locks": locks}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.sampler = state["sampler"]
        for name in state["locks"]:
            setattr(self.sampler, name, threading.Lock())

    def start(self) -> None:
        problem = self.problem
        choices = [choice for choice in problem.space.choices if choice.size != 1]
        if isinstance(self.sampler, optuna.samplers.CmaEsSampler):
            require_objectives("CMA-ES", problem, 1)
            if choices and not any(choice.ordered for choice in choices):
                raise InputError(
                    "CMA-ES searches numbers, and no choice of this space is one. Use Bayes()",
                    argument="strategy",
                )
        self._distributions = {choice.name: _distribution(choice) for choice in choices}
        self._trials: dict[str, optuna.Trial] = {}
        self._outcomes: dict[str, TrialResult] = {}
        self._worst = [0.0] * len(problem.goal.objectives)
        sampler = self.sampler or optuna.samplers.TPESampler(seed=problem.rng.getrandbits(32))
        directions = [optuna.study.StudyDirection.MINIMIZE] * len(problem.goal.objectives)
        spare = copy.deepcopy(self).sampler  # For a dry run, which must not use up random numbers.
        with _quietly():
            self._study = optuna.create_study(sampler=sampler, directions=directions)
            try:
                self._suggest(optuna.create_study(sampler=spare, directions=directions))
            except (ValueError, ImportError) as error:
                raise InputError(
                    f"{type(sampler).__name__} cannot run this search: {error} Use Bayes()",
                    argument="strategy",
                ) from None

    def _suggest(self, study: optuna.Study) -> tuple[optuna.Trial, Candidate]:
        trial = study.ask()

        def pick(choice: Choice) -> Any:
            if choice.name not in self._distributions:
                return choice.gene(self.problem.rng.random())
            kind = self._distributions[choice.name]
            if isinstance(kind, distributions.CategoricalDistribution):
                return kind.choices.index(trial.suggest_categorical(choice.name, kind.choices))
            if isinstance(kind, distributions.IntDistribution):
                rank = trial.suggest_int(choice.name, kind.low, kind.high)
                return choice.gene((rank + 0.5) / (kind.high + 1))
            value = trial.suggest_float(choice.name, kind.low, kind.high, log=kind.log)
            return value if _is_plain_range(choice) else choice.gene(value)

        return trial, self.problem.walk(pick)

    def ask(self) -> Candidate | None:
        problem = self.problem
        with _quietly():
            for _ in range(ATTEMPTS):
                trial, candidate = self._suggest(self._study)
                if problem.admits(candidate):
                    self._trials[candidate.key] = trial
                    return candidate
                # Optuna is told a repeat's earlier result, or that a known cost breaks a limit.
                outcome = self._outcomes.get(candidate.key)
                if outcome is None and (violation := problem.violation(candidate)):
                    outcome = TrialResult({}, losses=tuple(self._worst), violation=violation)
                self._finish(trial, outcome)
        return problem.near(candidate)

    def tell(self, candidate: Candidate, outcome: TrialResult) -> None:
        if outcome.losses is not None:
            earlier = self._worst if self._outcomes else outcome.losses
            self._worst = list(map(max, earlier, outcome.losses))
            self._outcomes[candidate.key] = outcome
        with _quietly():
            if trial := self._trials.pop(candidate.key, None):
                self._finish(trial, outcome)
            elif outcome.losses is not None:
                self._study.add_trial(self._as_trial(candidate, outcome))

    def _finish(self, trial: optuna.Trial, outcome: TrialResult | None) -> None:
        try:
            if outcome is None or outcome.losses is None:
                self._study.tell(trial, state=TrialState.FAIL)
                return
            if self.problem.goal.limited:
                trial.set_constraint("limits", outcome.violation)
            self._study.tell(trial, outcome.losses)
        except RuntimeError as error:
            # Samplers that have visited everything call it, which only `optimize` allows.
            if "Study.stop" not in str(error):
                raise

    def _as_trial(self, candidate: Candidate, outcome: TrialResult) -> optuna.trial.FrozenTrial:
        params = {}
        for choice in self.problem.space.choices:
            kind, gene = self._distributions.get(choice.name), candidate.genes.get(choice.name)
            if kind is None or gene is None:
                continue
            if isinstance(kind, distributions.CategoricalDistribution):
                params[choice.name] = kind.choices[gene]
            elif isinstance(kind, distributions.IntDistribution):
                params[choice.name] = int(choice.unit(gene) * (kind.high + 1))
            else:
                params[choice.name] = gene if _is_plain_range(choice) else choice.unit(gene)
        return optuna.trial.create_trial(
            params=params,
            distributions={name: self._distributions[name] for name in params},
            values=outcome.losses,
            constraints={"limits": outcome.violation} if self.problem.goal.limited else None,
        )


def _is_plain_range(choice: Choice) -> bool:
    return isinstance(choice, Range) and choice.size is None and not choice.normal


def _distribution(choice: Choice) -> Any:
    """Optuna has no ordered list, so it sees a rank. For other ranges that it lacks, a unit."""
    if isinstance(choice, Options) and not choice.ordered:
        names = list(map(to_text, choice.labels))
        distinct = len(set(names)) == len(names)
        return distributions.CategoricalDistribution(names if distinct else range(choice.size))
    if isinstance(choice, Range) and _is_plain_range(choice):
        return distributions.FloatDistribution(choice.low, choice.high, log=choice.log)
    if choice.size and not (isinstance(choice, Range) and choice.log):
        return distributions.IntDistribution(0, choice.size - 1)
    return distributions.FloatDistribution(0, 1)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    with log_level(logging.ERROR, "optuna"), warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        yield
