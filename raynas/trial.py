"""What a search asks of a trial."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raynas.errors import InputError
from raynas.goal import Goal, Row
from raynas.spaces.candidate import Arch, Candidate
from raynas.spaces.space import Space
from raynas.tracking.inputs import Inputs
from raynas.trial_result import Event, TrialResult

if TYPE_CHECKING:
    from torch import Tensor, nn

    from raynas.networks.batch import Inputs as Batch
    from raynas.networks.batch import InputSpec
    from raynas.problem import Problem
    from raynas.spaces.tabular import TabularBenchmark

# By subject, such as "space" or "data": the parts that scores depend on, by name.
Fingerprint = dict[str, dict[str, str]]


@dataclass(frozen=True)
class Job:
    """What a trial needs to know of the search that it is part of."""

    space: Space
    seed: int
    folder: Path
    gpu: bool  # Whether a GPU may be used, if there is one.
    benchmark: TabularBenchmark | None = None
    mutated: Sequence[str] = ()  # The choices that change while a trial runs.
    final: bool = False  # Its scores choose no candidate, so it may look at the test split.
    # Starts an evaluator where it should run, in that many processes. None: in this one only.
    launch_group: GroupLauncher | None = None
    goal: Goal = field(default_factory=Goal)
    costs: Mapping[str, Callable[[dict[str, Any]], float]] = field(default_factory=dict)
    finishing: bool = False  # Whether the trial is the search's `finish`.
    finish: str | None = None  # For networks that are trained alone, their name in the journal.
    rung: int = -1  # The place of its trial in a `finish` that is a list.
    config: Path | None = None  # The config file, where there is one.
    shares_weights: bool = False  # As the trial's.
    best_step: bool = False  # Any step may be the one that counts.
    steps: int | None = None  # After so many, the scheduler ends a trial.

    def inputs(self, name: str, run: Path | None = None) -> Inputs:
        """A record of inputs in this run directory, or in another."""
        return Inputs((run or self.folder) / "inputs" / f"{name}.jsonl", self.folder, self.config)

    @property
    def trial_seed(self) -> int:
        """Finalists get other random numbers, or they would repeat the search's luck."""
        return self.seed + 1_000_003 if self.finishing else self.seed


@dataclass(frozen=True)
class ResumePoint:
    """Where a stepwise trial starts: afresh, or from the state that it had after `step`."""

    trial: int = 0  # Its number, or 0 if it is run in one go.
    step: int = 0
    state: bytes | None = None


Steps = Generator[TrialResult, None, None]
GroupLauncher = Callable[[Job, "StepEvaluator", int], AbstractContextManager["StepEvaluator"]]


class HasSteps(Exception):
    """A trial that was run in one go has turned out to report several steps."""


class Evaluator(ABC):
    """Scores candidates. It is made once, and a copy goes to each worker."""

    def start(self, gpu: bool) -> None:  # noqa: B027
        """Get ready, in the worker, so that no candidate pays for it."""

    def close(self) -> None:  # noqa: B027
        """Give up what `start` has taken."""

    @abstractmethod
    def __call__(self, candidate: Candidate) -> Any:
        """A dict of metrics, or a `TrialResult`."""

    def notes(self) -> list[str]:
        """For `raynas check`: how it scored the latest candidate."""
        return []

    def fingerprint(self) -> Fingerprint:
        """What scores depend on and is known only after preparing, such as trained weights."""
        return {}


class StepEvaluator(Evaluator):
    """An evaluator that can be watched, stopped and taken up again between its steps."""

    @abstractmethod
    def steps(self, candidate: Candidate, origin: ResumePoint) -> Steps: ...

    def __call__(self, candidate: Candidate) -> TrialResult:
        """The only step. If a second one comes, the trial is left, to be run step by step."""
        with closing(self.steps(candidate, ResumePoint())) as steps:
            first = next(steps, None)
            if first is None:
                raise InputError("the trial ended without reporting a step")
            if first.last:
                return first
            if next(steps, None) is not None:
                raise HasSteps
        return replace(first, step=1)


class NetworkEvaluator(Evaluator):
    """An evaluator that can give the very network that it scored."""

    @abstractmethod
    def model(self, arch: Arch, state: bytes | None = None) -> nn.Module:
        """`state` is that of the candidate's last step, for a trial that has one."""

    @abstractmethod
    def example(self, count: int) -> Batch:
        """Real inputs."""

    @abstractmethod
    def input_spec(self) -> InputSpec:
        """What the network that `model` last gave takes."""

    @abstractmethod
    def measure(self, forward: Callable[..., Any]) -> dict[str, float]:
        """The metrics of any function from inputs to outputs, such as an exported file."""

    def test(self, arch: Arch, state: bytes | None) -> TrialResult:
        """The network's scores on the test split, for a trial that has a `test_split`."""
        raise NotImplementedError

    def shared_weights(self) -> Mapping[str, Tensor]:
        """The tensors that its networks take slices of, if there are any."""
        return {}

    def input_notes(self) -> dict[str, str]:
        """What someone who runs the network must know to prepare its inputs."""
        return {}


class Dispatcher:
    """A trial's part in the driver's loop. This one hands candidates out as they are proposed.

    `Subnet` has its own, which routes candidates to warm caches and sets up races.
    """

    most_waiting = 1  # So many proposals may wait here, for `take` to choose among.
    allows_batches = True  # Whether a worker may get several candidates before any result.

    def __init__(self) -> None:
        self._waiting: list[Candidate] = []

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, candidate: Candidate) -> None:
        self._waiting.append(candidate)

    def take(self, worker: int) -> Candidate:
        """The waiting candidate that suits this worker best."""
        return self._waiting.pop(0)

    def hint(self, candidate: Candidate) -> Any:
        """What the evaluator finds as `candidate.hint`."""
        return None

    def to_record(self, result: TrialResult) -> Event:
        """The part of `result.extra` that goes into the journal, as JSON data."""
        return {}

    def observe(self, result: TrialResult) -> None:
        """Called with each recorded result, those of earlier runs too."""

    def must_repeat(self, candidate: Candidate, result: TrialResult) -> bool:
        """Whether a result of an earlier run has to be measured again."""
        return False


class Trial(ABC):
    """A way to score candidates, as the driver sees it: what it measures and depends on.

    `prepare` makes the `Evaluator` that does the scoring on workers.
    """

    keeps_weights = False  # Whether `restore` works.
    estimates = False  # Whether its scores stand in for those of real training.
    needs_torch = True  # Whether any GPU that it uses is torch's.
    is_random = False  # Whether its scores depend on a seed, so that it can be repeated.
    stepwise = False  # Whether it reports as it goes.
    can_step = False  # Whether it may, so that a scheduler can be tried on it.
    state_suffix: str | None = None  # The kind of file that its states are, if it has any.
    steps: int | None = None  # The most it takes, where that is known.
    workers = 1  # The processes that one candidate takes.
    needs: Mapping[str, float] = {}  # Its own defaults for "cpus" and "gpus".

    @property
    def shares_weights(self) -> bool:
        """Whether its networks start from slices of one super-net."""
        return False

    @property
    def metrics(self) -> Sequence[str] | None:
        """The names of what it measures, if they are known before it runs."""
        return None

    @property
    def final_metrics(self) -> Sequence[str]:
        """What it measures besides, in a job that is `final`."""
        return ()

    @property
    def validation(self) -> str:
        """A digest of the examples that it scores networks on."""
        return ""

    def test_split(self, job: Job) -> str:
        """A digest of the examples that the search's front is scored on afterwards, if it is."""
        return ""

    def fit(self, space: Space) -> Space:
        """The space, completed from the trial's data."""
        return space

    def after(self, trial: Trial) -> Trial:
        """This trial as the `finish` of a search by that one."""
        return self

    def alone(self, space: Space) -> Trial:
        """What trains one network of this trial's search, where that has no `finish`."""
        if not self.state_suffix:
            raise InputError(
                "this search trains no network. Give it finish=Train(data, epochs)",
                argument="trial",
            )
        return self

    def fixed_choices(self, space: Space) -> set[str]:
        """The keys of the choices that cannot change once a trial has a state."""
        return set(space.family.trace.choices if space.family else ())

    def benchmark(self, space: Space, wanted: Sequence[str]) -> TabularBenchmark | None:
        """The candidates for which it has the wanted metrics, if that is not all of them."""
        return None

    def refresh(self) -> None:  # noqa: B027
        """Called as a run starts. Drop any cached part of the fingerprint."""

    @abstractmethod
    def fingerprint(self, job: Job) -> Fingerprint: ...

    def adopt(self, job: Job, before: Fingerprint) -> None:  # noqa: B027
        """Take what was trained under an earlier fingerprint as trained under the present one."""

    @abstractmethod
    def prepare(self, job: Job) -> Evaluator:
        """Do the work that all candidates share, such as training a super-net."""

    def train(self, job: Job) -> Path:
        """Train the shared weights alone, and return their file."""
        raise InputError(
            "there is no super-net to train: the trial is not a Subnet with "
            "weights=Supernet(...). To train one network, name it with --arch",
            argument="trial",
        )

    def dry_run(self, job: Job) -> tuple[Evaluator, float]:
        """An evaluator made without long work or writing, and the seconds that was spared."""
        return self.prepare(job), 0.0

    def restore(self, job: Job) -> NetworkEvaluator:
        """The evaluator of a finished run, to get networks from."""
        raise InputError(
            "this run's trial keeps no weights, so there is no trained network to give. "
            "space.build(row) makes an untrained one"
        )

    def dispatcher(self, problem: Problem) -> Dispatcher:
        """It raises `InputError` if the trial's settings do not suit the problem."""
        return Dispatcher()

    def folder(self, job: Job, candidate: Candidate, number: int) -> str | None:
        """The folder within the run directory that holds what this candidate's trial wrote."""
        return None

    def score_warnings(self, rows: Sequence[Row]) -> list[str]:
        """Warnings about scores that look like nonsense."""
        return []
