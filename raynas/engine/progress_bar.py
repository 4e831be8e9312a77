"""A search's progress as a bar."""

import time

from raynas.engine.controller import Controller
from raynas.engine.plan import Plan
from raynas.errors import figure
from raynas.system.progress import Bar

REFRESH_SECONDS = 0.1


class ProgressBar(Bar):
    def __init__(self, plan: Plan, controller: Controller, title: str) -> None:
        super().__init__(title)
        self._plan, self._controller, self._shown = plan, controller, 0.0
        self._total = plan.evaluations
        self._length = plan.steps or plan.trial.steps

    def refresh(self) -> None:
        if time.monotonic() < self._shown + REFRESH_SECONDS:
            return
        self._shown = time.monotonic()
        controller, plan, history = self._controller, self._plan, self._controller.history
        done = controller.count
        if plan.is_listed:  # Its history may hold earlier finalists too.
            done = sum(history.latest(candidate.values) is not None for candidate in plan.first)
        position, shares = f"{done:,}", []
        steps = [state.step for state in history.trial_states.values() if state.step]
        if self._total < 1e9:
            position += f"/{self._total:,.0f}"
            shares.append((done + (sum(steps) / self._length if self._length else 0)) / self._total)
        if plan.search.seconds:
            shares.append(controller.elapsed / plan.search.seconds)
        self.show(max(shares, default=None), position, ", ".join(self._notes(steps)))

    def _notes(self, steps: list[int]) -> list[str]:
        controller, goal, notes = self._controller, self._controller.goal, []
        if steps:
            span = f"{min(steps)}" + (f" to {max(steps)}" if max(steps) > min(steps) else "")
            of_all = f" of {self._length}" if self._length else ""
            notes.append(f"{len(steps)} at step {span}{of_all}")
        first = goal.objectives[0]
        latest = (state.metrics.get(first) for state in controller.history.trial_states.values())
        if best := controller.best:
            notes.append(f"best {' at '.join(f'{k} {figure(best[k])}' for k in goal.objectives)}")
        elif values := [value for value in latest if isinstance(value, int | float)]:
            notes.append(f"{first} {figure(max(values) if goal.maximize else min(values))} so far")
        if controller.failures:
            notes.append(f"{controller.failures:,} failed")
        return notes
