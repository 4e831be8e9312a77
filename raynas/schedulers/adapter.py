"""What raynas must know of each kind of scheduler. Tune is imported only if one is given."""

from __future__ import annotations

import copy
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from raynas.errors import InputError, listing
from raynas.plain import flatten, is_number, plain
from raynas.spaces.choices import Choice, Options, Range, unknown_choice
from raynas.spaces.tune_dict import within

if TYPE_CHECKING:
    from raynas.problem import Problem
    from raynas.spaces.candidate import Candidate
    from raynas.spaces.space import Space
    from raynas.trial import Trial


def _is(scheduler: Any, *names: str) -> bool:
    tunes = sys.modules.get("ray.tune.schedulers")
    return tunes is not None and isinstance(scheduler, tuple(getattr(tunes, n) for n in names))


def is_ours(scheduler: Any, name: str) -> bool:
    module = sys.modules.get(f"raynas.schedulers.{name.lower()}")
    return module is not None and isinstance(scheduler, getattr(module, name))


def is_pbt(scheduler: Any) -> bool:
    return _is(scheduler, "PopulationBasedTraining")


def only_stops(scheduler: Any) -> bool:
    """Whether it holds no trial back for another, so that it can be told a journal again."""
    stops = _is(scheduler, "AsyncHyperBandScheduler", "MedianStoppingRule")
    return stops or is_ours(scheduler, "ASHA") or is_idle(scheduler)


def is_idle(scheduler: Any) -> bool:
    return scheduler is None or type(scheduler).__name__ == "FIFOScheduler"


def is_through(scheduler: Any, trial: Any) -> bool:
    """Whether a trial that it stops has had all its steps. Tune has one word for both."""
    if _is(scheduler, "AsyncHyperBandScheduler"):
        return bool(trial.last_result[scheduler._time_attr] >= scheduler._max_t)
    return _is(scheduler, "HyperBandScheduler") and scheduler._trial_info[trial][0].finished()


def metrics_read(scheduler: Any) -> set[str]:
    return {getattr(scheduler, name, None) or "step" for name in ("metric", "_time_attr")}


def check(scheduler: Any) -> None:
    if scheduler is not None and not _is(scheduler, "TrialScheduler"):
        raise InputError(
            f"scheduler: {plain(scheduler)} is not a scheduler; make one, as in ASHA(steps=27)",
            argument="scheduler",
        )
    if _is(scheduler, "ResourceChangingScheduler"):
        raise InputError(
            "scheduler: all workers are alike, so resources cannot change. Pass its base_scheduler",
            argument="scheduler",
        )


def mutated(scheduler: Any, space: Space, trial: Trial) -> list[str]:
    """The keys of the choices that the scheduler may change in a running trial."""
    if not is_pbt(scheduler):
        return []
    from raynas.schedulers.pbt import is_mutable

    if not trial.state_suffix:
        raise InputError(
            "PBT copies one trial's state to another, and this trial has none. Write it as a class "
            "with step(), state_dict() and load_state_dict(state)",
            argument="trial",
        )
    fixed = trial.fixed_choices(space)
    able = list({c.key: None for c in space.choices if is_mutable(c) and c.key not in fixed})
    tunes = scheduler._hyperparam_mutations or getattr(scheduler, "_hyperparam_bounds", {})
    names = scheduler.mutate if is_ours(scheduler, "PBT") else list(flatten(tunes)) or None
    for name in names or ():
        if not any(within(choice.key, name) for choice in space.choices):
            problem = unknown_choice(name, [choice.key for choice in space.choices])
            raise InputError(
                f"PBT keeps to the space's ranges, and {problem}", argument="scheduler"
            )
        if not any(within(key, name) for key in able):
            raise InputError(
                f"PBT cannot change {name} in a running trial, only {listing(able) or 'others'}",
                argument="scheduler",
            )
    keys = [key for key in able if names is None or any(within(key, name) for name in names)]
    if not keys:
        raise InputError(
            'PBT has nothing to mutate. Add hyper-parameters: space | {"lr": tune.loguniform(...)}',
            argument="scheduler",
        )
    return keys


def started(given: Any, problem: Problem, mutated: Sequence[str]) -> Any:
    """A copy of the search's scheduler. Its metric defaults to the first objective."""
    if is_idle(given):
        return None
    scheduler: Any = copy.deepcopy(given)
    goal = problem.goal
    if is_ours(scheduler, "ASHA") or is_ours(scheduler, "PBT"):
        scheduler.problem, scheduler.mutated = problem, mutated
    metric, mode = scheduler.metric or goal.objectives[0], getattr(scheduler, "_mode", None)
    if not mode:
        mode = "max" if goal.target({metric: 0}, "scheduler").at_least else "min"
        scheduler.set_search_properties(None if scheduler.metric else metric, mode)
    elif not scheduler.metric:
        scheduler.set_search_properties(metric, None)
    if is_pbt(scheduler):
        scheduler._log_config = False  # The journal has each schedule.
    return scheduler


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
