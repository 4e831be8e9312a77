"""Getting a ledger's candidates evaluated: in this process, or on Tune."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Self

from raynas.config import Config
from raynas.engine.changes import TRAINED, refusal
from raynas.engine.controller import Controller, Terms
from raynas.engine.plan import Plan
from raynas.engine.progress_bar import ProgressBar
from raynas.engine.stepwise_controller import StepwiseController
from raynas.executors.attempt import StepwiseAttempt, attempt
from raynas.executors.resources import for_trial, on_nodes
from raynas.isolation import remove_abandoned_mirrors
from raynas.search import Search
from raynas.storage.directory import RunDirectory
from raynas.storage.journal import Journal
from raynas.system import activity
from raynas.system.progress import say
from raynas.tracking.reads import Watcher
from raynas.trainables.trial import UserTrial
from raynas.trial import Evaluator, Job, StepEvaluator

if TYPE_CHECKING:
    from raynas.executors.ray.cluster import Cluster

HERE = "this process"


class Executor:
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
    def controller(plan: Plan, journal: Journal, terms: Terms) -> Controller:
        if plan.trial.can_step and journal.history.part(plan.finish).steps:
            plan.stepwise = True
        return (StepwiseController if plan.stepwise else Controller)(plan, journal, terms)

    def run(self, controller: Controller, title: str) -> Controller:
        """Evaluate until no more is wanted. Returns the ledger that ended the search."""
        controller.open()
        if controller.count or controller.pending:
            unfinished = (
                f" and {controller.pending:,} unfinished trials" if controller.pending else ""
            )
            if not controller.plan.finish:
                say(
                    f"Going on from {controller.count:,} results{unfinished} in {self._folder.name}"
                )
        if controller.has_work():
            (self._here if self._inline else self._on_tune)(controller, title)
        if controller.found_steps:
            say("The trial reports several steps, so it starts again with each step recorded")
            controller.plan.stepwise = True
            terms = replace(controller.terms, scores_hold=True)
            return self.run(StepwiseController(controller.plan, controller.journal, terms), title)
        controller.close(controller.reason or "the workers have stopped")
        return controller

    def _here(self, controller: Controller, title: str) -> None:
        plan = controller.plan
        evaluator, watcher = self._prepared(controller), Watcher()
        if isinstance(controller, StepwiseController):
            with (
                self._started(evaluator, plan) as started,
                ProgressBar(controller, title) as display,
            ):
                _step_through(controller, started, watcher, display.refresh)
            return
        evaluator.start(plan.job.gpu)
        with ProgressBar(controller, title) as display:
            while batch := controller.ask():
                activity.current().busy(HERE, "", batch[0])
                report = attempt(evaluator, batch[0], plan.search.trial_seconds, watcher)
                controller.tell(batch[0], report)
                display.refresh()

    def _started(self, evaluator: Evaluator, plan: Plan) -> AbstractContextManager[StepEvaluator]:
        assert isinstance(evaluator, StepEvaluator)
        if plan.job.team:
            return plan.job.team(plan.job, evaluator, plan.trial.workers)
        evaluator.start(plan.job.gpu)
        return contextlib.nullcontext(evaluator)

    @cached_property
    def _found(self) -> str | None:
        from raynas.executors.ray import address, session

        return None if session.is_started() else address.found(self._address)

    @cached_property
    def _cluster(self) -> Cluster:
        from raynas.executors.ray import session

        cluster = self._stack.enter_context(session.connected(self._found))
        if self._found:
            say(f"Joined the cluster at {self._found}")
        if url := session.dashboard():
            say(f"Ray's dashboard: {url}")
        return cluster

    def _on_tune(self, controller: Controller, title: str) -> None:
        from raynas.executors.ray import batched, experiment, payload, stepwise

        plan = controller.plan
        if not self._pointed:
            self._pointed, folder = True, shlex.quote(self._folder.name)
            say(f"To follow it: raynas watch {folder}, or tensorboard --logdir {folder}/tune")
        cluster = self._cluster
        most = min(
            controller.wanted + controller.pending, plan.size if not plan.population else 1e9
        )
        few = most if plan.stepwise else None
        for_trial(plan.search, plan.trial, few, cluster.nodes())  # Before hours of training.
        evaluator = self._prepared(controller)
        resources = for_trial(plan.search, plan.trial, few, cluster.nodes())
        # On another node, the config would not find the weights in the run directory.
        remade = isinstance(plan.trial, UserTrial) or not cluster.is_spread
        finishing = bool(plan.finish) if remade else None
        payload = payload.pack(plan.job, evaluator, self._config, finishing, cluster.is_spread)
        say(f"{title} on {resources}")
        with ProgressBar(controller, title) as display:
            setting = experiment.Setting(cluster, resources, payload, display.refresh)
            if isinstance(controller, StepwiseController):
                stepwise.run(controller, setting)
            else:
                batched.run(controller, setting)

    def _prepared(self, controller: Controller) -> Evaluator:
        plan = controller.plan
        with Watcher() as watcher:
            evaluator = plan.trial.prepare(plan.job)
        self._stack.callback(evaluator.close)
        controller.note(watcher.take())
        if not plan.finish and (trained := evaluator.fingerprint()):
            recorded = self._folder.about()["fingerprint"].get("weights", {}).get(TRAINED)
            if (
                recorded not in (None, trained["weights"][TRAINED])
                and controller.history.has_scores
            ):
                # The next start must see a change too, or `rescore` would find nothing to do.
                self._folder.amend({"weights": {"their file": "replaced"}})
                raise refusal({"weights": [TRAINED]}, self._folder.name)
            self._folder.amend(trained)
        return evaluator

    @contextlib.contextmanager
    def team(self, job: Job, evaluator: StepEvaluator, size: int) -> Iterator[StepEvaluator]:
        """A lone training leaves this process only on a cluster, whose head may have no GPU."""
        from raynas.executors.ray import session

        if size == 1 and not ((self._found or session.is_started()) and self._cluster.is_spread):
            evaluator.start(job.gpu)
            yield evaluator
            return
        from raynas.executors.ray import data_parallel, payload

        cluster, gpus = self._cluster, 0 if self._search.gpus == 0 else None
        each = on_nodes(replace(self._search, cpus=None, gpus=gpus), size, cluster.nodes())
        say(f"Sharing each batch among {each}" if size > 1 else f"Training on {each}")
        payload = payload.pack(job, evaluator, self._config, None, cluster.is_spread)
        members = data_parallel.Team(
            payload, size, each, partial(cluster.autoscale, each, size, size)
        )
        with contextlib.closing(members):
            yield members


def _step_through(
    controller: StepwiseController,
    evaluator: StepEvaluator,
    watcher: Watcher,
    show: Callable[[], None],
) -> None:
    plan = controller.plan
    while order := controller.assign():
        stepping = StepwiseAttempt(plan.space, evaluator, order, plan.search.trial_seconds, watcher)
        with contextlib.closing(stepping):
            activity.current().busy(HERE, "", controller.running[order.origin.trial])
            while controller.report(order.origin.trial, stepping.advance()):
                show()
        show()
