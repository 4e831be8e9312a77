"""`Executor`: preparing the trial, and running a controller's candidates in this process."""

import contextlib
from collections.abc import Callable
from typing import Self

from raynas.engine.changes import record_weights
from raynas.engine.controller import Controller
from raynas.engine.plan import Plan
from raynas.engine.progress_bar import ProgressBar
from raynas.engine.stepwise_controller import StepwiseController
from raynas.errors import SearchError
from raynas.executors.attempt import StepwiseAttempt, attempt
from raynas.isolation import remove_abandoned_mirrors
from raynas.storage.directory import RunDirectory
from raynas.system import activity, gpu
from raynas.tracking.reads import Watcher
from raynas.trial import Evaluator, StepEvaluator
from raynas.trial_result import TrialResult

HERE = "this process"


class Executor:
    """Runs candidates inline, one after another. `RayExecutor` runs them on workers instead."""

    def __init__(self, folder: RunDirectory) -> None:
        self.folder, self._stack = folder, contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
        remove_abandoned_mirrors()  # Those of workers that were killed.

    def run(self, plan: Plan, controller: Controller, title: str) -> None:
        """Evaluate the controller's candidates until it wants no more."""
        evaluator, job = self._prepared(controller), plan.job
        with contextlib.ExitStack() as stack:
            if job.launch_group and plan.stepwise and isinstance(evaluator, StepEvaluator):
                group = job.launch_group(job, evaluator, plan.trial.workers)
                evaluator = stack.enter_context(group)
            else:
                evaluator.start(job.gpu)
            bar = stack.enter_context(ProgressBar(plan, controller, title))
            if isinstance(controller, StepwiseController):
                assert isinstance(evaluator, StepEvaluator)
                _run_stepwise(controller, evaluator, bar.refresh)
            else:
                _run(controller, evaluator, bar.refresh)

    def _prepared(self, controller: Controller) -> Evaluator:
        with Watcher() as watcher:
            evaluator = controller.trial.prepare(controller.job)
        self._stack.callback(evaluator.close)
        controller.record_reads(watcher.take())
        if not controller.job.finish:
            record_weights(self.folder, evaluator.fingerprint(), controller.history.has_scores)
        return evaluator


def _run(controller: Controller, evaluator: Evaluator, refresh: Callable[[], None]) -> None:
    watcher, limit = Watcher(), controller.search.trial_seconds
    while batch := controller.ask():
        activity.current().busy(HERE, "", batch[0])
        controller.tell(batch[0], result := attempt(evaluator, batch[0], limit, watcher))
        _stop_if_gpu_is_lost(result)
        refresh()


def _run_stepwise(
    controller: StepwiseController, evaluator: StepEvaluator, refresh: Callable[[], None]
) -> None:
    watcher, limit = Watcher(), controller.search.trial_seconds
    while task := controller.assign():
        number = task.origin.trial
        trial = StepwiseAttempt(controller.job.space, evaluator, task, limit, watcher)
        with contextlib.closing(trial):
            activity.current().busy(HERE, "", controller.running[number])
            while controller.report(number, result := trial.advance()):
                refresh()
        _stop_if_gpu_is_lost(result)
        refresh()


def _stop_if_gpu_is_lost(result: TrialResult) -> None:
    if result.error and gpu.is_lost():
        raise SearchError(
            f"this process's GPU no longer answers, after {result.error.splitlines()[0]}. The same "
            "command goes on with the other candidates. Without --inline, workers are replaced"
        )
