"""Changes to how `ray.init` starts a private Ray, for which it has no arguments."""

import contextlib
import os
import signal
import time
from collections.abc import Iterator
from typing import Any

import psutil

from raynas.executors.ray import launcher
from raynas.system import ray_internals
from raynas.system.scoped import environment

WAIT_SECONDS = 120  # For each of Ray's processes. Ray's own limits are 20 to 60 s.


@contextlib.contextmanager
def patient() -> Iterator[None]:
    """Wait longer for each process. Limits that the user has set stand."""
    limits = {
        "RAY_gcs_server_port_wait_time_s": WAIT_SECONDS,
        "RAY_raylet_start_wait_time_s": WAIT_SECONDS,
        "RAY_agent_register_timeout_ms": WAIT_SECONDS * 1000,
        "RAY_worker_register_timeout_seconds": WAIT_SECONDS * 5,
    }
    unset = {name: str(value) for name, value in limits.items() if name not in os.environ}
    with environment(**unset), ray_internals.wrapping_node_lookup(_wait_for_node):
        yield


def _wait_for_node(get_node: Any, *arguments: Any) -> Any:
    """Ray asks again after a `RuntimeError`, for a fixed 30 s, whether or not its raylet lives."""
    deadline = time.monotonic() + WAIT_SECONDS
    while True:
        with contextlib.suppress(RuntimeError):
            if ray_internals.has_node(arguments[0]):
                return get_node(*arguments)
        if not _has_raylet():
            raise ChildProcessError("its raylet process ended")
        if time.monotonic() > deadline:
            raise TimeoutError(f"its raylet process did not answer in {WAIT_SECONDS} s")
        time.sleep(0.02)


def _has_raylet() -> bool:
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if child.name().startswith("raylet") and child.status() != psutil.STATUS_ZOMBIE:
                return True
    return False


@contextlib.contextmanager
def shielded() -> Iterator[None]:
    """Keep Ray up through the signals that end the driver, which needs it to stop in order.

    Slurm and systemd signal every process, and `timeout` and a closing terminal a whole group. If
    the raylet ends, Ray ends the driver at once, with no tables written.
    """
    if os.name != "posix":
        yield
        return
    with (
        ray_internals.wrapping_popen(_start_with_signals_blocked),
        ray_internals.with_worker_script(launcher.__file__, launcher.RAYS_SCRIPT),
    ):
        yield


def _start_with_signals_blocked(popen: Any, /, *arguments: Any, **options: Any) -> Any:
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGHUP})
    try:
        process = popen(*arguments, **options)  # It inherits the mask.
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    process.terminate = process.kill  # Or `ray.shutdown` would wait a second for each.
    return process
