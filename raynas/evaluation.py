"""Getting a ledger's candidates evaluated: in this process, or on Tune."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Self

from raynas import activity
from raynas.attempt import Stepping, attempt
from raynas.changes import TRAINED, refusal
from raynas.config import Config
from raynas.courses import CourseLedger
from raynas.display import Display
from raynas.isolation import remove_abandoned_mirrors
from raynas.journal import Journal
from raynas.ledger import Ledger, Terms
from raynas.own.trial import OwnTrial
from raynas.plan import Plan
from raynas.progress import say
from raynas.reads import Watcher
from raynas.resources import for_trial, on_nodes
from raynas.run_directory import RunDirectory
from raynas.search import Search
from raynas.trial import Evaluator, Job, StepEvaluator

if TYPE_CHECKING:
    from raynas.runtime.cluster import Cluster

HERE = "this process"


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
        self._pointed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
        remove_abandoned_mirrors()  # Those of workers that were killed.

    @staticmethod
    def ledger(plan: Plan, journal: Journal, terms: Terms) -> Ledger:
        if plan.trial.can_step and journal.history.part(plan.finish).steps:
            plan.stepwise = True
        return (CourseLedger if plan.stepwise else Ledger)(plan, journal, terms)

    def run(self, ledger: Ledger, title: str) -> Ledger:
        """Evaluate until no more is wanted. Returns the ledger that ended the search."""
        ledger.open()
        if ledger.count or ledger.pending:
            unfinished = f" and {ledger.pending:,} unfinished trials" if ledger.pending else ""
            if not ledger.plan.finish:
                say(f"Going on from {ledger.count:,} results{unfinished} in {self._folder.name}")
        if ledger.has_work():
            (self._here if self._inline else self._on_tune)(ledger, title)
        if ledger.found_steps:
            say("The trial reports several steps, so it starts again with each step recorded")
            ledger.plan.stepwise = True
            terms = replace(ledger.terms, scores_hold=True)
            return self.run(CourseLedger(ledger.plan, ledger.journal, terms), title)
        ledger.close(ledger.reason or "the workers have stopped")
        return ledger

    def _here(self, ledger: Ledger, title: str) -> None:
        plan = ledger.plan
        evaluator, watcher = self._prepared(ledger), Watcher()
        if isinstance(ledger, CourseLedger):
            with self._started(evaluator, plan) as started, Display(ledger, title) as display:
                _step_through(ledger, started, watcher, display.refresh)
            return
        evaluator.start(plan.job.gpu)
        with Display(ledger, title) as display:
            while batch := ledger.ask():
                activity.current().busy(HERE, "", batch[0])
                report = attempt(evaluator, batch[0], plan.search.trial_seconds, watcher)
                ledger.tell(batch[0], report)
                display.refresh()

    def _started(self, evaluator: Evaluator, plan: Plan) -> AbstractContextManager[StepEvaluator]:
        assert isinstance(evaluator, StepEvaluator)
        if plan.job.team:
            return plan.job.team(plan.job, evaluator, plan.trial.workers)
        evaluator.start(plan.job.gpu)
        return contextlib.nullcontext(evaluator)

    @cached_property
    def _found(self) -> str | None:
        from raynas.runtime import address, session

        return None if session.is_started() else address.found(self._address)

    @cached_property
    def _cluster(self) -> Cluster:
        from raynas.runtime import session

        cluster = self._stack.enter_context(session.connected(self._found))
        if self._found:
            say(f"Joined the cluster at {self._found}")
        if url := session.dashboard():
            say(f"Ray's dashboard: {url}")
        return cluster

    def _on_tune(self, ledger: Ledger, title: str) -> None:
        from raynas.runtime import experiment, feed, relay, shipping

        plan = ledger.plan
        if not self._pointed:
            self._pointed, folder = True, shlex.quote(self._folder.name)
            say(f"To follow it: raynas watch {folder}, or tensorboard --logdir {folder}/tune")
        cluster = self._cluster
        most = min(ledger.wanted + ledger.pending, plan.size if not plan.population else 1e9)
        few = most if plan.stepwise else None
        for_trial(plan.search, plan.trial, few, cluster.nodes())  # Before hours of training.
        evaluator = self._prepared(ledger)
        resources = for_trial(plan.search, plan.trial, few, cluster.nodes())
        # On another node, the config would not find the weights in the run directory.
        remade = isinstance(plan.trial, OwnTrial) or not cluster.is_spread
        finishing = bool(plan.finish) if remade else None
        parcel = shipping.pack(plan.job, evaluator, self._config, finishing, cluster.is_spread)
        say(f"{title} on {resources}")
        with Display(ledger, title) as display:
            setting = experiment.Setting(cluster, resources, parcel, display.refresh)
            if isinstance(ledger, CourseLedger):
                relay.run(ledger, setting)
            else:
                feed.run(ledger, setting)

    def _prepared(self, ledger: Ledger) -> Evaluator:
        plan = ledger.plan
        with Watcher() as watcher:
            evaluator = plan.trial.prepare(plan.job)
        self._stack.callback(evaluator.close)
        ledger.note(watcher.take())
        if not plan.finish and (trained := evaluator.fingerprint()):
            recorded = self._folder.about()["fingerprint"].get("weights", {}).get(TRAINED)
            if recorded not in (None, trained["weights"][TRAINED]) and ledger.history.has_scores:
                # The next start must see a change too, or `rescore` would find nothing to do.
                self._folder.amend({"weights": {"their file": "replaced"}})
                raise refusal({"weights": [TRAINED]}, self._folder.name)
            self._folder.amend(trained)
        return evaluator

    @contextlib.contextmanager
    def team(self, job: Job, evaluator: StepEvaluator, size: int) -> Iterator[StepEvaluator]:
        """A lone training leaves this process only on a cluster, whose head may have no GPU."""
        from raynas.runtime import session

        if size == 1 and not ((self._found or session.is_started()) and self._cluster.is_spread):
            evaluator.start(job.gpu)
            yield evaluator
            return
        from raynas.runtime import shipping, team

        cluster, gpus = self._cluster, 0 if self._search.gpus == 0 else None
        each = on_nodes(replace(self._search, cpus=None, gpus=gpus), size, cluster.nodes())
        say(f"Sharing each batch among {each}" if size > 1 else f"Training on {each}")
        parcel = shipping.pack(job, evaluator, self._config, None, cluster.is_spread)
        members = team.Team(parcel, size, each, partial(cluster.staff, each, size, size))
        with contextlib.closing(members):
            yield members


def _step_through(
    ledger: CourseLedger, evaluator: StepEvaluator, watcher: Watcher, show: Callable[[], None]
) -> None:
    plan = ledger.plan
    while order := ledger.assign():
        stepping = Stepping(plan.space, evaluator, order, plan.search.trial_seconds, watcher)
        with contextlib.closing(stepping):
            activity.current().busy(HERE, "", ledger.running[order.origin.trial])
            while ledger.report(order.origin.trial, stepping.advance()):
                show()
        show()
