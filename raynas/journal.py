"""The journal: one JSON line for each event of a run, and the only source of truth."""

import json
import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raynas.errors import InputError, SearchError
from raynas.goal import Goal, Row

Event = dict[str, Any]

SYNC_SECONDS = 1.0  # A kill loses no line; a power cut loses those of the last second or so.


@dataclass
class History:
    """What the events add up to."""

    goal: Goal | None = None
    in_arch: list[str] = field(default_factory=list)  # The choices that the text form covers.
    results: list[Event] = field(default_factory=list)
    elapsed: float = 0.0
    reason: str | None = None

    def apply(self, event: Event) -> None:
        match event["event"]:
            case "start":
                self.goal, self.reason = Goal(**event["goal"]), None
                self.in_arch = event["in_arch"]
                if event.get("afresh"):
                    self.results, self.elapsed = [], 0.0
            case "result":
                if not type(event["choices"]) is type(event["metrics"]) is dict:
                    raise TypeError
                self.results.append(event)
            case "costs":
                self.results[event["row"]]["metrics"].update(event["metrics"])
            case "stop":
                self.reason = event["reason"]
        self.elapsed = max(self.elapsed, event.get("elapsed", 0.0))

    def rows(self, goal: Goal | None = None) -> list[Row]:
        """Statuses follow from the goal, so other limits give old results new ones."""
        goal = goal or self.goal or Goal()
        return [row_of(result, goal) for result in self.results]

    @property
    def has_scores(self) -> bool:
        goal = self.goal or Goal()
        return any(not (r.get("error") or goal.flaw(r["metrics"])) for r in self.results)


def row_of(result: Event, goal: Goal) -> Row:
    row = {"arch": result["arch"]} if "arch" in result else {}
    row |= result["choices"]
    row |= result["metrics"]
    row["status"], error = goal.status(result["metrics"], result.get("error"))
    if error:
        row["error"] = error
    return row


def read(path: Path) -> tuple[History, int]:
    """The history, and the bytes that hold it. Only a torn last line is passed over."""
    history, size, decode = History(), 0, json.JSONDecoder().decode
    if not path.exists():
        return history, size
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    history.apply(decode(line.decode("utf-8-sig" if number == 1 else "utf-8")))
            except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
                if not line.endswith(b"\n") or not file.read().strip():
                    break
                raise InputError(
                    f"{path}, line {number}, is damaged. Mend or delete that line to go on"
                ) from None
            size += len(line)
    return history, size


class Journal:
    """The one writer."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.history, size = read(path)
        self._file = path.open("ab+", buffering=0)
        self._file.truncate(size)
        self._file.seek(max(size - 1, 0))
        self._unfinished_line = self._file.read(1) not in (b"", b"\n")
        self._size, self._synced = size, time.monotonic()

    def write(self, event: Event) -> None:
        line = b"\n" * self._unfinished_line + json.dumps(event, allow_nan=False).encode() + b"\n"
        try:
            written = 0
            while written < len(line):
                written += self._file.write(line[written:])
            if time.monotonic() > self._synced + SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()
        except OSError as error:
            self._file.truncate(self._size)
            raise SearchError(
                f"cannot write {self.path}: {error.strerror}. The {len(self.history.results):,} "
                "results so far are safe, and the same command goes on from them"
            ) from None
        self._size, self._unfinished_line = self._size + len(line), False
        self.history.apply(event)

    def close(self) -> None:
        with self._file:
            os.fsync(self._file.fileno())
