"""A ledger's progress as a bar."""

import time

from raynas.engine.controller import Controller
from raynas.errors import figure
from raynas.system.progress import Bar

REFRESH_SECONDS = 0.1


class ProgressBar(Bar):
    def __init__(self, controller: Controller, title: str) -> None:
        super().__init__(title)
        self._controller, self._shown, plan = controller, 0.0, controller.plan
        self._total = plan.population or min(plan.samples or plan.size, plan.size)

    def refresh(self) -> None:
        if time.monotonic() < self._shown + REFRESH_SECONDS:
            return
        self._shown = time.monotonic()
        controller, plan = self._controller, self._controller.plan
        done = controller.count
        if plan.finish:  # Its history may hold earlier finalists too.
            done = sum(controller.history.latest(c.values) is not None for c in plan.first)
        position, shares, notes = f"{done:,}", [], []
        steps = [
            trial_state.step
            for trial_state in controller.history.trial_states.values()
            if trial_state.step
        ]
        length = plan.steps or plan.trial.steps
        if self._total < 1e9:
            position += f"/{self._total:,.0f}"
            shares.append((done + (sum(steps) / length if length else 0)) / self._total)
        if plan.search.seconds:
            shares.append(controller.elapsed / plan.search.seconds)
        if steps:
            span = f"{min(steps)}" + (f" to {max(steps)}" if max(steps) > min(steps) else "")
            notes.append(f"{len(steps)} at step {span}" + (f" of {length}" if length else ""))
        unfinished = (
            trial_state.metrics for trial_state in controller.history.trial_states.values()
        )
        first = controller.goal.objectives[0]
        if best := controller.best:
            scores = (f"{name} {figure(best[name])}" for name in controller.goal.objectives)
            notes.append(f"best {' at '.join(scores)}")
        elif values := [m[first] for m in unfinished if isinstance(m.get(first), int | float)]:
            notes.append(
                f"{first} {figure((max if controller.goal.maximize else min)(values))} so far"
            )
        if controller.failures:
            notes.append(f"{controller.failures:,} failed")
        self.show(max(shares, default=None), position, ", ".join(notes))
