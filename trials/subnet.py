"""`Subnet`: scoring a candidate on its slices of shared weights."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from raynas.errors import InputError, require_number
from raynas.goal import Row
from raynas.problem import Problem
from raynas.spaces.space import Space
from raynas.trial import Dispatcher, Evaluator, Fingerprint, Job, Trial
from trials.data.data import Data
from trials.scoring.agreement import AgreementDispatcher
from trials.scoring.dispatcher import SubnetDispatcher
from trials.scoring.refit_scorer import RefitScorer
from trials.scoring.scorer import CALIBRATION_BATCH, Scorer, Settings
from trials.supernet.weight_source import Given, WeightSource
from trials.train import Train
from trials.training.validation import at_chance, checked_data

CALIBRATION_EXAMPLES = 2000


class Subnet(Trial):
    """Scores a network on shared weights, with little or no training of its own.

    `weights` is a `Supernet` to train, a file, or a dict of tensors. Batch-norm statistics are
    recomputed from `calibrate` training examples; 0 keeps the stored ones. The default is 2,000, or
    0 for a refitted model that is not trained. Before that come `finetune` steps of SGD. With
    `race`, a network that cannot reach the front is given up early. A worker keeps up to
    `cache_bytes` of activations for the next networks.
    """

    keeps_weights = estimates = shares_weights = True

    def __init__(
        self,
        data: Data,
        *,
        weights: Given,
        calibrate: int | None = None,
        finetune: int = 0,
        finetune_lr: float = 0.01,
        race: bool = False,
        cache_bytes: float | None = None,
        mixed_precision: bool = False,
    ) -> None:
        self.data = checked_data(data, "Subnet")
        self._has_default_calibration = calibrate is None
        calibrate = CALIBRATION_EXAMPLES if calibrate is None else calibrate
        require_number("calibrate", calibrate, 0, whole=True)
        if calibrate == 1:
            raise InputError("calibrate: batch norm needs 2 examples or more", argument="calibrate")
        require_number("finetune", finetune, 0, whole=True)
        require_number("finetune_lr", finetune_lr, 0)
        if cache_bytes is not None:
            require_number("cache_bytes", cache_bytes, 0)
            cache_bytes = int(cache_bytes)
        self.settings = Settings(
            calibrate=int(calibrate),
            finetune=int(finetune),
            finetune_lr=finetune_lr,
            race=bool(race),
            cache_bytes=cache_bytes,
            mixed_precision=bool(mixed_precision),
        )
        self.caches_activations = not finetune
        self.state_suffix = ".safetensors" if finetune else None
        self.source = WeightSource(weights, data, "weights")

    @property
    def metrics(self) -> Sequence[str]:
        return [*self.data.metrics, "images"] if self.settings.race else list(self.data.metrics)

    def test_split(self, job: Job) -> str:
        return self.data.test_identity if job.space.network.calibration else ""

    @property
    def validation(self) -> str:
        return self.data.identity["validation examples"]

    def fit(self, space: Space) -> Space:
        if space.family is None:
            raise InputError("Subnet needs a space of networks, such as macro()", argument="space")
        family = self.data.fitted(space.family)
        self.source.check(family)
        if not self._trains:
            self.data.check_labels(family)
        task = self.data.classification
        if self.settings.race and not (family.calibration or (task and task.has_one_answer)):
            raise InputError(
                "race=True compares networks example by example, and needs the built-in accuracy "
                "of a classification with one answer for each example",
                argument="race",
            )
        return Space(family, space.hyper)

    @property
    def _trains(self) -> bool:
        return bool(self.settings.finetune or (self.source.recipe and self.source.recipe.epochs))

    def _settings(self, job: Job) -> Settings:
        family, settings = job.space.network, self.settings
        if self._has_default_calibration and family.calibration and not self._trains:
            settings = replace(settings, calibrate=0)  # The refit is for the stored statistics.
        if family.has_int8 and settings.cache_bytes is None:
            settings = replace(settings, cache_bytes=0)  # Most candidates are scored as files.
        return settings

    def alone(self, space: Space) -> Trial:
        recipe = self.source.recipe
        if self.settings.finetune or not recipe or not recipe.epochs:
            return super().alone(space)
        recipe = recipe.settled(space.network)
        names = ("optimizer", "lr", "batch", "weight_decay")
        settings = {name: getattr(recipe, name) for name in names}
        settings["inherit"] = recipe.fine_tunes(space.network)
        return Train(self.data, recipe.epochs, workers=recipe.workers, **settings)

    def refresh(self) -> None:
        self.data.forget_identity()

    def fingerprint(self, job: Job) -> Fingerprint:
        settings = self._settings(job)
        own = {"calibrate": str(settings.calibrate), "its batch": str(CALIBRATION_BATCH)}
        if settings.finetune:
            own |= {"finetune": str(settings.finetune), "finetune_lr": f"{settings.finetune_lr:g}"}
        if settings.mixed_precision:
            own["mixed_precision"] = "True"
        return {"data": self.data.identity, "settings": own} | self.source.fingerprint(job)

    def adopt(self, job: Job, before: Fingerprint) -> None:
        self.source.adopt(job, before)

    def train(self, job: Job) -> Path:
        training = self.source.training(job)
        return training.ensure() if training else super().train(job)

    def prepare(self, job: Job) -> Scorer:
        return self._scorer(job, self.source.read(job, train=True))

    def restore(self, job: Job) -> Scorer:
        return self._scorer(job, self.source.read(job, train=False), has_test=True)

    def dry_run(self, job: Job) -> tuple[Evaluator, float]:
        weights, seconds = self.source.dry_run(job)
        return self._scorer(job, weights), seconds

    def _scorer(self, job: Job, weights: dict[str, Tensor], has_test: bool = False) -> Scorer:
        if job.space.network.calibration:
            return RefitScorer(job.space, self.data, self._settings(job), weights, has_test)
        return Scorer(job.space, self.data, self.settings, weights)

    def dispatcher(self, problem: Problem) -> Dispatcher:
        if self.settings.race and problem.space.network.calibration:
            return AgreementDispatcher(problem)
        return SubnetDispatcher(problem, self.caches_activations, self.settings.race)

    def score_warnings(self, rows: Sequence[Row]) -> list[str]:
        causes = (
            "a super-net trained too briefly or at a bad `lr`, calibrate=0, inputs normalised "
            "unlike those the weights were trained on"
        )
        return at_chance(self.data, rows, causes)
