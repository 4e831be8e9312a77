"""`Subnet`: scoring a candidate on its slices of shared weights."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from raynas.errors import InputError, require_number
from raynas.fingerprint import digest
from raynas.goal import Row
from raynas.spaces.space import Arch, Candidate, Space
from raynas.spaces.tensors import load_slices
from raynas.trial import Evaluator, Fingerprint, Job, Step, Trial
from raynas.weight_files import from_bytes, to_bytes
from trials.data import Data, shuffled
from trials.descent import Descent, load_weights
from trials.layout import lay_out, standalone
from trials.recipe import Recipe
from trials.scoring import Validator, at_chance, checked_data
from trials.split import seeded
from trials.weight_source import Given, WeightSource

CALIBRATION_BATCH = 100  # Part of the score: other batches give other statistics.


class Subnet(Trial):
    """Scores a network on shared weights, with little or no training of its own.

    `weights` is a `Supernet` to train, a file, or a dict of tensors. Batch-norm statistics are
    recomputed from `calibrate` training examples; 0 keeps the stored ones. Before that come
    `finetune` steps of SGD.
    """

    keeps_weights = True

    def __init__(
        self,
        data: Data,
        *,
        weights: Given,
        calibrate: int = 2000,
        finetune: int = 0,
        finetune_lr: float = 0.01,
    ) -> None:
        self.data = checked_data(data, "Subnet")
        require_number("calibrate", calibrate, 0, whole=True)
        if calibrate == 1:
            raise InputError("calibrate: batch norm needs 2 examples or more", argument="calibrate")
        require_number("finetune", finetune, 0, whole=True)
        require_number("finetune_lr", finetune_lr, 0)
        self.calibrate, self.finetune, self.finetune_lr = int(calibrate), int(finetune), finetune_lr
        self.state_suffix = ".safetensors" if finetune else None
        self.source = WeightSource(weights, data, "weights")

    @property
    def metrics(self) -> Sequence[str]:
        return list(self.data.metrics)

    def fit(self, space: Space) -> Space:
        if space.family is None:
            raise InputError("Subnet needs a space of networks, such as macro()", argument="space")
        family = space.family.fitted(self.data.shape, self.data.classes)
        self.source.check(family)
        return Space(family, space.hyper)

    def alone(self, space: Space) -> Trial:
        from trials.train import Train

        if self.finetune or not (recipe := self.source.recipe) or not recipe.epochs:
            return super().alone(space)
        recipe = recipe.settled(space.network)
        names = ("optimizer", "lr", "batch", "weight_decay")
        settings = {name: getattr(recipe, name) for name in names}
        settings["inherit"] = recipe.fine_tunes(space.network)
        return Train(self.data, recipe.epochs, workers=recipe.workers, **settings)

    def fingerprint(self, job: Job) -> Fingerprint:
        own = {"calibrate": str(self.calibrate), "its batch": str(CALIBRATION_BATCH)}
        if self.finetune:
            own |= {"finetune": str(self.finetune), "finetune_lr": f"{self.finetune_lr:g}"}
        return {"data": self.data.identity, "trial": own, "weights": self.source.fingerprint(job)}

    def train(self, job: Job) -> Path:
        training = self.source.training(job)
        return training.ensure() if training else super().train(job)

    def prepare(self, job: Job) -> "Scorer":
        return Scorer(job.space, self, self.source.read(job, train=True))

    def restore(self, job: Job) -> "Scorer":
        return Scorer(job.space, self, self.source.read(job, train=False))

    def rehearse(self, job: Job) -> tuple[Evaluator, float]:
        weights, seconds = self.source.rehearse(job)
        return Scorer(job.space, self, weights), seconds

    def doubts(self, rows: Sequence[Row]) -> list[str]:
        causes = (
            "a super-net trained too briefly or at a bad `lr`, calibrate=0, inputs normalised "
            "unlike those the weights were trained on"
        )
        return at_chance(self.data, rows, causes)


class Scorer(Validator):
    """A score depends on the network, the weights and the data, never on what ran before."""

    def __init__(self, space: Space, trial: Subnet, weights: dict[str, Tensor]) -> None:
        super().__init__(data := trial.data)
        self.space, self.weights = space, weights
        # Unless they fine-tune, workers get no more of the training split than this.
        chosen = shuffled(len(data.train), 0)[: trial.calibrate]
        self.calibration = data.train.rows(chosen).fixed() if trial.calibrate else None
        self._data, self._steps = data if trial.finetune else None, trial.finetune
        self._recipe = Recipe(1, lr=trial.finetune_lr, weight_decay=5e-5, clip=5)

    def fingerprint(self) -> Fingerprint:
        return {"weights": {"their values": digest(self.weights)}}

    def start(self, gpu: bool) -> None:
        super().start(gpu)
        self.weights = {name: tensor.to(self.device) for name, tensor in self.weights.items()}
        self.calibration = self.calibration and self.calibration.to(self.device)

    def __call__(self, candidate: Candidate) -> dict[str, float] | Step:
        network = self._network(candidate.values)
        metrics = self.measure(network)
        return Step(metrics, to_bytes(network.state_dict())) if self._steps else metrics

    def model(self, arch: Arch, state: bytes | None = None) -> nn.Module:
        if state is None:
            return standalone(self._network(arch))
        load_weights(network := self.space.build(arch).eval(), from_bytes(state))
        return network

    def _network(self, arch: Arch) -> nn.Module:
        with seeded(0):
            network = self.space.build(arch).to(self.device)
            load_slices(network, self.weights)
            lay_out(network, self.probe)
            if self._data:
                self._finetune(network, self._data)
            self._calibrate(network)
        return network

    def _finetune(self, network: nn.Module, data: Data) -> None:
        """Every candidate sees the same batches."""
        count = len(data.train)
        size = min(self._recipe.batch, count)
        passes = [shuffled(count, seed) for seed in range(math.ceil(self._steps * size / count))]
        batches = torch.cat(passes)[: self._steps * size].split(size)
        Descent(network, self._recipe, data, self.device).epoch(data.train, batches, 0, 0)

    @torch.no_grad()
    def _calibrate(self, network: nn.Module) -> None:
        """Make the statistics an equal-weight mean over fixed batches. Dropout stays off."""
        norms = [m for m in network.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
        if self.calibration is None or not norms:
            return
        momenta = [norm.momentum for norm in norms]
        for norm in norms:
            norm.reset_running_stats()
            norm.train()
        count = len(self.calibration)
        batches = torch.arange(count).tensor_split(math.ceil(count / CALIBRATION_BATCH))
        for seen, (inputs, _) in enumerate(self.calibration.batches(batches, self.device), 1):
            for norm in norms:
                norm.momentum = 1 / seen  # As `None` does, without reading a counter off the GPU.
            network(inputs)
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum
            norm.eval()
