"""`StepwiseController`: the search loop for trials that report as they go."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from raynas.engine.controller import Controller
from raynas.engine.plan import ENDLESS, Plan
from raynas.engine.restore import Terms
from raynas.errors import InputError
from raynas.schedulers.driver import SchedulerDriver
from raynas.spaces.candidate import Candidate
from raynas.storage.history import TrialState
from raynas.storage.journal import Journal
from raynas.storage.shared import SharedStorage, is_shared
from raynas.system.progress import say
from raynas.trial import ResumePoint
from raynas.trial_result import Event, TrialResult

MANY_STEPS = 500  # Here a trial that nothing else will end draws a warning.


@dataclass
class StepwiseTask:
    """All that a worker needs to start or resume a stepwise trial."""

    genes: dict[str, Any]
    origin: ResumePoint
    step: int  # The last one recorded. Any between the origin and it are run again, unrecorded.
    seconds: float  # What those steps took.
    storage: SharedStorage | None = None
    stored: str | None = None  # The name in `storage` of the origin's state.
    repeat: int = 0


class StepwiseController(Controller):
    """Records each step of a trial, and carries out the scheduler's decision on it.

    A trial is known by its number. In place of `ask` and `tell`, an executor calls `assign` for a
    free worker, and `report` after each step.
    """

    def __init__(self, plan: Plan, journal: Journal, terms: Terms) -> None:
        super().__init__(plan, journal, terms)
        self.running: dict[int, Candidate] = {}  # Each unfinished trial, on a worker or not.
        self._scheduler = SchedulerDriver(
            plan.search.scheduler,
            self.problem,
            plan.mutated,
            plan.job.seed,
            expects_more=lambda: self.wanted > 0 and not self._is_exhausted,
        )
        self._has_warned = False
        given, suffix = plan.search.storage, plan.trial.state_suffix
        self.storage = (
            SharedStorage.of(given, self.job.folder, suffix) if given and suffix else None
        )
        self._checkpoints.shared = self.storage
        for state in self.history.trial_states.values():
            for name in filter(is_shared, state.checkpoints):
                self._checkpoints.add_shared(name)
                if not (self.storage or self._afresh):
                    raise InputError(
                        "unfinished trials have their checkpoints in `storage`. Give it again",
                        argument="storage",
                    )

    def _resume_unfinished(self) -> None:
        finalists = {candidate.key for candidate in self._plan.first}
        for number, state in self.history.trial_states.items():
            candidate = self.job.space.recorded(state.choices)
            if candidate is None or self.problem.violation(candidate):
                continue  # It waits in the journal, for a space and limits that admit it.
            if not self._plan.is_listed or candidate.key in finalists:
                candidate.repeat = state.repeat
                self.problem.take(candidate)
                if self._repeats:
                    self._repeats.take(candidate)
                self.running[number] = candidate
        self.pending += len(self.running)
        self._scheduler.recall(self.history, self.running, self.known)
        for number in list(self.running):
            # A kill may have come between a step and the decision on it.
            if number in self.running and self.history.trial_states[number].step:
                self._decide(number, replayed=True)
        self._delete_unneeded_checkpoints()

    def has_work(self) -> bool:
        if self._cut_short:
            self._leave_waiting_trials()
        return bool(self.running) or super().has_work()

    def assign(self) -> StepwiseTask | None:
        """A trial for a free worker, if one should run now."""
        self._start_clock()
        if self._cut_short:
            self._leave_waiting_trials()
            return None
        number = self._scheduler.choose(self._begin)
        self._record_decisions()
        if number is None:
            return None
        state = self.history.trial_states[number]
        path = self._checkpoints.path(state.checkpoint)
        stored = state.checkpoint if state.checkpoint in self._checkpoints and not path else None
        step = state.saved if path or stored else 0
        origin = ResumePoint(number, step, path.read_bytes() if path else None)
        genes, seconds = self.running[number].genes, self.seconds_of(number)
        return StepwiseTask(genes, origin, state.step, seconds, self.storage, stored, state.repeat)

    def _begin(self) -> None:
        for candidate in self.ask():
            number = self.history.begun + 1
            event = {"event": "begin", "trial": number, "choices": candidate.values}
            if candidate.key in self._retried:  # By number, as PBT may change its choices.
                event["replaces"] = self._retried.pop(candidate.key)
            if candidate.repeat:
                event["repeat"] = candidate.repeat
            self._write(event)
            self.running[number] = candidate
            self._scheduler.add(self.history.trial_states[number], candidate)

    def _propose(self) -> Candidate | None:
        candidate = super()._propose()
        if candidate is None and self._plan.population and self.running:
            # The space has fewer candidates than PBT has members, so some start alike.
            self._is_exhausted = False
            return self.problem.rng.choice(list(self.running.values()))
        return candidate

    def report(self, number: int, result: TrialResult) -> bool:
        """Record a step, and say whether the trial goes straight on."""
        self._receive(result)
        if result.checkpoint:
            self._checkpoints.add_shared(result.checkpoint)
        if number not in self.running:
            return False
        if result.error:
            self._end(number, result.error, more_metrics=result.metrics)
            return False
        if result.step == self.history.trial_states[number].step:  # It had no further step.
            self._end(number)
            return False
        if result.state is not None:
            result.checkpoint = self._checkpoints.write(number, result.step, result.state)
        event = {"event": "step", "trial": number, "step": result.step, "metrics": result.metrics}
        if result.last:
            event["last"] = True
        if result.checkpoint:
            event["checkpoint"] = result.checkpoint
        if result.correct:
            event["correct"] = result.correct
        if self._plan.best_step and self._is_best(number, result.metrics):
            event["best"] = True
        self._write(event | {"elapsed": round(self.elapsed, 3)})
        self._extend_curve(event)
        if self._plan.ends_only_if_done and result.step >= MANY_STEPS and not self._has_warned:
            self._has_warned = True
            say(f"warning: trial {number} is at step {result.step}; {ENDLESS}")
        self._decide(number)
        self._delete_unneeded_checkpoints()
        return self._scheduler.is_running(number)

    def _is_best(self, number: int, reported: Event) -> bool:
        """By the limits, and then by one objective after another. Of equal steps, the first."""
        state, goal, known = self.history.trial_states[number], self.goal, self.known(number)
        if goal.invalid_reason(metrics := state.metrics | reported | known):
            return False
        if state.best is None or goal.invalid_reason(best := state.best.metrics | known):
            return True
        now, before = ((goal.violation(x), goal.losses(x)) for x in (metrics, best))
        return now < before

    def lose(self, number: int, error: str | None) -> None:
        """Its worker has died. With an `error` it has failed, and else it goes on elsewhere."""
        if error:
            self._end(number, error)
        else:
            self._scheduler.vacate(number)

    def seconds_of(self, number: int) -> float:
        """What a trial's recorded steps have taken."""
        return self.history.trial_states[number].metrics.get("seconds") or 0.0

    def known(self, number: int) -> Event:
        """What a scheduler may read beside the trial's own metrics."""
        candidate = self.running[number]
        return self._plan.carried.get(candidate.key, {}) | self.problem.costs(candidate)

    def _decide(self, number: int, replayed: bool = False) -> None:
        """End the trial after its latest step, or leave that to the scheduler."""
        state, plan = self.history.trial_states[number], self._plan
        metrics = state.metrics | self.known(number)
        # A metric may first come with a later step, but one that is there must be a number.
        error = self.goal.invalid_reason(dict.fromkeys(self.goal.metrics, 0) | metrics)
        has_reached = self.search.until and plan.until.met_by(metrics) and self.goal.met_by(metrics)
        is_last = state.last or (plan.steps is not None and state.step >= plan.steps)
        has_reached = has_reached and not self._repeats  # Only a mean counts.
        if error or has_reached or is_last:
            self._end(number, None if state.best else error)  # Diverging later spoils no best step.
        elif self._cut_short:
            self._leave_unfinished(number)
        else:
            self._scheduler.report(state, metrics, replayed)
            self._record_decisions()

    def _record_decisions(self) -> None:
        """Record which trials the scheduler has stopped, or has given another's weights."""
        copies = []
        for number, parent, candidate in self._scheduler.exploits():
            copies.append(_copied(parent, number, candidate))
            self.running[number] = candidate
        if copies:  # In one line, so that a kill leaves all of a barrier's copies or none.
            self._write({"event": "exploit", "copies": [dataclasses.asdict(c) for c in copies]})
        for state in copies:
            self._scheduler.become(state, self.running[state.trial])
        for number, pruned in self._scheduler.stopped():
            self._end(number, pruned=pruned)

    def _result_of(self, state: TrialState) -> TrialResult:
        schedule = state.schedule if self._plan.mutated else None
        return TrialResult(
            state.metrics,
            trial=state.trial,
            step=state.step,
            schedule=schedule,
            correct=state.correct,
        )

    def _end(
        self,
        number: int,
        error: str | None = None,
        pruned: bool = False,
        more_metrics: Event | None = None,
    ) -> None:
        latest = self.history.trial_states[number]
        state = latest if error or latest.best is None else latest.best
        if not (state.step or error):
            error = "the trial ended without reporting a step"
        result = self._result_of(state)
        took = {"seconds": latest.metrics["seconds"]} if "seconds" in latest.metrics else {}
        result.metrics = state.metrics | took | (more_metrics or {})
        result.error, result.pruned = error, pruned
        result.replaces = self.history.retries.get(number)
        last = latest.metrics | self.known(number)
        has_diverged = state is not latest and self.goal.invalid_reason(last)
        self._scheduler.remove(number, None if error or has_diverged else last)
        if state.checkpoint and pruned:
            result.checkpoint = state.checkpoint
        elif state.checkpoint and not error:  # A run directory must be whole without `storage`.
            result.checkpoint = self._checkpoints.localise(state.checkpoint, number, state.saved)
        self._record(self.running.pop(number), result)
        self._record_decisions()

    def _leave_waiting_trials(self) -> None:
        for number in list(self.running):
            if not self._scheduler.is_running(number):
                self._leave_unfinished(number)

    def _leave_unfinished(self, number: int) -> None:
        """It gets no result, so it goes on when the search does."""
        state = self.history.trial_states[number]
        if state.step:
            result = self._result_of(state)
            result.metrics = state.metrics | self.known(number)
            result.choices, result.arch = state.choices, self.running[number].arch
            result.checkpoint, result.unfinished = state.checkpoint, True
            self._cut_off.append(result)
        self._scheduler.withdraw(number)
        del self.running[number]
        self.pending -= 1

    def _delete_unneeded_checkpoints(self, also_needed: Iterable[str | None] = ()) -> None:
        super()._delete_unneeded_checkpoints([*also_needed, *self._scheduler.checkpoints()])


def _copied(parent: TrialState, number: int, candidate: Candidate) -> TrialState:
    """The state of a PBT member that goes on from another's weights, with new choices."""
    if parent.checkpoint is None:
        raise InputError(
            f"PBT copies checkpoints, and the trial has saved none by step {parent.step}. Pass "
            "tune.report a checkpoint, or write the trial as a class with state_dict()",
            argument="trial",
        )
    change = {"step": parent.step, "trial": number, "choices": candidate.values}
    schedule = [*parent.schedule, change]
    return dataclasses.replace(parent, trial=number, choices=candidate.values, schedule=schedule)
