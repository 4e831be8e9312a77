"""`SavedTimings`: timings that outlast an interruption."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from time import monotonic
from typing import Any

from raynas.tracking.fingerprint import digest


class SavedTimings:
    """Appends each timing to a file of JSON lines, and gives those of an earlier try from there.

    `about` is all that they depend on. Without a path, they are only kept in memory.
    """

    def __init__(self, path: Path | None, about: Any = None) -> None:
        self._path, self._about = path, about
        self._known: dict[str, tuple[Any, float]] = {}
        self.seconds = 0.0  # What the timings given so far have taken, in whichever try.
        self.reused = 0  # How many of them came from the file.
        self._earlier: dict[str, tuple[Any, float]] = {}
        for line in path.read_bytes().splitlines() if path and path.exists() else ():
            with contextlib.suppress(ValueError, TypeError):  # A kill may have torn it.
                key, value, seconds = json.loads(line)
                self._earlier[key] = value, float(seconds)

    def of(self, subject: Any, measure: Callable[[], Any]) -> Any:
        key = digest([self._about, subject])
        if key not in self._known:
            self.reused += key in self._earlier
            self._known[key] = self._earlier.get(key) or self._measured(key, measure)
            self.seconds += self._known[key][1]
        return self._known[key][0]

    def _measured(self, key: str, measure: Callable[[], Any]) -> tuple[Any, float]:
        started, value = monotonic(), measure()
        seconds = monotonic() - started
        if self._path:
            with self._path.open("a") as file:
                file.write("\n" + json.dumps([key, value, seconds]))
        return value, seconds

    def discard(self) -> None:
        """Delete the file, once its timings are recorded elsewhere."""
        if self._path:
            self._path.unlink(missing_ok=True)
