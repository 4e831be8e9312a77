"""How a machine's or cluster's processors are divided among workers."""

import math
from dataclasses import dataclass, replace
from typing import Any

from raynas.errors import InputError
from raynas.search import Search
from raynas.trial import Trial

LEAST_CPU_SHARE = 0.1  # Each worker is a process, so an unasked-for thinner slice is a mistake.


@dataclass(frozen=True)
class Resources:
    workers: int
    cpus: float  # For each worker.
    gpus: float

    def __str__(self) -> str:
        each = f"{self.cpus:g} CPU" + (f" and {self.gpus:g} GPU" if self.gpus else "")
        return (
            f"1 worker with {each}"
            if self.workers == 1
            else f"{self.workers} workers with {each} each"
        )


def divide(search: Search, cpus: float, gpus: float) -> Resources:
    """Fill in what the search leaves open, so as to use all of `cpus` and `gpus`."""
    for name, asked, there in (("cpus", search.cpus, cpus), ("gpus", search.gpus, gpus)):
        if asked and (search.workers or 1) > _fitting(there, asked, name):
            each = f" for each of {search.workers} workers" if (search.workers or 1) > 1 else ""
            raise InputError(
                f"{name}={asked:g}{each} is more than there is: {there:g} {name[:3].upper()}s",
                argument=name,
            )
    on_gpu = gpus and search.gpus != 0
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
    search: Search, trial: Trial, most: float | None, cpus: float, gpus: float, node_cpus: float
) -> Resources:
    """As `divide`, for a trial with needs of its own, and for `most` trials where they are few."""
    asked: dict[str, Any] = {k: x for k, x in trial.needs.items() if getattr(search, k) is None}
    asked = {name: x for name, x in asked.items() if x or name == "gpus"}
    search = replace(search, **asked) if asked else search
    at_once = search.workers or max(divide(search, cpus, gpus).workers // trial.workers, 1)
    if most is not None and not search.workers:
        at_once = int(max(min(at_once, most), 1))
    return on_nodes(search, at_once * trial.workers, cpus, gpus, node_cpus)


def on_nodes(search: Search, workers: int, cpus: float, gpus: float, node_cpus: float) -> Resources:
    """That many workers, each of which fits one machine."""
    resources = divide(replace(search, workers=workers), cpus, gpus)
    if search.cpus or node_cpus >= cpus:
        return resources
    each = node_cpus // math.ceil(workers / (cpus // node_cpus))
    return replace(resources, cpus=min(resources.cpus, max(each, 1)))


def _fitting(total: float, share: float, name: str) -> int:
    if name == "gpus" and share < 1:  # A worker's share lies on one card.
        return int(total) * int(1 / share + 1e-9)
    return int(total / share + 1e-9)
