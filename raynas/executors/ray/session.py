"""Finding a Ray, or starting a private one that is quiet, local and gone afterwards."""

import contextlib
import functools
import os
import secrets
import signal
import site
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ray

from raynas.engine.spec import SearchSpec
from raynas.errors import InputError, SearchError, gist
from raynas.executors.ray import address, launcher, reaper, startup
from raynas.executors.ray.cluster import Cluster
from raynas.executors.ray.resources import Node, Resources, for_trial
from raynas.system import ray_internals
from raynas.system.progress import say
from raynas.system.scoped import environment, patched
from raynas.trial import Trial

_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": "CRITICAL"}
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Listen on loopback only, on Linux too.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_kill_idle_workers_interval_ms": "0",  # Those that were started ahead must wait for Tune.
    "RAY_worker_niceness": "0",
}
LONGEST_TEMP = 36  # Ray's socket paths add some 70 bytes, and may not pass 107.


class Ahead(NamedTuple):
    """The workers that a private Ray starts at once, and what they import as they wait.

    They are then ready when Tune is, or when a super-net has been trained.
    """

    workers: int = 0
    modules: tuple[str, ...] = ()

    @classmethod
    def of(cls, search: SearchSpec, trial: Trial, most: float) -> "Ahead":
        with contextlib.suppress(InputError):  # It is raised again, once the nodes are known.
            if trial.workers == 1:
                workers = for_trial(search, trial, most, [_here()]).workers
                own = [type(trial).__module__] if trial.needs_torch else []
                return cls(workers, (f"{__package__}.worker", *own))
        return cls()


def _here() -> Node:
    return Node(*ray_internals.local_cpus_and_gpus())


@contextlib.contextmanager
def connected(cluster: str | None, ahead: Ahead) -> Iterator[Cluster]:
    """Use the program's own Ray if it has one. Otherwise join `cluster`, or start a private Ray."""
    if ray.is_initialized():
        yield Cluster(private=False, joined=False)
    elif cluster is None:
        modules = {launcher.MODULES: ",".join(ahead.modules)}
        with environment(**modules), ray_internals.starting_workers(ahead.workers), private_ray():
            yield Cluster(private=True, joined=False)
    else:
        with _initialized(functools.partial(address.join, cluster, **_QUIET)):
            yield Cluster(private=False, joined=True)


def is_started() -> bool:
    return bool(ray.is_initialized())


def dashboard() -> str | None:
    url = ray_internals.dashboard_address()
    return f"http://{url}" if url and "://" not in url else url


def local_resources(search: SearchSpec, trial: Trial, most: float | None) -> Resources:
    """What a search would get on this machine, without starting Ray."""
    here = _here()
    try:
        return for_trial(search, trial, most, [here])
    except InputError:
        if not address.found(None):
            raise
        return Resources(1, here.cpus, min(here.gpus, 1))  # The cluster may have the rest.


@contextlib.contextmanager
def private_ray(**options: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_started(options))
        except Exception as error:
            say(f"Ray did not start ({gist(error)}). Trying again, and waiting longer")
            try:
                with ray_internals.without_waiting_for_agents():
                    stack.enter_context(_started(options))
            except Exception as error:
                raise SearchError(
                    f"Ray did not start: {gist(error)}. If this machine is busy, or short of "
                    "memory or disk, run the same command when it has room. --inline (in Python, "
                    "inline=True) runs without Ray"
                ) from None
        yield


@contextlib.contextmanager
def _started(options: dict[str, Any]) -> Iterator[None]:
    """One try at starting a private Ray. It leaves no process, whether or not that works."""
    short = None if len(tempfile.gettempdir()) <= LONGEST_TEMP - 16 else "/tmp"
    folder = tempfile.mkdtemp(prefix="raynas-", dir=short)
    # Without this file in its home, Ray asks the clouds' metadata addresses where it is.
    Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    cleaner = subprocess.Popen(
        [sys.executable, "-P", reaper.__file__, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C must not reach it.
    )
    variables = {
        "HOME": folder,
        launcher.HOME: os.path.expanduser("~"),
        "PYTHONUSERBASE": site.getuserbase(),
        reaper.MARK: folder,
        "SPT_NOENV": "1",  # Else Ray's process titles overwrite the mark.
    }

    def start() -> None:
        # Ray keeps the first token it sees for the life of the process, so this one stays.
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        with (
            environment(**variables),
            startup.patient(),
            startup.shielded(),
            ray_internals.without_monitoring(),
        ):
            ray_internals.init_local(folder, include_dashboard=False, **_QUIET, **options)

    try:
        with environment(**_PRIVATE), ray_internals.loopback_only(), _initialized(start):
            yield
    finally:
        cleaner.communicate()


@contextlib.contextmanager
def _initialized(init: Callable[[], None]) -> Iterator[None]:
    """Call `init`, and shut Ray down afterwards. What Ray changes in this process is put back."""
    with ray_internals.keeping_parameters(), patched(sys, "excepthook", sys.excepthook):
        try:
            with _keeping_sigterm(), warnings.catch_warnings(action="ignore"):
                init()
            yield
        finally:
            with _keeping_sigterm():
                ray.shutdown()


@contextlib.contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """`ray.init` sets a handler in Python and one in C++, and `ray.shutdown` resets the latter."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with ray_internals.without_sigterm_handler():
            yield
    finally:
        with contextlib.suppress(ValueError, TypeError):  # Only the main thread can set one.
            signal.signal(signal.SIGTERM, handler)
