"""The actor where workers wait for their next task. Only the controller knows who has what."""

import asyncio
from collections import defaultdict
from typing import Any

import ray

from raynas.executors.ray.cluster import on_node


def opened() -> Any:
    """On this node, so that it does not leave with a worker's."""
    return ray.remote(**on_node())(RaynasQueue).remote()


class RaynasQueue:
    def __init__(self) -> None:
        self._boxes: defaultdict[str, asyncio.Queue[Any]] = defaultdict(asyncio.Queue)
        self._closed = False

    async def put(self, worker: str, batch: Any) -> None:
        self._boxes[worker].put_nowait(batch)

    async def get(self, worker: str) -> Any:
        """The next batch, or None when there will be no more."""
        batch = None if self._closed else await self._boxes[worker].get()
        if worker in self._boxes and self._boxes[worker].empty():
            del self._boxes[worker]  # Each stepwise trial has a box.
        return batch

    async def close(self) -> None:
        self._closed = True
        for box in self._boxes.values():
            box.put_nowait(None)
