"""A search with its parts fitted together and checked against each other."""

import random
from collections.abc import Mapping
from pathlib import Path

from raynas.errors import InputError, listing, suggestion
from raynas.goal import RESERVED
from raynas.problem import Problem
from raynas.search import Search, argument_naming, bounds, goal_of
from raynas.spaces.space import Candidate, as_space
from raynas.strategies.blind import Grid
from raynas.trial import Fingerprint, Job, as_trial

DEFAULT_SAMPLES = 100


class Plan:
    def __init__(self, search: Search, folder: Path, seed: int | None = None) -> None:
        self.search, self.goal, self.trial = search, goal_of(search), as_trial(search.trial)
        self.space = self.trial.fit(as_space(search.space))
        seed = int(search.seed) if seed is None else seed
        self.until = self.goal.target(bounds("until", search.until), "until")
        self.require = self.goal.target(bounds("require", search.require), "require")
        self.samples = search.samples
        endless = search.samples is None and search.seconds is None and not search.until
        if endless and not isinstance(search.strategy, Grid):
            self.samples = DEFAULT_SAMPLES
        if not self.space.choices and not self.space.family:
            raise InputError(
                "the space is empty: it has no choice. Write values to search as "
                "tune.choice([...]), tune.uniform(...) and the like; a bare list is a constant",
                argument="space",
            )
        wanted = dict.fromkeys([*self.goal.metrics, *self.until.metrics, *self.require.metrics])
        self.catalogue = self.trial.catalogue(self.space, list(wanted))
        self.job = Job(self.space, seed, folder, search.gpus != 0, self.catalogue)
        self._check_names(self.problem().known)
        self.first = self._first()

    @property
    def size(self) -> float:
        """The number of candidates that the trial can score."""
        return len(self.catalogue.genes) if self.catalogue else self.space.size

    def problem(self, told: int = 0) -> Problem:
        """A resumed search gets new random numbers, or it would propose its past again."""
        seed = self.job.seed + (told << 64)
        return Problem(self.space, self.goal, self.search.costs or {}, seed, self.catalogue)

    def example(self) -> Candidate:
        """A candidate within the limits on known costs. It is an error if there is none."""
        problem = self.problem()
        return next(filter(problem.admits, self.first), None) or problem.example()

    def fingerprint(self) -> Fingerprint:
        return {"space": self.space.identity, **self.trial.fingerprint(self.job)}

    def _check_names(self, known: list[str]) -> None:
        asked = {name: argument_naming(self.goal, name) for name in self.goal.metrics}
        asked = dict.fromkeys(self.until.metrics, "until") | asked
        asked = dict.fromkeys(self.require.metrics, "require") | asked
        measured = self.catalogue.measured if self.catalogue else self.trial.metrics
        given = [*(measured or ()), *known, "seconds"]
        for name in set(known) & set(RESERVED):
            raise InputError(f"costs: {name!r} is a key of every row; rename it", argument="costs")
        for choice in self.space.choices:
            if choice.key in (*RESERVED, *asked, *given):
                kind = "a key of every row" if choice.key in RESERVED else "a metric"
                raise InputError(
                    f"the choice {choice.key!r} is named like {kind}; rename it", argument="space"
                )
        for name, argument in asked.items():
            if measured is not None and name not in given:
                raise InputError(
                    f"{argument}: there is no metric {name!r}, only {listing(given)}."
                    + suggestion(name, given),
                    argument=argument,
                )

    def _first(self) -> list[Candidate]:
        first = self.search.first or ()
        rng = random.Random(self.job.seed)
        try:
            listed = [first] if isinstance(first, str | Mapping) else first
            return [self.space.candidate(given, rng) for given in listed]
        except InputError as error:
            raise InputError(f"first: {error}", argument="first") from None
