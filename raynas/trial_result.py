"""`TrialResult`: the one form of a result, from the worker through the journal to the strategy."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from raynas.goal import Goal, Row

Event = dict[str, Any]  # One line of the journal.

_OPTIONAL = (
    "arch",
    "error",
    "folder",
    "replaces",
    "worker",
    "trial",
    "checkpoint",
    "schedule",
    "carried",
    "prior",
    "draws",
)
_FLAGS = ("pruned", "unfinished")
_RECORDED = {"choices", "metrics", "step", "elapsed", "correct", *_OPTIONAL, *_FLAGS}


@dataclass(eq=False)
class TrialResult:
    """What a trial has measured, at its end or after one step.

    The trial fills in the first fields. The controller adds the candidate and records it, and a
    strategy receives the same object with `losses` and `violation` set.
    """

    metrics: Any
    state: bytes | None = None  # A checkpoint's content, on its way to the driver.
    last: bool = False  # No step follows.
    _: KW_ONLY
    step: int = 0  # The number of steps taken. 0 for a trial that has none.
    pruned: bool = False  # It was stopped early, so its metrics are not those of a whole trial.
    error: str | None = None  # The cause on its first line, then any traceback.
    extra: Event = field(default_factory=dict)  # For the trial's own `Dispatcher`.
    # For intervals, by split ("valid", "test"): which examples it got right. See `comparison.py`.
    correct: dict[str, str] = field(default_factory=dict)

    # From the worker. These are not recorded.
    reads: dict[tuple[str, str], int | None] = field(default_factory=dict)
    objects: dict[str, str] = field(default_factory=dict)  # The types of what is no metric, by key.
    has_steps: bool = False  # It was run in one go, and must be run again step by step.

    # From the controller.
    choices: dict[str, Any] = field(default_factory=dict)
    arch: str | None = None
    trial: int | None = None  # The number of a stepwise trial.
    worker: int | None = None
    checkpoint: str | None = None  # The name that `state` is stored under.
    folder: str | None = None  # Where the files are that the trial wrote.
    schedule: list[Event] | None = None  # Under PBT: from which step it had which choices.
    carried: list[str] | None = None  # Of a finalist: the metrics that only the search measured.
    elapsed: float | None = None  # Seconds of searching when it came in.
    replaces: int | None = None  # The index of the result that it is a second try or a repeat of.
    unfinished: bool = False  # A stop rule ended the search before its last step or repeat.
    prior: str | None = None  # The run, table or study that it was taken from.
    draws: dict[str, Event] | None = None  # If repeated: the metrics of each evaluation, by number.

    # From later events of the journal.
    stale: bool = False  # It was scored before an edit, or is of a `prior`.
    outside: bool = False  # The space no longer has its candidate.
    tested: str = ""  # A digest of the test split that it was scored on after the search.

    # For the strategy.
    losses: tuple[float, ...] | None = None  # The objectives, lower is better. None: it failed.
    violation: float = 0.0  # How far it is outside the limits.
    curve: list[Event] = field(default_factory=list)  # The metrics of each of its steps.

    @classmethod
    def from_event(cls, event: Event) -> "TrialResult":
        result = cls(**{key: value for key, value in event.items() if key in _RECORDED})
        result.extra = {key: event[key] for key in event.keys() - _RECORDED - {"event"}}
        result.stale = result.prior is not None
        return result

    @property
    def evaluations(self) -> int:
        return len(self.draws) if self.draws else 1

    def to_event(self) -> Event:
        event = {"event": "result", "choices": self.choices, "metrics": self.metrics}
        for key in (*_OPTIONAL, "elapsed"):
            if (value := getattr(self, key)) is not None:
                event[key] = value
        if self.correct:
            event["correct"] = self.correct
        if self.step or self.trial is not None:
            event["step"] = self.step
        return event | {key: True for key in _FLAGS if getattr(self, key)} | self.extra

    def status(self, goal: Goal) -> str:
        """It follows from the goal, so other limits give an old result a new one."""
        if self.stale:
            return "stale"
        if self.outside:
            return "outside"
        if self.unfinished:
            return "unfinished"
        if self.pruned and not self.error:
            return "pruned"
        return goal.status(self.metrics, self.error)

    def row(self, goal: Goal) -> Row:
        """The flat dict that users see."""
        row: Row = {} if self.arch is None else {"arch": self.arch}
        row |= self.choices
        row |= self.metrics
        if self.step:
            row["step"] = self.step
        if self.prior:
            row["prior"] = self.prior
        row["status"] = self.status(goal)
        if self.error or row["status"] == "failed":
            row["error"] = self.error or goal.invalid_reason(self.metrics)
        return row


def record_step(curve: list[Event], step: int, metrics: Event) -> None:
    """Make that the last step of a curve. Steps that were not reported have no metrics."""
    curve[step - 1 :] = [{}] * (step - 1 - len(curve)) + [metrics]
