"""Any strategy as the `search_alg` of a user's own `tune.Tuner`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ray import cloudpickle
from ray.tune.search import Searcher

from raynas.errors import InputError
from raynas.goal import Goal, checked_goal
from raynas.plain import flatten, metric_value
from raynas.problem import Problem
from raynas.spaces.space import Space, as_space
from raynas.strategies.default import started
from raynas.strategies.strategy import Strategy, checked_strategy, propose
from raynas.trial_result import TrialResult


class TuneSearcher(Searcher):
    """Any strategy as the `search_alg` of a `tune.Tuner`.

    The space and the objective default to the Tuner's `param_space`, `metric` and `mode`.
    """

    def __init__(
        self,
        strategy: Strategy | None = None,
        *,
        maximize: str | Sequence[str] = (),
        minimize: str | Sequence[str] = (),
        at_most: Mapping[str, float] | None = None,
        at_least: Mapping[str, float] | None = None,
        space: Space | Mapping[str, Any] | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self._template, self._seed = checked_strategy(strategy), seed
        self._asked = {
            "maximize": maximize,
            "minimize": minimize,
            "at_most": at_most,
            "at_least": at_least,
        }
        self._space = None if space is None else as_space(space)
        self._goal: Goal | None = None
        if maximize or minimize:
            self._set_goal()
        # All that is saved: genes, and results. A strategy is rebuilt by telling it those.
        self._running: dict[str, dict[str, Any]] = {}
        self._finished: list[tuple[dict[str, Any], dict[str, Any] | None]] = []
        self._latest: dict[str, dict[str, Any]] = {}
        self._live: Strategy | None = None

    def _set_goal(self) -> None:
        self._goal = checked_goal(**self._asked)
        super().__init__(self._goal.objectives[0], "max" if self._goal.maximize else "min")

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: dict[str, Any], **_: Any
    ) -> bool:
        if self._goal is None:
            if metric and mode:
                self._asked["maximize" if mode == "max" else "minimize"] = metric
            self._set_goal()
        if not self._running and not self._finished:  # Else it was restored, with its space.
            own = self._space or Space()
            taken = {*own.hyper, *(own.family.trace.choices if own.family else ())}
            self._space = own | {k: v for k, v in (config or {}).items() if k not in taken}
            self._live = None
        self._strategy()
        return True

    def _strategy(self) -> Strategy:
        if self._live is None:
            if self._goal is None or self._space is None or not self._space.choices:
                raise InputError("TuneSearcher has no choices: give the Tuner a param_space")
            seed = self._seed + (len(self._finished) << 64)
            Problem(self._space, self._goal, {}, seed).example()
            problem = Problem(self._space, self._goal, {}, seed)
            self._live = started(self._template, problem)
            for genes in self._running.values():
                problem.take(self._space.from_genes(genes))
            for genes, metrics in self._finished:
                self._tell(self._live, genes, metrics)
        return self._live

    def suggest(self, trial_id: str) -> Any:
        strategy = self._strategy()
        candidate = propose(strategy)
        if candidate is None:
            return Searcher.FINISHED
        self._running[trial_id] = candidate.genes
        return candidate.config

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        assert self._goal is not None
        flat = flatten(result)
        if found := {k: metric_value(flat[k]) for k in self._goal.metrics if k in flat}:
            self._latest[trial_id] = self._latest.get(trial_id, {}) | found

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        """A trial that a scheduler stopped early counts with its last result."""
        strategy = self._strategy()
        self.on_trial_result(trial_id, result or {})
        metrics = self._latest.pop(trial_id, {})
        if (genes := self._running.pop(trial_id, None)) is not None:
            self._finished.append((genes, None if error else metrics))
            self._tell(strategy, *self._finished[-1])

    @staticmethod
    def _tell(strategy: Strategy, genes: dict[str, Any], metrics: dict[str, Any] | None) -> None:
        problem = strategy.problem
        candidate = problem.space.from_genes(genes)
        problem.take(candidate)
        known = (metrics or {}) | problem.costs(candidate)
        result = TrialResult(known, error="failed" if metrics is None else None)
        strategy.tell(candidate, problem.judged(result))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_live": None}

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).write_bytes(cloudpickle.dumps(self.__getstate__()))

    def restore(self, checkpoint_path: str) -> None:
        """Like all of `Tuner.restore`, this unpickles: restore only experiments that you trust."""
        vars(self).update(cloudpickle.loads(Path(checkpoint_path).read_bytes()))
