"""The ledger of stepwise trials: it records each step, and carries out the scheduler's verdicts.

A trial is known by its number. Whoever runs trials calls `assign` for a free worker, and `report`
after each step.
"""

import dataclasses
from collections.abc import Iterable

from raynas.engine.controller import Controller, Terms
from raynas.engine.plan import ENDLESS, Plan
from raynas.errors import InputError
from raynas.executors.attempt import DIED_TWICE, Report, StepwiseTask, overtime
from raynas.schedulers.driver import SchedulerDriver
from raynas.spaces.candidate import Candidate
from raynas.storage.history import Event, TrialState
from raynas.storage.journal import Journal
from raynas.storage.shared import Storage, is_stored
from raynas.system.progress import say
from raynas.trial import ResumePoint

MANY_STEPS = 500


class StepwiseController(Controller):
    def __init__(self, plan: Plan, journal: Journal, terms: Terms) -> None:
        super().__init__(plan, journal, terms)
        self._has_warned = False
        self.running: dict[int, Candidate] = {}  # Each unfinished trial, on a worker or not.
        self._scheduler = SchedulerDriver(
            plan, self.problem, more=lambda: self.wanted > 0 and not self._spent
        )
        self._deaths: set[tuple[int, int]] = set()
        given, suffix = plan.search.storage, plan.trial.state_suffix
        self.storage = Storage.of(given, plan.job.folder, suffix) if given and suffix else None
        saved = (trial_state.checkpoint for trial_state in self.history.trial_states.values())
        self._stored = {name for name in saved if name and is_stored(name)}
        if self._stored and not (self.storage or self._afresh):
            raise InputError(
                "unfinished trials have their checkpoints in `storage`. Give it again",
                argument="storage",
            )

    def _take_up_unfinished(self) -> None:
        listed = {candidate.key for candidate in self.plan.first}
        for number, trial_state in self.history.trial_states.items():
            candidate = self.plan.space.recorded(trial_state.choices)
            if candidate is None or self.problem.violation(candidate):
                continue  # It waits in the journal, for a space and limits that admit it.
            if not self.plan.finish or candidate.key in listed:  # Else it is a finalist no more.
                self.problem.take(candidate)
                self.running[number] = candidate
        self.pending += len(self.running)
        self._scheduler.recall(self.history, self.running, self.known)
        for number in list(self.running):
            # The kill may have come between a step and its verdict.
            if number in self.running and self.history.trial_states[number].step:
                self._judge(number, again=True)
        self._sweep()

    def has_work(self) -> bool:
        if self._cut_short:
            self._wind_up()
        return bool(self.running) or super().has_work()

    def assign(self) -> StepwiseTask | None:
        """A trial for a free worker, if one should run now."""
        self._start_clock()
        if self._cut_short:
            self._wind_up()
            return None
        number = self._scheduler.choose(self._begin)
        self._settle()
        if number is None:
            return None
        trial_state = self.history.trial_states[number]
        path = self._checkpoints.path(trial_state.checkpoint)
        stored = trial_state.checkpoint if trial_state.checkpoint in self._stored else None
        state = path.read_bytes() if path else None
        origin = ResumePoint(number, trial_state.saved if path or stored else 0, state)
        seconds = trial_state.metrics.get("seconds") or 0.0
        return StepwiseTask(
            self.running[number].genes, origin, trial_state.step, seconds, self.storage, stored
        )

    def _begin(self) -> None:
        for candidate in self.ask():
            number = self.history.begun + 1
            self._write({"event": "begin", "trial": number, "choices": candidate.values})
            self.running[number] = candidate
            self._scheduler.add(self.history.trial_states[number], candidate)

    def _propose(self) -> Candidate | None:
        candidate = super()._propose()
        if candidate is None and self.plan.population and self.running:
            # A small space has fewer candidates than members, who need not start apart.
            self._spent = False
            return self.problem.rng.choice(list(self.running.values()))
        return candidate

    def report(self, number: int, report: Report) -> bool:
        """Record a step, and say whether the trial goes straight on."""
        self.note(report.reads)
        if report.stored:
            self._stored.add(report.stored)
        if number not in self.running:
            return False
        if report.error or report.step == self.history.trial_states[number].step:
            self._end(number, report.error, late=report.metrics if report.error else {})
            return False
        event: Event = {"event": "step", "trial": number, "step": report.step}
        event |= {"metrics": report.metrics} | ({"last": True} if report.last else {})
        if report.stored:
            event["checkpoint"] = report.stored
        elif report.state is not None:
            event["checkpoint"] = self._checkpoints.write(number, report.step, report.state)
        self._write(event | {"elapsed": round(self.elapsed, 3)})
        if self.plan.ends_only_if_done and report.step >= MANY_STEPS and not self._has_warned:
            self._has_warned = True
            say(f"warning: trial {number} is at step {report.step}; {ENDLESS}")
        self._judge(number)
        self._sweep()
        return self._scheduler.is_running(number)

    def lose(self, number: int, after_seconds: float | None) -> None:
        """Its worker has died. It goes on elsewhere, unless this step has killed one before.

        `after_seconds` is None where it is no fault of the trial, as when the node has gone.
        """
        if number not in self.running:
            return
        trial_state, limit = self.history.trial_states[number], self.plan.search.trial_seconds
        if after_seconds is None:
            self._scheduler.vacate(number)
        elif (
            limit is not None and after_seconds + (trial_state.metrics.get("seconds") or 0) > limit
        ):
            self._end(number, overtime(limit))
        elif (number, trial_state.step) in self._deaths:
            self._end(number, DIED_TWICE)
        else:
            self._deaths.add((number, trial_state.step))
            self._scheduler.vacate(number)

    def known(self, number: int) -> Event:
        """What a scheduler may read beside the trial's own metrics."""
        candidate = self.running[number]
        return self.plan.carried.get(candidate.key, {}) | self.problem.costs(candidate)

    def _judge(self, number: int, again: bool = False) -> None:
        trial_state, plan = self.history.trial_states[number], self.plan
        metrics = trial_state.metrics | self.known(number)
        # A metric may first come with a later step, but one that is there must be a number.
        invalid_reason = self.goal.invalid_reason(dict.fromkeys(self.goal.metrics, 0) | metrics)
        reached = plan.search.until and plan.until.met_by(metrics) and self.goal.met_by(metrics)
        if (
            invalid_reason
            or reached
            or trial_state.last
            or trial_state.step >= (plan.steps or trial_state.step + 1)
        ):
            self._end(number, invalid_reason)
        elif self._cut_short:
            self._leave_unfinished(number)
        else:
            self._scheduler.report(trial_state, metrics, again)
            self._settle()

    def _wind_up(self) -> None:
        """The search is over, so trials that are off their workers stay where they are."""
        for number in list(self.running):
            if not self._scheduler.is_running(number):
                self._leave_unfinished(number)

    def _leave_unfinished(self, number: int) -> None:
        """It has no result, so it goes on when the search does."""
        trial_state, candidate = self.history.trial_states[number], self.running[number]
        if trial_state.step:
            row: Event = {
                "choices": trial_state.choices,
                "metrics": trial_state.metrics | self.known(number),
            }
            row |= {"trial": number, "step": trial_state.step, "unfinished": True}
            row |= {} if candidate.arch is None else {"arch": candidate.arch}
            row |= {"checkpoint": trial_state.checkpoint} if trial_state.checkpoint else {}
            row |= {"schedule": trial_state.schedule} if self.plan.mutated else {}
            self._cut_off.append(row)
        self._scheduler.withdraw(number)
        del self.running[number]
        self.pending -= 1

    def _settle(self) -> None:
        """Record what the scheduler has done to any trial."""
        copies = []
        for number, parent, candidate in self._scheduler.exploits():
            copies.append(self._copy(number, parent, candidate))
            self.running[number] = candidate
        if copies:  # In one line, so that a kill leaves all of a barrier's or none.
            self._write({"event": "exploit", "copies": [dataclasses.asdict(c) for c in copies]})
        for trial_state in copies:
            self._scheduler.become(trial_state, self.running[trial_state.trial])
        for number, pruned in self._scheduler.stopped():
            self._end(number, pruned=pruned)

    def _copy(self, number: int, parent: TrialState, candidate: Candidate) -> TrialState:
        if parent.checkpoint is None:
            raise InputError(
                f"PBT copies checkpoints, and the trial has saved none by step {parent.step}. Pass "
                "tune.report a checkpoint, or write the trial as a class with state_dict()",
                argument="trial",
            )
        change = {"step": parent.step, "trial": number, "choices": candidate.values}
        schedule = [*parent.schedule, change]
        return dataclasses.replace(
            parent, trial=number, choices=candidate.values, schedule=schedule
        )

    def _end(
        self, number: int, error: str | None = None, pruned: bool = False, late: Event | None = None
    ) -> None:
        trial_state = self.history.trial_states[number]
        if not (trial_state.step or error):
            error = "the trial ended without reporting a step"
        metrics = trial_state.metrics | (late or {})
        self._scheduler.remove(number, None if error else metrics | self.known(number))
        more: Event = {"trial": number, "step": trial_state.step} | (
            {"pruned": True} if pruned else {}
        )
        if trial_state.checkpoint and not error:
            more["checkpoint"] = trial_state.checkpoint
            if self.storage and trial_state.checkpoint in self._stored and not pruned:
                state = self.storage.get(
                    trial_state.checkpoint
                )  # A run directory is whole by itself.
                more["checkpoint"] = self._checkpoints.write(number, trial_state.saved, state)
        if self.plan.mutated:
            more["schedule"] = trial_state.schedule
        self._record(self.running.pop(number), metrics, error, more)
        self._settle()

    def _sweep(self, also: Iterable[str | None] = ()) -> None:
        super()._sweep(aside := self._scheduler.checkpoints())
        needed = {
            *aside,
            *(trial_state.checkpoint for trial_state in self.history.trial_states.values()),
        }
        if self.storage and (doomed := self._stored - needed):
            self.journal.sync()
            for name in doomed:
                self.storage.delete(name)
            self._stored -= doomed
