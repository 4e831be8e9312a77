"""Telling which kind of trial the user's code is."""

import functools
import inspect
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any

from raynas.errors import InputError
from raynas.fingerprint import digest, parts_of
from raynas.own import classes, functions, wrappers
from raynas.own.evaluator import OwnEvaluator
from raynas.plain import plain
from raynas.trial import Fingerprint, Job, StepEvaluator, Steps, Trial


class OwnTrial(Trial):
    can_step = True

    def __init__(self, given: Any) -> None:
        self.code, self.parameters, self.needs = wrappers.unwrapped(given)
        self.stepwise = True
        self._run: Callable[..., Steps]
        if classes.is_trainable(self.code):
            self._run = classes.trainable_steps
            self.state_suffix = ".zip" if classes.saves_checkpoints(self.code) else None
        elif isinstance(self.code, type):
            self._run = classes.steps
            self.state_suffix = ".pt" if hasattr(self.code, "state_dict") else None
        else:
            self._run = functions.steps
            called = _innermost(self.code)
            names = _names(called.__code__) if hasattr(called, "__code__") else set()
            yields = inspect.isgeneratorfunction(called)
            self.stepwise = yields or "report" in names
            # A helper of the function may report checkpoints too.
            self.state_suffix = None if yields else ".zip"

    @property
    def is_endless(self) -> bool:
        """Whether it is a class that never speaks of being done."""
        if not isinstance(self.code, type):
            return False
        code = getattr(getattr(self.code, "step", None), "__code__", None)
        return code is not None and not {"done", "DONE"} & _names(code, texts=True)

    def fingerprint(self, job: Job) -> Fingerprint:
        parameters = {name: digest(value) for name, value in self.parameters.items()}
        return {"trial": parts_of(self.code) | parameters}

    def prepare(self, job: Job) -> StepEvaluator:
        return OwnEvaluator(self.code, self.parameters, self._run, job)


def _innermost(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)


def _names(code: CodeType, texts: bool = False) -> set[Any]:
    """The globals and attributes that code reads and, with `texts`, its constants."""
    names: set[Any] = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _names(constant, texts)
        elif texts:
            names.update(constant if isinstance(constant, tuple) else [constant])
    return names


def as_trial(value: Any, argument: str = "trial") -> Trial:
    if isinstance(value, Trial):
        return value
    if isinstance(value, type) and issubclass(value, Trial):
        problem = f"is a class; give it its arguments, as in {value.__name__}(data, ...)"
    elif isinstance(value, Mapping) or not callable(value):
        problem = "is neither a trial, such as Subnet or Train, nor a function of a config"
    elif not (problem := _flaw(trial := OwnTrial(value))):
        return trial
    raise InputError(f"{argument}: {str(plain(value))[:60]} {problem}", argument=argument)


def _flaw(trial: OwnTrial) -> str:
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
