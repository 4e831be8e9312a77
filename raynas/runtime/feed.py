"""Short evaluations on Tune: long-lived workers, and the callback that feeds them from the ledger.

A Tune trial for each candidate would cost some 20 ms of the driver and drop warm workers.
"""

import math
import time
from collections.abc import Callable
from typing import Any

from ray import cloudpickle
from ray.tune.search import Searcher

from raynas.attempt import DIED_TWICE, Report, overtime
from raynas.errors import SearchError
from raynas.ledger import Ledger
from raynas.resources import Resources
from raynas.runtime.experiment import Experiment
from raynas.runtime.shipping import LOG, Parcel
from raynas.runtime.worker import Worker
from raynas.spaces.space import Candidate

BATCH_SECONDS = 0.25  # At this length a worker takes about 2% of the driver.
LARGEST_BATCH = 1000
FALSE_STARTS = 3


def run(ledger: Ledger, parcel: Parcel, resources: Resources, refresh: Callable[[], None]) -> None:
    workers = int(min(resources.workers, ledger.wanted, ledger.plan.size))
    Feed(ledger, workers, refresh).fit(
        Worker,
        {"parcel": parcel, "resources": resources},
        {"cpu": resources.cpus, "gpu": resources.gpus},
        search_alg=_Hire(),
        max_concurrent_trials=workers,
        trial_name_creator=lambda trial: f"worker_{trial.config['worker']}",
    )


class Feed(Experiment):
    def __init__(self, ledger: Ledger, workers: int, refresh: Callable[[], None]) -> None:
        super().__init__(ledger, workers, refresh)
        self._actors: dict[str, Any] = {}
        self._idle: list[str] = []
        self._held: dict[str, tuple[list[Candidate], float]] = {}
        self._batch_size = 1
        self._suspects: set[str] = set()  # They were in a batch when its worker died.
        self._killers: set[str] = set()  # They were alone when it did.
        self._false_starts = 0

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: Any, **_: Any
    ) -> None:
        reports, problem = result.pop("reports", None), result.pop("cannot_start", None)
        if "actor" in result:
            self._actors[trial.trial_id] = result.pop("actor")
        with self._guarded():
            if problem:
                raise SearchError(f"a worker could not load the trial: {problem}")
            if reports is None or self.closed:
                return
            self._false_starts = 0
            batch, _dealt = self._held.pop(trial.trial_id, ([], 0))
            self.ledger.give_back(batch[len(reports) :])
            for candidate, report in zip(batch, reports, strict=False):
                self.ledger.tell(candidate, report, trial.config["worker"])
                self._suspects.discard(candidate.key)
            if reports:
                fitting = BATCH_SECONDS * len(reports) / max(result["batch_seconds"], 1e-6)
                self._batch_size = max(1, int(min(fitting, 2 * self._batch_size, LARGEST_BATCH)))
            if best := self.ledger.best:
                result |= {f"best/{name}": best[name] for name in self.ledger.goal.objectives}
            result["evaluations"] = self.ledger.count
            self._idle.append(trial.trial_id)
            self._deal()

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        with self._guarded():
            if self.closed:
                return
            if trial.trial_id in self._held:
                self._recover(*self._held.pop(trial.trial_id), trial.config["worker"])
            elif trial.trial_id in self._idle:
                self._idle.remove(trial.trial_id)
            else:
                self._false_starts += 1
                if self._false_starts >= FALSE_STARTS * self.workers:
                    raise SearchError(
                        "workers keep dying as they start, as when memory runs out. Try fewer "
                        "`workers`, or --inline to see the fault. Their output is in "
                        f"{self.ledger.plan.job.folder / LOG}"
                    )
            self._deal()

    def _recover(self, batch: list[Candidate], dealt: float, worker: int) -> None:
        """Give a dead worker's batch out again, one by one, and fail what kills a worker twice."""
        limit, first = self.ledger.plan.search.trial_seconds, batch[0]
        if len(batch) == 1 and limit is not None and time.monotonic() - dealt > limit:
            self.ledger.tell(first, Report(error=overtime(limit)), worker)
        elif len(batch) == 1 and first.key in self._killers:
            self.ledger.tell(first, Report(error=DIED_TWICE), worker)
        else:
            if len(batch) == 1:
                self._killers.add(first.key)
            self._suspects.update(candidate.key for candidate in batch)
            self.ledger.give_back(batch)
            return
        self._suspects.discard(first.key)

    def _deal(self) -> None:
        while self._idle:
            share = math.ceil(min(self.ledger.wanted, 1e9) / self.workers)
            batch = self.ledger.ask(1 if self._suspects else min(self._batch_size, share))
            if not batch:
                break
            worker = self._idle.pop()
            self._held[worker] = batch, time.monotonic()
            self.mail.put.remote(worker, cloudpickle.dumps([c.genes for c in batch]))
        if not self._held and not self.ledger.has_work():
            self._close()

    def _busy(self) -> list[Any]:
        return [self._actors[worker] for worker in self._held]


class _Hire(Searcher):
    """Suggests a worker whenever there is room for one, so a dead one is replaced."""

    hired = 0

    def suggest(self, trial_id: str) -> dict[str, Any]:
        self.hired += 1
        return {"worker": self.hired}

    def on_trial_complete(self, *_: Any, **__: Any) -> None:
        pass
