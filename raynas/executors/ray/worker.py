"""The Tune trainables that run on workers: one scores batches, and one runs stepwise trials."""

import contextlib
import faulthandler
import os
import signal
import time
from collections.abc import Iterator
from typing import Any

import ray
from ray import tune

from raynas.errors import SearchError
from raynas.executors.attempt import StepwiseAttempt, attempt, describe
from raynas.executors.ray.payload import Payload
from raynas.executors.ray.resources import Resources
from raynas.storage.shared import SharedStorage
from raynas.system import gpu
from raynas.tracking.reads import Watcher
from raynas.trial_result import TrialResult

GRACE_SECONDS = 2.0  # How long after an ignored alarm the trial's process is ended.
LONGEST_BATCH_SECONDS = 1.0
UNUSABLE_GPU = "Ray sees a GPU that torch cannot use"


class _Worker(tune.Trainable):
    """Unpacks the payload in its first step, and takes its work from the task queue."""

    _label = "raynas"
    _evaluator: Any = None

    def __repr__(self) -> str:  # Ray's dashboard and logs show it.
        return self._label

    def setup(self, config: dict[str, Any], **given: Any) -> None:
        # Ray's handler would raise `SystemExit` inside the trial, and so fail the candidate.
        with contextlib.suppress(ValueError):  # Only the main thread can set a handler.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._queue = given["queue"]
        self._payload: Payload | None = given["payload"]
        self._limit: float | None = given["trial_seconds"]
        self._resources: Resources = given["resources"]
        self._group_size: int = given.get("group_size", 1)
        self._storage_given: SharedStorage | None = given.get("storage")
        self._label = f"{given['payload'].folder.name} {self._role(config)}"

    def _role(self, config: dict[str, Any]) -> str:
        return "trials"

    def _unpack(self, payload: Payload) -> str | None:
        """Load and start the evaluator. If that fails, give the reason."""
        self._payload = None
        payload.log_output()
        os.environ["RAY_CHDIR_TO_TRIAL_DIR"] = "0"  # Or a reused actor loses relative paths.
        try:
            self._space, evaluator = payload.unpack(self._resources.cpus)
            if self._storage_given and not self._storage_given.is_reached():
                return f"the node {self.get_current_ip_pid()[0]} does not reach `storage`"
            if self._group_size > 1:
                from raynas.executors.ray.data_parallel import DataParallelGroup

                evaluator = DataParallelGroup(payload, self._group_size, self._resources)
            os.environ[gpu.SHARE] = str(self._resources.gpus or 1)
            evaluator.start(self._resources.gpus > 0)
            if self._resources.gpus and str(getattr(evaluator, "device", "")) == "cpu":
                return f"{UNUSABLE_GPU} on {self.get_current_ip_pid()[0]}. To do without: gpus=0"
        except Exception as error:
            return describe(error)
        self._evaluator = evaluator
        self._watcher = Watcher()
        return None

    def cleanup(self) -> None:
        if self._evaluator is not None:
            self._evaluator.close()

    def _receive(self) -> Any:
        pickled = ray.get(self._queue.get.remote(self.trial_id))
        return None if pickled is None else ray.cloudpickle.loads(pickled)


class BatchWorker(_Worker):
    """Scores one batch of candidates in each step, for the whole search."""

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
        for genes, repeat, hint in batch:
            with _deadline(self._limit):
                candidate = self._space.from_genes(genes, repeat)
                candidate.hint = hint
                reports.append(attempt(self._evaluator, candidate, self._limit, self._watcher))
            _exit_if_gpu_is_lost(reports[-1])
            if time.monotonic() - started > LONGEST_BATCH_SECONDS:
                break  # The batch is too slow, so the driver hands out the rest again.
        return {"reports": reports, "batch_seconds": time.monotonic() - started}


class StepwiseWorker(_Worker):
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
        _exit_if_gpu_is_lost(report)
        return {"report": report, "training_iteration": report.step}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        if self._stepping:
            self._stepping.close()
        self._stepping = None
        return True

    def cleanup(self) -> None:
        self.reset_config({})
        super().cleanup()


def _exit_if_gpu_is_lost(result: TrialResult) -> None:
    """Every later candidate would fail here. A dead worker is replaced, and its work redone."""
    if result.error and gpu.is_lost():
        print(f"This worker's GPU no longer answers, after {result.error}", flush=True)
        os._exit(1)


@contextlib.contextmanager
def _deadline(seconds: float | None) -> Iterator[None]:
    if seconds is not None:
        faulthandler.dump_traceback_later(seconds + GRACE_SECONDS, exit=True, file=2)
    yield
    faulthandler.cancel_dump_traceback_later()
