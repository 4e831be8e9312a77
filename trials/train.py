"""`Train`: training each candidate, an epoch a step."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from raynas.errors import InputError, listing, require_number, suggestion
from raynas.goal import Goal, Row, bounds
from raynas.spaces.candidate import Candidate
from raynas.spaces.family import Family
from raynas.spaces.space import Space
from raynas.system.scoped import seeded
from raynas.tracking.fingerprint import digest, parts_of
from raynas.trial import Evaluator, Fingerprint, Job, Trial
from trials.data.data import Data
from trials.supernet.supernet import has_batch_norm
from trials.supernet.weight_source import Given, WeightSource
from trials.training.recipe import DISTILLATION_LR_WITHOUT_BATCH_NORM, Recipe, fine_tuning_rate
from trials.training.trainer import SETTINGS, DryRunTrainer, Trainer, built, recipe_of
from trials.training.validation import at_chance, checked_data


class Train(Trial):
    """Trains each candidate, from scratch or from a super-net's weights. A step is an epoch.

    Where the space has no network, `model` makes one from a config. A choice named like an
    argument from `optimizer` on, or `epochs`, replaces it. With `distill`, a network of `shrink`
    learns from the original model too, and the optimiser is by default AdamW, not SGD.
    """

    keeps_weights = stepwise = is_random = True
    state_suffix = ".safetensors"

    def __init__(
        self,
        data: Data,
        epochs: int,
        *,
        model: Callable[[dict[str, Any]], nn.Module] | None = None,
        inherit: bool | Given = False,
        distill: bool = False,
        workers: int = 1,
        until: Mapping[str, float] | None = None,
        optimizer: str | None = None,
        lr: float | None = None,
        batch: int = 64,
        momentum: float = 0.9,
        weight_decay: float | None = None,
        schedule: str | None = None,
        milestones: Sequence[float] = (),
        warmup: float = 0.0,
        label_smoothing: float = 0.0,
        clip: float | None = None,
        ema: float = 0.0,
        auxiliary: float = 0.0,
        drop_path: float = 0.0,
        mixed_precision: bool = False,
        seed: int | None = None,
    ) -> None:
        self.distill = bool(distill)
        optimizer = ("adamw" if distill else "sgd") if optimizer is None else optimizer
        self.recipe = Recipe(**{name: x for name, x in locals().items() if name in SETTINGS})
        self.data, self.model = checked_data(data, "Train"), model
        if isinstance(model, nn.Module) or not (model is None or callable(model)):
            raise InputError(
                "model: give a function from a config to a network, as in lambda config: Net()",
                argument="model",
            )
        require_number("workers", workers, 1, whole=True)
        self.workers, self.steps, self.inherits = int(workers), int(epochs), inherit is not False
        self.source = None if isinstance(inherit, bool) else WeightSource(inherit, data, "inherit")
        targets = bounds("until", until)
        if unknown := [name for name in targets if name not in self.metrics]:
            raise InputError(
                f"until: there is no metric {unknown[0]!r}, only {listing(self.metrics)}",
                argument="until",
            )
        self.until = Goal(minimize=["train_loss"]).target(targets, "until") if targets else None
        self._check(self.recipe)

    @property
    def shares_weights(self) -> bool:
        return self.source is not None

    @property
    def metrics(self) -> Sequence[str]:
        return [*self.data.metrics, "train_loss", "last_lr"]

    @property
    def final_metrics(self) -> Sequence[str]:
        return [f"test_{name}" for name in self.data.metrics if self.data.test is not None]

    def after(self, trial: Trial) -> Trial:
        if not (self.inherits or self.distill) or self.source:
            return self
        follower = copy.copy(self)
        follower.source = getattr(trial, "source", None)
        return follower

    @property
    def validation(self) -> str:
        return self.data.identity["validation examples"]

    def fit(self, space: Space) -> Space:
        if self.inherits and not (self.source and space.family):
            raise InputError(
                "inherit=True takes the super-net of a Subnet search that this Train is the "
                "`finish` of. Elsewhere, give a space of networks, and a Supernet(...) or a path",
                argument="inherit",
            )
        if self.distill and not (space.family and space.family.pretrained):
            raise InputError(
                "distill=True learns from the model that shrink was given, and needs its space",
                argument="distill",
            )
        if (space.family is None) == (self.model is None):
            raise InputError(
                "the space has its own networks, so leave `model` out"
                if space.family
                else "the space has no network, so give Train a `model`: a function of the config",
                argument="model",
            )
        unread = [name for name in space.hyper if name not in SETTINGS]
        if unread and not self.model:
            raise InputError(
                f"nothing reads the choice {unread[0]}: Train takes {listing(SETTINGS, 20)}."
                + suggestion(unread[0], SETTINGS),
                argument="space",
            )
        if space.family:
            space = Space(self.data.fitted(space.family), space.hyper)
            if self.source:
                self.source.check(space.network)
            if self.distill:
                self._check_teacher(space.network)
        recipes = [self._check(recipe_of(self.recipe, space, c)) for _, c in _extremes(space)]
        if "epochs" in space.hyper:
            self.steps = max(recipe.epochs for recipe in recipes)
        return space

    def _check_teacher(self, family: Family) -> None:
        """A super-net's training gives the original a head for the data. Else it must have one."""
        if self.source and self.source.recipe and self.source.recipe.epochs:
            return
        assert family.pretrained is not None
        self.data.check_labels(family)
        if not self.source and family.pretrained.classes not in (None, family.arguments["classes"]):
            raise InputError(
                f"distill: the model has {family.pretrained.classes:,} classes and the data "
                f"{family.arguments['classes']:,}. Give shrink fine_tuned(model, data, epochs)",
                argument="distill",
            )

    def settled(self, family: Family | None) -> Recipe:
        """Its recipe, with the learning rate that suits a distillation in that family."""
        recipe = self.recipe
        if self.distill and family and recipe.lr is None:
            lr = fine_tuning_rate(recipe.optimizer, has_norm := has_batch_norm(family))
            if recipe.optimizer == "adamw" and not has_norm:
                lr = DISTILLATION_LR_WITHOUT_BATCH_NORM
            return dataclasses.replace(recipe, lr=lr)
        return recipe

    def _check(self, recipe: Recipe) -> Recipe:
        if recipe.label_smoothing and not self.data.has_default_loss:
            raise InputError(
                "label_smoothing is for the default loss; put it into your own",
                argument="label_smoothing",
            )
        if recipe.batch < 2 * self.workers:
            raise InputError(
                f"batch: {recipe.batch} gives {self.workers} workers fewer than 2 examples each",
                argument="batch",
            )
        return recipe

    def fixed_choices(self, space: Space) -> set[str]:
        fixed = super().fixed_choices(space) | {"epochs", "seed"}
        if (model := self.model) is None:
            return fixed

        def shapes(candidate: Candidate) -> object:
            with seeded(0):
                tensors = built(model, candidate).state_dict()
            return {name: x.size() for name, x in tensors.items() if not nn.parameter.is_lazy(x)}

        (_, middle), *others = _extremes(space)
        usual = shapes(middle)
        return fixed | {key for key, c in others if key not in SETTINGS and shapes(c) != usual}

    def refresh(self) -> None:
        self.data.forget_identity()

    def fingerprint(self, job: Job) -> Fingerprint:
        own = {name: digest(x) for name, x in dataclasses.asdict(self.recipe).items()}
        own["until"] = digest([self.until.at_most, self.until.at_least] if self.until else None)
        own |= {"distill": "True"} if self.distill else {}
        tested = {"test examples": self.data.test_identity} if job.final else {}
        parts = {"data": self.data.identity | tested, "settings": own}
        parts |= {"trial": parts_of({"model": self.model})} if self.model else {}
        return parts | (self.source.fingerprint(job) if self.source else {})

    def adopt(self, job: Job, before: Fingerprint) -> None:
        if self.source:
            self.source.adopt(job, before)

    def prepare(self, job: Job) -> Trainer:
        return self._trainer(Trainer, job, self.source and self.source.read(job, train=True))

    def restore(self, job: Job) -> Trainer:
        return self._trainer(Trainer, job, None)

    def dry_run(self, job: Job) -> tuple[Evaluator, float]:
        weights, seconds = self.source.dry_run(job) if self.source else (None, 0.0)
        return self._trainer(DryRunTrainer, job, weights), seconds

    def _trainer(self, kind: type[Trainer], job: Job, weights: Any) -> Trainer:
        return kind(
            job,
            self.data,
            self.settled(job.space.family),
            self.model,
            self.until,
            weights,
            self.distill,
        )

    def score_warnings(self, rows: Sequence[Row]) -> list[str]:
        return at_chance(self.data, rows, "too few epochs, a bad `lr`, inputs not normalised")


def _extremes(space: Space) -> list[tuple[str, Candidate]]:
    """A candidate in the middle, then each option or end of each hyper-parameter, by its key."""
    found = [("", space.walk(lambda choice: choice.gene(0.5)))]
    for moved in space.choices:
        if not (space.family and moved.name in space.family.trace.choices):
            count = min(moved.size or 2, 10)
            for unit in (place / max(count - 1, 1) for place in range(count)):
                point = {moved.name: unit}
                found.append((moved.key, space.walk(lambda c, p=point: c.gene(p.get(c.name, 0.5)))))  # type: ignore[misc]
    return found
