"""What a run is doing at this moment, which `raynas watch` reads from `activity.json`."""

import contextlib
import contextvars
import json
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raynas.system.files import replacing

WRITE_SECONDS = 1.0
STALE_SECONDS = 30


@dataclass
class Activity:
    """A run's phase, its progress, what it waits for, and what each worker is doing."""

    phase: str | None = "Starting"
    progress: str = ""
    waiting: str | None = None
    _workers: dict[str, tuple[str, object, float]] = field(default_factory=dict)

    def busy(self, worker: str, node: str, doing: object) -> None:
        """`doing` is None for an idle worker. It becomes text only if it is ever written."""
        self._workers[worker] = node, doing, time.time()

    def leave(self, worker: str) -> None:
        self._workers.pop(worker, None)

    def begin(self, phase: str | None) -> None:
        self.phase, self.progress, self.waiting, self._workers = phase, "", None, {}

    def write(self, path: Path) -> None:
        workers = [
            {"name": name, "node": node, "doing": None if doing is None else str(doing), "since": t}
            for name, (node, doing, t) in self._workers.copy().items()
        ]
        state = {"time": time.time(), "phase": self.phase, "progress": self.progress}
        with contextlib.suppress(OSError), replacing(path) as draft:  # No run depends on it.
            draft.write_text(json.dumps(state | {"waiting": self.waiting, "workers": workers}))


_current: contextvars.ContextVar[Activity] = contextvars.ContextVar("activity")


def current() -> Activity:
    """The activity of the run that is under way, or else one that nobody reads."""
    return _current.get(None) or Activity()


@contextlib.contextmanager
def published(path: Path) -> Iterator[None]:
    """Write the current activity to `path` from a thread, which goes on during a long step."""
    activity, over = Activity(), threading.Event()

    def keep_writing() -> None:
        while not over.wait(WRITE_SECONDS):
            activity.write(path)

    thread, token = threading.Thread(target=keep_writing, daemon=True), _current.set(activity)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
        _current.reset(token)
        activity.begin(None)
        activity.write(path)


def read(path: Path) -> dict[str, Any] | None:
    """With ages in place of times, as the browser's clock may differ from the run's."""
    try:
        content, now = json.loads(path.read_bytes()), time.time()
        workers = [
            {key: worker.get(key) for key in ("name", "node", "doing")}
            | {"seconds": max(round(now - (worker.get("since") or now)), 0)}
            for worker in content.get("workers") or ()
        ]
        age = round(now - content["time"])
    except (OSError, ValueError, TypeError, LookupError, AttributeError, OverflowError):
        return None
    if content.get("phase") is None:
        return {"state": "ended"}
    if age > STALE_SECONDS:
        return {"state": "stale", "seconds": age}
    texts = {key: content.get(key) for key in ("phase", "progress", "waiting")}
    return {"state": "running", **texts, "workers": workers}
