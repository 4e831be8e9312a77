"""Driving any Tune scheduler from the ledger, in place of Tune's own controller.

So a scheduler works with and without Ray, can be told a journal again, and its verdicts are
recorded before they take effect.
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
from raynas.schedulers import adapter
from raynas.spaces.candidate import Candidate
from raynas.storage.history import History, TrialState

PENDING, RUNNING, PAUSED, TERMINATED, ERROR = "PENDING RUNNING PAUSED TERMINATED ERROR".split()  # noqa: SIM905


class TrialView:
    """What a scheduler sees of a trial: the parts of Tune's `Trial` that schedulers use."""

    candidate: Candidate
    successor: Candidate | None = None  # Our PBT's mutation. Tune's gives only a new config.

    def __init__(self, trial_state: TrialState) -> None:
        self.trial_state, self.status, self.is_saving = trial_state, PENDING, False
        self.trial_id = self.experiment_tag = str(trial_state.trial)
        self.config: Any = {}
        self.last_result: dict[str, Any] = {}
        self.evaluated_params: dict[str, Any] = {}
        self.temporary_state = SimpleNamespace(saving_to=None)
        # PBT leaves here the checkpoint that the trial is to go on from.
        self.inbox = SimpleNamespace(
            _latest_checkpoint_result=None, checkpoint_config=SimpleNamespace(num_to_keep=None)
        )
        self.run_metadata = SimpleNamespace(checkpoint_manager=self.inbox)

    def __repr__(self) -> str:
        return f"trial {self.trial_id}"

    @property
    def checkpoint(self) -> TrialState:
        return self.trial_state

    def is_finished(self) -> bool:
        return self.status in (TERMINATED, ERROR)

    def set_config(self, config: Any) -> None:
        self.config = config

    def set_experiment_tag(self, tag: str) -> None:
        pass


class SchedulerDriver:
    """Calls a Tune scheduler as Tune's controller would, and collects what it decides."""

    def __init__(
        self,
        scheduler: Any,
        problem: Problem,
        mutated: Sequence[str],
        seed: int,
        expects_more: Callable[[], bool],
    ) -> None:
        self._scheduler = adapter.started(scheduler, problem, mutated)
        self._problem, self._seed = problem, seed
        self._all: list[TrialView] = []
        self._live: dict[int, TrialView] = {}
        self._stopped: dict[int, bool] = {}
        searcher = SimpleNamespace(on_pause=lambda _: None, on_unpause=lambda _: None)
        self.search_alg = SimpleNamespace(searcher=searcher, is_finished=lambda: not expects_more())

    def add(self, trial_state: TrialState, candidate: Candidate) -> None:
        self._live[trial_state.trial] = self._seated(trial_state)
        self.become(trial_state, candidate)
        self._call("on_trial_add", self._live[trial_state.trial])

    def _seated(self, trial_state: TrialState) -> TrialView:
        self._all.append(TrialView(trial_state))
        return self._all[-1]

    def become(self, trial_state: TrialState, candidate: Candidate) -> None:
        seat = self._live[trial_state.trial]
        seat.trial_state, seat.candidate, seat.config = (
            trial_state,
            candidate,
            copy.copy(candidate.config),
        )

    def recall(
        self, history: History, running: Mapping[int, Candidate], known: Callable[[int], Any]
    ) -> None:
        """Seat the unfinished trials, and tell the past to a scheduler that can take it."""
        for number, candidate in running.items():
            self.add(history.trial_states[number], candidate)
        if adapter.is_ours(self._scheduler, "PBT"):
            self._scheduler.go_on()
        if not adapter.only_stops(self._scheduler):
            return
        seats, costs = dict(self._live), {number: known(number) for number in running}
        for result in history.results:
            if result.trial is None or result.stale:
                continue
            seats[result.trial] = seat = self._seated(TrialState(result.trial, {}, []))
            costs[result.trial] = {
                k: v for k, v in result.metrics.items() if k in self._problem.known
            }
            seat.status = TERMINATED
            self._call("on_trial_add", seat)
        past = {number: TrialState(number, {}, []) for number in seats}
        for event in history.steps:
            number = event["trial"]
            if number not in seats:  # It is outside the space, or has been tried again.
                continue
            if number not in running or event["step"] < history.trial_states[number].step:
                seats[number].trial_state = past[number] = past[number].after(event)
                self._tell(seats[number], past[number].metrics | costs[number])
        for number, seat in self._live.items():
            seat.trial_state = history.trial_states[number]

    def choose(self, begin: Callable[[], None]) -> int | None:
        """The trial to run next. `begin` adds a new one, if there is any."""
        waits = not adapter.only_stops(self._scheduler)
        if not self._with(PENDING):
            begin()
        seat = self._chosen()
        if seat is None and self._live and not self._with(RUNNING):
            # All wait for a trial that has failed since, or the scheduler has shelved them.
            seat = next(iter(self._live.values()))
            if adapter.is_pbt(self._scheduler):
                self._call("on_trial_result", seat, seat.last_result)
            seat = self._chosen() or seat
        if seat is None:
            return None
        seat.status = RUNNING
        if waits and not self._with(PENDING):
            begin()  # As in Tune: while one waits, a barrier or bracket is not taken for full.
        return seat.trial_state.trial

    def _chosen(self) -> TrialView | None:
        if adapter.only_stops(self._scheduler):
            return next(iter(self._with(PENDING) + self._with(PAUSED)), None)
        return self._call("choose_trial_to_run")

    def _with(self, status: str) -> list[TrialView]:
        return [seat for seat in self._live.values() if seat.status == status]

    def report(self, trial_state: TrialState, metrics: dict[str, Any], replayed: bool) -> None:
        """`replayed`: the step is from the journal, and the trial is on no worker."""
        seat, scheduler = self._live[trial_state.trial], self._scheduler
        seat.trial_state = trial_state
        if replayed and not (adapter.only_stops(scheduler) or adapter.is_ours(scheduler, "PBT")):
            return
        seat.status = RUNNING
        verdict = self._tell(seat, metrics)
        if verdict == "STOP":
            self.stop_trial(seat)
        elif seat.status == RUNNING and (replayed or verdict == "PAUSE"):
            seat.status = PAUSED if verdict == "PAUSE" else PENDING

    def _tell(self, seat: TrialView, metrics: dict[str, Any]) -> Any:
        if self._scheduler is None or self._problem.goal.invalid_reason(metrics):
            return "CONTINUE"
        seat.last_result = self._result(seat, metrics)
        return self._call("on_trial_result", seat, seat.last_result)

    def _result(self, seat: TrialView, metrics: dict[str, Any]) -> dict[str, Any]:
        step = seat.trial_state.step
        tunes = {"training_iteration": step, "time_total_s": metrics.get("seconds")}
        return tunes | metrics | {"step": step, "trial_id": seat.trial_id, "config": seat.config}

    def is_running(self, number: int) -> bool:
        return number in self._live and self._live[number].status == RUNNING

    def vacate(self, number: int) -> None:
        self._live[number].status = PENDING

    def withdraw(self, number: int) -> None:
        """The search has ended before this trial, so the scheduler need not know."""
        self._live.pop(number, None)

    def remove(self, number: int, metrics: dict[str, Any] | None) -> None:
        """The trial has ended: with those metrics, or in failure."""
        seat = self._live.pop(number, None)
        if seat is None:  # The scheduler stopped it, and knows.
            return
        seat.status = ERROR if metrics is None else TERMINATED
        if metrics is None or self._problem.goal.invalid_reason(metrics):
            self._call("on_trial_error", seat)
            return
        result = self._result(seat, metrics)
        for name in adapter.metrics_read(self._scheduler) - result.keys():
            raise InputError(
                f"the scheduler reads {name!r}, and the trial gives only {listing(metrics)}."
                + suggestion(name, metrics),
                argument="scheduler",
            )
        self._call("on_trial_complete", seat, result)

    def stopped(self) -> Iterator[tuple[int, bool]]:
        """The trials that the scheduler has stopped, and whether that was early."""
        while self._stopped:
            yield self._stopped.popitem()

    def exploits(self) -> Iterator[tuple[int, TrialState, Candidate]]:
        """The trials that are to go on from another's course, each with its new choices."""
        for number, seat in self._live.items():
            if given := seat.inbox._latest_checkpoint_result:
                seat.inbox._latest_checkpoint_result = None
                candidate = seat.successor or adapter.clipped(self._problem.space, seat.config)
                yield number, given.checkpoint, candidate

    def checkpoints(self) -> list[str | None]:
        """Those that Tune's asynchronous PBT has set aside to be copied later."""
        if not adapter.is_pbt(self._scheduler) or self._scheduler._synch:
            return []
        states = (self._scheduler._trial_state[seat] for seat in self._live.values())
        return [state.last_checkpoint.checkpoint for state in states if state.last_checkpoint]

    def _call(self, method: str, *arguments: Any) -> Any:
        if self._scheduler is None:
            return None
        step = arguments[0].trial_state.step if arguments else 0
        with _seeded_and_quiet(f"{self._seed} {step}", self._scheduler):
            return getattr(self._scheduler, method)(self, *arguments)

    # What schedulers ask of Tune's controller.

    def get_trials(self) -> list[TrialView]:
        return self._all

    def get_live_trials(self) -> list[TrialView]:
        return list(self._live.values())

    def pause_trial(self, trial: TrialView, should_checkpoint: bool = True) -> None:
        trial.status = PAUSED

    def stop_trial(self, trial: TrialView) -> None:
        if self._live.pop(trial.trial_state.trial, None):
            self._stopped[trial.trial_state.trial] = not adapter.is_through(self._scheduler, trial)
            if trial.status == RUNNING:
                self._call("on_trial_complete", trial, trial.last_result)
            else:
                self._call("on_trial_remove", trial)
            trial.status = TERMINATED

    def _set_trial_status(self, trial: TrialView, status: str) -> None:
        trial.status = status

    def _schedule_trial_save(self, trial: TrialView, result: Any = None) -> TrialState:
        return trial.trial_state


@contextlib.contextmanager
def _seeded_and_quiet(seed: str, scheduler: Any) -> Iterator[None]:
    """Our PBT decides at barriers, so a seed for each step makes it the same on any workers."""
    state, logger = random.getstate(), logging.getLogger("ray.tune.schedulers")
    level = logger.level
    logger.setLevel(logging.ERROR)
    if seeded := adapter.is_ours(scheduler, "PBT"):
        random.seed(seed)
    try:
        with warnings.catch_warnings(action="ignore"):  # PB2's fits seldom converge.
            yield
    finally:
        logger.setLevel(level)
        if seeded:
            random.setstate(state)
