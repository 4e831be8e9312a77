"""Training a super-net and a logit for each option, in alternating steps."""

import copy
import random

import torch
from torch import Tensor

from raynas.networks.batch import Inputs
from raynas.tracking.fingerprint import digest
from raynas.trial import Job
from trials.data.data import Data, shuffled
from trials.data.devices import sent
from trials.differentiable.mixture import Mixture
from trials.supernet.methods import backpropagate
from trials.supernet.shared_weights import SharedWeights
from trials.supernet.supernet import Supernet
from trials.supernet.training import Training
from trials.training.loop import EpochSteps, TrainingLoop

LOGITS = "arch/logits"
ADAM = {"exp_avg": "arch/mean", "exp_avg_sq": "arch/square", "step": "arch/step"}
BETAS, DECAY = (0.5, 0.999), 1e-3  # As in both papers.
TEMPERATURES = 10.0, 0.1  # Of GDAS, at the start and at the end.


class Relaxation(Training):
    """One half of the training examples trains the weights, and the other the logits."""

    file = "differentiable.safetensors"
    extras = (LOGITS,)

    def __init__(
        self,
        recipe: Supernet,
        data: Data,
        job: Job,
        mixture: Mixture,
        method: str,
        arch_lr: float,
        penalty: float,
        costs: Tensor,
    ) -> None:
        """`costs` are what each option adds to the cost, as a share of the cost at the start."""
        data = copy.copy(data.for_family(mixture.family))
        data.train, self.held = data.held_out(0.5)
        super().__init__(recipe, data, job)
        self.mixture, self.costs, self.penalty = mixture, costs, penalty
        self.is_gdas, self.arch_lr = method == "gdas", arch_lr
        self.temperature = TEMPERATURES[0]
        own = [method, arch_lr, penalty, costs.tolist() if penalty else penalty]
        self.settings |= {"method": digest(own)}

    def _backward(
        self, shared: SharedWeights, inputs: Inputs, targets: Tensor, rng: random.Random
    ) -> Tensor:
        return backpropagate(self._loss(shared, shared.tensors[LOGITS].detach(), inputs, targets))

    def _loss(self, shared: SharedWeights, flat: Tensor, inputs: Inputs, targets: Tensor) -> Tensor:
        if not self.is_gdas:
            weights = {name: x.softmax(0) for name, x in by_choice(self.mixture, flat).items()}
            outputs = self.mixture.mixed(weights, inputs, shared.run)
        else:
            gumbel = -sent(
                torch.empty(len(flat)).exponential_().clamp_min(1e-20).log(), flat.device
            )
            gates = {}
            for name, noisy in by_choice(self.mixture, flat + gumbel).items():
                gene = int(noisy.argmax())
                soft = (noisy / self.temperature).softmax(0)[gene]
                gates[name] = gene, 1 + (soft - soft.detach())
            outputs = self.mixture.sampled(gates, inputs, shared.run)
        loss: Tensor = self.data.loss(outputs, targets)
        return loss

    def _start(
        self, saved: dict[str, Tensor] | None = None, may_wait: bool = True
    ) -> tuple[SharedWeights, TrainingLoop]:
        shared, loop = super()._start(saved, may_wait)
        for name in (LOGITS, *ADAM.values()):  # As shared tensors, they are in each checkpoint.
            is_count = name == ADAM["step"]
            value = (
                saved[name].clone() if saved else torch.zeros(() if is_count else len(self.costs))
            )
            shared.tensors[name] = value if is_count else value.to(shared.device)
        return shared, loop

    def _epoch(self, shared: SharedWeights, loop: TrainingLoop, epoch: int) -> EpochSteps:
        logits, costs = shared.tensors[LOGITS].requires_grad_(), self.costs.to(shared.device)
        adam = torch.optim.Adam([logits], self.arch_lr, BETAS, weight_decay=DECAY)
        adam.state[logits] = {key: shared.tensors[name] for key, name in ADAM.items()}
        share = epoch / max(self.recipe.epochs - 1, 1)
        self.temperature = TEMPERATURES[0] * (1 - share) + TEMPERATURES[1] * share
        rows = shuffled(len(self.held), self.seed + epoch).tensor_split(self.steps)
        batches = self.held.to(shared.device).batches(rows, shared.device)
        steps = super()._epoch(shared, loop, epoch)
        for step, (inputs, targets) in zip(steps, batches, strict=True):
            shares = torch.cat([x.softmax(0) for x in by_choice(self.mixture, logits).values()])
            loss = self._loss(shared, logits, inputs, targets) + self.penalty * (shares @ costs)
            (logits.grad,) = torch.autograd.grad(loss, logits)
            adam.step()
            yield step


def by_choice(mixture: Mixture, flat: Tensor) -> dict[str, Tensor]:
    sizes = [choice.size for choice in mixture.choices.values()]
    return dict(zip(mixture.choices, flat.split(sizes), strict=True))
