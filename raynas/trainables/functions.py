"""The steps of a function that returns, yields or calls `tune.report`."""

import contextlib
import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

from raynas.system import tune_internals
from raynas.trainables.states import unzipped, zipped
from raynas.trial import HasSteps, ResumePoint, Steps
from raynas.trial_result import TrialResult


def steps(
    function: Callable[..., Any],
    config: dict[str, Any],
    parameters: dict[str, Any],
    origin: ResumePoint,
    folder: str,
) -> Steps:
    # `tune.report` must hand a step over from deep in the user's stack. A thread could too, but
    # the alarm of `trial_seconds` and Ctrl-C reach only the main one.
    from greenlet import getcurrent, greenlet

    def run() -> TrialResult | None:
        returned = function(config, **parameters)
        if inspect.isgenerator(returned):
            if not origin.trial:  # It is being run in one go, and has done nothing yet.
                raise HasSteps
            with contextlib.closing(returned):
                for metrics in returned:
                    session.report(metrics)
            return None
        if session.reported and not isinstance(returned, Mapping):
            return None
        return TrialResult(returned, last=True)

    session, runner = _Session(origin, folder, getcurrent().switch), greenlet(run)
    try:
        while not runner.dead:
            with tune_internals.as_tune_session(session):
                step = runner.switch()
            if step is not None:
                yield step
    finally:
        if not runner.dead:
            runner.throw()
        session.files.close()


class _Session:
    """Replaces Tune's session, behind `tune.report`, `get_checkpoint` and `get_context`."""

    world_rank = None
    experiment_name = "raynas"

    def __init__(
        self, origin: ResumePoint, folder: str, hand_over: Callable[[TrialResult], Any]
    ) -> None:
        self.trial_id = self.trial_name = os.path.basename(folder)
        self.files, self.reported = contextlib.ExitStack(), False
        self._origin, self._folder, self._hand_over = origin, folder, hand_over
        self._repeats = origin.step  # If it does not load its checkpoint, it starts over.

    def report(self, metrics: Any, checkpoint: Any = None) -> None:
        self.reported = True
        if self._repeats:
            self._repeats -= 1
        elif checkpoint is None:
            self._hand_over(TrialResult(metrics))
        else:
            with checkpoint.as_directory() as folder:
                state = zipped(folder)
            self._hand_over(TrialResult(metrics, state))

    @property
    def loaded_checkpoint(self) -> Any:
        if self._origin.state is None:
            return None
        self._repeats = 0
        return unzipped(self._origin.state, self.files)

    @property
    def trial_dir(self) -> str:
        os.makedirs(self._folder, exist_ok=True)
        return self._folder

    @property
    def trial_resources(self) -> Any:
        from ray import tune

        return tune.PlacementGroupFactory([{"CPU": int(os.environ.get("OMP_NUM_THREADS", 1))}])
