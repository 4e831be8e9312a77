"""`Problem`: the search as a strategy sees it."""

import math
import random
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from raynas.errors import InputError, figure
from raynas.goal import Goal
from raynas.isolation import copied
from raynas.plain import is_number, plain
from raynas.spaces.candidate import Candidate
from raynas.spaces.choices import Choice, Pick
from raynas.spaces.space import Space
from raynas.spaces.tabular import TabularBenchmark
from raynas.spaces.twins import Twins
from raynas.trial import Job
from raynas.trial_result import TrialResult

Cost = Callable[[dict[str, Any]], float]

COUNTS = ("macs", "params")
DRAWS = 200  # After so many rejected samples in a row, `draw` stops sampling.
MOST_LISTED = 100_000  # It then enumerates a space of up to this size.
RESTARTS = 4  # Of the local search that it uses in a larger space.


class Problem:
    """What a strategy works on: the space, the goal, and the costs that are known in advance.

    A candidate is *admitted* if it has not been proposed before, no known cost breaks a limit, and
    the tabular benchmark, if there is one, has it. `draw` and `near` return only such candidates.
    """

    def __init__(
        self,
        space: Space,
        goal: Goal,
        costs: Mapping[str, Cost],
        seed: int,
        benchmark: TabularBenchmark | None = None,
        job: Job | None = None,
    ) -> None:
        self.space, self.goal, self.rng = space, goal, random.Random(seed)
        self.benchmark, self.job = benchmark, job  # The job is for a strategy that trains.
        self.cost_functions = costs
        countable = space.family and (space.family.shape or set(COUNTS) & set(goal.metrics))
        self._listed = benchmark.known if benchmark else []
        replaced = [*self._listed, *(benchmark.measured if benchmark else ())]
        self._counts = [name for name in COUNTS if countable and name not in replaced]
        self.known = list(dict.fromkeys([*self._counts, *self._listed, *costs]))
        self._limited = [name for name in goal.limited if name in self.known]
        self._taken: set[str] = set()
        self._by_function: dict[Hashable, list[Candidate]] | None = None  # See `skip_twins`.
        self._has_skipped = False
        self._left: list[dict[str, Any]] | None = None  # Genes left to draw, once enumerated.
        self._spans: dict[str, tuple[float, float]] = {}  # The range seen of each limited cost.
        if benchmark:
            self._left = self.rng.sample(benchmark.genes, len(benchmark.genes))
            self._closed = np.zeros(len(benchmark.genes), dtype=bool)

    def costs(self, candidate: Candidate) -> dict[str, float]:
        """The metrics that are known without a trial."""
        if candidate.costs is None:
            counts = self.space.counts(candidate) if self._counts else {}
            costs: dict[str, float] = {name: counts[name] for name in self._counts}
            if self.benchmark:
                row = self.benchmark.metrics[self.benchmark.places[candidate.key]]
                costs |= {name: row[name] for name in self._listed}
            for name, function in self.cost_functions.items():
                costs[name] = value = plain(function(copied(candidate.config)))
                if not is_number(value):
                    raise InputError(
                        f"costs: {name} of {candidate} is {value}, not a finite number",
                        argument="costs",
                    )
            candidate.costs = costs
        return candidate.costs

    def violation(self, candidate: Candidate) -> float:
        """How far the known costs are outside the limits."""
        if not self._limited:
            return 0.0
        costs = self.costs(candidate)
        for name in self._limited:
            low, high = self._spans.get(name, (math.inf, -math.inf))
            self._spans[name] = min(low, costs[name]), max(high, costs[name])
        return self.goal.violation(costs)

    def can_score(self, candidate: Candidate) -> bool:
        return self.benchmark is None or candidate.key in self.benchmark.places

    def admits(self, candidate: Candidate) -> bool:
        """Whether it is worth proposing: new, and not ruled out by a known cost or a table."""
        return self.is_open(candidate) and not (
            self.violation(candidate) or self._repeats(candidate)
        )

    @cached_property
    def twins(self) -> Twins | None:
        """It knows the graphs of the networks, where the space has some and their input's shape."""
        return Twins(self.space) if self.space.family and self.space.family.shape else None

    def skip_twins(self) -> None:
        """Admit no network that computes the same as one taken from now on, unless it costs less.

        With weights that are given or shared, networks of one graph differ, and all are admitted.
        """
        is_shared = self.job is not None and self.job.shares_weights
        if self.twins and not (is_shared or self.space.network.pretrained):
            self._by_function = {}

    def _repeats(self, candidate: Candidate) -> bool:
        if self._by_function is None or (twins := self.twins) is None:
            return False
        for other in self._by_function.get(twins.function(candidate), ()):
            own, theirs = self.costs(candidate), self.costs(other)
            saves = twins.structure(candidate).dead < twins.structure(other).dead
            saves = saves or any(
                own[name] < theirs[name] for name in self.goal.metrics & own.keys()
            )
            if not saves and twins.are_twins(candidate, other):
                self._has_skipped = True
                return True
        return False

    def leanest(self, candidate: Candidate) -> Candidate:
        """An admitted twin of it with few dead layers, where twins are skipped. Else itself."""
        if self._by_function is None or self.twins is None:
            return candidate
        return [candidate, *filter(self.admits, self.twins.leaner(candidate))][-1]

    def is_open(self, candidate: Candidate) -> bool:
        return candidate.key not in self._taken and self.can_score(candidate)

    def take(self, candidate: Candidate) -> None:
        self._taken.add(candidate.key)
        if self._by_function is not None and self.twins:
            self._by_function.setdefault(self.twins.function(candidate), []).append(candidate)
        if self.benchmark:
            self._closed[self.benchmark.places[candidate.key]] = True

    def judged(self, result: TrialResult) -> TrialResult:
        """Set the result's `losses` and `violation`, which strategies rank by."""
        if result.error or self.goal.invalid_reason(result.metrics):
            result.losses, result.violation = None, 0.0
        else:
            result.losses = self.goal.losses(result.metrics)
            result.violation = self.goal.violation(result.metrics)
        return result

    def point(self, candidate: Candidate) -> list[float]:
        """A unit for each of the space's choices, NaN where the candidate does not read it."""
        return self.space.point(candidate.genes)

    def walk(self, pick: Pick) -> Candidate:
        """As `Space.walk`, but a candidate that the table lacks is replaced by its nearest row."""
        candidate = self.space.walk(pick)
        if self.benchmark is None or self.can_score(candidate):
            return candidate
        place = self.benchmark.nearest(self.point(candidate), self._closed)
        return self.space.from_genes(self.benchmark.genes[place])

    def at(self, point: Sequence[float]) -> Candidate:
        """The candidate at a point of the unit cube. A NaN gives a random setting."""

        def pick(choice: Choice) -> Any:
            unit = point[self.space.places[choice.name]]
            return choice.gene(self.rng.random() if math.isnan(unit) else min(max(unit, 0), 1))

        return self.walk(pick)

    def neighbour(self, candidate: Candidate) -> Candidate:
        """The candidate with one of its choices changed."""
        choices = [c for c in self.space.choices if c.name in candidate.genes and c.size != 1]
        changed = self.rng.choice(choices) if choices else None

        def pick(choice: Choice) -> Any:
            gene = candidate.genes.get(choice.name)
            if gene is None or isinstance(gene, tuple):  # Newly read, or computed from others.
                return choice.gene(self.rng.random())
            if choice is changed:
                return choice.gene(choice.nudge(choice.unit(gene), self.rng))
            return gene

        return self.walk(pick)

    def near(self, candidate: Candidate) -> Candidate | None:
        """The candidate if it is admitted, else an admitted mutation of it, else a random one."""
        for changes in (0, *[1] * 20, *[2] * 10, *[3] * 5, *[5] * 3):
            other = candidate
            for _ in range(changes):
                other = self.neighbour(other)
            if self.admits(other):
                return other
        return self.draw()

    def draw(self) -> Candidate | None:
        """A random candidate that is admitted, or None if none is left to find."""
        if not (self._left or self.benchmark):
            for _ in range(DRAWS):
                if self.admits(candidate := self.space.sample(self.rng)):
                    return candidate
        if self._left is None and self.space.size <= MOST_LISTED + 2 * len(self._taken):
            self._left = [c.genes for c in self.space.everything() if self.admits(c)]
            self.rng.shuffle(self._left)
        if self._left is None:
            return self._local_search()
        while self._left:
            if self.admits(candidate := self.space.from_genes(self._left.pop())):
                return candidate
        return None

    def _local_search(self) -> Candidate | None:
        """Find an admitted candidate by hill climbing on the violation of the limits."""
        for _ in range(RESTARTS):
            here = self.space.sample(self.rng)
            distance, patience = self.violation(here), 200 + 20 * len(self.space.choices)
            for _ in range(20 * patience):
                step = self.neighbour(here)
                if self.admits(step):
                    return step
                after = self.violation(step)
                if after >= distance:
                    patience -= 1
                if patience < 0:
                    break
                if after <= distance:
                    here, distance = step, after
        return None

    def why_exhausted(self) -> str:
        within = " within the limits" if self._limited else ""
        if self._left is None:
            return f"no further candidate{within} was found"
        listed = " of the table" if self.benchmark else ""
        twin = ", or computes the same as one that has" if self._has_skipped else ""
        return f"every candidate{listed}{within} has been evaluated{twin}"

    def example(self) -> Candidate:
        """A random candidate that is admitted. It is an error if there is not even one."""
        if candidate := self.draw():
            self.costs(candidate)  # A fault in a cost shows now, not after hours of training.
            return candidate
        asked = [f"{name} at most {figure(x)}" for name, x in self.goal.at_most.items()]
        asked += [f"{name} at least {figure(x)}" for name, x in self.goal.at_least.items()]
        spans = [f"{name} {figure(a)} to {figure(b)}" for name, (a, b) in self._spans.items()]
        where = "The table has" if self.benchmark else "The space has"
        where = "A search for one reached" if self._left is None else where
        raise InputError(
            f"no candidate has {' and '.join(asked)}. {where} {', '.join(spans)}. "
            "Loosen the limit, or change the space",
            argument="at_most" if self.goal.at_most.keys() & self._limited else "at_least",
        )
