"""Progress, on standard error: a bar in a terminal, and a line now and then in a log."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, Self

from raynas.system import activity

LOG_SECONDS = 15.0


def say(message: str) -> None:
    print(_ticker.erased() + message, file=sys.stderr, flush=True)


class _Ticker:
    """Counts the seconds on a terminal's last line, while there is no bar and nothing is said."""

    def __init__(self) -> None:
        self.since: float | None = time.monotonic()  # None: there is a bar.
        self._is_shown = False

    def erased(self) -> str:
        """What to print before other text."""
        was_shown, self._is_shown = self._is_shown, False
        self.since = self.since and time.monotonic()
        return "\x1b[K" if was_shown else ""

    def run(self, terminal: int, stopped: threading.Event) -> None:
        with contextlib.suppress(OSError):  # The terminal has closed.
            while not stopped.wait(0.5):
                if (since := self.since) and (seconds := time.monotonic() - since) >= 1:
                    self._is_shown = True
                    os.write(terminal, f"{seconds:.0f} s\r".encode())
            os.write(terminal, self.erased().encode())


_ticker = _Ticker()


@contextlib.contextmanager
def ticking(is_wanted: bool) -> Iterator[None]:
    if not (is_wanted and sys.stderr.isatty()):
        yield
        return
    stopped = threading.Event()
    thread = threading.Thread(target=_ticker.run, args=(sys.stderr.fileno(), stopped), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


def waiting(message: str | None) -> None:
    """Print once what the run waits for, and show it in the bar. None clears it."""
    now = activity.current()
    if message and message != now.waiting:
        say(message)
    now.waiting = message


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"


class Bar:
    """The progress of one phase, which it also publishes as the run's activity."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._start: tuple[float, float] | None = None
        self._logged = time.monotonic()
        self._live: Any = None
        self._activity = activity.current()

    def __enter__(self) -> Self:
        self._activity.begin(self._title)
        if sys.stderr.isatty():
            from rich import progress
            from rich.console import Console

            self._live = progress.Progress(
                progress.TextColumn(self._title),
                progress.BarColumn(bar_width=16),
                progress.TextColumn("{task.description}", markup=False),
                console=Console(stderr=True),
                transient=True,
                redirect_stdout=False,
                refresh_per_second=4,
            )
            self._task = self._live.add_task("starting", total=None)
            self._live.start()
            _ticker.since = None
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()
            _ticker.since = time.monotonic()

    def show(self, share: float | None, position: str, note: str = "") -> None:
        """`share` is the part that is done, where the end is known."""
        now, parts = time.monotonic(), [position]
        if share is not None:
            self._start = self._start or (now, share)
            if share > self._start[1]:
                pace = (now - self._start[0]) / (share - self._start[1])
                parts.append(f"{duration(pace * max(1 - share, 0))} left")
        text = self._activity.progress = ", ".join([*parts, note] if note else parts)
        if self._activity.waiting:
            text += f". {self._activity.waiting}"
        if self._live:
            total = None if share is None else 1
            self._live.update(self._task, description=text, completed=share or 0, total=total)
        elif now > self._logged + LOG_SECONDS:
            self._logged = now
            say(f"{self._title}: {text}")
