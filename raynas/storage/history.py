"""What the events of a journal add up to."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from raynas.goal import Goal, Row, measured

Event = dict[str, Any]


@dataclass(frozen=True)
class TrialState:
    """How far one stepwise trial has come."""

    trial: int
    choices: dict[str, Any]
    schedule: list[Event]  # From which step it had which choices, and as which trial.
    step: int = 0
    metrics: dict[str, Any] = field(default_factory=dict)
    checkpoint: str | None = None
    saved: int = 0  # The step of that checkpoint.
    last: bool = False

    def after(self, event: Event) -> "TrialState":
        saved = (
            {"checkpoint": event["checkpoint"], "saved": event["step"]}
            if "checkpoint" in event
            else {}
        )
        metrics = self.metrics | event["metrics"]
        return replace(self, step=event["step"], metrics=metrics, last="last" in event, **saved)


@dataclass
class History:
    """What the events add up to."""

    goal: Goal | None = None
    in_arch: list[str] = field(default_factory=list)  # The choices that the text form covers.
    original: str | None = None  # The text form of the model that `shrink` was given.
    results: list[Event] = field(default_factory=list)
    elapsed: float = 0.0
    reason: str | None = None
    begun: int = 0  # The number of the newest stepwise trial.
    trial_states: dict[int, TrialState] = field(default_factory=dict)  # Those without a result yet.
    steps: list[Event] = field(default_factory=list)
    finishes: dict[str, "History"] = field(default_factory=dict)  # By the digest of `finish`.
    finalists: Event | None = None
    latencies: dict[str, Event] = field(default_factory=dict)  # By metric: how it is predicted.
    measured: dict[str, dict[str, float]] = field(default_factory=dict)  # Timings, by text form.

    unfinished: list[Event] = field(default_factory=list)  # As results: what a stop rule cut off.
    is_current: bool = True  # Of a `finish`: false if the search was rescored after it had run.

    def apply(self, event: Event) -> None:
        if "finish" in event:
            self.part(event["finish"]).apply({k: v for k, v in event.items() if k != "finish"})
            return
        goal = Goal(**event["goal"]) if event["event"] == "start" else self.goal
        if event["event"] in ("start", "begin", "result") and not (goal and goal.objectives):
            raise ValueError("there is no objective")
        match event["event"]:
            case "start":
                self.goal, self.reason = goal, None
                self.in_arch, self.original = event["in_arch"], event.get("original")
                self.unfinished, self.is_current = [], True
                if event.get("afresh"):
                    self.results = [result for result in self.results if "stale" in result]
                    self._begin_again()
                outside = set(event.get("outside", ()))
                for index, result in enumerate(self.results):
                    result.pop("outside", None)
                    if index in outside:
                        result["outside"] = True
            case "stale":
                for result in self.results:
                    result["stale"] = True
                for result in (r for part in self.parts for r in part.results):
                    if "trials" in event and result.get("folder", "").startswith("trials/"):
                        result["folder"] = event["trials"] + result["folder"].removeprefix("trials")
                for part in self.finishes.values():
                    part.is_current = False
                self.finalists = None
                self._begin_again()
            case "begin":
                self.begun, choices = event["trial"], event["choices"]
                schedule = [{"step": 0, "trial": self.begun, "choices": choices}]
                self.trial_states[self.begun] = TrialState(self.begun, choices, schedule)
            case "step":
                self.trial_states[event["trial"]] = self.trial_states[event["trial"]].after(event)
                self.steps.append(event)
            case "exploit":
                self.trial_states |= {copy["trial"]: TrialState(**copy) for copy in event["copies"]}
            case "result":
                if "replaces" in event:
                    self.results[event["replaces"]] = event
                else:
                    self.results.append(event)
                if event.get("arch") in self.measured:
                    event["metrics"].update(self.measured[event["arch"]])
                self.trial_states.pop(event.get("trial", 0), None)
            case "costs":
                self.results[event["row"]]["metrics"].update(event["metrics"])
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
            case "stop":
                self.reason, self.unfinished = event["reason"], event.get("unfinished", [])
        self.elapsed = max(self.elapsed, event.get("elapsed", 0.0))

    def _begin_again(self) -> None:
        self.trial_states, self.steps, self.unfinished, self.elapsed = {}, [], [], 0.0
        self.measured.clear()

    def _metrics(self, archs: Collection[str]) -> list[dict[str, Any]]:
        """Those of every result with one of these networks, finalists included."""
        return [r["metrics"] for part in self.parts for r in part.results if r.get("arch") in archs]

    @property
    def parts(self) -> list["History"]:
        return [self, *self.finishes.values()]

    @property
    def network_choices(self) -> set[str]:
        """`in_arch`, also of a run that has only trained single networks."""
        return {name for part in self.parts for name in part.in_arch}

    def part(self, finish: str | None) -> "History":
        """The history of one `finish`, or of the search itself."""
        if finish and finish not in self.finishes:
            self.finishes[finish] = History(measured=self.measured)
        return self.finishes[finish] if finish else self

    def rows(self, goal: Goal | None = None) -> list[Row]:
        """Statuses follow from the goal, so other limits give old results new ones."""
        goal = goal or self.goal or Goal()
        return [row_of(result, goal) for result in self.evaluations]

    @property
    def evaluations(self) -> list[Event]:
        """What `rows` are made from: the results, then the trials that a stop rule cut off."""
        return [*self.results, *self.unfinished]

    def latest(self, choices: dict[str, Any]) -> Event | None:
        return next((r for r in reversed(self.results) if r["choices"] == choices), None)

    def final(self) -> list[tuple[Event, Row]]:
        """The results of today's finalists, the best first."""
        if not self.finalists:
            return []
        part = self.part(self.finalists["of"])
        goal, found = part.goal or Goal(), map(part.latest, self.finalists["choices"])
        pairs = [(result, self.judged(result, goal)) for result in found if result]
        scored = [pair for pair in pairs if pair[1]["status"] != "failed"]
        scored.sort(key=lambda pair: (pair[1]["status"] != "ok", goal.losses(pair[1])))
        return scored + [pair for pair in pairs if pair[1]["status"] == "failed"]

    def judged(self, result: Event, goal: Goal) -> Row:
        """A finalist's row, held against the search's latest space and limits."""
        row = row_of(result, replace(goal, at_most={}, at_least={}))
        if row["status"] == "ok" and self.goal:
            searched = self.latest(result["choices"]) or {"metrics": {}}
            metrics = searched["metrics"] | result["metrics"]
            metrics.pop("seconds", None)  # That limit is for the search's own trial.
            if "outside" in searched:
                row["status"] = "outside"
            elif self.goal.violation(metrics):
                row["status"] = "infeasible"
        return row

    @property
    def has_checkpoints(self) -> bool:
        return any(trial_state.checkpoint for trial_state in self.trial_states.values())

    @property
    def has_scores(self) -> bool:
        """Whether it holds work that a changed trial would spoil."""
        goal, fresh = self.goal or Goal(), [r for r in self.evaluations if "stale" not in r]
        if not fresh:
            return self.has_checkpoints
        return any(not (r.get("error") or goal.invalid_reason(r["metrics"])) for r in fresh)


def row_of(result: Event, goal: Goal) -> Row:
    row = {"arch": result["arch"]} if "arch" in result else {}
    row |= result["choices"]
    row |= result["metrics"]
    if result.get("step"):
        row["step"] = result["step"]
    row["status"], error = goal.status(result["metrics"], result.get("error"))
    if aside := next((key for key in ("stale", "outside", "unfinished") if key in result), None):
        row["status"] = aside
        row |= {"error": result["error"]} if "error" in result else {}
    elif result.get("pruned") and "error" not in result:
        row["status"] = "pruned"
    elif error:
        row["error"] = error
    return row
