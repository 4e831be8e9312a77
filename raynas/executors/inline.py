"""Running a controller's candidates in this process, one after another."""

import contextlib
from collections.abc import Callable

from raynas.engine.controller import Controller
from raynas.engine.stepwise_controller import StepwiseController
from raynas.executors.attempt import StepwiseAttempt, attempt
from raynas.system import activity
from raynas.tracking.reads import Watcher
from raynas.trial import Evaluator, StepEvaluator

HERE = "this process"


def run(controller: Controller, evaluator: Evaluator, refresh: Callable[[], None]) -> None:
    watcher, limit = Watcher(), controller.search.trial_seconds
    while batch := controller.ask():
        activity.current().busy(HERE, "", batch[0])
        controller.tell(batch[0], attempt(evaluator, batch[0], limit, watcher))
        refresh()


def run_stepwise(
    controller: StepwiseController, evaluator: StepEvaluator, refresh: Callable[[], None]
) -> None:
    watcher, limit = Watcher(), controller.search.trial_seconds
    while task := controller.assign():
        number = task.origin.trial
        trial = StepwiseAttempt(controller.job.space, evaluator, task, limit, watcher)
        with contextlib.closing(trial):
            activity.current().busy(HERE, "", controller.running[number])
            while controller.report(number, trial.advance()):
                refresh()
        refresh()
