"""A program in a process group of its own, which ends with its trial however that ends."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Generator, Mapping, Sequence

from raynas.errors import InputError, SearchError

GRACE_SECONDS = 1.0  # From SIGTERM to SIGKILL.
KEPT_LINES, KEPT_CHARACTERS = 20, 300  # Of the standard error, for a failure.
# It kills the group once its input closes, as when the worker is killed. It is no child of the
# worker's, as Ray kills those first.
_WATCHDOG = 'exec 3<&0; (trap "" TERM HUP; read _ <&3; kill -s KILL -- "-$0") &'


def lines_of(arguments: Sequence[str], variables: Mapping[str, str]) -> Generator[str, None, None]:
    """What the program prints, as it does. It is an error if its exit status is not 0."""
    if os.name != "posix":
        raise InputError("Command needs process groups, which Linux and macOS have")
    try:
        process = subprocess.Popen(
            arguments,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, **variables},
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        raise InputError(f"cannot run {arguments[0]}: {error.strerror}") from None
    errors: deque[str] = deque(maxlen=KEPT_LINES)
    threads = [
        threading.Thread(target=_relay, args=(process, errors), daemon=True),
        # What the program leaves running would keep its output open.
        threading.Thread(target=_end_group_after, args=(process,), daemon=True),
    ]
    with process, contextlib.ExitStack() as stack:
        try:
            watchdog = ["sh", "-c", _WATCHDOG, str(process.pid)]
            stack.enter_context(
                subprocess.Popen(watchdog, stdin=subprocess.PIPE, start_new_session=True)
            )
            for thread in threads:
                thread.start()
            for line in process.stdout or ():
                print(line, end="")
                yield line
            for thread in threads:
                thread.join()
        finally:
            _stop(process)
    if process.returncode:
        raise SearchError(_failure(process.returncode, list(errors)))


def _relay(process: subprocess.Popen[str], errors: deque[str]) -> None:
    with contextlib.suppress(ValueError):  # The pipe is closed if the trial is stopped.
        for line in process.stderr or ():
            sys.stderr.write(line)
            if line.strip():
                errors.append(line.rstrip()[:KEPT_CHARACTERS])


def _end_group_after(process: subprocess.Popen[str]) -> None:
    process.wait()
    _signal(process, signal.SIGKILL)


def _stop(process: subprocess.Popen[str]) -> None:
    _signal(process, signal.SIGTERM)
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
    finally:
        _signal(process, signal.SIGKILL)


def _signal(process: subprocess.Popen[str], number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # The group has ended.
        os.killpg(process.pid, number)


def _failure(status: int, errors: list[str]) -> str:
    how = f"exited with status {status}" if status > 0 else f"was ended by signal {-status}"
    if not errors:
        return f"the program {how}, and printed no error"
    return "\n".join([f"the program {how}: {errors[-1]}", "Its standard error ends with:", *errors])
