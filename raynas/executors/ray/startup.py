"""Changes to how `ray.init` starts a private Ray, for which it has no arguments."""

import contextlib
import functools
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import psutil
from ray._private import services
from ray._private.node import Node
from ray._raylet import persist_port  # type: ignore[attr-defined]

from raynas.executors.ray import launcher
from raynas.system.scoped import environment

WAIT_SECONDS = 120  # For each of Ray's processes. Ray's own limits are 20 to 60 s.
_AGENT_PORTS = (
    "metrics_agent_port",
    "metrics_export_port",
    "dashboard_agent_listen_port",
    "runtime_env_agent_port",
)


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
    waiting = functools.partial(_wait_for_node, services.get_node)
    with environment(**unset), mock.patch.object(services, "get_node", waiting):
        yield


def _wait_for_node(get_node: Any, *arguments: Any) -> Any:
    """Ray asks again after a `RuntimeError`, for a fixed 30 s, whether or not its raylet lives."""
    deadline = time.monotonic() + WAIT_SECONDS
    while True:
        with contextlib.suppress(RuntimeError):
            return get_node(*arguments)
        if not _has_raylet():
            raise ChildProcessError("its raylet process ended")
        if time.monotonic() > deadline:
            raise TimeoutError(f"its raylet process did not answer in {WAIT_SECONDS} s")
        time.sleep(0.05)


def _has_raylet() -> bool:
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if child.name().startswith("raylet") and child.status() != psutil.STATUS_ZOMBIE:
                return True
    return False


@contextlib.contextmanager
def without_waiting_for_agents() -> Iterator[None]:
    """The raylet aborts unless its agents report their ports within a fixed 15 s.

    Given the ports, it does not wait. Another program may take one first, so this is a fallback.
    """
    start_raylet = Node.start_raylet

    def start(node: Any, *arguments: Any, **options: Any) -> Any:
        servers = [socket.create_server(("127.0.0.1", 0)) for _ in _AGENT_PORTS]
        for name, server in zip(_AGENT_PORTS, servers, strict=True):
            with server:
                port = server.getsockname()[1]
            setattr(node._ray_params, name, port)
            persist_port(node.get_session_dir_path(), node.node_id, name, port)
        return start_raylet(node, *arguments, **options)

    with mock.patch.object(Node, "start_raylet", start):
        yield


@contextlib.contextmanager
def shielded() -> Iterator[None]:
    """Keep Ray up through the signals that end the driver, which needs it to stop in order.

    Slurm and systemd signal every process, and `timeout` and a closing terminal a whole group. If
    the raylet ends, Ray ends the driver at once, with no tables written.
    """
    if sys.platform == "win32":
        yield
        return
    popen, start_raylet = services.ConsolePopen, Node.start_raylet

    def start_process(*arguments: Any, **options: Any) -> Any:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGHUP})
        try:
            process: Any = popen(*arguments, **options)  # It inherits the mask.
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        process.terminate = process.kill  # Or `ray.shutdown` would wait a second for each.
        return process

    def start(node: Any, *arguments: Any, **options: Any) -> Any:
        node._ray_params.setup_worker_path = launcher.__file__
        return start_raylet(node, *arguments, **options)

    with (
        mock.patch.object(services, "ConsolePopen", start_process),
        mock.patch.object(Node, "start_raylet", start),
    ):
        yield
