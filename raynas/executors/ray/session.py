"""Finding a Ray, or starting a private one that is quiet, local and gone afterwards."""

import contextlib
import os
import secrets
import signal
import site
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private import ray_constants

from raynas.engine.spec import SearchSpec
from raynas.errors import InputError, SearchError, gist
from raynas.executors.ray import address, reaper, startup
from raynas.executors.ray.cluster import Cluster
from raynas.executors.resources import Node, Resources, for_trial
from raynas.system.progress import say
from raynas.system.scoped import environment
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
_IMPATIENT = {"RAY_gcs_server_port_wait_time_s": "1"}  # One try at joining, not twenty.
LONGEST_TEMP = 36  # Ray's socket paths add some 70 bytes, and may not pass 107.


@contextlib.contextmanager
def connected(cluster: str | None) -> Iterator[Cluster]:
    """Use the Ray that the program has started and leave it running, or else see to one."""
    if ray.is_initialized():
        yield Cluster(private=False, joined=False)
    elif cluster is None:
        with private_ray():
            yield Cluster(private=True, joined=False)
    else:
        with _left_as_found():
            with (
                environment(**_IMPATIENT),
                _keeping_sigterm(),
                warnings.catch_warnings(action="ignore"),
            ):
                address.join(cluster, **_QUIET)
            try:
                yield Cluster(private=False, joined=True)
            finally:
                with _keeping_sigterm():
                    ray.shutdown()


def is_started() -> bool:
    return bool(ray.is_initialized())


def dashboard() -> str | None:
    url = ray._private.worker.global_worker.node.webui_url
    return url and (url if "://" in url else f"http://{url}")


def local_resources(search: SearchSpec, trial: Trial, most: float | None) -> Resources:
    """What a search would get on this machine, without starting Ray."""
    from ray._private.accelerators import NvidiaGPUAcceleratorManager as Gpus
    from ray._private.utils import get_num_cpus

    visible = Gpus.get_current_process_visible_accelerator_ids()
    gpus = Gpus.get_current_node_num_accelerators()
    gpus = gpus if visible is None else min(gpus, len(visible))
    here = Node(get_num_cpus(), gpus)
    try:
        return for_trial(search, trial, most, [here])
    except InputError:
        if not address.found(None):
            raise
        return Resources(1, here.cpus, min(gpus, 1))  # The cluster may have what this node lacks.


@contextlib.contextmanager
def private_ray(**options: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_started(options))
        except Exception as error:
            say(f"Ray did not start ({gist(error)}). Trying again, and waiting longer")
            try:
                with startup.without_waiting_for_agents():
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
    watch = subprocess.Popen(
        [sys.executable, "-P", reaper.__file__, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C must not reach it.
    )
    lent = {
        "HOME": folder,
        "RAYNAS_HOME": os.path.expanduser("~"),  # Workers put the real one back.
        "PYTHONUSERBASE": site.getuserbase(),
        reaper.MARK: folder,
        "SPT_NOENV": "1",  # Else Ray's process titles overwrite the mark.
    }
    try:
        # Ray reads the variable when it is imported, which the config may have done already.
        with (
            _left_as_found(),
            environment(**_PRIVATE),
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        ):
            # Ray keeps the first token it sees for the life of the process, so this one stays.
            os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
            try:
                with (
                    environment(**lent),
                    warnings.catch_warnings(action="ignore"),
                    _keeping_sigterm(),
                    startup.patient(),
                    startup.shielded(),
                ):
                    ray.init(
                        "local", include_dashboard=False, _temp_dir=folder, **_QUIET, **options
                    )
                yield
            finally:
                with _keeping_sigterm():
                    ray.shutdown()
    finally:
        watch.communicate()


@contextlib.contextmanager
def _left_as_found() -> Iterator[None]:
    """Ray sets its own exception handler, and leaves it. It also takes the values
    of each earlier `tune.with_parameters`, which would be gone for a later search."""
    owners: Any = (getattr(hook, "__self__", None) for hook in ray._private.worker._post_init_hooks)
    values = [(owner, dict(owner.to_flush)) for owner in owners if hasattr(owner, "references")]
    hook = sys.excepthook
    try:
        yield
    finally:
        for owner, kept in values:
            owner.to_flush.update(kept)
        sys.excepthook = hook


@contextlib.contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """`ray.init` sets a handler in Python and one in C++, and `ray.shutdown` resets the latter."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with mock.patch("ray._private.utils.set_sigterm_handler"):
            yield
    finally:
        with contextlib.suppress(ValueError, TypeError):  # Only the main thread can set one.
            signal.signal(signal.SIGTERM, handler)
