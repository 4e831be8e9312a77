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
from typing import Any

import ray

from raynas.engine.spec import SearchSpec
from raynas.errors import InputError, SearchError, gist
from raynas.executors.ray import address, reaper, startup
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
    # Tune's actors cannot use the workers that Ray starts ahead.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",
}
LONGEST_TEMP = 36  # Ray's socket paths add some 70 bytes, and may not pass 107.


@contextlib.contextmanager
def connected(cluster: str | None) -> Iterator[Cluster]:
    """Use the program's own Ray if it has one. Otherwise join `cluster`, or start a private Ray."""
    if ray.is_initialized():
        yield Cluster(private=False, joined=False)
    elif cluster is None:
        with private_ray():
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
    here = Node(*ray_internals.local_cpus_and_gpus())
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
        "RAYNAS_HOME": os.path.expanduser("~"),  # Workers put the real one back.
        "PYTHONUSERBASE": site.getuserbase(),
        reaper.MARK: folder,
        "SPT_NOENV": "1",  # Else Ray's process titles overwrite the mark.
    }

    def start() -> None:
        # Ray keeps the first token it sees for the life of the process, so this one stays.
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        with environment(**variables), startup.patient(), startup.shielded():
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
