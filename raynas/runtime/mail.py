"""The actor where workers wait for batches. It holds no truth: the ledger knows who has what."""

import asyncio
import contextlib
from collections import defaultdict
from typing import Any

import ray


class Mail:
    def __init__(self) -> None:
        self._boxes: defaultdict[str, asyncio.Queue[Any]] = defaultdict(asyncio.Queue)
        self._workers: dict[str, Any] = {}
        self._closed = False

    async def enrol(self, worker: str, actor: Any) -> None:
        self._workers[worker] = actor

    async def put(self, worker: str, batch: Any) -> None:
        self._boxes[worker].put_nowait(batch)

    async def get(self, worker: str) -> Any:
        """The next batch, or None when there will be no more."""
        return None if self._closed else await self._boxes[worker].get()

    async def close(self, busy: list[str]) -> None:
        """Send every worker home, and end those whose work nobody will read."""
        self._closed = True
        for box in self._boxes.values():
            box.put_nowait(None)
        for worker in busy:
            with contextlib.suppress(KeyError):
                ray.kill(self._workers[worker])
