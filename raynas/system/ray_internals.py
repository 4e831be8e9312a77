"""Every private name of Ray that raynas needs to start it and to run workers on it.

The others are in `tune_internals.py`. `tests/system/test_ray_internals.py` checks each name.
"""

import contextlib
import functools
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import ray
from ray._common.constants import HEAD_NODE_RESOURCE_NAME
from ray._common.network_utils import parse_address as parse_address
from ray._private import ray_constants, services, utils
from ray._private.accelerators import NvidiaGPUAcceleratorManager as Gpus
from ray._private.node import Node
from ray._private.state import actors
from ray._private.utils import get_num_cpus
from ray._private.utils import read_ray_address as read_ray_address
from ray._private.worker import _post_init_hooks, global_worker
from ray._raylet import GcsClient, persist_port  # type: ignore[attr-defined]
from ray.tune.execution import class_cache

from raynas.system.scoped import environment, patched

_AGENT_PORTS = (
    "metrics_agent_port",
    "metrics_export_port",
    "dashboard_agent_listen_port",
    "runtime_env_agent_port",
)

# Asking about this machine and the cluster.


def local_cpus_and_gpus() -> tuple[float, int]:
    """What Ray would count on this machine."""
    visible = Gpus.get_current_process_visible_accelerator_ids()
    gpus = Gpus.get_current_node_num_accelerators()
    return get_num_cpus(), gpus if visible is None else min(gpus, len(visible))


def dashboard_address() -> str | None:
    return global_worker.node.webui_url


def is_head(node: dict[str, Any]) -> bool:
    """Whether an entry of `ray.nodes()` is the head node."""
    return HEAD_NODE_RESOURCE_NAME in node["Resources"]


def node_of(actor: Any) -> tuple[str, str]:
    """The id and the IP address of a running actor's node."""
    where = actors(actor._actor_id.hex()).get("Address", {})
    return where.get("NodeID", ""), where.get("IPAddress", "")


# Changing how `ray.init` starts Ray, where it has no argument for that.


def init_local(folder: str, **options: Any) -> None:
    """Start a new Ray that keeps its sockets and logs in `folder`."""
    ray.init("local", _temp_dir=folder, **options)


def loopback_only() -> AbstractContextManager[None]:
    """Ray reads this setting from the environment on import, which may have happened already."""
    return patched(ray_constants, "ENABLE_RAY_CLUSTER", False)


def without_sigterm_handler() -> AbstractContextManager[None]:
    return patched(utils, "set_sigterm_handler", lambda handler: None)


def wrapping_node_lookup(wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Ray asks whether its new node is up through `wrapper(get_node, *arguments)`."""
    return patched(services, "get_node", functools.partial(wrapper, services.get_node))


def has_node(gcs_address: str) -> bool:
    """Whether a node has registered. Ray's own question waits a second after each no."""
    return bool(GcsClient(address=gcs_address).get_all_node_info())


def wrapping_popen(wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Ray starts each of its processes through `wrapper(popen, *arguments, **options)`."""
    return patched(services, "ConsolePopen", functools.partial(wrapper, services.ConsolePopen))


def with_worker_script(script: str, variable: str) -> AbstractContextManager[None]:
    """Workers start with `script`, and find Ray's own script in that environment variable."""
    start_raylet = Node.start_raylet

    def start(node: Any, *arguments: Any, **options: Any) -> Any:
        with environment(**{variable: node._ray_params.setup_worker_path}):
            node._ray_params.setup_worker_path = script
            return start_raylet(node, *arguments, **options)

    return patched(Node, "start_raylet", start)


@contextlib.contextmanager
def without_monitoring() -> Iterator[None]:
    """Leave out four processes that serve a dashboard and an autoscaler, which it has not.

    The raylet must have a dashboard agent, so it gets a process that waits for it to end. The
    ports that an agent would report are -1, as in a minimal installation of Ray.
    """
    start_raylet = Node.start_raylet

    def start(node: Any, *arguments: Any, **options: Any) -> Any:
        for name in _AGENT_PORTS[:-1]:
            persist_port(node.get_session_dir_path(), node.node_id, name, -1)
        with wrapping_popen(popen):
            return start_raylet(node, *arguments, **options)

    def popen(original: Any, command: list[str], **options: Any) -> Any:
        flag = "--dashboard_agent_command="
        idle = flag + subprocess.list2cmdline([sys.executable, "-IS", "-c", "input()"])
        return original([idle if word.startswith(flag) else word for word in command], **options)

    with contextlib.ExitStack() as stack:
        stack.enter_context(environment(RAY_enable_metrics_collection="0"))
        stack.enter_context(patched(Node, "start_raylet", start))
        for name in ("start_monitor", "start_log_monitor", "start_api_server"):
            stack.enter_context(patched(Node, name, lambda *_, **__: None))
        yield


def without_waiting_for_agents() -> AbstractContextManager[None]:
    """The raylet aborts unless its agents report their ports within a fixed 15 s.

    Given the ports, it does not wait. Another program may take one first, so this is a fallback.
    """
    start_raylet = Node.start_raylet

    def start(node: Any, *arguments: Any, **options: Any) -> Any:
        with contextlib.ExitStack() as stack:
            servers = (socket.create_server(("127.0.0.1", 0)) for _ in _AGENT_PORTS)
            ports = [stack.enter_context(server).getsockname()[1] for server in servers]
        for name, port in zip(_AGENT_PORTS, ports, strict=True):
            setattr(node._ray_params, name, port)
            persist_port(node.get_session_dir_path(), node.node_id, name, port)
        return start_raylet(node, *arguments, **options)

    return patched(Node, "start_raylet", start)


@contextlib.contextmanager
def keeping_parameters() -> Iterator[None]:
    """`ray.init` moves the values of each `tune.with_parameters` to its object store, where they
    end with it. This puts them back, for a later search."""
    owners: Any = (getattr(hook, "__self__", None) for hook in _post_init_hooks)
    values = [(owner, dict(owner.to_flush)) for owner in owners if hasattr(owner, "references")]
    try:
        yield
    finally:
        for owner, kept in values:
            owner.to_flush.update(kept)


@contextlib.contextmanager
def starting_workers(count: int) -> Iterator[None]:
    """Around the whole life of a private Ray, which then starts so many workers at once.

    Those serve only actors without a `runtime_env`. Tune's have one just to set variables, which
    local workers inherit anyway.
    """

    def popen(original: Any, command: list[str], **options: Any) -> Any:
        flag = "--num_prestart_python_workers="
        return original([f"{flag}{count}" if x.startswith(flag) else x for x in command], **options)

    with (
        environment(**class_cache.DEFAULT_ENV_VARS),
        patched(class_cache, "DEFAULT_ENV_VARS", {}),
        patched(class_cache, "ENV_VARS_TO_PROPAGATE", ()),
        wrapping_popen(popen),
    ):
        yield


def keep_idle_actors(tune_controller: Any, resources: Any, more: int) -> None:
    """Let Tune keep that many more idle actors for reuse. Otherwise it ends them."""
    tune_controller._tune_controller._actor_cache.increase_max(resources, more)
