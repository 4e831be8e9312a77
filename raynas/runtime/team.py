"""One evaluator in several processes at once, which Ray Train joins in a torch process group."""

import contextlib
import os
import tempfile
import threading
import time
import uuid
from typing import Any

import ray
from ray import cloudpickle

from raynas.attempt import describe
from raynas.errors import InputError, SearchError
from raynas.resources import Resources
from raynas.runtime.experiment import silenced
from raynas.runtime.mail import Mail
from raynas.runtime.shipping import LOG, Parcel
from raynas.spaces.space import Candidate
from raynas.trial import Origin, StepEvaluator, Steps

PARTING_SECONDS = 3.0  # For a member to leave in good order, once its team has ended.
_LEADER = "leader"


class Team(StepEvaluator):
    """Every member takes each step, and the first one's is reported. It outlasts one trial."""

    def __init__(self, parcel: Parcel, size: int, resources: Resources) -> None:
        self._parcel, self._size, self._resources = parcel, size, resources
        self._mail: Any = None

    def start(self, gpu: bool) -> None:
        if self._mail is None:
            self._mail = ray.remote(num_cpus=0)(Mail).remote()
            self._thread = threading.Thread(target=self._fit, args=[self._mail], daemon=True)
            with silenced():
                self._thread.start()
                self._ask("ready")

    def steps(self, candidate: Candidate, origin: Origin) -> Steps:
        self.start(self._resources.gpus > 0)
        step = self._ask((candidate.genes, origin))
        while step is not None:
            yield step
            step = self._ask("next")

    def _ask(self, message: Any) -> Any:
        try:
            letter = cloudpickle.dumps(message)
            for rank in range(self._size):
                self._mail.put.remote(str(rank), letter)
            answer = ray.get(self._mail.get.remote(_LEADER))
            if isinstance(answer, Exception):
                raise answer
        except BaseException:
            self.close()  # The others may be waiting for the gradients of one that has failed.
            raise
        return answer

    def close(self) -> None:
        if self._mail is not None:
            mail, self._mail = self._mail, None
            mail.close.remote()
            self._thread.join(10 * PARTING_SECONDS)
            ray.kill(mail)

    def _fit(self, mail: Any) -> None:
        from ray import train
        from ray.train.torch import TorchConfig, TorchTrainer

        cpus, gpus = self._resources.cpus, self._resources.gpus
        try:
            with tempfile.TemporaryDirectory() as records:
                TorchTrainer(
                    _member,
                    train_loop_config={"mail": mail, "parcel": self._parcel, "cpus": cpus},
                    # NCCL refuses two members on one card.
                    torch_config=TorchConfig(backend="nccl" if gpus >= 1 else "gloo"),
                    scaling_config=train.ScalingConfig(
                        num_workers=self._size,
                        use_gpu=gpus > 0,
                        resources_per_worker={"CPU": cpus, "GPU": gpus},
                    ),
                    run_config=train.RunConfig(name=uuid.uuid4().hex, storage_path=records),
                ).fit()
        except Exception as error:
            cause = str(error).strip().splitlines()[-1]
            failure = SearchError(f"a worker of the training has died ({cause}). See {LOG}")
            mail.put.remote(_LEADER, failure)


def _member(given: dict[str, Any]) -> None:
    import torch
    from ray.train.torch import get_device

    mail, rank = given["mail"], torch.distributed.get_rank()
    threading.Thread(target=_leave_with_the_team, args=[mail, rank], daemon=True).start()
    torch.set_num_threads(max(int(given["cpus"]), 1))
    given["parcel"].log_output()
    try:
        space, evaluator = given["parcel"].unpack()
        if gpu := get_device().type == "cuda":
            torch.cuda.set_device(get_device())
        evaluator.start(gpu)
        steps: Any = iter(())
        while letter := ray.get(mail.get.remote(str(rank))):
            if isinstance(message := cloudpickle.loads(letter), tuple):
                steps = evaluator.steps(space.from_genes(message[0]), message[1])
            step = next(steps, None)
            if rank == 0:
                mail.put.remote(_LEADER, step)
    except Exception as error:
        ours = isinstance(error, InputError | SearchError)
        ray.get(mail.put.remote(_LEADER, error if ours else SearchError(describe(error))))


def _leave_with_the_team(mail: Any, rank: int) -> None:
    """A member in the midst of an epoch would otherwise hold its processors until the end."""
    with contextlib.suppress(ray.exceptions.RayError):
        ray.get(mail.get.remote(f"parting {rank}"))
    time.sleep(PARTING_SECONDS)
    os._exit(1)
