"""Every use of Ray's private names, except those of its schedulers (`schedulers/tune_internals`).

Ray is imported only inside functions, so a search that runs inline does not load it.
`tests/system/test_ray_internals.py` checks each name against the installed Ray.
"""

import contextlib
import functools
import inspect
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from raynas.system.scoped import environment, patched

_AGENT_PORTS = (
    "metrics_agent_port",
    "metrics_export_port",
    "dashboard_agent_listen_port",
    "runtime_env_agent_port",
)
_parameters: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()

# Asking about this machine and the cluster.


def parse_address(address: str) -> tuple[str, str]:
    """The host and the port. Both are empty if the address has no port."""
    from ray._common.network_utils import parse_address

    return parse_address(address) or ("", "")


def read_ray_address() -> str | None:
    """The address that `ray start` has recorded on this machine. It may outlast a crash."""
    from ray._private.utils import read_ray_address

    return read_ray_address()


def local_cpus_and_gpus() -> tuple[float, int]:
    """What Ray would count on this machine."""
    from ray._private.accelerators import NvidiaGPUAcceleratorManager as Gpus
    from ray._private.utils import get_num_cpus

    visible = Gpus.get_current_process_visible_accelerator_ids()
    gpus = Gpus.get_current_node_num_accelerators()
    return get_num_cpus(), gpus if visible is None else min(gpus, len(visible))


def dashboard_address() -> str | None:
    from ray._private.worker import global_worker

    return global_worker.node.webui_url


def is_head(node: dict[str, Any]) -> bool:
    """Whether an entry of `ray.nodes()` is the head node."""
    from ray._common.constants import HEAD_NODE_RESOURCE_NAME

    return HEAD_NODE_RESOURCE_NAME in node["Resources"]


def node_of(actor: Any) -> tuple[str, str]:
    """The id and the IP address of a running actor's node."""
    from ray._private.state import actors

    where = actors(actor._actor_id.hex()).get("Address", {})
    return where.get("NodeID", ""), where.get("IPAddress", "")


# Changing how `ray.init` starts Ray, where it has no argument for that.


def init_local(folder: str, **options: Any) -> None:
    """Start a new Ray that keeps its sockets and logs in `folder`."""
    import ray

    ray.init("local", _temp_dir=folder, **options)


def loopback_only() -> AbstractContextManager[None]:
    """Ray reads this setting from the environment on import, which may have happened already."""
    from ray._private import ray_constants

    return patched(ray_constants, "ENABLE_RAY_CLUSTER", False)


def without_sigterm_handler() -> AbstractContextManager[None]:
    from ray._private import utils

    return patched(utils, "set_sigterm_handler", lambda handler: None)


def wrapping_node_lookup(wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Ray asks whether its new node is up through `wrapper(get_node, *arguments)`."""
    from ray._private import services

    return patched(services, "get_node", functools.partial(wrapper, services.get_node))


def wrapping_popen(wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Ray starts each of its processes through `wrapper(popen, *arguments, **options)`."""
    from ray._private import services

    return patched(services, "ConsolePopen", functools.partial(wrapper, services.ConsolePopen))


def with_worker_script(script: str, variable: str) -> AbstractContextManager[None]:
    """Workers start with `script`, and find Ray's own script in that environment variable."""
    from ray._private.node import Node

    start_raylet = Node.start_raylet

    def start(node: Any, *arguments: Any, **options: Any) -> Any:
        with environment(**{variable: node._ray_params.setup_worker_path}):
            node._ray_params.setup_worker_path = script
            return start_raylet(node, *arguments, **options)

    return patched(Node, "start_raylet", start)


def with_agent_ports(free_ports: Callable[[int], list[int]]) -> AbstractContextManager[None]:
    """The raylet is told its agents' ports, which are `free_ports(count)`."""
    from ray._private.node import Node
    from ray._raylet import persist_port  # type: ignore[attr-defined]

    start_raylet = Node.start_raylet

    def start(node: Any, *arguments: Any, **options: Any) -> Any:
        for name, port in zip(_AGENT_PORTS, free_ports(len(_AGENT_PORTS)), strict=True):
            setattr(node._ray_params, name, port)
            persist_port(node.get_session_dir_path(), node.node_id, name, port)
        return start_raylet(node, *arguments, **options)

    return patched(Node, "start_raylet", start)


@contextlib.contextmanager
def keeping_parameters() -> Iterator[None]:
    """`ray.init` moves the values of each `tune.with_parameters` to its object store, where they
    end with it. This puts them back, for a later search."""
    from ray._private.worker import _post_init_hooks

    owners: Any = (getattr(hook, "__self__", None) for hook in _post_init_hooks)
    values = [(owner, dict(owner.to_flush)) for owner in owners if hasattr(owner, "references")]
    try:
        yield
    finally:
        for owner, kept in values:
            owner.to_flush.update(kept)


def keep_idle_actors(tune_controller: Any, resources: Any, more: int) -> None:
    """Let Tune keep that many more idle actors for reuse. Otherwise it ends them."""
    tune_controller._tune_controller._actor_cache.increase_max(resources, more)


# Running Tune's trainables without Tune.


def unwrapped(code: Any) -> tuple[Any, dict[str, Any]]:
    """The function or class inside `tune.with_parameters` and `tune.with_resources`, and the
    parameters. These are remembered, as Tune keeps them in a Ray that may end."""
    parameters: dict[str, Any] = {}
    while getattr(code, "__module__", None) == "ray.tune.trainable.util":
        wrapper = vars(code).get("setup") if isinstance(code, type) else code
        enclosed = inspect.getclosurevars(wrapper).nonlocals if wrapper else {}
        if "parameter_registry" in enclosed and code not in _parameters:
            registry, prefix = enclosed["parameter_registry"], enclosed["prefix"]
            _parameters[code] = {key: registry.get(prefix + key) for key in enclosed["keys"]}
        parameters |= _parameters.get(code, {})
        code = code.__base__ if isinstance(code, type) else enclosed["trainable"]
    return code, parameters


def resources_of(function: Any) -> Any:
    """What `tune.with_resources` has attached to a function, or None."""
    return getattr(function, "_resources", None)


def as_tune_session(session: Any) -> AbstractContextManager[None]:
    """`tune.report`, `tune.get_checkpoint` and `tune.get_context` use `session`, if imported."""
    module = sys.modules.get("ray.train._internal.session")
    return patched(module, "_session", session) if module else contextlib.nullcontext()


def without_address_lookup() -> AbstractContextManager[None]:
    """A new `tune.Trainable` asks for its IP address, which needs a route to the internet."""
    from ray import util

    return patched(util, "get_node_ip_address", lambda *_, **__: "127.0.0.1")


def with_logdir(trainable: Any, folder: str) -> Any:
    """A subclass of a `tune.Trainable` whose `logdir` is `folder`, made on first use."""

    class WithLogdir(trainable):
        def _setup_logdir(self) -> None:  # Tune would make one in the user's home.
            pass

        @property
        def logdir(self) -> str:
            os.makedirs(folder, exist_ok=True)
            return folder

    return WithLogdir


def restore(trainable: Any, checkpoint: Any, step: int) -> None:
    """Load a `tune.Checkpoint` that was saved after `step` steps."""
    from ray.train._internal.session import _TrainingResult

    trainable.restore(_TrainingResult(checkpoint, {"training_iteration": step}))
