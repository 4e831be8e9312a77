"""The user's Tune callbacks, where a Tune trial is a worker that scores many candidates."""

import time
from collections.abc import Sequence
from typing import Any

from ray.tune.callback import CallbackList
from ray.tune.experiment import Trial

from raynas.errors import SearchError
from raynas.goal import Goal
from raynas.trial_result import Event, TrialResult


class PerCandidate:
    """Shows each candidate as a trial of its own, so that it is a run in MLflow or W&B."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        self._callbacks, self._any = CallbackList(list(callbacks)), bool(callbacks)
        self._trials: list[Trial] = []

    def call(self, hook: str, **arguments: Any) -> None:
        trials = {} if hook == "setup" else {"trials": self._trials}
        try:
            getattr(self._callbacks, hook)(**trials, **arguments)
        except Exception as error:
            raise SearchError(
                f"a callback failed in {hook}: {type(error).__name__}: {error}. The results so far "
                "are safe, and the same command goes on from them"
            ) from error

    def tell(
        self, result: TrialResult, number: int, goal: Goal, worker: Trial, iteration: int
    ) -> None:
        if not self._any:
            return
        name, row = f"candidate_{number}", result.row(goal)
        trial = Trial(
            "candidate",
            stub=True,
            config=dict(result.choices),
            evaluated_params=dict(result.choices),
            trial_id=f"{worker.trial_id}_{number}",
            storage=worker.storage,
            placement_group_factory=worker.placement_group_factory,
            trial_name_creator=lambda _: name,
            trial_dirname_creator=lambda trial: f"{name}_{worker.trial_id}",
        )
        trial.init_local_path()
        self._trials.append(trial)
        trial.set_status(Trial.RUNNING)
        self.call("on_trial_start", iteration=iteration, trial=trial)
        if row["status"] == "failed":
            trial.set_status(Trial.ERROR)
            self.call("on_trial_error", iteration=iteration, trial=trial)
            return
        added: Event = {"training_iteration": 1, "done": True, "timestamp": int(time.time())}
        added |= {"trial_id": trial.trial_id, "config": trial.config}
        seen = {key: value for key, value in row.items() if key not in trial.config} | added
        trial.run_metadata.last_result = seen
        self.call("on_trial_result", iteration=iteration, trial=trial, result=dict(seen))
        trial.set_status(Trial.TERMINATED)
        self.call("on_trial_complete", iteration=iteration, trial=trial)
