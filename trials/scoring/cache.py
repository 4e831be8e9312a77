"""The cache of activations, which keeps those that save the most work per byte."""

import ctypes
import mmap
import os
import sys
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch
from torch import Tensor

from raynas.system import gpu
from trials.scoring.graph import Call, Key

HALF_LIFE = 40  # In networks. The demand for an output that is not used again decays.
LEAST_WORTH = 4  # In multiply-adds a byte: about what it costs to keep one.
MOST_ENTRIES, MOST_REMEMBERED = 500, 50_000
THREAD_BYTES = 2 << 30
SLACK_BYTES = 100 << 20


def default_bytes(device: torch.device) -> int:
    """A quarter of the worker's share of the memory."""
    if device.type == "cuda":
        return gpu.quarter(device)
    memory = psutil.virtual_memory().total
    container = Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (limit := container.read_text().strip()).isdigit():
        memory = min(memory, int(limit))
    cpus = os.cpu_count() or 1
    return min(THREAD_BYTES, memory // 4 // cpus) * min(torch.get_num_threads(), cpus)


@dataclass
class Entry:
    """One call's outputs for one split, batch by batch. A race leaves the later ones out."""

    size: int
    saving: float  # Multiply-adds saved per byte.
    batches: dict[int, list[Tensor]] = field(default_factory=dict)


class Cache:
    """Stage outputs within `budget` bytes, ranked by expected reuse times work saved per byte."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.entries: dict[tuple[Key, str], Entry] = {}
        self._now = 0
        self._demand: OrderedDict[Key, tuple[float, int, bool]] = OrderedDict()
        # By a stage's name: its calls, and those of them that a later network had too.
        self._made: Counter[str] = Counter()
        self._repeated: Counter[str] = Counter()

    def has(self, split: str, batch: int, key: Key) -> bool:
        entry = self.entries.get((key, split))
        return entry is not None and batch in entry.batches

    def note(self, calls: Iterable[Call]) -> None:
        """Update the expected reuse of the calls whose outputs one network needs."""
        self._now += 1
        prior = 1.0
        for call in calls:
            if call.key in self._demand:
                demand = self._expected_reuse(call.key) + 1
                self._repeated[call.name] += not self._demand.pop(call.key)[2]
                self._demand[call.key] = demand, self._now, True
            else:
                prior *= 0.7  # Each new call makes it less likely that another network gets here.
                self._made[call.name] += 1
                demand = (self._repeated[call.name] + prior) / self._made[call.name]
                self._demand[call.key] = demand, self._now, False
        while len(self._demand) > MOST_REMEMBERED:
            self._demand.popitem(last=False)

    def _expected_reuse(self, key: Key) -> float:
        demand, then, _ = self._demand.get(key, (0.0, 0, False))
        return float(demand * 0.5 ** ((self._now - then) / HALF_LIFE))

    def admit(self, calls: Iterable[Call], split: str, count: int, pinned: Collection[Key]) -> None:
        """Open entries for the calls that are worth more than what they would evict."""
        offered = {
            (call.key, split): Entry(round(size * count), call.trace.work / size)
            for call in calls
            if (size := call.trace.size)
        }
        entries, room = offered | self.entries, self.budget

        def worth(at: tuple[Key, str]) -> float:
            if at in self.entries and at[0] in pinned:
                return float("inf")
            return self._expected_reuse(at[0]) * entries[at].saving

        kept = {}
        for at in sorted(entries, key=worth, reverse=True)[:MOST_ENTRIES]:
            if entries[at].size <= room and (at in self.entries or worth(at) >= LEAST_WORTH):
                kept[at], room = entries[at], room - entries[at].size
        self.entries = kept

    def shrink(self) -> None:
        """After running out of memory, hold nothing now and half as much from then on."""
        if self.entries:
            self.budget = sum(entry.size for entry in self.entries.values()) // 2
        self.entries = {}


class Heap:
    """Keeps the process's memory near the cache's budget.

    glibc holds on to the blocks of evicted activations, and later ones of other sizes do not fit.
    """

    def __init__(self, budget: int) -> None:
        is_linux = sys.platform == "linux"
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if is_linux else None
        self._most = _resident() + budget + SLACK_BYTES if self._trim else 0

    def check(self) -> None:
        """Return free pages only when that is needed: touching them again takes time."""
        if self._trim and _resident() > self._most:
            self._trim(0)
            self._most = max(self._most, _resident() + SLACK_BYTES)


def _resident() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
