"""Trials without steps on Tune: long-lived workers that are given batches of candidates.

A Tune trial for each candidate would cost some 20 ms of the driver and drop warm workers.
"""

import math
import time
from typing import Any

from ray import cloudpickle

from raynas.engine.controller import Controller
from raynas.executors.ray.callbacks import PerCandidate
from raynas.executors.ray.crashes import Crashes
from raynas.executors.ray.experiment import Experiment, Setting, cannot_start
from raynas.executors.ray.worker import BatchWorker
from raynas.spaces.candidate import Candidate
from raynas.trial_result import TrialResult

BATCH_SECONDS = 0.25  # At this length a worker takes about 2% of the driver.
LARGEST_BATCH = 1000


def run(controller: Controller, setting: Setting) -> None:
    executor = BatchedExecutor(controller, setting)
    executor.fit(
        BatchWorker,
        {"CPU": setting.resources.cpus, "GPU": setting.resources.gpus},
        {},
        trial_name_creator=lambda trial: f"worker_{trial.config['worker']}",
    )


class BatchedExecutor(Experiment):
    """Each Tune trial is a worker. Its results go to the controller, and it gets a new batch.

    The batch size adapts, so that a batch takes about `BATCH_SECONDS`.
    """

    def __init__(self, controller: Controller, setting: Setting) -> None:
        super().__init__(controller, setting)
        self._callbacks = PerCandidate(controller.search.callbacks or ())
        self._idle: list[Any] = []
        self._held: dict[Any, tuple[list[Candidate], float]] = {}  # By Tune's trial.
        self._batch_size, self._started = 1, 0
        self._suspects: set[str] = set()  # They were in a batch when its worker died.
        self._crashes = Crashes(controller.search.trial_seconds)

    def next_config(self, trial_id: str, unfinished: int) -> dict[str, Any] | None:
        """A worker whenever there are too few, so a dead one is replaced."""
        if unfinished >= self.workers:
            return None
        self._started += 1
        return {"worker": self._started}

    def setup(self, *_: Any, **about: Any) -> None:
        self._callbacks.call("setup", **about)

    def on_step_begin(self, iteration: int, trials: Any, **_: Any) -> None:
        super().on_step_begin(iteration, trials)
        with self._guarded():
            self._callbacks.call("on_step_begin", iteration=iteration)

    def on_step_end(self, iteration: int, trials: Any, **_: Any) -> None:
        with self._guarded():
            self._callbacks.call("on_step_end", iteration=iteration)
        super().on_step_end(iteration, trials)

    def on_experiment_end(self, trials: Any, **_: Any) -> None:
        with self._guarded():
            self._callbacks.call("on_experiment_end")

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        super().on_trial_start(iteration, trials, trial)
        trial.evaluated_params = {}  # Its number is no hyper-parameter for TensorBoard.
        self._show(trial, "loading the trial")

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: Any, **_: Any
    ) -> None:
        reports, problem = result.pop("reports", None), result.pop("cannot_start", None)
        with self._guarded():
            if problem:
                raise cannot_start(problem)
            if reports is None or self.closed:
                return
            self._false_starts = 0
            batch = self._held.pop(trial, ([], 0))[0]
            self.controller.give_back(batch[len(reports) :])
            for candidate, report in zip(batch, reports, strict=False):
                self._tell(candidate, report, trial, iteration)
            if reports:
                fitting = BATCH_SECONDS * len(reports) / max(result["batch_seconds"], 1e-6)
                self._batch_size = max(1, int(min(fitting, 2 * self._batch_size, LARGEST_BATCH)))
                last = reports[-1]  # Tune's loggers come next.
                result |= last.metrics | result | {"config": last.choices}
            result["evaluations"] = self.controller.count
            self._idle.append(trial)
            self._show(trial, None)
            self._hand_out()

    def _tell(self, candidate: Candidate, report: TrialResult, trial: Any, iteration: int) -> None:
        self.controller.tell(candidate, report, trial.config["worker"])
        self._suspects.discard(candidate.key)
        if not report.has_steps:
            count = len(self.controller.history.results)
            number = count if report.replaces is None else report.replaces + 1
            self._callbacks.tell(report, number, self.controller.goal, trial, iteration)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        with self._guarded():
            if self.closed:
                return
            self.activity.leave(_name(trial))
            work = self._held[trial][0][0].key if trial in self._held else trial
            blameless = self._lost_its_node(trial, work)
            if trial in self._held:
                batch, since = self._held.pop(trial)
                if not blameless and (error := self._blame(batch, since)):
                    self._tell(batch[0], TrialResult({}, error=error), trial, iteration)
                else:
                    self.controller.give_back(batch)
            elif trial in self._idle:
                self._idle.remove(trial)
            elif not blameless:
                self._false_start()
            self._hand_out()

    def _blame(self, batch: list[Candidate], since: float) -> str | None:
        """After a death, a batch is handed out one by one, to find which candidate caused it."""
        self._suspects.update(candidate.key for candidate in batch)
        if len(batch) > 1:
            return None
        return self._crashes.error_for(batch[0].key, time.monotonic() - since)

    def _hand_out(self) -> None:
        while self._idle:
            share = math.ceil(min(self.controller.wanted, 1e9) / self.workers)
            most = 1 if self._suspects else min(self._batch_size, share)
            batch = self.controller.ask(most, self._idle[-1].config["worker"])
            if not batch:
                break
            worker = self._idle.pop()
            self._held[worker] = batch, time.monotonic()
            message = [(x.genes, x.repeat, x.hint) for x in batch]
            self.queue.put.remote(worker.trial_id, cloudpickle.dumps(message))
            self._show(worker, batch[0] if len(batch) == 1 else f"{len(batch)} candidates")
        if not self._held and not self.controller.has_work():
            self._close()

    def _show(self, trial: Any, doing: object) -> None:
        self.activity.busy(_name(trial), self._node(trial), doing)

    def _busy(self) -> list[Any]:
        return list(self._held)


def _name(trial: Any) -> str:
    return f"worker {trial.config['worker']}"
