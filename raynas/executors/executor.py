"""`Executor`: choosing where a controller's candidates run, and setting that up."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Self

from raynas.config import Config
from raynas.engine.changes import record_weights
from raynas.engine.controller import Controller
from raynas.engine.plan import Plan
from raynas.engine.progress_bar import ProgressBar
from raynas.engine.spec import SearchSpec
from raynas.engine.stepwise_controller import StepwiseController
from raynas.executors import inline
from raynas.executors.resources import for_trial, on_nodes
from raynas.isolation import remove_abandoned_mirrors
from raynas.storage.directory import RunDirectory
from raynas.system.progress import say
from raynas.tracking.reads import Watcher
from raynas.trainables.trial import UserTrial
from raynas.trial import Evaluator, Job, StepEvaluator

if TYPE_CHECKING:
    from raynas.executors.ray.cluster import Cluster


class Executor:
    """Prepares the trial, and runs candidates inline or on Ray.

    Ray is started or joined when it is first needed, and serves the rest of the run.
    """

    def __init__(
        self,
        search: SearchSpec,
        folder: RunDirectory,
        config: Config | None,
        address: str | None,
        inline: bool,
    ) -> None:
        self._search, self.folder, self._config = search, folder, config
        self._address, self._inline = address, inline
        self._stack = contextlib.ExitStack()
        self._has_named_watch = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
        remove_abandoned_mirrors()  # Those of workers that were killed.

    def run(self, plan: Plan, controller: Controller, title: str) -> None:
        """Evaluate the controller's candidates until it wants no more."""
        if not controller.has_work():
            return
        if self._inline:
            self._run_inline(plan, controller, title)
        else:
            self._run_on_ray(plan, controller, title)

    def _run_inline(self, plan: Plan, controller: Controller, title: str) -> None:
        evaluator, job = self._prepared(controller), controller.job
        if not isinstance(controller, StepwiseController):
            evaluator.start(job.gpu)
            with ProgressBar(plan, controller, title) as bar:
                inline.run(controller, evaluator, bar.refresh)
            return
        assert isinstance(evaluator, StepEvaluator)
        with contextlib.ExitStack() as stack:
            if job.launch_group:
                group = job.launch_group(job, evaluator, controller.trial.workers)
                evaluator = stack.enter_context(group)
            else:
                evaluator.start(job.gpu)
            bar = stack.enter_context(ProgressBar(plan, controller, title))
            inline.run_stepwise(controller, evaluator, bar.refresh)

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

    def _run_on_ray(self, plan: Plan, controller: Controller, title: str) -> None:
        from raynas.executors.ray import batched, experiment, payload, stepwise

        if not self._has_named_watch:
            self._has_named_watch, folder = True, shlex.quote(self.folder.name)
            say(f"To follow it: raynas watch {folder}, or tensorboard --logdir {folder}/tune")
        cluster, search, trial, job = (
            self._cluster,
            controller.search,
            controller.trial,
            controller.job,
        )
        most = controller.remaining if isinstance(controller, StepwiseController) else None
        for_trial(search, trial, most, cluster.nodes())  # A refusal comes before hours of training.
        evaluator = self._prepared(controller)
        resources = for_trial(search, trial, most, cluster.nodes())
        # On another node, the config would not find the weights in the run directory.
        can_rebuild = isinstance(trial, UserTrial) or not cluster.is_spread
        packed = payload.pack(job, evaluator, self._config, can_rebuild, cluster.is_spread)
        say(f"{title} on {resources}")
        with ProgressBar(plan, controller, title) as bar:
            setting = experiment.Setting(cluster, resources, packed, bar.refresh)
            if isinstance(controller, StepwiseController):
                stepwise.run(controller, setting)
            else:
                batched.run(controller, setting)

    def _prepared(self, controller: Controller) -> Evaluator:
        with Watcher() as watcher:
            evaluator = controller.trial.prepare(controller.job)
        self._stack.callback(evaluator.close)
        controller.record_reads(watcher.take())
        if not controller.job.finish:
            record_weights(self.folder, evaluator.fingerprint(), controller.history.has_scores)
        return evaluator

    @contextlib.contextmanager
    def launch_group(
        self, job: Job, evaluator: StepEvaluator, size: int
    ) -> Iterator[StepEvaluator]:
        """Start a training in `size` processes. One runs here, unless this is a cluster's head."""
        from raynas.executors.ray import session

        if size == 1 and not ((self._found or session.is_started()) and self._cluster.is_spread):
            evaluator.start(job.gpu)
            yield evaluator
            return
        from raynas.executors.ray import data_parallel, payload

        cluster, gpus = self._cluster, 0 if self._search.gpus == 0 else None
        each = on_nodes(replace(self._search, cpus=None, gpus=gpus), size, cluster.nodes())
        say(f"Sharing each batch among {each}" if size > 1 else f"Training on {each}")
        packed = payload.pack(job, evaluator, self._config, False, cluster.is_spread)
        autoscale = partial(cluster.autoscale, each, size, size)
        group = data_parallel.DataParallelGroup(packed, size, each, autoscale)
        with contextlib.closing(group):
            yield group
