"""One evaluation or one step of it, as plain metrics or an error, within a time limit."""

import contextlib
import signal
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from raynas.engine.stepwise_controller import StepwiseTask
from raynas.errors import InputError, SearchError
from raynas.goal import RESERVED
from raynas.plain import flatten, metric_value
from raynas.spaces.candidate import Candidate
from raynas.spaces.space import Space
from raynas.system.scoped import signal_handler
from raynas.system.signals import raise_if_interrupted
from raynas.tracking.reads import Watcher
from raynas.trial import Evaluator, HasSteps, StepEvaluator, Steps
from raynas.trial_result import TrialResult

MOST_ERROR_CHARACTERS = 8000


class _Overtime(BaseException):
    """Not an `Exception`, so that a trial's own `except Exception` lets it through."""


def overtime(seconds: float) -> str:
    return f"timed out: it ran for more than trial_seconds={seconds:g}"


def attempt(
    evaluator: Evaluator, candidate: Candidate, limit: float | None, watcher: Watcher
) -> TrialResult:
    """Score a candidate. An exception or a time-out becomes the result's `error`."""

    def evaluate() -> TrialResult:
        try:
            returned = evaluator(candidate)
        except HasSteps:
            return TrialResult({}, has_steps=True)
        step = returned if isinstance(returned, TrialResult) else TrialResult(returned)
        return _checked(step, candidate)

    return _timed(evaluate, watcher, limit)


class StepwiseAttempt:
    """Runs a stepwise trial on its worker, one step for each call of `advance`."""

    def __init__(
        self,
        space: Space,
        evaluator: StepEvaluator,
        task: StepwiseTask,
        limit: float | None,
        watcher: Watcher,
    ) -> None:
        self._watcher = watcher
        self._candidate, self._limit = space.from_genes(task.genes, task.repeat), limit
        if task.storage and task.stored:  # A fault here is not the candidate's.
            state = task.storage.get(task.stored)
            task = replace(task, origin=replace(task.origin, state=state))
        self._steps = self._new_steps(evaluator, task)
        self._step, self._task = task.step, task
        self._spent = task.seconds if task.origin.step == task.step else 0.0

    def _new_steps(self, evaluator: StepEvaluator, task: StepwiseTask) -> Steps:
        with contextlib.closing(evaluator.steps(self._candidate, task.origin)) as steps:
            for number, step in enumerate(steps, task.origin.step + 1):
                if number > task.step:
                    yield step

    @property
    def seconds_left(self) -> float | None:
        return None if self._limit is None else max(self._limit - self._spent, 1e-3)

    def advance(self) -> TrialResult:
        """The next step. If there turns out to be none, the result repeats the last number."""
        result = _timed(self._next, self._watcher, self._limit, self._spent)
        if isinstance(seconds := result.metrics["seconds"], int | float):
            self._spent = seconds
        if (storage := self._task.storage) and result.state is not None:
            with contextlib.suppress(SearchError):  # Then the state is sent with the result.
                result.checkpoint = storage.put(self._task.origin.trial, result.step, result.state)
                result.state = None
        return result

    def _next(self) -> TrialResult:
        step = next(self._steps, None)
        if step is None:
            return TrialResult({}, step=self._step, last=True)
        self._step += 1
        step = _checked(step, self._candidate, stepwise=True)
        step.metrics.pop("should_checkpoint", None)  # These two are flags for Tune, not metrics.
        last = bool(step.metrics.pop("done", False)) or step.last
        return replace(step, last=last, step=self._step)

    def close(self) -> None:
        try:
            self._steps.close()
        except Exception:  # Its scores stand, whatever goes wrong as it tidies up.
            traceback.print_exc()


def _timed(
    work: Callable[[], TrialResult], watcher: Watcher, limit: float | None, spent: float = 0.0
) -> TrialResult:
    started = time.perf_counter()
    try:
        with watcher:
            started = time.perf_counter()
            with _alarm(None if limit is None else max(limit - spent, 1e-3)):
                result = work()
    except _Overtime as error:
        result = TrialResult({}, error=f"{overtime(limit or 0)}\n{_frames(error)}")
    except (InputError, SearchError) as error:
        result = TrialResult({}, error=str(error))
    except (Exception, SystemExit) as error:
        result = TrialResult({}, error=describe(error))
    raise_if_interrupted()
    took = spent + time.perf_counter() - started
    if limit is not None and took > limit and not result.error:  # The alarm could not interrupt it.
        result = TrialResult({}, error=overtime(limit))
    result.metrics.setdefault("seconds", round(took, 6))
    result.reads = watcher.take()
    return result


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}\n{_frames(error)}"[:MOST_ERROR_CHARACTERS]


def _frames(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [f for f in frames if not Path(f.filename).is_relative_to(Path(__file__).parents[1])]
    lines = traceback.format_list(theirs[-20:])
    return "".join(["Traceback (most recent call last):\n", *lines]).rstrip()


@contextlib.contextmanager
def _alarm(seconds: float | None) -> Iterator[None]:
    if seconds is None or not hasattr(signal, "setitimer"):
        yield
        return

    def ring(*_: Any) -> None:
        raise _Overtime

    with signal_handler(signal.SIGALRM, ring) as is_handled, contextlib.ExitStack() as stack:
        if is_handled:
            stack.callback(signal.setitimer, signal.ITIMER_REAL, 0)
            signal.setitimer(signal.ITIMER_REAL, seconds)
        yield


def _checked(step: TrialResult, candidate: Candidate, stepwise: bool = False) -> TrialResult:
    """A copy, as an evaluator may cache its own, with the metrics as a row holds them."""
    returned = step.metrics
    objects = {name: kind for name, kind in step.objects.items() if name not in candidate.values}
    if not isinstance(returned, Mapping):
        raise InputError(
            f"the trial returned {str(returned)[:60]}, not a dict of metrics like {{'loss': 0.3}}"
        )
    metrics = {}
    for name, value in flatten(returned).items():
        value = metric_value(value)
        if name in objects:
            continue
        if name not in candidate.values:
            metrics[f"trial/{name}" if name in RESERVED else name] = value
        elif stepwise:  # Such as the learning rate that a schedule has come to.
            metrics[f"trial/{name}"] = value
        elif value != candidate.values[name]:
            raise InputError(f"{name} names both a choice and a metric of the trial; rename one")
    return replace(step, metrics=metrics, objects=objects)
