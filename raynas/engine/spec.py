"""`SearchSpec`: the arguments of a search, checked one by one. `Plan` checks them together."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from raynas import config
from raynas.errors import InputError, counted, require_number
from raynas.goal import Goal, bounds, checked_goal
from raynas.latency.cost import Latency
from raynas.schedulers.adapter import adapter_for
from raynas.spaces.candidate import Arch
from raynas.spaces.space import Space, as_space
from raynas.strategies.strategy import Strategy, checked_strategy
from raynas.system.scoped import seeded
from raynas.trainables.trial import as_trial
from raynas.trial import Trial

if TYPE_CHECKING:
    from optuna import Study
    from ray.tune import Callback
    from ray.tune.schedulers import TrialScheduler

GivenTrial = Trial | Callable[..., Any]


@dataclass(frozen=True, eq=False)
class SearchSpec:
    """What the user has asked for. `Search` adds the method `run`."""

    space: Space | Mapping[str, Any]
    trial: GivenTrial
    _: KW_ONLY
    strategy: Strategy | None = None
    scheduler: TrialScheduler | None = None
    maximize: str | Sequence[str] = ()
    minimize: str | Sequence[str] = ()
    at_most: Mapping[str, float] | None = None
    at_least: Mapping[str, float] | None = None
    costs: Mapping[str, Callable[[dict[str, Any]], float] | Latency] | None = None
    first: Sequence[Arch] = ()
    prior: Sequence[Path | str | Study] = ()
    repeats: int = 1
    best_step: bool = False
    samples: int | None = None
    seconds: float | None = None
    until: Mapping[str, float] | None = None
    require: Mapping[str, float] | None = None
    trial_seconds: float | None = None
    finish: GivenTrial | Sequence[GivenTrial] | None = None
    finalists: int | Sequence[int] = 5
    seed: int = 0
    workers: int | None = None
    cpus: float | None = None
    gpus: float | None = None
    callbacks: Sequence[Callback] | None = None
    storage: Path | str | None = None

    def __post_init__(self) -> None:
        as_space(self.space)
        as_trial(self.trial)
        for rung in ladder_of(self):
            as_trial(rung.trial, "finish")
        checked_strategy(self.strategy)
        scheduler = adapter_for(self.scheduler)
        if self.strategy is not None and scheduler.population:
            raise InputError(
                "PBT draws its own members, so leave `strategy` out; `first` can name some",
                argument="strategy",
            )
        require_number("seed", self.seed, 0, whole=True)
        require_number("repeats", self.repeats, 1, whole=True)
        if not isinstance(self.best_step, bool):
            raise InputError("best_step: give True or False", argument="best_step")
        priors_of(self)
        for name, least in _LEAST.items():
            if (value := getattr(self, name)) is not None:
                require_number(name, value, least, whole=isinstance(least, int))
        if self.gpus and self.gpus > 1 and self.gpus % 1:
            raise InputError("gpus: above 1, it must be a whole number", argument="gpus")
        if not isinstance(self.costs or {}, Mapping) or not all(
            isinstance(cost, Latency) or (callable(cost) and cost is not Latency)
            for cost in (self.costs or {}).values()
        ):
            raise InputError(
                'costs: write {metric: function of a config}, or {"latency_ms": Latency()}',
                argument="costs",
            )
        if not isinstance(self.storage, Path | str | None):
            raise InputError("storage: give a path, or a URI like s3://bucket", argument="storage")
        if self.callbacks and not (
            isinstance(self.callbacks, list | tuple)
            and (tune := sys.modules.get("ray.tune"))
            and all(isinstance(callback, tune.Callback) for callback in self.callbacks)
        ):
            raise InputError(
                "callbacks: give a list of Tune callbacks, as in [MLflowLoggerCallback()]",
                argument="callbacks",
            )
        for name in ("until", "require"):
            goal_of(self).target(bounds(name, getattr(self, name)), name)


_LEAST = {
    "samples": 1,
    "workers": 1,
    "seconds": 0.0,
    "trial_seconds": 0.001,
    "cpus": 0.001,
    "gpus": 0.0,
}


class Rung(NamedTuple):
    """One trial of a `finish`, and how many candidates it gets."""

    trial: GivenTrial
    finalists: int


def ladder_of(search: SearchSpec) -> list[Rung]:
    """The trials of the `finish`, from cheap to dear."""
    finish: Any = search.finish
    trials = [] if finish is None else finish if isinstance(finish, list | tuple) else [finish]
    if finish is not None and not trials:
        raise InputError("finish: the list is empty. Give it a trial", argument="finish")
    given: Any = search.finalists
    is_list = isinstance(given, list | tuple)
    for count in given if is_list else [given]:
        require_number("finalists", count, 1, whole=True)
    if is_list and len(given) != len(trials):
        raise InputError(
            f"finalists has {counted(len(given), 'number')} and finish has "
            f"{counted(len(trials), 'trial')}. Give one number for each trial, as in "
            "finish=[Train(data, 2), Train(data, 20)], finalists=[40, 10]",
            argument="finalists",
        )
    return list(map(Rung, trials, map(int, given if is_list else [given] * len(trials))))


def priors_of(search: SearchSpec) -> list[Any]:
    prior = () if search.prior is None else search.prior
    sources: list[Any] = list(prior) if isinstance(prior, list | tuple) else [prior]
    kinds = (str, os.PathLike, getattr(sys.modules.get("optuna"), "Study", str))
    for source in sources:
        if not isinstance(source, kinds):
            raise InputError(
                f"prior: give paths of runs or tables, or Optuna studies, not a "
                f"{type(source).__name__}",
                argument="prior",
            )
    return sources


def goal_of(search: SearchSpec) -> Goal:
    return checked_goal(search.maximize, search.minimize, search.at_most, search.at_least)


def load_search(source: config.Config) -> SearchSpec:
    """Run a config, and give the value of its variable `search`."""
    token = config.loading.set(True)
    try:
        with seeded(0):  # A random split or a fresh head must be the same at each start.
            names = source.run(config.MODULE)
    finally:
        config.loading.reset(token)
    search = names.get("search")
    if not isinstance(search, SearchSpec):
        others = [name for name, value in names.items() if isinstance(value, SearchSpec)]
        found = "has no variable `search`" if search is None else "has another kind of `search`"
        fix = f"Rename `{others[0]}`" if others else "Write search = Search(...)"
        raise InputError(f"{source.path.name} {found}. {fix} at its top level")
    return search
