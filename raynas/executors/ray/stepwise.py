"""Stepwise trials on Tune: a Tune trial for each, so that Tune's loggers see its curve.

The controller decides what runs, pauses and stops. This file passes that on to Tune's searcher and
scheduler. Checkpoints travel with tasks and reports, so nodes need no shared disk.
"""

import time
from collections import deque
from typing import Any

from ray import cloudpickle
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler

from raynas.engine.stepwise_controller import StepwiseController, StepwiseTask
from raynas.executors.ray.crashes import Crashes
from raynas.executors.ray.experiment import Experiment, Setting, cannot_start
from raynas.executors.ray.worker import StepwiseWorker
from raynas.system import ray_internals


def run(controller: StepwiseController, setting: Setting) -> None:
    group_size, each = controller.trial.workers, setting.resources
    executor = StepwiseExecutor(controller, setting)
    executor.fit(
        StepwiseWorker,
        # Ray Train reserves a group's processors itself, and the trial only waits for it.
        {"memory": 2**20} if group_size > 1 else {"CPU": each.cpus, "GPU": each.gpus},
        {"group_size": group_size, "storage": controller.storage},
        controller.search.callbacks or (),
        scheduler=_PassThroughScheduler(executor),
        reuse_actors=group_size == 1,  # An idle one would keep its group's processors from others.
        trial_name_creator=lambda trial: f"trial_{executor.numbers[trial.trial_id]}",
    )


class StepwiseExecutor(Experiment):
    """Starts a Tune trial for each of the controller's, and reports its steps back."""

    controller: StepwiseController

    def __init__(self, controller: StepwiseController, setting: Setting) -> None:
        super().__init__(controller, setting)
        self.numbers: dict[str, int] = {}  # The controller's, by Tune's id.
        self._new: deque[int] = deque()  # Waiting for a Tune trial.
        self.due: deque[Trial] = deque()  # Waiting for an actor.
        self.paused: dict[int, Trial] = {}
        self._crashes = Crashes(controller.search.trial_seconds)
        self._known: dict[str, Any] = {}  # The costs of the trial that was judged last.
        self._tasks: dict[int, StepwiseTask] = {}
        self._active: dict[int, tuple[Trial, float]] = {}  # With the time of its last report.

    def on_step_begin(self, iteration: int, trials: Any, **_: Any) -> None:
        super().on_step_begin(iteration, trials)
        with self._guarded():
            while not self.closed and len(self._tasks) + len(self._active) < self.workers:
                if (task := self.controller.assign()) is None:
                    break
                number = task.origin.trial
                self._tasks[number] = task
                if trial := self.paused.pop(number, None):
                    trial.set_config(self._config(number))
                    self.due.append(trial)
                else:
                    self._new.append(number)
            if not self._tasks and not self._active:
                self._close()

    def next_config(self, trial_id: str, unfinished: int) -> dict[str, Any] | None:
        if not self._new:
            return None
        self.numbers[trial_id] = number = self._new.popleft()
        return self._config(number)

    def _config(self, number: int) -> dict[str, Any]:
        return dict(self.controller.running[number].values)

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        super().on_trial_start(iteration, trials, trial)
        number = self.numbers[trial.trial_id]
        self._mark_active(number, trial)
        self.queue.put.remote(trial.trial_id, cloudpickle.dumps(self._tasks.pop(number)))

    def _mark_active(self, number: int, trial: Trial) -> None:
        self._active[number] = trial, time.monotonic()
        if state := self.controller.history.trial_states.get(number):
            doing = f"step {state.step + 1} of {self.controller.running[number]}"
            self.activity.busy(f"trial {number}", self._node(trial), doing)

    def _mark_inactive(self, number: int) -> float:
        """Gives the seconds since the trial's last report."""
        self.activity.leave(f"trial {number}")
        now = time.monotonic()
        return now - self._active.pop(number, (None, now))[1]

    def decide(self, trial: Trial, result: dict[str, Any]) -> str:
        """Report a step to the controller, and give its decision in Tune's terms."""
        number = self.numbers[trial.trial_id]
        self._mark_inactive(number)
        self._false_starts = 0
        with self._guarded():
            if problem := result.get("cannot_start"):
                raise cannot_start(problem)
            self._known = self.controller.known(number) if number in self.controller.running else {}
            if not self.closed and self.controller.report(number, result["report"]):
                self._mark_active(number, trial)
                return FIFOScheduler.CONTINUE
            if not self.closed and number in self.controller.running:
                self.paused[number] = trial
                return FIFOScheduler.PAUSE
        return FIFOScheduler.STOP

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: Any, **_: Any
    ) -> None:
        """The loggers come after this callback, and see plain metrics."""
        if report := result.pop("report", None):
            metrics = report.metrics
            if not report.error and report.step == trial.last_result.get("training_iteration"):
                metrics = trial.last_result  # It has ended without a further step.
            result |= metrics | self._known | result

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        with self._guarded():
            number = self.numbers[trial.trial_id]
            started = self._tasks.pop(number, None) is None
            seconds = self._mark_inactive(number)
            if self.closed:
                return
            if number in self.controller.running:
                error = self._blame(number, trial, seconds) if started else None
                self.controller.lose(number, error)
            if not started:
                self._false_start()

    def _blame(self, number: int, trial: Trial, seconds: float) -> str | None:
        step = number, self.controller.history.trial_states[number].step
        if self._lost_its_node(trial, step):
            return None
        return self._crashes.error_for(step, seconds + self.controller.seconds_of(number))

    def _busy(self) -> list[Any]:
        return [trial for trial, _ in self._active.values()]


class _PassThroughScheduler(FIFOScheduler):
    """Gives Tune the decisions that the controller has made."""

    supports_buffered_results = False

    def __init__(self, executor: StepwiseExecutor) -> None:
        super().__init__()
        self.executor, self._kept_actors = executor, 0
        self._needs: Any = None

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        self._needs = trial.placement_group_factory
        self.executor.due.append(trial)

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        decision = self.executor.decide(trial, result)
        if decision != self.PAUSE:
            return decision
        tune_controller.pause_trial(trial, should_checkpoint=False)  # The controller has one.
        return self.NOOP

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        """The newest that is due. It can reuse an idle actor, where an older one has its own."""
        executor = self.executor
        if self._needs and self._kept_actors != executor.workers:
            more = executor.workers - self._kept_actors
            ray_internals.keep_idle_actors(tune_controller, self._needs, more)
            self._kept_actors = executor.workers
        for number in executor.paused.keys() - executor.controller.running.keys():
            tune_controller.stop_trial(executor.paused.pop(number))
        while executor.due:
            if (trial := executor.due.pop()).status in (Trial.PENDING, Trial.PAUSED):
                return trial
        return None
