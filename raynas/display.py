"""A ledger's progress as a bar."""

import time

from raynas.errors import figure
from raynas.ledger import Ledger
from raynas.progress import Bar

REFRESH_SECONDS = 0.1


class Display(Bar):
    def __init__(self, ledger: Ledger, title: str) -> None:
        super().__init__(title)
        self._ledger, self._shown, plan = ledger, 0.0, ledger.plan
        self._total = plan.population or min(plan.samples or plan.size, plan.size)

    def refresh(self) -> None:
        if time.monotonic() < self._shown + REFRESH_SECONDS:
            return
        self._shown = time.monotonic()
        ledger, plan = self._ledger, self._ledger.plan
        done = ledger.count
        if plan.finish:  # Its history may hold earlier finalists too.
            done = sum(ledger.history.latest(c.values) is not None for c in plan.first)
        position, shares, notes = f"{done:,}", [], []
        steps = [course.step for course in ledger.history.courses.values() if course.step]
        length = plan.steps or plan.trial.steps
        if self._total < 1e9:
            position += f"/{self._total:,.0f}"
            shares.append((done + (sum(steps) / length if length else 0)) / self._total)
        if plan.search.seconds:
            shares.append(ledger.elapsed / plan.search.seconds)
        if steps:
            span = f"{min(steps)}" + (f" to {max(steps)}" if max(steps) > min(steps) else "")
            notes.append(f"{len(steps)} at step {span}" + (f" of {length}" if length else ""))
        unfinished = (course.metrics for course in ledger.history.courses.values())
        first = ledger.goal.objectives[0]
        if best := ledger.best:
            scores = (f"{name} {figure(best[name])}" for name in ledger.goal.objectives)
            notes.append(f"best {' at '.join(scores)}")
        elif values := [m[first] for m in unfinished if isinstance(m.get(first), int | float)]:
            notes.append(f"{first} {figure((max if ledger.goal.maximize else min)(values))} so far")
        if ledger.failures:
            notes.append(f"{ledger.failures:,} failed")
        self.show(max(shares, default=None), position, ", ".join(notes))
