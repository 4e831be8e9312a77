"""The user's code as a `Trial`: telling which kind it is, and running it for a candidate."""

import functools
import inspect
import os
import sys
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from raynas.errors import InputError
from raynas.plain import plain
from raynas.spaces.candidate import Candidate
from raynas.system import tune_internals
from raynas.system.scoped import seed_all
from raynas.tracking.fingerprint import digest, parts_of
from raynas.tracking.user_code import refers_to
from raynas.trainables import classes, functions
from raynas.trainables.isolated import Isolation
from raynas.trial import Fingerprint, Job, ResumePoint, StepEvaluator, Steps, Trial


class UserTrial(Trial):
    """The user's function, generator, class with `step()` or `tune.Trainable`, as a `Trial`."""

    can_step = is_random = True
    needs_torch = False

    def __init__(self, given: Any) -> None:
        self.needs = _needs(given)
        self.code, self.parameters = tune_internals.unwrapped(given)
        self.stepwise = True
        self.run: Callable[..., Steps]  # It turns that kind of code into steps.
        if classes.is_trainable(self.code):
            self.run = classes.trainable_steps
            self.state_suffix = ".zip" if classes.saves_checkpoints(self.code) else None
        elif isinstance(self.code, type):
            self.run = classes.steps
            self.state_suffix = ".pt" if hasattr(self.code, "state_dict") else None
        else:
            self.run = functions.steps
            yields = inspect.isgeneratorfunction(_innermost(self.code))
            # Any other function is run in one go, until it is seen to report a second step.
            self.stepwise = yields or refers_to(self.code, _reporters())
            self.state_suffix = None if yields else ".zip"

    @property
    def is_class(self) -> bool:
        return isinstance(self.code, type)

    def fingerprint(self, job: Job) -> Fingerprint:
        return {"trial": parts_of({"its code": self.code} | self.parameters)}

    def prepare(self, job: Job) -> StepEvaluator:
        return UserEvaluator(self, job)

    def dry_run(self, job: Job) -> tuple[StepEvaluator, float]:
        return UserEvaluator(self, job, keeps_files=False), 0.0

    def folder(self, job: Job, candidate: Candidate, number: int) -> str | None:
        name = _folder_name(candidate, number, job.finish)
        return name if os.path.isdir(f"{job.folder}/{name}") else None


class UserEvaluator(StepEvaluator):
    """Runs the user's code, seeded and isolated."""

    def __init__(self, trial: UserTrial, job: Job, keeps_files: bool = True) -> None:
        self.code, self.parameters, self.run = trial.code, trial.parameters, trial.run
        self.seed, self.finish = job.trial_seed, job.finish
        folder = str(job.folder) if keeps_files else ""
        self._isolation = Isolation((self.code, self.parameters), folder)

    def start(self, gpu: bool) -> None:
        self._isolation.start()

    def close(self) -> None:
        self._isolation.close()

    def steps(self, candidate: Candidate, origin: ResumePoint) -> Steps:
        def run(config: dict[str, Any], folder: str) -> Steps:
            # A score then depends on neither the worker nor what ran before.
            text = f"{self.seed} {candidate.key}{_repeat_of(candidate)}"
            seed = zlib.crc32(text.encode(), origin.step)
            seed_all(seed)
            if torch := sys.modules.get("torch"):
                torch.cuda.manual_seed_all(seed)  # It waits until CUDA is first used.
            return self.run(self.code, config, self.parameters, origin, folder)

        name = _folder_name(candidate, origin.trial, self.finish)
        return self._isolation.steps(run, candidate.config, name, goes_on=origin.step > 0)


def _folder_name(candidate: Candidate, number: int, finish: str | None) -> str:
    """Where a trial's files are, within the run directory. Only stepwise trials have a number."""
    name = number or digest(candidate.key) + _repeat_of(candidate)
    return f"trials/final-{finish[:8]}-{name}" if finish else f"trials/{name}"


def _repeat_of(candidate: Candidate) -> str:
    return f"-{candidate.repeat + 1}" if candidate.repeat else ""


def _needs(code: Any) -> dict[str, float]:
    """The CPUs and GPUs that a trainable asks of Tune."""
    if "ray.tune" not in sys.modules:
        return {}
    asked = tune_internals.resources_of(code)
    try:
        if hasattr(code, "default_resource_request"):
            asked = code.default_resource_request({})
        total = {} if asked is None else asked.required_resources
    except (LookupError, AttributeError):
        raise InputError(
            "trial: its resources depend on the config, and all workers are alike. Give Search "
            "`cpus` and `gpus` instead",
            argument="trial",
        ) from None
    return {"cpus": total.get("CPU", 0), "gpus": total.get("GPU", 0)} if total else {}


def _innermost(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)


def _reporters() -> list[Any]:
    """`tune.report` under each of its names."""
    modules = (sys.modules.get(name) for name in ("ray.tune", "ray.train", "ray.air.session"))
    return [module.report for module in modules if hasattr(module, "report")]  # type: ignore[union-attr]


def as_trial(value: Any, argument: str = "trial") -> Trial:
    if isinstance(value, Trial):
        return value
    if isinstance(value, type) and issubclass(value, Trial):
        problem = f"is a class; give it its arguments, as in {value.__name__}(data, ...)"
    elif isinstance(value, Mapping) or not callable(value):
        problem = "is neither a trial, such as Subnet or Train, nor a function of a config"
    elif not (problem := _invalid_reason(trial := UserTrial(value))):
        return trial
    raise InputError(f"{argument}: {str(plain(value))[:60]} {problem}", argument=argument)


def _invalid_reason(trial: UserTrial) -> str:
    code = trial.code
    if classes.is_trainable(code):
        return ""
    if isinstance(code, type) and not hasattr(code, "step"):
        return "is a class without a method step()"
    if isinstance(code, type) and hasattr(code, "state_dict") != hasattr(code, "load_state_dict"):
        return "must have both state_dict() and load_state_dict(state), or neither"
    if inspect.iscoroutinefunction(code) or inspect.isasyncgenfunction(code):
        return "cannot be async"
    try:
        inspect.signature(code).bind({}, **trial.parameters)
    except TypeError:
        return "must take one argument, the config"
    except ValueError:
        pass  # A compiled function has no signature to check.
    return ""
