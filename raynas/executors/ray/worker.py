"""The workers: Tune trials whose steps score batches of candidates, or are those of one."""

import contextlib
import faulthandler
import os
import time
from collections.abc import Iterator
from typing import Any

import ray
from ray import tune

from raynas.errors import SearchError
from raynas.executors.attempt import StepwiseAttempt, attempt, describe
from raynas.executors.ray.payload import Payload
from raynas.executors.resources import Resources
from raynas.storage.shared import SharedStorage
from raynas.tracking.reads import Watcher

GRACE_SECONDS = 2.0  # For a trial that is deaf to the alarm, before its process is ended.
LONGEST_BATCH_SECONDS = 1.0


class _Unpacking(tune.Trainable):
    def __repr__(self) -> str:  # Ray's dashboard and logs show it.
        return str(getattr(self, "_label", "raynas"))

    def setup(self, config: dict[str, Any], **given: Any) -> None:
        self._queue = given["queue"]
        self._payload: Payload | None = given["payload"]
        self._limit: float | None = given["trial_seconds"]
        self._resources: Resources = given["resources"]
        self._group_size: int = given.get("group_size", 1)
        self._storage_given: SharedStorage | None = given.get("storage")
        self._label = f"{self._payload.folder.name} {self._role(config)}" if self._payload else ""

    def _role(self, config: dict[str, Any]) -> str:
        return "trials"

    def _unpack(self, payload: Payload) -> str | None:
        """Get ready, or say what stands in the way."""
        self._payload = None
        payload.log_output()
        os.environ["RAY_CHDIR_TO_TRIAL_DIR"] = "0"  # Or a reused actor loses relative paths.
        try:
            self._space, evaluator = payload.unpack(self._resources.cpus)
            if self._storage_given and not self._storage_given.is_reached():
                return f"the node {self._local_ip} does not reach `storage`"
            if self._group_size > 1:
                from raynas.executors.ray.data_parallel import DataParallelGroup

                evaluator = DataParallelGroup(payload, self._group_size, self._resources)
            evaluator.start(self._resources.gpus > 0)
        except Exception as error:
            return describe(error)
        self._evaluator: Any = evaluator
        self._watcher = Watcher()
        return None

    def cleanup(self) -> None:
        if hasattr(self, "_evaluator"):
            self._evaluator.close()

    def _receive(self) -> Any:
        pickled = ray.get(self._queue.get.remote(self.trial_id))
        return pickled and ray.cloudpickle.loads(pickled)


class BatchWorker(_Unpacking):
    """Lives as long as the search."""

    def _role(self, config: dict[str, Any]) -> str:
        return f"worker {config['worker']}"

    def step(self) -> dict[str, Any]:
        if self._payload is not None:  # A worker is given candidates only once it is ready.
            if problem := self._unpack(self._payload):
                return {"cannot_start": problem}
            return {"reports": []}
        batch = self._receive()
        if batch is None:
            return {"done": True}
        reports, started = [], time.monotonic()
        for genes, hint in batch:
            with _deadline(self._limit):
                candidate = self._space.from_genes(genes)
                candidate.hint = hint
                reports.append(attempt(self._evaluator, candidate, self._limit, self._watcher))
            if time.monotonic() - started > LONGEST_BATCH_SECONDS:
                break  # Slower than foreseen; the rest is shared out anew.
        return {"reports": reports, "batch_seconds": time.monotonic() - started}


class StepwiseWorker(_Unpacking):
    """Runs one stepwise trial. Tune then hands its actor, data and all, to the next."""

    _stepping: StepwiseAttempt | None = None

    def step(self) -> dict[str, Any]:
        if self._payload is not None and (problem := self._unpack(self._payload)):
            return {"cannot_start": problem}
        if self._stepping is None:
            if (task := self._receive()) is None:
                return {"done": True}
            try:
                self._stepping = StepwiseAttempt(
                    self._space, self._evaluator, task, self._limit, self._watcher
                )
            except SearchError as error:
                return {"cannot_start": str(error)}
        with _deadline(self._stepping.seconds_left):
            report = self._stepping.advance()
        return {"report": report, "training_iteration": report.step}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        if self._stepping:
            self._stepping.close()
        self._stepping = None
        return True

    def cleanup(self) -> None:
        self.reset_config({})
        super().cleanup()


@contextlib.contextmanager
def _deadline(seconds: float | None) -> Iterator[None]:
    if seconds is not None:
        faulthandler.dump_traceback_later(seconds + GRACE_SECONDS, exit=True, file=2)
    yield
    faulthandler.cancel_dump_traceback_later()
