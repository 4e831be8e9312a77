"""`Search`: everything that a user says about a search."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raynas import config
from raynas.errors import InputError, require_number
from raynas.goal import RESERVED, Goal
from raynas.latency.cost import Latency
from raynas.plain import plain
from raynas.schedulers import adapter
from raynas.spaces.candidate import Arch
from raynas.spaces.choices import is_number
from raynas.spaces.space import Space, as_space
from raynas.strategies.strategy import Strategy, checked_strategy
from raynas.trainables.trial import as_trial
from raynas.trial import Trial

if TYPE_CHECKING:
    from ray.tune import Callback
    from ray.tune.schedulers import TrialScheduler

    from raynas.results import Results


@dataclass(frozen=True, eq=False)
class Search:
    """A space, a trial that scores its candidates, and what to look for.

    The arguments are described in docs/search.md.
    """

    space: Space | Mapping[str, Any]
    trial: Trial | Callable[..., Any]
    _: KW_ONLY
    strategy: Strategy | None = None
    scheduler: TrialScheduler | None = None
    maximize: str | Sequence[str] = ()
    minimize: str | Sequence[str] = ()
    at_most: Mapping[str, float] | None = None
    at_least: Mapping[str, float] | None = None
    costs: Mapping[str, Callable[[dict[str, Any]], float] | Latency] | None = None
    first: Sequence[Arch] = ()
    samples: int | None = None
    seconds: float | None = None
    until: Mapping[str, float] | None = None
    require: Mapping[str, float] | None = None
    trial_seconds: float | None = None
    finish: Trial | Callable[..., Any] | None = None
    finalists: int = 5
    seed: int = 0
    workers: int | None = None
    cpus: float | None = None
    gpus: float | None = None
    callbacks: Sequence[Callback] | None = None
    storage: Path | str | None = None

    def __post_init__(self) -> None:
        as_space(self.space)
        as_trial(self.trial)
        if self.finish is not None:
            as_trial(self.finish, "finish")
        checked_strategy(self.strategy)
        adapter.check(self.scheduler)
        if self.strategy is not None and adapter.is_ours(self.scheduler, "PBT"):
            raise InputError(
                "PBT draws its own members, so leave `strategy` out; `first` can name some",
                argument="strategy",
            )
        require_number("seed", self.seed, 0, whole=True)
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

    def run(
        self,
        out: Path | str | None = None,
        address: str | None = None,
        inline: bool = False,
        *,
        changed: str | None = None,
        retry_failed: bool = False,
    ) -> Results:
        """Run the search, or go on with the one in `out` (default: `runs/<script name>`).

        It uses the Ray that the program has started, or joins `address` or the cluster that runs
        on this machine, and else starts its own.
        `inline` runs trials in this process, without Ray.

        After an edit that may alter scores, `changed` says how to go on: "keep" if it alters
        none, or "rescore". With `retry_failed`, failed candidates are tried again.
        """
        from raynas.runner import run

        if config.loading.get():
            raise InputError(
                "raynas runs a config's search itself. Remove search.run(), or put it under "
                '`if __name__ == "__main__":`'
            )
        script = getattr(sys.modules["__main__"], "__file__", "search")
        out = out or Path("runs", Path(script).stem)
        return run(self, out, address, inline, changed=changed, retry_failed=retry_failed)


_LEAST = {
    "samples": 1,
    "finalists": 1,
    "workers": 1,
    "seconds": 0.0,
    "trial_seconds": 0.001,
    "cpus": 0.001,
    "gpus": 0.0,
}


def goal_of(search: Search) -> Goal:
    return checked_goal(search.maximize, search.minimize, search.at_most, search.at_least)


def checked_goal(maximize: Any, minimize: Any, at_most: Any, at_least: Any) -> Goal:
    goal = Goal(
        _names("maximize", maximize),
        _names("minimize", minimize),
        bounds("at_most", at_most),
        bounds("at_least", at_least),
    )
    if not goal.objectives:
        raise InputError('name a metric to maximize or minimize, as in maximize="accuracy"')
    for name in goal.metrics:
        argument = argument_naming(goal, name)
        if goal.objectives.count(name) > 1:
            raise InputError(f"{name} is an objective twice", argument=argument)
        if name in RESERVED:
            raise InputError(
                f"{name!r} is a key that every row may have; call the metric something else",
                argument=argument,
            )
        if goal.at_least.get(name, -math.inf) > goal.at_most.get(name, math.inf):
            raise InputError(f"{name}: at_least is above at_most", argument="at_least")
    return goal


def argument_naming(goal: Goal, metric: str) -> str | None:
    return next((name for name, metrics in asdict(goal).items() if metric in metrics), None)


def _names(argument: str, value: Any) -> list[str]:
    names = [value] if isinstance(value, str) else value or []
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise InputError(
            f"{argument}: {value!r} is neither a metric's name nor a list of names",
            argument=argument,
        )
    return list(names)


def bounds(argument: str, value: Any) -> dict[str, float]:
    given = plain(value or {})
    if not isinstance(given, dict) or not all(map(is_number, given.values())):
        raise InputError(
            f'{argument}: {value!r} is not a dict of finite numbers, like {{"params": 150_000}}',
            argument=argument,
        )
    return given
