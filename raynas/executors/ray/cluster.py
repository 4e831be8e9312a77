"""The nodes of the Ray in use: those that are up, and those that its autoscaler may add."""

import socket
import time
from pathlib import Path
from typing import Any

import psutil
import ray
import yaml
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raynas.errors import InputError
from raynas.executors.ray import versions
from raynas.executors.resources import Node, Resources
from raynas.system.progress import waiting

LOOK_SECONDS = 1.0
FIRST_NODE_SECONDS = 90.0  # `ray up` returns up to 40 s before a worker has joined.
ANSWER_SECONDS = 45.0
KNOCK_SECONDS = 2.0
START_SECONDS = 60.0
_HELD = "No worker has started yet. `ray status` shows whether other jobs hold the CPUs or GPUs"


def on_node(node: str | None = None) -> dict[str, Any]:
    """Options for a task or actor that takes no CPU, on that node or else on this one."""
    node = node or ray.get_runtime_context().get_node_id()
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def autoscalers_file() -> Path | None:
    """The cluster's file, if an autoscaler runs on this machine, as after `ray up`."""
    for process in psutil.process_iter(["cmdline"]):
        for word in process.info["cmdline"] or ():
            if word.startswith("--autoscaling-config="):
                return Path(word.partition("=")[2]).expanduser()
    return None


class Cluster:
    def __init__(self, private: bool, joined: bool) -> None:
        file = None if private else autoscalers_file()
        self._config = yaml.safe_load(file.read_text()) if file and file.is_file() else {}
        self._hopeful: float | None = None  # Since when a first worker has had room.
        self._checked = {ray.get_runtime_context().get_node_id()}
        self._asked: dict[Any, str] = {}
        self._looked, self._patience = -LOOK_SECONDS, time.monotonic() + FIRST_NODE_SECONDS
        self._look()
        # Whether workers may be on other machines than this.
        self.is_spread = joined or len(self._alive) > 1 or bool(self._types)

    @property
    def _types(self) -> list[dict[str, Any]]:
        types = (self._config or {}).get("available_node_types", {}).values()
        return [kind for kind in types if kind.get("max_workers")]

    def _look(self) -> None:
        """Bring the list of nodes up to date, and check each new one's versions."""
        if time.monotonic() < self._looked + LOOK_SECONDS:
            return
        self._looked = time.monotonic()
        self._alive = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        for name in self._alive.keys() - self._checked:
            self._checked.add(name)
            task = ray.remote(versions.reader()).options(name="raynas versions", **on_node(name))
            self._asked[task.remote()] = self._alive[name]["NodeManagerAddress"]
        self._hear(0)

    def _hear(self, seconds: float) -> None:
        asked = list(self._asked)
        for answer in ray.wait(asked, num_returns=len(asked), timeout=seconds)[0] if asked else ():
            address = self._asked.pop(answer)
            try:
                theirs = ray.get(answer)
            except ray.exceptions.RayError:  # It has left again.
                continue
            if difference := versions.difference(theirs):
                raise InputError(
                    f"the node {address} has {difference}. Install the same on every node: "
                    "`ray up` does that for its cluster"
                )

    def home_of(self, actor: Any) -> tuple[str, str]:
        """The id and the address of a running actor's node."""
        where = ray._private.state.actors(actor._actor_id.hex()).get("Address", {})
        return where.get("NodeID", ""), where.get("IPAddress", "")

    def has(self, name: str) -> bool:
        """Whether the node still answers. Its actors fail long before Ray gives it up."""
        node = self._alive.get(name)
        try:
            if node:
                raylet = node["NodeManagerAddress"], node["NodeManagerPort"]
                socket.create_connection(raylet, KNOCK_SECONDS).close()
        except OSError:
            return False
        return bool(node)

    def _now(self, heads: bool | None = None) -> list[Node]:
        return [
            _node(node["Resources"])
            for node in self._alive.values()
            if heads in (None, "node:__internal_head__" in node["Resources"])
        ]

    def _fullest(self) -> list[Node]:
        """The nodes once the autoscaler has added all it may. It knows no size of a user's own
        machines, so they are taken to be like one that has joined."""
        added: list[Node] = []
        for kind in self._types:
            like = [_node(kind["resources"])] if kind.get("resources") else self._now(False)[:1]
            added += like * kind["max_workers"]
        added.sort(key=lambda node: -node.gpus)
        added = added[: self._config.get("max_workers")] if added else []
        return self._now(True) + added if len(added) > len(self._now(False)) else self._now()

    def nodes(self) -> list[Node]:
        """Those to divide among workers. It waits while there is nothing to go by."""
        unknown = any(kind.get("min_workers") and not kind.get("resources") for kind in self._types)
        self._look()
        while not any(node.cpus for node in self._fullest()) or (
            unknown and not self._now(False) and time.monotonic() < self._patience
        ):
            waiting(f"Waiting for {self._helper}: no worker node has joined yet")
            time.sleep(LOOK_SECONDS)
            self._look()
        waiting(None)
        self._hear(ANSWER_SECONDS)
        return self._fullest()

    def autoscale(self, each: Resources, most: float, least: int, started: bool) -> int:
        """How many workers to ask for, up to `most`. It shows what keeps them from starting."""
        self._look()
        now = each.room(self._now())
        wanted = int(min(most, max(each.room(self._fullest()), now, least)))
        short = f"Waiting for {self._helper}: there is room for {now} of {wanted} workers"
        if started or now < wanted:
            self._hopeful = None
        else:
            self._hopeful = self._hopeful or time.monotonic()
        stuck = self._hopeful and time.monotonic() > self._hopeful + START_SECONDS
        waiting(short if now < wanted else _HELD if stuck else None)
        return wanted

    @property
    def _helper(self) -> str:
        return "the autoscaler" if self._types else "nodes"


def _node(resources: dict[str, float]) -> Node:
    return Node(resources.get("CPU", 0), resources.get("GPU", 0))
