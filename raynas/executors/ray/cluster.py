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
from raynas.executors.ray.resources import Node, Resources
from raynas.system import ray_internals
from raynas.system.progress import waiting

REFRESH_SECONDS = 1.0
FIRST_NODE_SECONDS = 90.0  # `ray up` returns up to 40 s before a worker has joined.
ANSWER_SECONDS = 45.0
CONNECT_SECONDS = 2.0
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
    """Tracks Ray's nodes, checks that each has this raynas, and says how many workers fit.

    Where an autoscaler runs, the nodes that it may still add count too.
    """

    def __init__(self, private: bool, joined: bool) -> None:
        file = None if private else autoscalers_file()
        config = (yaml.safe_load(file.read_text()) or {}) if file and file.is_file() else {}
        types = config.get("available_node_types", {}).values()
        self._types = [kind for kind in types if kind.get("max_workers")]  # The autoscaler's.
        self._most_added = config.get("max_workers")
        self._awaited = "the autoscaler" if self._types else "nodes"
        self._room_since: float | None = None  # Since when workers fit, and none has started.
        self._checked = {ray.get_runtime_context().get_node_id()}
        self._asked: dict[Any, str] = {}
        self._refreshed = -REFRESH_SECONDS
        self._deadline = time.monotonic() + FIRST_NODE_SECONDS
        self._refresh()
        # Whether workers may be on other machines than this.
        self.is_spread = joined or len(self._alive) > 1 or bool(self._types)

    def _refresh(self) -> None:
        """Bring the list of nodes up to date, and check each new one's versions."""
        if time.monotonic() < self._refreshed + REFRESH_SECONDS:
            return
        self._refreshed = time.monotonic()
        self._alive = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        for name in self._alive.keys() - self._checked:
            self._checked.add(name)
            task = ray.remote(versions.reader()).options(name="raynas versions", **on_node(name))
            self._asked[task.remote()] = self._alive[name]["NodeManagerAddress"]
        self._check_versions(0)

    def _check_versions(self, seconds: float) -> None:
        """Compare the versions that nodes report within that time with this one's."""
        if not self._asked:
            return
        answers, _ = ray.wait(list(self._asked), num_returns=len(self._asked), timeout=seconds)
        for answer in answers:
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

    def is_reachable(self, name: str) -> bool:
        """Whether the node still answers. Its actors fail long before Ray gives it up."""
        if (node := self._alive.get(name)) is None:
            return False
        try:
            raylet = node["NodeManagerAddress"], node["NodeManagerPort"]
            socket.create_connection(raylet, CONNECT_SECONDS).close()
        except OSError:
            return False
        return True

    def _up(self, heads: bool | None = None) -> list[Node]:
        """The nodes that are up: all of them, only the head, or only the others."""
        return [
            _node(node["Resources"])
            for node in self._alive.values()
            if heads in (None, ray_internals.is_head(node))
        ]

    def _scaled_up(self) -> list[Node]:
        """The nodes once the autoscaler has added all it may. It knows no size of a user's own
        machines, so they are taken to be like one that has joined."""
        added: list[Node] = []
        for kind in self._types:
            like = [_node(kind["resources"])] if kind.get("resources") else self._up(False)[:1]
            added += like * kind["max_workers"]
        added.sort(key=lambda node: -node.gpus)
        added = added[: self._most_added]
        return self._up(True) + added if len(added) > len(self._up(False)) else self._up()

    def nodes(self) -> list[Node]:
        """The nodes to divide among workers. It waits until some worker node's size is known."""
        unknown = any(kind.get("min_workers") and not kind.get("resources") for kind in self._types)
        self._refresh()
        while not any(node.cpus for node in self._scaled_up()) or (
            unknown and not self._up(False) and time.monotonic() < self._deadline
        ):
            waiting(f"Waiting for {self._awaited}: no worker node has joined yet")
            time.sleep(REFRESH_SECONDS)
            self._refresh()
        waiting(None)
        self._check_versions(ANSWER_SECONDS)
        return self._scaled_up()

    def autoscale(self, each: Resources, most: float, least: int, started: bool) -> int:
        """How many workers to ask for, up to `most`. It shows what keeps them from starting."""
        self._refresh()
        now = each.room(self._up())
        wanted = int(min(most, max(each.room(self._scaled_up()), now, least)))
        short = f"Waiting for {self._awaited}: there is room for {now} of {wanted} workers"
        if started or now < wanted:
            self._room_since = None
        else:
            self._room_since = self._room_since or time.monotonic()
        if self._room_since and time.monotonic() > self._room_since + START_SECONDS:
            waiting(_HELD)
        else:
            waiting(short if now < wanted else None)
        return wanted


def _node(resources: dict[str, float]) -> Node:
    return Node(resources.get("CPU", 0), resources.get("GPU", 0))
