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
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from raynas.errors import InputError, listing, suggestion
from raynas.history import Course, History
from raynas.plan import Plan
from raynas.problem import Problem
from raynas.schedulers import kinds
from raynas.spaces.candidate import Candidate

PENDING, RUNNING, PAUSED, TERMINATED, ERROR = "PENDING RUNNING PAUSED TERMINATED ERROR".split()  # noqa: SIM905


class Seat:
    """What a scheduler sees of a trial: the parts of Tune's `Trial` that schedulers use."""

    candidate: Candidate
    successor: Candidate | None = None  # Our PBT's mutation. Tune's gives only a new config.

    def __init__(self, course: Course) -> None:
        self.course, self.status, self.is_saving = course, PENDING, False
        self.trial_id = self.experiment_tag = str(course.trial)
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
    def checkpoint(self) -> Course:
        return self.course

    def is_finished(self) -> bool:
        return self.status in (TERMINATED, ERROR)

    def set_config(self, config: Any) -> None:
        self.config = config

    def set_experiment_tag(self, tag: str) -> None:
        pass


class Seats:
    def __init__(self, plan: Plan, problem: Problem, more: Callable[[], bool]) -> None:
        self._plan, self._scheduler = plan, kinds.started(plan, problem)
        self._all: list[Seat] = []
        self._live: dict[int, Seat] = {}
        self._stopped: dict[int, bool] = {}
        searcher = SimpleNamespace(on_pause=lambda _: None, on_unpause=lambda _: None)
        self.search_alg = SimpleNamespace(searcher=searcher, is_finished=lambda: not more())

    def add(self, course: Course, candidate: Candidate) -> None:
        self._live[course.trial] = self._seated(course)
        self.become(course, candidate)
        self._call("on_trial_add", self._live[course.trial])

    def _seated(self, course: Course) -> Seat:
        self._all.append(Seat(course))
        return self._all[-1]

    def become(self, course: Course, candidate: Candidate) -> None:
        seat = self._live[course.trial]
        seat.course, seat.candidate, seat.config = course, candidate, copy.copy(candidate.config)

    def recall(
        self, history: History, running: Mapping[int, Candidate], known: Callable[[int], Any]
    ) -> None:
        """Seat the unfinished trials, and tell the past to a scheduler that can take it."""
        for number, candidate in running.items():
            self.add(history.courses[number], candidate)
        if kinds.is_ours(self._scheduler, "PBT"):
            self._scheduler.go_on()
        if not kinds.only_stops(self._scheduler):
            return
        seats, costs = dict(self._live), {number: known(number) for number in running}
        for result in history.results:
            if "trial" not in result or "stale" in result:
                continue
            seats[result["trial"]] = seat = self._seated(Course(result["trial"], {}, []))
            costs[result["trial"]] = {
                k: v for k, v in result["metrics"].items() if k in self._plan.known
            }
            seat.status = TERMINATED
            self._call("on_trial_add", seat)
        past = {number: Course(number, {}, []) for number in seats}
        for event in history.steps:
            number = event["trial"]
            if number not in seats:  # It is outside the space, or has been tried again.
                continue
            if number not in running or event["step"] < history.courses[number].step:
                seats[number].course = past[number] = past[number].after(event)
                self._tell(seats[number], past[number].metrics | costs[number])
        for number, seat in self._live.items():
            seat.course = history.courses[number]

    def choose(self, begin: Callable[[], None]) -> int | None:
        """The trial to run next. `begin` adds a new one, if there is any."""
        waits = not kinds.only_stops(self._scheduler)
        if not self._with(PENDING):
            begin()
        seat = self._chosen()
        if seat is None and self._live and not self._with(RUNNING):
            # All wait for a trial that has failed since, or the scheduler has shelved them.
            seat = next(iter(self._live.values()))
            if kinds.is_pbt(self._scheduler):
                self._call("on_trial_result", seat, seat.last_result)
            seat = self._chosen() or seat
        if seat is None:
            return None
        seat.status = RUNNING
        if waits and not self._with(PENDING):
            begin()  # As in Tune: while one waits, a barrier or bracket is not taken for full.
        return seat.course.trial

    def _chosen(self) -> Seat | None:
        if kinds.only_stops(self._scheduler):
            return next(iter(self._with(PENDING) + self._with(PAUSED)), None)
        return self._call("choose_trial_to_run")

    def _with(self, status: str) -> list[Seat]:
        return [seat for seat in self._live.values() if seat.status == status]

    def report(self, course: Course, metrics: dict[str, Any], again: bool) -> None:
        """`again`: the step is from the journal, and the trial is on no worker."""
        seat, scheduler = self._live[course.trial], self._scheduler
        seat.course = course
        if again and not (kinds.only_stops(scheduler) or kinds.is_ours(scheduler, "PBT")):
            return
        seat.status = RUNNING
        verdict = self._tell(seat, metrics)
        if verdict == "STOP":
            self.stop_trial(seat)
        elif seat.status == RUNNING and (again or verdict == "PAUSE"):
            seat.status = PAUSED if verdict == "PAUSE" else PENDING

    def _tell(self, seat: Seat, metrics: dict[str, Any]) -> Any:
        if self._scheduler is None or self._plan.goal.flaw(metrics):
            return "CONTINUE"
        seat.last_result = self._result(seat, metrics)
        return self._call("on_trial_result", seat, seat.last_result)

    def _result(self, seat: Seat, metrics: dict[str, Any]) -> dict[str, Any]:
        step = seat.course.step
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
        if metrics is None or self._plan.goal.flaw(metrics):
            self._call("on_trial_error", seat)
            return
        result = self._result(seat, metrics)
        for name in kinds.metrics_read(self._scheduler) - result.keys():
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

    def exploits(self) -> Iterator[tuple[int, Course, Candidate]]:
        """The trials that are to go on from another's course, each with its new choices."""
        for number, seat in self._live.items():
            if given := seat.inbox._latest_checkpoint_result:
                seat.inbox._latest_checkpoint_result = None
                candidate = seat.successor or kinds.clipped(self._plan.space, seat.config)
                yield number, given.checkpoint, candidate

    def checkpoints(self) -> list[str | None]:
        """Those that Tune's asynchronous PBT has set aside to be copied later."""
        if not kinds.is_pbt(self._scheduler) or self._scheduler._synch:
            return []
        states = (self._scheduler._trial_state[seat] for seat in self._live.values())
        return [state.last_checkpoint.checkpoint for state in states if state.last_checkpoint]

    def _call(self, method: str, *arguments: Any) -> Any:
        if self._scheduler is None:
            return None
        step = arguments[0].course.step if arguments else 0
        with _seeded_and_quiet(f"{self._plan.job.seed} {step}", self._scheduler):
            return getattr(self._scheduler, method)(self, *arguments)

    # What schedulers ask of Tune's controller.

    def get_trials(self) -> list[Seat]:
        return self._all

    def get_live_trials(self) -> list[Seat]:
        return list(self._live.values())

    def pause_trial(self, trial: Seat, should_checkpoint: bool = True) -> None:
        trial.status = PAUSED

    def stop_trial(self, trial: Seat) -> None:
        if self._live.pop(trial.course.trial, None):
            self._stopped[trial.course.trial] = not kinds.is_through(self._scheduler, trial)
            if trial.status == RUNNING:
                self._call("on_trial_complete", trial, trial.last_result)
            else:
                self._call("on_trial_remove", trial)
            trial.status = TERMINATED

    def _set_trial_status(self, trial: Seat, status: str) -> None:
        trial.status = status

    def _schedule_trial_save(self, trial: Seat, result: Any = None) -> Course:
        return trial.course


@contextlib.contextmanager
def _seeded_and_quiet(seed: str, scheduler: Any) -> Iterator[None]:
    """Our PBT decides at barriers, so a seed for each step makes it the same on any workers."""
    state, logger = random.getstate(), logging.getLogger("ray.tune.schedulers")
    level = logger.level
    logger.setLevel(logging.ERROR)
    if seeded := kinds.is_ours(scheduler, "PBT"):
        random.seed(seed)
    try:
        with warnings.catch_warnings(action="ignore"):  # PB2's fits seldom converge.
            yield
    finally:
        logger.setLevel(level)
        if seeded:
            random.setstate(state)
