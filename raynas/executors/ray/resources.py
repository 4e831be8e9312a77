"""How a machine's or cluster's processors are divided among workers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from raynas.engine.spec import SearchSpec
from raynas.errors import InputError
from raynas.trial import Trial

LEAST_CPU_SHARE = 0.1  # A smaller share for each worker must be asked for with `cpus`.


class Node(NamedTuple):
    cpus: float
    gpus: float


@dataclass(frozen=True)
class Resources:
    """How many workers run, and the CPUs and GPUs of each."""

    workers: int
    cpus: float  # For each worker.
    gpus: float

    def room(self, nodes: Sequence[Node]) -> int:
        """How many such workers those nodes hold."""
        return sum(
            min(
                _fitting(node.cpus, self.cpus, "cpus"),
                _fitting(node.gpus, self.gpus, "gpus") if self.gpus else 10**9,
            )
            for node in nodes
        )

    def __str__(self) -> str:
        each = f"{self.cpus:g} CPU" + (f" and {self.gpus:g} GPU" if self.gpus else "")
        if self.workers == 1:
            return f"1 worker with {each}"
        return f"{self.workers} workers with {each} each"


def divide(search: SearchSpec, cpus: float, gpus: float) -> Resources:
    """Fill in what the search leaves open, so as to use all of `cpus` and `gpus`."""
    for name, asked, there in (("cpus", search.cpus, cpus), ("gpus", search.gpus, gpus)):
        if asked and (search.workers or 1) > _fitting(there, asked, name):
            each = f" for each of {search.workers} workers" if (search.workers or 1) > 1 else ""
            raise InputError(
                f"{name}={asked:g}{each} is more than there is: {there:g} {name[:3].upper()}s. "
                "Ask for less, or leave it out",
                argument=name,
            )
    on_gpu = gpus > 0 and search.gpus != 0
    workers = search.workers or _fitting(cpus, search.cpus or 1, "cpus") or 1
    if on_gpu and not search.workers:
        on_cards = _fitting(gpus, search.gpus or 1, "gpus")
        workers = min(workers, on_cards) if search.cpus else on_cards
    if search.cpus is None and cpus / workers < LEAST_CPU_SHARE:
        raise InputError(
            f"workers={workers} is too many for {cpus:g} CPUs. Ask for fewer, or for trials that "
            "mostly wait, set `cpus` to a small share",
            argument="workers",
        )
    cpu_share = search.cpus or (cpus // workers or math.floor(cpus / workers * 1000) / 1000)
    gpu_share = search.gpus or 0
    if on_gpu and search.gpus is None:
        gpu_share = math.floor(1000 / math.ceil(workers / gpus)) / 1000
    return Resources(workers, cpu_share, gpu_share)


def for_trial(
    search: SearchSpec, trial: Trial, most: float | None, nodes: Sequence[Node]
) -> Resources:
    """The workers for a trial, with the resources that it asks for, for `most` trials at once."""
    asked: dict[str, Any] = {k: x for k, x in trial.needs.items() if getattr(search, k) is None}
    asked = {name: x for name, x in asked.items() if x or name == "gpus"}
    search = replace(search, **asked) if asked else search
    at_once = search.workers or max(on_nodes(search, None, nodes).workers // trial.workers, 1)
    if most is not None and not search.workers:
        at_once = int(max(min(at_once, most), 1))
    return on_nodes(search, at_once * trial.workers, nodes)


def on_nodes(search: SearchSpec, workers: int | None, nodes: Sequence[Node]) -> Resources:
    """That many workers, or else as many as there is room for, each within one machine."""
    nodes = [node for node in nodes if node.cpus]
    if search.gpus != 0:
        nodes = [node for node in nodes if node.gpus] or nodes
    cpus, gpus = sum(node.cpus for node in nodes), sum(node.gpus for node in nodes)
    resources = divide(replace(search, workers=workers), cpus, gpus)
    if search.cpus is None and len(nodes) > 1:  # The largest share with which all fit.
        shares = {
            node.cpus // k or int(node.cpus / k * 1000) / 1000
            for node in set(nodes)
            for k in range(1, resources.workers + 1)
        }
        for share in sorted(shares, reverse=True):
            if resources.room(nodes) < resources.workers and 0 < share < resources.cpus:
                resources = replace(resources, cpus=share)
    room = resources.room(nodes)
    if room < (workers or 1):
        raise InputError(
            f"the nodes have no room for {replace(resources, workers=workers or 1)}: a worker "
            "must fit one machine",
            argument="workers" if room else "gpus" if (search.gpus or 0) > 1 else "cpus",
        )
    return replace(resources, workers=min(resources.workers, room))


def _fitting(total: float, share: float, name: str) -> int:
    if name == "gpus" and share < 1:  # A worker's share lies on one card.
        return int(total) * int(1 / share + 1e-9)
    return int(total / share + 1e-9)
