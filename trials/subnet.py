"""`Subnet`: scoring a candidate on its slices of shared weights."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from raynas.errors import InputError, require_number
from raynas.fingerprint import digest
from raynas.goal import Row
from raynas.spaces.space import Candidate, Space
from raynas.spaces.tensors import load_slices
from raynas.trial import Evaluator, Fingerprint, Job, NetworkEvaluator, Trial
from trials.data import Data, shuffled
from trials.shared_weights import device_for
from trials.split import CPU, laid_out, seeded
from trials.supernet import FILE, Supernet, Training
from trials.weight_files import as_weights, read_weights

CALIBRATION_BATCH = 100  # Part of the score: other batches give other statistics.
VALIDATION_BATCH = {"cpu": 100, "cuda": 1000}  # On a CPU, activations then stay in its cache.


class Subnet(Trial):
    """Scores a network on shared weights, without training it.

    `weights` is a `Supernet` to train, a file, or a dict of tensors. Batch-norm statistics are
    recomputed from `calibrate` training examples; 0 keeps the stored ones.
    """

    keeps_weights = True

    def __init__(
        self,
        data: Data,
        *,
        weights: Supernet | Path | str | Mapping[str, Tensor],
        calibrate: int = 2000,
    ) -> None:
        if not isinstance(data, Data):
            hint = f"call it, as in {data.__name__}()" if callable(data) else "wrap it in Data(...)"
            raise InputError(f"Subnet needs a Data, not a {type(data).__name__}; {hint}")
        require_number("calibrate", calibrate, 0, whole=True)
        if calibrate == 1:
            raise InputError("calibrate: batch norm needs 2 examples or more", argument="calibrate")
        self.data, self.calibrate = data, int(calibrate)
        self._source = "weights"
        self.weights: Supernet | dict[str, Tensor]
        if isinstance(weights, Supernet):
            self.weights = weights
        elif isinstance(weights, Path | str):
            path = Path(weights).expanduser()
            self._source = str(weights)
            self.weights = read_weights(path / FILE if path.is_dir() else path)
        else:
            self.weights = as_weights(weights, "weights, which is not a Supernet(...) or a path,")

    @property
    def metrics(self) -> Sequence[str]:
        return list(self.data.metrics)

    def fit(self, space: Space) -> Space:
        if space.family is None:
            raise InputError("Subnet needs a space of networks, such as macro()", argument="space")
        family = space.family.fitted(self.data.shape, self.data.classes)
        if not isinstance(self.weights, Supernet):
            family.survey.layout.check(self.weights, family.widest.survey.layout, self._source)
        return Space(family, space.hyper)

    def fingerprint(self, job: Job) -> Fingerprint:
        calibration = {"calibrate": str(self.calibrate), "its batch": str(CALIBRATION_BATCH)}
        if isinstance(self.weights, Supernet):
            weights = Training(self.weights, self.data, job).settings
        else:
            weights = {"their values": digest(self.weights)}
        return {"data": self.data.identity, "trial": calibration, "weights": weights}

    def train(self, job: Job) -> Path:
        if not isinstance(self.weights, Supernet):
            return super().train(job)
        return Training(self.weights, self.data, job).ensure()

    def prepare(self, job: Job) -> "Scorer":
        if isinstance(self.weights, Supernet):
            self.train(job)
        return self.restore(job)

    def restore(self, job: Job) -> "Scorer":
        weights = self.weights
        if isinstance(weights, Supernet):
            if not (job.folder / FILE).exists():
                raise InputError(f"{job.folder} has no {FILE}; `raynas train CONFIG` makes it")
            weights = read_weights(job.folder / FILE)
        return Scorer(job.space, self.data, weights, self.calibrate)

    def rehearse(self, job: Job) -> tuple[Evaluator, float]:
        weights, seconds = self.weights, 0.0
        if isinstance(weights, Supernet):
            training = Training(weights, self.data, job)
            found = training.find()
            weights, seconds = (read_weights(found), 0.0) if found else training.rehearse()
        return Scorer(job.space, self.data, weights, self.calibrate), seconds

    def doubts(self, rows: Sequence[Row]) -> list[str]:
        scores = [row["accuracy"] for row in rows if isinstance(row.get("accuracy"), float)]
        targets = self.data.valid.targets() if scores else None
        if targets is None or targets.is_floating_point() or targets.ndim > 1:
            return []
        chance = int(targets.bincount().max()) / len(targets)
        if max(scores) > chance + 4 * math.sqrt(chance * (1 - chance) / len(targets)):
            return []
        return [
            f"the best accuracy, {max(scores):.3f}, is at chance level ({chance:.3f}). Likely "
            "causes: a super-net trained too briefly or at a bad `lr`, calibrate=0, inputs "
            "normalised unlike those the weights were trained on, or labels out of order"
        ]


class Scorer(NetworkEvaluator):
    """A score depends on the network, the weights and the data, never on what ran before."""

    def __init__(self, space: Space, data: Data, weights: dict[str, Tensor], calibrate: int):
        self.space, self.weights, self.device = space, weights, CPU
        # Workers get these and no more: neither the rest of the training split nor the test split.
        self.metrics, self._notes = data.metrics, data.input_notes()
        self.valid = data.valid.fixed()
        chosen = shuffled(len(data.train), 0)[:calibrate]
        self.calibration = data.train.rows(chosen).fixed() if calibrate else None

    def fingerprint(self) -> Fingerprint:
        return {"weights": {"their values": digest(self.weights)}}

    def start(self, gpu: bool) -> None:
        self.device = device_for(gpu)
        self.weights = {name: tensor.to(self.device) for name, tensor in self.weights.items()}
        self.valid = self.valid.to(self.device)
        self.calibration = self.calibration and self.calibration.to(self.device)
        if self.device.type == "cuda":  # Or an exported file would not earn the same score.
            torch.backends.cudnn.allow_tf32 = False

    def __call__(self, candidate: Candidate) -> dict[str, float]:
        return self.measure(self._network(candidate.values))

    def model(self, arch: str) -> nn.Module:
        network = self._network(arch).cpu()
        for tensor in network.state_dict(keep_vars=True).values():
            tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
        return network

    def example(self, count: int) -> Tensor:
        return next(self.valid.batches([torch.arange(count) % len(self.valid)], CPU))[0]

    def input_notes(self) -> dict[str, str]:
        return self._notes

    @torch.no_grad()
    def measure(self, forward: Callable[[Tensor], Tensor]) -> dict[str, float]:
        batch = VALIDATION_BATCH[self.device.type]
        while True:
            try:
                with seeded(0):
                    pairs = [(forward(x), y) for x, y in self.valid.in_order(batch, self.device)]
                break
            except (RuntimeError, MemoryError) as error:
                if batch == 1 or not _out_of_memory(error):
                    raise
                batch = max(1, batch // 4)
        outputs, targets = (torch.cat(part).cpu() for part in zip(*pairs, strict=True))
        return {name: float(metric(outputs, targets)) for name, metric in self.metrics.items()}

    @torch.no_grad()
    def _network(self, arch: Mapping[str, object] | str) -> nn.Module:
        with seeded(0):
            network = self.space.build(arch).to(self.device).eval()
            load_slices(network, self.weights)
            for parameter in network.parameters():
                parameter.data = laid_out(parameter.data)
            self._calibrate(network)
        return network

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


def _out_of_memory(error: BaseException) -> bool:
    on_cpu = "can't allocate memory" in str(error)
    return on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)
