"""`History`: the state of a run, as the events of its journal leave it."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from raynas.goal import Goal, Row, measured
from raynas.spaces.family import INT8, PRECISION
from raynas.storage.repeats import mark_unconfirmed
from raynas.trial_result import Event, TrialResult


@dataclass(frozen=True)
class TrialState:
    """How far a stepwise trial has come. Its fields are stored in `exploit` events."""

    trial: int
    choices: dict[str, Any]
    schedule: list[Event]  # From which step it had which choices, and as which trial.
    step: int = 0
    metrics: dict[str, Any] = field(default_factory=dict)  # The latest value of each.
    checkpoint: str | None = None
    saved: int = 0  # The step of that checkpoint.
    last: bool = False  # Whether the trial has said that no step follows.
    correct: dict[str, str] = field(default_factory=dict)  # As in a `TrialResult`.
    repeat: int = 0  # As in a `Candidate`.
    best: "TrialState | None" = None  # With `best_step`: its state after the best step so far.

    def after(self, step: Event) -> "TrialState":
        metrics = self.metrics | step["metrics"]
        state = replace(self, step=step["step"], metrics=metrics, last="last" in step)
        state = replace(state, correct=step.get("correct", {}))
        if "checkpoint" in step:
            state = replace(state, checkpoint=step["checkpoint"], saved=step["step"])
        if "best" in step:  # An earlier step's checkpoint would not earn this one's score.
            state = replace(
                state, best=replace(state, best=None, checkpoint=step.get("checkpoint"))
            )
        return state

    @property
    def checkpoints(self) -> list[str]:
        """Those that it needs to go on, and to end."""
        return [x.checkpoint for x in (self, self.best) if x and x.checkpoint]


@dataclass
class History:
    """The results, running trials and goal of a search. Each `finish` has one of its own.

    It changes only through `apply`, so reading a journal gives what writing it gave.
    """

    goal: Goal | None = None
    in_arch: list[str] = field(default_factory=list)  # The choices that the text form covers.
    original: str | None = None  # The text form of the model that `shrink` was given.
    is_refitted: bool = False  # Whether `shrink` was given data.
    baselines: list[str] = field(default_factory=list)  # If so: the original, and that in INT8.
    results: list[TrialResult] = field(default_factory=list)
    unfinished: list[TrialResult] = field(default_factory=list)  # What a stop rule has cut off.
    elapsed: float = 0.0
    reason: str | None = None  # Why the search stopped.
    repeats: int = 1  # The most evaluations of a candidate.
    rungs_left: int = 0  # The trials of the `finish` that have not ended since the latest start.
    begun: int = 0  # The number of the newest stepwise trial.
    trial_states: dict[int, TrialState] = field(default_factory=dict)  # Those without a result.
    retries: dict[int, int] = field(default_factory=dict)  # By trial: the result it will replace.
    steps: list[Event] = field(default_factory=list)
    finishes: dict[str, "History"] = field(default_factory=dict)  # By name.
    finalists: Event | None = None
    is_current: bool = True  # Of a `finish`: false if the search was rescored after it had run.
    latencies: dict[str, Event] = field(default_factory=dict)  # By metric: how it is predicted.
    measured: dict[str, dict[str, float]] = field(default_factory=dict)  # Timings, by text form.

    def apply(self, event: Event) -> None:
        if "finish" in event:
            self.part(event["finish"]).apply({k: v for k, v in event.items() if k != "finish"})
            if event["event"] == "stop" and event["finish"] in self.ladder[-1:]:
                self.rungs_left = max(self.rungs_left - 1, 0)
            return
        goal = Goal(**event["goal"]) if event["event"] == "start" else self.goal
        if event["event"] in ("start", "begin", "result") and not (goal and goal.objectives):
            raise ValueError("there is no objective")
        match event["event"]:
            case "start":
                self.goal = goal
                self._start(event)
            case "stale":
                self._mark_stale(event.get("trials"))
            case "begin":
                self.begun, choices = event["trial"], event["choices"]
                schedule = [{"step": 0, "trial": self.begun, "choices": choices}]
                self.trial_states[self.begun] = TrialState(
                    self.begun, choices, schedule, repeat=event.get("repeat", 0)
                )
                if "replaces" in event:
                    self.retries[self.begun] = event["replaces"]
            case "step":
                self.trial_states[event["trial"]] = self.trial_states[event["trial"]].after(event)
                self.steps.append(event)
            case "exploit":
                self.trial_states |= {copy["trial"]: TrialState(**copy) for copy in event["copies"]}
            case "result":
                self.add(TrialResult.from_event(event))
            case "costs":
                self.results[event["row"]].metrics.update(event["metrics"])
            case "tested":
                self._tested(self.results[event["row"]], event)
            case "latencies":
                for metric, known in self.latencies.items():
                    if event["of"].get(metric, {}).get("digest") != known["digest"]:
                        for metrics in (*self.measured.values(), *self._metrics(self.measured)):
                            metrics.pop(measured(metric), None)
                self.latencies = event["of"]
            case "measured":
                timings = self.measured.setdefault(event["arch"], {})
                for metrics in (timings, *self._metrics([event["arch"]])):
                    metrics.update(event["metrics"])
            case "finalists":
                self.finalists = event
                self.rungs_left = max(self.rungs_left, 1) if event["of"] else 0
            case "stop":
                self.reason = event["reason"]
                self.unfinished = list(map(TrialResult.from_event, event.get("unfinished", ())))
                self.settle()
        self.elapsed = max(self.elapsed, event.get("elapsed", 0.0))

    def add(self, result: TrialResult) -> None:
        """Apply a `result` event that is at hand as an object."""
        if result.replaces is None:
            self.results.append(result)
        else:
            self.results[result.replaces] = result
        result.metrics.update(self.measured.get(result.arch or "", ()))
        self.trial_states.pop(result.trial or 0, None)
        self.retries.pop(result.trial or 0, None)
        self.elapsed = max(self.elapsed, result.elapsed or 0.0)

    def settle(self) -> None:
        """Bring up to date the statuses that depend on other rows. It takes a pass over all."""
        if self.goal and self.repeats > 1:
            mark_unconfirmed(self.results, self.goal, self.repeats)

    @staticmethod
    def _tested(result: TrialResult, event: Event) -> None:
        kept = {k: x for k, x in result.metrics.items() if not k.startswith("test_")}
        result.metrics, result.tested = kept | event["metrics"], event["split"]
        result.correct = {split: x for split, x in result.correct.items() if split != "test"}
        result.correct |= {"test": event["correct"]} if "correct" in event else {}

    def _start(self, event: Event) -> None:
        self.baselines, self.is_refitted = event.get("baselines", []), "baselines" in event
        self.in_arch, self.original = event["in_arch"], event.get("original")
        self.reason, self.unfinished, self.is_current = None, [], True
        self.repeats, self.rungs_left = event.get("repeats", 1), event.get("rungs", 0)
        if event.get("afresh"):
            self.results = [result for result in self.results if result.stale]
            self._forget_progress()
        outside = set(event.get("outside", ()))
        for index, result in enumerate(self.results):
            result.outside, result.unfinished = index in outside, False

    def _mark_stale(self, trials_folder: str | None) -> None:
        for result in self.results:
            result.stale = True
        for part in self.parts:
            part.is_current = part is self
            for result in part.results:
                if trials_folder and result.folder and result.folder.startswith("trials/"):
                    result.folder = trials_folder + result.folder.removeprefix("trials")
        self.finalists = None
        self._forget_progress()

    def _forget_progress(self) -> None:
        self.trial_states, self.steps, self.unfinished, self.elapsed = {}, [], [], 0.0
        self.retries.clear()
        self.measured.clear()

    def _metrics(self, archs: Collection[str]) -> list[dict[str, Any]]:
        """Those of every result with one of these networks, finalists included."""
        return [r.metrics for part in self.parts for r in part.results if r.arch in archs]

    @property
    def parts(self) -> list["History"]:
        return [self, *self.finishes.values()]

    def part(self, finish: str | None) -> "History":
        """The history of one `finish`, or of the search itself."""
        if finish and finish not in self.finishes:
            self.finishes[finish] = History(measured=self.measured)
        return self.finishes[finish] if finish else self

    @property
    def latest_finish(self) -> str | None:
        """The name of the finalists' `finish` or, with none, of the last one that has run."""
        return (self.finalists or {}).get("of") or next(reversed(self.finishes), None)

    @property
    def ladder(self) -> list[str]:
        """The names of the trials of the present `finish` that have begun, from cheap to dear."""
        event = self.finalists
        return [*event.get("after", ()), event["of"]] if event and event["of"] else []

    @property
    def lacks_finalists(self) -> bool:
        """Whether the search has stopped, and its finalists are not all trained."""
        is_due = self.reason is not None and self.rungs_left > 0
        return is_due and any(r.status(self.goal or Goal()) == "ok" for r in self.results)

    @property
    def network_choices(self) -> set[str]:
        """`in_arch`, also of a run that has only trained single networks."""
        return {name for part in self.parts for name in part.in_arch}

    @property
    def evaluations(self) -> list[TrialResult]:
        """What `rows` are made from: the results, then the trials that a stop rule cut off."""
        return [*self.results, *self.unfinished]

    def rows(self, goal: Goal | None = None) -> list[Row]:
        goal = goal or self.goal or Goal()
        return [result.row(goal) for result in self.evaluations]

    def is_int8(self, choices: Mapping[str, Any]) -> bool:
        return choices.get(PRECISION) == INT8 and any(part.is_refitted for part in self.parts)

    def latest(self, choices: dict[str, Any]) -> TrialResult | None:
        own = (result for result in reversed(self.results) if not result.prior)
        return next((result for result in own if result.choices == choices), None)

    def final(self) -> list[tuple[TrialResult, Row]]:
        """The results of the present finalists, the best first."""
        if not self.finalists:
            return []
        part = self.part(self.finalists["of"])
        goal = part.goal or Goal()
        found: Iterable[TrialResult | None] = map(part.latest, self.finalists["choices"])
        if self.finalists.get("is_open"):  # Then every candidate that it has trained is one.
            found = {repr(result.choices): result for result in part.results}.values()
        pairs = [(result, self.finalist_row(result, goal)) for result in found if result]
        scored = [pair for pair in pairs if pair[1]["status"] != "failed"]
        scored.sort(key=lambda pair: (pair[1]["status"] != "ok", goal.losses(pair[1])))
        return scored + [pair for pair in pairs if pair[1]["status"] == "failed"]

    def finalist_row(self, result: TrialResult, goal: Goal) -> Row:
        """Its status follows the search's latest space and limits, not those it was trained in."""
        row = result.row(Goal(goal.maximize, goal.minimize))
        if row["status"] == "ok" and self.goal:
            searched = self.latest(result.choices) or TrialResult({})
            metrics = searched.metrics | result.metrics
            metrics.pop("seconds", None)  # That limit is for the search's own trial.
            if searched.outside:
                row["status"] = "outside"
            elif self.goal.violation(metrics):
                row["status"] = "infeasible"
        return row

    @property
    def has_checkpoints(self) -> bool:
        return any(state.checkpoint for state in self.trial_states.values())

    @property
    def has_scores(self) -> bool:
        """Whether it holds work that a changed trial would make wrong."""
        goal, fresh = self.goal or Goal(), [r for r in self.evaluations if not r.stale]
        if not fresh:
            return self.has_checkpoints
        return any(goal.status(r.metrics, r.error) != "failed" for r in fresh)
