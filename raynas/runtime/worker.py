"""A worker: one long-lived Tune trial, each step of which scores a batch of candidates."""

import faulthandler
import os
import time
from typing import Any

import ray
from ray import tune

from raynas.attempt import attempt, describe
from raynas.runtime.shipping import Parcel

LOG = "workers.log"
GRACE_SECONDS = 2.0  # For a trial that is deaf to the alarm, before its process is ended.
LONGEST_BATCH_SECONDS = 1.0


class Worker(tune.Trainable):
    def setup(self, config: dict[str, Any], **given: Any) -> None:
        self._mail = given["mail"]
        self._parcel: Parcel | None = given["parcel"]
        self._limit: float | None = given["trial_seconds"]
        self._gpu: bool = given["gpu"]

    def step(self) -> dict[str, Any]:
        if self._parcel is not None:
            return self._unpack(self._parcel)
        batch = ray.get(self._mail.get.remote(self.trial_id))
        if batch is None:
            return {"done": True}
        reports, started = [], time.monotonic()
        for genes in ray.cloudpickle.loads(batch):
            if self._limit is not None:
                faulthandler.dump_traceback_later(self._limit + GRACE_SECONDS, exit=True, file=2)
            reports.append(attempt(self._evaluator, self._space.from_genes(genes), self._limit))
            faulthandler.cancel_dump_traceback_later()
            if time.monotonic() - started > LONGEST_BATCH_SECONDS:
                break  # Slower than foreseen; the rest is shared out anew.
        return {"reports": reports, "batch_seconds": time.monotonic() - started}

    def _unpack(self, parcel: Parcel) -> dict[str, Any]:
        """The first step, so that a worker is given candidates only once it is ready."""
        self._parcel = None
        if parcel.folder.is_dir():  # On another machine, output stays in Ray's logs.
            with (parcel.folder / LOG).open("ab") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
        try:
            self._space, self._evaluator = parcel.unpack()
            self._evaluator.start(self._gpu)
        except Exception as error:
            return {"cannot_start": describe(error)}
        return {"reports": [], "actor": ray.get_runtime_context().current_actor}
