"""One evaluation, from a candidate to plain metrics or an error, within a time limit."""

import contextlib
import signal
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raynas.errors import InputError
from raynas.goal import RESERVED
from raynas.plain import flatten, metric_value
from raynas.spaces.space import Candidate
from raynas.trial import Evaluator

MOST_ERROR_CHARACTERS = 8000


@dataclass
class Report:
    metrics: dict[str, Any] = field(default_factory=dict)
    error: str | None = None  # The cause on its first line, then any traceback.


class _Overtime(BaseException):
    """Not an `Exception`, so that a trial's own `except Exception` lets it through."""


def overtime(seconds: float) -> str:
    return f"timed out: it ran for more than trial_seconds={seconds:g}"


def attempt(evaluator: Evaluator, candidate: Candidate, seconds: float | None) -> Report:
    started = time.perf_counter()
    report = Report()
    try:
        with _alarm(seconds):
            returned = evaluator(candidate)
        report.metrics = _metrics(returned, candidate)
    except _Overtime as error:
        report.error = f"{overtime(seconds or 0)}\n{_frames(error)}"
    except InputError as error:
        report.error = str(error)
    except (Exception, SystemExit) as error:
        report.error = describe(error)
    took = time.perf_counter() - started
    if seconds is not None and took > seconds and not report.error:  # The alarm was not heard.
        report = Report(error=overtime(seconds))
    report.metrics.setdefault("seconds", round(took, 6))
    return report


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}\n{_frames(error)}"[:MOST_ERROR_CHARACTERS]


def _frames(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [f for f in frames if not Path(f.filename).is_relative_to(Path(__file__).parent)]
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


def _metrics(returned: Any, candidate: Candidate) -> dict[str, Any]:
    if not isinstance(returned, Mapping):
        raise InputError(
            f"the trial returned {str(returned)[:60]}, not a dict of metrics like {{'loss': 0.3}}"
        )
    metrics = {}
    for name, value in flatten(returned).items():
        value = metric_value(value)
        if name not in candidate.values:
            metrics[f"trial/{name}" if name in RESERVED else name] = value
        elif value != candidate.values[name]:
            raise InputError(f"{name} names both a choice and a metric of the trial; rename one")
    return metrics
