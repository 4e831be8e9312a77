"""Which networks a step of super-net training runs, and what each learns from."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from raynas.networks.batch import Inputs, cloned
from raynas.spaces.family import Decide, Family
from trials.data.data import Data
from trials.data.task import squeezed
from trials.supernet.shared_weights import SharedWeights, by_genes
from trials.supernet.within_limits import LimitedSampler

RANDOM_NETWORKS = 2  # Between the two ends of the sandwich.
MOST_FAIR = 12  # Networks in a fair step, unless one choice has more options.
DISTILLED = 0.5  # The share of a smaller network's loss that comes from the largest one's outputs.


@dataclass
class Uniform:
    """One uniformly drawn network a step (Guo et al., 2020). The other methods extend it."""

    family: Family
    data: Data
    within: LimitedSampler | None = None

    def backward(
        self, shared: SharedWeights, inputs: Inputs, targets: Tensor, rng: random.Random
    ) -> Tensor:
        """Add one batch's gradients to the shared tensors, and return the loss to show."""
        return backpropagate(self.data.loss(shared.forward(self._drawn(rng), inputs), targets))

    def _drawn(self, rng: random.Random) -> Decide:
        if self.within:
            return by_genes(self.within.draw(rng).genes)
        options: dict[str, Any] = {}
        return lambda choice: options.setdefault(choice.name, rng.choice(choice.options))


class Fair(Uniform):
    """The networks of a step hold each option equally often (Chu et al., 2021)."""

    def draw(self, rng: random.Random) -> list[Decide]:
        sizes = {name: choice.size for name, choice in self.family.trace.choices.items()}
        networks = math.lcm(*sizes.values())
        if networks > MOST_FAIR:
            networks = max(sizes.values())
        columns = {}
        for name, size in sizes.items():
            rounds, rest = divmod(networks, size)
            genes = [*range(size)] * rounds + rng.sample(range(size), rest)
            columns[name] = rng.sample(genes, len(genes))
        return [by_genes({k: xs[at] for k, xs in columns.items()}) for at in range(networks)]

    def backward(
        self, shared: SharedWeights, inputs: Inputs, targets: Tensor, rng: random.Random
    ) -> Tensor:
        outputs = (shared.forward(d, cloned(inputs)) for d in self.draw(rng))
        return torch.stack([backpropagate(self.data.loss(x, targets)) for x in outputs]).mean()


class Sandwich(Uniform):
    """The largest network teaches the smallest and random ones (Yu and Huang, 2019).

    Only class scores are distilled: under another loss, all learn from the targets.
    """

    def __init__(self, family: Family, data: Data, within: LimitedSampler | None = None) -> None:
        super().__init__(family, data, within)
        self.largest, self.smallest = extreme(family, max), extreme(family, min)
        if within:
            by_macs = sorted(within.fallbacks, key=lambda c: within.space.counts(c)["macs"])
            self.smallest = by_genes(by_macs[0].genes)
            if not family.pretrained:  # A pretrained model stays the teacher.
                self.largest = by_genes(by_macs[-1].genes)

    def backward(
        self, shared: SharedWeights, inputs: Inputs, targets: Tensor, rng: random.Random
    ) -> Tensor:
        outputs = shared.forward(self.largest, cloned(inputs))
        shown = backpropagate(self.data.loss(outputs, targets))
        task = self.data.task
        distils = self.data.has_default_loss and not squeezed(task.shape)
        teacher = task.scores(outputs).detach() if distils else None
        statistics = {k: x.clone() for k, x in shared.tensors.items() if k not in shared.parameters}
        for decide in (self.smallest, *(self._drawn(rng) for _ in range(RANDOM_NETWORKS))):
            outputs = shared.forward(decide, cloned(inputs))
            loss = self.data.loss(outputs, targets)
            if teacher is not None:
                soft = functional.cross_entropy(task.scores(outputs), teacher.softmax(1))
                loss = torch.lerp(loss, soft, DISTILLED)
            backpropagate(loss)
        for name, tensor in statistics.items():  # The stored ones stay the largest network's.
            shared.tensors[name].copy_(tensor)
        return shown


METHODS: dict[str, type[Uniform]] = {"uniform": Uniform, "fair": Fair, "sandwich": Sandwich}


def backpropagate(loss: Tensor) -> Tensor:
    if loss.requires_grad:
        loss.backward()
    return loss.detach()


def extreme(family: Family, best: Callable[..., Any]) -> Decide:
    """The network of most (`max`) or fewest (`min`) MACs, found one choice at a time."""
    choices = family.trace.choices
    if family.pretrained:  # Each of its options is a share of the model.
        return by_genes({name: c.options.index(best(c.options)) for name, c in choices.items()})

    def macs(genes: dict[str, int]) -> int:
        return family.counter.count(family.stages(by_genes(genes)))["macs"]

    ends = [{name: pick(0, c.size - 1) for name, c in choices.items()} for pick in (min, max)]
    here, before = best([*ends, *(ends[0] | g for g in family.trace.widening)], key=macs), None
    while here != before:
        before = here
        for name, choice in choices.items():  # In a tie, the first wins: the network as it is.
            here = best([here, *(here | {name: gene} for gene in range(choice.size))], key=macs)
    return by_genes(here)
