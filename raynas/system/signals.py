"""Making SIGTERM and SIGHUP end a run as Ctrl-C does."""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

# `timeout`, systemd and a closing terminal each send two signals. The second must not interrupt
# the writing of results.
REPEAT_SECONDS = 30.0

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_interrupted: list[bool] = []  # Holds an item from an interruption until the run has ended.


def _interrupt(*_: Any) -> None:
    _interrupted.append(True)
    raise KeyboardInterrupt


def raise_if_interrupted() -> None:
    """A trial may catch the interruption, as scikit-learn's MLP does, and return half trained."""
    if _interrupted:
        raise KeyboardInterrupt


class _Interrupter:
    """A signal handler that raises `KeyboardInterrupt`."""

    def __init__(self, number: int, seen: list[float]) -> None:
        before = signal.getsignal(number)
        self.original: Any = before.original if isinstance(before, _Interrupter) else before
        self._on_ctrl_c, self._seen = signal.getsignal(signal.SIGINT), seen

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if time.monotonic() < max(self._seen, default=-math.inf) + REPEAT_SECONDS:
            return
        self._seen.append(time.monotonic())
        _detach_closed_terminal()
        # While Tune runs, a handler of Ctrl-C puts the interruption off until a safe moment.
        handler = signal.getsignal(signal.SIGINT)
        if handler is self._on_ctrl_c or not callable(handler):
            _interrupt()
            return
        handler(signal.SIGINT, frame)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Within it SIGTERM raises `KeyboardInterrupt`, and so does SIGHUP unless it is ignored.

    Python lets only the main thread handle signals, so on others it does nothing.
    """
    seen: list[float] = []
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(_interrupted.clear)
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                stack.callback(signal.signal, signal.SIGINT, signal.default_int_handler)
                signal.signal(signal.SIGINT, _interrupt)
            for number in _SIGNALS:
                before = signal.getsignal(number)
                if number == signal.SIGTERM or before != signal.SIG_IGN:  # As under nohup.
                    stack.callback(signal.signal, number, before or signal.SIG_DFL)
                    signal.signal(number, _Interrupter(number, seen))
        yield


def _detach_closed_terminal() -> None:
    """Printing to a terminal that has closed raises an error, which would hide the interruption."""
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def _restore_in_child() -> None:
    """A trial's `multiprocessing.Pool` ends its processes with SIGTERM, and expects them to die."""
    for number in _SIGNALS:
        if isinstance(handler := signal.getsignal(number), _Interrupter):
            signal.signal(number, handler.original or signal.SIG_DFL)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_in_child)
