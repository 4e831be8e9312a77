"""Every private name of Tune's schedulers and trainables that raynas reads, overrides or imitates.

Ray is imported only inside functions, so a search that runs inline does not load it.
`tests/system/test_ray_internals.py` checks each name against the installed Ray.
"""

import contextlib
import inspect
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

from raynas.system.scoped import patched

_parameters: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def mode(scheduler: Any) -> str | None:
    return getattr(scheduler, "_mode", None)


def time_metric(scheduler: Any) -> str | None:
    return getattr(scheduler, "_time_attr", None)


def has_reached_max_t(asha: Any, trial: Any) -> bool:
    return bool(trial.last_result[asha._time_attr] >= asha._max_t)


def has_finished_bracket(hyperband: Any, trial: Any) -> bool:
    return hyperband._trial_info[trial][0].finished()


def mutations(pbt: Any) -> dict[str, Any]:
    """The `hyperparam_mutations` of Tune's PBT, or the `hyperparam_bounds` of PB2."""
    return pbt._hyperparam_mutations or getattr(pbt, "_hyperparam_bounds", {})


def disable_config_log(pbt: Any) -> None:
    pbt._log_config = False


def saved_for_later(pbt: Any, trials: Iterable[Any]) -> list[Any]:
    """The checkpoints of those trials that an asynchronous PBT may copy to others later."""
    if pbt._synch:
        return []
    states = (pbt._trial_state[trial] for trial in trials)
    return [state.last_checkpoint for state in states if state.last_checkpoint]


class CheckpointManager:
    """Imitates a trial's checkpoint manager, where PBT leaves the checkpoint to continue from."""

    def __init__(self) -> None:
        self.checkpoint_config = SimpleNamespace(num_to_keep=None)
        self._latest_checkpoint_result: Any = None

    def take(self) -> Any:
        """The checkpoint that PBT has left since the last call, or None."""
        given, self._latest_checkpoint_result = self._latest_checkpoint_result, None
        return given.checkpoint if given else None


class ControllerHooks:
    """The private method that Tune's PBT calls on Tune's controller."""

    def _schedule_trial_save(self, trial: Any, result: Any = None) -> Any:
        return trial.checkpoint  # Each step is saved already.


class PBTHooks:
    """A base class, to go before Tune's PBT, that leaves its two decisions to public methods."""

    worst_and_best: Callable[..., tuple[list[Any], list[Any]]]  # Of each member's last result.
    explore: Callable[..., Any]  # The config of a trial that copies another.
    _trial_state: dict[Any, Any]
    _next_perturbation_sync: float

    @property
    def members(self) -> list[Any]:
        return list(self._trial_state)

    def set_barriers(self, passed: int, coming: int) -> None:
        """Set the last step at which all members were compared, and the next."""
        self._next_perturbation_sync = coming
        for state in self._trial_state.values():
            state.last_perturbation_time = state.last_train_time = passed

    def _quantiles(self) -> tuple[list[Any], list[Any]]:
        return self.worst_and_best({t: state.last_result for t, state in self._trial_state.items()})

    def _get_new_config(self, trial: Any, trial_to_clone: Any) -> tuple[Any, dict[str, str]]:
        return self.explore(trial, trial_to_clone), {}


# Running Tune's trainables without Tune.


def unwrapped(code: Any) -> tuple[Any, dict[str, Any]]:
    """The function or class inside `tune.with_parameters` and `tune.with_resources`, and the
    parameters. These are remembered, as Tune keeps them in a Ray that may end."""
    parameters: dict[str, Any] = {}
    while getattr(code, "__module__", None) == "ray.tune.trainable.util":
        wrapper = vars(code).get("setup") if isinstance(code, type) else code
        enclosed = inspect.getclosurevars(wrapper).nonlocals if wrapper else {}
        if "parameter_registry" in enclosed and code not in _parameters:
            registry, prefix = enclosed["parameter_registry"], enclosed["prefix"]
            _parameters[code] = {key: registry.get(prefix + key) for key in enclosed["keys"]}
        parameters |= _parameters.get(code, {})
        code = code.__base__ if isinstance(code, type) else enclosed["trainable"]
    return code, parameters


def resources_of(function: Any) -> Any:
    """What `tune.with_resources` has attached to a function, or None."""
    return getattr(function, "_resources", None)


def as_tune_session(session: Any) -> contextlib.AbstractContextManager[None]:
    """`tune.report`, `tune.get_checkpoint` and `tune.get_context` use `session`, if imported."""
    module = sys.modules.get("ray.train._internal.session")
    return patched(module, "_session", session) if module else contextlib.nullcontext()


def hosted(trainable: Any, config: dict[str, Any], parameters: dict[str, Any], folder: str) -> Any:
    """An instance of a `tune.Trainable` whose `logdir` is `folder`, made on first use."""
    from ray import util

    class Hosted(trainable):
        def setup(self, config: dict[str, Any]) -> None:
            super().setup(config, **parameters)

        def _setup_logdir(self) -> None:  # Tune would make one in the user's home.
            pass

        @property
        def logdir(self) -> str:
            os.makedirs(folder, exist_ok=True)
            return folder

    # A new trainable asks for its IP address, which needs a route to the internet.
    with patched(util, "get_node_ip_address", lambda *_, **__: "127.0.0.1"):
        return Hosted(config)


def restore(trainable: Any, checkpoint: Any, step: int) -> None:
    """Load a `tune.Checkpoint` that was saved after `step` steps."""
    from ray.train._internal.session import _TrainingResult

    trainable.restore(_TrainingResult(checkpoint, {"training_iteration": step}))
