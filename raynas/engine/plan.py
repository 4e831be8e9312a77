"""A search with its parts fitted together and checked against each other."""

import contextlib
import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raynas.engine.spec import SearchSpec, goal_of
from raynas.errors import InputError, listing, suggestion
from raynas.goal import RESERVED, Goal, Row, argument_naming, bounds
from raynas.latency.cost import Latency
from raynas.problem import COUNTS, Cost, Problem
from raynas.schedulers.adapter import adapter_for
from raynas.spaces.candidate import Candidate, key_of
from raynas.spaces.family import INT8, PRECISION
from raynas.spaces.refusals import refuse_uncounted_macs, refuse_unread_choices
from raynas.spaces.space import Space, as_space
from raynas.storage.directory import RunDirectory
from raynas.strategies.random_and_grid import Grid, Random
from raynas.system import extras
from raynas.trainables.trial import UserTrial, as_trial
from raynas.trial import Fingerprint, GroupLauncher, Job
from raynas.trial_result import TrialResult

if TYPE_CHECKING:
    from raynas.latency.predictor import Predictor

DEFAULT_SAMPLES = 100
ENDLESS = (
    'a trial goes on until its step() returns "done": True. To end each after N steps, give '
    "scheduler=ASHA(steps=N, grace=N)"
)
_LATENCY_HINT = ' To have it predicted, give costs={"latency_ms": Latency()}'


@dataclass(frozen=True)
class Finalists:
    """What makes a plan that of a search's `finish`."""

    name: str  # In the journal.
    rung: int  # The place of its trial in a `finish` that is a list.
    listed: Sequence[TrialResult] | None  # Of the candidates to train. None: its strategy chooses.
    searched: Sequence[TrialResult]  # Of the search, and of the trials before this one.
    search_goal: Goal
    has_own_trial: bool  # False if the search's trial is used to train one network alone.


class Plan:
    """A search whose parts have been fitted together and checked, ready for a `Controller`.

    The space has its shapes from the data, defaults are filled in, and every metric's name is
    known to exist. Making one trains nothing and writes nothing.
    """

    def __init__(
        self,
        search: SearchSpec,
        folder: Path,
        seed: int | None = None,
        launch_group: GroupLauncher | None = None,
        config: Path | None = None,
        finalists: Finalists | None = None,
    ) -> None:
        self.finish = finalists.name if finalists else None
        self.is_listed = finalists is not None and finalists.listed is not None
        self.search, self.goal, self.trial = search, goal_of(search), as_trial(search.trial)
        space = as_space(search.space)
        if space.family and space.family.pretrained and RunDirectory(folder).first_format == 1:
            space = Space(space.family.of_format_1(), space.hyper)
        if space.family and space.family.calibration:
            space.family.calibration.use(folder)
            if space.family.has_int8:
                extras.require("onnxruntime", "INT8")
        self.space = self.trial.fit(space)
        seed = int(search.seed) if seed is None else seed
        self.until = self.goal.target(bounds("until", search.until), "until")
        # With a `finish`, it is that trial's results which are held against `require`.
        required = None if search.finish else search.require
        self.require = self.goal.target(bounds("require", required), "require")
        if not (self.space.choices or self.space.family or self.trial.keeps_weights):
            raise InputError(
                "the space is empty: it has no choice. Write values to search as "
                "tune.choice([...]), tune.uniform(...) and the like; a bare list is a constant",
                argument="space",
            )
        self.strategy, self.samples = search.strategy, search.samples
        endless = search.samples is None and search.seconds is None and not search.until
        if endless and not isinstance(search.strategy, Grid):
            self.samples = DEFAULT_SAMPLES
        self.notes: list[str] = []
        self._schedule(search.scheduler)
        self.best_step = search.best_step and (self.stepwise or self.trial.can_step)
        self._check_repeats_and_best_step()
        if alone := all(choice.size == 1 for choice in self.space.choices):
            self.strategy = self.strategy or Random()
        wanted = dict.fromkeys([*self.goal.metrics, *self.until.metrics, *self.require.metrics])
        self.benchmark = self.trial.benchmark(self.space, list(wanted))
        self._bind_costs(folder)
        self.job = Job(
            self.space,
            seed,
            folder,
            gpu=search.gpus != 0,
            benchmark=self.benchmark,
            mutated=self.mutated,
            final=bool(finalists) or alone,
            launch_group=launch_group,
            # A super-net may depend on the search's limits, also where finalists inherit from it.
            goal=finalists.search_goal if finalists else self.goal,
            costs=self.costs,
            finishing=bool(finalists and finalists.has_own_trial),
            finish=self.finish,
            rung=finalists.rung if finalists else -1,
            config=config,
            shares_weights=self.trial.shares_weights,
            best_step=self.best_step,
            steps=self.steps,
        )
        self.known = self.problem().known
        self.counted = [name for name in COUNTS if self.space.family and name in self.known]
        self._check_names(self.known)
        self.trial.dispatcher(self.problem())  # Its refusals come before any work.
        self.first = self._first()
        is_compared = not (finalists or self.mutated)
        self.original = self._uncut({}) if is_compared else None
        has_int8 = is_compared and self.space.family and self.space.family.has_int8
        in_int8 = self._uncut({PRECISION: INT8}) if has_int8 else None
        self.baselines = [candidate for candidate in (self.original, in_int8) if candidate]
        self.carried: dict[str, Row] = {}  # By finalist: what only the search has measured.
        if finalists:
            self._take(finalists)

    def _take(self, finalists: Finalists) -> None:
        if finalists.listed is not None:
            self.samples = None
            self.first = [self.space.candidate(result.choices) for result in finalists.listed]
        names = set(finalists.search_goal.metrics) - set(self.trial.metrics or ())
        for result in (*finalists.searched, *(finalists.listed or ())):
            own = {k: x for k, x in result.metrics.items() if k in names}
            self.carried[key_of(result.choices)] = own

    def check_space(self) -> None:
        """Only before a search: a run that these checks refuse must still export."""
        counts_macs = "macs" in self.counted and not (self.benchmark or "macs" in self.costs)
        if counts_macs and "macs" in self.goal.metrics:
            refuse_uncounted_macs(self.space.network)
        if self.trial.estimates:
            own = [cost for name, cost in self.costs.items() if name not in self.latencies]
            refuse_unread_choices(self.space, type(self.trial).__name__, own)

    def _bind_costs(self, folder: Path) -> None:
        self.costs: dict[str, Cost] = {}
        self.latencies: dict[str, Predictor] = {}
        for metric, cost in (self.search.costs or {}).items():
            if isinstance(cost, Latency):
                from raynas.latency import predictor

                cost = self.latencies[metric] = predictor.Predictor(
                    metric, cost, self.space, folder
                )
            self.costs[metric] = cost

    def _schedule(self, scheduler: Any) -> None:
        adapter = adapter_for(scheduler)
        trial, scheduled = self.trial, not adapter.is_idle
        if scheduled and not (trial.stepwise or trial.can_step):
            raise InputError(
                f"a scheduler acts between a trial's steps, and {type(trial).__name__} scores in "
                "one go. Use Train or a trial of your own that has steps, or leave `scheduler` out",
                argument="scheduler",
            )
        self.stepwise = trial.stepwise or scheduled
        self.mutated = adapter.mutated(self.space, trial)
        self.prunes = scheduled and not self.mutated
        self.steps: int | None = adapter.steps
        self.population: int | None = adapter.population
        if self.population:
            if self.search.samples not in (None, self.population):
                self.notes.append(f"`samples` is unused: PBT has its {self.population} members")
            self.strategy, self.samples = Random(), self.population
        if self.steps and trial.steps and self.steps < trial.steps:
            self.notes.append(
                f"the scheduler ends trials at step {self.steps}, before the last of their "
                f"{trial.steps} epochs and of their learning rate's schedule"
            )
        unbounded = not (scheduled or self.search.seconds or self.search.trial_seconds)
        self.ends_only_if_done = unbounded and isinstance(trial, UserTrial) and trial.is_class

    def _check_repeats_and_best_step(self) -> None:
        search, name = self.search, type(self.trial).__name__
        if search.repeats > 1 and not self.trial.is_random:
            raise InputError(
                f"repeats: {name} gives a candidate the same score each time", argument="repeats"
            )
        if search.repeats > 1 and search.scheduler is not None:
            raise InputError(
                "repeats: a mean needs whole trials, and a scheduler stops or changes them. "
                "Leave one out, or evaluate the best again by a `finish`",
                argument="repeats",
            )
        if search.best_step and self.population:
            raise InputError(
                "best_step: PBT replaces its members' weights as they train. Leave one out",
                argument="best_step",
            )
        if search.best_step and not (self.best_step or self.finish or search.finish):
            raise InputError(f"best_step: {name} has no steps", argument="best_step")

    @cached_property
    def size(self) -> float:
        """The number of candidates that the trial can score."""
        if self.is_listed:
            return len(self.first)
        if isinstance(self.strategy, Grid) and self.strategy.table is not None:
            return len(self.strategy.listed(self.space)) + len(self.first) + len(self.baselines)
        return len(self.benchmark.genes) if self.benchmark else self.space.size

    @property
    def evaluations(self) -> float:
        """The most that the search can make."""
        return self.population or min(self.samples or math.inf, self.size * self.search.repeats)

    def problem(self, told: int = 0) -> Problem:
        """A resumed search gets new random numbers, or it would propose its past again."""
        seed = self.job.seed + (told << 64)
        return Problem(self.space, self.goal, self.costs, seed, self.benchmark, self.job)

    def example(self) -> Candidate:
        """A candidate within the limits on known costs. It is an error if there is none."""
        problem = self.problem()
        return next(filter(problem.admits, self.first), None) or problem.example()

    def fingerprint(self) -> Fingerprint:
        parts = {"space": self.space.identity, "options": self.space.option_identities}
        parts |= {"trial": {}} | self.trial.fingerprint(self.job)
        if self.steps and self.steps < (self.trial.steps or self.steps + 1):
            parts["trial"]["the scheduler's steps"] = str(self.steps)
        if self.best_step:  # The goal decides which step that is.
            goal = self.goal
            judged = [name for name in goal.objectives if name not in self.known]
            limits = [
                x for x in (*goal.at_most.items(), *goal.at_least.items()) if x[0] not in self.known
            ]
            parts["trial"]["best_step"] = repr([[(k, goal.sign(k)) for k in judged], limits])
        if self.mutated:
            parts["trial"]["what PBT mutates"] = listing(self.mutated)
        if self.population:
            parts["trial"]["PBT"] = repr(self.search.scheduler)
        return parts

    def _check_names(self, known: list[str]) -> None:
        asked = {name: argument_naming(self.goal, name) for name in self.goal.metrics}
        asked = dict.fromkeys(self.until.metrics, "until") | asked
        asked = dict.fromkeys(self.require.metrics, "require") | asked
        measured = self.benchmark.measured if self.benchmark else self.trial.metrics
        given = [*(measured or ()), *known, "seconds"]
        given += self.trial.final_metrics if self.job.final else ()
        for name in self.goal.metrics:
            if name in self.trial.final_metrics and name not in given:
                raise InputError(
                    f"{asked[name]}: the test split is never used to choose, so only finalists "
                    f"have {name}. Use {name.removeprefix('test_')}, and add finish=Train(...)",
                    argument=asked[name],
                )
        for name in RESERVED:
            if name in known:
                message = f"costs: {name!r} is a key of every row; rename it"
                raise InputError(message, argument="costs")
        added = {"repeats": self.search.repeats > 1, "prior": self.search.prior}
        reserved = [*RESERVED, *(key for key, is_used in added.items() if is_used)]
        for choice in self.space.choices:
            if choice.key in (*reserved, *asked, *given):
                kind = "a key of rows" if choice.key in reserved else "a metric"
                raise InputError(
                    f"the choice {choice.key!r} is named like {kind}; rename it", argument="space"
                )
        for name, argument in asked.items():
            if measured is not None and name not in given:
                raise InputError(
                    f"{argument}: there is no metric {name!r}, only {listing(given)}."
                    + (_LATENCY_HINT if name == "latency_ms" else suggestion(name, given)),
                    argument=argument,
                )

    def _uncut(self, precision: Mapping[str, str]) -> Candidate | None:
        """The model that the space was cut from, which is scored for comparison."""
        if self.space.family and self.space.family.pretrained:
            with contextlib.suppress(InputError):  # `only` has left it out.
                choices = self.space.largest | dict(precision)
                return self.space.candidate(choices, random.Random(self.job.seed))
        return None

    def _first(self) -> list[Candidate]:
        first = self.search.first or ()
        rng = random.Random(self.job.seed)
        try:
            listed = [first] if isinstance(first, str | Mapping) else first
            return [self.space.candidate(given, rng) for given in listed]
        except InputError as error:
            raise InputError(f"first: {error}", argument="first") from None
