"""Shared weights as a user names them: a super-net to train, a file, or tensors."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from raynas.errors import InputError
from raynas.networks.weight_files import read_weights
from raynas.spaces.family import Family
from raynas.tracking.fingerprint import digest
from raynas.trial import Fingerprint, Job
from trials.data.data import Data
from trials.supernet.given_weights import FILE, fitted, loaded, refitted
from trials.supernet.supernet import Supernet
from trials.supernet.training import Training

Given = Supernet | Path | str | Mapping[str, Tensor]


class WeightSource:
    """Gives `Subnet(weights=...)` and `Train(inherit=...)` their tensors, training if need be."""

    def __init__(self, given: Given, data: Data, argument: str) -> None:
        self.data = data
        self._name = str(given) if isinstance(given, Path | str) else argument
        self._is_trained_on = argument == "inherit"  # Then the head may be made anew.
        self.recipe = given if isinstance(given, Supernet) else None
        described = f"{argument}, which is not a Supernet(...) or a path,"
        self._tensors = {} if self.recipe else loaded(given, described)

    def check(self, family: Family) -> None:
        if self.recipe is None:
            self._fitted(family)
        elif self.recipe.start is not None:
            self.recipe.trained(family)

    def _fitted(self, family: Family, announce: bool = False) -> dict[str, Tensor]:
        return fitted(self._tensors, family, self._name, self._is_trained_on, announce)

    def training(self, job: Job) -> Training | None:
        return Training(self.recipe, self.data, job) if self.recipe else None

    def fingerprint(self, job: Job) -> Fingerprint:
        if training := self.training(job):
            return {"weights": training.settings, "only": training.narrowed}
        family = job.space.network  # After a refit, the evaluator gives "their values".
        name = "the model's values" if family.calibration else "their values"
        return {"weights": {name: digest(self._fitted(family))}}

    def adopt(self, job: Job, before: Fingerprint) -> None:
        if training := self.training(job):
            training.store.adopt(before)

    def read(self, job: Job, train: bool) -> dict[str, Tensor]:
        if (training := self.training(job)) is None:
            return refitted(self._fitted(job.space.network, announce=train), job.space.network)
        if train:
            training.ensure()
        if not training.path.exists():
            raise InputError(f"{job.folder} has no {FILE}; `raynas train CONFIG` makes it")
        return read_weights(training.path)

    def dry_run(self, job: Job) -> tuple[dict[str, Tensor], float]:
        """Weights without a long training, and the seconds that it would take."""
        if (training := self.training(job)) is None:
            return refitted(self._fitted(job.space.network), job.space.network, may_wait=False), 0.0
        found = training.store.find()
        return (read_weights(found), 0.0) if found else training.dry_run()
