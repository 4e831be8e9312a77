"""The actor where workers wait for their next task. Only the controller knows who has what."""

import asyncio
import sys
from collections import defaultdict
from typing import Any

import ray


def opened(options: dict[str, Any]) -> Any:
    """Start the actor. It is sent by value, so that its process imports nothing more."""
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    # With an environment of its own, it takes none of the workers that were started for trials.
    return ray.remote(runtime_env={"env_vars": {"RAYNAS_QUEUE": "1"}}, **options)(
        RaynasQueue
    ).remote()


class RaynasQueue:
    """A queue of messages for each worker. Ray's dashboard shows this class's name."""

    def __init__(self) -> None:
        self._queues: defaultdict[str, asyncio.Queue[Any]] = defaultdict(asyncio.Queue)
        self._closed = False

    async def put(self, worker: str, message: Any) -> None:
        self._queues[worker].put_nowait(message)

    async def get(self, worker: str) -> Any:
        """The next message, or None when there will be no more."""
        message = None if self._closed else await self._queues[worker].get()
        if worker in self._queues and self._queues[worker].empty():
            del self._queues[worker]  # Each stepwise trial has a queue.
        return message

    async def close(self) -> None:
        self._closed = True
        for queue in self._queues.values():
            queue.put_nowait(None)
