"""An adapter for each kind of scheduler. Tune is imported only if the search has a scheduler."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from raynas.errors import InputError, listing
from raynas.plain import flatten, is_number, plain
from raynas.spaces.choices import Choice, Options, Range, unknown_choice
from raynas.spaces.tune_dict import within
from raynas.system import tune_internals
from raynas.system.imports import is_instance

if TYPE_CHECKING:
    from raynas.problem import Problem
    from raynas.spaces.candidate import Candidate
    from raynas.spaces.space import Space
    from raynas.trial import Trial


_TUNE = "ray.tune.schedulers"


class Adapter:
    """What raynas must know about a scheduler beyond the methods of Tune's `TrialScheduler`.

    This class fits any scheduler. Each subclass is for one kind, and `adapter_for` chooses.
    """

    is_idle = False  # It never stops or changes a trial.
    only_stops = False  # No trial waits for another, so it can be told a whole journal again.
    is_resumable = False  # After a restart, it can judge each running trial's last step.
    is_seeded = False  # Its use of `random` is seeded for each step.
    has_barriers = False  # Paused trials may go on only when a result is reported.
    steps: int | None = None  # The step at which raynas ends every trial.
    population: int | None = None  # The number of trials, if the scheduler fixes that.

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler

    def mutated(self, space: Space, trial: Trial) -> list[str]:
        """The keys of the choices that the scheduler may change in a running trial."""
        return []

    def start(self, problem: Problem, mutated: Sequence[str]) -> None:
        """Switch to a copy of the scheduler. Its metric defaults to the first objective."""
        self.scheduler = scheduler = copy.deepcopy(self.scheduler)
        metric = scheduler.metric or problem.goal.objectives[0]
        if not tune_internals.mode(scheduler):
            mode = "max" if problem.goal.target({metric: 0}, "scheduler").at_least else "min"
            scheduler.set_search_properties(None if scheduler.metric else metric, mode)
        elif not scheduler.metric:
            scheduler.set_search_properties(metric, None)

    def resume(self) -> None:
        """Called once the journal's unfinished trials have been added."""

    def metrics_read(self) -> set[str]:
        metric = getattr(self.scheduler, "metric", None)
        return {metric or "step", tune_internals.time_metric(self.scheduler) or "step"}

    def has_finished(self, trial: Any) -> bool:
        """Tune returns STOP both for a finished trial and for a pruned one. This tells which."""
        return False

    def checkpoints(self, trials: Iterable[Any]) -> list[str | None]:
        """The checkpoints that the scheduler may still give to other trials."""
        return []


class _StopsOnly(Adapter):
    only_stops = is_resumable = True


class _NoScheduler(_StopsOnly):
    is_idle = True

    def start(self, problem: Problem, mutated: Sequence[str]) -> None:
        self.scheduler = None


class _EndsAtSteps(_StopsOnly):
    def __init__(self, scheduler: Any) -> None:
        self.scheduler, self.steps = scheduler, scheduler.steps

    def start(self, problem: Problem, mutated: Sequence[str]) -> None:
        super().start(problem, mutated)
        self.scheduler.start(problem)


class _TuneASHA(_StopsOnly):
    def has_finished(self, trial: Any) -> bool:
        return tune_internals.has_reached_max_t(self.scheduler, trial)


class _HyperBand(Adapter):
    def has_finished(self, trial: Any) -> bool:
        return tune_internals.has_finished_bracket(self.scheduler, trial)


class _TunePBT(Adapter):
    has_barriers = True

    def _named_choices(self) -> list[str] | None:
        """The choices that the user has asked it to mutate. None means all that can be."""
        return list(flatten(tune_internals.mutations(self.scheduler))) or None

    def mutated(self, space: Space, trial: Trial) -> list[str]:
        if not trial.state_suffix:
            raise InputError(
                "PBT copies one trial's state to another, and this trial has none. Write it as a "
                "class with step(), state_dict() and load_state_dict(state)",
                argument="trial",
            )
        fixed, names = trial.fixed_choices(space), self._named_choices()
        mutable = dict.fromkeys(choice.key for choice in space.choices if _is_mutable(choice))
        able = [key for key in mutable if key not in fixed]
        for name in names or ():
            if not any(within(choice.key, name) for choice in space.choices):
                problem = unknown_choice(name, [choice.key for choice in space.choices])
                raise InputError(
                    f"PBT keeps to the space's ranges, and {problem}", argument="scheduler"
                )
            if not any(within(key, name) for key in able):
                others = listing(able) or "others"
                raise InputError(
                    f"PBT cannot change {name} in a running trial, only {others}",
                    argument="scheduler",
                )
        keys = [key for key in able if names is None or any(within(key, name) for name in names)]
        if not keys:
            raise InputError(
                "PBT has nothing to mutate. Add hyper-parameters: "
                'space | {"lr": tune.loguniform(...)}',
                argument="scheduler",
            )
        return keys

    def start(self, problem: Problem, mutated: Sequence[str]) -> None:
        super().start(problem, mutated)
        tune_internals.disable_config_log(self.scheduler)  # The journal has each schedule.

    def checkpoints(self, trials: Iterable[Any]) -> list[str | None]:
        states = tune_internals.saved_for_later(self.scheduler, trials)
        return [state.checkpoint for state in states]


class _PBT(_TunePBT):
    """It decides at barriers, so with a seed for each step it decides alike on any workers."""

    is_resumable = is_seeded = True

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self.steps, self.population = scheduler.steps, scheduler.population

    def _named_choices(self) -> list[str] | None:
        return self.scheduler.mutate

    def start(self, problem: Problem, mutated: Sequence[str]) -> None:
        super().start(problem, mutated)
        self.scheduler.problem, self.scheduler.mutated = problem, mutated

    def resume(self) -> None:
        self.scheduler.resume()


_KINDS = [  # The first that fits is taken.
    ("raynas.schedulers.asha", "ASHA", _EndsAtSteps),
    ("raynas.schedulers.forecast", "Forecast", _EndsAtSteps),
    ("raynas.schedulers.pbt", "PBT", _PBT),
    (_TUNE, "PopulationBasedTraining", _TunePBT),
    (_TUNE, "AsyncHyperBandScheduler", _TuneASHA),
    (_TUNE, "HyperBandScheduler", _HyperBand),
    (_TUNE, "MedianStoppingRule", _StopsOnly),
    (_TUNE, "TrialScheduler", Adapter),
]


def adapter_for(scheduler: Any) -> Adapter:
    """The adapter for a search's `scheduler`, or an `InputError` if that cannot be used."""
    if scheduler is None or type(scheduler).__name__ == "FIFOScheduler":
        return _NoScheduler(scheduler)
    if is_instance(scheduler, _TUNE, "ResourceChangingScheduler"):
        raise InputError(
            "scheduler: all workers are alike, so resources cannot change. Pass its base_scheduler",
            argument="scheduler",
        )
    for module, name, adapter in _KINDS:
        if is_instance(scheduler, module, name):
            return adapter(scheduler)
    raise InputError(
        f"scheduler: {plain(scheduler)} is not a scheduler; make one, as in ASHA(steps=27)",
        argument="scheduler",
    )


def _is_mutable(choice: Choice) -> bool:
    """Not a branch, whose options have different choices, nor a computed value."""
    return isinstance(choice, Range) or type(choice) is Options


def clipped(space: Space, config: Mapping[str, Any]) -> Candidate:
    """The candidate nearest to a config that Tune's PBT has made, which may be out of range."""
    values = {**flatten(config), **flatten(config, lists=True)}

    def pick(choice: Choice) -> Any:
        value = values.get(choice.key)
        if isinstance(choice, Range):
            return choice.snap(float(values[choice.key]))
        if type(choice) is Options and choice.ordered and is_number(value):
            options = choice.options
            return min(range(choice.size), key=lambda gene: abs(options[gene] - value))
        return choice.match(values)

    return space.walk(pick)
