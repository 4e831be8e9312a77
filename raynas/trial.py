"""What a search asks of a trial, and the user's own function as one."""

from __future__ import annotations

import inspect
import random
import sys
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raynas.errors import InputError
from raynas.fingerprint import parts_of
from raynas.goal import Row
from raynas.plain import plain
from raynas.spaces.space import Candidate, Space

if TYPE_CHECKING:
    from torch import Tensor, nn

    from raynas.catalogue import Catalogue

# Under "space", "trial", "data" and "weights": the parts that scores depend on, by name.
Fingerprint = dict[str, dict[str, str]]


@dataclass(frozen=True)
class Job:
    """The search that a trial serves."""

    space: Space
    seed: int
    folder: Path
    gpu: bool  # Whether a GPU may be used, if there is one.
    catalogue: Catalogue | None = None


class Evaluator(ABC):
    """Scores candidates. It is made once, and a copy goes to each worker."""

    def start(self, gpu: bool) -> None:  # noqa: B027
        """Get ready, in the worker, so that no candidate pays for it."""

    @abstractmethod
    def __call__(self, candidate: Candidate) -> Any: ...

    def fingerprint(self) -> Fingerprint:
        """What scores depend on and is known only after preparing, such as trained weights."""
        return {}


class NetworkEvaluator(Evaluator):
    """An evaluator that can give the very network that it scored."""

    @abstractmethod
    def model(self, arch: str) -> nn.Module: ...

    @abstractmethod
    def example(self, count: int) -> Tensor:
        """Real inputs."""

    @abstractmethod
    def measure(self, forward: Callable[[Tensor], Tensor]) -> dict[str, float]:
        """The metrics of any function from inputs to outputs, such as an exported file."""

    def input_notes(self) -> dict[str, str]:
        """What someone who runs the network must know to prepare its inputs."""
        return {}


class Trial(ABC):
    keeps_weights = False  # Whether `restore` works.

    @property
    def metrics(self) -> Sequence[str] | None:
        """The names of what it measures, if they are known before it runs."""
        return None

    def fit(self, space: Space) -> Space:
        """The space, completed from the trial's data."""
        return space

    def catalogue(self, space: Space, wanted: Sequence[str]) -> Catalogue | None:
        """The candidates for which it has the wanted metrics, if that is not all of them."""
        return None

    @abstractmethod
    def fingerprint(self, job: Job) -> Fingerprint: ...

    @abstractmethod
    def prepare(self, job: Job) -> Evaluator:
        """Do the work that all candidates share, such as training a super-net."""

    def train(self, job: Job) -> Path:
        """Train the shared weights alone, and return their file."""
        raise InputError(
            "there is nothing to train: the trial is not a Subnet with weights=Supernet(...)",
            argument="trial",
        )

    def rehearse(self, job: Job) -> tuple[Evaluator, float]:
        """An evaluator made without long work or writing, and the seconds that was spared."""
        return self.prepare(job), 0.0

    def restore(self, job: Job) -> NetworkEvaluator:
        """The evaluator of a finished run, to get networks from."""
        raise InputError(
            "this run's trial keeps no weights, so there is no trained network to give. "
            "space.build(row) makes an untrained one"
        )

    def doubts(self, rows: Sequence[Row]) -> list[str]:
        """Warnings about scores that look like nonsense."""
        return []


@dataclass(frozen=True)
class FunctionTrial(Trial):
    function: Callable[[dict[str, Any]], Any]

    def fingerprint(self, job: Job) -> Fingerprint:
        return {"trial": parts_of(self.function)}

    def prepare(self, job: Job) -> Evaluator:
        return _FunctionEvaluator(self.function, job.seed)


@dataclass
class _FunctionEvaluator(Evaluator):
    function: Callable[[dict[str, Any]], Any]
    seed: int

    def __call__(self, candidate: Candidate) -> Any:
        import numpy as np

        # A score then depends on neither the worker nor what ran before.
        seed = zlib.crc32(f"{self.seed} {candidate.key}".encode())
        random.seed(seed)
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(seed)
            if torch.cuda.is_available():
                torch.cuda.manual_seed_all(seed)
        return self.function(_copied(candidate.config))


def _copied(value: Any) -> Any:
    """New dicts and lists, so that a trial which edits its config does not edit the space."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if type(value) is list else value


def as_trial(value: Any) -> Trial:
    if isinstance(value, Trial):
        return value
    problem = None
    if isinstance(value, type) and issubclass(value, Trial):
        problem = f"is a class; give it its arguments, as in {value.__name__}(data, ...)"
    elif isinstance(value, type | Mapping) or not callable(value):
        problem = "is neither a Subnet nor a function from a config to a dict of metrics"
    elif inspect.isgeneratorfunction(value) or inspect.iscoroutinefunction(value):
        problem = "must return its dict of metrics; it cannot yield or be async"
    else:
        try:
            inspect.signature(value).bind({})
        except TypeError:
            problem = "must take one argument, the config"
        except ValueError:
            pass  # A compiled function has no signature to check.
    if problem:
        raise InputError(f"trial: {str(plain(value))[:60]} {problem}", argument="trial")
    return FunctionTrial(value)
