"""`RayExecutor`: starting or joining Ray, and running a controller's candidates on its workers."""

import contextlib
import shlex
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

from raynas.config import Config
from raynas.engine.controller import Controller
from raynas.engine.plan import Plan
from raynas.engine.progress_bar import ProgressBar
from raynas.engine.spec import SearchSpec
from raynas.engine.stepwise_controller import StepwiseController
from raynas.executors.executor import Executor
from raynas.executors.ray import address, batched, experiment, payload, session, stepwise, worker
from raynas.executors.ray.cluster import Cluster
from raynas.executors.ray.resources import Node, for_trial, on_nodes
from raynas.storage.directory import RunDirectory
from raynas.system import gpu
from raynas.system.progress import say
from raynas.trainables.trial import UserTrial
from raynas.trial import Job, StepEvaluator, Trial


class RayExecutor(Executor):
    """Ray is started or joined when it is first needed, and serves the rest of the run."""

    def __init__(
        self, search: SearchSpec, folder: RunDirectory, config: Config | None, address: str | None
    ) -> None:
        super().__init__(folder)
        self._search, self._config, self._address = search, config, address
        self._has_named_watch = False
        self._ahead = session.Ahead()

    @cached_property
    def _found(self) -> str | None:
        return None if session.is_started() else address.found(self._address)

    @cached_property
    def _cluster(self) -> Cluster:
        cluster = self._stack.enter_context(session.connected(self._found, self._ahead))
        if self._found:
            say(f"Joined the cluster at {self._found}")
        if url := session.dashboard():
            say(f"Ray's dashboard: {url}")
        return cluster

    def _nodes(self, trial: Trial | None = None) -> list[Node]:
        """Without this machine's GPUs if a trial that runs on torch could not use them."""
        nodes = self._cluster.nodes()
        has_gpus = any(node.gpus for node in nodes) and self._search.gpus != 0
        if self._cluster.is_spread or not has_gpus or (trial and not trial.needs_torch):
            return nodes
        return nodes if self._has_cuda else [Node(node.cpus, 0) for node in nodes]

    @cached_property
    def _has_cuda(self) -> bool:
        import torch

        if not (has_cuda := torch.cuda.is_available()):
            say(f"warning: {worker.UNUSABLE_GPU}. Is this a CPU build of torch, or the driver old?")
        return has_cuda

    def run(self, plan: Plan, controller: Controller, title: str) -> None:
        if not self._has_named_watch:
            self._has_named_watch, folder = True, shlex.quote(self.folder.name)
            say(f"To follow it: raynas watch {folder}, or tensorboard --logdir {folder}/tune")
        search, trial, job = plan.search, plan.trial, plan.job
        most = controller.remaining if isinstance(controller, StepwiseController) else None
        self._ahead = session.Ahead.of(search, trial, controller.remaining)
        cluster = self._cluster
        for_trial(search, trial, most, self._nodes(trial))  # A refusal comes before the training.
        evaluator = self._prepared(controller)
        gpu.release()
        resources = for_trial(search, trial, most, self._nodes(trial))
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

    @contextlib.contextmanager
    def launch_group(
        self, job: Job, evaluator: StepEvaluator, size: int
    ) -> Iterator[StepEvaluator]:
        """Start a training in `size` processes. One runs here, unless this is a cluster's head."""
        if size == 1 and not ((self._found or session.is_started()) and self._cluster.is_spread):
            evaluator.start(job.gpu)
            yield evaluator
            return
        from raynas.executors.ray import data_parallel  # It imports torch.

        cluster, gpus = self._cluster, 0 if self._search.gpus == 0 else None
        each = on_nodes(replace(self._search, cpus=None, gpus=gpus), size, self._nodes())
        say(f"Sharing each batch among {each}" if size > 1 else f"Training on {each}")
        packed = payload.pack(job, evaluator, self._config, False, cluster.is_spread)
        autoscale = partial(cluster.autoscale, each, size, size)
        group = data_parallel.DataParallelGroup(packed, size, each, autoscale)
        with contextlib.closing(group):
            yield group
