"""The steps of a class: one with `state_dict`, or a `tune.Trainable`."""

import contextlib
import os
import sys
import tempfile
from types import SimpleNamespace
from typing import Any

from raynas.system import tune_internals
from raynas.trainables.states import dumped, loaded, unzipped, zipped
from raynas.trial import ResumePoint, Steps
from raynas.trial_result import TrialResult


def steps(cls: type, config: dict[str, Any], _: Any, origin: ResumePoint, folder: str) -> Steps:
    trial = cls(config)
    if origin.state is not None:
        trial.load_state_dict(loaded(origin.state))
        if hasattr(trial, "configure"):  # The state may hold another member's settings.
            trial.configure(config)
    while True:
        metrics = trial.step()
        state = dumped(trial.state_dict()) if hasattr(trial, "state_dict") else None
        yield TrialResult(metrics, state)


def is_trainable(code: Any) -> bool:
    tune = sys.modules.get("ray.tune")
    return tune is not None and isinstance(code, type) and issubclass(code, tune.Trainable)


def saves_checkpoints(cls: Any) -> bool:
    return cls.save_checkpoint is not sys.modules["ray.tune"].Trainable.save_checkpoint


def trainable_steps(
    cls: Any, config: dict[str, Any], parameters: dict[str, Any], origin: ResumePoint, folder: str
) -> Steps:
    from ray.tune.result import AUTO_RESULT_KEYS, TRIAL_INFO

    name = os.path.basename(folder)
    about = {TRIAL_INFO: SimpleNamespace(trial_id=name, trial_name=name, trial_resources=None)}
    trial = tune_internals.hosted(cls, config | about, parameters, folder)
    with contextlib.ExitStack() as stack:
        stack.callback(trial.stop)
        if origin.state is not None:
            tune_internals.restore(trial, unzipped(origin.state, stack), origin.step)
        added = {*AUTO_RESULT_KEYS, "trial_id"} - {"timesteps_total", "episodes_total"}
        while True:
            metrics = {key: value for key, value in trial.train().items() if key not in added}
            state = None
            if saves_checkpoints(cls):
                with tempfile.TemporaryDirectory() as files:
                    trial.save(files)
                    state = zipped(files)
            yield TrialResult(metrics, state)
