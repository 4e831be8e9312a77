"""One evaluation or one step of it, as plain metrics or an error, within a time limit."""

import contextlib
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from raynas.errors import InputError, SearchError
from raynas.goal import RESERVED
from raynas.plain import flatten, metric_value
from raynas.spaces.candidate import Candidate
from raynas.spaces.space import Space
from raynas.storage.shared import Storage
from raynas.system.signals import raise_if_interrupted
from raynas.tracking.reads import Reads, Watcher
from raynas.trial import Evaluator, HasSteps, ResumePoint, Step, StepEvaluator, Steps

MOST_ERROR_CHARACTERS = 8000
DIED_TWICE = "its worker died twice: it crashed, exited or ran out of memory. See workers.log"


@dataclass
class Report:
    metrics: dict[str, Any] = field(default_factory=dict)
    error: str | None = None  # The cause on its first line, then any traceback.
    step: int = 0
    state: bytes | None = None
    last: bool = False  # No step follows.
    stored: str | None = None  # In place of `state`, its name in the search's storage.
    marks: bytes | None = None
    pruned: bool = False
    has_steps: bool = False  # It was run in one go, and must be run again step by step.
    reads: Reads = field(default_factory=dict)


@dataclass
class StepwiseTask:
    """All that a worker needs to take up a stepwise trial."""

    genes: dict[str, Any]
    origin: ResumePoint
    step: int  # The last one recorded. Any between the origin and it are gone through again.
    seconds: float  # What those steps took.
    storage: Storage | None = None
    stored: str | None = None  # In place of the origin's state.


class _Overtime(BaseException):
    """Not an `Exception`, so that a trial's own `except Exception` lets it through."""


def overtime(seconds: float) -> str:
    return f"timed out: it ran for more than trial_seconds={seconds:g}"


def attempt(
    evaluator: Evaluator, candidate: Candidate, limit: float | None, watcher: Watcher
) -> Report:
    def evaluate() -> Report:
        try:
            returned = evaluator(candidate)
        except HasSteps:
            return Report(has_steps=True)
        step = returned if isinstance(returned, Step) else Step(returned)
        metrics = _metrics(step.metrics, candidate)
        return Report(metrics, None, step.number, step.state, marks=step.marks, pruned=step.pruned)

    return _timed(evaluate, watcher, limit)


class StepwiseAttempt:
    """A stepwise trial on its worker."""

    def __init__(
        self,
        space: Space,
        evaluator: StepEvaluator,
        order: StepwiseTask,
        limit: float | None,
        watcher: Watcher,
    ) -> None:
        self._watcher = watcher
        self._candidate, self._limit = space.from_genes(order.genes), limit
        if order.storage and order.stored:  # A fault here is not the candidate's.
            state = order.storage.get(order.stored)
            order = replace(order, origin=replace(order.origin, state=state))
        self._steps = self._new_steps(evaluator, order)
        self._step, self._order = order.step, order
        self._spent = order.seconds if order.origin.step == order.step else 0.0

    def _new_steps(self, evaluator: StepEvaluator, order: StepwiseTask) -> Steps:
        with contextlib.closing(evaluator.steps(self._candidate, order.origin)) as steps:
            for number, step in enumerate(steps, order.origin.step + 1):
                if number > order.step:
                    yield step

    @property
    def seconds_left(self) -> float | None:
        return None if self._limit is None else max(self._limit - self._spent, 1e-3)

    def advance(self) -> Report:
        """The next step. If there turns out to be none, the report repeats the last number."""
        report = _timed(self._next, self._watcher, self._limit, self._spent)
        if isinstance(seconds := report.metrics["seconds"], int | float):
            self._spent = seconds
        if (storage := self._order.storage) and report.state is not None:
            with contextlib.suppress(SearchError):  # Then it travels with the report.
                report.stored = storage.put(self._order.origin.trial, report.step, report.state)
                report.state = None
        return report

    def _next(self) -> Report:
        step = next(self._steps, None)
        if step is None:
            return Report(step=self._step, last=True)
        self._step += 1
        metrics = _metrics(step.metrics, self._candidate, stepwise=True)
        metrics.pop("should_checkpoint", None)  # These two are words to Tune, not metrics.
        last = bool(metrics.pop("done", False)) or step.last
        return Report(metrics, None, self._step, step.state, last)

    def close(self) -> None:
        try:
            self._steps.close()
        except Exception:  # Its scores stand, whatever goes wrong as it tidies up.
            traceback.print_exc()


def _timed(
    work: Callable[[], Report], watcher: Watcher, limit: float | None, spent: float = 0.0
) -> Report:
    started = time.perf_counter()
    try:
        with watcher:
            started = time.perf_counter()
            with _alarm(None if limit is None else max(limit - spent, 1e-3)):
                report = work()
    except _Overtime as error:
        report = Report(error=f"{overtime(limit or 0)}\n{_frames(error)}")
    except (InputError, SearchError) as error:
        report = Report(error=str(error))
    except (Exception, SystemExit) as error:
        report = Report(error=describe(error))
    raise_if_interrupted()
    took = spent + time.perf_counter() - started
    if limit is not None and took > limit and not report.error:  # The alarm was not heard.
        report = Report(error=overtime(limit))
    report.metrics.setdefault("seconds", round(took, 6))
    report.reads = watcher.take()
    return report


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}\n{_frames(error)}"[:MOST_ERROR_CHARACTERS]


def _frames(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [f for f in frames if not Path(f.filename).is_relative_to(Path(__file__).parents[1])]
    lines = traceback.format_list(theirs[-20:])
    return "".join(["Traceback (most recent call last):\n", *lines]).rstrip()


@contextlib.contextmanager
def _alarm(seconds: float | None) -> Iterator[None]:
    on_main = threading.current_thread() is threading.main_thread()
    if seconds is None or not on_main or not hasattr(signal, "setitimer"):
        yield
        return

    def ring(*_: Any) -> None:
        raise _Overtime

    before = signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def _metrics(returned: Any, candidate: Candidate, stepwise: bool = False) -> dict[str, Any]:
    if not isinstance(returned, Mapping):
        raise InputError(
            f"the trial returned {str(returned)[:60]}, not a dict of metrics like {{'loss': 0.3}}"
        )
    metrics = {}
    for name, value in flatten(returned).items():
        value = metric_value(value)
        if name not in candidate.values:
            metrics[f"trial/{name}" if name in RESERVED else name] = value
        elif stepwise:  # Such as the learning rate that a schedule has come to.
            metrics[f"trial/{name}"] = value
        elif value != candidate.values[name]:
            raise InputError(f"{name} names both a choice and a metric of the trial; rename one")
    return metrics
