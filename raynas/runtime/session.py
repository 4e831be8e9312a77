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
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private import ray_constants

from raynas.errors import InputError
from raynas.resources import Resources, for_trial, on_nodes
from raynas.runtime import reaper
from raynas.search import Search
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
def connected(address: str | None) -> Iterator[None]:
    """Use the Ray that the program has started and leave it running, or else see to one."""
    if ray.is_initialized():
        yield
    elif address is None:
        with private_ray():
            yield
    else:
        try:
            ray.init(address=address, **_QUIET)
        except (ConnectionError, ValueError) as error:
            raise InputError(f"cannot reach Ray at {address}: {error}") from None
        try:
            yield
        finally:
            ray.shutdown()


def resources(search: Search, trial: Trial, most: float | None) -> Resources:
    return for_trial(search, trial, most, *_totals())


def team_resources(search: Search, size: int) -> Resources:
    """For one training that has all to itself."""
    return on_nodes(
        replace(search, cpus=None, gpus=0 if search.gpus == 0 else None), size, *_totals()
    )


def _totals() -> tuple[float, float, float]:
    """All CPUs, all GPUs, and the CPUs of the largest machine."""
    totals = ray.cluster_resources()
    largest = max(node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"])
    return totals.get("CPU", 0), totals.get("GPU", 0), largest


def local_resources(search: Search, trial: Trial, most: float | None) -> Resources:
    """As `resources` would give on this machine, without starting Ray."""
    from ray._private.accelerators import NvidiaGPUAcceleratorManager as Gpus
    from ray._private.utils import get_num_cpus

    visible = Gpus.get_current_process_visible_accelerator_ids()
    gpus = Gpus.get_current_node_num_accelerators()
    gpus = gpus if visible is None else min(gpus, len(visible))
    return for_trial(search, trial, most, get_num_cpus(), gpus, get_num_cpus())


@contextlib.contextmanager
def private_ray(**options: Any) -> Iterator[None]:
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
    hook, on_term = sys.excepthook, signal.getsignal(signal.SIGTERM)
    try:
        # Ray reads the variable when it is imported, which the config may have done already.
        with environment(**_PRIVATE), mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
            # Ray keeps the first token it sees for the life of the process, so this one stays.
            os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
            try:
                with environment(**lent), warnings.catch_warnings(action="ignore"):
                    ray.init(
                        "local", include_dashboard=False, _temp_dir=folder, **_QUIET, **options
                    )
                yield
            finally:
                ray.shutdown()
    finally:
        watch.communicate()
        sys.excepthook = hook
        with contextlib.suppress(ValueError, TypeError):  # Off the main thread, Ray set none.
            signal.signal(signal.SIGTERM, on_term)


@contextlib.contextmanager
def environment(**values: str) -> Iterator[None]:
    """Set variables for a while. Unlike `mock.patch.dict`, it leaves the others alone."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
