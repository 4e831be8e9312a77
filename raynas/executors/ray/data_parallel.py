"""Training on other processes: on one, or on several that Ray Train joins in a process group."""

import contextlib
import os
import tempfile
import threading
import time
import traceback
import uuid
from collections.abc import Callable
from typing import Any

import ray
from ray import cloudpickle

from raynas.errors import InputError, SearchError
from raynas.executors.attempt import describe
from raynas.executors.ray import task_queue
from raynas.executors.ray.cluster import on_node
from raynas.executors.ray.crashes import Crashes
from raynas.executors.ray.experiment import silenced
from raynas.executors.ray.payload import LOG, Payload
from raynas.executors.ray.resources import Resources
from raynas.spaces.candidate import Candidate
from raynas.system.progress import say
from raynas.trial import ResumePoint, StepEvaluator, Steps

EXIT_SECONDS = 3.0  # For a member to exit by itself, once its group has ended.
_RESULTS = "results"  # The name of the queue that the members answer to.


class _Died(SearchError):
    pass


class DataParallelGroup(StepEvaluator):
    """An evaluator that runs in `size` Ray processes, its members, which share each batch.

    Every member takes each step, and the result of rank 0 is reported. The group serves one trial
    after another, and is started again if a member dies.
    """

    def __init__(
        self, payload: Payload, size: int, resources: Resources, tick: Callable[[bool], Any] = bool
    ) -> None:
        """`tick` is called each second while it waits, with whether the members have started."""
        self._payload, self._size, self._resources = payload, size, resources
        self._queue: Any = None
        self._task: Any = None
        self._tick = tick

    def start(self, gpu: bool) -> None:
        if self._queue is None:
            self._queue = task_queue.opened(on_node())
            self._thread = threading.Thread(target=self._fit, args=[self._queue], daemon=True)
            with silenced():
                self._thread.start()
                self._ask("ready")

    def steps(self, candidate: Candidate, origin: ResumePoint) -> Steps:
        """After a member's death, training continues from the last step that saved a state."""
        crashes = Crashes()
        while True:
            try:
                self.start(self._resources.gpus > 0)
                step = self._ask((candidate.genes, candidate.repeat, origin))
                while step is not None:
                    if step.state is not None:
                        origin = ResumePoint(origin.trial, origin.step + 1, step.state)
                    yield step
                    step = self._ask("next")
                return
            except _Died as error:
                if crashes.error_for(origin.step):
                    raise SearchError(f"{error}, twice in one epoch. See {LOG}") from None
                say(f"warning: {error}. It goes on after epoch {origin.step}")

    def _ask(self, message: Any) -> Any:
        try:
            pickled = cloudpickle.dumps(message)
            for rank in range(self._size):
                self._queue.put.remote(str(rank), pickled)
            coming = self._queue.get.remote(_RESULTS)
            while not ray.wait([coming], timeout=1)[0]:
                self._tick(message != "ready")
            answer = ray.get(coming)
            if isinstance(answer, Exception):
                raise answer
        except BaseException:
            self.close()  # The others may be waiting for the gradients of one that has failed.
            raise
        return answer

    def close(self) -> None:
        if self._queue is not None:
            queue, self._queue = self._queue, None
            queue.close.remote()
            if self._task is not None:  # It may still be waiting for a node.
                ray.cancel(self._task, force=True)
            self._thread.join(10 * EXIT_SECONDS)
            ray.kill(queue)

    def _fit(self, queue: Any) -> None:
        cpus, gpus = self._resources.cpus, self._resources.gpus
        given = {"queue": queue, "payload": self._payload, "cpus": cpus, "gpus": gpus}
        try:
            if self._size == 1:
                task = ray.remote(num_cpus=cpus, num_gpus=gpus, max_retries=0, max_calls=1)(_member)
                self._task = task.options(name="raynas training").remote(given)
                ray.get(self._task)
            else:
                _fit_with_ray_train(given, self._size)
        except Exception as error:
            cause = str(error).strip().splitlines()[-1][:200]
            queue.put.remote(_RESULTS, _Died(f"a worker of the training has died ({cause})"))


def _fit_with_ray_train(given: dict[str, Any], size: int) -> None:
    from ray import train
    from ray.train.torch import TorchConfig, TorchTrainer

    cpus, gpus = given["cpus"], given["gpus"]
    with tempfile.TemporaryDirectory() as records:
        TorchTrainer(
            _member,
            train_loop_config=given,
            # NCCL refuses two members on one card.
            torch_config=TorchConfig(backend="nccl" if gpus >= 1 else "gloo"),
            scaling_config=train.ScalingConfig(
                num_workers=size, use_gpu=gpus > 0, resources_per_worker={"CPU": cpus, "GPU": gpus}
            ),
            run_config=train.RunConfig(name=f"raynas-{uuid.uuid4().hex}", storage_path=records),
        ).fit()


def _member(given: dict[str, Any]) -> None:
    import torch

    is_distributed = torch.distributed.is_initialized()
    queue, rank = given["queue"], torch.distributed.get_rank() if is_distributed else 0
    threading.Thread(target=_exit_with_the_group, args=[queue, rank], daemon=True).start()
    torch.set_num_threads(max(int(given["cpus"]), 1))
    given["payload"].log_output()
    try:
        space, evaluator = given["payload"].unpack(given["cpus"])
        gpu = given["gpus"] > 0 and torch.cuda.is_available()
        if gpu and is_distributed:  # Ray Train shows each member all the cards of its node.
            from ray.train.torch import get_device

            torch.cuda.set_device(get_device())
        evaluator.start(gpu)
        steps: Any = iter(())
        while pickled := ray.get(queue.get.remote(str(rank))):
            if isinstance(message := cloudpickle.loads(pickled), tuple):
                steps = evaluator.steps(space.from_genes(*message[:2]), message[2])
            step = next(steps, None)
            if rank == 0:
                queue.put.remote(_RESULTS, step)
    except Exception as error:
        if "torch/distributed" in traceback.extract_tb(error.__traceback__)[-1].filename:
            error = _Died("a worker of the training has lost the others")
        elif not isinstance(error, InputError | SearchError):
            error = SearchError(describe(error))
        ray.get(queue.put.remote(_RESULTS, error))


def _exit_with_the_group(queue: Any, rank: int) -> None:
    """A member in the midst of an epoch would otherwise hold its processors until the end."""
    with contextlib.suppress(ray.exceptions.RayError):
        ray.get(queue.get.remote(f"exit {rank}"))
    time.sleep(EXIT_SECONDS)
    os._exit(1)
