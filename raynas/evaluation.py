"""Getting a ledger's candidates evaluated: in this process, or on Tune."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Self

from raynas.attempt import Stepping, attempt
from raynas.config import Config
from raynas.courses import CourseLedger
from raynas.display import Display
from raynas.journal import Journal
from raynas.ledger import Ledger
from raynas.plan import Plan
from raynas.progress import say
from raynas.run_directory import RunDirectory
from raynas.search import Search
from raynas.trial import Evaluator, Job, StepEvaluator


class Evaluation:
    """Ray is started when it is first needed, and serves the rest of the run."""

    def __init__(
        self,
        search: Search,
        folder: RunDirectory,
        config: Config | None,
        address: str | None,
        inline: bool,
    ) -> None:
        self._search, self._folder, self._config = search, folder, config
        self._address, self._inline = address, inline
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @staticmethod
    def ledger(plan: Plan, journal: Journal, reusable: bool) -> Ledger:
        return (CourseLedger if plan.stepwise else Ledger)(plan, journal, reusable)

    def run(self, ledger: Ledger, title: str) -> str:
        """Evaluate until the ledger wants no more, and return its reason."""
        if ledger.has_work():
            (self._here if self._inline else self._on_tune)(ledger, title)
        reason = ledger.reason or "the workers have stopped"
        ledger.close(reason)
        return reason

    def _here(self, ledger: Ledger, title: str) -> None:
        plan = ledger.plan
        evaluator = self._prepared(plan)
        if isinstance(ledger, CourseLedger):
            with self._started(evaluator, plan) as started, Display(ledger, title) as display:
                _step_through(ledger, started, display.refresh)
            return
        evaluator.start(plan.job.gpu)
        with Display(ledger, title) as display:
            while batch := ledger.ask():
                ledger.tell(batch[0], attempt(evaluator, batch[0], plan.search.trial_seconds))
                display.refresh()

    def _started(self, evaluator: Evaluator, plan: Plan) -> AbstractContextManager[StepEvaluator]:
        assert isinstance(evaluator, StepEvaluator)
        if plan.trial.workers > 1 and plan.job.team:
            return plan.job.team(plan.job, evaluator, plan.trial.workers)
        evaluator.start(plan.job.gpu)
        return contextlib.nullcontext(evaluator)

    def _on_tune(self, ledger: Ledger, title: str) -> None:
        from raynas.runtime import feed, relay, session, shipping

        plan = ledger.plan
        self._stack.enter_context(session.connected(self._address))
        most = min(ledger.wanted + ledger.pending, plan.size if not plan.population else 1e9)
        # Before hours of training, not after.
        resources = session.resources(plan.search, plan.trial, most if plan.stepwise else None)
        parcel = shipping.pack(plan.job, self._prepared(plan), self._config, bool(plan.finish))
        say(f"{title} on {resources}")
        with Display(ledger, title) as display:
            if isinstance(ledger, CourseLedger):
                relay.run(ledger, parcel, resources, display.refresh)
            else:
                feed.run(ledger, parcel, resources, display.refresh)

    def _prepared(self, plan: Plan) -> Evaluator:
        evaluator = plan.trial.prepare(plan.job)
        if not plan.finish and (fingerprint := evaluator.fingerprint()):
            self._folder.verify(fingerprint)
            self._folder.amend("fingerprint", fingerprint)
        return evaluator

    @contextlib.contextmanager
    def team(self, job: Job, evaluator: StepEvaluator, size: int) -> Iterator[StepEvaluator]:
        from raynas.runtime import session, shipping, team

        self._stack.enter_context(session.connected(self._address))
        resources = session.team_resources(self._search, size)
        say(f"Sharing each batch among {resources}")
        parcel = shipping.pack(job, evaluator, self._config, None)
        with contextlib.closing(team.Team(parcel, size, resources)) as members:
            yield members


def _step_through(ledger: CourseLedger, evaluator: StepEvaluator, show: Callable[[], None]) -> None:
    plan = ledger.plan
    while order := ledger.assign():
        stepping = Stepping(plan.space, evaluator, order, plan.search.trial_seconds)
        with contextlib.closing(stepping):
            while ledger.report(order.origin.trial, stepping.advance()):
                show()
        show()
