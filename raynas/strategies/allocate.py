"""`Allocate`: sharing a budget among a refitted model's layers by what each cut costs and saves."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from raynas.errors import InputError
from raynas.problem import Problem
from raynas.spaces.candidate import Candidate
from raynas.spaces.family import PRECISION
from raynas.strategies.strategy import Strategy
from raynas.trial_result import TrialResult

REACH = 8  # The lowest budget is the uncut model's lowest cost, divided by this.
FINEST = math.log(1.1)  # Budgets are added until neighbours are so close,
COARSE = 3  # or so many times as far apart where the front is of less use.
# The front is of most use from a little below its cheapest member within the first share of the
# best score, to a little above that within the second.
USEFUL, AS_GOOD = 0.05, 0.005
CHOICE_NOISE, OPTION_NOISE = 0.7, 0.2  # Of the logarithm of a damage, when a member is varied.
BINS = 2000  # Of cost, in the knapsack.
ROUNDS = 5  # Of making costs additive around an allocation.
TRIES = 30

Config = dict[str, Any]
Damage = Mapping[str, Mapping[Any, float]]


def budgeted(problem: Problem) -> str | None:
    """The cost that `Allocate` would share out, if it can search this problem."""
    family, goal = problem.space.family, problem.goal
    costs = (name for name in (*goal.minimize, *goal.at_most) if name in problem.known)
    return next(costs, None) if family and family.calibration else None


@dataclass
class Allocate(Strategy):
    """For shrink with data: cuts the layers that save most for the least measured damage.

    It solves that knapsack problem for budgets from coarse to fine. Then it varies members of the
    front, by solving again for half of their choices with the damages perturbed.
    """

    def start(self) -> None:
        if (metric := budgeted(self.problem)) is None:
            raise InputError(
                "Allocate needs a space from shrink(model, data=...), and a cost to minimize or "
                "limit, such as macs or a Latency",
                argument="strategy",
            )
        self._metric, self._family = metric, self.problem.space.network
        self._options = {name: c.options for name, c in self._family.trace.choices.items()}
        self._tried: list[float] = []  # Logarithms of budgets.
        self._asked: set[str] = set()
        self._scored: list[tuple[Candidate, TrialResult]] = []
        self._costs: dict[tuple[Any, ...], float] = {}

    def tell(self, candidate: Candidate, outcome: TrialResult) -> None:
        if candidate.key not in self._asked:
            self._tried.append(math.log(self._cost(candidate.config)))
        if outcome.losses is not None and not outcome.pruned:
            self._scored.append((candidate, outcome))

    def ask(self) -> Candidate | None:
        for _ in range(TRIES):
            budget = self._untried_budget()
            if budget is None:
                candidate = self._varied()
            else:
                self._tried.append(budget)
                candidate = self._admitted(math.exp(budget), self._damage, self._uncut)
            if candidate is not None:
                self._asked.add(candidate.key)
                return candidate
        return self.problem.draw()

    @cached_property
    def _damage(self) -> Damage:
        assert self._family.calibration is not None
        return self._family.calibration.damage

    @cached_property
    def _uncut(self) -> list[Config]:
        """The largest network, in each precision that works."""
        largest = {name: max(options) for name, options in self._options.items()}
        if PRECISION not in self._options:
            return [largest]
        working = [x for x in self._options[PRECISION] if self._damage[PRECISION][x] < math.inf]
        return [largest | {PRECISION: x} for x in working or self._options[PRECISION]]

    def _cost(self, config: Mapping[str, Any]) -> float:
        key = tuple(config[name] for name in self._options)
        if key not in self._costs:
            values = dict(zip(self._options, key, strict=True))
            candidate = self.problem.space.walk(lambda choice: choice.match_or(values, 0.5))
            self._costs[key] = max(self.problem.costs(candidate)[self._metric], 1e-9)
        return self._costs[key]

    # Budgets, as logarithms.

    @cached_property
    def _range(self) -> tuple[float, float]:
        costs, goal = list(map(self._cost, self._uncut)), self.problem.goal
        high = min(max(costs), goal.at_most.get(self._metric, math.inf))
        low = min(*costs, high) / REACH if self._metric in goal.minimize else high
        return math.log(low), math.log(high)

    def _useful_range(self) -> tuple[float, float]:
        low, high = self._range
        top = min(high, *(math.log(self._cost(config)) for config in self._uncut))
        measured = [at for at, x in enumerate(self.problem.goal.objectives) if x != self._metric]
        losses = [r.losses[measured[0]] for _, r in self._scored if r.losses and measured]
        if len(losses) < 3:
            return low, top

        def cheapest(share: float) -> float:
            pairs, most = (
                zip(self._scored, losses, strict=True),
                min(losses) + share * abs(min(losses)),
            )
            return math.log(min(self._cost(c.config) for (c, _), loss in pairs if loss <= most))

        end = max(low, min(cheapest(AS_GOOD) + 2 * FINEST, top))
        return max(low, min(cheapest(USEFUL), end) - 2 * FINEST), end

    def _untried_budget(self) -> float | None:
        """The limit, and then the middle of the widest gap."""
        (low, high), (start, end) = self._range, self._useful_range()
        if self._metric in self.problem.goal.at_most and high not in self._tried:
            return high

        def width(gap: tuple[float, float]) -> float:
            useful = max(0, min(gap[1], end) - max(gap[0], start))
            return useful + (gap[1] - gap[0] - useful) / COARSE

        points = sorted({low, high, *(x for x in self._tried if low < x < high)})
        gap = max(itertools.pairwise(points), key=width, default=(low, low))
        return sum(gap) / 2 if width(gap) > FINEST else None

    # Allocations.

    def _varied(self) -> Candidate | None:
        rng = self.problem.rng
        budget = math.exp(rng.uniform(*self._useful_range()))
        within = [pair for pair in self._scored if self._cost(pair[0].config) <= budget]
        starts, names = self._uncut, list(self._options)
        if within and rng.random() < 0.9:
            parent, _ = min(within, key=lambda x: (x[1].metrics.get("divergence", 0), x[1].losses))
            starts = [{name: parent.config[name] for name in names}]
            names = rng.sample(names, (len(names) + 1) // 2)
        damage = {}
        for name in names:
            scale, own = rng.lognormvariate(0, CHOICE_NOISE), self._damage[name].items()
            damage[name] = {k: x * scale * rng.lognormvariate(0, OPTION_NOISE) for k, x in own}
        return self._admitted(budget, damage, starts)

    def _admitted(self, budget: float, damage: Damage, starts: list[Config]) -> Candidate | None:
        """The least damaged allocation, if it is new. The budget shrinks to meet other limits."""
        for _ in range(TRIES):
            found = [self._allocated(budget, damage, start) for start in starts]
            best = min(found, key=lambda config: self._rank(config, budget, damage))
            candidate = self.problem.space.candidate(best, self.problem.rng)
            if not self.problem.violation(candidate):
                return candidate if self.problem.admits(candidate) else None
            budget *= 0.9
        return None

    def _rank(self, config: Config, budget: float, damage: Damage) -> tuple[float, float]:
        return max(self._cost(config), budget), sum(x[config[k]] for k, x in damage.items())

    def _allocated(self, budget: float, damage: Damage, start: Config) -> Config:
        """Only the choices in `damage` change. Their costs interact, so it takes several rounds."""
        free = {name: self._options[name] for name in damage if name != PRECISION}
        found = [start]
        for _ in range(ROUNDS if free else 0):
            config, here = found[-1], self._cost(found[-1])
            added = [[self._cost(config | {k: x}) - here for x in xs] for k, xs in free.items()]
            harms = [[damage[name][x] for x in options] for name, options in free.items()]
            picks = knapsack(added, harms, budget - here)
            config = config | {k: xs[at] for (k, xs), at in zip(free.items(), picks, strict=True)}
            if config in found:
                break
            found.append(config)
        return min(found, key=lambda config: self._rank(config, budget, damage))


def knapsack(costs: list[list[float]], harms: list[list[float]], budget: float) -> list[int]:
    """One option from each list, with the least harm within the budget, or else the cheapest."""
    room = budget - sum(map(min, costs))
    if room <= 0:
        return [own.index(min(own)) for own in costs]
    least, steps = np.zeros(BINS + 1), []  # The least harm so far, by the bins that may be used.
    for own, harm in zip(costs, harms, strict=True):
        bins = [math.ceil((cost - min(own)) / room * BINS) for cost in own]
        table = np.full((len(own), BINS + 1), np.inf)
        for option, taken in enumerate(bins):
            if taken <= BINS:
                table[option, taken:] = least[: BINS + 1 - taken] + harm[option]
        least = table.min(0)
        steps.append((bins, table.argmin(0)))
    picks, left = [], BINS
    for bins, best in reversed(steps):
        picks.append(int(best[left]))
        left -= bins[picks[-1]]
    return picks[::-1]
