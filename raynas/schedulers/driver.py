"""Calling any Tune scheduler from the stepwise controller, in place of Tune's own controller.

A scheduler therefore works with and without Ray, can be told a journal again, and has its
decisions recorded before they take effect.
"""

from __future__ import annotations

import contextlib
import copy
import logging
import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from raynas.errors import InputError, listing, suggestion
from raynas.problem import Problem
from raynas.schedulers.adapter import adapter_for, clipped
from raynas.spaces.candidate import Candidate
from raynas.storage.history import History, TrialState
from raynas.system.scoped import log_level
from raynas.system.tune_internals import CheckpointManager, ControllerHooks

PENDING, RUNNING, PAUSED, TERMINATED, ERROR = "PENDING RUNNING PAUSED TERMINATED ERROR".split()  # noqa: SIM905


class TrialView:
    """What a scheduler sees of a trial: the parts of Tune's `Trial` that schedulers use."""

    candidate: Candidate
    successor: Candidate | None = None  # Our PBT's mutation. Tune's gives only a new config.

    def __init__(self, state: TrialState) -> None:
        self.number, self.state = state.trial, state
        self.status, self.is_saving = PENDING, False
        self.is_stopped = False  # By the scheduler, before its last step.
        self.trial_id = self.experiment_tag = str(state.trial)
        self.config: Any = {}
        self.last_result: dict[str, Any] = {}
        self.evaluated_params: dict[str, Any] = {}
        self.temporary_state = SimpleNamespace(saving_to=None)
        self.run_metadata = SimpleNamespace(checkpoint_manager=CheckpointManager())

    def __repr__(self) -> str:
        return f"trial {self.trial_id}"

    @property
    def checkpoint(self) -> TrialState:
        return self.state

    def is_finished(self) -> bool:
        return self.status in (TERMINATED, ERROR)

    def set_config(self, config: Any) -> None:
        self.config = config

    def set_experiment_tag(self, tag: str) -> None:
        pass


class SchedulerDriver(ControllerHooks):
    """Calls a Tune scheduler as Tune's controller would, and collects what it decides.

    The stepwise controller adds trials, asks which to run with `choose`, and passes each step to
    `report`. It then reads the decisions from `is_running`, `stopped` and `exploits`.
    """

    def __init__(
        self,
        scheduler: Any,
        problem: Problem,
        mutated: Sequence[str],
        seed: int,
        expects_more: Callable[[], bool],
    ) -> None:
        self._adapter = adapter_for(scheduler)
        self._adapter.start(problem, mutated)
        self._problem, self._seed = problem, seed
        self._all: list[TrialView] = []
        self._live: dict[int, TrialView] = {}
        self._stopped: dict[int, bool] = {}
        searcher = SimpleNamespace(on_pause=lambda _: None, on_unpause=lambda _: None)
        self.search_alg = SimpleNamespace(searcher=searcher, is_finished=lambda: not expects_more())

    def add(self, state: TrialState, candidate: Candidate) -> None:
        self._live[state.trial] = trial = TrialView(state)
        self._all.append(trial)
        self.become(state, candidate)
        self._call("on_trial_add", trial)

    def become(self, state: TrialState, candidate: Candidate) -> None:
        """Give a live trial that state and those choices, as after it has copied another."""
        trial = self._live[state.trial]
        trial.state, trial.candidate, trial.config = state, candidate, copy.copy(candidate.config)

    def recall(
        self, history: History, running: Mapping[int, Candidate], known: Callable[[int], Any]
    ) -> None:
        """Add the unfinished trials. A scheduler that only stops is told all recorded steps."""
        for number, candidate in running.items():
            self.add(history.trial_states[number], candidate)
        self._adapter.resume()
        if not self._adapter.only_stops:
            return
        trials, costs = dict(self._live), {number: known(number) for number in running}
        ends = {}
        for result in history.results:
            if result.trial is None or result.stale:
                continue
            ends[result.trial] = result
            trials[result.trial] = trial = TrialView(TrialState(result.trial, {}, []))
            self._all.append(trial)
            costs[result.trial] = {
                k: v for k, v in result.metrics.items() if k in self._problem.known
            }
            trial.status = TERMINATED
            self._call("on_trial_add", trial)
        past = {number: TrialState(number, {}, []) for number in trials}
        lasts = {event["trial"]: event["step"] for event in history.steps}
        for event in history.steps:
            number = event["trial"]
            if number not in trials:  # It is outside the space, or has been tried again.
                continue
            if number not in running or event["step"] < history.trial_states[number].step:
                trials[number].state = past[number] = past[number].after(event)
                metrics = past[number].metrics | costs[number]
                self._tell(trials[number], metrics)
                if (end := ends.get(number)) and lasts[number] == event["step"]:
                    trials[number].is_stopped = end.pruned
                    self._ended(trials[number], None if end.error else metrics)
        for number, trial in self._live.items():
            trial.state = history.trial_states[number]

    def choose(self, begin: Callable[[], None]) -> int | None:
        """The trial to run next. `begin` adds a new one, if there is any."""
        if not self._having(PENDING):
            begin()
        trial = self._chosen()
        if trial is None and self._live and not self._having(RUNNING):
            # All wait for a trial that has failed since, or the scheduler has paused them all.
            trial = next(iter(self._live.values()))
            if self._adapter.has_barriers:
                self._call("on_trial_result", trial, trial.last_result)
            trial = self._chosen() or trial
        if trial is None:
            return None
        trial.status = RUNNING
        if not self._adapter.only_stops and not self._having(PENDING):
            begin()  # As in Tune: a barrier or bracket stays open while a trial is pending.
        return trial.number

    def _chosen(self) -> TrialView | None:
        if self._adapter.only_stops:
            return next(iter(self._having(PENDING) + self._having(PAUSED)), None)
        return self._call("choose_trial_to_run")

    def _having(self, status: str) -> list[TrialView]:
        return [trial for trial in self._live.values() if trial.status == status]

    def report(self, state: TrialState, metrics: dict[str, Any], replayed: bool) -> None:
        """`replayed`: the step is from the journal, and the trial is on no worker."""
        trial = self._live[state.trial]
        trial.state = state
        if replayed and not self._adapter.is_resumable:
            return
        trial.status = RUNNING
        decision = self._tell(trial, metrics)
        if decision == "STOP":
            self.stop_trial(trial)
        elif trial.status == RUNNING and (replayed or decision == "PAUSE"):
            trial.status = PAUSED if decision == "PAUSE" else PENDING

    def _tell(self, trial: TrialView, metrics: dict[str, Any]) -> Any:
        if self._adapter.is_idle or self._problem.goal.invalid_reason(metrics):
            return "CONTINUE"
        trial.last_result = self._result(trial, metrics)
        return self._call("on_trial_result", trial, trial.last_result)

    def _result(self, trial: TrialView, metrics: dict[str, Any]) -> dict[str, Any]:
        step = trial.state.step
        defaults = {"training_iteration": step, "time_total_s": metrics.get("seconds")}
        fixed = {"step": step, "trial_id": trial.trial_id, "config": trial.config}
        return defaults | metrics | fixed

    def is_running(self, number: int) -> bool:
        return number in self._live and self._live[number].status == RUNNING

    def vacate(self, number: int) -> None:
        """The trial has lost its worker, and waits for another."""
        self._live[number].status = PENDING

    def withdraw(self, number: int) -> None:
        """The search has ended before this trial, so the scheduler need not know."""
        self._live.pop(number, None)

    def remove(self, number: int, metrics: dict[str, Any] | None) -> None:
        """The trial has ended: with those metrics, or in failure."""
        trial = self._live.pop(number, None)
        if trial is None:  # The scheduler stopped it, and knows.
            return
        trial.status = ERROR if metrics is None else TERMINATED
        self._ended(trial, metrics)

    def _ended(self, trial: TrialView, metrics: dict[str, Any] | None) -> None:
        if metrics is None or self._problem.goal.invalid_reason(metrics):
            self._call("on_trial_error", trial)
            return
        result = self._result(trial, metrics)
        if missing := self._adapter.metrics_read() - result.keys():
            name = min(missing)
            raise InputError(
                f"the scheduler reads {name!r}, and the trial gives only {listing(metrics)}."
                + suggestion(name, metrics),
                argument="scheduler",
            )
        self._call("on_trial_complete", trial, result)

    def stopped(self) -> Iterator[tuple[int, bool]]:
        """The trials that the scheduler has stopped, and whether that was early."""
        while self._stopped:
            yield self._stopped.popitem()

    def exploits(self) -> Iterator[tuple[int, TrialState, Candidate]]:
        """The trials that are to continue from another's state, each with its new choices."""
        for number, trial in self._live.items():
            if parent := trial.run_metadata.checkpoint_manager.take():
                yield number, parent, trial.successor or clipped(self._problem.space, trial.config)

    def checkpoints(self) -> list[str | None]:
        """The checkpoints that the scheduler may still give to other trials."""
        return self._adapter.checkpoints(self._live.values())

    def _call(self, method: str, *arguments: Any) -> Any:
        if self._adapter.is_idle:
            return None
        with contextlib.ExitStack() as stack:
            stack.enter_context(log_level(logging.ERROR, "ray.tune.schedulers"))
            stack.enter_context(warnings.catch_warnings(action="ignore"))  # PB2's fits warn.
            if self._adapter.is_seeded:
                stack.callback(random.setstate, random.getstate())
                random.seed(f"{self._seed} {arguments[0].state.step if arguments else 0}")
            return getattr(self._adapter.scheduler, method)(self, *arguments)

    # What schedulers ask of Tune's controller.

    def get_trials(self) -> list[TrialView]:
        return self._all

    def get_live_trials(self) -> list[TrialView]:
        return list(self._live.values())

    def pause_trial(self, trial: TrialView, should_checkpoint: bool = True) -> None:
        trial.status = PAUSED

    def stop_trial(self, trial: TrialView) -> None:
        if self._live.pop(trial.number, None):
            self._stopped[trial.number] = trial.is_stopped = not self._adapter.has_finished(trial)
            if trial.status == RUNNING:
                self._call("on_trial_complete", trial, trial.last_result)
            else:
                self._call("on_trial_remove", trial)
            trial.status = TERMINATED
