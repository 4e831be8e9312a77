"""Objectives and limits: what makes one result better than another."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from raynas import pareto
from raynas.errors import InputError, figure, listing, suggestion
from raynas.plain import is_finite, is_number, plain

Row = dict[str, Any]

RESERVED = ("arch", "status", "step", "error")
_HIGHER_IS_BETTER = ("accuracy", "top5")
_LOWER_IS_BETTER = ("loss", "macs", "params", "latency_ms", "seconds")


def measured(metric: str) -> str:
    """The name for the real value of a predicted metric. An `at_most` holds for both."""
    return f"measured_{metric}"


@dataclass(frozen=True)
class Goal:
    """The objectives and limits of a search, by metric. Its fields are stored in the journal."""

    maximize: Sequence[str] = ()
    minimize: Sequence[str] = ()
    at_most: Mapping[str, float] = field(default_factory=dict)
    at_least: Mapping[str, float] = field(default_factory=dict)

    @property
    def objectives(self) -> list[str]:
        return [*self.maximize, *self.minimize]

    @property
    def aims(self) -> str:
        """As in "maximize accuracy and minimize macs"."""
        sides = ("maximize", self.maximize), ("minimize", self.minimize)
        return " and ".join(f"{side} {listing(names)}" for side, names in sides if names)

    @property
    def limited(self) -> list[str]:
        return list({**self.at_most, **self.at_least})

    @cached_property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(self.objectives + self.limited))

    def sign(self, metric: str) -> int:
        """-1 where higher is better, else 1. An objective's direction comes before a limit's."""
        is_floored = metric in self.at_least and metric not in self.minimize
        return -1 if metric in self.maximize or is_floored else 1

    def losses(self, metrics: Mapping[str, Any]) -> tuple[float, ...]:
        """The objectives, signed so that lower is better."""
        return (*(-metrics[k] for k in self.maximize), *(metrics[k] for k in self.minimize))

    def _misses(self, metrics: Mapping[str, Any]) -> Iterator[tuple[str, str, float]]:
        for name, bound in self.at_most.items():
            if isinstance(real := metrics.get(measured(name)), int | float) and real > bound:
                yield measured(name), "at most", bound
            elif metrics.get(name, bound) > bound:
                yield name, "at most", bound
        for name, bound in self.at_least.items():
            if metrics.get(name, bound) < bound:
                yield name, "at least", bound

    def violation(self, metrics: Mapping[str, Any]) -> float:
        """How far outside the limits, relative to each. Absent metrics break none."""
        misses = self._misses(metrics)
        return sum(abs(metrics[name] - bound) / (abs(bound) or 1) for name, _, bound in misses)

    def broken(self, metrics: Mapping[str, Any]) -> str:
        predicted = {
            measured(name): f" (predicted: {figure(metrics[name])})"
            for name in self.at_most
            if name in metrics and measured(name) in metrics
        }
        return " and ".join(
            f"{name} {figure(metrics[name])}{predicted.get(name, '')} "
            f"where {side} {figure(bound)} is asked"
            for name, side, bound in self._misses(metrics)
        )

    def invalid_reason(self, metrics: Mapping[str, Any]) -> str | None:
        """Why these metrics cannot be judged, if they cannot."""
        for name in self.metrics:
            if name not in metrics:
                hint = suggestion(name, metrics)
                return f"the trial gave no {name!r}, only {listing(metrics)}.{hint}"
            if metrics[name] is None:
                return f"{name} is NaN, infinite or None"
            if not isinstance(metrics[name], int | float):
                return f"{name} is {metrics[name]!r}, which is not a number"
            if not is_finite(metrics[name]):
                return f"{name} is as good as infinite"
        return None

    def status(self, metrics: Mapping[str, Any], error: str | None = None) -> str:
        if error or self.invalid_reason(metrics):
            return "failed"
        return "infeasible" if self.violation(metrics) else "ok"

    def target(self, values: Mapping[str, float], argument: str) -> "Goal":
        """The limits that hold once each metric has reached its value."""
        higher: dict[str, float] = {}
        lower: dict[str, float] = {}
        clues = [
            (self.maximize, self.minimize),
            (self.at_least, self.at_most),
            (_HIGHER_IS_BETTER, _LOWER_IS_BETTER),
        ]
        for name, value in values.items():
            names = name, name.removeprefix("test_")
            rising = next(
                (n in up for n in names for up, down in clues if (n in up) != (n in down)), None
            )
            if rising is None:
                raise InputError(
                    f"{argument}: cannot tell whether more or less {name!r} is better. Name it as "
                    f"an objective or a limit too.{suggestion(name, self.metrics)}",
                    argument=argument,
                )
            (higher if rising else lower)[name] = value
        return Goal(at_most=lower, at_least=higher)

    def met_by(self, metrics: Mapping[str, Any]) -> bool:
        return self.status(metrics) == "ok"

    def worth_keeping(self, rows: Sequence[Row]) -> list[Row]:
        """Of scored rows, those that are on the front now or would be under other bounds."""
        free = [name for name in self.limited if name not in self.objectives]
        unlimited = Goal(
            [*self.maximize, *(name for name in free if name in self.at_least)],
            [*self.minimize, *(name for name in free if name in self.at_most)],
        )
        kept = self.front([row for row in rows if row["status"] == "ok"])
        if self.limited:
            # Timing may put a member over a latency limit, so those behind it are kept too.
            untimed = [row for row in rows if not any(measured(k) in row for k in self.at_most)]
            kept += [*unlimited.front(rows), *unlimited.front(untimed)]
        return list({id(row): row for row in kept}.values())

    def front(self, rows: Sequence[Row]) -> list[Row]:
        """The rows that no other dominates, best on the first objective first."""
        return [rows[index] for index in pareto.front([self.losses(row) for row in rows])]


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
