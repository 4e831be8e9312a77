"""A worker: one long-lived Tune trial, each step of which scores a batch of candidates."""

import faulthandler
import sys
import time
from typing import Any

import ray
from ray import tune

from raynas.attempt import attempt, describe
from raynas.runtime.shipping import Parcel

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
        sys.stdout.flush()
        return {"reports": reports, "batch_seconds": time.monotonic() - started}

    def _unpack(self, parcel: Parcel) -> dict[str, Any]:
        """The first step, so that a worker is given candidates only once it is ready."""
        self._mail.enrol.remote(self.trial_id, ray.get_runtime_context().current_actor)
        self._parcel = None
        try:
            self._space, self._evaluator = parcel.unpack(self._gpu)
            self._evaluator.start(self._gpu)
        except Exception as error:
            return {"cannot_start": describe(error)}
        return {"reports": []}
