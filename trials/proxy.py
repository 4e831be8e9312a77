"""`Proxy`: scores of an untrained network, from one batch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from raynas.errors import InputError, one_of, require_number
from raynas.networks.batch import Inputs, call, cloned, each, rows_of
from raynas.networks.modules import copy_module
from raynas.networks.outputs import top_level
from raynas.spaces.candidate import Candidate
from raynas.spaces.space import Space
from raynas.system.scoped import seeded
from raynas.trial import Evaluator, Fingerprint, Job, Trial
from trials.data.data import Data, shuffled
from trials.data.split import CPU
from trials.training.channels_last import in_order
from trials.training.parallel import device_for
from trials.training.validation import checked_data

NAMES = ("nwot", "synflow", "snip", "grad_norm")
# Activations that are off below zero and on above it, by the names of torch's functions.
GATES = {"relu", "relu6", "hardtanh", "leaky_relu", "prelu", "elu", "celu", "selu"}
GATES |= {"gelu", "silu", "mish", "hardswish"}
NORMS = {"batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"}


class Proxy(Trial):
    """Zero-cost scores of an untrained network: nwot, synflow, snip and grad_norm.

    Each is a metric of that name, and higher is meant to be better. All networks see the same
    `batch` training examples. `seed` defaults to the search's.
    """

    estimates = True

    def __init__(
        self,
        data: Data,
        names: str | Sequence[str] = NAMES,
        *,
        batch: int = 64,
        seed: int | None = None,
    ) -> None:
        self.data = checked_data(data, "Proxy")
        given = names if isinstance(names, list | tuple) and names else [names]
        self.names = list(dict.fromkeys(one_of("names", str(x).strip(), NAMES) for x in given))
        require_number("batch", batch, 2, whole=True)
        if seed is not None:
            require_number("seed", seed, 0, whole=True)
        self.batch, self.seed = int(batch), seed

    @property
    def metrics(self) -> Sequence[str]:
        return self.names

    def fit(self, space: Space) -> Space:
        return Space(self.data.fitted(space.network), space.hyper)

    def _seed(self, job: Job) -> int:
        return int(job.seed if self.seed is None else self.seed)

    def refresh(self) -> None:
        self.data.forget_identity()

    def fingerprint(self, job: Job) -> Fingerprint:
        own = {"names": sorted(self.names), "batch": self.batch, "seed": self._seed(job)}
        return {"data": self.data.identity, "settings": {k: str(x) for k, x in own.items()}}

    def prepare(self, job: Job) -> Evaluator:
        return _Scorer(self, job.space, self._seed(job))


class _Scorer(Evaluator):
    def __init__(self, trial: Proxy, space: Space, seed: int) -> None:
        self.space, self.seed, self.names = space, seed, trial.names
        data = trial.data.for_family(space.network)
        train, self.loss, self.device = data.train.plain(), data.loss, CPU
        with seeded(seed):
            # Where lengths vary, these all have one, so that no padding is scored.
            rows = max(train.scoring_batches(shuffled(len(train), seed), trial.batch), key=len)
            inputs, targets = next(train.batches([rows], CPU))
        self.inputs, self.targets = in_order(inputs), targets

    def start(self, gpu: bool) -> None:
        self.device = device_for(gpu)
        self.inputs, self.targets = (
            each(lambda x: x.to(self.device), self.inputs),
            self.targets.to(self.device),
        )

    def __call__(self, candidate: Candidate) -> dict[str, float]:
        with seeded(self.seed):
            network = self.space.build(candidate.config).to(self.device).train()
            scores = {"synflow": synflow(network, self.inputs)} if "synflow" in self.names else {}
            if set(self.names) != {"synflow"}:
                scores |= self._on_batch(network)
        return {name: scores[name] for name in self.names}

    def _on_batch(self, network: nn.Module) -> dict[str, float]:
        """One pass serves nwot (Mellor et al., 2021), snip (Lee et al., 2019) and grad_norm."""
        scores, codes = {}, _Codes(len(self.targets), counts="nwot" in self.names)
        with torch.set_grad_enabled(not {"snip", "grad_norm"}.isdisjoint(self.names)), codes:
            loss = self.loss(call(network, cloned(self.inputs)), self.targets)
        if codes.counts:
            scores["nwot"] = codes.log_determinant()
        pairs = _gradients(network, loss)
        scores["snip"] = sum(float((weight * grad).abs().sum()) for weight, grad in pairs)
        scores["grad_norm"] = sum(float(grad.norm()) for _, grad in pairs)
        return scores


def _gradients(network: nn.Module, loss: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Kernels and matrices, with their gradients. Those of dead edges have none."""
    weights = [p for p in network.parameters() if p.ndim > 1 and p.requires_grad]
    if not (weights and loss.requires_grad):
        return []
    grads = torch.autograd.grad(loss, weights, allow_unused=True)
    return [(w.detach(), s) for w, s in zip(weights, grads, strict=True) if s is not None]


def synflow(network: nn.Module, inputs: Inputs) -> float:
    """Tanaka et al., 2020, as log(1 + x): the flow itself grows exponentially with depth."""
    positive = copy_module(network).double().eval()
    for parameter in positive.parameters():
        parameter.detach().abs_()
    # Integer inputs are kept, as 1 need not be a valid index.
    first = rows_of(inputs, slice(1))
    ones = each(lambda x: torch.ones_like(x).double() if x.is_floating_point() else x, first)
    with _WithoutNorms():
        total = torch.stack([x.sum() for x in top_level(call(positive, ones)).values()]).sum()
    flows = [(weight * grad).abs().sum() for weight, grad in _gradients(positive, total)]
    return float(torch.stack(flows).sum().log1p()) if flows else 0.0


class _WithoutNorms(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_norm = getattr(func, "__name__", "") in NORMS
        return args[0].clone() if is_norm else func(*args, **kwargs or {})


class _Codes(TorchFunctionMode):
    """For each two examples, the number of activations that are on in both or off in both."""

    def __init__(self, examples: int, counts: bool) -> None:
        super().__init__()
        self.examples, self.counts = examples, counts
        self.kernels: list[Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_gate = self.counts and getattr(func, "__name__", "").rstrip("_") in GATES
        if is_gate and args and not len(args[0]) % self.examples:
            signs = (args[0].detach() > 0).reshape(self.examples, -1).float().mul_(2).sub_(1)
            self.kernels.append((signs @ signs.T).double().add_(signs.shape[1]).div_(2))
        return func(*args, **kwargs or {})

    def log_determinant(self) -> float:
        if not self.kernels:
            raise InputError("nwot needs activations like ReLU or GELU, and this network has none")
        return float(torch.linalg.slogdet(torch.stack(self.kernels).sum(0)).logabsdet)
