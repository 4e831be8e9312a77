"""The steps of a class: one with `state_dict`, or a `tune.Trainable`."""

import contextlib
import os
import sys
import tempfile
from types import SimpleNamespace
from typing import Any
from unittest import mock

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
        yield TrialResult(
            metrics, dumped(trial.state_dict()) if hasattr(trial, "state_dict") else None
        )


def is_trainable(code: Any) -> bool:
    tune = sys.modules.get("ray.tune")
    return tune is not None and isinstance(code, type) and issubclass(code, tune.Trainable)


def saves_checkpoints(cls: Any) -> bool:
    return cls.save_checkpoint is not sys.modules["ray.tune"].Trainable.save_checkpoint


def trainable_steps(
    cls: Any, config: dict[str, Any], parameters: dict[str, Any], origin: ResumePoint, folder: str
) -> Steps:
    from ray import tune
    from ray.train._internal.session import _TrainingResult
    from ray.tune.result import AUTO_RESULT_KEYS, TRIAL_INFO

    class Hosted(cls):
        def setup(self, config: dict[str, Any]) -> None:
            super().setup(config, **parameters)

        def _setup_logdir(self) -> None:  # Tune would make one in the user's home.
            pass

        @property
        def logdir(self) -> str:
            os.makedirs(folder, exist_ok=True)
            return folder

    name = os.path.basename(folder)
    about = {TRIAL_INFO: SimpleNamespace(trial_id=name, trial_name=name, trial_resources=None)}
    # Without a running Ray, finding the address would ask for a route to the internet.
    with mock.patch("ray.util.get_node_ip_address", return_value="127.0.0.1"):
        trial = Hosted(config | about)
    with contextlib.ExitStack() as stack:
        stack.callback(trial.stop)
        if origin.state is not None:
            files = unzipped(origin.state, stack.enter_context(tempfile.TemporaryDirectory()))
            checkpoint = tune.Checkpoint.from_directory(files)
            trial.restore(_TrainingResult(checkpoint, {"training_iteration": origin.step}))
        while True:
            added = {*AUTO_RESULT_KEYS, "trial_id"} - {"timesteps_total", "episodes_total"}
            metrics = {key: value for key, value in trial.train().items() if key not in added}
            state = None
            if saves_checkpoints(cls):
                with tempfile.TemporaryDirectory() as files:
                    trial.save(files)
                    state = zipped(files)
            yield TrialResult(metrics, state)
