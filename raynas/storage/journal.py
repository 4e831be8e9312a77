"""The journal: one JSON line for each event of a run, and the only source of truth."""

import json
import math
import os
import time
from pathlib import Path
from typing import Any

from raynas.errors import InputError, SearchError
from raynas.storage.history import History
from raynas.storage.schema import NUMBER, fits
from raynas.trial_result import Event, TrialResult

SYNC_SECONDS = 1.0  # A kill loses no line; a power cut loses those of the last second or so.

_LIMITS, _TRIAL = {str: NUMBER}, {"trial": int, "step": int}
_GOAL = {"maximize": [str], "minimize": [str], "at_most": _LIMITS, "at_least": _LIMITS}
_SCHEDULE = [{**_TRIAL, "choices": dict}]
_SCORED = {"choices": dict, "metrics": dict}
_COPY = {**_TRIAL, **_SCORED, "schedule": _SCHEDULE, "checkpoint": str, "saved": int}
_LATENCY = {"digest": str, "setting": str, "device": str, "local": bool, "check": str}
EVENTS: dict[str, Any] = {
    "start": {"goal": _GOAL, "in_arch": [str], "outside?": [int]}
    | {"original?": str, "baselines?": [str], "repeats?": int, "rungs?": int},
    "stale": {"trials?": str},
    "begin": {"trial": int, "choices": dict, "replaces?": int, "repeat?": int},
    "step": {**_TRIAL, "metrics": dict, "checkpoint?": str, "correct?": {str: str}},
    "exploit": {"copies": [_COPY]},
    "result": _SCORED
    | dict.fromkeys(["arch?", "error?", "checkpoint?", "marks?", "divergences?", "folder?"], str)
    | dict.fromkeys(["worker?", "trial?", "step?", "replaces?"], int)
    | {"schedule?": _SCHEDULE, "correct?": {str: str}, "carried?": [str]}
    | {"prior?": str, "draws?": {str: dict}},
    "tested": {"row": int, "split": str, "metrics": dict, "correct?": str},
    "costs": {"row": int, "metrics": {str: NUMBER}},
    "latencies": {"of": {str: _LATENCY | {"original?": str}}},
    "measured": {"arch": str, "metrics": {str: NUMBER}},
    "finalists": {"of": (None, str), "choices": [dict]}
    | {"is_open?": bool, "after?": [str], "counts?": [int]},
    "stop": {"reason": str, "unfinished?": [_SCORED | _TRIAL]},
}


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"the journal holds null in place of {text}")
    return number


_decode = json.JSONDecoder(parse_float=_finite, parse_constant=_finite).decode


def read(path: Path, history: History | None = None, size: int = 0) -> tuple[History, int]:
    """The history, and the bytes that hold it. Only a torn last line is passed over.

    Given what an earlier call returned, it goes on from there.
    """
    history = history or History()
    if not path.exists():
        return history, size
    with path.open("rb") as file:
        file.seek(size)
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    event = _decode(line.decode("utf-8-sig" if number == 1 else "utf-8"))
                    if not fits(event, EVENTS[event["event"]]):
                        raise ValueError
                    history.apply(event)
            except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
                is_last = not line.endswith(b"\n") or not file.read().strip()
                if is_last and line.count(b'{"event"') < 2:  # Else an editor has joined lines.
                    break
                raise InputError(
                    f"{path}, line {number}, is damaged. Each line must be one event, in UTF-8. "
                    "Mend or delete that line to go on"
                ) from None
            size += len(line)
    history.settle()
    return history, size


class Journal:
    """Appends events to the file, and keeps `history` up to date. A run has one writer."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.history, size = read(path)
        self._file = path.open("ab+", buffering=0)
        self._file.truncate(size)
        self._file.seek(max(size - 1, 0))
        self._unfinished_line = self._file.read(1) not in (b"", b"\n")
        self._size, self._synced = size, time.monotonic()

    def write(self, event: Event) -> None:
        self._append(event)
        self.history.apply(event)

    def write_result(self, result: TrialResult, finish: str | None) -> None:
        """As `write`, and the history gets this very object."""
        self._append(result.to_event() | ({"finish": finish} if finish else {}))
        self.history.part(finish).add(result)

    def _append(self, event: Event) -> None:
        line = json.dumps(event, allow_nan=False).encode() + b"\n"
        if self._unfinished_line:
            line = b"\n" + line
        try:
            written = 0
            while written < len(line):
                written += self._file.write(line[written:])
            if time.monotonic() > self._synced + SYNC_SECONDS:
                self.sync()
        except OSError as error:
            self._file.truncate(self._size)
            raise SearchError(
                f"cannot write {self.path}: {error.strerror}. The {len(self.history.results):,} "
                "results so far are safe, and the same command goes on from them"
            ) from None
        self._size, self._unfinished_line = self._size + len(line), False

    def sync(self) -> None:
        os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    def close(self) -> None:
        with self._file:
            self.sync()
